//! Each kind of server as a [`Source`] and a [`Sink`], and the [`Watcher`]s that learn its demand.
//!
//! A connector knows its server's protocol and nothing else. Reconnecting, resubscribing, backlogs and counting belong
//! to the engine and its driver. Sources and sinks are polled by the service's own task, so a message crosses no channel.

mod client;
mod endpoint;
mod interest;
mod mqtt;
mod nats;
mod own_subscriptions;
mod rabbitmq;
mod receipts;
mod redis;
mod relay;
mod subscription_counts;
mod transport;
mod watcher;
mod wire;

pub use client::{Publisher, Subscriber};
pub use endpoint::{Dial, Endpoint, Identity, safe_name};
pub use interest::{InterestSet, Listener, News};
pub use mqtt::Mqtt;
pub use nats::{KeyValue, Nats, Streams, is_prefix};
pub use rabbitmq::RabbitMq;
pub use redis::Redis;
pub use watcher::{Signal, Watcher};

use std::task::Context;
use std::time::Duration;

use futures::future::BoxFuture;
use url::Url;

use crate::engine::{SinkEvent, SinkPort, SourceEvent, SourcePort};
use crate::server::Properties;
use crate::topic::{Filter, Naming, Pattern, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Relay,
    Mqtt,
    Nats,
    Redis,
    RabbitMq,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Relay, Self::Mqtt, Self::Nats, Self::Redis, Self::RabbitMq];

    pub fn profile(self) -> &'static Profile {
        match self {
            Self::Relay => &relay::PROFILE,
            Self::Mqtt => &mqtt::PROFILE,
            Self::Nats => &nats::PROFILE,
            Self::Redis => &redis::PROFILE,
            Self::RabbitMq => &rabbitmq::PROFILE,
        }
    }
}

/// How long a server keeps a service's subscriptions and messages while the relay is away, unless that is stated.
const SESSION_EXPIRY: Duration = Duration::from_secs(24 * 3600);

/// A kind of server, with the settings that only it has. Each is that kind's [`Connector`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Relay,
    Mqtt(Mqtt),
    Nats(Nats),
    Redis(Redis),
    RabbitMq(RabbitMq),
}

impl Protocol {
    pub fn with_defaults(kind: Kind) -> Self {
        match kind {
            Kind::Relay => Self::Relay,
            Kind::Mqtt => Self::Mqtt(Mqtt::default()),
            Kind::Nats => Self::Nats(Nats::default()),
            Kind::Redis => Self::Redis(Redis::default()),
            Kind::RabbitMq => Self::RabbitMq(RabbitMq::default()),
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Relay => Kind::Relay,
            Self::Mqtt(_) => Kind::Mqtt,
            Self::Nats(_) => Kind::Nats,
            Self::Redis(_) => Kind::Redis,
            Self::RabbitMq(_) => Kind::RabbitMq,
        }
    }

    pub fn connector(&self) -> &dyn Connector {
        match self {
            Self::Relay => &relay::Relay,
            Self::Mqtt(mqtt) => mqtt,
            Self::Nats(nats) => nats,
            Self::Redis(redis) => redis,
            Self::RabbitMq(rabbitmq) => rabbitmq,
        }
    }
}

/// What holds for every server of a kind, and so what `check` can say. Each connection states the rest for itself.
pub struct Profile {
    pub name: &'static str,
    pub schemes: &'static [Scheme],
    /// The configuration keys that only some kinds take, and this one does.
    pub keys: &'static [&'static str],
    /// Messages can carry loop marks.
    pub headers: bool,
    /// Topics have a current value.
    pub retains: bool,
    /// Topics have a type, an owner, a persistence and perhaps a history. Demand then depends on who asks.
    pub topic_properties: bool,
    /// Which messages a subscription gets again until they are acknowledged, if any.
    pub redelivers: Option<&'static str>,
    /// What a confirmed message has achieved there.
    pub confirms: &'static str,
}

pub struct Scheme {
    pub name: &'static str,
    pub port: u16,
    pub tls: bool,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// The server cannot be reached, or the link broke. Try again.
    #[error("{0}")]
    Down(String),
    /// The other end closed the link, with no reason that rules out the messages in flight. Try again.
    #[error("{0}")]
    Closed(String),
    /// The server is there, but a login, a right or a setting is wrong. Somebody has to act.
    #[error("{0}")]
    Refused(String),
    /// The server closed the link over one of the messages in flight, without saying which.
    #[error("{0}")]
    Poisoned(String),
}

impl LinkError {
    /// The usual refusal of a login.
    fn bad_login() -> Self {
        Self::Refused(format!("the login was refused; check {LOGIN_KEYS}"))
    }

    /// For a link that fails before the server's first word, as it does when only one side speaks TLS.
    fn at_greeting(self) -> Self {
        match self {
            Self::Down(text) | Self::Closed(text) => {
                Self::Down(format!("{text}; if this lasts, check that the URL's scheme fits the port"))
            }
            other => other,
        }
    }

    fn about(mut self, subject: &str) -> Self {
        let (Self::Down(text) | Self::Closed(text) | Self::Refused(text) | Self::Poisoned(text)) = &mut self;
        *text = format!("{subject}: {text}");
        self
    }
}

const LOGIN_KEYS: &str = "`principal` and `password`, or the login in the URL";

pub type Linked<T> = Result<T, LinkError>;

pub trait Connector: Sync {
    fn naming(&self) -> Naming;

    /// The narrowest patterns that the server can subscribe to and that together cover `pattern`.
    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        vec![pattern.cover().clone().into()]
    }

    /// What picks one of several separate trees on the server at `url`.
    fn namespace(&self, _url: &Url) -> String {
        String::new()
    }

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>>;

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>>;

    /// The session, queue or consumer that the server keeps for this service, in words. With `removes`, it is deleted.
    fn kept(&self, _dial: Dial, _reading: Reading, _removes: bool) -> BoxFuture<'static, Linked<Option<String>>> {
        Box::pin(async { Ok(None) })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reading {
    /// Subscriptions that end with the connection.
    #[default]
    Passing,
    /// Subscriptions that the server keeps, with their unacknowledged messages, while the relay is away.
    Durable,
    Queue(String),
    /// With the selector, if the service passes on only a part of it.
    Stream(String, Option<Selector>),
    /// The current values of a stream, as far as they are subscribed to.
    StreamValues(String),
}

impl Reading {
    pub fn stream(&self) -> Option<&str> {
        match self {
            Self::Stream(stream, _) | Self::StreamValues(stream) => Some(stream),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Writing {
    pub queue: Option<String>,
    pub properties: Properties,
    /// Every path that could be written to.
    pub image: Vec<Filter>,
    /// While the relay is away, a topic-relay server is to keep the copies that somebody subscribes to.
    pub lingers: bool,
}

pub trait Link: Send {
    /// Writes what is buffered and keeps the heartbeat. Pass `listening` false while the link is not being read.
    /// Returns whether everything has been written.
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool>;

    /// Buffers a goodbye. With `forget`, the server is to drop what it keeps for this service.
    fn close(&mut self, _forget: bool) {}
}

pub trait Source: Link + SourcePort {
    /// Appends what has arrived. Returns whether more may be ready at once.
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool>;

    /// Whether the server has granted a subscription only without acknowledgements.
    fn is_downgraded(&self) -> bool {
        false
    }

    /// How long the server keeps the session, if that is less than was asked for.
    fn shortened_expiry(&self) -> Option<Duration> {
        None
    }
}

pub trait Sink: Link + SinkPort {
    /// Whether a stream could take messages without being able to say so.
    fn hides_streams(&self) -> bool {
        false
    }

    /// Appends what has arrived. Returns whether more may be ready at once.
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool>;
}

#[doc(hidden)]
pub mod fuzz {
    //! The parsers of this module, for the fuzz targets.
    pub use super::mqtt::{fuzz_log as mosquitto_log, fuzz_packets as mqtt_packets};
    pub use super::nats::fuzz_frames as nats_frames;
    pub use super::rabbitmq::fuzz_frames as amqp_frames;
    pub use super::redis::fuzz_replies as redis_replies;
}
