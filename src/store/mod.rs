//! The data directory: named queues of records in one redb file, written by one thread in group commits.
//!
//! The file is made at the first write. Users of a queue keep a bounded number of requests in flight, which is what
//! bounds the thread's inbox.

mod database;
mod file;
mod frame;
mod salvage;

pub use frame::Header;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::sync::oneshot;

use database::Database;

#[derive(Clone)]
pub struct Store {
    jobs: mpsc::Sender<Job>,
    directory: Arc<PathBuf>,
}

/// What a queue holds, without the bodies.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// Everything numbered below this is finished with.
    pub floor: u64,
    pub records: BTreeMap<u64, Header>,
}

#[derive(Default)]
pub struct Change {
    pub put: Vec<(Header, Vec<u8>)>,
    pub delete: Vec<u64>,
    pub floor: u64,
}

type Answer<T> = oneshot::Sender<Result<T, String>>;

enum Job {
    Write(Arc<str>, Change, Answer<()>),
    Read(Arc<str>, u64, Answer<Option<Bytes>>),
    Catalogs(String, Answer<BTreeMap<String, Catalog>>),
    Close(Answer<()>),
}

/// The store's answer to one request.
pub struct Reply<T>(oneshot::Receiver<Result<T, String>>);

impl<T> Future for Reply<T> {
    type Output = Result<T, String>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(|_| Err("the store is closed".into())))
    }
}

impl Store {
    /// Opens, checks and if need be repairs what the directory holds. Fails if another relay has it open.
    pub fn open(directory: &Path) -> Result<Self, String> {
        let database = Database::open_if_present(directory)?;
        let (jobs, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("store".into());
        thread.spawn(move || serve(database, &inbox)).map_err(|error| error.to_string())?;
        Ok(Self { jobs, directory: Arc::new(directory.into()) })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Answers once the change is safely on disk.
    pub fn write(&self, queue: &Arc<str>, change: Change) -> Reply<()> {
        self.ask(|answer| Job::Write(queue.clone(), change, answer))
    }

    /// A record's body, or `None` if it was lost to damage.
    pub fn read(&self, queue: &Arc<str>, key: u64) -> Reply<Option<Bytes>> {
        self.ask(|answer| Job::Read(queue.clone(), key, answer))
    }

    /// The queues whose name starts with `prefix`.
    pub async fn catalogs(&self, prefix: &str) -> BTreeMap<String, Catalog> {
        self.ask(|answer| Job::Catalogs(prefix.into(), answer)).await.unwrap_or_default()
    }

    pub async fn catalog(&self, queue: &str) -> Catalog {
        self.catalogs(queue).await.remove(queue).unwrap_or_default()
    }

    /// Finishes earlier requests and releases the file.
    pub async fn close(&self) {
        let _ = self.ask(Job::Close).await;
    }

    fn ask<T>(&self, job: impl FnOnce(Answer<T>) -> Job) -> Reply<T> {
        let (answer, reply) = oneshot::channel();
        let _ = self.jobs.send(job(answer));
        Reply(reply)
    }
}

fn serve(mut database: Database, inbox: &mpsc::Receiver<Job>) {
    while let Ok(first) = inbox.recv() {
        let (mut changes, mut waiting, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for job in std::iter::once(first).chain(inbox.try_iter()) {
            match job {
                Job::Write(queue, change, answer) => {
                    changes.push((queue, change));
                    waiting.push(answer);
                }
                other => others.push(other),
            }
        }
        if !changes.is_empty() {
            let outcome = database.commit(changes);
            waiting.into_iter().for_each(|answer| drop(answer.send(outcome.clone())));
        }
        for job in others {
            match job {
                Job::Read(queue, key, answer) => drop(answer.send(database.read(&queue, key))),
                Job::Catalogs(prefix, answer) => drop(answer.send(Ok(database.catalogs(&prefix)))),
                Job::Close(answer) => {
                    drop(database);
                    return drop(answer.send(Ok(())));
                }
                Job::Write(..) => {}
            }
        }
    }
}
