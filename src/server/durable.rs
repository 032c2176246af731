//! `FULL` topics in the data directory, a record each. Writes are gathered, so a crash can lose the last moment's.
//!
//! A removed topic's record is emptied and its key used again. Were it deleted, salvage would find the old record in a
//! freed page, and nothing newer to overrule it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::error;

use super::protocol::Update;
use super::state::State;
use super::topics::{History, Owner, Topic, Topics};
use super::{Persistence, Properties};
use crate::store::{Change, Header, Store};
use crate::topic::{Message, Role, unix_millis};

const QUEUE: &str = "topics";

/// A change needs a new store format.
#[derive(Serialize, Deserialize)]
struct Stored {
    path: Arc<str>,
    owner: Owner,
    properties: Properties,
    events: Vec<(u64, Message)>,
}

pub(super) async fn restore(store: &Store, topics: &mut Topics) {
    let queue = QUEUE.into();
    for (key, header) in store.catalog(QUEUE).await.records {
        topics.stored.next = key + 1;
        if header.count == 0 {
            topics.stored.free.push(key);
            continue;
        }
        let body = store.read(&queue, key).await.ok().flatten().unwrap_or_default();
        let Ok(Stored { path, owner, properties, events }) = postcard::from_bytes(&body) else {
            error!("stored topic {key} in {} cannot be read", store.directory().display());
            continue;
        };
        let (topic, _) = topics.by_path.entry(&path);
        topic.is_firm = events.last().is_some_and(|(_, message)| message.role != Role::Latest);
        let update = |message| Update::new(path.clone(), Message { role: Role::Value, ..message });
        let mut events: VecDeque<_> = events.into_iter().map(|(at, message)| (at, update(message))).collect();
        (topic.latest, topic.owner, topic.properties) = (events.pop_back(), owner, properties);
        topic.history = properties.time_series.map(|_| Box::new(History(events)));
        topics.stored.by_path.insert(path, key);
    }
}

pub(super) async fn save(store: &Store, state: &Mutex<State>) {
    let (mut change, mut saved) = (Change::default(), Vec::new());
    {
        let Topics { by_path, unsaved, stored: keys } = &mut state.lock().topics;
        for path in std::mem::take(unsaved) {
            let topic = by_path.get(&path).filter(|topic| topic.properties.persistence == Persistence::Full);
            if topic.is_none() && !keys.by_path.contains_key(&path) {
                continue;
            }
            let (key, body) = (keys.claim(&path), topic.map(|topic| encode(&path, topic)).unwrap_or_default());
            let (count, bytes) = (u32::from(topic.is_some()), body.len() as u64);
            change.put.push((Header { key, end: key + 1, count, bytes, at: unix_millis(), notes: Vec::new() }, body));
            saved.push((path, topic.is_some()));
        }
    }
    if saved.is_empty() {
        return;
    }
    let outcome =
        store.write(&QUEUE.into(), change).await.inspect_err(|cause| error!("cannot save FULL topics: {cause}"));
    let Topics { unsaved, stored: keys, .. } = &mut state.lock().topics;
    for (path, exists) in saved {
        match outcome {
            Ok(()) if exists => {}
            Ok(()) => keys.free.extend(keys.by_path.remove(&path)),
            Err(_) => drop(unsaved.insert(path)),
        }
    }
}

fn encode(path: &Arc<str>, topic: &Topic) -> Vec<u8> {
    let role = if topic.is_firm { Role::Value } else { Role::Latest };
    let events = topic.events().map(|(at, update)| (*at, Message { role, ..update.message.clone() })).collect();
    let stored = Stored { path: path.clone(), owner: topic.owner.clone(), properties: topic.properties, events };
    postcard::to_stdvec(&stored).expect("writing plain data to memory cannot fail")
}
