//! A membership kept in a bucket of JetStream's key-value store, and the link to it.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::time::{sleep, timeout};

use super::membership::Membership;
use crate::connector::{Dial, KeyValue, LinkError, Linked};
use crate::service::Link;

pub(super) const KEY: &str = "roll";

pub(super) struct Bucket {
    link: Link<KeyValue>,
    name: String,
    patience: Duration,
    stored_at: Instant,
    failure: Option<String>,
}

impl Bucket {
    pub fn new(dial: Dial, role: &'static str, name: String, patience: Duration) -> Self {
        Self { link: Link::new(dial, role), name, patience, stored_at: Instant::now(), failure: None }
    }

    /// What is wrong, once nothing has been stored for `time`.
    pub fn trouble(&self, time: Duration) -> Option<String> {
        let failure = || self.failure.clone().unwrap_or_else(|| format!("the bucket `{}` takes no write", self.name));
        (self.stored_at.elapsed() > time).then(failure)
    }

    /// One try at a change. If the membership was stored, returns what `revise` did and the time that it was given.
    pub async fn change<T>(&mut self, revise: impl FnOnce(&mut Membership, Instant) -> T) -> Option<(T, Instant)> {
        let Some(store) = self.link.get_mut() else {
            let connect = |dial| {
                let name = self.name.clone();
                async move { KeyValue::open(&dial, &name, KEY).await }.boxed()
            };
            let _ = poll_fn(|cx| self.link.poll(cx, connect)).await;
            self.failure = self.link.trouble().or(self.failure.take());
            return None;
        };
        let slow = |_| Err(LinkError::Down("JetStream does not answer in time".into()));
        match timeout(self.patience, attempt(store, revise)).await.unwrap_or_else(slow) {
            Ok(Some(stored)) => {
                self.stored_at = Instant::now();
                self.failure = None;
                return Some(stored);
            }
            Ok(None) => sleep(Duration::from_millis(fastrand::u64(..20))).await,
            Err(error) => {
                poll_fn(|cx| {
                    self.link.fail(cx, error.clone());
                    Poll::Ready(())
                })
                .await;
                self.failure = self.link.trouble();
            }
        }
        None
    }

    /// The NATS node that leads the bucket, if JetStream is clustered and says so in time.
    pub async fn leader(&mut self) -> Option<String> {
        timeout(self.patience, self.link.get_mut()?.leader()).await.ok()?.ok()?
    }

    /// Asks for another leader. [`Self::leader`] shows whether that worked.
    pub async fn step_down(&mut self) {
        if let Some(store) = self.link.get_mut() {
            let _ = timeout(self.patience, store.step_down()).await;
        }
    }
}

/// `None` if another relay wrote first.
async fn attempt<T>(
    store: &mut KeyValue,
    revise: impl FnOnce(&mut Membership, Instant) -> T,
) -> Linked<Option<(T, Instant)>> {
    let (bytes, revision) = store.get().await?;
    let mut membership = Membership::parse(&bytes).map_err(LinkError::Refused)?;
    let now = Instant::now();
    let outcome = revise(&mut membership, now);
    let stored = store.replace(revision, &serde_json::to_vec(&membership).unwrap_or_default()).await?;
    Ok(stored.then_some((outcome, now)))
}
