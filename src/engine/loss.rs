//! Notices what a source drops without a word, and paces the relay's own requests so that they cause no such loss.
//!
//! There are three signs. A gap in the packet identifiers (`gaps.rs`), and a probe whose answer never comes, are proof. A probe
//! whose answer comes behind nearly a full queue of messages is a suspicion, and all there is to go by at QoS 0.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::port::Queue;

/// After this long without an answer, a probe finds out whether it was lost.
const PROBE_AFTER: Duration = Duration::from_secs(1);
const PROBE_SPACING: Duration = Duration::from_millis(100);
pub(super) const LULL: Duration = Duration::from_millis(500);
/// A suspicion is acted on no more often than this, which doubles each time, since the values may all be right.
const SUSPICION_PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(600));

/// What to do now that the source is calm again.
#[derive(Debug, PartialEq)]
pub(super) enum Remedy {
    /// Fetch one value, whose packet identifier shows whether the last messages were dropped.
    Witness,
    /// Fetch every value.
    Resync,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    messages: usize,
    replayed: usize,
}

struct Probe {
    number: u64,
    requests: u64,
}

/// For one connection to a source that has a [`Queue`].
pub(super) struct Overflow {
    queue: Queue,
    /// How many requests may be unanswered.
    pub window: usize,
    /// Since the last answer to a probe. A full queue may be read whole before the next probe is even sent.
    counts: Counts,
    probes: VecDeque<Probe>,
    next_probe: u64,
    /// When the last probe was sent.
    probed: Instant,
    /// The messages that were no replay, since the values were last fetched.
    news: usize,
    /// A witness has been asked for, and nothing has come since.
    awaits_witness: bool,
    /// Values have come, and some of them without a packet identifier.
    has_values: bool,
    has_unnumbered_values: bool,
    /// The last probe came back behind a long queue, or none has come back since a loss.
    is_congested: bool,
    is_proven: bool,
    /// The messages since the last witness, and how many they were at the last look, with the time since when.
    unwitnessed: usize,
    lull: (usize, Instant),
    is_suspected: bool,
    suspicion_pause: Duration,
    next_suspicion: Instant,
}

/// What the answer to a probe has shown.
pub(super) struct Probed {
    pub lost_earlier: bool,
    /// The source had had this many requests before the probe.
    pub requests: u64,
}

impl Overflow {
    pub fn new(queue: Queue, now: Instant) -> Self {
        Self {
            queue,
            window: widest_window(queue),
            counts: Counts::default(),
            probes: VecDeque::new(),
            next_probe: 0,
            probed: now,
            news: 0,
            awaits_witness: false,
            has_values: false,
            has_unnumbered_values: false,
            is_congested: false,
            is_proven: false,
            unwitnessed: 0,
            lull: (0, now),
            is_suspected: false,
            suspicion_pause: SUSPICION_PAUSES.0,
            next_suspicion: now,
        }
    }

    #[inline]
    pub fn count_message(&mut self) {
        self.counts.messages += 1;
        self.unwitnessed += 1;
        self.news += 1;
        self.awaits_witness = false;
    }

    pub fn count_value(&mut self, is_replay: bool, is_numbered: bool) {
        self.counts.replayed += usize::from(is_replay);
        self.news -= usize::from(is_replay);
        self.has_values = true;
        self.has_unnumbered_values |= !is_numbered;
    }

    /// Returns whether this begins an episode of loss.
    pub fn note_loss(&mut self) -> bool {
        self.is_congested = true;
        !std::mem::replace(&mut self.is_proven, true)
    }

    /// The link has been away for a moment, in which only values without a packet identifier can have been missed.
    pub fn note_interruption(&mut self) {
        self.is_suspected |= self.has_unnumbered_values;
    }

    /// Whether a loss that follows a replay is that replay's doing, when the source is known to hold so many values.
    pub fn blames_replay(&self, values: usize) -> bool {
        self.queue.may_overflow_at(values) || self.news < self.queue.length / 4
    }

    /// Whether something has been lost, and the source has yet to calm down.
    pub fn is_losing(&self) -> bool {
        self.is_proven
    }

    pub fn is_busy(&self) -> bool {
        self.is_congested || !self.probes.is_empty()
    }

    /// The relay's own requests have overflowed the queue, so it is shorter than the default.
    pub fn narrow(&mut self) {
        self.window = (self.window / 8).max(1);
    }

    pub fn widen(&mut self) {
        self.window = (self.window + 1).min(widest_window(self.queue));
    }

    /// `silent_since` is the time of the last answer, if one is awaited. Without values, a burst needs no watching.
    pub fn is_probe_due(&mut self, silent_since: Option<Instant>, now: Instant) -> bool {
        if !self.has_values && self.probes.is_empty() {
            self.counts = Counts::default();
        }
        let sent = self.probed;
        let is_unanswered = silent_since.is_some_and(|since| now - since >= PROBE_AFTER) || !self.probes.is_empty();
        if is_unanswered && now - sent >= PROBE_AFTER {
            return true;
        }
        let is_burst = self.counts.messages >= self.queue.length / 4;
        self.probes.is_empty() && (is_burst || (self.is_congested && now - sent >= PROBE_SPACING))
    }

    pub fn begin_probe(&mut self, requests: u64, now: Instant) -> u64 {
        let number = self.next_probe;
        self.next_probe += 1;
        self.probes.push_back(Probe { number, requests });
        self.probed = now;
        number
    }

    pub fn probe_answered(&mut self, number: u64) -> Option<Probed> {
        let at = self.probes.iter().position(|probe| probe.number == number)?;
        let probe = self.probes.drain(..=at).next_back()?;
        let Counts { messages: ahead, replayed } = std::mem::take(&mut self.counts);
        self.is_congested = self.queue.may_overflow_at(ahead);
        // Fetching everything again for a burst that was itself a replay would never end.
        self.is_suspected |= self.is_congested && self.has_unnumbered_values && replayed * 2 < ahead;
        Some(Probed { lost_earlier: at > 0, requests: probe.requests })
    }

    pub fn take_remedy(&mut self, is_synced: bool, now: Instant) -> Option<Remedy> {
        // There was no witness, or it has gone, so nothing has shown that the burst was whole.
        self.is_suspected |= is_synced && std::mem::take(&mut self.awaits_witness);
        if self.is_congested {
            return None;
        }
        if std::mem::take(&mut self.is_proven) {
            self.suspicion_pause = SUSPICION_PAUSES.0;
        } else if self.is_suspected && now >= self.next_suspicion {
            self.suspicion_pause = (self.suspicion_pause * 2).min(SUSPICION_PAUSES.1);
        } else {
            return self.take_witness(now);
        }
        self.is_suspected = false;
        self.news = 0;
        self.unwitnessed = 0;
        self.next_suspicion = now + self.suspicion_pause;
        Some(Remedy::Resync)
    }

    /// A gap at the end of a burst shows only with the next message, so one is asked for when a lull comes.
    fn take_witness(&mut self, now: Instant) -> Option<Remedy> {
        if self.lull.0 != self.unwitnessed {
            self.lull = (self.unwitnessed, now);
        }
        let is_due = self.has_values && self.queue.may_overflow_at(self.unwitnessed) && now - self.lull.1 >= LULL;
        is_due.then(|| {
            self.unwitnessed = 0;
            self.awaits_witness = true;
            Remedy::Witness
        })
    }
}

/// A request brings up to three packets: its answer, a value, and the answer to the request that ends it.
pub(super) fn widest_window(queue: Queue) -> usize {
    (queue.length / 4).max(1)
}
