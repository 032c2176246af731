//! `FULL` topics in the data directory, a record each. Writes are gathered, so a crash can lose the last moment's.
//!
//! A removed topic's record is emptied and its key used again. An older record that damage has brought back is then
//! overruled by the next use of that key.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::error;

use super::protocol::Update;
use super::state::State;
use super::topics::{History, Owner, Topic, Topics};
use super::{Persistence, Properties};
use crate::store::{Change, Disk, Header, Store, catalog};
use crate::topic::{Condition, Message, StoredAction, StoredMessage, unix_millis};

const QUEUE: &str = "topics";

/// A change needs a new store format.
#[derive(Serialize, Deserialize)]
struct Stored {
    path: Arc<str>,
    owner: Owner,
    properties: Properties,
    events: Vec<(u64, StoredMessage)>,
}

pub(super) async fn restore(store: &Store, topics: &mut Topics) {
    let (queue, mut outdated) = (QUEUE.into(), Change::default());
    let mut headers: Vec<Header> = catalog(store, QUEUE).await.records.into_values().collect();
    // Damage can bring back an earlier record of a topic beside its present one.
    headers.sort_by_key(|header| header.at);
    for header @ Header { key, .. } in headers {
        topics.stored.next = topics.stored.next.max(key + 1);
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
        topic.is_firm = events.last().is_some_and(|(_, message)| !matches!(message.action, StoredAction::StandIn));
        let update = |message| Update::new(path.clone(), Message::from(message).when(Condition::Always));
        let mut events: VecDeque<_> = events.into_iter().map(|(at, message)| (at, update(message))).collect();
        let is_copy = owner.is_some()
            && events.back().and_then(|(_, last)| last.message.meta.as_ref()).is_some_and(|meta| !meta.via.is_empty());
        topic.latest = events.pop_back();
        topic.owner = owner;
        topic.properties = properties;
        topic.mark(is_copy);
        topic.history = properties.time_series.map(|_| Box::new(History(events)));
        outdated.put.extend(topics.stored.by_path.insert(path, key).map(|earlier| record(earlier, Vec::new())));
    }
    if !outdated.put.is_empty() {
        write(store, outdated).await;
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
            change.put.push(record(keys.claim(&path), topic.map(|topic| encode(&path, topic)).unwrap_or_default()));
            saved.push((path, topic.is_some()));
        }
    }
    if saved.is_empty() {
        return;
    }
    let is_written = write(store, change).await;
    let Topics { unsaved, stored: keys, .. } = &mut state.lock().topics;
    for (path, exists) in saved {
        if !is_written {
            unsaved.insert(path);
        } else if !exists {
            keys.free.extend(keys.by_path.remove(&path));
        }
    }
}

async fn write(store: &Store, change: Change) -> bool {
    store.write(&QUEUE.into(), change).await.inspect_err(|cause| error!("cannot save FULL topics: {cause}")).is_ok()
}

fn record(key: u64, body: Vec<u8>) -> (Header, Vec<u8>) {
    let (count, bytes) = (u32::from(!body.is_empty()), body.len() as u64);
    (Header { key, end: key + 1, count, bytes, at: unix_millis(), notes: Vec::new() }, body)
}

fn encode(path: &Arc<str>, topic: &Topic) -> Vec<u8> {
    let condition = if topic.is_firm { Condition::Always } else { Condition::StandIn };
    let events = topic.events().map(|(at, update)| (*at, update.message.clone().when(condition).into())).collect();
    let stored = Stored { path: path.clone(), owner: topic.owner.clone(), properties: topic.properties, events };
    postcard::to_stdvec(&stored).expect("writing plain data to memory cannot fail")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::Settings;

    #[tokio::test]
    async fn of_two_records_of_one_topic_the_later_counts_and_neither_outlives_its_removal() {
        let folder = tempfile::tempdir().unwrap();
        let (store, path): (_, Arc<str>) = (Store::open(folder.path()).unwrap(), "a".into());
        let put = [(0, 2, "later"), (1, 1, "earlier")].map(|(key, at, value)| {
            let events = vec![(at, Message::new(crate::topic::Action::Set, value).into())];
            let stored = Stored { path: path.clone(), owner: None, properties: Properties::default(), events };
            let (header, body) = record(key, postcard::to_stdvec(&stored).unwrap());
            (Header { at, ..header }, body)
        });
        assert!(write(&store, Change { put: put.into(), ..Change::default() }).await);
        let mut state = State::new(Settings::default());
        restore(&store, &mut state.topics).await;
        assert_eq!(state.topics.by_path.remove(&path).unwrap().latest.unwrap().1.message.payload, "later");
        state.topics.unsaved.insert(path);
        save(&store, &Mutex::new(state)).await;
        let mut topics = Topics::default();
        restore(&store, &mut topics).await;
        assert!(topics.by_path.is_empty());
    }
}
