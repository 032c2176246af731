//! Moves a source toward the wanted patterns: the fewest subscriptions that cover them, opened before others close.

use std::collections::{BTreeMap, VecDeque};

use crate::topic::{Index, Pattern};

/// How a source tells apart the subscriptions that match one path. 0 means that it sends a single copy.
pub type Tag = u32;

/// A request for the source. Requests are numbered from 0 on each connection, in the order they are handed out.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Subscribe(Pattern),
    Unsubscribe(Pattern),
    /// Has the current values sent again, whether or not the pattern is subscribed.
    Fetch(Pattern),
    /// Ends a fetch, on a source where that is a subscription for as long as it lasts.
    EndFetch(Pattern),
    /// Sent once every earlier request has been answered.
    Fence,
}

impl Step {
    pub fn pattern(&self) -> Option<&Pattern> {
        match self {
            Self::Subscribe(pattern) | Self::Unsubscribe(pattern) | Self::Fetch(pattern) | Self::EndFetch(pattern) => {
                Some(pattern)
            }
            Self::Fence => None,
        }
    }

    pub fn replays_wildcard(&self) -> bool {
        matches!(self, Self::Subscribe(pattern) | Self::Fetch(pattern) if pattern.as_path().is_none())
    }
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
    /// Unneeded, and to be closed once the requests below this number have been answered.
    close_after: Option<u64>,
}

#[derive(Default)]
pub struct Subscriptions {
    entries: Index<Entry>,
    dirty: VecDeque<Pattern>,
    closable: VecDeque<(u64, Pattern)>,
    in_flight: BTreeMap<u64, Step>,
    /// Each with the source's reason, until it is granted or unneeded.
    refused: Index<String>,
    /// Inherited and unneeded, but not yet to be closed.
    spared: Index<()>,
    /// Fetches and their ends, which wait for room among the requests.
    fetches: VecDeque<Step>,
    requests: u64,
    /// How many of the requests in flight bring the values of a wildcard.
    wildcards: usize,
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
        let Self { entries, in_flight, fetches, .. } = std::mem::take(self);
        for (pattern, old) in entries.iter() {
            let state =
                if matches!(old.state, State::Closed | State::Refused) { State::Closed } else { State::Inherited };
            *self.entries.entry(pattern) = Entry { wanted: old.wanted, state, ..Entry::default() };
            self.dirty.push_back(pattern.clone());
        }
        for step in in_flight.into_values().chain(fetches) {
            if let Step::EndFetch(pattern) = step {
                self.inherit(&pattern);
            }
        }
    }

    /// Keeps the list of changes from growing while they cannot be sent.
    pub fn compact(&mut self) {
        if self.dirty.len() > 2 * self.entries.len() + 1024 {
            self.dirty = self.entries.iter().map(|(pattern, _)| pattern.clone()).collect();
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
        for pattern in self.refused.iter().map(|(pattern, _)| pattern.clone()).collect::<Vec<_>>() {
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

    /// Sends a [`Step::Fetch`] or a [`Step::EndFetch`] in its turn.
    pub fn enqueue(&mut self, step: Step) {
        self.fetches.push_back(step);
    }

    /// How many requests have been sent on this connection.
    pub fn requests(&self) -> u64 {
        self.requests
    }

    /// The unanswered requests among the first `count`.
    pub fn unanswered_among(&self, count: u64) -> impl Iterator<Item = (u64, &Step)> {
        self.in_flight.range(..count).map(|(number, step)| (*number, step))
    }

    /// Hands each request that is due to `send`, with its number, until `window` of them are unanswered. One that
    /// brings the values of a wildcard counts `wildcard_cost` more.
    pub fn send_due(
        &mut self,
        closing: Closing,
        window: usize,
        wildcard_cost: usize,
        mut send: impl FnMut(u64, &Step) -> Tag,
    ) {
        while self.in_flight.len() + self.wildcards * wildcard_cost < window
            && let Some(step) = self.choose(closing)
        {
            let tag = send(self.requests, &step);
            if let Step::Subscribe(pattern) = &step {
                self.entries.entry(pattern).tag = tag;
            }
            self.wildcards += usize::from(step.replays_wildcard());
            self.in_flight.insert(self.requests, step);
            self.requests += 1;
        }
    }

    /// Takes the source's answer to a request, and returns what that request was.
    pub fn answered(&mut self, request: u64, refusal: Option<String>) -> Option<Step> {
        let step = self.in_flight.remove(&request)?;
        self.wildcards -= usize::from(step.replays_wildcard());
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
                *self.refused.entry(pattern) = reason;
                self.review(pattern);
            }
            (Step::Unsubscribe(pattern), _) => {
                let entry = self.entries.entry(pattern);
                self.open -= usize::from(std::mem::take(&mut entry.state) == State::Closing);
                self.dirty.push_back(pattern.clone());
            }
            (Step::Fetch(_) | Step::EndFetch(_) | Step::Fence, _) => {}
        }
        Some(step)
    }

    /// The oldest confirmed subscription that covers `path`.
    pub fn covering<'a>(&'a self, path: &'a str) -> Option<(&'a Pattern, Tag)> {
        let confirmed =
            self.entries.matching(path).filter(|(_, entry)| matches!(entry.state, State::Open | State::Closing));
        confirmed.min_by_key(|(_, entry)| entry.born).map(|(pattern, entry)| (pattern, entry.tag))
    }

    /// Whether a subscription that covers `path` has been sent and not yet answered.
    pub fn is_opening(&self, path: &str) -> bool {
        self.entries.matching(path).any(|(_, entry)| entry.state == State::Opening)
    }

    /// Whether a wider subscription is wanted, so that this one is not made.
    pub fn is_hidden(&self, pattern: &Pattern) -> bool {
        // A pattern that was once refused hides nothing until it is granted, so that retrying it disturbs nobody.
        self.entries.wider_than(pattern).any(|(wider, entry)| entry.wanted > 0 && self.refused.get(wider).is_none())
    }

    pub fn is_sent(&self, pattern: &Pattern) -> bool {
        self.entries.get(pattern).is_some_and(|entry| matches!(entry.state, State::Opening | State::Open))
    }

    /// The single paths that are wanted under this wildcard.
    pub fn paths_under<'a>(&'a self, wildcard: &'a Pattern) -> impl Iterator<Item = &'a str> {
        let wanted = self.entries.within(wildcard.cover()).filter(|(_, entry)| entry.wanted > 0);
        wanted.filter_map(|(pattern, _)| pattern.as_path())
    }

    /// Whether nothing is open, and nothing is being opened or closed.
    pub fn is_unused(&self) -> bool {
        self.open == 0 && self.in_flight.is_empty()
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

    /// Every pattern that the source may hold, or is being asked for.
    pub fn held(&self) -> impl Iterator<Item = &Pattern> {
        let sent = self.entries.iter().filter(|(_, entry)| !matches!(entry.state, State::Closed | State::Refused));
        let fetches = self.in_flight.values().chain(&self.fetches).filter_map(Step::pattern);
        sent.map(|(pattern, _)| pattern).chain(fetches)
    }

    /// How many patterns are wanted or held.
    pub fn count(&self) -> usize {
        self.entries.len()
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
        self.entries.get(pattern).is_some_and(|entry| entry.wanted > 0) && !self.is_hidden(pattern)
    }

    fn choose(&mut self, closing: Closing) -> Option<Step> {
        if closing.inherited && !self.spared.is_empty() {
            self.dirty.extend(std::mem::take(&mut self.spared).iter().map(|(pattern, ())| pattern.clone()));
        }
        let answered = self.in_flight.keys().next().copied().unwrap_or(self.requests);
        let mut unneeded = Vec::new();
        let mut subscribe = None;
        while let Some(pattern) = self.dirty.pop_front() {
            let needed = self.is_needed(&pattern);
            let Some(entry) = self.entries.get_mut(&pattern) else { continue };
            entry.close_after = None;
            match (&entry.state, needed) {
                (State::Closed | State::Inherited, true) => {
                    entry.state = State::Opening;
                    entry.born = self.requests;
                    subscribe = Some(Step::Subscribe(pattern));
                    break;
                }
                (State::Inherited, false) if !closing.inherited => *self.spared.entry(&pattern),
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
        while let Some((after, pattern)) = self.closable.pop_front_if(|(after, _)| closing.open && *after <= answered) {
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
        if let Some(step) = self.fetches.pop_front() {
            return Some(step);
        }
        if self.fence == Fence::Wanted {
            self.fence = Fence::After(self.requests);
        }
        matches!(self.fence, Fence::After(requests) if requests <= answered).then(|| {
            self.fence = Fence::None;
            Step::Fence
        })
    }
}
