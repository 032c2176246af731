//! What a durable queue asks of the disk. Nothing here waits, so the simulator can stand in for the store.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::channel::oneshot;

use super::Header;

/// What a queue holds, without the bodies.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// Everything numbered below this is finished with.
    pub floor: u64,
    pub records: BTreeMap<u64, Header>,
}

/// The deletions and the floor take effect first, perhaps even if the write fails. A crash may keep only the first puts.
#[derive(Default)]
pub struct Change {
    pub put: Vec<(Header, Vec<u8>)>,
    pub delete: Vec<u64>,
    pub floor: u64,
}

pub trait Disk: Send + Sync {
    /// Answers once the change is safely stored.
    fn write(&self, queue: &Arc<str>, change: Change) -> Reply<()>;

    /// A record's body, or `None` if it was lost to damage.
    fn read(&self, queue: &Arc<str>, key: u64) -> Reply<Option<Bytes>>;

    /// The queues whose name starts with `prefix`.
    fn catalogs(&self, prefix: &str) -> Reply<BTreeMap<String, Catalog>>;
}

pub async fn catalog(disk: &dyn Disk, queue: &str) -> Catalog {
    disk.catalogs(queue).await.unwrap_or_default().remove(queue).unwrap_or_default()
}

pub type Answer<T> = oneshot::Sender<Result<T, String>>;

/// The answer to one request. Await it, or look for it with [`Self::take`].
pub struct Reply<T>(oneshot::Receiver<Result<T, String>>);

impl<T> Reply<T> {
    pub fn channel() -> (Answer<T>, Self) {
        let (answer, reply) = oneshot::channel();
        (answer, Self(reply))
    }

    pub fn take(&mut self) -> Option<Result<T, String>> {
        self.0.try_recv().unwrap_or_else(|_| Some(closed()))
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T, String>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(|_| closed()))
    }
}

fn closed<T>() -> Result<T, String> {
    Err("the store is closed".into())
}
