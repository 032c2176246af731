//! A source server, and the relay's end of the connection to it. `docs/testing.md` says where each habit comes from.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use topic_relay::demand::{Step, Tag};
use topic_relay::engine::{Numbering, Replay, SourceCapabilities, SourceEvent, SourcePort};
use topic_relay::topic::{Action, Condition, Filter, Message};

use crate::history::{Brief, EPOCH, History, id_of};
use crate::link::{Ending, Link, Time};
use crate::setup::{QUEUE, SourceKind, SourceSetup};

enum Request {
    Subscribe(u64, Filter, Tag),
    /// With no filter, it is only answered.
    Unsubscribe(u64, Option<Filter>),
    Fetch(u64, Filter),
    Probe(u64),
    Acknowledge(u64),
    /// Acknowledges a packet that never came.
    Abandon(u64),
    Witness,
    /// Connects anew to the same session.
    Rewind,
}

/// A retained message of the broker's own.
const WITNESS: &str = "$SYS";

#[derive(Clone)]
struct Delivery {
    path: String,
    tag: Tag,
    number: u64,
    message: Message,
}

/// What the server keeps for the relay.
#[derive(Default)]
struct Session {
    subscriptions: Vec<(Filter, Tag)>,
    waiting: VecDeque<Delivery>,
    unacknowledged: VecDeque<Delivery>,
    /// Subscriptions whose retained values are yet to be sent.
    replays: VecDeque<(Time, Filter, Tag)>,
    last_number: u64,
}

/// What a connector keeps.
#[derive(Default)]
struct Client {
    is_resumed: bool,
    subscribed: Vec<Filter>,
    /// On MQTT a fetch is a subscription until it ends.
    fetching: Vec<Filter>,
    last_tag: Tag,
    received: u64,
    /// Each with its position among the messages received.
    unacknowledged: VecDeque<(u64, u64)>,
    missed: Vec<u64>,
    is_rewinding: bool,
}

pub struct Source {
    pub setup: SourceSetup,
    pub values: BTreeMap<String, Message>,
    pub down_until: Time,
    /// How many packets it has dropped for want of room.
    pub dropped: usize,
    pub abandoned: u64,
    /// Whether a message has ever been gone for good, and one that it still held has been given up.
    pub has_overflowed: bool,
    pub has_wasted: bool,
    /// The topics whose last message was dropped at QoS 0 behind a replay, of which nothing gives a sign.
    pub unnoticeable: BTreeSet<String>,
    replayed_at: Option<Time>,
    session: Option<Session>,
    link: Option<Link<Request, SourceEvent>>,
    client: Client,
    now: Time,
}

impl Delivery {
    fn event(&self) -> SourceEvent {
        let Self { path, tag, number, message } = self.clone();
        if path == WITNESS {
            SourceEvent::Witness(number)
        } else {
            SourceEvent::Message { name: path.into(), tag, number, message }
        }
    }
}

impl Source {
    pub fn new(setup: SourceSetup) -> Self {
        Self {
            setup,
            values: BTreeMap::new(),
            down_until: 0,
            dropped: 0,
            abandoned: 0,
            has_overflowed: false,
            has_wasted: false,
            unnoticeable: BTreeSet::new(),
            replayed_at: None,
            session: None,
            link: None,
            client: Client::default(),
            now: 0,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn subscriptions(&self) -> Vec<&Filter> {
        self.session.iter().flat_map(|session| &session.subscriptions).map(|(filter, _)| filter).collect()
    }

    pub fn value(&self, path: &str) -> Option<&Message> {
        self.values.get(path).filter(|value| !value.has_expired(EPOCH + self.now))
    }

    fn is_durable(&self) -> bool {
        matches!(self.setup.kind, SourceKind::Mqtt | SourceKind::Bucket)
    }

    fn limit(&self) -> usize {
        if self.setup.kind == SourceKind::Mqtt { QUEUE.length } else { usize::MAX }
    }

    pub fn connect(&mut self, history: &mut History) {
        self.client = Client { is_resumed: self.session.is_some(), ..Client::default() };
        self.link = Some(Link::new(self.setup.latency));
        let is_new_consumer = self.session.is_none() && self.setup.kind == SourceKind::Bucket;
        let session = self.session.get_or_insert_default();
        while let Some(delivery) = session.unacknowledged.pop_back() {
            session.waiting.push_front(delivery);
        }
        // A replay that is left from the last connection cannot be told from news.
        for delivery in &session.waiting {
            history.touched.entry(delivery.path.clone()).or_default().extend(id_of(&delivery.message));
        }
        if is_new_consumer {
            let mut values: Vec<_> = self.values.clone().into_iter().collect();
            values.sort_by_key(|(_, value)| id_of(value));
            for (path, value) in values {
                self.deliver(path, 0, value);
            }
        }
        self.send_waiting();
    }

    pub fn disconnect(&mut self, ending: Ending, random: &mut Rng, history: &mut History) {
        let Some(mut link) = self.link.take() else { return };
        history.note(format_args!("source link ends: {ending:?}"));
        for request in ending.arrivals(&mut link.up, random) {
            self.serve(request, history);
        }
        if let Some(session) = &mut self.session {
            session.replays.clear();
        }
        if !self.is_durable() {
            self.forget_session();
        }
    }

    pub fn forget_session(&mut self) {
        self.session = None;
    }

    pub fn stall(&mut self, until: Time) {
        if let Some(link) = &mut self.link {
            link.down.stall(until);
        }
    }

    pub fn publish(&mut self, path: &str, mut message: Message) {
        message.unacknowledged = self.setup.is_qos_0;
        match message.action {
            Action::Set => _ = self.values.insert(path.into(), message.clone()),
            Action::Delete => _ = self.values.remove(path),
            Action::Event => {}
        }
        let Some(session) = &mut self.session else { return };
        let matching = session.subscriptions.iter().filter(|(filter, _)| filter.matches(path));
        let mut tags: Vec<_> = matching.map(|(_, tag)| *tag).collect();
        tags.truncate(if self.setup.has_tags { usize::MAX } else { 1 });
        if self.setup.kind == SourceKind::Bucket {
            session.waiting.retain(|delivery| delivery.path != path);
            tags = vec![0];
        }
        let dropped = self.dropped;
        for tag in tags {
            self.deliver(path.into(), tag, message.clone());
        }
        let is_behind_replay = self.replayed_at.is_some_and(|at| self.now - at < 4000);
        if self.setup.is_qos_0 && self.dropped > dropped && is_behind_replay {
            self.unnoticeable.insert(path.into());
        }
    }

    fn deliver(&mut self, path: String, tag: Tag, message: Message) {
        let (limit, is_acknowledged) = (self.limit(), self.is_durable() && !message.unacknowledged);
        let Some(session) = &mut self.session else { return };
        if !is_acknowledged {
            return self.answer(Delivery { path, tag, number: 0, message }.event());
        }
        session.last_number += 1;
        let in_stream = id_of(&message).filter(|_| self.setup.kind == SourceKind::Bucket);
        let number = in_stream.map_or(session.last_number, |id| id as u64);
        if session.waiting.len() >= limit {
            self.dropped += 1;
            self.has_overflowed = true;
            return;
        }
        session.waiting.push_back(Delivery { path, tag, number, message });
        self.send_waiting();
    }

    fn send_waiting(&mut self) {
        while let Some(session) = self.session.as_mut().filter(|_| self.link.is_some())
            && session.unacknowledged.len() < self.setup.window
            && let Some(delivery) = session.waiting.pop_front()
        {
            let event = delivery.event();
            session.unacknowledged.push_back(delivery);
            self.answer(event);
        }
    }

    fn answer(&mut self, event: SourceEvent) {
        let limit = self.limit();
        if let Some(link) = &mut self.link {
            self.dropped += usize::from(!link.answer(event, limit, self.now));
        }
    }

    fn values_in(&self, filter: &Filter) -> Vec<(String, Message)> {
        let paths = self.values.keys().filter(|path| filter.matches(path));
        paths.filter_map(|path| Some((path.clone(), self.value(path)?.clone()))).collect()
    }

    /// Sends the values whatever the window, marked as no news.
    fn restate(&mut self, filter: &Filter) {
        for (path, value) in self.values_in(filter) {
            let number = id_of(&value).filter(|_| self.setup.kind == SourceKind::Bucket).unwrap_or(0) as u64;
            self.answer(Delivery { path, tag: 0, number, message: value.when(Condition::UnlessEqual) }.event());
        }
    }

    fn serve(&mut self, request: Request, history: &mut History) {
        let Some(session) = &mut self.session else { return };
        let answered = |request| SourceEvent::Answered { request, refusal: None };
        match request {
            Request::Subscribe(request, filter, tag) => {
                history.note(format_args!("source subscribes {filter:?} [{request}]"));
                session.subscriptions.retain(|(other, _)| *other != filter);
                session.subscriptions.push((filter.clone(), tag));
                let replays = self.setup.replays_wildcards || filter.as_path().is_some();
                match self.setup.kind {
                    SourceKind::Mqtt if replays => {
                        session.replays.push_back((self.now + self.setup.replay_lag, filter, tag))
                    }
                    SourceKind::Relay => self.restate(&filter),
                    _ => {}
                }
                self.answer(answered(request));
                self.send_replays();
            }
            Request::Unsubscribe(request, filter) => {
                history.note(format_args!("source unsubscribes {filter:?} [{request}]"));
                session.subscriptions.retain(|(other, _)| Some(other) != filter.as_ref());
                session.replays.retain(|(_, other, _)| Some(other) != filter.as_ref());
                self.answer(answered(request));
            }
            Request::Fetch(request, filter) => {
                history.note(format_args!("source fetches {filter:?} [{request}]"));
                self.restate(&filter);
                self.answer(answered(request));
            }
            Request::Probe(number) => self.answer(SourceEvent::Probed(number)),
            Request::Witness if self.setup.has_tags => self.deliver(WITNESS.into(), 0, Message::default()),
            Request::Witness => {}
            Request::Rewind => {
                history.note(format_args!("source is rewound"));
                while let Some(delivery) = session.unacknowledged.pop_back() {
                    session.waiting.push_front(delivery);
                }
                self.dropped += self.link.as_mut().map_or(0, |link| link.down.flush().len());
                self.client.is_rewinding = false;
                self.send_waiting();
            }
            Request::Abandon(number) => {
                self.has_wasted |= session.unacknowledged.iter().any(|delivery| delivery.number == number);
                session.unacknowledged.retain(|delivery| delivery.number != number);
                self.abandoned += 1;
                self.send_waiting();
            }
            Request::Acknowledge(number) => {
                let at = session.unacknowledged.iter().position(|delivery| delivery.number == number);
                let id = at.and_then(|at| session.unacknowledged.remove(at)).and_then(|done| id_of(&done.message));
                if let Some(id) = id {
                    history.note(format_args!("acknowledged #{id}"));
                    history.published[id - 1].is_acknowledged = true;
                }
                self.send_waiting();
            }
        }
    }

    fn send_replays(&mut self) {
        while let Some(session) = &mut self.session
            && let Some((_, filter, tag)) = session.replays.pop_front_if(|(at, ..)| *at <= self.now)
        {
            self.replayed_at = Some(self.now);
            for (path, value) in self.values_in(&filter) {
                self.deliver(path, tag, value);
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

    /// When it next has something to do or, with `is_heard`, the relay something to read.
    pub fn due(&self, is_heard: bool) -> Option<Time> {
        let link = self.link.as_ref()?;
        let replay = self.session.as_ref().and_then(|session| session.replays.front()).map(|(at, ..)| *at);
        [link.up.due(), link.down.due().filter(|_| is_heard), replay].into_iter().flatten().min()
    }

    /// How many messages it has sent, or believes that it has, and not heard of.
    pub fn in_flight(&self) -> usize {
        self.session.as_ref().map_or(0, |session| session.unacknowledged.len())
    }

    pub fn is_idle(&self) -> bool {
        let is_served = |session: &Session| session.waiting.is_empty() && session.replays.is_empty();
        self.link.as_ref().is_some_and(Link::is_idle) && self.session.as_ref().is_some_and(is_served)
    }

    pub fn read(&mut self, history: &mut History) -> Vec<SourceEvent> {
        let Some(link) = &mut self.link else { return Vec::new() };
        let mut events: Vec<_> =
            std::iter::from_fn(|| link.down.receive(self.now)).take(self.setup.read_size).collect();
        let is_numbered =
            |event: &_| matches!(event, SourceEvent::Message { number: 1.., .. } | SourceEvent::Witness(_));
        events.retain(|event| !self.client.is_rewinding || !is_numbered(event));
        for event in &events {
            match event {
                SourceEvent::Message { name, tag, number, message } => {
                    history.note(format_args!("read {name:?} {} tag {tag} number {number}", Brief(message)));
                    history.note_read(id_of(message).unwrap());
                    if *number != 0 && !message.is_restatement() {
                        self.client.unacknowledged.push_back((self.client.received, *number));
                    }
                    self.client.received += 1;
                }
                SourceEvent::Answered { request, .. } => history.note(format_args!("read answer [{request}]")),
                SourceEvent::Witness(number) => {
                    history.note(format_args!("read witness {number}"));
                    self.client.unacknowledged.push_back((self.client.received, *number));
                    self.client.received += 1;
                }
                SourceEvent::Probed(number) => history.note(format_args!("read probe {number}")),
            }
        }
        events
    }

    fn send(&mut self, request: Request) {
        if let Some(link) = &mut self.link {
            link.up.send(request, self.now);
        }
    }

    fn subscribe(&mut self, request: u64, filter: Filter) -> Tag {
        self.client.last_tag += 1;
        let tag = match self.setup.kind {
            _ if !self.setup.has_tags => 0,
            SourceKind::Mqtt => 1 + if filter.is_open() { filter.depth() as Tag } else { 0 },
            _ => self.client.last_tag,
        };
        self.send(Request::Subscribe(request, filter, tag));
        tag
    }
}

impl SourcePort for Source {
    fn capabilities(&self) -> SourceCapabilities {
        let (replay, numbering) = match self.setup.kind {
            SourceKind::Mqtt => (Replay::Lossy(QUEUE), Numbering::Packets),
            SourceKind::Relay => (Replay::Complete, Numbering::None),
            SourceKind::Bus => (Replay::None, Numbering::None),
            SourceKind::Bucket => (Replay::OnRequest, Numbering::Stream),
        };
        let resumed = self.client.is_resumed && self.setup.kind == SourceKind::Mqtt;
        SourceCapabilities { replay, numbering, resumed, ..SourceCapabilities::default() }
    }

    fn request(&mut self, number: u64, step: &Step) -> Tag {
        let Client { subscribed, fetching, .. } = &mut self.client;
        let Some(filter) = step.pattern().map(|pattern| pattern.cover().clone()) else {
            self.send(Request::Unsubscribe(number, None));
            return 0;
        };
        let was_fetching = fetching.contains(&filter);
        let has_ended = match step {
            Step::Subscribe(_) => {
                subscribed.push(filter.clone());
                return self.subscribe(number, filter);
            }
            Step::Fetch(_) if self.setup.kind == SourceKind::Mqtt => {
                fetching.push(filter.clone());
                return self.subscribe(number, filter);
            }
            Step::Fetch(_) => {
                self.send(Request::Fetch(number, filter));
                return 0;
            }
            Step::Unsubscribe(_) => {
                subscribed.retain(|other| *other != filter);
                !was_fetching
            }
            Step::EndFetch(_) | Step::Fence => {
                fetching.retain(|other| *other != filter);
                was_fetching && !subscribed.contains(&filter)
            }
        };
        self.send(Request::Unsubscribe(number, has_ended.then_some(filter)));
        0
    }

    fn probe(&mut self, number: u64) {
        self.send(Request::Probe(number));
    }

    fn awaits_acknowledgement(&self) -> bool {
        !self.client.unacknowledged.is_empty()
    }

    fn acknowledge(&mut self, count: u64) {
        while let Some((_, number)) = self.client.unacknowledged.pop_front_if(|(position, _)| *position < count) {
            let is_missed = self.client.missed.contains(&number);
            self.send(if is_missed { Request::Abandon(number) } else { Request::Acknowledge(number) });
        }
    }

    fn witness(&mut self) {
        self.send(Request::Witness);
    }

    fn rewind(&mut self, count: u64) {
        self.client.unacknowledged.clear();
        self.client.received = count;
        self.client.is_rewinding = true;
        self.send(Request::Rewind);
    }

    fn is_rewinding(&self) -> bool {
        self.client.is_rewinding
    }

    fn abandon(&mut self, first: u16, count: u16) {
        let (first, waiting) = (u64::from(first), &mut self.client.unacknowledged);
        let later = waiting.split_off(waiting.partition_point(|(_, number)| *number < first));
        let position = later.front().map_or(self.client.received, |(position, _)| *position);
        waiting.extend((first..first + u64::from(count)).map(|number| (position, number)).chain(later));
        self.client.missed.extend(first..first + u64::from(count));
    }

    fn identify(&self, tag: Tag, path: &str) -> Option<Filter> {
        Some(match tag.checked_sub(1)? {
            0 => Filter::exact(path),
            depth => Filter::new(path.split('/').take(depth as usize).map(Some), true),
        })
    }

    fn discard_inherited(&mut self, is_idle: bool) -> bool {
        is_idle && self.capabilities().resumed
    }
}
