//! What a target is to be given, worked out from its configuration and from what its two servers can do.

use std::sync::Arc;
use std::time::Duration;

use super::port::SinkCapabilities;
use crate::delivery::{DropReason, Limits, WhenFull};
use crate::payload::sniff;
use crate::topic::{Address, Condition, Digest, Filter, Inverse, Mapping, Message, Naming, path};

/// How much the engine keeps of what grows with the number of names. `docs/values.md` states these.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The cache of routes is emptied at either of these.
    pub routes: usize,
    pub route_bytes: usize,
    /// The source's values, for each service.
    pub value_bytes: usize,
    /// The mirror, for each target, and how many of its entries may be for events.
    pub copy_bytes: usize,
    pub kept_events: usize,
    /// How many of the latest writes are looked at to tell whether a target has kept its values.
    pub sample: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            routes: 1 << 17,
            route_bytes: 32 << 20,
            value_bytes: 64 << 20,
            copy_bytes: 512 << 20,
            kept_events: 1 << 17,
            sample: 8,
        }
    }
}

/// How a kind of server keeps current values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeping {
    Nothing,
    /// One for each name, which anybody may replace or clear, and which only a subscription shows.
    Retained,
    /// With a type and an owner. The server lists an owner's topics, and lets it remove no others.
    Owned,
}

impl Keeping {
    pub fn has_values(self) -> bool {
        self != Self::Nothing
    }
}

#[derive(Clone, Debug)]
pub struct TargetSettings {
    pub name: String,
    /// The service's name and its own, for the log.
    pub label: String,
    pub naming: Naming,
    pub mapping: Mapping,
    /// Every source path that could be sent to it.
    pub scope: Vec<Filter>,
    pub keeping: Keeping,
    pub keeps_values: bool,
    /// An event is kept as the value of a topic that has none.
    pub keeps_last_event: bool,
    pub is_on_demand: bool,
    /// Copies are removed when nobody wants them any more.
    pub ends_with_demand: bool,
    /// Copies stay when their value is merely found missing at the source.
    pub outlasts_source: bool,
    pub keeps_history: bool,
    /// The source is a stream, in which a removal is a message like any other.
    pub reads_stream: bool,
    /// The system names that may be written.
    pub system_landings: Vec<Filter>,
    pub max_message_bytes: usize,
    pub limits: Limits,
    pub retries: u32,
    pub retry_interval: Duration,
    /// How long a confirmation may take on a link that is alive.
    pub patience: Duration,
}

pub struct Policy {
    pub settings: TargetSettings,
    /// Those of the latest connection.
    pub sink: SinkCapabilities,
    pub source_has_values: bool,
    /// Every path that could be written to.
    pub image: Vec<Filter>,
    /// `None` if several source topics may land on one path.
    inverse: Option<Inverse>,
}

impl Policy {
    pub fn new(settings: TargetSettings, source_has_values: bool) -> Self {
        let TargetSettings { mapping, scope, .. } = &settings;
        let within_scope = || mapping.inverse(scope.first().filter(|_| scope.len() == 1)?);
        Self {
            inverse: mapping.inverse(&Filter::branch("")).or_else(within_scope),
            image: scope.iter().filter_map(|source| mapping.image(source)).collect(),
            sink: SinkCapabilities::default(),
            source_has_values,
            settings,
        }
    }

    pub fn keeps_values(&self) -> bool {
        self.settings.keeps_values && self.sink.allows_retain
    }

    /// Whether it matters what earlier connections left on the target.
    pub fn inspects(&self) -> bool {
        let is_mirrored = self.keeps_values() && (self.source_has_values || self.mirrors_events());
        is_mirrored || self.events_leave_topics()
    }

    /// A kept event needs an entry in the mirror only if something may have to be done about it later.
    pub fn mirrors_events(&self) -> bool {
        let may_vanish = self.settings.limits.when_full == WhenFull::DropOldest && !self.is_owned();
        self.settings.keeps_last_event && (self.settings.is_on_demand || self.settings.ends_with_demand || may_vanish)
    }

    /// Such a server makes a topic even for an event, and that too must go when demand does.
    pub fn events_leave_topics(&self) -> bool {
        self.is_owned() && self.settings.ends_with_demand
    }

    pub fn is_owned(&self) -> bool {
        self.settings.keeping == Keeping::Owned
    }

    /// How an event is written where it is kept. A mere stand-in would never replace a copy that has outlasted its value.
    pub fn kept_event_condition(&self) -> Condition {
        if self.source_has_values && !self.settings.outlasts_source { Condition::StandIn } else { Condition::Always }
    }

    /// Whether a copy that cannot be brought up to date is marked as stale, and not removed.
    pub fn spares(&self, is_event: bool) -> bool {
        self.is_owned() && (is_event || self.settings.outlasts_source || self.settings.keeps_history)
    }

    /// A stream that is read from its start has given such a target every message already.
    pub fn takes_restatements(&self) -> bool {
        self.keeps_values() || self.settings.is_on_demand || !self.settings.reads_stream
    }

    pub fn is_one_to_one(&self) -> bool {
        self.inverse.is_some()
    }

    /// False for a copy that only an earlier configuration could have made, and which no listing covers.
    pub fn may_write(&self, path: &str) -> bool {
        self.image.iter().any(|all| all.matches(path))
    }

    /// Whether writing there could command the server, although the configuration does not ask for that.
    #[inline]
    pub fn is_reserved(&self, path: &str) -> bool {
        path::is_system(path) && !self.settings.system_landings.iter().any(|spelled| spelled.matches(path))
    }

    /// Where a message goes now that was set aside for its system name, which the mapping had left as it was.
    pub fn readdress(&self, path: &str) -> Option<Arc<Address>> {
        if !self.is_reserved(path) || !self.is_in_scope(path) {
            return None;
        }
        self.address(self.settings.mapping.apply(path)?.into()).ok()
    }

    pub fn is_in_scope(&self, source: &str) -> bool {
        self.settings.scope.iter().any(|all| all.matches(source))
    }

    /// The one source path in scope that lands on `path`, where that can be told.
    pub fn source_of(&self, path: &str) -> Option<Arc<str>> {
        let source = self.inverse.as_ref()?.apply(&Filter::exact(path)).pop()?;
        source.as_path().filter(|source| self.is_in_scope(source)).map(Arc::from)
    }

    pub fn address(&self, path: Arc<str>) -> Result<Arc<Address>, DropReason> {
        let name = self.settings.naming.to_name(&path).ok_or(DropReason::InvalidName)?;
        Ok(Arc::new(Address { path, name: name.into_bytes().into_boxed_slice().into() }))
    }

    /// The digest of the message as the target holds it.
    pub fn digest(&self, message: &Message) -> Digest {
        Digest::of(message).with_type(message.topic_type.filter(|_| self.is_owned()))
    }

    /// Whether `copy` is this message. A server with types gives untyped bytes the first that fits.
    pub fn is_copy_of(&self, copy: &Digest, message: &Message) -> bool {
        let digest = self.digest(message);
        let given = || copy.topic_type().map(|_| sniff(&message.payload));
        copy.is_same(&digest.with_type(digest.topic_type().or_else(given)))
    }
}
