//! One target of a service: its demand, its queue and its copies, and what its connection tells them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Turn;
use super::batch::Position;
use super::first_values::FirstValues;
use super::mirror::{Believed, Mirror, Trust};
use super::policy::{Bounds, Keeping, Policy};
use super::port::{LinkEnd, SinkCapabilities, SinkEvent, SinkPort};
use super::reconciler::{Progress, Source};
use super::record::{Accuracy, Record};
use super::replica::Replica;
use super::sender::Sender;
use crate::delivery::{Aside, Backlog};
use crate::demand::{Demand, Knowledge};
use crate::topic::Action;

/// What becomes of the copies when a target is taken out of service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    /// Another carries on at once.
    KeepAll,
    /// It will be back.
    KeepWanted,
    /// Nothing is wanted any more.
    Release,
}

/// What a target keeps on disk.
pub struct Stored {
    pub backlog: Backlog,
    pub aside: Aside,
    pub record: Option<Record>,
}

pub struct Target {
    pub demand: Demand,
    pub first_values: FirstValues,
    /// Until its demand is known it takes everything, since messages may be owed to a predecessor's subscribers.
    pub takes_all: bool,
    /// Likewise, because the source has resumed an earlier run's subscriptions.
    pub(super) is_resumed: bool,
    /// Whether its demand was settled when it was last followed.
    pub(super) was_settled: bool,
    pub(super) was_crowded: bool,
    pub(super) sender: Sender,
    pub(super) replica: Replica,
    pub(super) progress: Progress,
    /// Set while it is being taken out of service, with the time until which it may drain.
    pub(super) leaving: Option<(Departure, Instant)>,
    is_connected: bool,
}

impl Target {
    pub fn new(policy: Policy, demand: Demand, stored: Stored, bounds: Bounds, now: Instant) -> Self {
        let Stored { backlog, aside, mut record } = stored;
        let inherited_to = if backlog.pending() > 0 { backlog.next_ordinal() } else { 0 };
        if let Some(record) = record.as_mut().filter(|_| inherited_to > 0) {
            record.note_change(Accuracy::Partial, inherited_to, now);
        }
        Self {
            demand,
            first_values: FirstValues::default(),
            takes_all: false,
            is_resumed: false,
            was_settled: false,
            was_crowded: false,
            sender: Sender::new(backlog, aside, policy.settings.retry_interval, now),
            replica: Replica::new(policy, bounds, record, inherited_to),
            progress: Progress::default(),
            leaving: None,
            is_connected: false,
        }
    }

    /// Takes on the copies of one that wrote to the same server under the same name.
    pub fn succeed(&mut self, predecessor: Target, now: Instant) {
        let (floor, old) = (predecessor.backlog().floor(), predecessor.replica);
        let mut mirror = old.mirror;
        mirror.omissions.unlisted |= old.policy.image != self.policy().image;
        for (_, copy) in mirror.iter_mut() {
            if copy.queued_to > floor {
                copy.believed = Believed::Unknown;
            }
            copy.queued_to = 0;
            copy.sent_to = 0;
            copy.trust = Trust::Stale;
            copy.is_inherited = true;
        }
        self.replica.mirror = mirror;
        self.replica.note_change(Accuracy::Partial, 0, now);
        self.takes_all = true;
    }

    pub fn policy(&self) -> &Policy {
        &self.replica.policy
    }

    pub fn backlog(&self) -> &Backlog {
        &self.sender.backlog
    }

    pub fn aside(&self) -> &Aside {
        &self.sender.aside
    }

    pub fn aside_mut(&mut self) -> &mut Aside {
        &mut self.sender.aside
    }

    pub(super) fn mirror(&self) -> &Mirror {
        &self.replica.mirror
    }

    /// Roughly the memory that its mirror holds.
    pub fn mirror_bytes(&self) -> usize {
        self.mirror().bytes()
    }

    /// Whether it has made copies of values that it has no room to keep track of.
    pub fn has_untracked_values(&self) -> bool {
        self.mirror().has_overflowed
    }

    /// Why it takes nothing although it is connected.
    pub fn refusing(&self) -> Option<&str> {
        self.sender.refusing()
    }

    /// Whether a message on `source`, which lands on `landing`, is for this target.
    pub(super) fn takes(&self, source: &str, landing: &str) -> bool {
        let may_be_owed = (self.is_resumed || self.takes_all) && !self.demand.is_settled();
        self.demand.wants(source, landing) || (may_be_owed && self.policy().is_in_scope(source))
    }

    /// Whether a copy may be owed to a subscriber that this target has yet to hear of.
    pub(super) fn may_have_unseen_demand(&self, is_inherited: bool) -> bool {
        match self.demand.knowledge() {
            Knowledge::Unheard => true,
            Knowledge::Provisional => is_inherited,
            Knowledge::Complete | Knowledge::Unknown(_) => false,
        }
    }

    pub fn connected(&mut self, capabilities: SinkCapabilities, now: Instant) {
        self.is_connected = true;
        self.replica.policy.sink = capabilities;
        self.replica.mark_all_stale(0);
        self.sender.note_progress(now);
        self.progress = Progress::default();
    }

    /// The link has ended, or could not be made. Returns whether a message was at fault, and has been dealt with.
    pub fn disconnected(&mut self, end: LinkEnd, turn: Turn) -> bool {
        if std::mem::take(&mut self.is_connected) {
            self.replica.inspector.disconnected();
        }
        self.sender.disconnected(end, &mut self.replica, turn)
    }

    /// Whether a message that came now could be delivered or, with `may_spool`, saved.
    pub(super) fn can_secure(&self, may_spool: bool) -> bool {
        (may_spool && self.backlog().can_spool()) || (self.is_connected && self.backlog().pending() == 0)
    }

    /// Takes the sink's events. `unheard` is told of a path on which a message, of this age, had no subscriber.
    pub fn handle(&mut self, events: &mut Vec<SinkEvent>, turn: Turn, mut unheard: impl FnMut(&Arc<str>, Duration)) {
        let mut events = events.drain(..).peekable();
        while let Some(event) = events.next() {
            match event {
                SinkEvent::Confirmed(count) => {
                    if matches!(events.peek(), Some(SinkEvent::Unheard))
                        && let Some(last) = self.backlog().flight().get((count as usize).saturating_sub(1))
                        && last.message.action != Action::Delete
                    {
                        unheard(&last.address.path, Duration::from_millis(turn.millis.saturating_sub(last.at) + 1));
                    }
                    self.sender.confirm(count as usize, &mut self.replica, turn);
                }
                SinkEvent::Unheard => {}
                SinkEvent::Refused(refusal) => self.sender.answered(Some(refusal), &mut self.replica, turn),
                SinkEvent::Denied { name, reason } => self.sender.deny(name, reason),
                SinkEvent::Seen(path, sighting) => self.seen(&path, sighting, turn),
                SinkEvent::Probed(number) => self.replica.inspector.probed(number, turn.now),
                SinkEvent::Listed { is_unchanged } => {
                    self.replica.inspector.listed(is_unchanged, &mut self.replica.mirror, turn.now);
                }
            }
        }
    }

    /// Checks, reconciles and writes. Returns whether the sink is full.
    pub(super) fn send(&mut self, sink: &mut dyn SinkPort, source: &mut Source, is_urgent: bool, turn: Turn) -> bool {
        if self.policy().settings.keeping == Keeping::Nothing {
            return self.sender.send(sink, &mut self.replica, is_urgent, turn);
        }
        let Replica { policy, mirror, inspector, .. } = &mut self.replica;
        let at = Position { policy, backlog: &self.sender.backlog, millis: turn.millis };
        inspector.conclude(sink, mirror, &at, turn.now);
        self.replica.send_marks(sink, 0);
        if self.replica.is_open() {
            self.reconcile(sink, source, turn);
        }
        let is_full = self.sender.send(sink, &mut self.replica, is_urgent, turn);
        self.replica.review_ended(self.sender.backlog.floor());
        let is_idle = !self.mirror().is_dirty() && self.progress.has_caught_up(self.backlog());
        let Replica { policy, mirror, inspector, .. } = &mut self.replica;
        let at = Position { policy, backlog: &self.sender.backlog, millis: turn.millis };
        inspector.begin(sink, mirror, &at, is_idle, turn.now);
        if at.backlog.pending() == 0 {
            inspector.forget_clearances();
        }
        if let Some(leaves) = inspector.changed.take() {
            self.replica.note_change(leaves, 0, turn.now);
        }
        is_full
    }

    /// Whether its link is slow, and may still be carrying what was sent.
    pub fn is_in_transit(&self, now: Instant) -> bool {
        self.sender.window.is_in_transit(now)
    }

    /// Call this after writing to the connection. An error is the reason to give the link up.
    pub fn flushed(&mut self, is_waiting_for_server: bool, now: Instant) -> Result<(), String> {
        if is_waiting_for_server || self.is_in_transit(now) {
            self.sender.note_progress(now);
        }
        // The link answers its heartbeats, but a confirmation has gone missing. Sending again is the only way on.
        let patience = self.policy().settings.patience;
        if self.sender.stalled_for(now) > patience {
            return Err(format!("no message has been confirmed for {patience:?}"));
        }
        Ok(())
    }

    /// With `is_awaited`, an acknowledgement waits for the backlog, and with `may_spool` it may rest on the disk.
    pub(super) fn save(&mut self, is_awaited: bool, may_spool: bool, turn: Turn) -> bool {
        let (backlog, given_up) = (self.backlog(), self.has_given_up(turn.now));
        let is_spooling = || backlog.disk_bytes() > 0 && backlog.pending() > backlog.in_flight();
        let is_late = || given_up || is_spooling() || backlog.is_overdue(turn.millis);
        let hurry = if is_awaited { may_spool && is_late() } else { given_up };
        self.sender.save(hurry, turn.millis) | self.save_record(turn.now)
    }

    fn save_record(&mut self, now: Instant) -> bool {
        if self.replica.record.as_ref().is_none_or(Record::is_at_rest) {
            return false;
        }
        let is_last = self.leaving.is_some() && (self.has_given_up(now) || self.has_delivered_all());
        let may_save = self.is_worth_recording() && (self.leaving.is_none() || is_last) && !self.progress.is_recorded;
        let Some(record) = &mut self.replica.record else { return false };
        let has_ended = record.poll(now);
        if may_save && !record.is_writing() {
            record.save(&self.replica.mirror, self.sender.backlog.floor(), is_last, now);
            self.progress.is_recorded = is_last;
        }
        has_ended
    }

    /// Where there is nothing to remember, the data directory is left alone.
    fn is_worth_recording(&self) -> bool {
        let Replica { policy, mirror, record, .. } = &self.replica;
        let has_copies = if policy.is_owned() { mirror.has_values() } else { !mirror.is_empty() };
        policy.inspects() && (has_copies || mirror.is_shared || record.as_ref().is_some_and(Record::exists))
    }

    /// Whether something waits on the clock, so that the next turn should come soon.
    pub(super) fn is_busy(&self) -> bool {
        let inspector = &self.replica.inspector;
        let is_inspecting = self.is_connected && (inspector.is_busy() || inspector.has_lingering());
        self.leaving.is_some() || is_inspecting || self.backlog().pending() > 0 || self.backlog().disk_bytes() > 0
    }

    /// Whether the reconciler has more to do at once.
    pub(super) fn can_reconcile(&self) -> bool {
        let is_ready = self.is_connected && self.replica.is_open() && self.progress.has_caught_up(self.backlog());
        is_ready && !self.is_handing_over() && (self.mirror().is_dirty() || self.progress.is_sweep_due(self.backlog()))
    }

    /// Whether it holds messages that are neither delivered nor on disk.
    pub fn has_unsafe_messages(&self) -> bool {
        self.backlog().oldest_unsafe().is_some() || self.aside().oldest_unsafe_batch().is_some()
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    /// Its successor will do whatever reconciling is left.
    pub(super) fn is_handing_over(&self) -> bool {
        matches!(self.leaving, Some((Departure::KeepAll, _)))
    }

    /// Its link has failed, so it is to drain no longer.
    pub fn give_up(&mut self, now: Instant) {
        if let Some((_, deadline)) = &mut self.leaving {
            *deadline = now.min(*deadline);
        }
    }

    fn has_given_up(&self, now: Instant) -> bool {
        self.leaving.is_some_and(|(_, deadline)| now >= deadline)
    }

    fn has_delivered_all(&self) -> bool {
        let removes = self.policy().settings.ends_with_demand && !self.is_handing_over();
        let is_reconciled = self.replica.is_open() && !self.mirror().is_dirty() && !self.replica.inspector.is_busy();
        self.backlog().pending() == 0 && (!removes || is_reconciled)
    }

    /// Whether a leaving target is done. With `is_left_to_source`, what is unsaved will be sent again anyway.
    pub(super) fn has_drained(&self, is_left_to_source: bool, now: Instant) -> bool {
        let given_up = self.has_given_up(now);
        let is_recorded = self.replica.record.as_ref().is_none_or(|record| {
            !record.is_writing() && (record.is_at_rest() || self.progress.is_recorded || !self.is_worth_recording())
        });
        (self.has_delivered_all() || given_up)
            && (self.backlog().is_at_rest() || (given_up && is_left_to_source))
            && self.aside().is_at_rest()
            && is_recorded
    }
}
