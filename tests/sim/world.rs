//! The relay among its servers, and the clock that moves them all.

use std::time::{Duration, Instant};

use fastrand::Rng;
use topic_relay::engine::{LinkEnd, Reconnect, SinkPort, SourcePort, Turn};
use topic_relay::topic::Filter;

use crate::disk::ModelDisk;
use crate::history::{EPOCH, History};
use crate::link::{Ending, Time};
use crate::relay::{Disks, Errand, Relay};
use crate::setup::{Setup, SourceKind, landing, pick};
use crate::source::Source;
use crate::target::Target;

/// How long a link or the relay's process stays away after a failure.
const PAUSES: [Time; 4] = [1, 100, 600, 3000];
/// More turns than this at one instant mean that the engine spins.
const MAX_TURNS: usize = 2000;

pub struct World {
    pub setup: Setup,
    pub random: Rng,
    pub history: History,
    pub source: Source,
    pub targets: Vec<Target>,
    /// What each target's clients subscribe to.
    pub demand: Vec<Vec<Filter>>,
    /// The part of that which the relay has heard of, and has had the source keep for it since.
    pub served: Vec<Vec<Filter>>,
    pub disks: Disks,
    pub relay: Option<Relay>,
    pub relay_down_until: Time,
    /// What the relay's earlier lives had counted as lost at the source.
    pub earlier_losses: u64,
    began: Instant,
}

impl World {
    pub fn new(seed: u64, is_verbose: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let (setup, mut history) = (Setup::draw(&mut random), History::default());
        history.is_verbose = is_verbose;
        history.note(format_args!("{setup:?}"));
        let everything = |is_on_demand: bool| Vec::from_iter((!is_on_demand).then(|| Filter::branch("copy")));
        let (store, records) = (ModelDisk::new(setup.disk_latency, false), ModelDisk::new(setup.disk_latency, true));
        Self {
            source: Source::new(setup.source.clone()),
            targets: setup.targets.iter().enumerate().map(|(index, setup)| Target::new(setup.clone(), index)).collect(),
            demand: setup.targets.iter().map(|target| everything(target.is_on_demand)).collect(),
            served: vec![Vec::new(); setup.targets.len()],
            disks: Disks { store, records },
            relay: None,
            relay_down_until: 0,
            earlier_losses: 0,
            began: Instant::now(),
            setup,
            random,
            history,
        }
    }

    pub fn now(&self) -> Time {
        self.history.now
    }

    fn instant(&self) -> Instant {
        self.began + Duration::from_millis(self.now())
    }

    /// A time soon, at which something that has failed is back.
    pub fn after_pause(&mut self) -> Time {
        self.now() + pick(&mut self.random, &PAUSES)
    }

    pub fn is_wanted(&self, index: usize, source: &str) -> bool {
        let path = landing(source);
        self.demand[index].iter().any(|filter| filter.matches(&path))
    }

    pub fn run_for(&mut self, duration: Time) {
        let (end, mut turns) = (self.now() + duration, 0);
        while self.history.violation.is_none() {
            let has_more = self.step();
            let next = if has_more { self.now() } else { self.next_due().max(self.now()) };
            turns = if next == self.now() { turns + 1 } else { 0 };
            if turns > MAX_TURNS {
                self.history.violate("the engine spins".into());
            }
            self.history.now = next.min(end);
            if next >= end && !has_more {
                return self.advance_servers();
            }
        }
    }

    fn next_due(&self) -> Time {
        let Some(relay) = &self.relay else { return self.relay_down_until };
        let deadline = (relay.engine.deadline() - self.began).as_millis() as Time;
        let source = if self.source.is_connected() {
            self.source.due(relay.engine.is_listening())
        } else {
            relay.engine.is_listening().then_some(self.source.down_until)
        };
        let targets = self
            .targets
            .iter()
            .map(|target| if target.is_connected() { target.due() } else { Some(target.down_until) });
        let watchers = relay.watchers.iter().map(|watcher| watcher.due.filter(|_| relay.errand.is_none()));
        let disks = self.disks.both().map(ModelDisk::due);
        targets.chain(watchers).chain(disks).chain([source]).flatten().fold(deadline, Time::min)
    }

    fn advance_servers(&mut self) {
        let dropped = self.source.dropped;
        self.source.advance(&mut self.history);
        self.history.hides_replays |= self.source.dropped > dropped;
        for target in &mut self.targets {
            target.advance(&mut self.history);
        }
        for disk in self.disks.both() {
            disk.advance(self.now());
        }
    }

    /// Returns whether there is more to do at once.
    fn step(&mut self) -> bool {
        self.advance_servers();
        if self.relay.is_none() && self.now() >= self.relay_down_until {
            self.history.note(format_args!("the relay starts"));
            self.relay = Some(Relay::start(&self.setup, &self.disks, self.instant()));
            for index in 0..self.targets.len() {
                self.wake_watcher(index);
            }
        }
        let Some(mut relay) = self.relay.take() else { return false };
        let outcome = self.turn(&mut relay);
        let errand = relay.errand.filter(|_| relay.engine.has_drained());
        self.relay = Some(relay);
        match (outcome, errand) {
            (None, _) => self.end_relay(Ending::Break),
            (_, Some(Errand::Stop)) => self.end_relay(Ending::Close),
            (_, Some(Errand::Reload(index))) => self.finish_reload(index),
            (Some(has_more), None) => {
                self.check_memory();
                return has_more;
            }
        }
        true
    }

    /// One turn of the engine. `None` if the process dies in it.
    fn turn(&mut self, relay: &mut Relay) -> Option<bool> {
        let turn = relay.engine.begin_turn(self.instant(), EPOCH + self.now());
        for index in 0..self.targets.len() {
            self.receive(relay, index, turn);
        }
        relay.engine.follow_demand();
        let is_listening = relay.engine.is_listening();
        if is_listening {
            self.read(relay);
        }
        let mut has_more = relay.engine.advance();
        for index in 0..self.targets.len() {
            relay.survives().then_some(())?;
            has_more |= self.send(relay, index, turn);
        }
        relay.survives().then_some(())?;
        has_more |= relay.engine.save();
        relay.survives().then_some(())?;
        if self.source.is_connected()
            && let Err(reason) = relay.engine.request(&mut self.source)
        {
            self.history.note(format_args!("the relay drops its source link: {reason:?}"));
            self.source.disconnect(Ending::Close, &mut self.random, &mut self.history);
            relay.engine.source_disconnected();
            if reason == Reconnect::Afresh {
                self.source.forget_session();
            }
        }
        relay.survives().then_some(has_more || (!is_listening && relay.engine.is_listening()))
    }

    fn receive(&mut self, relay: &mut Relay, index: usize, turn: Turn) {
        let (now, server, target) = (self.now(), &mut self.targets[index], &mut relay.engine.targets_mut()[index]);
        if !server.is_connected() && now >= server.down_until {
            self.history.note(format_args!("target {index} is connected"));
            server.connect();
            target.connected(server.capabilities(), turn.now);
        } else if !server.is_connected() {
            target.give_up(turn.now);
        }
        target.handle(&mut server.read(&mut self.history), turn, |_, _| {});
        if server.has_hung_up() {
            server.disconnect(Ending::Break, &mut self.random, &mut self.history);
            target.disconnected(LinkEnd::HungUp("closed"), turn);
            server.down_until = now + 20;
        }
        if relay.errand.is_none() && relay.watchers[index].due.is_some_and(|due| due <= now) {
            self.history.note(format_args!("the relay hears of {:?} on target {index}", self.demand[index]));
            relay.hear(index, &self.demand[index], turn.now);
            self.served[index].clone_from(&self.demand[index]);
        }
    }

    fn read(&mut self, relay: &mut Relay) {
        if !self.source.is_connected() && self.now() >= self.source.down_until {
            self.source.connect(&mut self.history);
            let capabilities = self.source.capabilities();
            self.history.note(format_args!("the source is connected, resumed: {}", capabilities.resumed));
            relay.engine.source_connected(capabilities);
            if !capabilities.resumed && self.setup.source.kind != SourceKind::Bucket {
                self.forgive_debts(relay);
            }
        }
        let mut events = self.source.read(&mut self.history);
        relay.engine.handle_source(&mut events, &mut self.source);
    }

    /// A new session holds nothing, and is only for the subscribers that this life of the relay has heard of.
    fn forgive_debts(&mut self, relay: &Relay) {
        for (served, watcher) in self.served.iter_mut().zip(&relay.watchers) {
            served.retain(|filter| watcher.told.contains(filter));
        }
        for published in self.history.published.iter_mut().filter(|published| !published.is_acknowledged) {
            published.owed_to.clear();
        }
    }

    fn send(&mut self, relay: &mut Relay, index: usize, turn: Turn) -> bool {
        let server = &mut self.targets[index];
        if !server.is_connected() {
            return false;
        }
        let has_more = relay.engine.send(index, server) && server.has_room();
        let target = &mut relay.engine.targets_mut()[index];
        if target.flushed(false, turn.now).is_err() {
            server.disconnect(Ending::Break, &mut self.random, &mut self.history);
            target.disconnected(LinkEnd::Outage, turn);
        }
        has_more
    }

    /// The watcher is to report, after a delay.
    pub fn wake_watcher(&mut self, index: usize) {
        let due = self.now() + pick(&mut self.random, &[0, 5, 5, 300, 1500]);
        if let Some(relay) = &mut self.relay {
            relay.watchers[index].due.get_or_insert(due);
        }
    }

    /// The relay's next turn begins, as it does before the driver acts on anything.
    pub fn awake_relay(&mut self) -> Option<(&mut Relay, Turn)> {
        let (now, millis) = (self.instant(), EPOCH + self.now());
        let relay = self.relay.as_mut()?;
        let turn = relay.engine.begin_turn(now, millis);
        Some((relay, turn))
    }

    pub fn cut_source(&mut self) {
        if self.source.is_connected() {
            self.source.disconnect(Ending::Break, &mut self.random, &mut self.history);
            if let Some((relay, _)) = self.awake_relay() {
                relay.engine.source_disconnected();
            }
        }
    }

    pub fn cut_target(&mut self, index: usize) {
        if self.targets[index].is_connected() {
            self.targets[index].disconnect(Ending::Break, &mut self.random, &mut self.history);
            if let Some((relay, turn)) = self.awake_relay() {
                relay.engine.targets_mut()[index].disconnected(LinkEnd::HungUp("cut"), turn);
            }
        }
    }

    fn finish_reload(&mut self, index: usize) {
        self.history.note(format_args!("target {index} is replaced"));
        self.targets[index].disconnect(Ending::Close, &mut self.random, &mut self.history);
        let now = self.instant();
        let Some(relay) = &mut self.relay else { return };
        let has_abandoned = relay.engine.targets()[index].has_unsafe_messages();
        let must_resend = has_abandoned && relay.engine.awaits_acknowledgement();
        relay.errand = None;
        relay.replace_target(index, &self.setup, &self.disks, now);
        if must_resend {
            self.cut_source();
        }
        self.wake_watcher(index);
    }

    fn end_relay(&mut self, ending: Ending) {
        let Some(relay) = self.relay.take() else { return };
        self.history.note(format_args!("the relay ends: {ending:?}"));
        self.earlier_losses += relay.engine.losses.messages;
        self.source.disconnect(ending, &mut self.random, &mut self.history);
        for (index, target) in self.targets.iter_mut().enumerate() {
            target.ledger.earlier_drops += relay.drops(index);
            target.disconnect(ending, &mut self.random, &mut self.history);
        }
        for disk in self.disks.both() {
            disk.crash(&mut self.random);
        }
        self.relay_down_until = self.after_pause();
    }
}
