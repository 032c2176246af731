//! Finds the message that a server closes the link over, at the cost of few repeats for the others.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::port::LinkEnd;
use crate::delivery::Item;

/// A link can break by chance, so a message is at fault only when it has been alone in flight this many times.
const STRIKES: u8 = 3;
/// A topic whose messages were at fault this many times running is not tried for a while, since each try is a reconnect.
const CONVICTIONS: u8 = 3;
const BARRED: Duration = Duration::from_secs(30);
const MAX_TOPICS: usize = 1024;
/// Every server takes a message of this size, or announces that it does not.
const SMALL_BYTES: usize = 64 << 10;

struct Conviction {
    count: u8,
    /// The smallest payload that was at fault.
    bytes: usize,
    at: Instant,
    reason: String,
}

#[derive(Default)]
pub(super) struct Suspects {
    /// This many messages go one at a time.
    singles: usize,
    /// One past the last ordinal that was in flight at the last hang-up.
    hung_up_to: u64,
    /// The hang-ups that the message below that ordinal has met alone.
    strikes: u8,
    largest_sent: usize,
    topics: HashMap<Arc<str>, Conviction>,
}

impl Suspects {
    /// Whether messages are going one at a time.
    pub fn is_sifting(&self) -> bool {
        self.singles > 0
    }

    pub fn answered(&mut self, count: usize) {
        self.singles = self.singles.saturating_sub(count);
    }

    pub fn delivered<'a>(&mut self, items: impl Iterator<Item = &'a Item>) {
        if !self.topics.is_empty() {
            for item in items {
                self.topics.remove(&item.address.path);
            }
        }
    }

    /// Somebody may have put things right.
    pub fn pardon(&mut self) {
        self.topics.clear();
    }

    /// Why the message is not worth a try.
    #[inline]
    pub fn bars(&self, item: &Item, now: Instant) -> Option<String> {
        let last = if self.topics.is_empty() { None } else { self.topics.get(&item.address.path) }?;
        let is_hopeless =
            last.count >= CONVICTIONS && now - last.at < BARRED && item.message.payload.len() >= last.bytes;
        is_hopeless.then(|| format!("as for the last messages on its topic, {}", last.reason))
    }

    /// Whether the message may join those in flight. One that could end the link goes alone, so that none is repeated.
    #[inline]
    pub fn admits(&mut self, item: &Item, in_flight: usize) -> bool {
        let bytes = item.message.payload.len();
        let is_outsized = bytes > SMALL_BYTES && bytes > self.largest_sent + self.largest_sent / 8;
        if !is_outsized && (self.topics.is_empty() || !self.topics.contains_key(&item.address.path)) {
            return true;
        }
        self.singles = self.singles.max(in_flight + 1);
        if in_flight == 0 {
            self.largest_sent = self.largest_sent.max(bytes);
        }
        in_flight == 0
    }

    /// Returns the reason, if the one message in flight is at fault.
    pub fn judge(&mut self, end: LinkEnd, flight: &VecDeque<Item>, now: Instant) -> Option<String> {
        let (earlier_to, strikes) = (std::mem::take(&mut self.hung_up_to), std::mem::take(&mut self.strikes));
        let (first, last) = flight.front().zip(flight.back())?;
        self.largest_sent = 0;
        let reason = match (end, flight.len()) {
            (LinkEnd::Outage, _) => return None,
            (LinkEnd::Poisoned(reason), 1) => reason.into(),
            (LinkEnd::Poisoned(_), count) => {
                self.singles = count;
                return None;
            }
            (LinkEnd::HungUp(reason), 1) => {
                let strikes = 1 + if earlier_to == last.ordinal + 1 { strikes } else { 0 };
                if strikes < STRIKES {
                    self.hung_up_to = last.ordinal + 1;
                    self.strikes = strikes;
                    self.singles = self.singles.max(1);
                    return None;
                }
                format!("the link ends whenever it is sent ({reason}); check the user's rights to its topic")
            }
            (LinkEnd::HungUp(_), count) => {
                if first.ordinal < earlier_to {
                    self.singles = count;
                }
                self.hung_up_to = last.ordinal + 1;
                return None;
            }
        };
        self.convict(last, &reason, now);
        Some(reason)
    }

    fn convict(&mut self, item: &Item, reason: &str, now: Instant) {
        if self.topics.len() >= MAX_TOPICS {
            self.topics.clear();
        }
        let (count, bytes) =
            self.topics.get(&item.address.path).map_or((0, usize::MAX), |last| (last.count, last.bytes));
        let (count, bytes) = (count.saturating_add(1), bytes.min(item.message.payload.len()));
        self.topics.insert(item.address.path.clone(), Conviction { count, bytes, at: now, reason: reason.into() });
    }
}
