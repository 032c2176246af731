//! Moves a source toward the wanted patterns: the fewest subscriptions that cover them, opened before others close.
//!
//! Where subscriptions overlap, some servers send a copy for each. Answers and messages share one ordered stream, so
//! at every point in it the oldest confirmed subscription on a path is its *owner*, and only that copy counts.

use std::collections::{BTreeMap, VecDeque};

use foldhash::{HashMap, HashSet};

use crate::topic::{Index, Pattern};

/// Requests in flight. Enough to hide a slow link, and well inside MQTT's packet identifiers.
const WINDOW: usize = 20_000;

/// How a source tells apart the subscriptions that match one path. 0 means that it sends a single copy.
pub type Tag = u32;

/// A request for the source. Requests are numbered from 0 on each connection, in the order they are handed out.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Subscribe(Pattern),
    Unsubscribe(Pattern),
    /// Answered once everything that earlier requests caused has arrived.
    Fence,
}

/// Which unneeded subscriptions may be closed.
#[derive(Clone, Copy, Default)]
pub struct Closing {
    pub open: bool,
    /// Those of an earlier connection, which a target whose demand is not yet known may still need.
    pub inherited: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum State {
    #[default]
    Closed,
    /// Left from an earlier connection, and perhaps still held by the server.
    Inherited,
    Opening,
    Open,
    Closing,
    /// Inherited, and being closed.
    Discarding,
    Refused,
}

#[derive(Default)]
struct Entry {
    wanted: u32,
    state: State,
    /// The number of the request that opened it.
    born: u64,
    tag: Tag,
    /// Unneeded, and to be closed once this many requests have been answered.
    close_after: Option<u64>,
}

#[derive(Default)]
pub struct Subscriptions {
    entries: Index<Entry>,
    dirty: VecDeque<Pattern>,
    closable: VecDeque<(u64, Pattern)>,
    in_flight: BTreeMap<u64, Step>,
    /// Each with the source's reason, until it is granted or unneeded.
    refused: HashMap<Pattern, String>,
    /// Inherited and unneeded, but not yet to be closed.
    spared: HashSet<Pattern>,
    requests: u64,
    answers: u64,
    open: usize,
    fence: Fence,
}

#[derive(Default, PartialEq)]
enum Fence {
    #[default]
    None,
    Wanted,
    After(u64),
}

impl Subscriptions {
    pub fn want(&mut self, pattern: &Pattern) {
        self.entries.entry(pattern).wanted += 1;
        self.review(pattern);
    }

    pub fn unwant(&mut self, pattern: &Pattern) {
        if let Some(entry) = self.entries.get_mut(pattern) {
            entry.wanted -= 1;
            if entry.wanted == 0 && entry.state == State::Closed && self.refused.is_empty() {
                self.entries.remove(pattern);
            }
            self.review(pattern);
        }
    }

    /// Takes over a subscription that an earlier run left in a resumed session.
    pub fn inherit(&mut self, pattern: &Pattern) {
        let entry = self.entries.entry(pattern);
        if entry.state == State::Closed {
            entry.state = State::Inherited;
            self.dirty.push_back(pattern.clone());
        }
    }

    /// The link is gone. What was held may live on in the server's session.
    pub fn disconnected(&mut self) {
        let entries = std::mem::take(self).entries;
        for (pattern, old) in entries.iter() {
            let state =
                if matches!(old.state, State::Closed | State::Refused) { State::Closed } else { State::Inherited };
            *self.entries.entry(pattern) = Entry { wanted: old.wanted, state, ..Entry::default() };
            self.dirty.push_back(pattern.clone());
        }
    }

    /// Keeps the list of changes from growing while there is no link to send them on.
    pub fn compact(&mut self) {
        if self.dirty.len() > 2 * self.entries.len() + 1024 {
            self.disconnected();
        }
    }

    /// A new link has no session, so nothing from earlier ones needs closing.
    pub fn forget_inherited(&mut self) {
        for pattern in &self.dirty {
            if let Some(entry) = self.entries.get_mut(pattern).filter(|entry| entry.state == State::Inherited) {
                entry.state = State::Closed;
            }
        }
    }

    pub fn retry_refused(&mut self) {
        for pattern in self.refused.clone().into_keys() {
            if let Some(entry) = self.entries.get_mut(&pattern).filter(|entry| matches!(entry.state, State::Refused)) {
                entry.state = State::Closed;
                self.review(&pattern);
            }
        }
    }

    /// Asks for a [`Step::Fence`] behind everything that is wanted now.
    pub fn request_fence(&mut self) {
        self.fence = Fence::Wanted;
    }

    /// Whether a fence has been asked for and not yet answered.
    pub fn awaits_fence(&self) -> bool {
        self.fence != Fence::None || self.in_flight.values().any(|step| *step == Step::Fence)
    }

    /// Hands each request that is due to `send`, with its number.
    pub fn send_due(&mut self, closing: Closing, mut send: impl FnMut(u64, &Step) -> Tag) {
        while self.in_flight.len() < WINDOW
            && let Some(step) = self.choose(closing)
        {
            let tag = send(self.requests, &step);
            if let Step::Subscribe(pattern) = &step {
                self.entries.entry(pattern).tag = tag;
            }
            self.in_flight.insert(self.requests, step);
            self.requests += 1;
        }
    }

    /// Takes the source's answer to a request, and returns what that request was.
    pub fn answered(&mut self, request: u64, refusal: Option<String>) -> Option<Step> {
        let step = self.in_flight.remove(&request)?;
        self.answers += 1;
        match (&step, refusal) {
            (Step::Subscribe(pattern), None) => {
                self.entries.entry(pattern).state = State::Open;
                self.open += 1;
                if self.refused.remove(pattern).is_some() {
                    self.review(pattern)
                } else {
                    self.dirty.push_back(pattern.clone())
                }
            }
            (Step::Subscribe(pattern), Some(reason)) => {
                self.entries.entry(pattern).state = State::Refused;
                self.refused.insert(pattern.clone(), reason);
                self.review(pattern);
            }
            (Step::Unsubscribe(pattern), _) => {
                let entry = self.entries.entry(pattern);
                self.open -= usize::from(std::mem::take(&mut entry.state) == State::Closing);
                self.dirty.push_back(pattern.clone());
            }
            (Step::Fence, _) => {}
        }
        Some(step)
    }

    /// The subscription whose copy of a message on `path` counts.
    pub fn owner<'a>(&'a self, path: &'a str) -> Option<(&'a Pattern, Tag)> {
        let confirmed =
            self.entries.matching(path).filter(|(_, entry)| matches!(entry.state, State::Open | State::Closing));
        confirmed.min_by_key(|(_, entry)| entry.born).map(|(pattern, entry)| (pattern, entry.tag))
    }

    pub fn open_count(&self) -> usize {
        self.open
    }

    pub fn open(&self) -> impl Iterator<Item = &Pattern> {
        self.entries.iter().filter(|(_, entry)| entry.state == State::Open).map(|(pattern, _)| pattern)
    }

    pub fn unanswered(&self) -> usize {
        self.in_flight.len()
    }

    pub fn refusals(&self) -> impl Iterator<Item = (&Pattern, &str)> {
        self.refused.iter().map(|(pattern, reason)| (pattern, reason.as_str()))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Marks a pattern, and all that it may hide or uncover, for another look.
    fn review(&mut self, pattern: &Pattern) {
        self.dirty.push_back(pattern.clone());
        if pattern.as_path().is_none() && !pattern.has_regex() {
            self.dirty.extend(self.entries.within(pattern.cover()).map(|(narrower, _)| narrower.clone()));
        }
    }

    fn is_needed(&self, pattern: &Pattern) -> bool {
        // A pattern that was once refused hides nothing until it is granted, so that retrying it disturbs nobody.
        let hides = |(wider, entry): &(Pattern, Entry)| entry.wanted > 0 && !self.refused.contains_key(wider);
        self.entries.get(pattern).is_some_and(|entry| entry.wanted > 0) && !self.entries.wider_than(pattern).any(hides)
    }

    fn choose(&mut self, closing: Closing) -> Option<Step> {
        if closing.inherited && !self.spared.is_empty() {
            self.dirty.extend(self.spared.drain());
        }
        let mut unneeded = Vec::new();
        let mut subscribe = None;
        while let Some(pattern) = self.dirty.pop_front() {
            let needed = self.is_needed(&pattern);
            let Some(entry) = self.entries.get_mut(&pattern) else { continue };
            entry.close_after = None;
            match (&entry.state, needed) {
                (State::Closed | State::Inherited, true) => {
                    (entry.state, entry.born) = (State::Opening, self.requests);
                    subscribe = Some(Step::Subscribe(pattern));
                    break;
                }
                (State::Inherited, false) if !closing.inherited => _ = self.spared.insert(pattern),
                (State::Open | State::Inherited, false) => unneeded.push(pattern),
                (State::Closed | State::Refused, false) => {
                    entry.state = State::Closed;
                    if entry.wanted == 0 {
                        self.entries.remove(&pattern);
                    }
                    self.refused.remove(&pattern);
                }
                _ => {}
            }
        }
        // What replaces an unneeded subscription may still be further down the list, so it is stamped only at the end.
        self.closable.extend(unneeded.into_iter().map(|pattern| (u64::MAX, pattern)));
        if subscribe.is_some() {
            return subscribe;
        }
        for (after, pattern) in self.closable.iter_mut().rev().take_while(|(after, _)| *after == u64::MAX) {
            *after = self.requests;
            if let Some(entry) = self.entries.get_mut(pattern) {
                entry.close_after = Some(self.requests);
            }
        }
        while let Some((after, pattern)) =
            self.closable.pop_front_if(|(after, _)| closing.open && *after <= self.answers)
        {
            let needed = self.is_needed(&pattern);
            if let Some(entry) =
                self.entries.get_mut(&pattern).filter(|entry| !needed && entry.close_after == Some(after))
            {
                entry.close_after = None;
                match entry.state {
                    State::Open => entry.state = State::Closing,
                    State::Inherited => entry.state = State::Discarding,
                    _ => continue,
                }
                return Some(Step::Unsubscribe(pattern));
            }
        }
        if self.fence == Fence::Wanted {
            self.fence = Fence::After(self.requests);
        }
        matches!(self.fence, Fence::After(requests) if requests <= self.answers).then(|| {
            self.fence = Fence::None;
            Step::Fence
        })
    }
}
