//! NATS. Client libraries cannot open a leaf link, so one small protocol reader serves the leaf and the client links.

mod directory;
mod frames;
mod kv;
mod session;
mod sink;
mod source;
mod stream;
mod watch;

pub use frames::fuzz_frames;
pub use kv::KeyValue;

use std::convert::Infallible;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use super::{Board, Capabilities, Connector, Dial, Endpoint, Linked, Reading, Scheme, Signal, Sink, Source, Writing};
use crate::topic::{Filter, Naming, Pattern};

const NAMING: Naming = Naming {
    separator: '.',
    reserved: " \t\r\n\x0C\0",
    reserved_levels: &["", "*", ">"],
    // The server closes a link whose control line passes 4096 bytes, and the line holds more than the subject.
    max_bytes: 3900,
    ..Naming::PLAIN
};

fn read_filter(subject: &str) -> Filter {
    NAMING.read_filter(subject, "*", ">", 1)
}

/// For a filter from `narrowest`, whose last level is wild if it is open.
fn write_filter(filter: &Filter) -> Option<String> {
    let mut subject = NAMING.write_filter(filter, "*", None)?;
    if filter.is_open() {
        subject.pop();
        subject.push('>');
    }
    Some(subject)
}

pub(super) struct Nats;

impl Connector for Nats {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
            name: "NATS",
            schemes: &[
                Scheme { name: "nats", port: 4222, tls: false },
                Scheme { name: "nats+tls", port: 4222, tls: true },
            ],
            keys: &[
                "token",
                "credentialsFile",
                "sessionExpiryMs",
                "leafUrl",
                "pollIntervalMs",
                "sourceStream",
                "cluster",
            ],
            headers: true,
            retains: false,
            topic_properties: false,
            redelivers: None,
            confirms: "the server has taken it, or stored it if its subject belongs to a stream",
        }
    }

    fn naming(&self, _: &Endpoint) -> Naming {
        NAMING
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        pattern.cover().split_open_end().into_iter().map(Pattern::from).collect()
    }

    fn demand_schemes(&self) -> &'static [&'static str] {
        &["nats", "nats+tls", "nats-leaf"]
    }

    fn signal(&self, endpoint: &Endpoint) -> Signal {
        match &endpoint.demand_via {
            Some(leaf) => Signal {
                how: format!("pushed over a leaf link to {leaf}"),
                blind_spots: "subjects that the leaf's user may not publish to are hidden; a stream's subjects count as demand",
            },
            None => Signal {
                how: format!(
                    "CONNZ, polled every {:?} (set `demand.leafUrl` to have it pushed)",
                    endpoint.poll_interval
                ),
                blind_spots: "other accounts, and streams, are not seen",
            },
        }
    }

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial, reading).boxed()
    }

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial, writing).boxed()
    }

    fn watch<'a>(&self, dial: Dial, board: &'a Board) -> BoxFuture<'a, Linked<Infallible>> {
        match dial.endpoint.demand_via.clone() {
            Some(leaf) => watch::leaf(dial.through(leaf.clone()), board)
                .map_err(move |error| error.about(&format!("`demand.leafUrl` {leaf}")))
                .boxed(),
            None => watch::connz(dial, board).boxed(),
        }
    }
}
