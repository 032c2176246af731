//! Each kind of server in three roles: a [`Source`], a [`Sink`] and a demand watcher.
//!
//! A connector knows its server's protocol and nothing else. Reconnecting, resubscribing, backlogs and counting belong
//! to the service. Sources and sinks are polled by the service's own task, so a message crosses no channel.

mod board;
mod client;
mod endpoint;
mod holdings;
mod mqtt;
mod nats;
mod rabbitmq;
mod receipts;
mod redis;
mod relay;
mod roster;
mod transport;
mod wire;

pub use board::{Board, Listener, News};
pub use client::{Publisher, Subscriber};
pub use endpoint::{Dial, Endpoint, Identity, safe_name};
pub use nats::KeyValue;

use std::convert::Infallible;
use std::task::Context;

use bytes::Bytes;
use futures::future::BoxFuture;
use url::Url;

use crate::demand::{Step, Tag};
use crate::server::Properties;
use crate::topic::{Address, Filter, Message, Naming, Pattern, Selector};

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

    pub fn connector(self) -> &'static dyn Connector {
        match self {
            Self::Relay => &relay::Relay,
            Self::Mqtt => &mqtt::Mqtt,
            Self::Nats => &nats::Nats,
            Self::Redis => &redis::Redis,
            Self::RabbitMq => &rabbitmq::RabbitMq,
        }
    }

    pub fn capabilities(self) -> &'static Capabilities {
        self.connector().capabilities()
    }
}

/// What a kind of server can do. `check` and the service reason from this alone.
pub struct Capabilities {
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

/// How demand is learned from one server, in words for `check`.
pub struct Signal {
    pub how: String,
    pub blind_spots: &'static str,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// The server cannot be reached, or the link broke. Try again.
    #[error("{0}")]
    Down(String),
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
            Self::Down(text) => Self::Down(format!("{text}; if this lasts, check that the URL's scheme fits the port")),
            other => other,
        }
    }

    fn about(mut self, subject: &str) -> Self {
        let (Self::Down(text) | Self::Refused(text) | Self::Poisoned(text)) = &mut self;
        *text = format!("{subject}: {text}");
        self
    }
}

const LOGIN_KEYS: &str = "`principal` and `password`, or the login in the URL";

pub type Linked<T> = Result<T, LinkError>;

pub trait Connector: Sync {
    fn capabilities(&self) -> &'static Capabilities;

    fn naming(&self, endpoint: &Endpoint) -> Naming;

    /// The narrowest patterns that the server can subscribe to and that together cover `pattern`.
    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        vec![pattern.cover().clone().into()]
    }

    /// The part of a URL that picks one of several separate trees on a server.
    fn namespace<'a>(&self, _url: &'a Url) -> &'a str {
        ""
    }

    /// The schemes of a URL under `demand`: plain, with TLS, and any other spellings of the plain one.
    fn demand_schemes(&self) -> &'static [&'static str] {
        &[]
    }

    fn signal(&self, endpoint: &Endpoint) -> Signal;

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>>;

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>>;

    /// Keeps `board` equal to the server's subscriptions until the link fails.
    fn watch<'a>(&self, dial: Dial, board: &'a Board) -> BoxFuture<'a, Linked<Infallible>>;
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
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Writing {
    pub queue: Option<String>,
    pub properties: Properties,
    /// Every path that could be written to.
    pub image: Vec<Filter>,
    /// Whether to look there for the copies that earlier connections left.
    pub lists_leftovers: bool,
    /// Messages may be renamed or split, so one that the source identifies can become several on this server.
    pub multiplies: bool,
}

pub trait Link: Send {
    /// Writes what is buffered and keeps the heartbeat. Pass `listening` false while the link is not being read.
    /// Returns whether everything has been written.
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool>;

    /// Buffers a goodbye. With `forget`, the server is to drop what it keeps for this service.
    fn close(&mut self, _forget: bool) {}
}

pub enum SourceEvent {
    Message {
        name: Bytes,
        tag: Tag,
        message: Message,
    },
    Answered {
        request: u64,
        refusal: Option<String>,
    },
    /// What came before this was queued in a resumed session, and is no answer to any request of this connection.
    CaughtUp,
}

pub trait Source: Link {
    /// Buffers a request, to be answered by a [`SourceEvent::Answered`]. Returns a subscription's tag.
    fn request(&mut self, number: u64, step: &Step) -> Tag;

    /// Appends what has arrived. Returns whether more may be ready at once.
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool>;

    /// Whether any message read so far awaits [`Self::acknowledge`].
    fn awaits_acknowledgement(&self) -> bool {
        false
    }

    /// Acknowledges the first `count` messages of this connection.
    fn acknowledge(&mut self, _count: u64) {}

    /// Whether the server still had this service's subscriptions from an earlier connection.
    fn resumed(&self) -> bool {
        false
    }

    /// The subscription, perhaps an earlier run's, that delivered a message on `path` with this tag.
    fn identify(&self, _tag: Tag, _path: &str) -> Option<Filter> {
        None
    }

    /// Has the current value of a subscribed path sent again, on a server that may leave some out of a large replay.
    /// Returns whether it has asked.
    fn recheck(&mut self, _path: &str) -> bool {
        false
    }

    /// Every wanted subscription is confirmed, so an earlier run's can go. With `idle`, nothing is wanted or
    /// unacknowledged. Returns whether the link must be closed, forgetting, and made anew to achieve that.
    fn discard_inherited(&mut self, _idle: bool) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    InvalidName,
    TooLarge {
        limit: usize,
    },
    /// Sending it again cannot help.
    Permanent(String),
    Temporary(String),
    /// The part of the server that should take it is away, which says nothing about the message.
    Unavailable(String),
}

/// `Confirmed` and `Refused` account for the written messages, in order.
pub enum SinkEvent {
    Confirmed(u64),
    Refused(Refusal),
    /// The oldest unconfirmed message of this name is refused, though a `Confirmed` will cover it.
    Denied {
        name: Bytes,
        reason: String,
    },
    /// The last message confirmed had no subscriber.
    Unheard,
    /// A copy that this service has made. It `stands_in` if it was written as [`crate::topic::Role::Latest`].
    Leftover {
        path: std::sync::Arc<str>,
        stands_in: bool,
    },
    LeftoversListed,
}

pub trait Sink: Link {
    fn has_room(&self) -> bool;

    /// Buffers a message, marked as having crossed this relay.
    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal>;

    /// Asks for word of the written messages that get none by themselves.
    fn fence(&mut self) {}

    /// Appends what has arrived. Returns whether more may be ready at once.
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool>;

    /// Why the server has said that it is not reading.
    fn blocked(&self) -> Option<&str> {
        None
    }
}

#[doc(hidden)]
pub mod fuzz {
    //! The parsers of this module, for the fuzz targets.
    pub use super::mqtt::{fuzz_log as mosquitto_log, fuzz_packets as mqtt_packets};
    pub use super::nats::fuzz_frames as nats_frames;
    pub use super::redis::fuzz_replies as redis_replies;
}
