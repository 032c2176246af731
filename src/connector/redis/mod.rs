//! Redis and Valkey pub/sub.

mod session;
mod sink;
mod source;
mod watch;

pub use session::fuzz_replies;

use std::convert::Infallible;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Board, Capabilities, Connector, Dial, Endpoint, Linked, Reading, Scheme, Signal, Sink, Source, Writing};
use crate::topic::{Naming, Pattern};

pub(super) struct Redis;

impl Connector for Redis {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
            name: "Redis",
            schemes: &[
                Scheme { name: "redis", port: 6379, tls: false },
                Scheme { name: "rediss", port: 6379, tls: true },
            ],
            keys: &["separator", "pollIntervalMs"],
            headers: false,
            retains: false,
            topic_properties: false,
            redelivers: None,
            confirms: "the server has passed it to the subscribers of that moment",
        }
    }

    fn naming(&self, endpoint: &Endpoint) -> Naming {
        Naming { separator: endpoint.separator, ..Naming::PLAIN }
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        pattern.cover().split_open_end().into_iter().map(Pattern::from).collect()
    }

    fn signal(&self, endpoint: &Endpoint) -> Signal {
        Signal {
            how: format!("`PUBSUB CHANNELS` on every node, polled every {:?}", endpoint.poll_interval),
            blind_spots: "pattern subscriptions are counted but not named; sharded channels are not served",
        }
    }

    fn source(&self, dial: Dial, _: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial).boxed()
    }

    fn sink(&self, dial: Dial, _: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial).boxed()
    }

    fn watch<'a>(&self, dial: Dial, board: &'a Board) -> BoxFuture<'a, Linked<Infallible>> {
        watch::run(dial, board).boxed()
    }
}
