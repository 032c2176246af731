//! `FULL` topics in the data directory, a record each. Writes are gathered, so a crash can lose the last moment's.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::error;

use super::protocol::Update;
use super::state::State;
use super::topics::{History, Owner, Topics};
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
    for key in store.catalog(QUEUE).await.records.into_keys() {
        topics.stored.1 = key + 1;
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
        topics.stored.0.insert(path, key);
    }
}

pub(super) async fn save(store: &Store, state: &Mutex<State>) {
    let (mut change, mut places) = (Change::default(), Vec::new());
    {
        let topics = &mut state.lock().topics;
        for path in std::mem::take(&mut topics.unsaved) {
            let (keys, next) = &mut topics.stored;
            let key = keys.get(&path).copied().unwrap_or(*next);
            *next = (*next).max(key + 1);
            let topic = topics.by_path.get(&path).filter(|topic| topic.properties.persistence == Persistence::Full);
            match topic {
                None => change.delete.push(key),
                Some(topic) => {
                    let role = if topic.is_firm { Role::Value } else { Role::Latest };
                    let events =
                        topic.events().map(|(at, update)| (*at, Message { role, ..update.message.clone() })).collect();
                    let stored =
                        Stored { path: path.clone(), owner: topic.owner.clone(), properties: topic.properties, events };
                    let body = postcard::to_stdvec(&stored).expect("writing plain data to memory cannot fail");
                    change.put.push((
                        Header {
                            key,
                            end: key + 1,
                            count: 1,
                            bytes: body.len() as u64,
                            at: unix_millis(),
                            ..Header::default()
                        },
                        body,
                    ));
                }
            }
            places.push((path, topic.map(|_| key)));
        }
    }
    if places.is_empty() {
        return;
    }
    let outcome =
        store.write(&QUEUE.into(), change).await.inspect_err(|cause| error!("cannot save FULL topics: {cause}"));
    let topics = &mut state.lock().topics;
    for (path, key) in places {
        match (&outcome, key) {
            (Ok(()), Some(key)) => drop(topics.stored.0.insert(path, key)),
            (Ok(()), None) => drop(topics.stored.0.remove(&path)),
            (Err(_), _) => drop(topics.unsaved.insert(path)),
        }
    }
}
