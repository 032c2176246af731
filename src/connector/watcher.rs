//! The ways to learn a server's subscriptions. One is chosen for each server, apart from how messages reach it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use super::{Dial, Endpoint, InterestSet, Kind, Linked, mqtt, nats, rabbitmq, redis, relay};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Watcher {
    RelayWatch,
    MosquittoLog,
    NatsConnz {
        interval: Duration,
    },
    /// The leaf port, with its own login.
    NatsLeaf(Arc<Endpoint>),
    RedisChannels {
        interval: Duration,
    },
    RabbitBindings {
        management: Option<Arc<Endpoint>>,
        interval: Duration,
    },
}

/// How demand is learned from one server, in words for `check`.
pub struct Signal {
    pub how: String,
    pub blind_spots: &'static str,
}

impl Watcher {
    pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(100);

    /// The best for a kind of server, given a second way in, if there is one, and how often to poll.
    pub fn choose(kind: Kind, way_in: Option<Arc<Endpoint>>, interval: Duration) -> Self {
        match (kind, way_in) {
            (Kind::Relay, _) => Self::RelayWatch,
            (Kind::Mqtt, _) => Self::MosquittoLog,
            (Kind::Nats, Some(leaf)) => Self::NatsLeaf(leaf),
            (Kind::Nats, None) => Self::NatsConnz { interval },
            (Kind::Redis, _) => Self::RedisChannels { interval },
            (Kind::RabbitMq, management) => Self::RabbitBindings { management, interval },
        }
    }

    /// The schemes of a second way in: plain, with TLS, and any other spellings of the plain one.
    pub fn schemes(kind: Kind) -> &'static [&'static str] {
        match kind {
            Kind::Nats => &["nats", "nats+tls", "nats-leaf"],
            Kind::RabbitMq => &["http", "https"],
            _ => &[],
        }
    }

    /// Whether what it reports depends on which service asks, so that services cannot share it.
    pub fn is_per_service(&self) -> bool {
        *self == Self::RelayWatch
    }

    pub fn signal(&self, server: &Endpoint) -> Signal {
        let (how, blind_spots) = match self {
            Self::RelayWatch => ("pushed by the server's `watch`".into(), "none"),
            Self::MosquittoLog => (
                "pushed by Mosquitto's log topics (`log_dest topic`, `log_type subscribe` and `unsubscribe`)".into(),
                "subscriptions older than the relay's connection are counted but not named, and other brokers give no signal",
            ),
            Self::NatsConnz { interval } => (
                format!(
                    "CONNZ, polled every {interval:?}, or less often on a large server (set `demand.leafUrl` to have it pushed)"
                ),
                "other accounts, and streams, are not seen",
            ),
            Self::NatsLeaf(leaf) => (
                format!("pushed over a leaf link to {leaf}"),
                "subjects that the leaf's user may not publish to are hidden; a stream's subjects count as demand",
            ),
            Self::RedisChannels { interval } => (
                format!("`PUBSUB CHANNELS` on every node, polled every {interval:?}"),
                "pattern subscriptions are counted but not named; sharded channels are not served",
            ),
            Self::RabbitBindings { management, .. } => {
                let exchange = &rabbitmq::RabbitMq::of(server).exchange;
                let events = format!("bindings on `{exchange}`, pushed by the `rabbitmq_event_exchange` plugin");
                match management {
                    Some(management) => (
                        format!("{events} and checked against {management}"),
                        "a bound queue is demand even when nobody consumes from it",
                    ),
                    None => (
                        events,
                        "without `demand.managementUrl`, older bindings cannot be listed, so demand is always unknown",
                    ),
                }
            }
        };
        Signal { how, blind_spots }
    }

    /// Keeps `interest` equal to the server's subscriptions until the link fails.
    pub fn watch<'a>(&self, dial: Dial, interest: &'a InterestSet) -> BoxFuture<'a, Linked<Infallible>> {
        match self.clone() {
            Self::RelayWatch => relay::watch(dial, interest).boxed(),
            Self::MosquittoLog => mqtt::watch::run(dial, interest).boxed(),
            Self::NatsConnz { interval } => nats::connz::watch(dial, interval, interest).boxed(),
            Self::NatsLeaf(leaf) => nats::leaf::watch(dial.through(leaf.clone()), interest)
                .map_err(move |error| error.about(&format!("`demand.leafUrl` {leaf}")))
                .boxed(),
            Self::RedisChannels { interval } => redis::watch::run(dial, interval, interest).boxed(),
            Self::RabbitBindings { interval, .. } => rabbitmq::watch::run(dial, interval, interest).boxed(),
        }
    }
}

/// The time from the end of one poll to the start of the next, such that polling takes a 40th of the server's time.
///
/// A small answer that was slow to come shows distance or a stall, and not work.
pub(super) fn poll_pause(interval: Duration, took: Duration, answer_bytes: usize) -> Duration {
    let work = took.min(Duration::from_millis(2) + Duration::from_micros(2 * answer_bytes as u64));
    interval.saturating_sub(took).max(work * 39)
}
