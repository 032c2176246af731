//! The messages that were published with a reply subject, until a stream answers or it is clear that none will.
//!
//! Only silence tells an ordinary subscriber from a stream. It is counted from the answer to a later ping.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::connector::receipts::{Answer, Receipts};
use crate::topic::Address;

/// For a subject that no stream has answered for before, or under load: only a new stream nearby has to be caught.
const SHORT_SILENCE: Duration = Duration::from_millis(50);
/// For any other. It doubles when a stream's answer comes later than that.
const SILENCES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(4));
const HEAVY: (usize, usize) = (2048, 1 << 20);
const MAX_PLAIN_SUBJECTS: usize = 1 << 16;
/// A stream drops what overflows its buffer, of 10,000 messages on some versions, and takes what follows. So 1,024 may
/// await a stream, and 4,096 something that may be one.
const WINDOW: usize = 4096;
const STREAM_WEIGHT: usize = 4;

pub(super) struct Sent {
    pub path: Arc<str>,
    pub bytes: usize,
    name: Bytes,
    /// What it takes of the window. `None` once it is answered.
    weight: Option<usize>,
}

pub(super) struct Awaited {
    pub receipts: Receipts,
    /// Their tickets are consecutive from `first`.
    sent: VecDeque<Sent>,
    first: u64,
    bytes: usize,
    load: usize,
    /// For each ping: the ticket that followed it, and when it was answered.
    pings: VecDeque<(u64, Option<Instant>)>,
    needs_ping: bool,
    /// Hashes of the subjects that have met with silence.
    plain: HashSet<u64>,
    silence: Duration,
    /// One past the last ticket that silence has answered.
    silenced_to: u64,
}

impl Awaited {
    pub fn new() -> Self {
        let (receipts, sent, pings, plain) = Default::default();
        let silence = SILENCES.0;
        Self { receipts, sent, first: 0, bytes: 0, load: 0, pings, needs_ping: false, plain, silence, silenced_to: 0 }
    }

    pub fn has_room(&self) -> bool {
        self.load < WINDOW
    }

    /// Returns its ticket.
    pub fn push(&mut self, address: &Address, bytes: usize, is_captured: bool) -> u64 {
        let weight =
            if is_captured { STREAM_WEIGHT } else { usize::from(!self.plain.contains(&xxh3_64(&address.name))) };
        self.sent.push_back(Sent {
            path: address.path.clone(),
            name: address.name.clone(),
            bytes,
            weight: Some(weight),
        });
        self.load += weight;
        self.bytes += bytes;
        self.needs_ping |= !is_captured;
        self.receipts.wrote_awaited();
        self.receipts.next_ticket() - 1
    }

    /// `None` once it is answered.
    pub fn get(&self, ticket: u64) -> Option<&Sent> {
        self.sent.get(usize::try_from(ticket.checked_sub(self.first)?).ok()?).filter(|sent| sent.weight.is_some())
    }

    /// The oldest, and for how long the server has had it.
    pub fn oldest(&self) -> Option<(&Sent, Duration)> {
        Some((self.sent.front()?, self.pings.iter().find(|(end, _)| *end > self.first)?.1?.elapsed()))
    }

    /// The oldest that is unanswered on this subject.
    pub fn find(&self, name: &[u8]) -> Option<u64> {
        self.sent.iter().position(|sent| sent.weight.is_some() && sent.name == name).map(|at| self.first + at as u64)
    }

    pub fn answer(&mut self, ticket: u64, answer: Answer) {
        let Some(sent) = ticket.checked_sub(self.first).and_then(|at| self.sent.get_mut(at as usize)) else { return };
        self.load -= sent.weight.take().unwrap_or(0);
        self.receipts.answer(ticket, answer);
        while let Some(sent) = self.sent.pop_front_if(|sent| sent.weight.is_none()) {
            self.first += 1;
            self.bytes -= sent.bytes;
        }
    }

    /// A stream has answered a ticket that is settled. Returns whether silence may have settled it too soon.
    pub fn note_late_answer(&mut self, ticket: u64) -> bool {
        let is_late = ticket < self.silenced_to;
        if is_late && !std::mem::take(&mut self.plain).is_empty() {
            self.silence = (self.silence * 2).min(SILENCES.1);
        }
        is_late
    }

    pub fn needs_ping(&self) -> bool {
        self.needs_ping || self.receipts.needs_fence()
    }

    pub fn sent_ping(&mut self) {
        self.needs_ping = false;
        self.receipts.sent_fence();
        self.pings.push_back((self.receipts.next_ticket(), None));
    }

    pub fn ping_answered(&mut self) {
        self.receipts.fence_answered();
        let unanswered = self.pings.partition_point(|(_, answered)| answered.is_some());
        if let Some((_, answered)) = self.pings.get_mut(unanswered) {
            *answered = Some(Instant::now());
        }
    }

    /// Takes those for delivered that no stream is going to answer. Returns when the next may be.
    pub fn settle_silent(&mut self, is_captured: impl Fn(&str) -> bool) -> Option<Instant> {
        let now = std::cell::LazyCell::new(Instant::now);
        let is_heavy = !self.plain.is_empty() && (self.sent.len() >= HEAVY.0 || self.bytes >= HEAVY.1);
        loop {
            while self.pings.pop_front_if(|(end, answered)| answered.is_some() && *end <= self.first).is_some() {}
            let (sent, since) = (self.sent.front()?, self.pings.front()?.1?);
            if is_captured(&sent.path) {
                return None;
            }
            let subject = xxh3_64(&sent.name);
            let due = since + if is_heavy || self.plain.contains(&subject) { SHORT_SILENCE } else { self.silence };
            if *now < due {
                return Some(due);
            }
            if self.plain.len() >= MAX_PLAIN_SUBJECTS {
                self.plain.clear();
            }
            self.plain.insert(subject);
            self.silenced_to = self.first + 1;
            self.answer(self.first, Answer::Taken);
        }
    }
}
