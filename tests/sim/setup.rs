//! What a seed makes of the servers and of the service: their kinds, their habits and their limits.

use std::time::Duration;

use fastrand::Rng;
use topic_relay::delivery::{Limits, WhenFull};
use topic_relay::demand::{Demand, OnDemand, Opens, WhenUnknown};
use topic_relay::engine::{Bounds, Keeping, Queue, Settings, TargetSettings};
use topic_relay::topic::{Filter, Mapping, Naming};

use crate::link::Time;

/// Mosquitto's 1,000, scaled down so that a few dozen topics overflow it.
pub const QUEUE: Queue = Queue { length: 24, setting: "the model's queue" };
pub const MAX_MESSAGE_BYTES: usize = 100;
pub const GROUPS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceKind {
    /// Retained values, a session, and a queue that overflows.
    Mqtt,
    /// A topic-relay server: all values before the answer, and nothing kept for a client that is away.
    Relay,
    /// Core NATS or Redis: only events, one copy for each subscription.
    Bus,
    /// A JetStream bucket with a durable consumer.
    Bucket,
}

#[derive(Clone, Debug)]
pub struct SourceSetup {
    pub kind: SourceKind,
    pub latency: Time,
    /// How many messages may be unacknowledged. Answers overtake the rest.
    pub window: usize,
    pub is_qos_0: bool,
    /// Without subscription identifiers, overlapping subscriptions get one copy.
    pub has_tags: bool,
    pub replays_wildcards: bool,
    /// How long retained values trail the answer.
    pub replay_lag: Time,
    /// How many events the relay reads at a time.
    pub read_size: usize,
}

#[derive(Clone, Debug)]
pub struct TargetSetup {
    pub keeping: Keeping,
    pub latency: Time,
    pub replays_wildcards: bool,
    pub replay_lag: Time,
    /// It closes the link over a forbidden message, without a word.
    pub hangs_up: bool,
    pub is_on_demand: bool,
    pub ends_with_demand: bool,
    pub keeps_last_event: bool,
    pub limits: Limits,
    pub release_delay: Time,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub source: SourceSetup,
    pub targets: Vec<TargetSetup>,
    pub topics: Vec<String>,
    pub bounds: Bounds,
    pub disk_latency: Time,
}

pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

pub fn one_in(random: &mut Rng, count: usize) -> bool {
    random.usize(..count) == 0
}

/// Where a source path, or a filter's prefix, lands on a target.
pub fn landing(source: &str) -> String {
    format!("copy{}", &source["from".len()..])
}

impl Setup {
    pub fn draw(random: &mut Rng) -> Self {
        let source = SourceSetup::draw(random);
        let targets = (0..pick(random, &[1, 1, 2])).map(|_| TargetSetup::draw(source.kind, random)).collect();
        let topics = (0..pick(random, &[2, 4, 4, 9, 9, 36])).map(|n| format!("from/{}/{n}", n % GROUPS)).collect();
        let bounds = Bounds {
            routes: pick(random, &[8, 64, 64]),
            value_bytes: pick(random, &[3000, 1 << 20, 1 << 20, 1 << 20]),
            kept_events: pick(random, &[4, 1000, 1000]),
            sample: 4,
            ..Bounds::default()
        };
        Self { source, targets, topics, bounds, disk_latency: pick(random, &[1, 5, 40]) }
    }

    pub fn service(&self) -> Settings {
        Settings {
            name: "service".into(),
            mark: "relay".into(),
            naming: Naming::PLAIN,
            narrowest: Box::new(|pattern| vec![pattern.clone()]),
            max_message_bytes: usize::MAX,
            patience: PATIENCE,
            reads_queue: false,
            acknowledges_from_disk: true,
            bounds: self.bounds,
        }
    }

    pub fn target(&self, index: usize) -> (TargetSettings, Demand) {
        let target = &self.targets[index];
        let (mapping, trigger) = ("copy/<path(1)>".parse::<Mapping>().unwrap(), Filter::branch("copy"));
        let rules = OnDemand {
            opens: Opens::without_selector(&mapping, &trigger, Filter::branch("from")),
            trigger,
            release_delay: Duration::from_millis(target.release_delay),
            when_unknown: WhenUnknown::Stream,
            max_subscriptions: 1000,
        };
        let settings = TargetSettings {
            name: index.to_string(),
            label: index.to_string(),
            naming: Naming::PLAIN,
            mapping,
            scope: vec![Filter::branch("from")],
            keeping: target.keeping,
            keeps_values: target.keeping.has_values(),
            keeps_last_event: target.keeps_last_event,
            is_on_demand: target.is_on_demand,
            ends_with_demand: target.ends_with_demand,
            outlasts_source: false,
            keeps_history: false,
            reads_stream: self.source.kind == SourceKind::Bucket,
            system_landings: Vec::new(),
            max_message_bytes: MAX_MESSAGE_BYTES,
            limits: target.limits.clone(),
            retries: 1,
            retry_interval: Duration::from_millis(200),
            patience: PATIENCE,
        };
        let always = || Demand::always(&"?from//".parse().unwrap());
        (settings, if target.is_on_demand { Demand::on_demand(rules) } else { always() })
    }
}

impl SourceSetup {
    fn draw(random: &mut Rng) -> Self {
        use SourceKind::*;
        let kind = pick(random, &[Mqtt, Mqtt, Mqtt, Mqtt, Relay, Bus, Bucket]);
        Self {
            kind,
            latency: pick(random, &[1, 1, 10, 80]),
            window: pick(random, &[4, 1000]),
            is_qos_0: kind == Mqtt && one_in(random, 6),
            has_tags: kind == Bus || (kind == Mqtt && !one_in(random, 4)),
            replays_wildcards: kind != Mqtt || !one_in(random, 6),
            replay_lag: if kind == Mqtt { pick(random, &[0, 0, 0, 50, 700]) } else { 0 },
            read_size: pick(random, &[3, 1000]),
        }
    }
}

impl TargetSetup {
    fn draw(source: SourceKind, random: &mut Rng) -> Self {
        let keeping = pick(random, &[Keeping::Retained, Keeping::Retained, Keeping::Owned, Keeping::Nothing]);
        let is_on_demand = source != SourceKind::Bucket && !one_in(random, 4);
        let drops_oldest = one_in(random, 8);
        let is_same_kind =
            matches!((source, keeping), (SourceKind::Mqtt, Keeping::Retained) | (SourceKind::Relay, Keeping::Owned));
        Self {
            keeping,
            latency: pick(random, &[1, 1, 10, 80]),
            replays_wildcards: !one_in(random, 8),
            replay_lag: pick(random, &[0, 0, 0, 50, 600]),
            hangs_up: keeping != Keeping::Owned && one_in(random, 4),
            is_on_demand,
            ends_with_demand: keeping.has_values() && !one_in(random, 4),
            keeps_last_event: !is_same_kind && (keeping == Keeping::Owned || (keeping.has_values() && random.bool())),
            limits: Limits {
                memory_bytes: 1 << 20,
                memory_messages: pick(random, &[4, 1000]),
                disk_bytes: if drops_oldest { pick(random, &[0, 600]) } else { 1 << 20 },
                when_full: if drops_oldest { WhenFull::DropOldest } else { WhenFull::Block },
                skip_to_newest: one_in(random, 8),
            },
            release_delay: pick(random, &[0, 100, 2000]),
        }
    }

    /// Whether it is configured to give messages up when it is behind.
    pub fn sheds(&self) -> bool {
        self.limits.when_full == WhenFull::DropOldest || self.limits.skip_to_newest
    }
}
