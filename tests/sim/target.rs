//! A target server, and the relay's end of the connection to it. `docs/testing.md` says where each habit comes from.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use topic_relay::engine::{Keeping, Query, Refusal, Sighting, SinkCapabilities, SinkEvent, SinkPort};
use topic_relay::topic::{Action, Address, Condition, Digest, Filter, Message};

use crate::history::{Brief, EPOCH, Flaw, History, is_equal};
use crate::invariants::Ledger;
use crate::link::{Ending, Link, Time};
use crate::setup::{QUEUE, TargetSetup};

enum Request {
    Write(String, Message),
    Query(Query),
}

#[derive(Clone)]
pub enum Held {
    Ours(Message),
    /// With `is_behind_look`, it came after the relay had last looked or written there, so it could not have known.
    Foreign {
        is_behind_look: bool,
    },
}

#[derive(Default)]
struct Connection {
    looks: Vec<Filter>,
    replays: VecDeque<(Time, Filter)>,
    /// The paths that it has looked at or written, each with the time.
    visited: BTreeMap<String, Time>,
    in_flight: usize,
    /// A confirmation has been dropped, so that a connector passes no later one on.
    is_confirmation_lost: bool,
    /// The server reads no more, and the relay finds that out at this time.
    closed_at: Option<Time>,
}

pub struct Target {
    pub setup: TargetSetup,
    pub ledger: Ledger,
    pub held: BTreeMap<String, Held>,
    pub down_until: Time,
    /// Until then it is full.
    pub busy_until: Time,
    /// The paths that its last listing has left out, and that have not been shown or written since.
    pub unlisted: BTreeSet<String>,
    /// The paths that a rollback has changed, where the relay's last write does not give that away.
    pub rolled_back: BTreeSet<String>,
    /// Since the last listing.
    last_written: Option<String>,
    snapshot: BTreeMap<String, Held>,
    link: Option<Link<Request, SinkEvent>>,
    connection: Connection,
    now: Time,
}

impl Target {
    pub fn new(setup: TargetSetup, index: usize) -> Self {
        Self {
            setup,
            ledger: Ledger::new(index),
            held: BTreeMap::new(),
            down_until: 0,
            busy_until: 0,
            unlisted: BTreeSet::new(),
            rolled_back: BTreeSet::new(),
            last_written: None,
            snapshot: BTreeMap::new(),
            link: None,
            connection: Connection::default(),
            now: 0,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn has_hung_up(&self) -> bool {
        self.connection.closed_at.is_some_and(|at| at <= self.now)
    }

    pub fn looks(&self) -> &[Filter] {
        &self.connection.looks
    }

    pub fn get(&self, path: &str) -> Option<&Held> {
        self.held.get(path).filter(|held| !matches!(held, Held::Ours(copy) if copy.has_expired(EPOCH + self.now)))
    }

    fn is_broker(&self) -> bool {
        self.setup.keeping == Keeping::Retained
    }

    pub fn connect(&mut self) {
        self.link = Some(Link::new(self.setup.latency));
    }

    pub fn disconnect(&mut self, ending: Ending, random: &mut Rng, history: &mut History) {
        let Some(mut link) = self.link.take() else { return };
        history.note(format_args!("target {} link ends: {ending:?}", self.ledger.index));
        for request in ending.arrivals(&mut link.up, random) {
            self.serve(request, history);
        }
        self.connection = Connection::default();
        self.ledger.note_break(&self.setup, history);
        self.mark(None, true);
    }

    pub fn stall(&mut self, until: Time, is_inbound: bool) {
        match &mut self.link {
            Some(link) if is_inbound => link.up.stall(until),
            Some(link) => link.down.stall(until),
            None => {}
        }
    }

    pub fn take_snapshot(&mut self) {
        self.snapshot = self.held.clone();
        self.mark_snapshot_stale();
    }

    fn mark_snapshot_stale(&mut self) {
        for held in self.snapshot.values_mut() {
            match held {
                Held::Ours(copy) => copy.is_stale = self.setup.keeping == Keeping::Owned,
                Held::Foreign { is_behind_look } => *is_behind_look = false,
            }
        }
    }

    /// It comes back with its last snapshot, or with nothing.
    pub fn lose_data(&mut self, has_snapshot: bool) {
        self.snapshot.retain(|_, _| has_snapshot);
        let before = std::mem::replace(&mut self.held, self.snapshot.clone());
        let has_changed = |path: &&String| match (before.get(*path), self.held.get(*path)) {
            (Some(Held::Ours(one)), Some(Held::Ours(other))) => !is_equal(one, other),
            (one, other) => one.is_some() != other.is_some(),
        };
        let shows = |path: &String| matches!(before.get(path), Some(Held::Ours(_))) && has_changed(&path);
        if self.is_broker() && has_snapshot && !self.last_written.as_ref().is_some_and(shows) {
            self.rolled_back.extend(before.keys().chain(self.held.keys()).cloned());
        }
    }

    pub fn write_foreign(&mut self, path: String) {
        self.ledger.steady.remove(&path);
        let is_behind_look = self.connection.visited.get(&path).is_some_and(|at| self.now - at < 10_000);
        let was_behind =
            matches!(self.held.get(&path), None | Some(Held::Ours(_) | Held::Foreign { is_behind_look: true }));
        self.held.insert(path, Held::Foreign { is_behind_look: is_behind_look && was_behind });
    }

    fn answer(&mut self, event: SinkEvent) -> bool {
        let limit = if self.is_broker() { QUEUE.length } else { usize::MAX };
        self.link.as_mut().is_some_and(|link| link.answer(event, limit, self.now))
    }

    fn serve(&mut self, request: Request, history: &mut History) {
        let index = self.ledger.index;
        match request {
            _ if self.connection.closed_at.is_some() => {}
            Request::Write(_, message) if self.setup.hangs_up && Flaw::Forbidden.is_in(&message) => {
                self.connection.closed_at = Some(self.now + self.setup.latency);
            }
            Request::Write(path, message) => {
                let answer = self.write_or_refuse(path, message, history);
                self.connection.is_confirmation_lost = self.connection.is_confirmation_lost || !self.answer(answer);
            }
            Request::Query(query) => {
                history.note(format_args!("target {index} is asked {query:?}"));
                self.serve_query(query);
            }
        }
    }

    fn write_or_refuse(&mut self, path: String, message: Message, history: &mut History) -> SinkEvent {
        history.add_to_fingerprint((&path, &message.payload));
        history.note(format_args!("target {} is written {path} {}", self.ledger.index, Brief(&message)));
        // A removal that is right behind a write is sent before the relay can know that the write is refused.
        if let Some(Held::Foreign { is_behind_look }) = self.held.get_mut(&path) {
            *is_behind_look |= Flaw::Forbidden.is_in(&message) || self.now < self.busy_until;
        }
        if Flaw::Forbidden.is_in(&message) {
            return SinkEvent::Refused(Refusal::Permanent("not authorized".into()));
        }
        if self.now < self.busy_until {
            self.ledger.note_refused(&path, &message);
            return SinkEvent::Refused(Refusal::Full("quota exceeded".into()));
        }
        self.ledger.judge_write(&self.setup, &path, &message, self.held.get(&path), history);
        if self.setup.keeping.has_values() && message.action != Action::Event {
            self.keep(path, message);
        }
        SinkEvent::Confirmed(1)
    }

    fn keep(&mut self, path: String, message: Message) {
        self.unlisted.remove(&path);
        self.last_written = Some(path.clone());
        self.connection.visited.insert(path.clone(), self.now);
        let is_firm = |copy: &Message| copy.condition != Condition::StandIn;
        let is_owned = !self.is_broker();
        match (self.held.get_mut(&path), message.action, message.condition) {
            (Some(Held::Foreign { .. }), Action::Delete, _) if is_owned => {}
            (Some(Held::Foreign { .. }), _, Condition::UnlessForeign) if is_owned => {}
            (Some(Held::Ours(copy)), _, Condition::StandIn) if is_owned && is_firm(copy) => {}
            (_, Action::Delete, _) => _ = self.held.remove(&path),
            (Some(Held::Ours(copy)), ..) if is_owned && message.is_restatement() && is_equal(copy, &message) => {
                *copy = message
            }
            _ => _ = self.held.insert(path, Held::Ours(message)),
        }
    }

    fn serve_query(&mut self, query: Query) {
        match query {
            Query::Look(filter) => {
                if filter.as_path().is_none() {
                    self.ledger.listings += 1;
                    self.last_written = None;
                }
                self.connection.looks.push(filter.clone());
                self.connection.replays.push_back((self.now + self.setup.replay_lag, filter));
                self.send_replays();
            }
            Query::EndLook(filter) => {
                self.connection.looks.retain(|other| *other != filter);
                self.connection.replays.retain(|(_, other)| *other != filter);
            }
            Query::Probe(number) => _ = self.answer(SinkEvent::Probed(number)),
            Query::List { checksum } => self.list(checksum),
            Query::Mark { path, is_stale } => self.mark(path.as_deref(), is_stale),
        }
    }

    fn send_replays(&mut self) {
        while let Some((_, filter)) = self.connection.replays.pop_front_if(|(at, _)| *at <= self.now) {
            if let Some(path) = filter.as_path() {
                self.connection.visited.insert(path.into(), self.now);
            }
            let is_replayed = self.setup.replays_wildcards || filter.as_path().is_some();
            for path in self.held.keys().filter(|path| filter.matches(path)).cloned().collect::<Vec<_>>() {
                let Some(seen) = self.get(&path).map(sighting) else { continue };
                if !is_replayed || !self.answer(SinkEvent::Seen(path.as_str().into(), seen)) {
                    self.unlisted.insert(path);
                } else {
                    self.connection.visited.insert(path.clone(), self.now);
                    self.unlisted.remove(&path);
                }
            }
        }
    }

    fn list(&mut self, checksum: u64) {
        let own = self.held.iter().filter_map(|(path, held)| match sighting(held) {
            seen @ Sighting::Ours { digest, .. } => Some((path.clone(), digest, seen)),
            Sighting::Foreign => None,
        });
        let own: Vec<_> = own.collect();
        let is_unchanged = checksum == Digest::checksum(own.iter().map(|(path, digest, _)| (&**path, *digest)));
        for (path, _, seen) in own.into_iter().filter(|_| !is_unchanged) {
            self.answer(SinkEvent::Seen(path.into(), seen));
        }
        self.answer(SinkEvent::Listed { is_unchanged });
    }

    fn mark(&mut self, only: Option<&str>, is_stale: bool) {
        let is_chosen = |path: &str| self.setup.keeping == Keeping::Owned && only.is_none_or(|only| only == path);
        for (_, held) in self.held.iter_mut().filter(|(path, _)| is_chosen(path)) {
            if let Held::Ours(copy) = held
                && (is_stale || only.is_some() || copy.condition != Condition::StandIn)
            {
                copy.is_stale = is_stale;
            }
        }
    }

    pub fn advance(&mut self, history: &mut History) {
        self.now = history.now;
        while let Some(request) = self.link.as_mut().and_then(|link| link.up.receive(history.now)) {
            self.serve(request, history);
        }
        self.send_replays();
    }

    pub fn due(&self) -> Option<Time> {
        let (link, replay) = (self.link.as_ref()?, self.connection.replays.front().map(|(at, _)| *at));
        [link.up.due(), link.down.due(), replay, self.connection.closed_at].into_iter().flatten().min()
    }

    pub fn is_idle(&self) -> bool {
        self.link.as_ref().is_some_and(Link::is_idle) && self.connection.in_flight == 0
    }

    pub fn read(&mut self, history: &mut History) -> Vec<SinkEvent> {
        let events: Vec<_> = std::iter::from_fn(|| self.link.as_mut()?.down.receive(self.now)).collect();
        for event in &events {
            match event {
                SinkEvent::Confirmed(_) | SinkEvent::Refused(_) => self.connection.in_flight -= 1,
                SinkEvent::Seen(path, seen) => {
                    history.note(format_args!("target {} shows {path} {seen:?}", self.ledger.index))
                }
                _ => {}
            }
        }
        events
    }

    fn send(&mut self, request: Request) {
        if let Some(link) = &mut self.link {
            link.up.send(request, self.now);
        }
    }
}

fn sighting(held: &Held) -> Sighting {
    match held {
        Held::Ours(copy) => {
            Sighting::Ours { digest: Some(Digest::of(copy)), stands_in: copy.condition == Condition::StandIn }
        }
        Held::Foreign { .. } => Sighting::Foreign,
    }
}

impl SinkPort for Target {
    fn capabilities(&self) -> SinkCapabilities {
        let (marks_stale, queue) = (self.setup.keeping == Keeping::Owned, self.is_broker().then_some(QUEUE));
        SinkCapabilities { marks_stale, queue, ..SinkCapabilities::default() }
    }

    fn has_room(&self) -> bool {
        self.connection.in_flight < QUEUE.length / 4
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        self.connection.in_flight += 1;
        self.send(Request::Write(address.path.to_string(), message.clone()));
        Ok(())
    }

    fn query(&mut self, query: Query) {
        self.send(Request::Query(query));
    }
}
