//! Everything that a service decides, as a state machine. It does no I/O and reads no clock.
//!
//! Batches and the time go in. Requests and writes go out through the [ports](SourcePort), and [`Engine::deadline`]
//! says when to come back. A driver runs one *turn* at a time, in this order:
//!
//! 1. [`Engine::begin_turn`]
//! 2. For each target, [`Target::handle`] and any change of demand; then [`Engine::follow_demand`]
//! 3. [`Engine::handle_source`], if it [is listening](Engine::is_listening)
//! 4. [`Engine::advance`]
//! 5. [`Engine::send`] for each connected target
//! 6. [`Engine::save`]
//! 7. [`Engine::request`], if the source is connected
//!
//! `service` drives it with sockets and timers, and `tests/sim` with models.

#![deny(clippy::disallowed_methods, clippy::disallowed_types, clippy::disallowed_macros)]

mod acks;
mod batch;
mod first_values;
mod gaps;
mod ingest;
mod inspector;
mod interest;
mod loss;
mod losses;
mod mirror;
mod offer;
mod policy;
mod port;
mod reconciler;
mod record;
mod replica;
mod resync;
mod routes;
mod second_copies;
mod sender;
mod session;
mod session_record;
mod stage;
mod suspects;
mod target;
mod values;

pub use first_values::FIRST_VALUE_BUCKETS;
pub use losses::Losses;
pub use policy::{Bounds, Keeping, Policy, TargetSettings};
pub use port::{
    LinkEnd, Numbering, Query, Queue, Refusal, Replay, Sighting, SinkCapabilities, SinkEvent, SinkPort,
    SourceCapabilities, SourceEvent, SourcePort,
};
pub use record::Record;
pub use routes::Routes;
pub use session::Reconnect;
pub use session_record::SessionRecord;
pub use stage::{Outputs, Stage};
pub use target::{Departure, Stored, Target};

use std::time::{Duration, Instant};

use crate::delivery::{Aside, Backlog};
use crate::demand::Subscriptions;
use crate::topic::{Naming, Pattern};
use acks::{Acks, Origin};
use gaps::Gaps;
use loss::Overflow;
use reconciler::Source;
use resync::Resync;
use session::Session;
use values::Values;

const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(1);

/// The time of one turn, and the number of the batch that it reads.
#[derive(Clone, Copy)]
pub struct Turn {
    pub now: Instant,
    /// Milliseconds since 1970.
    pub millis: u64,
    pub batch: u64,
}

/// Gives the narrowest patterns that the source can subscribe to and that together cover a pattern.
pub type Narrowest = Box<dyn Fn(&Pattern) -> Vec<Pattern> + Send>;

pub struct Settings {
    pub name: String,
    /// This relay's loop mark.
    pub mark: String,
    pub naming: Naming,
    pub narrowest: Narrowest,
    pub max_message_bytes: usize,
    /// How long a request may go unanswered on a link that is alive.
    pub patience: Duration,
    /// What it ignores is gone, since the source is a queue.
    pub reads_queue: bool,
    /// Whether a message in this relay's spool is safe enough to acknowledge.
    pub acknowledges_from_disk: bool,
    pub bounds: Bounds,
}

pub struct Engine<S: Stage> {
    pub stage: S,
    /// Messages that the stage could not take.
    pub aside: Aside,
    pub messages_in: u64,
    pub bytes_in: u64,
    pub losses: Losses,
    settings: Settings,
    targets: Vec<Target>,
    subscriptions: Subscriptions,
    routes: Routes,
    values: Values,
    resync: Resync,
    session: Session,
    session_record: Option<SessionRecord>,
    acks: Acks<S::Held>,
    /// How many messages the source is next to be told of.
    acknowledged: Option<u64>,
    turn: Turn,
    /// The service is stopping, and reads no more.
    is_closing: bool,
}

impl<S: Stage> Engine<S> {
    /// A `session_record` is for a source that keeps subscriptions while the relay is away.
    pub fn new(
        settings: Settings,
        stage: S,
        aside: Aside,
        mut session_record: Option<SessionRecord>,
        now: Instant,
    ) -> Self {
        let mut subscriptions = Subscriptions::default();
        if let Some(record) = &mut session_record {
            record.restore(&mut subscriptions);
        }
        Self {
            stage,
            aside,
            messages_in: 0,
            bytes_in: 0,
            losses: Losses::default(),
            targets: Vec::new(),
            subscriptions,
            session_record,
            routes: Routes::new(settings.naming, settings.bounds),
            values: Values::new(settings.bounds.value_bytes),
            resync: Resync::new(),
            session: Session::new(SourceCapabilities::default(), now),
            acks: Acks::new(),
            acknowledged: None,
            turn: Turn { now, millis: 0, batch: 0 },
            is_closing: false,
            settings,
        }
    }

    pub fn begin_turn(&mut self, now: Instant, millis: u64) -> Turn {
        self.turn = Turn { now, millis, batch: self.turn.batch + 1 };
        self.turn
    }

    /// Lets held messages back in, and resynchronizes. Returns whether there is more to do at once.
    pub fn advance(&mut self) -> bool {
        self.subscriptions.compact();
        self.resynchronize();
        self.is_steady() && !self.is_blocked_downstream() && self.reenter()
    }

    /// Writes to one target. Returns whether its sink is full, so that there is more to do once that has room.
    pub fn send(&mut self, index: usize, sink: &mut dyn SinkPort) -> bool {
        let target = &mut self.targets[index];
        let is_urgent = !self.acks.is_empty() || target.is_leaving();
        let source = &mut Source { values: &self.values, resync: &mut self.resync };
        target.send(sink, source, is_urgent, self.turn) || target.can_reconcile()
    }

    /// Moves messages to and from the disk, and works out what is safe. Returns whether there is more to do at once.
    pub fn save(&mut self) -> bool {
        self.save_session();
        let mut more = self.aside.poll(self.turn.millis);
        for target in &mut self.targets {
            more |= target.save(!self.acks.is_empty(), self.settings.acknowledges_from_disk, self.turn);
        }
        more | self.acknowledge()
    }

    /// Tells the origins of every batch that all targets have confirmed or saved. Returns whether that frees anything.
    fn acknowledge(&mut self) -> bool {
        if self.acks.is_empty() {
            return false;
        }
        // In a cluster another relay may have to carry on, and it cannot read this one's disk.
        let oldest_unsafe = |backlog: &Backlog| match self.settings.acknowledges_from_disk || backlog.disk_bytes() == 0
        {
            true => backlog.oldest_unsafe().map(|item| item.batch),
            false => Some(0),
        };
        let pending = self.targets.iter().map(Target::backlog).filter_map(oldest_unsafe);
        let downstream = pending.chain(self.asides().filter_map(Aside::oldest_unsafe_batch)).min().unwrap_or(u64::MAX);
        let in_stage = self.stage.backlogs().filter_map(oldest_unsafe).min().unwrap_or(u64::MAX);
        let mut has_freed = false;
        while let Some(origin) = self.acks.pop_safe(downstream, in_stage) {
            has_freed |= !matches!(origin, Origin::Source(_));
            match origin {
                Origin::Source(count) => self.acknowledged = Some(count),
                Origin::Held(held) => self.stage.settled(&held),
                Origin::Aside { target: None, entry } => self.aside.resent(entry),
                Origin::Aside { target: Some(name), entry } => {
                    if let Some(target) = self.targets.iter_mut().find(|target| target.policy().settings.name == name) {
                        target.aside_mut().resent(entry);
                    }
                }
            }
        }
        has_freed
    }

    /// Whether nothing is being asked, checked or delivered.
    pub fn is_at_rest(&self) -> bool {
        !(self.resync.is_busy()
            || self.session.overflow.as_ref().is_some_and(Overflow::is_busy)
            || self.session.gaps.as_ref().is_some_and(Gaps::is_busy)
            || self.stage.backlogs().next().is_some()
            || self.targets.iter().any(Target::is_busy))
    }

    /// When the next turn is due, if nothing happens before.
    pub fn deadline(&self) -> Instant {
        let releases = self.targets.iter().filter_map(|target| target.demand.next_release());
        releases.fold(self.turn.now + if self.is_at_rest() { IDLE_TICK } else { BUSY_TICK }, Instant::min)
    }

    fn is_steady(&self) -> bool {
        !self.is_closing && !self.targets.iter().any(Target::is_leaving)
    }

    /// The source stays unread while a target is swapped, so that its successor misses nothing.
    pub fn is_listening(&self) -> bool {
        self.is_steady() && !self.is_blocked()
    }

    /// A queue may count each connection against the messages that it has sent and not heard of, and in the end discard
    /// them. So it is not consumed until there is somewhere to put them.
    pub fn may_connect(&self) -> bool {
        let can_secure = |target: &Target| target.can_secure(self.settings.acknowledges_from_disk);
        !self.settings.reads_queue || self.targets.iter().all(can_secure)
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked_downstream() || self.stage.backlogs().any(Backlog::is_blocking)
    }

    fn is_blocked_downstream(&self) -> bool {
        self.asides().any(Aside::is_blocking) || self.targets.iter().any(|target| target.backlog().is_blocking())
    }

    /// Reads no more from now on. The targets are still to [leave](Self::leave).
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Whether the targets that are leaving are done and, at a stop, the rest too.
    pub fn has_drained(&self) -> bool {
        // What is neither acknowledged nor allowed on this relay's disk is left for the source to send again.
        let is_left_to_source = self.awaits_acknowledgement() && !self.settings.acknowledges_from_disk;
        let mut leaving = self.targets.iter().filter(|target| target.is_leaving());
        let is_stage_done = || self.aside.is_at_rest() && self.stage.backlogs().all(Backlog::is_at_rest);
        let is_recorded = self.session_record.as_ref().is_none_or(SessionRecord::is_at_rest);
        leaving.all(|target| target.has_drained(is_left_to_source, self.turn.now))
            && (!self.is_closing || (is_stage_done() && is_recorded))
    }

    pub fn awaits_acknowledgement(&self) -> bool {
        !self.acks.is_empty()
    }

    /// Whether the source has confirmed what was wanted when its connection began.
    pub fn is_confirmed(&self) -> bool {
        self.session.is_confirmed
    }

    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    pub fn targets_mut(&mut self) -> &mut [Target] {
        &mut self.targets
    }

    pub fn subscriptions(&self) -> &Subscriptions {
        &self.subscriptions
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// Each target's set-aside messages, and the service's own.
    pub fn asides(&self) -> impl Iterator<Item = &Aside> {
        self.targets.iter().map(Target::aside).chain([&self.aside])
    }

    /// Roughly the memory that the source's values hold.
    pub fn value_bytes(&self) -> usize {
        self.values.bytes()
    }

    /// How many topics the source has yet to be asked about.
    pub fn doubt_count(&self) -> usize {
        self.resync.doubt_count()
    }
}
