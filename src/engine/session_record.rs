//! The record of a session: what the service has subscribed to at a source that keeps that while the relay is away.
//!
//! A later run releases what is no longer wanted, and knows when the source has lost the session. Patterns are added as
//! they are sent and weeded out only now and then, since releasing one twice costs nothing.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use foldhash::quality::FixedState;

use crate::demand::Subscriptions;
use crate::store::{Change, Disk, Header, Reply, catalog};
use crate::topic::{Pattern, Selector};

/// Each part is this, the fingerprint of the source, and selectors. A part of another version is left unread.
const VERSION: u8 = 1;
const RETRY: Duration = Duration::from_secs(10);

pub struct SessionRecord {
    disk: Arc<dyn Disk>,
    queue: Arc<str>,
    fingerprint: u64,
    /// It was made under another address of the source, which may be another server.
    is_foreign: bool,
    /// The hash of each pattern that is stored, or is in `unsaved`.
    known: HashSet<u64>,
    unsaved: Vec<u8>,
    /// The keys of the parts: those on disk start at `first`, those that count at `valid`, and all end before `next`.
    first: u64,
    valid: u64,
    next: u64,
    writing: Option<Reply<()>>,
    failed_at: Option<Instant>,
    /// The stored patterns, until the engine takes them.
    restored: Vec<Pattern>,
}

fn hash(pattern: &Pattern) -> u64 {
    FixedState::default().hash_one(pattern)
}

impl SessionRecord {
    pub async fn open(disk: Arc<dyn Disk>, queue: Arc<str>, fingerprint: u64) -> Self {
        let keys: Vec<u64> = catalog(&*disk, &queue).await.records.into_keys().collect();
        let (mut restored, mut is_foreign) = (Vec::new(), false);
        for key in &keys {
            let body = disk.read(&queue, *key).await.ok().flatten().unwrap_or_default();
            let Ok(((VERSION, source), mut rest)) = postcard::take_from_bytes::<(u8, u64)>(&body) else { continue };
            is_foreign = source != fingerprint;
            while let Ok((text, after)) = postcard::take_from_bytes::<&str>(rest) {
                restored.extend(text.parse::<Selector>().iter().flat_map(Selector::patterns).cloned());
                rest = after;
            }
        }
        let (first, next) = (keys.first().copied().unwrap_or(0), keys.last().map_or(0, |last| last + 1));
        let (known, unsaved) = (restored.iter().map(hash).collect(), Vec::new());
        let (writing, failed_at) = (None, None);
        Self {
            disk,
            queue,
            fingerprint,
            is_foreign,
            known,
            unsaved,
            first,
            valid: first,
            next,
            writing,
            failed_at,
            restored,
        }
    }

    pub(super) fn restore(&mut self, subscriptions: &mut Subscriptions) {
        for pattern in std::mem::take(&mut self.restored) {
            subscriptions.inherit(&pattern);
        }
    }

    pub(super) fn add(&mut self, pattern: &Pattern) {
        if self.known.insert(hash(pattern)) {
            postcard::to_io(&pattern.to_string(), &mut self.unsaved).expect("text can be written to memory");
        }
    }

    /// The session is gone. Returns whether it held anything on this source.
    pub(super) fn clear(&mut self) -> bool {
        let has_held = !self.known.is_empty() && !self.is_foreign;
        self.start_over();
        if self.first < self.valid {
            self.write(Vec::new());
        }
        has_held
    }

    fn start_over(&mut self) {
        self.known = HashSet::default();
        self.unsaved.clear();
        self.valid = self.next;
        self.is_foreign = false;
    }

    pub(super) fn is_at_rest(&self) -> bool {
        self.failed_at.is_some() || (self.writing.is_none() && self.unsaved.is_empty())
    }

    pub(super) fn save(&mut self, subscriptions: &Subscriptions, now: Instant) {
        if let Some(reply) = &mut self.writing {
            let Some(outcome) = reply.take() else { return };
            self.writing = None;
            self.failed_at = outcome.is_err().then_some(now);
        }
        if self.failed_at.is_some_and(|at| now - at < RETRY) {
            return;
        }
        let is_idle = subscriptions.is_empty() && subscriptions.is_unused() && !self.known.is_empty();
        let is_bloated = self.known.len() > 2 * subscriptions.count() + 1024
            || self.next - self.valid > 256 + self.known.len() as u64 / 64;
        // A disk for records erases the queue when it fails.
        if self.failed_at.take().is_some() || is_idle || is_bloated {
            self.start_over();
            for pattern in subscriptions.held() {
                self.add(pattern);
            }
        }
        if !self.unsaved.is_empty() {
            let mut body = postcard::to_stdvec(&(VERSION, self.fingerprint)).expect("numbers can be written to memory");
            body.extend(std::mem::take(&mut self.unsaved));
            let header = Header { key: self.next, end: self.next + 1, bytes: body.len() as u64, ..Header::default() };
            self.write(vec![(header, body)]);
        } else if self.first < self.valid {
            self.write(Vec::new());
        }
    }

    /// Old parts go in a write of their own, after what replaces them.
    fn write(&mut self, put: Vec<(Header, Vec<u8>)>) {
        let mut delete = Vec::new();
        if put.is_empty() {
            delete.extend(std::mem::replace(&mut self.first, self.valid)..self.valid);
        }
        self.next += put.len() as u64;
        self.writing = Some(self.disk.write(&self.queue, Change { put, delete, floor: 0 }));
    }
}
