//! One connection to the source: its requests and their answers, and what is done about a break or a loss.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, warn};

use super::Engine;
use super::gaps::{Arrival, Gaps};
use super::loss::{Overflow, Remedy};
use super::losses::SESSION_LOST;
use super::mirror::Trust;
use super::port::{Numbering, Replay, SourceCapabilities, SourcePort};
use super::second_copies::SecondCopies;
use super::session_record::SessionRecord;
use super::stage::Stage;
use crate::demand::{Closing, Step};
use crate::topic::{Filter, Pattern};

const REFUSAL_RETRY: Duration = Duration::from_secs(5);
/// A request that a later probe has overtaken by this much has lost its answer.
const OVERTAKEN: Duration = Duration::from_secs(5);
/// A loss this soon after the patterns were fetched again shows that their replay does not fit the source's queue.
const RELAPSE: Duration = Duration::from_secs(30);

/// Why the link to the source is to be dropped.
#[derive(Debug, PartialEq)]
pub enum Reconnect {
    Failed(String),
    /// The server is to forget the session, which is the only way to be rid of an earlier run's subscriptions.
    Afresh,
}

/// What has become of the subscriptions that a resumed session came with.
#[derive(Clone, Copy, Default, PartialEq)]
enum Inherited {
    #[default]
    None,
    /// A target whose demand is not yet known may need them.
    Kept,
    AwaitingFence,
    Discardable,
    /// Those on silent topics cannot be named, and go only with the session.
    AwaitingIdle,
}

pub(super) struct Session {
    pub capabilities: SourceCapabilities,
    /// Messages read.
    pub position: u64,
    pub second_copies: SecondCopies,
    pub overflow: Option<Overflow>,
    /// Messages have come from the session's queue, which may not be empty yet.
    pub has_queue: bool,
    /// When something last came, or nothing was awaited.
    pub progressed: Instant,
    /// The source has confirmed what was wanted when the connection began.
    pub is_confirmed: bool,
    pub gaps: Option<Gaps>,
    inherited: Inherited,
    answered: Instant,
    retried: Instant,
    /// When the patterns were last fetched again after a loss.
    refetched: Option<Instant>,
}

impl Session {
    pub fn new(capabilities: SourceCapabilities, now: Instant) -> Self {
        let queue = if let Replay::Lossy(queue) = capabilities.replay { Some(queue) } else { None };
        Self {
            capabilities,
            position: 0,
            second_copies: SecondCopies::new(capabilities.resumed),
            overflow: queue.map(|queue| Overflow::new(queue, now)),
            has_queue: false,
            progressed: now,
            is_confirmed: false,
            gaps: queue.map(|queue| Gaps::new(queue, now)),
            inherited: if capabilities.resumed { Inherited::Kept } else { Inherited::None },
            answered: now,
            retried: now,
            refetched: None,
        }
    }
}

impl<S: Stage> Engine<S> {
    pub fn source_connected(&mut self, capabilities: SourceCapabilities) {
        self.session = Session::new(capabilities, self.turn.now);
        self.losses.is_replay_cut_short = false;
        if !capabilities.resumed {
            self.subscriptions.forget_inherited();
            if self.session_record.as_mut().is_some_and(SessionRecord::clear) {
                warn!("{}: {SESSION_LOST}", self.settings.name);
                self.losses.gaps += 1;
                self.losses.session_lost = Some(self.turn.now);
            }
        }
        for target in &mut self.targets {
            target.is_resumed = capabilities.resumed;
            target.replica.policy.source_has_values = capabilities.replay != Replay::None;
            target.replica.mirror.mark_all_dirty();
        }
        if capabilities.numbering == Numbering::Stream {
            self.routes.forget_numbers();
        }
        self.routes.invalidate();
        self.resync.connected(capabilities.replay, &mut self.subscriptions);
        self.doubt_all();
    }

    pub fn source_disconnected(&mut self) {
        self.session = Session::new(self.session.capabilities, self.turn.now);
        self.session.overflow = None;
        self.session.gaps = None;
        self.resync.disconnected(&mut self.subscriptions);
        self.subscriptions.disconnected();
        self.acks.source_disconnected();
        self.acknowledged = None;
        self.routes.invalidate();
        self.mark_all_stale();
    }

    fn mark_all_stale(&mut self) {
        self.values.mark_all_stale();
        for target in &mut self.targets {
            target.mark_all_stale();
        }
    }

    /// The targets state their own doubts as they reconcile.
    fn doubt_all(&mut self) {
        for path in self.values.mark_all_stale() {
            self.resync.doubt(&path);
        }
    }

    /// The wildcard's replay may be cut short or missing, so whoever has named a topic under it has it asked for.
    fn doubt_named_paths(&mut self, wildcard: &Pattern) {
        for path in self.subscriptions.paths_under(wildcard).map(Arc::from) {
            if !self.values.contains(&path) {
                self.resync.doubt(&path);
            }
        }
    }

    pub(super) fn answered(&mut self, request: u64, refusal: Option<String>) {
        let Some(step) = self.subscriptions.answered(request, refusal.clone()) else { return };
        self.session.answered = self.turn.now;
        self.resync.answered(&step, refusal.is_some(), self.turn);
        if step != Step::Fence {
            self.session.second_copies.clear();
        }
        let name = &self.settings.name;
        match (step, refusal) {
            (Step::Subscribe(pattern), Some(reason)) => warn!("{name}: the source refuses `{pattern}`: {reason}"),
            (Step::Subscribe(pattern), None) => {
                debug!("{name}: subscribed to `{pattern}`");
                self.subscribed(pattern);
            }
            (Step::Unsubscribe(pattern), _) => {
                debug!("{name}: released `{pattern}`");
                self.unsubscribed(pattern.cover());
            }
            (Step::Fence, _) if !self.subscriptions.awaits_fence() => {
                self.session.is_confirmed = true;
                self.resync.fenced(self.turn);
                if self.session.inherited == Inherited::AwaitingFence {
                    self.session.inherited = Inherited::Discardable;
                }
            }
            (Step::Fence, _) => self.session.is_confirmed = true,
            (Step::Fetch(_) | Step::EndFetch(_), _) => {}
        }
    }

    fn subscribed(&mut self, pattern: Pattern) {
        self.routes.invalidate();
        match self.session.capabilities.replay {
            Replay::Lossy(_) => {
                self.values.expect_replays(pattern.cover());
                if pattern.as_path().is_none() {
                    self.doubt_named_paths(&pattern);
                }
            }
            Replay::OnRequest if self.targets.iter().any(|target| target.policy().keeps_values()) => {
                self.fetch(pattern)
            }
            Replay::OnRequest => self.values.is_partial = true,
            Replay::None | Replay::Complete => {}
        }
    }

    /// What no other subscription covers may change unseen from now on.
    fn unsubscribed(&mut self, region: &Filter) {
        self.routes.invalidate();
        for path in self.values.paths_in(region) {
            if self.subscriptions.covering(&path).is_none() {
                self.values.remove(&path);
            }
        }
        if self.subscriptions.is_unused() {
            self.values.is_partial = false;
            self.losses.is_replay_cut_short = false;
        }
        for target in &mut self.targets {
            for path in target.copies_from(region) {
                let Some(copy) = target.replica.mirror.get_mut(&path) else { continue };
                if copy.origin.as_ref().is_some_and(|origin| self.subscriptions.covering(origin).is_none()) {
                    copy.trust = Trust::Stale;
                    target.replica.mirror.mark_dirty(&path);
                }
            }
        }
    }

    /// Has the source send the current values of `pattern` again.
    pub(super) fn fetch(&mut self, pattern: Pattern) {
        match pattern.as_path() {
            Some(path) => self.resync.doubt_first(&path.into()),
            None => self.resync.fetch(pattern, &mut self.subscriptions),
        }
    }

    /// Returns whether the packet is to be read. One that is not will come again.
    #[inline]
    pub(super) fn count_packet(&mut self, number: u64, source: &mut dyn SourcePort) -> bool {
        let Session { overflow: Some(overflow), gaps: Some(gaps), position, .. } = &mut self.session else {
            self.session.position += 1;
            return true;
        };
        overflow.count_message();
        let arrival = if number == 0 { Arrival::Next } else { gaps.arrive(number as u16) };
        *position += u64::from(!gaps.is_stopped());
        match arrival {
            Arrival::Next => return true,
            Arrival::Unread => return false,
            Arrival::Gap => {}
            Arrival::AfterLoss { count, held_from } => {
                self.losses.messages += u64::from(count);
                if let Some(first) = held_from {
                    source.abandon(first, count);
                }
            }
        }
        self.note_loss();
        arrival != Arrival::Gap
    }

    fn note_loss(&mut self) {
        let (Some(overflow), Replay::Lossy(queue)) = (&mut self.session.overflow, self.session.capabilities.replay)
        else {
            return;
        };
        self.losses.overflowed = Some((self.turn.now, queue.setting));
        self.session.second_copies.clear();
        self.resync.void_round();
        if overflow.note_loss() {
            self.losses.gaps += 1;
            if self.resync.is_asking() {
                overflow.narrow();
            }
            let is_relapse = self.session.refetched.is_some_and(|at| self.turn.now - at < RELAPSE);
            self.losses.is_replay_cut_short |= is_relapse && overflow.blames_replay(self.values.len());
            warn!("{}: {}", self.settings.name, self.losses.overflow(self.turn.now).unwrap_or_default());
            self.mark_all_stale();
        }
    }

    pub(super) fn probed(&mut self, number: u64, source: &mut dyn SourcePort) {
        let Some(probed) = self.session.overflow.as_mut().and_then(|overflow| overflow.probe_answered(number)) else {
            return;
        };
        if probed.lost_earlier {
            self.note_loss();
        }
        let is_losing = self.session.overflow.as_ref().is_some_and(Overflow::is_losing);
        if !is_losing && self.turn.now - self.session.answered < OVERTAKEN {
            return;
        }
        let lost: Vec<_> =
            self.subscriptions.unanswered_among(probed.requests).map(|(n, step)| (n, step.clone())).collect();
        if !lost.is_empty() {
            self.note_loss();
            self.session.answered = self.turn.now;
        }
        for (number, step) in lost {
            // The request itself has arrived. Only a subscription's answer says anything more than that.
            match step {
                Step::Subscribe(_) => _ = source.request(number, &step),
                _ => self.answered(number, None),
            }
        }
    }

    /// Takes the next steps towards knowing what the source holds.
    pub(super) fn resynchronize(&mut self) {
        let now = self.turn.now;
        match self.session.overflow.as_mut().and_then(|overflow| overflow.take_remedy(self.resync.is_synced(), now)) {
            Some(Remedy::Witness) => self.resync.ask_for_witness(),
            Some(Remedy::Resync) => self.fetch_all(),
            None => {}
        }
        if self.resync.are_replays_over(now) && self.subscriptions.unanswered() == 0 {
            self.values.expect_no_replays();
        }
        if !self.resync.is_busy() {
            self.session.has_queue &= !self.resync.is_synced();
            return;
        }
        let is_stopped = self.session.gaps.as_ref().is_some_and(Gaps::is_stopped);
        if is_stopped || self.session.overflow.as_ref().is_some_and(Overflow::is_losing) {
            self.resync.void_round();
        }
        let was_asking = self.resync.is_asking();
        let unacknowledged = if self.is_listening() { self.acks.oldest_from_source() } else { Some(0) };
        for origin in self.resync.advance(&mut self.subscriptions, &mut self.values, unacknowledged, now) {
            self.values.remove(&origin);
            let Some(id) = self.routes.find_path(&origin, &self.targets) else { continue };
            let topic = self.routes.get(id);
            topic.last_aside.take_if(|_| self.session.capabilities.replay != Replay::None);
            for (route, target) in topic.routes.iter_mut().zip(&mut self.targets) {
                route.has_value = false;
                if let Ok(address) = &route.address {
                    target.found_absent(&origin, &address.path, self.turn);
                }
            }
        }
        if let Some(overflow) = self.session.overflow.as_mut().filter(|_| was_asking && self.resync.is_synced()) {
            overflow.widen();
        }
    }

    /// Messages may have been lost, so no value is certain. A replay also shows the topics that are new.
    fn fetch_all(&mut self) {
        self.mark_all_stale();
        self.doubt_all();
        self.resync.void_round();
        self.resync.ask_for_witness();
        let has_relapsed = self.session.refetched.is_some_and(|at| self.turn.now - at < RELAPSE);
        let is_hopeless = has_relapsed && self.losses.is_replay_cut_short;
        self.losses.is_replay_cut_short = is_hopeless;
        for pattern in self.subscriptions.open().cloned().collect::<Vec<_>>() {
            self.doubt_named_paths(&pattern);
            if !is_hopeless || pattern.as_path().is_some() {
                self.fetch(pattern);
            }
        }
        self.session.refetched = Some(self.turn.now);
    }

    /// Sends the acknowledgements and the requests that are due.
    pub fn request(&mut self, source: &mut dyn SourcePort) -> Result<(), Reconnect> {
        let now = self.turn.now;
        if let Some(count) = self.acknowledged.take() {
            source.acknowledge(count);
        }
        if self.mend_gap(source) {
            self.session.progressed = now;
            return Ok(());
        }
        let is_steady = self.is_steady();
        let closing = Closing {
            // A successor that has yet to learn its demand may need what its predecessor had open.
            open: is_steady && self.targets.iter().all(|target| !target.takes_all),
            inherited: is_steady && self.targets.iter().all(|target| target.demand.is_settled()),
        };
        self.discard_inherited(closing.inherited, source)?;
        if now - self.session.retried >= REFUSAL_RETRY {
            self.session.retried = now;
            self.subscriptions.retry_refused();
        }
        if self.subscriptions.unanswered() == 0 || !self.is_listening() {
            self.session.progressed = now;
            self.session.answered = now;
        }
        self.send_requests(closing, source);
        self.save_session();
        if now - self.session.progressed > self.settings.patience {
            return Err(Reconnect::Failed(format!(
                "no subscription has been answered for {:?}",
                self.settings.patience
            )));
        }
        Ok(())
    }

    /// Returns whether the source is being rewound.
    fn mend_gap(&mut self, source: &mut dyn SourcePort) -> bool {
        let is_listening = self.is_listening();
        let Session { gaps: Some(gaps), overflow: Some(overflow), position, .. } = &mut self.session else {
            return false;
        };
        if gaps.is_witness_due(is_listening && !source.is_rewinding(), self.turn.now) {
            source.witness();
        }
        if gaps.is_stopped() && is_listening && self.acks.oldest_from_source().is_none() {
            gaps.rewound();
            overflow.note_interruption();
            source.rewind(*position);
        }
        source.is_rewinding()
    }

    /// The source has been told to drop the session.
    pub fn forget_session(&mut self) {
        if let Some(record) = &mut self.session_record {
            record.clear();
        }
    }

    pub(super) fn save_session(&mut self) {
        if let Some(record) = &mut self.session_record {
            record.save(&self.subscriptions, self.turn.now);
        }
    }

    fn send_requests(&mut self, closing: Closing, source: &mut dyn SourcePort) {
        let Session { capabilities, overflow, .. } = &self.session;
        let window = overflow.as_ref().map_or(capabilities.max_requests, |overflow| overflow.window);
        // One wildcard may bring any number of values, so they go in smaller numbers where a queue can overflow.
        let wildcard_cost = if overflow.is_some() { self.resync.values_per_wildcard() } else { 0 };
        let mut has_sent_wildcard = false;
        self.subscriptions.send_due(closing, window, wildcard_cost, |number, step| {
            has_sent_wildcard |= step.replays_wildcard();
            if let Step::Fetch(pattern) = step {
                self.values.expect_replays(pattern.cover());
            }
            if let (Step::Subscribe(pattern) | Step::Fetch(pattern), Some(record)) = (step, &mut self.session_record) {
                record.add(pattern);
            }
            let tag = source.request(number, step);
            self.session.second_copies.note_tag(tag);
            tag
        });
        let is_listening = self.is_listening();
        let Some(overflow) = self.session.overflow.as_mut().filter(|_| is_listening) else { return };
        let silent_since = (self.subscriptions.unanswered() > 0).then_some(self.session.answered);
        // The answer to a probe right behind a wildcard is dropped if its replay has filled the queue.
        if has_sent_wildcard || overflow.is_probe_due(silent_since, self.turn.now) {
            source.probe(overflow.begin_probe(self.subscriptions.requests(), self.turn.now));
        }
    }

    fn discard_inherited(&mut self, is_allowed: bool, source: &mut dyn SourcePort) -> Result<(), Reconnect> {
        let is_idle = || self.subscriptions.is_empty() && self.acks.is_empty();
        match self.session.inherited {
            Inherited::Kept if is_allowed => {
                self.session.inherited = Inherited::AwaitingFence;
                self.subscriptions.request_fence();
            }
            Inherited::Discardable | Inherited::AwaitingIdle if is_allowed => {
                let (is_first, is_idle) = (self.session.inherited == Inherited::Discardable, is_idle());
                self.session.inherited = if is_idle { Inherited::None } else { Inherited::AwaitingIdle };
                if (is_first || is_idle) && source.discard_inherited(is_idle) {
                    self.forget_session();
                    return Err(Reconnect::Afresh);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
