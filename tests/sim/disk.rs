//! A disk that is slow, fills up, and at a crash keeps only some leading part of the records that were under way.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use fastrand::Rng;
use topic_relay::store::{Answer, Catalog, Change, Disk, Reply};

use crate::link::{Stream, Time};

struct State {
    now: Time,
    writes: Stream<(Arc<str>, Change, Answer<()>)>,
    catalogs: BTreeMap<String, Catalog>,
    bodies: BTreeMap<(Arc<str>, u64), Bytes>,
    full_until: Time,
    /// As the store of the records of copies, it erases a queue when a write fails.
    is_disposable: bool,
}

pub struct ModelDisk(Mutex<State>);

impl ModelDisk {
    pub fn new(latency: Time, is_disposable: bool) -> Arc<Self> {
        let (catalogs, bodies) = Default::default();
        let writes = Stream::new(latency);
        Arc::new(Self(Mutex::new(State { now: 0, writes, catalogs, bodies, full_until: 0, is_disposable })))
    }

    pub fn advance(&self, now: Time) {
        let mut state = self.0.lock().unwrap();
        state.now = now;
        while let Some((queue, change, answer)) = state.writes.receive(now) {
            let _ = answer.send(state.commit(queue, change));
        }
    }

    pub fn due(&self) -> Option<Time> {
        self.0.lock().unwrap().writes.due()
    }

    pub fn fill(&self, until: Time) {
        self.0.lock().unwrap().full_until = until;
    }

    pub fn stall(&self, until: Time) {
        self.0.lock().unwrap().writes.stall(until);
    }

    pub fn crash(&self, random: &mut Rng) {
        let mut state = self.0.lock().unwrap();
        let mut arrived = state.writes.cut(random);
        if let Some((_, last, _)) = arrived.last_mut() {
            last.put.truncate(random.usize(..=last.put.len()).max(1));
        }
        for (queue, change, _) in arrived {
            let _ = state.commit(queue, change);
        }
    }

    pub fn erase(&self) {
        self.0.lock().unwrap().erase();
    }

    /// Whether a record of a queue whose name starts with `prefix` holds these bytes.
    pub fn holds(&self, prefix: &str, bytes: &[u8]) -> bool {
        let state = self.0.lock().unwrap();
        let mut bodies = state.bodies.iter().filter(|((queue, _), _)| queue.starts_with(prefix));
        bodies.any(|(_, body)| body.windows(bytes.len()).any(|window| window == bytes))
    }
}

impl State {
    fn commit(&mut self, queue: Arc<str>, change: Change) -> Result<(), String> {
        if self.now < self.full_until {
            if self.is_disposable {
                self.catalogs.remove(&*queue);
                self.bodies.retain(|(other, _), _| *other != queue);
            }
            return Err("no space left on device".into());
        }
        let catalog = self.catalogs.entry(queue.to_string()).or_default();
        catalog.floor = change.floor;
        for key in change.delete {
            catalog.records.remove(&key);
            self.bodies.remove(&(queue.clone(), key));
        }
        for (header, body) in change.put {
            self.bodies.insert((queue.clone(), header.key), body.into());
            catalog.records.insert(header.key, header);
        }
        Ok(())
    }

    fn erase(&mut self) {
        self.catalogs.clear();
        self.bodies.clear();
    }
}

fn ready<T>(value: T) -> Reply<T> {
    let (answer, reply) = Reply::channel();
    let _ = answer.send(Ok(value));
    reply
}

impl Disk for ModelDisk {
    fn write(&self, queue: &Arc<str>, change: Change) -> Reply<()> {
        let (mut state, (answer, reply)) = (self.0.lock().unwrap(), Reply::channel());
        // It does one thing at a time.
        let start = state.writes.last_due().map_or(state.now, |due| due.max(state.now));
        state.writes.send((queue.clone(), change, answer), start);
        reply
    }

    fn read(&self, queue: &Arc<str>, key: u64) -> Reply<Option<Bytes>> {
        ready(self.0.lock().unwrap().bodies.get(&(queue.clone(), key)).cloned())
    }

    fn catalogs(&self, prefix: &str) -> Reply<BTreeMap<String, Catalog>> {
        let mut catalogs = self.0.lock().unwrap().catalogs.clone();
        catalogs.retain(|queue, _| queue.starts_with(prefix));
        ready(catalogs)
    }
}
