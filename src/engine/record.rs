//! The record of copies: the mirror on disk, so that a restart need not read the target.
//!
//! It is saved when writes pause, and says how far it can be trusted. Before the target gets a write that makes that
//! untrue, the claim is lowered on disk. So after a crash the record may say too little, but it never misleads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use super::mirror::{Believed, Mirror, Omissions};
use crate::store::{Change, Disk, Header, Reply, catalog};
use crate::topic::Digest;

/// Leads the head. A record of another version is left unread, which costs one listing of the target.
const VERSION: u8 = 1;
const HEAD: u64 = 1;
const CHUNK_BYTES: usize = 256 << 10;
/// How long writes must pause before a save. It doubles whenever a save proves premature, which spares the disk.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// New paths are saved this often even if they never pause.
const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(super) enum Accuracy {
    /// Copies may have been made or removed since.
    Partial,
    /// It lists every copy, but their values may have changed.
    Paths,
    Exact,
}

#[derive(Serialize, Deserialize)]
struct Head {
    version: u8,
    /// Of the settings under which the copies were made.
    fingerprint: u64,
    accuracy: Accuracy,
    /// Of the chunks, in order.
    checksum: u64,
    omissions: Omissions,
    is_shared: bool,
    recent: Vec<Arc<str>>,
}

#[derive(Serialize, Deserialize)]
struct Entry<'a> {
    path: &'a str,
    /// Empty if it is the same as the path.
    origin: Option<&'a str>,
    desired: Option<Digest>,
    believed: Believed,
    is_event: bool,
}

/// The latest change of one sort.
#[derive(Clone, Copy)]
struct Changed {
    at: Instant,
    /// One past the ordinal of the write.
    queued_to: u64,
}

pub struct Record {
    disk: Arc<dyn Disk>,
    queue: Arc<str>,
    fingerprint: u64,
    /// As it is on disk, or will be once `writing` has ended.
    head: Option<Head>,
    last_key: u64,
    /// With the most that the disk may claim meanwhile.
    writing: Option<(Reply<()>, Accuracy)>,
    /// Unsaved changes to the set of paths, and to anything at all.
    paths_changed: Option<Changed>,
    changed: Option<Changed>,
    pause: Duration,
    saved_at: Option<Instant>,
    /// The entries, until a mirror takes them.
    chunks: Vec<bytes::Bytes>,
}

impl Record {
    pub async fn open(disk: Arc<dyn Disk>, queue: Arc<str>, fingerprint: u64) -> Self {
        let (mut head, mut chunks, mut last_key) = (None, Vec::new(), HEAD);
        for key in catalog(&*disk, &queue).await.records.into_keys() {
            let body = disk.read(&queue, key).await.ok().flatten().unwrap_or_default();
            last_key = key;
            if key != HEAD {
                chunks.push(body);
            } else if body.first() == Some(&VERSION) {
                head = postcard::from_bytes::<Head>(&body).ok();
            }
        }
        if head.as_ref().is_none_or(|head| head.checksum != checksum(&chunks)) {
            chunks.clear();
        }
        let (writing, paths_changed, changed, saved_at) = Default::default();
        let pause = SHORTEST_PAUSE;
        Self { disk, queue, fingerprint, head, last_key, writing, paths_changed, changed, pause, saved_at, chunks }
    }

    /// Where it says that there are copies.
    pub fn paths(&self) -> Vec<Arc<str>> {
        entries(&self.chunks).map(|entry| entry.path.into()).collect()
    }

    /// Fills an empty mirror with what was stored.
    pub(super) fn restore(&mut self, mirror: &mut Mirror) {
        let chunks = std::mem::take(&mut self.chunks);
        let Some(head) = &self.head else { return };
        let is_valid = head.fingerprint == self.fingerprint && head.checksum == checksum(&chunks);
        let accuracy = if is_valid { head.accuracy } else { Accuracy::Partial };
        mirror.omissions = head.omissions;
        mirror.omissions.unlisted |= accuracy == Accuracy::Partial;
        mirror.is_shared = head.is_shared;
        mirror.recent = head.recent.iter().cloned().collect();
        for entry in entries(&chunks) {
            let path: Arc<str> = entry.path.into();
            let Some(copy) = mirror.admit(&path, entry.is_event) else { continue };
            copy.origin = entry.origin.map(|origin| if origin.is_empty() { path.clone() } else { origin.into() });
            copy.desired = entry.desired;
            copy.is_inherited = true;
            copy.believed = match (accuracy, entry.believed) {
                (Accuracy::Exact, believed) => believed,
                (Accuracy::Paths, Believed::Ours(_)) => Believed::Ours(None),
                _ => Believed::Unknown,
            };
        }
    }

    /// The mirror has changed, through the write below `queued_to` or by what was seen. `leaves` is what still holds.
    pub(super) fn note_change(&mut self, leaves: Accuracy, queued_to: u64, now: Instant) {
        let note = |last: &mut Option<Changed>| {
            *last = Some(Changed { at: now, queued_to: queued_to.max(last.map_or(0, |last| last.queued_to)) });
        };
        note(&mut self.changed);
        if leaves == Accuracy::Partial {
            note(&mut self.paths_changed);
        }
    }

    /// How much of the stored record is still true.
    fn holds(&self) -> Accuracy {
        match (self.paths_changed, self.changed) {
            (Some(_), _) => Accuracy::Partial,
            (None, Some(_)) => Accuracy::Paths,
            (None, None) => Accuracy::Exact,
        }
    }

    fn claims(&self) -> Accuracy {
        self.head.as_ref().map_or(Accuracy::Partial, |head| head.accuracy)
    }

    /// Whether the queued writes may go to the target.
    pub(super) fn is_truthful(&self) -> bool {
        self.claims() <= self.holds() && self.writing.as_ref().is_none_or(|(_, meanwhile)| *meanwhile <= self.holds())
    }

    pub(super) fn is_at_rest(&self) -> bool {
        self.writing.is_none() && self.changed.is_none()
    }

    pub(super) fn exists(&self) -> bool {
        self.head.is_some()
    }

    /// Ends a write, and lowers the stored claim if it no longer holds. Returns whether a write ended.
    pub(super) fn poll(&mut self, now: Instant) -> bool {
        let outcome = self.writing.as_mut().and_then(|(reply, _)| reply.take());
        if let Some(outcome) = &outcome {
            self.writing = None;
            // A disk for records erases the queue when it fails, so nothing untrue is left.
            if let Err(cause) = outcome {
                warn!("{}: the record of copies is lost, so a restart will list the target: {cause}", self.queue);
                self.head = None;
                self.pause = LONGEST_PAUSE;
                self.note_change(Accuracy::Partial, 0, now);
            }
        }
        let (claimed, holds) = (self.claims(), self.holds());
        if let Some(head) = self.head.as_mut().filter(|_| self.writing.is_none() && claimed > holds) {
            head.accuracy = holds;
            let was_premature = self.saved_at.is_some_and(|at| now - at < LONGEST_PAUSE);
            self.pause = if was_premature { (self.pause * 2).min(LONGEST_PAUSE) } else { SHORTEST_PAUSE };
            self.write(Change::default(), claimed);
        }
        outcome.is_some()
    }

    /// Saves the mirror if that is due. Every write below `floor` is finished with. With `hurry`, it waits for no pause.
    pub(super) fn save(&mut self, mirror: &Mirror, floor: u64, hurry: bool, now: Instant) {
        if self.writing.is_some() || self.changed.is_none() {
            return;
        }
        let has_paused = |changed: Option<Changed>| {
            changed.is_none_or(|changed| changed.queued_to <= floor && (hurry || now - changed.at >= self.pause))
        };
        let accuracy = match (has_paused(self.paths_changed), has_paused(self.changed)) {
            (true, true) => Accuracy::Exact,
            (true, false) => Accuracy::Paths,
            (false, _) => Accuracy::Partial,
        };
        let is_overdue = self.paths_changed.is_some() && now - *self.saved_at.get_or_insert(now) >= INTERVAL;
        if accuracy <= self.holds() && !is_overdue && !hurry {
            return;
        }
        let chunks = encode(mirror);
        let (meanwhile, last_key) = (self.claims(), self.last_key);
        self.head = Some(Head {
            version: VERSION,
            fingerprint: self.fingerprint,
            accuracy,
            checksum: checksum(&chunks),
            omissions: mirror.omissions,
            is_shared: mirror.is_shared,
            recent: mirror.recent.iter().cloned().collect(),
        });
        self.last_key = HEAD + chunks.len() as u64;
        let put = (HEAD + 1..).zip(chunks).map(|(key, body)| stored(key, body)).collect();
        self.write(Change { put, delete: (self.last_key + 1..=last_key).collect(), floor: 0 }, meanwhile);
        self.saved_at = Some(now);
        self.paths_changed.take_if(|_| accuracy >= Accuracy::Paths);
        self.changed.take_if(|_| accuracy == Accuracy::Exact);
    }

    /// Whether the last save is over, with no further one to come.
    pub(super) fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    fn write(&mut self, mut change: Change, meanwhile: Accuracy) {
        let head = self.head.iter().map(|head| postcard::to_stdvec(head).expect("plain data can be written to memory"));
        change.put.extend(head.map(|body| stored(HEAD, body)));
        self.writing = Some((self.disk.write(&self.queue, change), meanwhile));
    }
}

fn stored(key: u64, body: Vec<u8>) -> (Header, Vec<u8>) {
    (Header { key, end: key + 1, bytes: body.len() as u64, ..Header::default() }, body)
}

fn entries(chunks: &[bytes::Bytes]) -> impl Iterator<Item = Entry<'_>> {
    chunks.iter().flat_map(|chunk| {
        let mut rest = &chunk[..];
        std::iter::from_fn(move || {
            let (entry, after) = postcard::take_from_bytes(rest).ok()?;
            rest = after;
            Some(entry)
        })
    })
}

fn checksum(chunks: &[impl AsRef<[u8]>]) -> u64 {
    chunks.iter().fold(0, |sum, chunk| hash(chunk.as_ref(), sum))
}

fn encode(mirror: &Mirror) -> Vec<Vec<u8>> {
    let (mut chunks, mut chunk) = (Vec::new(), Vec::new());
    for (path, copy) in mirror.iter() {
        let origin = copy.origin.as_deref().map(|origin| if origin == &**path { "" } else { origin });
        let entry = Entry { path, origin, desired: copy.desired, believed: copy.believed, is_event: copy.is_event() };
        postcard::to_io(&entry, &mut chunk).expect("plain data can be written to memory");
        if chunk.len() >= CHUNK_BYTES {
            chunks.push(std::mem::take(&mut chunk));
        }
    }
    chunks.extend((!chunk.is_empty()).then_some(chunk));
    chunks
}
