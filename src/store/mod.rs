//! The data directory: named queues of records, each a log of its own, all written by one thread.
//!
//! Nothing is made before the first write. Users of a queue keep a bounded number of requests in flight, which is what
//! bounds the thread's inbox.

mod database;
mod disk;
mod format_1;
mod frame;
mod log;

pub use disk::{Answer, Catalog, Change, Disk, Reply, catalog};
pub use frame::Header;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use futures::task::AtomicWaker;

use database::Database;

#[derive(Clone)]
pub struct Store {
    jobs: mpsc::Sender<(Job, Option<Arc<AtomicWaker>>)>,
    directory: Arc<PathBuf>,
    waker: Option<Arc<AtomicWaker>>,
}

enum Job {
    Write(Arc<str>, Change, Answer<()>),
    Read(Arc<str>, u64, Answer<Option<Bytes>>),
    Catalogs(String, Answer<BTreeMap<String, Catalog>>),
    Close(Answer<()>),
}

impl Disk for Store {
    fn write(&self, queue: &Arc<str>, change: Change) -> Reply<()> {
        self.ask(|answer| Job::Write(queue.clone(), change, answer))
    }

    fn read(&self, queue: &Arc<str>, key: u64) -> Reply<Option<Bytes>> {
        self.ask(|answer| Job::Read(queue.clone(), key, answer))
    }

    fn catalogs(&self, prefix: &str) -> Reply<BTreeMap<String, Catalog>> {
        self.ask(|answer| Job::Catalogs(prefix.into(), answer))
    }
}

impl Store {
    /// Checks what the directory holds, and keeps what is whole. Fails if another relay has it open.
    pub fn open(directory: &Path) -> Result<Self, String> {
        Self::serve(directory, false)
    }

    /// As [`Self::open`], for what is better lost than out of date. When a write fails, its queue is erased.
    pub fn open_disposable(directory: &Path) -> Result<Self, String> {
        Self::serve(directory, true)
    }

    fn serve(directory: &Path, is_disposable: bool) -> Result<Self, String> {
        format_1::migrate(directory)?;
        let mut database = Database::open_if_present(database::folder(directory))?;
        database.is_disposable = is_disposable;
        let (jobs, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("store".into());
        thread.spawn(move || serve(database, &inbox)).map_err(|error| error.to_string())?;
        Ok(Self { jobs, directory: Arc::new(directory.into()), waker: None })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// A handle that wakes `waker` after each of its answers, for a task that looks for them without awaiting them.
    pub fn waking(&self, waker: &Arc<AtomicWaker>) -> Arc<dyn Disk> {
        Arc::new(Self { waker: Some(waker.clone()), ..self.clone() })
    }

    /// Finishes earlier requests and releases the folder.
    pub async fn close(&self) {
        let _ = self.ask(Job::Close).await;
    }

    fn ask<T>(&self, job: impl FnOnce(Answer<T>) -> Job) -> Reply<T> {
        let (answer, reply) = Reply::channel();
        let _ = self.jobs.send((job(answer), self.waker.clone()));
        reply
    }
}

/// Readable only by its owner, as are the folders above it that have to be made.
pub fn make_private_directory(path: &Path) -> std::io::Result<()> {
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

fn serve(mut database: Database, inbox: &mpsc::Receiver<(Job, Option<Arc<AtomicWaker>>)>) {
    for (job, waker) in inbox {
        match job {
            Job::Write(queue, change, answer) => drop(answer.send(database.commit(&queue, change))),
            Job::Read(queue, key, answer) => drop(answer.send(database.read(&queue, key))),
            Job::Catalogs(prefix, answer) => drop(answer.send(Ok(database.catalogs(&prefix)))),
            Job::Close(answer) => {
                drop(database);
                return drop(answer.send(Ok(())));
            }
        }
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
