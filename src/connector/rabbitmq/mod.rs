//! RabbitMQ over AMQP 0-9-1. Frames are amq-protocol's; the connection is ours, so that it shares the service's task.

mod properties;
mod session;
mod sink;
mod source;
mod watch;

use std::convert::Infallible;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Board, Capabilities, Connector, Dial, Endpoint, Linked, Reading, Scheme, Signal, Sink, Source, Writing};
use crate::topic::Naming;

const NAMING: Naming =
    Naming { separator: '.', reserved: "\0", reserved_levels: &["*", "#"], max_bytes: 255, ..Naming::PLAIN };

pub(super) struct RabbitMq;

impl Connector for RabbitMq {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
            name: "RabbitMQ",
            schemes: &[
                Scheme { name: "amqp", port: 5672, tls: false },
                Scheme { name: "amqps", port: 5671, tls: true },
            ],
            keys: &["exchange", "sessionExpiryMs", "managementUrl", "pollIntervalMs", "queue", "sourceQueue"],
            headers: true,
            retains: false,
            topic_properties: false,
            redelivers: Some("every message"),
            confirms: "the broker has put it in every queue that it routes to",
        }
    }

    fn naming(&self, _: &Endpoint) -> Naming {
        NAMING
    }

    fn namespace<'a>(&self, url: &'a url::Url) -> &'a str {
        url.path().trim_start_matches('/')
    }

    fn demand_schemes(&self) -> &'static [&'static str] {
        &["http", "https"]
    }

    fn signal(&self, endpoint: &Endpoint) -> Signal {
        let events = format!("bindings on `{}`, pushed by the `rabbitmq_event_exchange` plugin", endpoint.exchange);
        match &endpoint.demand_via {
            Some(management) => Signal {
                how: format!("{events} and checked against {management}"),
                blind_spots: "a bound queue is demand even when nobody consumes from it",
            },
            None => Signal {
                how: events,
                blind_spots: "without `demand.managementUrl`, older bindings cannot be listed, so demand is always unknown",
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
        watch::run(dial, board).boxed()
    }
}
