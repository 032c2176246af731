//! One life of the relay's process: the engine, driven as `service` drives it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use topic_relay::delivery::{Aside, Backlog};
use topic_relay::demand::{Feed, Knowledge};
use topic_relay::engine::{Departure, Engine, Policy, Record, SessionRecord, Stored, Target};
use topic_relay::topic::{Filter, Naming};

use crate::disk::ModelDisk;
use crate::link::Time;
use crate::setup::{Setup, SourceKind};
use crate::stage::Converter;

/// The data directory.
pub struct Disks {
    pub store: Arc<ModelDisk>,
    pub records: Arc<ModelDisk>,
}

impl Disks {
    pub fn both(&self) -> [&ModelDisk; 2] {
        [&self.store, &self.records]
    }
}

/// What a target's watcher has told the relay.
#[derive(Default)]
pub struct Watcher {
    pub told: Vec<Filter>,
    /// When it next reports.
    pub due: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Errand {
    Stop,
    /// This target is being swapped for one like it.
    Reload(usize),
}

pub struct Relay {
    pub engine: Engine<Converter>,
    pub watchers: Vec<Watcher>,
    pub errand: Option<Errand>,
    /// It dies after this many more of its actions.
    pub fuse: Option<usize>,
    /// The sum of what the targets that it has swapped out had counted as dropped.
    earlier_drops: Vec<u64>,
}

fn at_once<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("the model disk reads without delay")
}

fn open_target(setup: &Setup, index: usize, disks: &Disks, now: Instant) -> Target {
    let ((settings, demand), store) = (setup.target(index), || disks.store.clone());
    let (naming, limits) = (Naming::PLAIN, settings.limits.clone());
    let record = || at_once(Record::open(disks.records.clone(), format!("copies/{index}").into(), 0));
    let stored = Stored {
        backlog: at_once(Backlog::open(store(), format!("backlog/{index}").into(), naming, limits)),
        aside: at_once(Aside::open(store(), format!("aside/{index}").into(), naming)),
        record: settings.keeping.has_values().then(record),
    };
    Target::new(Policy::new(settings, setup.source.kind != SourceKind::Bus), demand, stored, setup.bounds, now)
}

impl Relay {
    pub fn start(setup: &Setup, disks: &Disks, now: Instant) -> Self {
        let aside = at_once(Aside::open(disks.store.clone(), "aside/service".into(), Naming::PLAIN));
        let session = || at_once(SessionRecord::open(disks.records.clone(), "session".into(), 0));
        let session = (setup.source.kind == SourceKind::Mqtt).then(session);
        let mut engine = Engine::new(setup.service(), Converter, aside, session, now);
        let count = setup.targets.len();
        engine.set_targets((0..count).map(|index| open_target(setup, index, disks, now)).collect(), &vec![None; count]);
        let watchers = (0..count).map(|_| Watcher::default()).collect();
        Self { engine, watchers, errand: None, fuse: None, earlier_drops: vec![0; count] }
    }

    pub fn begin(&mut self, errand: Errand) {
        self.errand = Some(errand);
        match errand {
            Errand::Reload(index) => self.engine.leave(index, Departure::KeepAll, Duration::from_secs(1)),
            Errand::Stop => {
                self.engine.close();
                for index in 0..self.watchers.len() {
                    self.engine.leave(index, Departure::KeepWanted, Duration::from_secs(5));
                }
            }
        }
    }

    pub fn replace_target(&mut self, index: usize, setup: &Setup, disks: &Disks, now: Instant) {
        self.earlier_drops[index] = self.drops(index);
        let mut targets = self.engine.take_targets();
        let predecessor = std::mem::replace(&mut targets[index], open_target(setup, index, disks, now));
        targets[index].succeed(predecessor, now);
        let earlier: Vec<_> = (0..targets.len()).map(Some).collect();
        self.engine.set_targets(targets, &earlier);
        self.watchers[index] = Watcher::default();
    }

    /// The watcher reports how the target's subscriptions have changed.
    pub fn hear(&mut self, index: usize, subscriptions: &[Filter], now: Instant) {
        let (demand, watcher) = (&mut self.engine.targets_mut()[index].demand, &mut self.watchers[index]);
        for filter in subscriptions.iter().chain(&watcher.told) {
            demand.set(Feed::Server, &filter.clone().into(), subscriptions.contains(filter), now);
        }
        demand.learn(Knowledge::Complete, now);
        *watcher = Watcher { told: subscriptions.to_vec(), due: None };
    }

    /// How many of a target's messages it has counted as dropped.
    pub fn drops(&self, index: usize) -> u64 {
        self.earlier_drops[index] + self.engine.targets()[index].backlog().counters.dropped.values().sum::<u64>()
    }

    /// Counts one action. Returns whether the process lives on.
    pub fn survives(&mut self) -> bool {
        self.fuse = self.fuse.map(|left| left.saturating_sub(1));
        self.fuse != Some(0)
    }
}
