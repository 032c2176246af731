//! Incoming packets. Three are read here and not by rumqttc, which misplaces the payload of a PUBLISH with several
//! subscription identifiers, and takes Mosquitto's PUBACK 0x95 and short DISCONNECT for malformed.

use bytes::{Buf, Bytes, BytesMut};
use rumqttc::mqttbytes::v5::{DisconnectReasonCode, Packet};

use super::OWNER_PROPERTY;
use crate::connector::{LinkError, Linked};
use crate::demand::Tag;
use crate::topic::{Meta, unix_millis};

pub(super) enum Incoming {
    Publish(Publish),
    PubAck { packet_id: u16, reason: u8 },
    Other(Box<Packet>),
}

pub(super) struct Publish {
    pub topic: Bytes,
    pub payload: Bytes,
    pub retain: bool,
    /// `None` at QoS 0.
    pub packet_id: Option<u16>,
    /// The subscription identifier. 0 if there is none, or if the broker has merged several copies into this one.
    pub tag: Tag,
    pub meta: Option<Box<Meta>>,
    pub owner: Option<String>,
}

impl Incoming {
    pub fn other(self) -> Option<Packet> {
        if let Self::Other(packet) = self { Some(*packet) } else { None }
    }
}

/// A variable-length integer, and how many bytes it takes.
fn varint(bytes: &[u8]) -> Option<(usize, usize)> {
    let length = bytes.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
    Some((bytes[..length].iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7F)), length))
}

pub(super) fn decode(input: &mut BytesMut) -> Linked<Option<Incoming>> {
    let malformed = |cause: &str| LinkError::Down(format!("the broker sent a malformed packet: {cause}"));
    let Some((length, digits)) = input.get(1..).and_then(varint) else {
        return if input.len() > 4 { Err(malformed("its length has no end")) } else { Ok(None) };
    };
    let (first, start, end) = (input[0], 1 + digits, 1 + digits + length);
    let packet = match (first >> 4, input.get(start..end)) {
        (_, None) => return Ok(None),
        (3, _) => {
            Incoming::Publish(read_publish(input.split_to(end).freeze(), start).ok_or_else(|| malformed("PUBLISH"))?)
        }
        (4, Some(&[high, low, ref rest @ ..])) => {
            let answer = Incoming::PubAck {
                packet_id: u16::from_be_bytes([high, low]),
                reason: rest.first().copied().unwrap_or(0),
            };
            input.advance(end);
            answer
        }
        (14, Some(body)) => return Err(disconnected(body.first().copied().unwrap_or(0))),
        _ => Incoming::Other(Box::new(
            Packet::read(&mut input.split_to(end), None).map_err(|error| malformed(&error.to_string()))?,
        )),
    };
    Ok(Some(packet))
}

fn disconnected(reason: u8) -> LinkError {
    use DisconnectReasonCode::{
        ImplementationSpecificError, MalformedPacket, NotAuthorized, PacketTooLarge, PayloadFormatInvalid,
        ProtocolError, TopicNameInvalid, UnspecifiedError,
    };
    match DisconnectReasonCode::try_from(reason) {
        Ok(code @ (PacketTooLarge | TopicNameInvalid | PayloadFormatInvalid | MalformedPacket | ProtocolError)) => {
            LinkError::Poisoned(format!("the broker disconnected: {code:?}"))
        }
        Ok(code @ (NotAuthorized | UnspecifiedError | ImplementationSpecificError)) => {
            LinkError::Closed(format!("the broker disconnected: {code:?}"))
        }
        Ok(code) => LinkError::Down(format!("the broker disconnected: {code:?}")),
        Err(_) => LinkError::Down(format!("the broker disconnected with reason {reason:#04X}")),
    }
}

fn take_binary<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = rest.try_get_u16().ok()?;
    rest.split_off(..usize::from(length))
}

fn take_text(rest: &mut &[u8]) -> Option<String> {
    take_binary(rest).map(|text| String::from_utf8_lossy(text).into())
}

fn take_varint(rest: &mut &[u8]) -> Option<usize> {
    let (value, length) = varint(rest)?;
    rest.advance(length);
    Some(value)
}

fn read_publish(mut packet: Bytes, start: usize) -> Option<Publish> {
    let mut rest = &packet[start..];
    let topic = packet.slice_ref(take_binary(&mut rest)?);
    let packet_id = if packet[0] & 0b110 == 0 { None } else { Some(rest.try_get_u16().ok()?) };
    let length = take_varint(&mut rest)?;
    let mut properties = rest.split_off(..length)?;
    let (mut tag, mut meta, mut owner) = (None, None::<Box<Meta>>, None);
    while let Ok(property) = properties.try_get_u8() {
        if property == 0x0B {
            let id = take_varint(&mut properties)? as Tag;
            tag = Some(tag.map_or(id, |_| 0));
            continue;
        }
        let meta = meta.get_or_insert_default();
        match property {
            0x01 => meta.declared_utf8 = properties.try_get_u8().ok()? == 1,
            0x02 => meta.expires_at = Some(unix_millis() + u64::from(properties.try_get_u32().ok()?.max(1)) * 1000),
            0x03 => meta.content_type = Some(take_text(&mut properties)?),
            0x08 => meta.reply_to = Some(take_text(&mut properties)?),
            0x09 => meta.correlation = Some(Bytes::copy_from_slice(take_binary(&mut properties)?)),
            0x26 => match (take_text(&mut properties)?, take_text(&mut properties)?) {
                (name, value) if name == OWNER_PROPERTY => owner = Some(value),
                (name, value) => meta.add_header(name, value),
            },
            _ => return None,
        }
    }
    let (retain, payload_start) = (packet[0] & 1 == 1, packet.len() - rest.len());
    packet.advance(payload_start);
    Some(Publish { topic, payload: packet, retain, packet_id, tag: tag.unwrap_or(0), meta, owner })
}

pub fn fuzz_packets(data: &[u8]) {
    let mut input = BytesMut::from(data);
    while let Ok(Some(_)) = decode(&mut input) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_copy_keeps_its_payload_and_belongs_to_no_one_subscription() {
        let mut input = BytesMut::from(&b"\x30\x0E\x00\x01a\x08\x0B\x01\x0B\x02\x0B\x03\x01\x01hi"[..]);
        let Ok(Some(Incoming::Publish(publish))) = decode(&mut input) else { panic!("not a PUBLISH") };
        assert_eq!((&publish.payload[..], publish.tag, publish.meta.unwrap().declared_utf8), (&b"hi"[..], 0, true));
    }

    #[test]
    fn a_disconnect_with_only_a_reason_is_read() {
        assert!(matches!(decode(&mut BytesMut::from(&[0xE0, 1, 0x95][..])), Err(LinkError::Poisoned(_))));
    }
}
