//! A configuration that has passed every check.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Diagnostic;
use crate::connector::{Endpoint, Reading};
use crate::delivery::Limits;
use crate::demand::OnDemand;
use crate::net::Secret;
use crate::payload::{Typing, schema};
use crate::server::{self, Persistence, Properties};
use crate::topic::{Filter, Mapping, Selector, path};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub id: Option<String>,
    /// The embedded server, if the local server is that.
    pub embedded: Option<server::Settings>,
    pub services: Vec<Arc<ServicePlan>>,
    pub data_directory: PathBuf,
    /// The name of the first file or folder that it was read from.
    pub origin: String,
    /// `None` leaves the admin port at its default, where failing to bind it is not fatal.
    pub admin: Option<Admin>,
    pub cluster: Option<Cluster>,
    pub threads: Option<usize>,
    /// No reloading, pausing or resuming.
    pub is_static: bool,
    pub warnings: Vec<Diagnostic>,
    /// Problems in the schema cache. They fail `check`, but a running relay only holds the records concerned.
    pub faults: Vec<Diagnostic>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admin {
    pub listen: String,
    pub token: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub endpoint: Arc<Endpoint>,
    pub lease: Duration,
    /// Whether the source is acknowledged for messages that are only in this relay's spool.
    pub acknowledge_from_disk: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePlan {
    pub name: String,
    pub description: String,
    pub paused: bool,
    pub source: Arc<Endpoint>,
    pub reading: Reading,
    pub selector: Option<Selector>,
    pub schema: Option<Arc<schema::Settings>>,
    pub typing: Typing,
    pub targets: Vec<TargetPlan>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TargetPlan {
    pub name: String,
    /// It is one of a fanout.
    pub is_member: bool,
    pub endpoint: Arc<Endpoint>,
    pub queue: Option<String>,
    pub mapping: Mapping,
    pub on_demand: Option<OnDemand>,
    pub properties: Properties,
    /// The target keeps each topic's last value.
    pub retains: bool,
    /// `dontRetainValue` is stated as false, and `persistencePolicy` is stated at all.
    pub states_retain: bool,
    pub states_persistence: bool,
    pub limits: Limits,
    pub retries: u32,
    pub retry_interval: Duration,
}

/// Where a connection grants less than its kind of server can.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shortfalls {
    pub source_never_resends: bool,
    /// How long the source keeps the session, if that is less than was asked for.
    pub source_forgets_after: Option<Duration>,
    pub target_hides_streams: bool,
    pub target_never_confirms: bool,
    pub target_never_retains: bool,
}

/// Where the keys lie, if the stream is that of a JetStream bucket or object store.
pub(super) fn bucket_branch(stream: &str) -> Option<Filter> {
    let (root, name) = match stream.split_once('_')? {
        ("KV", name) => ("$KV", name),
        ("OBJ", name) => ("$O", name),
        _ => return None,
    };
    Some(Filter::new([Some(root), Some(name)], true))
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: "127.0.0.1:8085".into(), token: None }
    }
}

impl ServicePlan {
    /// Every source path that could be sent to `target`.
    pub fn scope(&self, target: &TargetPlan) -> Vec<Filter> {
        match (&target.on_demand, &self.selector) {
            (Some(rules), _) => rules.whole_branch(),
            (None, Some(selector)) => selector.patterns().iter().map(|pattern| pattern.cover().clone()).collect(),
            (None, None) => vec![self.reading.stream().and_then(bucket_branch).unwrap_or(Filter::branch(""))],
        }
    }

    /// Every path that `target` could be written to.
    pub fn image(&self, target: &TargetPlan) -> Vec<Filter> {
        self.scope(target).iter().filter_map(|source| target.mapping.image(source)).collect()
    }

    /// Whether `other` reads and transforms in the same way, so that a running service can just swap its targets.
    pub fn has_same_intake(&self, other: &Self) -> bool {
        (&self.source, &self.reading, &self.selector, &self.schema, &self.typing)
            == (&other.source, &other.reading, &other.selector, &other.schema, &other.typing)
    }

    /// Whether it takes all of a queue or a stream.
    pub fn reads_everything(&self) -> bool {
        self.selector.is_none() && matches!(self.reading, Reading::Queue(_) | Reading::Stream(..))
    }

    /// The system names that may be written to `target`: those that the selector or the mapping spells out.
    pub fn system_landings(&self, target: &TargetPlan) -> Vec<Filter> {
        if target.queue.is_some() {
            return vec![Filter::branch("")];
        }
        let patterns = self.selector.iter().flat_map(Selector::patterns);
        let expressions = patterns.filter(|pattern| pattern.redis_start().is_some());
        let spelled = self.image(target).into_iter().filter(|landing| path::is_system(landing.prefix()));
        spelled.chain(expressions.filter_map(|pattern| target.mapping.image(pattern.cover()))).collect()
    }

    /// Whether the source keeps subscriptions and messages for it while it is away.
    pub fn has_session(&self) -> bool {
        self.reading == Reading::Durable && self.source.kind().profile().redelivers.is_some()
    }

    /// Whether it could be reading what `old` did, under another address or with another selector.
    pub fn may_resume(&self, old: &Self) -> bool {
        let is_same_stream = old.reading.stream().is_some() && self.reading.stream() == old.reading.stream();
        self.source.kind() == old.source.kind() && (self.reading == old.reading || is_same_stream)
    }

    /// Whether it has a session, a queue or a consumer of its own at the source.
    pub fn leaves_state(&self) -> bool {
        self.has_session() || matches!(self.reading, Reading::Stream(..))
    }

    /// Whether the source is known, without asking it, to have current values.
    pub fn has_values(&self) -> bool {
        self.source.kind().profile().retains || matches!(self.reading, Reading::StreamValues(_))
    }

    /// Whether `target` keeps an event as the value of a topic that has none.
    pub fn keeps_last_event(&self, target: &TargetPlan) -> bool {
        let kind = target.endpoint.kind();
        target.retains && kind != self.source.kind() && (kind.profile().topic_properties || target.states_retain)
    }

    pub fn uses_embedded(&self) -> bool {
        self.source.is_embedded() || self.targets.iter().any(|target| target.endpoint.is_embedded())
    }

    pub fn source_label(&self) -> String {
        match &self.reading {
            Reading::Queue(queue) => format!("{}, queue {queue}", self.source),
            Reading::Stream(stream, _) | Reading::StreamValues(stream) => format!("{}, stream {stream}", self.source),
            _ => self.source.to_string(),
        }
    }

    /// What delivery to `target` really promises: no more than its weaker end.
    pub fn guarantee(&self, target: &TargetPlan, shortfalls: Shortfalls) -> String {
        let (source, sink) = (self.source.kind().profile(), target.endpoint.kind().profile());
        let redelivered =
            if matches!(self.reading, Reading::Stream(..)) { Some("every message") } else { source.redelivers };
        let promise = match redelivered {
            _ if target.limits.skip_to_newest => "newest value only: a target that is behind skips updates".into(),
            _ if target.limits.when_full == crate::delivery::WhenFull::DropOldest => {
                "best effort: the oldest messages are dropped when the backlog is full".into()
            }
            Some(_) if shortfalls.source_never_resends => "best effort: the source grants only QoS 0".into(),
            Some(_) if shortfalls.target_never_confirms => "best effort: the target takes only QoS 0".into(),
            Some(which) => match shortfalls.source_forgets_after.map(|time| time.as_secs()) {
                Some(seconds) => {
                    format!(
                        "at least once, for {which}, if the relay is back within the {seconds} s that the source grants its session"
                    )
                }
                None => format!("at least once, for {which}"),
            },
            None if self.has_values() => {
                "best effort: updates are missed while the source link is down, but current values catch up".into()
            }
            None => format!("best effort: {} does not resend what the relay misses while it is away", source.name),
        };
        let values = if shortfalls.target_never_retains {
            ". The target has retained messages switched off, so it keeps no current values"
        } else {
            ""
        };
        let confirms = match &target.queue {
            Some(_) => "the broker has put it in the queue",
            None if shortfalls.target_hides_streams => {
                "the server has taken it. This user may not get replies, so no stream behind it can confirm"
            }
            None => sink.confirms,
        };
        format!("{promise}. Delivered means that {confirms}{values}")
    }
}

impl TargetPlan {
    /// Whether copies stay when their value is merely found missing, as it is after a source has restarted empty. On
    /// demand most removals can only be found in that way, so there only a history is worth a stale value.
    pub fn outlasts_source(&self) -> bool {
        self.properties.is_archive() || (self.properties.persistence == Persistence::Full && self.on_demand.is_none())
    }

    /// Whether copies are removed when nobody wants them any more.
    pub fn ends_with_demand(&self) -> bool {
        self.endpoint.kind().profile().retains && self.properties.persistence == Persistence::Service
    }

    /// Whether they are also removed at a stop, however much they are wanted.
    pub fn ends_with_service(&self) -> bool {
        self.ends_with_demand() && self.states_persistence
    }

    /// Whether it looks after the copies that `old` has made.
    pub fn succeeds(&self, old: &Self) -> bool {
        let is_same_place = self.name == old.name && self.endpoint.is_same_server(&old.endpoint);
        let clears_up = self.mapping == old.mapping || self.ends_with_demand() == old.ends_with_demand();
        is_same_place && self.retains == old.retains && clears_up
    }

    pub fn label(&self) -> String {
        self.queue
            .as_ref()
            .map_or_else(|| self.endpoint.to_string(), |queue| format!("{}, queue {queue}", self.endpoint))
    }
}
