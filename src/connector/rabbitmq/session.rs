//! One AMQP connection: the handshake, calls and publishing.

use amq_protocol::frame::{AMQPFrame, gen_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, connection, exchange, queue};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use bytes::{BufMut, Bytes};
use percent_encoding::percent_decode_str;

use super::RabbitMq;
use super::frames::{Assembly, Delivery, Incoming, malformed, split_frame};
use super::management::Management;
use crate::connector::transport::{self, in_time};
use crate::connector::wire::Wire;
use crate::connector::{Dial, LinkError, Linked};

pub(super) const DATA: u16 = 1;
/// For calls that may fail, since a failure closes its channel.
pub(super) const CONTROL: u16 = 2;
/// AMQP's own heartbeats get no reply, so the ping is a harmless call on a channel of its own.
const PINGS: u16 = 3;
/// The flag that has a message returned if no queue takes it.
const MANDATORY: u8 = 1;
pub(super) const NOT_FOUND: u16 = 404;
/// The second is a plugin's, and routes as the type that it is given.
const ROUTES_BY_TOPIC: [&str; 2] = ["topic", "x-delayed-message"];

/// Builds a method from its class, its name and the fields that are not at their defaults.
macro_rules! method {
    ($class:ident :: $variant:ident :: $name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let fields = amq_protocol::protocol::$class::$name { $($field $(: $value)?,)* ..Default::default() };
        amq_protocol::protocol::AMQPClass::$variant(amq_protocol::protocol::$class::AMQPMethod::$name(fields))
    }};
}
pub(super) use method;

pub(super) enum Frame {
    Method(u16, AMQPClass),
    Delivery(Delivery),
    /// A mandatory message that no queue took.
    Returned(Delivery),
    Closed(u16, Failure),
    Pong,
}

pub(super) struct Failure {
    pub code: u16,
    pub text: String,
}

impl Failure {
    fn is_absence(&self) -> bool {
        self.code == NOT_FOUND && !self.text.contains("is down")
    }
}

impl From<Failure> for LinkError {
    fn from(failure: Failure) -> Self {
        let text = format!("the broker said: {}", failure.text);
        // An earlier connection of this service that the broker has not yet found dead, or a queue between nodes.
        if text.contains("exclusive use") || text.contains("is down") { Self::Down(text) } else { Self::Refused(text) }
    }
}

pub(super) struct Session {
    pub wire: Wire,
    assembly: Assembly,
    max_body_bytes: usize,
}

pub(super) fn short(text: &str) -> ShortString {
    ShortString::truncated(text)
}

pub(super) fn table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    entries.into_iter().map(|(name, value)| (short(name), value)).collect::<std::collections::BTreeMap<_, _>>().into()
}

pub(super) fn virtual_host(dial: &Dial) -> String {
    let named = percent_decode_str(dial.url().path().strip_prefix('/').unwrap_or_default()).decode_utf8_lossy();
    if named.is_empty() { "/".into() } else { named.into() }
}

/// RabbitMQ's own default login, which it accepts only over loopback.
pub(super) fn login(dial: &Dial) -> Linked<(String, String)> {
    Ok((dial.endpoint.principal.clone().unwrap_or("guest".into()), dial.password()?.unwrap_or("guest".into())))
}

impl Session {
    pub async fn open(dial: &Dial, name: &str, virtual_host: &str) -> Linked<Self> {
        let wire = Wire::new(transport::open(dial).await?.0, dial);
        let mut session = Self { wire, assembly: Assembly::default(), max_body_bytes: 0 };
        session.wire.put(&[b"AMQP\0\0\x09\x01"]);
        session.next().await?;
        let capabilities =
            ["authentication_failure_close", "consumer_cancel_notify", "connection.blocked", "basic.nack"];
        let capabilities = AMQPValue::FieldTable(table(capabilities.map(|name| (name, AMQPValue::Boolean(true)))));
        let (user, password) = login(dial)?;
        let start = method!(connection::Connection::StartOk {
            client_properties: table([
                ("connection_name", AMQPValue::LongString(name.into())),
                ("capabilities", capabilities)
            ]),
            mechanism: short("PLAIN"),
            response: format!("\0{user}\0{password}").into(),
            locale: short("en_US"),
        });
        let AMQPClass::Connection(connection::AMQPMethod::Tune(tune)) = session.call(0, start).await?? else {
            return Err(malformed());
        };
        let frame_max = if tune.frame_max == 0 { 128 << 10 } else { tune.frame_max.max(4096) };
        let heartbeat = (dial.endpoint.heartbeat / 2).as_secs_f32().ceil().max(1.0) as u16;
        session.max_body_bytes = frame_max as usize - 8;
        session.send(0, method!(connection::Connection::TuneOk { channel_max: PINGS, frame_max, heartbeat }));
        session.call(0, method!(connection::Connection::Open { virtual_host: short(virtual_host) })).await??;
        for channel in [DATA, CONTROL, PINGS] {
            session.call(channel, method!(channel::Channel::Open {})).await??;
        }
        session.wire.ping = encode(PINGS, method!(basic::Basic::Qos {}));
        Ok(session)
    }

    pub fn send(&mut self, channel: u16, method: AMQPClass) {
        self.wire.put(&[&encode(channel, method)]);
    }

    /// After a failure the channel is open again.
    pub async fn call(&mut self, channel: u16, method: AMQPClass) -> Linked<Result<AMQPClass, Failure>> {
        self.send(channel, method);
        loop {
            match self.next().await? {
                Frame::Method(_, AMQPClass::Channel(channel::AMQPMethod::OpenOk(_))) if !self.wire.ping.is_empty() => {}
                Frame::Method(on, reply) if on == channel => return Ok(Ok(reply)),
                Frame::Closed(_, failure) => return Ok(Err(failure)),
                _ => {}
            }
        }
    }

    /// Whether what a passive declaration names exists.
    pub async fn exists(&mut self, dial: &Dial, passive: AMQPClass) -> Linked<bool> {
        match in_time(dial, self.call(CONTROL, passive)).await?? {
            Err(failure) if !failure.is_absence() => Err(failure.into()),
            outcome => Ok(outcome.is_ok()),
        }
    }

    pub async fn require_exchange(&mut self, dial: &Dial) -> Linked<()> {
        let name = &RabbitMq::of(&dial.endpoint).exchange;
        let flaw = if !self.exists(dial, passive_exchange(name)).await? {
            "does not exist; declare it as a topic exchange".into()
        } else if let Some(kind) = self.exchange_type(dial).await?.filter(|kind| !ROUTES_BY_TOPIC.contains(&&**kind)) {
            format!("is of the type `{kind}`, which does not route by topic; use a topic exchange")
        } else {
            return Ok(());
        };
        Err(LinkError::Refused(format!("the exchange `{name}` {flaw}, or correct `exchange`")))
    }

    /// AMQP gives the type away only by refusing to declare another, and only to a user who may configure the exchange.
    async fn exchange_type(&mut self, dial: &Dial) -> Linked<Option<String>> {
        let name = &RabbitMq::of(&dial.endpoint).exchange;
        if name == RabbitMq::DEFAULT_EXCHANGE {
            return Ok(None);
        }
        if let Some(management) = Management::of(dial)
            && let Ok(kind) = management.exchange_type().await
        {
            return Ok(Some(kind));
        }
        let declaration =
            method!(exchange::Exchange::Declare { exchange: short(name), kind: short("topic"), durable: true });
        let Err(failure) = in_time(dial, self.call(CONTROL, declaration)).await?? else { return Ok(None) };
        if failure.code == 403 {
            tracing::warn!(
                "this user may not ask whether `{name}` is a topic exchange, and no other type would route right"
            );
        }
        let current = failure.text.rsplit_once("but current is ").filter(|(start, _)| start.contains("arg 'type'"));
        Ok(current.map(|(_, kind)| kind.trim_matches('\'').into()))
    }

    /// How many messages wait in a queue, if it exists.
    pub async fn depth(&mut self, dial: &Dial, name: &str) -> Linked<Option<u32>> {
        match in_time(dial, self.call(CONTROL, passive_queue(name))).await?? {
            Ok(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(state))) => Ok(Some(state.message_count)),
            Ok(_) => Err(malformed()),
            Err(failure) if failure.is_absence() => Ok(None),
            Err(failure) => Err(failure.into()),
        }
    }

    pub async fn next(&mut self) -> Linked<Frame> {
        loop {
            let raw = self.wire.receive(split_frame).await?;
            if let Some(frame) = self.interpret(raw)? {
                return Ok(frame);
            }
        }
    }

    /// The next frame that has been read already.
    pub fn buffered(&mut self) -> Linked<Option<Frame>> {
        while let Some(raw) = split_frame(&mut self.wire.input)? {
            if let Some(frame) = self.interpret(raw)? {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    pub fn publish(&mut self, exchange: &str, key: &[u8], properties: &[u8], body: &[u8]) {
        let (exchange_length, key_length) = ([exchange.len() as u8], [key.len() as u8]);
        self.put_frame(
            1,
            &[&[0, 60, 0, 40, 0, 0], &exchange_length, exchange.as_bytes(), &key_length, key, &[MANDATORY]],
        );
        self.put_frame(2, &[&[0, 60, 0, 0], &(body.len() as u64).to_be_bytes(), properties]);
        for chunk in body.chunks(self.max_body_bytes) {
            self.put_frame(3, &[chunk]);
        }
    }

    /// The properties of a message must fit one frame.
    pub fn max_properties_bytes(&self) -> usize {
        self.max_body_bytes - 12
    }

    pub fn close(&mut self) {
        self.send(0, method!(connection::Connection::Close { reply_code: 200 }));
    }

    fn put_frame(&mut self, kind: u8, pieces: &[&[u8]]) {
        self.wire.output.put_u8(kind);
        self.wire.output.put_u16(DATA);
        self.wire.output.put_u32(pieces.iter().map(|piece| piece.len() as u32).sum());
        self.wire.put(pieces);
        self.wire.output.put_u8(0xCE);
    }

    fn interpret(&mut self, raw: Bytes) -> Linked<Option<Frame>> {
        Ok(match self.assembly.add(raw)? {
            Some(Incoming::Method(on, method)) => Some(self.read_method(on, method)?),
            Some(Incoming::Delivery(delivery)) => Some(Frame::Delivery(delivery)),
            Some(Incoming::Returned(delivery)) => Some(Frame::Returned(delivery)),
            None => None,
        })
    }

    fn read_method(&mut self, on: u16, method: AMQPClass) -> Linked<Frame> {
        self.wire.keep_alive.answered();
        match method {
            AMQPClass::Connection(connection::AMQPMethod::Close(close)) => Err(match close.reply_code {
                403 => LinkError::bad_login(),
                530 => LinkError::Refused(format!("the broker said: {}", close.reply_text)),
                _ => LinkError::Down(format!("the broker said: {}", close.reply_text)),
            }),
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                self.send(on, method!(channel::Channel::CloseOk {}));
                self.send(on, method!(channel::Channel::Open {}));
                Ok(Frame::Closed(on, Failure { code: close.reply_code, text: close.reply_text.into() }))
            }
            AMQPClass::Basic(basic::AMQPMethod::Cancel(_)) => Err(LinkError::Down("the queue was deleted".into())),
            _ if on == PINGS && !self.wire.ping.is_empty() => Ok(Frame::Pong),
            method => Ok(Frame::Method(on, method)),
        }
    }
}

pub(super) fn passive_exchange(name: &str) -> AMQPClass {
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(exchange::Declare {
        exchange: short(name),
        passive: true,
        ..Default::default()
    }))
}

pub(super) fn passive_queue(name: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
        queue: short(name),
        passive: true,
        ..Default::default()
    }))
}

/// The arguments of a queue of the relay's own. A virtual host's default type may give up on a message, or be a stream.
pub(super) fn classic() -> FieldTable {
    table([("x-queue-type", AMQPValue::LongString("classic".into()))])
}

fn encode(channel: u16, method: AMQPClass) -> Vec<u8> {
    gen_frame(&AMQPFrame::Method(channel, method))(Vec::new().into()).map(|written| written.write).unwrap_or_default()
}
