//! MQTT 5 brokers. Packets are rumqttc's; the connection is ours, so that reads, writes and acknowledgements batch.

mod log;
mod packets;
mod session;
mod sink;
mod source;
mod watch;

pub use log::fuzz_log;
pub use packets::fuzz_packets;

use std::convert::Infallible;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Board, Capabilities, Connector, Dial, Endpoint, Linked, Reading, Scheme, Signal, Sink, Source, Writing};
use crate::topic::{Filter, Naming, Pattern};

/// On retained messages: who made the copy, so that a later run can tell its own leftovers from other people's values.
const OWNER_PROPERTY: &str = "Topic-Relay-Owner";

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

pub(super) struct Mqtt;

impl Connector for Mqtt {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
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
        }
    }

    fn naming(&self, _: &Endpoint) -> Naming {
        NAMING
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        vec![source::taggable(pattern.cover()).into()]
    }

    fn signal(&self, _: &Endpoint) -> Signal {
        Signal {
            how: "pushed by Mosquitto's log topics (`log_dest topic`, `log_type subscribe` and `unsubscribe`)".into(),
            blind_spots: "subscriptions older than the relay's connection are counted but not named, and other brokers give no signal",
        }
    }

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial, reading).boxed()
    }

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial, writing).boxed()
    }

    fn watch<'a>(&self, dial: Dial, board: &'a Board) -> BoxFuture<'a, Linked<Infallible>> {
        watch::run(dial, board).boxed()
    }
}
