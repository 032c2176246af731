//! RabbitMQ over AMQP 0-9-1. Frames are amq-protocol's; the connection is ours, so that it shares the service's task.

mod frames;
mod management;
mod properties;
mod session;
mod sink;
mod source;
mod tables;
pub(super) mod watch;

pub use frames::fuzz_frames;

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{
    Connector, Dial, Endpoint, Linked, Profile, Protocol, Reading, SESSION_EXPIRY, Scheme, Sink, Source, Writing,
};
use crate::topic::Naming;

const NAMING: Naming =
    Naming { separator: '.', reserved: "\0", reserved_levels: &["*", "#"], max_bytes: 255, ..Naming::PLAIN };

pub(super) const PROFILE: Profile = Profile {
    name: "RabbitMQ",
    schemes: &[Scheme { name: "amqp", port: 5672, tls: false }, Scheme { name: "amqps", port: 5671, tls: true }],
    keys: &["exchange", "sessionExpiryMs", "managementUrl", "pollIntervalMs", "queue", "sourceQueue"],
    headers: true,
    retains: false,
    topic_properties: false,
    redelivers: Some("every message"),
    confirms: "the broker has put it in every queue that is bound for it. An exchange keeps nothing for absent consumers: a message that no queue takes is dropped, and counted as `unrouted`",
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RabbitMq {
    pub exchange: String,
    /// How long the broker keeps the service's queue.
    pub session_expiry: Duration,
}

impl Default for RabbitMq {
    fn default() -> Self {
        Self { exchange: Self::DEFAULT_EXCHANGE.into(), session_expiry: SESSION_EXPIRY }
    }
}

impl RabbitMq {
    pub const DEFAULT_EXCHANGE: &str = "amq.topic";

    pub(super) fn of(endpoint: &Endpoint) -> &Self {
        let Protocol::RabbitMq(settings) = &endpoint.protocol else {
            unreachable!("a connector gets only its own kind")
        };
        settings
    }
}

impl Connector for RabbitMq {
    fn naming(&self) -> Naming {
        NAMING
    }

    fn namespace(&self, url: &url::Url) -> String {
        format!("{}\n{}", url.path().trim_start_matches('/'), self.exchange)
    }

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial, reading).boxed()
    }

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial, writing).boxed()
    }

    fn kept(&self, dial: Dial, _: Reading, removes: bool) -> BoxFuture<'static, Linked<Option<String>>> {
        source::kept(dial, removes).boxed()
    }
}
