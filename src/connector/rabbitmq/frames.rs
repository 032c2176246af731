//! What an AMQP server sends: methods, and messages put together from their frames.

use amq_protocol::frame::{AMQPFrame, parse_frame};
use amq_protocol::protocol::{AMQPClass, connection};
use bytes::{Buf, Bytes, BytesMut};

use super::properties;
use crate::connector::wire::MAX_FRAME_BYTES;
use crate::connector::{LinkError, Linked};

const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const BASIC_RETURN: [u8; 4] = [0, 60, 0, 50];
const CONNECTION_START: [u8; 4] = [0, 10, 0, 10];
/// No other method that a server sends holds a table, whose depth the library would not bound.
const MAX_METHOD_BYTES: usize = 1024;

pub(super) enum Incoming {
    Method(u16, AMQPClass),
    Delivery(Delivery),
    /// A mandatory message that no queue took.
    Returned(Delivery),
}

#[derive(Default)]
pub(super) struct Delivery {
    pub key: Bytes,
    /// Still encoded.
    pub properties: Bytes,
    pub body: Bytes,
}

/// The message whose frames are arriving.
#[derive(Default)]
pub(super) struct Assembly {
    delivery: Delivery,
    returned: bool,
    missing: usize,
    body: BytesMut,
}

impl Assembly {
    /// Deliveries are read by hand: the library takes a routing key that is not UTF-8 for a broken connection.
    pub fn add(&mut self, raw: Bytes) -> Linked<Option<Incoming>> {
        let payload = raw.slice(7..raw.len() - 1);
        match raw[0] {
            1 if payload.starts_with(&BASIC_DELIVER) || payload.starts_with(&BASIC_RETURN) => {
                self.returned = payload.starts_with(&BASIC_RETURN);
                self.delivery.key = routing_key(payload, self.returned).ok_or_else(malformed)?;
                return Ok(None);
            }
            1 if payload.starts_with(&CONNECTION_START) => {
                let start = connection::AMQPMethod::Start(connection::Start::default());
                return Ok(Some(Incoming::Method(0, AMQPClass::Connection(start))));
            }
            1 if payload.len() <= MAX_METHOD_BYTES => {
                let Ok((_, AMQPFrame::Method(on, method))) = parse_frame(&raw[..]) else { return Err(malformed()) };
                return Ok(Some(Incoming::Method(on, method)));
            }
            2 if payload.len() >= 12 => {
                let size = usize::try_from((&payload[4..]).get_u64()).ok();
                self.missing = size.filter(|size| *size <= MAX_FRAME_BYTES).ok_or_else(malformed)?;
                self.delivery.properties = payload.slice(12..);
            }
            3 if payload.len() == self.missing && self.body.is_empty() => {
                self.delivery.body = payload;
                self.missing = 0;
            }
            3 if payload.len() <= self.missing => {
                self.body.reserve(self.missing);
                self.body.extend_from_slice(&payload);
                self.missing -= payload.len();
            }
            8 => return Ok(None),
            _ => return Err(malformed()),
        }
        if self.missing > 0 {
            return Ok(None);
        }
        let Self { mut delivery, returned, body, .. } = std::mem::take(self);
        if !body.is_empty() {
            delivery.body = body.freeze();
        }
        Ok(Some(if returned { Incoming::Returned(delivery) } else { Incoming::Delivery(delivery) }))
    }
}

pub(super) fn malformed() -> LinkError {
    LinkError::Down("the server sent something that is not AMQP 0-9-1; check the URL's scheme and port".into())
}

pub(super) fn split_frame(input: &mut BytesMut) -> Linked<Option<Bytes>> {
    match input[..] {
        [1 | 2 | 3 | 8, _, _, a, b, c, d, ..] => {
            let length = u32::from_be_bytes([a, b, c, d]) as usize + 8;
            Ok((input.len() >= length).then(|| input.split_to(length).freeze()))
        }
        [] | [1 | 2 | 3 | 8, ..] => Ok(None),
        _ => Err(malformed()),
    }
}

/// The key follows the exchange. Before that, a delivery has the consumer tag, the delivery tag and a flag, and a return
/// has a code and a text.
fn routing_key(method: Bytes, is_return: bool) -> Option<Bytes> {
    let after_string = |at: usize| Some(at + 1 + usize::from(*method.get(at)?)).filter(|end| *end <= method.len());
    let start = after_string(if is_return { after_string(6)? } else { after_string(4)? + 9 })?;
    Some(method.slice(start + 1..after_string(start)?))
}

pub fn fuzz_frames(data: &[u8]) {
    let (mut input, mut assembly) = (BytesMut::from(data), Assembly::default());
    while let Ok(Some(raw)) = split_frame(&mut input)
        && let Ok(incoming) = assembly.add(raw)
    {
        if let Some(Incoming::Delivery(delivery)) = incoming {
            let (mut meta, _) = properties::read(&delivery.properties);
            drop(properties::write(&meta, "m", Some(&delivery.key)));
            meta.native = None;
            drop(properties::write(&meta, "m", None));
        }
    }
}
