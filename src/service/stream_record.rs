//! Saves which subjects belong to a stream, so that a relay which starts while the stream is away waits for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::connector::{Dial, Streams};
use crate::store::{Change, Disk, Header, Store};

const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct StreamRecord {
    store: Store,
    queue: Arc<str>,
    /// Leads the record, since what was learned of one server says nothing of another.
    server: [u8; 8],
    streams: Arc<Mutex<Streams>>,
    due: Instant,
}

impl StreamRecord {
    /// Tells the link what was saved.
    pub async fn open(store: Store, queue: Arc<str>, dial: &Dial) -> Self {
        let server = xxh3_64(dial.endpoint.to_string().as_bytes()).to_le_bytes();
        let saved = store.read(&queue, 0).await.ok().flatten().unwrap_or_default();
        *dial.streams.lock() = Streams::restore(saved.strip_prefix(&server).unwrap_or_default());
        Self { store, queue, server, streams: dial.streams.clone(), due: Instant::now() }
    }

    pub fn save(&mut self, now: Instant) {
        if now >= self.due
            && let Some(unsaved) = self.streams.lock().take_unsaved()
        {
            self.due = now + PAUSE;
            let body = [&self.server[..], &unsaved].concat();
            let header = Header { end: 1, bytes: body.len() as u64, ..Header::default() };
            drop(self.store.write(&self.queue, Change { put: vec![(header, body)], ..Change::default() }));
        }
    }
}

impl Drop for StreamRecord {
    fn drop(&mut self) {
        self.save(self.due);
    }
}
