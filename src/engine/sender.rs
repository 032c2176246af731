//! Empties one target's backlog into its sink, and deals with what the target refuses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashSet;
use tracing::warn;

use super::Turn;
use super::port::{LinkEnd, Refusal, SinkPort};
use super::replica::{Replica, Verdict};
use super::suspects::Suspects;
use crate::delivery::{Aside, Backlog, DropReason, Item, Setback, Throttle, Window};
use crate::topic::Action;

const MAX_FLIGHT: usize = 16_384;
/// Few enough that the items in flight are still in the processor's cache when they are confirmed.
const HEAVY_FLIGHT: usize = 1024;
/// When no acknowledgement waits for them, confirmations are asked for no more often than this.
const FENCE_INTERVAL: Duration = Duration::from_millis(20);
/// After this long without a confirmation nothing more is sent, since it might overtake what has gone missing.
const STALL: Duration = Duration::from_secs(1);

const SYSTEM_NAME: &str = "its name is of the kind that servers keep for themselves; map it below a level of your own";

pub(super) struct Sender {
    pub backlog: Backlog,
    pub aside: Aside,
    pub suspects: Suspects,
    pub window: Window,
    denied: Vec<(Bytes, String)>,
    throttle: Throttle,
    /// The topics whose value is to be sent again after the pause.
    refused_values: HashSet<Arc<str>>,
    /// One past the ordinal of the last set or delete that was sent.
    values_to: u64,
    progressed: Instant,
    fenced: Instant,
}

impl Sender {
    pub fn new(backlog: Backlog, aside: Aside, retry_interval: Duration, now: Instant) -> Self {
        Self {
            backlog,
            aside,
            denied: Vec::new(),
            throttle: Throttle::new(retry_interval),
            refused_values: HashSet::default(),
            suspects: Suspects::default(),
            window: Window::default(),
            values_to: 0,
            progressed: now,
            fenced: now,
        }
    }

    pub fn refusing(&self) -> Option<&str> {
        self.throttle.reason()
    }

    /// The target has shown life, or has a reason to show none.
    pub fn note_progress(&mut self, now: Instant) {
        self.progressed = now;
    }

    pub fn stalled_for(&self, now: Instant) -> Duration {
        now - self.progressed
    }

    /// Returns whether a message was at fault, and has been dealt with.
    pub fn disconnected(&mut self, end: LinkEnd, replica: &mut Replica, turn: Turn) -> bool {
        let fault = self.suspects.judge(end, self.backlog.flight(), turn.now);
        let has_culprit = fault.is_some();
        if let Some(reason) = fault {
            self.answered(Some(Refusal::Permanent(reason)), replica, turn);
        }
        self.backlog.rewind();
        self.window.disconnected(turn.now);
        self.denied.clear();
        has_culprit
    }

    pub fn deny(&mut self, name: Bytes, reason: String) {
        self.denied.push((name, reason));
    }

    fn may_send(&self) -> bool {
        let in_flight = self.backlog.in_flight();
        let has_room = in_flight < MAX_FLIGHT && self.backlog.flight_bytes() < self.window.bytes();
        has_room && self.throttle.allows(in_flight) && (!self.suspects.is_sifting() || in_flight == 0)
    }

    /// Whether enough is in flight that the target should be asked to confirm it.
    fn is_flight_heavy(&self) -> bool {
        self.backlog.in_flight() >= HEAVY_FLIGHT || self.backlog.flight_bytes() >= self.window.bytes() / 4
    }

    /// Writes what waits. With `is_urgent`, an acknowledgement depends on it. Returns whether the sink is full.
    pub fn send(&mut self, sink: &mut dyn SinkPort, replica: &mut Replica, is_urgent: bool, turn: Turn) -> bool {
        if self.backlog.in_flight() == 0 {
            self.progressed = turn.now;
            self.throttle.rest(self.backlog.pending() > 0, turn.now);
            self.refused_values.clear();
        }
        let is_open = replica.is_open() && self.stalled_for(turn.now) <= STALL;
        let (floor, mut is_full) = (self.backlog.floor(), false);
        while is_open && self.may_send() {
            is_full = !sink.has_room();
            if is_full || !self.send_next(sink, replica, floor, turn) {
                break;
            }
        }
        self.window.sent(self.backlog.in_flight(), self.backlog.flight_bytes(), turn.now);
        if replica.has_marks_waiting() {
            replica.send_marks(sink, self.backlog.first_unsent());
        }
        let is_waiting = is_urgent || self.suspects.is_sifting() || self.throttle.is_narrow(self.backlog.in_flight());
        if is_waiting || self.is_flight_heavy() || turn.now - self.fenced >= FENCE_INTERVAL {
            sink.fence();
            self.fenced = turn.now;
        }
        is_full
    }

    /// Returns whether there was a message, and it has been dealt with.
    #[inline]
    fn send_next(&mut self, sink: &mut dyn SinkPort, replica: &mut Replica, floor: u64, turn: Turn) -> bool {
        let in_flight = self.backlog.in_flight();
        let Some(item) = self.backlog.peek() else { return false };
        let settings = &replica.policy.settings;
        let written = if item.message.has_expired(turn.millis) {
            let Some(item) = self.backlog.take() else { return false };
            self.backlog.counters.count_drop(DropReason::Expired, 1);
            replica.failed(&item, self.backlog.next_ordinal());
            return true;
        } else if item.address.name.is_empty() {
            Err(Refusal::InvalidName)
        } else if replica.policy.is_reserved(&item.address.path) {
            Err(Refusal::Permanent(SYSTEM_NAME.into()))
        } else if item.message.payload.len() > settings.max_message_bytes {
            Err(Refusal::TooLarge { limit: settings.max_message_bytes })
        } else if let Some(reason) = self.suspects.bars(item, turn.now) {
            Err(Refusal::Permanent(reason))
        } else if !self.suspects.admits(item, in_flight) {
            return false;
        } else if item.message.action == Action::Event {
            sink.write(&item.address, &item.message)
        } else {
            replica.send_marks(sink, item.ordinal);
            let Some(item) = self.backlog.head() else { return false };
            let verdict = replica.verdict(item, &self.backlog, floor, turn.now);
            let message = match &verdict {
                Verdict::Write => &item.message,
                Verdict::WriteAs(message) => message,
                Verdict::Skip(believed) => {
                    replica.skipped(item, *believed);
                    self.backlog.take();
                    self.backlog.counters.filtered += 1;
                    return true;
                }
                Verdict::Wait => {
                    replica.look_ahead(&self.backlog, turn.now);
                    return false;
                }
            };
            self.values_to = self.values_to.max(item.ordinal + 1);
            sink.write(&item.address, message).inspect(|()| replica.sent(item, message.is_stale))
        };
        match written {
            Ok(()) => self.backlog.sent(),
            Err(refusal) => {
                if let Some(item) = self.backlog.take() {
                    self.refused(item, refusal, replica, turn);
                }
            }
        }
        true
    }

    /// The oldest `count` messages in flight have been confirmed.
    pub fn confirm(&mut self, count: usize, replica: &mut Replica, turn: Turn) {
        if self.denied.is_empty() && self.refused_values.is_empty() {
            self.progressed = turn.now;
            self.suspects.answered(count);
            self.window.answered(count, turn.now);
            self.delivered(count, replica);
        } else {
            for _ in 0..count {
                self.answered(None, replica, turn);
            }
        }
    }

    fn delivered(&mut self, count: usize, replica: &mut Replica) {
        let items = self.backlog.flight().iter().take(count).take_while(|item| item.ordinal < self.values_to);
        for item in items.filter(|item| item.message.action != Action::Event) {
            replica.confirmed(item);
        }
        self.suspects.delivered(self.backlog.flight().iter().take(count));
        self.backlog.delivered(count);
        self.throttle.delivered(count);
    }

    /// The oldest message in flight has been answered for.
    pub fn answered(&mut self, refusal: Option<Refusal>, replica: &mut Replica, turn: Turn) {
        let Some(oldest) = self.backlog.flight().front() else { return };
        self.progressed = turn.now;
        self.suspects.answered(1);
        self.window.answered(1, turn.now);
        let denial = self.denied.iter().position(|(name, _)| *name == oldest.address.name);
        let refusal = refusal.or(denial.map(|at| Refusal::Permanent(self.denied.remove(at).1)));
        let follows_refused =
            oldest.message.action != Action::Event && self.refused_values.contains(&oldest.address.path);
        if refusal.is_none() && !follows_refused {
            return self.delivered(1, replica);
        }
        let Some(item) = self.backlog.take_from_flight() else { return };
        match refusal {
            Some(refusal) => self.refused(item, refusal, replica, turn),
            // The refused value will be written over this newer one, so this one must follow it again.
            None => {
                replica.confirmed(&item);
                self.backlog.retry(item);
            }
        }
    }

    /// The item is to go again after a pause.
    fn postpone(&mut self, mut item: Item, setback: Setback, reason: &str, label: &str, now: Instant) {
        let (was_paused, waiting) = (!self.throttle.allows(0), self.backlog.pending() + 1);
        let uses_retry = self.throttle.refused(setback, reason, waiting, now);
        if !was_paused {
            warn!("{label}: {reason}; trying again");
        }
        item.refusals = item.refusals.saturating_add(uses_retry.into());
        self.refused_values.extend((item.message.action != Action::Event).then(|| item.address.path.clone()));
        self.backlog.retry(item);
    }

    fn refused(&mut self, item: Item, refusal: Refusal, replica: &mut Replica, turn: Turn) {
        let settings = &replica.policy.settings;
        let (label, now) = (&settings.label, turn.now);
        let is_spent = settings.retries == 0 || (item.refusals >= settings.retries && !self.throttle.is_crowded());
        let (kind, reason) = match refusal {
            // One that may yet be taken waits in the backlog sooner than push another out.
            Refusal::Temporary(reason) if is_spent && self.aside.has_room(&item) => (DropReason::Refused, Some(reason)),
            Refusal::Temporary(reason) => return self.postpone(item, Setback::Refusing, &reason, label, now),
            Refusal::Full(reason) => return self.postpone(item, Setback::Full, &reason, label, now),
            Refusal::Unavailable(reason) => return self.postpone(item, Setback::Away, &reason, label, now),
            Refusal::Unrouted => {
                if !settings.is_on_demand {
                    warn!("{label}: the target discards messages, since no queue is bound for them");
                }
                (DropReason::Unrouted, None)
            }
            Refusal::InvalidName => {
                let path = &item.address.path;
                warn!("{}: dropped a message on {path:?}, a name that the target cannot take", settings.label);
                (DropReason::InvalidName, None)
            }
            Refusal::TooLarge { limit } => {
                let reason = format!("with its name and headers it is larger than the target's limit of {limit} bytes");
                (DropReason::TooLarge, Some(reason))
            }
            Refusal::Permanent(reason) => (DropReason::Refused, Some(reason)),
        };
        self.backlog.counters.count_drop(kind, 1);
        if let Some(reason) = reason {
            self.aside.add(&item, reason);
        }
        replica.failed(&item, self.backlog.next_ordinal());
    }

    /// Moves messages to and from the disk. With `hurry`, all that is pending is saved.
    pub fn save(&mut self, hurry: bool, millis: u64) -> bool {
        self.aside.poll(millis) | self.backlog.poll(hurry, self.aside.oldest_unsafe_ordinal(), millis)
    }
}
