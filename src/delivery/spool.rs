//! The part of a backlog that is on disk: chunks of items in one queue of the store.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::error;

use super::Item;
use crate::store::{Change, Disk, Header, Reply, catalog};
use crate::topic::{Address, Meta, Naming, StoredAction, StoredMessage, TopicType};

/// A chunk stays on disk until its last item is finished with, so it is a small part of the spool's limit.
const CHUNKS: u64 = 64;
const MAX_CHUNK_BYTES: u64 = 256 << 10;
const RETRY_MS: u64 = 1000;
/// How stale the stored floor may be. Messages confirmed within this time repeat after a crash.
const FLOOR_LAG_MS: u64 = 100;

/// An item as stored. A change needs a new store format.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    ordinal: u64,
    at: u64,
    path: &'a str,
    #[serde(serialize_with = "as_bytes")]
    payload: &'a [u8],
    action: StoredAction,
    topic_type: Option<TopicType>,
    unacknowledged: bool,
    meta: Option<Arc<Meta>>,
}

fn as_bytes<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

pub(super) fn encode(item: &Item, out: &mut Vec<u8>) {
    let Item { address, message, .. } = item;
    let stored = Stored {
        ordinal: item.ordinal,
        at: item.at,
        path: &address.path,
        payload: &message.payload,
        action: message.into(),
        topic_type: message.topic_type,
        unacknowledged: message.unacknowledged,
        meta: message.meta.clone(),
    };
    postcard::to_io(&stored, out).expect("writing plain data to memory cannot fail");
}

/// Names are made afresh, since the target may be another server than it was. One that has none is left empty.
pub(super) fn decode(body: &Bytes, naming: &Naming) -> Vec<Item> {
    let mut addresses = foldhash::HashMap::<&str, Arc<Address>>::default();
    let mut items = Vec::new();
    let mut rest = &body[..];
    while let Ok((stored, after)) = postcard::take_from_bytes::<Stored>(rest) {
        let Stored { ordinal, at, path, payload, action, topic_type, unacknowledged, meta } = stored;
        let address = addresses.entry(path).or_insert_with(|| {
            Arc::new(Address { path: path.into(), name: naming.to_name(path).unwrap_or_default().into() })
        });
        let message = StoredMessage { payload: body.slice_ref(payload), action, topic_type, unacknowledged, meta };
        items.push(Item { ordinal, ..Item::new(address.clone(), message.into(), 0, at) });
        rest = after;
    }
    items
}

/// A write in flight: its reply, the chunks that it adds and deletes, and the floor that it stores.
type Writing = (Reply<()>, Vec<Header>, Vec<u64>, u64);

struct Chunk {
    header: Header,
    /// How many of its last items have yet to be read back.
    unread: usize,
}

pub(super) struct Spool {
    disk: Arc<dyn Disk>,
    queue: Arc<str>,
    naming: Naming,
    chunks: VecDeque<Chunk>,
    bytes: u64,
    unread: usize,
    obsolete: Vec<u64>,
    stored_floor: u64,
    written_at: u64,
    writing: Option<Writing>,
    reading: Option<(Reply<Option<Bytes>>, u64)>,
    chunk_bytes: usize,
    /// Each with its time. A disk that is full can still be read.
    write_failure: Option<(String, u64)>,
    read_failure: Option<(String, u64)>,
}

fn is_rested(failure: &Option<(String, u64)>, now: u64) -> bool {
    failure.as_ref().is_none_or(|(_, at)| now.abs_diff(*at) >= RETRY_MS)
}

impl Spool {
    pub fn empty(disk: Arc<dyn Disk>, queue: Arc<str>, naming: Naming, max_bytes: u64) -> Self {
        let (chunks, obsolete) = Default::default();
        Self {
            disk,
            queue,
            naming,
            chunks,
            bytes: 0,
            unread: 0,
            obsolete,
            stored_floor: 0,
            written_at: 0,
            writing: None,
            reading: None,
            chunk_bytes: (max_bytes / CHUNKS).min(MAX_CHUNK_BYTES) as usize,
            write_failure: None,
            read_failure: None,
        }
    }

    /// Takes on what an earlier run left. Returns the rest of a chunk that it had begun, and the next free ordinal.
    pub async fn restore(&mut self) -> (Vec<Item>, u64) {
        let catalog = catalog(&*self.disk, &self.queue).await;
        let next = catalog.records.values().map(|header| header.end).fold(catalog.floor, u64::max);
        let mut begun = Vec::new();
        for header in catalog.records.into_values() {
            let mut unread = if header.end > catalog.floor { header.count as usize } else { 0 };
            if unread > 0
                && header.key < catalog.floor
                && let Ok(Some(body)) = self.disk.read(&self.queue, header.key).await
            {
                begun.extend(decode(&body, &self.naming).into_iter().filter(|item| item.ordinal >= catalog.floor));
                unread = 0;
            }
            self.add(Chunk { header, unread });
        }
        self.stored_floor = catalog.floor;
        (begun, next)
    }

    fn add(&mut self, chunk: Chunk) {
        self.bytes += chunk.header.stored_bytes();
        self.unread += chunk.unread;
        self.chunks.push_back(chunk);
    }

    pub fn queue(&self) -> &str {
        &self.queue
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn unread(&self) -> usize {
        self.unread
    }

    pub fn first_unread(&self) -> Option<&Header> {
        self.chunks.iter().find(|chunk| chunk.unread > 0).map(|chunk| &chunk.header)
    }

    pub fn failure(&self) -> Option<&str> {
        self.write_failure.as_ref().or(self.read_failure.as_ref()).map(|(cause, _)| cause.as_str())
    }

    pub fn forget_failure(&mut self) {
        self.write_failure = None;
        self.read_failure = None;
    }

    /// The end of what the write in flight holds.
    pub fn writing_to(&self) -> Option<u64> {
        self.writing.as_ref().map(|(_, headers, ..)| headers.last().map_or(0, |header| header.end))
    }

    pub fn can_write(&self, now: u64) -> bool {
        self.writing.is_none() && is_rested(&self.write_failure, now)
    }

    /// Whether the disk holds nothing that it should not.
    pub fn is_tidy(&self, floor: u64) -> bool {
        self.writing.is_none() && self.obsolete.is_empty() && (self.chunks.is_empty() || floor <= self.stored_floor)
    }

    /// Saves up to `room` bytes of `items`, and forgets what lies below `floor`.
    pub fn write<'a>(&mut self, items: impl Iterator<Item = &'a Item>, mut room: u64, floor: u64, now: u64) {
        let mut put: Vec<(Header, Vec<u8>)> = Vec::new();
        for item in items {
            if room == 0 {
                break;
            }
            if put.last().is_none_or(|(_, body)| body.len() + item.weight() > self.chunk_bytes) {
                // A write that has filled one chunk is likely to fill the next.
                let body = Vec::with_capacity(if put.is_empty() { 0 } else { self.chunk_bytes });
                room = room.saturating_sub(Header::OVERHEAD);
                put.push((Header { key: item.ordinal, at: item.at, ..Header::default() }, body));
            }
            let Some((header, body)) = put.last_mut() else { break };
            encode(item, body);
            room = room.saturating_sub(body.len() as u64 - header.bytes);
            header.end = item.ordinal + 1;
            header.count += 1;
            header.bytes = body.len() as u64;
        }
        while self.chunks.front().is_some_and(|chunk| chunk.header.end <= floor) {
            self.discard_oldest();
        }
        let floor_is_due =
            !self.is_tidy(floor) && (self.chunks.is_empty() || now.abs_diff(self.written_at) >= FLOOR_LAG_MS);
        if !put.is_empty() || floor_is_due {
            let (headers, delete) =
                (put.iter().map(|(header, _)| header.clone()).collect(), std::mem::take(&mut self.obsolete));
            let reply = self.disk.write(&self.queue, Change { put, delete: delete.clone(), floor });
            self.writing = Some((reply, headers, delete, floor));
            self.written_at = now;
        }
    }

    /// Finishes a write. `release` drops the items below an ordinal from memory and says how many they were.
    pub fn poll_written(&mut self, now: u64, mut release: impl FnMut(u64) -> usize) -> bool {
        let Some(outcome) = self.writing.as_mut().and_then(|(reply, ..)| reply.take()) else {
            return false;
        };
        let Some((_, headers, deleted, floor)) = self.writing.take() else { return false };
        self.write_failure = outcome.err().map(|cause| (cause, now));
        if let Some((cause, _)) = &self.write_failure {
            error!("`{}` cannot be spooled: {cause}", self.queue);
            self.obsolete.extend(deleted);
            return true;
        }
        self.stored_floor = floor;
        for header in headers {
            let unread = release(header.end);
            self.add(Chunk { header, unread });
        }
        true
    }

    /// Reads the next chunk back. Gives its items, and how many more it should have had.
    pub fn poll_read(&mut self, now: u64) -> Option<(Vec<Item>, usize)> {
        if self.reading.is_none() && is_rested(&self.read_failure, now) {
            self.reading = self.first_unread().map(|header| (self.disk.read(&self.queue, header.key), header.key));
        }
        let outcome = self.reading.as_mut()?.0.take()?;
        let (_, key) = self.reading.take()?;
        self.read_failure = outcome.as_ref().err().map(|cause| (cause.clone(), now));
        let body = outcome.ok()?;
        let Some(chunk) = self.chunks.iter_mut().find(|chunk| chunk.header.key == key) else {
            return Some((Vec::new(), 0));
        };
        let unread = std::mem::take(&mut chunk.unread);
        self.unread -= unread;
        let mut items = decode(&body.unwrap_or_default(), &self.naming);
        items.drain(..items.len().saturating_sub(unread));
        let lost = unread - items.len();
        Some((items, lost))
    }

    /// Forgets the oldest chunk, and says how many unread items went with it.
    pub fn discard_oldest(&mut self) -> Option<usize> {
        let Chunk { header, unread } = self.chunks.pop_front()?;
        self.bytes -= header.stored_bytes();
        self.unread -= unread;
        self.obsolete.push(header.key);
        Some(unread)
    }
}
