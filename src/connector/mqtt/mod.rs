//! MQTT 5 brokers. Packets are rumqttc's; the connection is ours, so that reads, writes and acknowledgements batch.

mod log;
mod packets;
mod session;
mod sink;
mod source;
pub(super) mod watch;

pub use log::fuzz_log;
pub use packets::fuzz_packets;

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{
    Connector, Dial, Endpoint, Linked, Profile, Protocol, Reading, SESSION_EXPIRY, Scheme, Sink, Source, Writing,
};
use crate::engine::Queue;
use crate::topic::{Filter, Naming, Pattern};

/// On retained messages: who made the copy, so that a later run can tell its own from other people's values.
const OWNER_PROPERTY: &str = "Topic-Relay-Owner";

/// Mosquitto drops any packet, an answer too, that finds this many waiting for the client's socket.
const QUEUE: Queue = Queue { length: 1000, setting: "the broker's queue limit: on Mosquitto, `max_queued_messages`" };
/// Unsubscribing from this changes nothing. Unlike a ping's, its answer has an identifier and waits its turn.
const PROBE_FILTER: &str = "topic-relay-probe";

/// Mosquitto disconnects a client that sends a deeper name.
const NAMING: Naming = Naming { max_levels: 201, ..Naming::without(|c| matches!(c, '+' | '#') || is_forbidden(c)) };

/// A broker disconnects a client that sends one of these in any string.
fn is_forbidden(c: char) -> bool {
    c.is_control() || matches!(u32::from(c), 0xFDD0..=0xFDEF) || u32::from(c) & 0xFFFE == 0xFFFE
}

fn write_filter(filter: &Filter) -> Option<String> {
    // `+/#` and `#` match the same topics, and only the second is what operators expect to see.
    if *filter == Filter::branch("") { Some("#".into()) } else { NAMING.write_filter(filter, "+", Some("#")) }
}

pub(super) const PROFILE: Profile = Profile {
    name: "MQTT",
    schemes: &[
        Scheme { name: "mqtt", port: 1883, tls: false },
        Scheme { name: "mqtts", port: 8883, tls: true },
        Scheme { name: "mqtt+ws", port: 80, tls: false },
        Scheme { name: "mqtt+wss", port: 443, tls: true },
    ],
    keys: &["sessionExpiryMs"],
    headers: true,
    retains: true,
    topic_properties: false,
    redelivers: Some("messages published at QoS 1 or 2"),
    confirms: "the broker has taken it",
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mqtt {
    pub session_expiry: Duration,
}

impl Default for Mqtt {
    fn default() -> Self {
        Self { session_expiry: SESSION_EXPIRY }
    }
}

impl Mqtt {
    pub(super) fn of(endpoint: &Endpoint) -> &Self {
        let Protocol::Mqtt(settings) = &endpoint.protocol else { unreachable!("a connector gets only its own kind") };
        settings
    }
}

impl Connector for Mqtt {
    fn naming(&self) -> Naming {
        NAMING
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        vec![source::taggable(pattern.cover()).into()]
    }

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial, reading).boxed()
    }

    fn sink(&self, dial: Dial, _: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial).boxed()
    }

    fn kept(&self, dial: Dial, _: Reading, removes: bool) -> BoxFuture<'static, Linked<Option<String>>> {
        source::kept(dial, removes).boxed()
    }
}
