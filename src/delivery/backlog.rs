//! One target's pending messages, in order, from arrival until the target confirms them.
//!
//! From oldest to newest they are: in `flight` or due for a `retry`; `loaded` back from disk; unread in the spool; and
//! `fresh`. The spool takes the oldest fresh ones when memory is full, or when an acknowledgement should wait no longer.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Deserialize;
use tracing::warn;

use super::spool::Spool;
use super::{Counters, DropReason, Item};
use crate::store::Disk;
use crate::topic::{Action, Condition, Naming};

/// The most that one write to the spool holds, and so how far memory may run past its limit while the disk keeps up.
const WRITE_BYTES: usize = 4 << 20;
/// A message that has been unsafe for this long should go to disk, so that its source can be acknowledged.
const OVERDUE_MS: u64 = 1000;
/// How many of the newest messages on disk can still be skipped for a newer one.
const SKIPPABLE_ON_DISK: usize = 1 << 16;
const READ_AHEAD_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum WhenFull {
    #[default]
    Block,
    DropOldest,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub memory_bytes: usize,
    pub memory_messages: usize,
    pub disk_bytes: u64,
    pub when_full: WhenFull,
    /// A target that is behind skips to each topic's newest message.
    pub skip_to_newest: bool,
}

/// Items in order, and the memory that they hold.
#[derive(Default)]
struct Run {
    items: VecDeque<Item>,
    bytes: usize,
}

impl Run {
    /// The first item's ordinal, and when it arrived.
    fn oldest(&self) -> Option<(u64, u64)> {
        self.items.front().map(|item| (item.ordinal, item.at))
    }

    #[inline(always)]
    fn push(&mut self, item: Item) {
        self.bytes += item.weight();
        self.items.push_back(item);
    }

    #[inline]
    fn pop(&mut self) -> Option<Item> {
        self.bytes -= self.items.front()?.weight();
        self.items.pop_front()
    }
}

pub struct Backlog {
    pub counters: Counters,
    limits: Limits,
    flight: Run,
    retry: Run,
    loaded: Run,
    spool: Spool,
    fresh: Run,
    next: u64,
    /// Every pending item below this is on disk.
    saved_to: u64,
    /// Items are waiting that the target could not take yet.
    behind: bool,
    /// While behind and skipping: each topic's newest ordinal.
    newest: HashMap<(Arc<str>, bool), u64>,
}

impl Backlog {
    /// For a queue that the store has never held.
    pub fn empty(disk: Arc<dyn Disk>, queue: Arc<str>, naming: Naming, limits: Limits) -> Self {
        let (counters, flight, retry, loaded, fresh, newest) = Default::default();
        let spool = Spool::empty(disk, queue, naming, limits.disk_bytes);
        Self { counters, limits, flight, retry, loaded, spool, fresh, next: 0, saved_to: 0, behind: false, newest }
    }

    /// What an earlier run left pending counts as received.
    pub async fn open(disk: Arc<dyn Disk>, queue: Arc<str>, naming: Naming, limits: Limits) -> Self {
        let mut backlog = Self::empty(disk, queue, naming, limits);
        let (begun, next) = backlog.spool.restore().await;
        for item in begun {
            backlog.loaded.push(item);
        }
        backlog.next = next;
        backlog.saved_to = next;
        backlog.counters.received = backlog.pending() as u64;
        backlog
    }

    /// Counts a message that never enters the backlog: dropped for `reason`, or else filtered.
    pub fn count_skipped(&mut self, reason: Option<DropReason>) {
        self.counters.received += 1;
        match reason {
            Some(reason) => self.counters.count_drop(reason, 1),
            None => self.counters.filtered += 1,
        }
    }

    /// Returns the ordinal under which it waits.
    #[inline(always)]
    pub fn push(&mut self, item: Item) -> u64 {
        self.counters.received += 1;
        if self.behind { self.push_waiting(item) } else { self.append(item) }
    }

    fn push_waiting(&mut self, mut item: Item) -> u64 {
        item.message = item.message.detached();
        let replaced = self.limits.skip_to_newest.then(|| self.supersede(&item)).flatten();
        replaced.inspect(|_| self.counters.count_drop(DropReason::Superseded, 1)).unwrap_or_else(|| self.append(item))
    }

    #[inline(always)]
    fn append(&mut self, item: Item) -> u64 {
        self.fresh.push(Item { ordinal: self.next, ..item });
        self.next += 1;
        self.next - 1
    }

    /// Puts the message in the place of its topic's waiting one, if that is the topic's last and still only in memory.
    fn supersede(&mut self, item: &Item) -> Option<u64> {
        let (first, (path, is_event)) = (self.next - self.fresh.items.len() as u64, lane(item));
        self.prune_newest(first);
        let other = self.newest.get(&(path.clone(), !is_event)).copied();
        let newest = self.newest.entry((path, is_event)).or_insert(self.next);
        let changeable = *newest >= first.max(self.spool.writing_to().unwrap_or(0)) && other < Some(*newest);
        let Some(waiting) = changeable.then(|| self.fresh.items.get_mut((*newest - first) as usize)).flatten() else {
            *newest = self.next;
            return None;
        };
        self.fresh.bytes = self.fresh.bytes + item.message.weight() - waiting.message.weight();
        waiting.message = item.message.clone();
        Some(*newest)
    }

    /// Forgets the topics whose message has long left memory, which is at the ordinals from `first` on.
    fn prune_newest(&mut self, first: u64) {
        let on_disk = self.spool.unread().min(SKIPPABLE_ON_DISK) + self.loaded.items.len() + self.retry.items.len();
        if self.newest.len() > 2 * (self.fresh.items.len() + on_disk) + 1024 {
            self.newest.retain(|_, ordinal| *ordinal + on_disk as u64 >= first);
        }
    }

    /// How many topics it remembers in order to skip their older messages.
    pub fn skippable_topics(&self) -> usize {
        self.newest.len()
    }

    /// The items that are to be sent next, as far as they are in memory.
    pub fn upcoming(&self) -> impl Iterator<Item = &Item> {
        let fresh = self.fresh.items.iter().take_while(|_| self.spool.unread() == 0);
        self.retry.items.iter().chain(&self.loaded.items).chain(fresh)
    }

    /// The item that [`Self::peek`] gave.
    #[inline]
    pub fn head(&self) -> Option<&Item> {
        self.upcoming().next()
    }

    /// The next item to send. The caller then calls [`Self::sent`], or takes it and counts what became of it.
    #[inline]
    pub fn peek(&mut self) -> Option<&Item> {
        while !self.newest.is_empty() {
            let (lane, ordinal) = self.due()?.items.front().map(|item| (lane(item), item.ordinal))?;
            if self.newest.get(&lane).is_none_or(|newest| *newest <= ordinal) {
                break;
            }
            self.take();
            self.counters.count_drop(DropReason::Superseded, 1);
        }
        self.due()?.items.front()
    }

    /// Removes the item that [`Self::peek`] gave.
    #[inline]
    pub fn take(&mut self) -> Option<Item> {
        self.due()?.pop()
    }

    /// The item that [`Self::peek`] gave is in flight.
    #[inline]
    pub fn sent(&mut self) {
        if let Some(item) = self.take() {
            self.flight.push(item);
        }
    }

    /// The target has confirmed the oldest `count` items in flight.
    pub fn delivered(&mut self, count: usize) {
        let count = count.min(self.in_flight());
        for item in self.flight.items.range(..count) {
            self.flight.bytes -= item.weight();
            self.counters.delivered_bytes += item.message.payload.len() as u64;
        }
        self.counters.delivered += count as u64;
        self.flight.items.drain(..count);
    }

    /// The items in flight, oldest first.
    pub fn flight(&self) -> &VecDeque<Item> {
        &self.flight.items
    }

    pub fn is_in_flight(&self, ordinal: u64) -> bool {
        self.flight.items.binary_search_by_key(&ordinal, |item| item.ordinal).is_ok()
    }

    /// The oldest item in flight, which the target has now answered for. The caller counts it, or retries it.
    pub fn take_from_flight(&mut self) -> Option<Item> {
        self.flight.pop()
    }

    /// Sends the item again before anything newer. Nothing may be taken until the flight is empty.
    pub fn retry(&mut self, item: Item) {
        self.retry.bytes += item.weight();
        self.retry.items.insert(self.retry.items.partition_point(|other| other.ordinal < item.ordinal), item);
    }

    /// The link is gone, so whatever was in flight must be sent again.
    pub fn rewind(&mut self) {
        for item in std::mem::take(&mut self.flight).items {
            self.retry.push(item);
        }
        self.retry.items.make_contiguous().sort_by_key(|item| item.ordinal);
    }

    pub fn next_ordinal(&self) -> u64 {
        self.next
    }

    /// The ordinal of the oldest item that is not in flight, or else the next one.
    pub fn first_unsent(&self) -> u64 {
        self.oldest_unsent().map_or(self.next, |(ordinal, _)| ordinal)
    }

    pub fn in_flight(&self) -> usize {
        self.flight.items.len()
    }

    pub fn flight_bytes(&self) -> usize {
        self.flight.bytes
    }

    pub fn pending(&self) -> usize {
        self.in_flight()
            + self.retry.items.len()
            + self.loaded.items.len()
            + self.spool.unread()
            + self.fresh.items.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.flight.bytes + self.retry.bytes + self.loaded.bytes + self.fresh.bytes
    }

    pub fn disk_bytes(&self) -> u64 {
        self.spool.bytes()
    }

    pub fn disk_failure(&self) -> Option<&str> {
        self.spool.failure()
    }

    /// When the oldest pending item arrived.
    pub fn oldest_at(&self) -> Option<u64> {
        self.oldest().map(|(_, at)| at)
    }

    /// The oldest item that a crash would lose.
    pub fn oldest_unsafe(&self) -> Option<&Item> {
        if self.limits.when_full == WhenFull::DropOldest && self.behind && self.lacks_disk() {
            return None;
        }
        [&self.flight.items, &self.retry.items, &self.fresh.items]
            .into_iter()
            .filter_map(|items| unsaved(items, self.saved_to).next())
            .min_by_key(|item| item.ordinal)
    }

    pub fn is_overdue(&self, now: u64) -> bool {
        self.oldest_unsafe().is_some_and(|item| now.abs_diff(item.at) >= OVERDUE_MS)
    }

    /// Whether the source must wait for this backlog.
    pub fn is_blocking(&self) -> bool {
        let stuck = self.lacks_disk() || self.spool.bytes() >= self.limits.disk_bytes;
        (self.is_over_memory() && stuck && self.limits.when_full == WhenFull::Block)
            || self.fresh.bytes > self.limits.memory_bytes + 2 * WRITE_BYTES
    }

    /// Whether a new message could go to disk, or else would not be waited for.
    pub fn can_spool(&self) -> bool {
        self.limits.when_full == WhenFull::DropOldest
            || (!self.lacks_disk() && self.spool.bytes() < self.limits.disk_bytes)
    }

    /// Whether everything pending is on disk, or never can be, and the disk holds nothing else.
    pub fn is_at_rest(&self) -> bool {
        let full = self.spool.bytes() >= self.limits.disk_bytes;
        self.spool.failure().is_some() || (self.spool.is_tidy(self.floor()) && (self.oldest_unsafe().is_none() || full))
    }

    /// Moves items to and from the disk. With `hurry`, all that is pending is saved. Returns whether anything moved.
    ///
    /// The disk keeps the items from `keep_from` on, though they are finished with, until they are safe somewhere else.
    pub fn poll(&mut self, hurry: bool, keep_from: Option<u64>, now: u64) -> bool {
        self.set_behind(self.pending() > self.in_flight());
        if self.spool.failure().is_some() && self.pending() == 0 && self.spool.is_tidy(self.next) {
            self.spool.forget_failure();
        }
        let spill = (hurry && self.oldest_unsafe().is_some()) || self.is_over_memory();
        if spill && self.limits.when_full == WhenFull::DropOldest {
            self.make_room();
        }
        if self.spool.can_write(now) && (spill || !self.spool.is_tidy(self.floor())) {
            let room = if spill { self.limits.disk_bytes.saturating_sub(self.spool.bytes()) } else { 0 };
            let mut taken: Vec<_> =
                unsaved(&self.flight.items, self.saved_to).chain(unsaved(&self.retry.items, self.saved_to)).collect();
            taken.sort_by_key(|item| item.ordinal);
            self.spool.write(
                taken.into_iter().chain(&self.fresh.items),
                room.min(WRITE_BYTES as u64),
                self.floor().min(keep_from.unwrap_or(u64::MAX)),
                now,
            );
        }
        let mut moved = self.spool.poll_written(now, |end| {
            self.saved_to = end;
            let saved = self.fresh.items.partition_point(|item| item.ordinal < end);
            for _ in 0..saved {
                self.fresh.pop();
            }
            saved
        });
        while self.spool.unread() > 0 && self.loaded.bytes < READ_AHEAD_BYTES.min(self.limits.memory_bytes / 4).max(1) {
            let Some((items, lost)) = self.spool.poll_read(now) else { break };
            for item in items {
                self.loaded.push(item);
            }
            self.counters.count_drop(DropReason::Damaged, lost as u64);
            moved = true;
        }
        moved
    }

    /// Where the next item to send is, unless it has yet to be read from disk.
    #[inline]
    fn due(&mut self) -> Option<&mut Run> {
        if !self.retry.items.is_empty() {
            Some(&mut self.retry)
        } else if !self.loaded.items.is_empty() {
            Some(&mut self.loaded)
        } else {
            (self.spool.unread() == 0).then_some(&mut self.fresh)
        }
    }

    fn set_behind(&mut self, behind: bool) {
        if !behind {
            self.newest.clear();
        } else if !self.behind && self.limits.skip_to_newest {
            // These came before it was known that they would have to wait.
            let waiting = self.retry.items.iter().chain(&self.loaded.items).chain(&self.fresh.items);
            self.newest.extend(waiting.map(|item| (lane(item), item.ordinal)));
        }
        self.behind = behind;
    }

    fn lacks_disk(&self) -> bool {
        self.limits.disk_bytes == 0 || self.spool.failure().is_some()
    }

    fn is_over_memory(&self) -> bool {
        self.fresh.bytes > self.limits.memory_bytes || self.fresh.items.len() > self.limits.memory_messages
    }

    fn make_room(&mut self) {
        let mut dropped = 0;
        while self.spool.bytes() >= self.limits.disk_bytes
            && let Some(unread) = self.spool.discard_oldest()
        {
            dropped += unread + std::mem::take(&mut self.loaded).items.len();
        }
        while self.lacks_disk() && self.is_over_memory() && self.fresh.pop().is_some() {
            dropped += 1;
        }
        if dropped > 0 {
            warn!("`{}` is full, so its oldest messages are being dropped", self.spool.queue());
        }
        self.counters.count_drop(DropReason::Overflow, dropped as u64);
    }

    fn oldest(&self) -> Option<(u64, u64)> {
        self.flight.oldest().into_iter().chain(self.oldest_unsent()).min()
    }

    fn oldest_unsent(&self) -> Option<(u64, u64)> {
        let fronts = [&self.retry, &self.loaded, &self.fresh].into_iter().filter_map(Run::oldest);
        fronts.chain(self.spool.first_unread().map(|header| (header.key, header.at))).min()
    }

    /// Every item below this ordinal is finished with.
    pub fn floor(&self) -> u64 {
        self.oldest().map_or(self.next, |(ordinal, _)| ordinal)
    }
}

fn unsaved(items: &VecDeque<Item>, saved_to: u64) -> impl Iterator<Item = &Item> {
    items.range(items.partition_point(|item| item.ordinal < saved_to)..)
}

/// What an item can replace. An event leaves the current value alone, so it cannot stand in for a value or a removal.
fn lane(item: &Item) -> (Arc<str>, bool) {
    (item.address.path.clone(), item.message.action == Action::Event || item.message.condition == Condition::StandIn)
}
