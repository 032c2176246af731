//! Shares the services among relays that have one `id`, through a key in NATS JetStream's key-value store.

mod roll;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::config::Cluster;
use crate::connector::{KeyValue, LinkError, Linked, safe_name};
use crate::service::{Link, Relay};
use roll::{Member, Roll};

pub struct Membership {
    relay: Arc<Relay>,
    link: Link<KeyValue>,
    bucket: String,
    member: Member,
    lease: Duration,
    renewed: Instant,
}

impl Membership {
    pub fn new(relay: Arc<Relay>, cluster: &Cluster, id: &str) -> Self {
        let readable = safe_name(id);
        let bucket = format!("topic-relay-{readable}-{:08x}", crc32fast::hash(id.as_bytes()));
        let name = format!("{}-{:06x}", gethostname::gethostname().display(), fastrand::u32(..1 << 24));
        info!("joining the cluster `{id}` as {name}");
        let link = Link::new(relay.dial(&cluster.endpoint, "cluster"), "lease store");
        Self {
            relay,
            link,
            bucket,
            member: Member::new(name, cluster.lease),
            lease: cluster.lease,
            renewed: Instant::now(),
        }
    }

    /// Renews until the future is dropped.
    pub async fn run(&mut self) {
        loop {
            self.update(false).await;
            sleep((self.lease / 8).mul_f64(0.75 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Frees this relay's services at once. They must have stopped.
    pub async fn leave(&mut self) {
        let _ = timeout(self.lease, self.update(true)).await;
    }

    /// Returns once the roll has been stored.
    async fn update(&mut self, leaving: bool) {
        loop {
            let bucket = &self.bucket;
            let connect = |dial| {
                let bucket = bucket.clone();
                async move { KeyValue::open(&dial, &bucket, "roll").await }.boxed()
            };
            let mut outcome = Ok(false);
            if self.link.get().is_none() {
                let _ = poll_fn(|cx| self.link.poll(cx, connect)).await;
            } else {
                let slow = |_| Err(LinkError::Down("JetStream does not answer in time".into()));
                outcome = timeout(self.lease / 5, self.attempt(leaving)).await.unwrap_or_else(slow);
            }
            if self.renewed.elapsed() > self.lease {
                self.member.forget_observations();
                self.relay.assign(Default::default(), Default::default());
            }
            match outcome {
                Ok(true) => return,
                Ok(false) => sleep(Duration::from_millis(fastrand::u64(..20))).await,
                Err(error) => {
                    poll_fn(|cx| {
                        self.link.fail(cx, error.clone());
                        Poll::Ready(())
                    })
                    .await
                }
            }
        }
    }

    /// False if another relay wrote first.
    async fn attempt(&mut self, leaving: bool) -> Linked<bool> {
        let Some(store) = self.link.get_mut() else { return Ok(false) };
        let (bytes, revision) = store.get().await?;
        let mut roll = Roll::parse(&bytes).map_err(LinkError::Refused)?;
        let began = Instant::now();
        let own = self.member.revise(&mut roll, self.relay.standing(), began);
        if leaving {
            self.member.leave(&mut roll);
        }
        if !store.replace(revision, &serde_json::to_vec(&roll).unwrap_or_default()).await? {
            return Ok(false);
        }
        // The others count a lease from when they first see this beat, which is later still. The rest is margin.
        self.renewed = began;
        self.relay.assign(own, roll.holders());
        self.relay.tenure().extend(began + self.lease.mul_f64(0.9));
        Ok(true)
    }
}
