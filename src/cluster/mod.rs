//! Shares the services among relays that have one `id`, through leases in NATS JetStream's key-value store.
//!
//! A bucket takes no writes while JetStream elects it a new leader, which takes longer than a lease. So there are two,
//! kept on different leaders, and a heartbeat in either renews: the membership, and a backup lease that holds only
//! heartbeats.

mod bucket;
mod member;
mod membership;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::config::Cluster;
use crate::connector::{Dial, KeyValue, LinkError, Linked, safe_name};
use crate::service::Relay;
use bucket::Bucket;
use member::LocalMember;

pub struct Membership {
    shared: Shared,
    membership: Bucket,
    backup: Bucket,
}

/// What the loops of the two buckets have in common.
struct Shared {
    relay: Arc<Relay>,
    member: Mutex<LocalMember>,
    lease: Duration,
    /// Known only to the relay that keeps the leaders apart.
    membership_leader: Mutex<Option<String>>,

    /// For each bucket, why it has taken no write for longer than an election explains.
    troubles: Mutex<[Option<String>; 2]>,
}

fn bucket_name(id: &str) -> String {
    format!("topic-relay-{}-{:08x}", safe_name(id), crc32fast::hash(id.as_bytes()))
}

/// The services that the cluster's running relays have in their configuration. Telling takes up to one lease.
pub async fn offered(dial: &Dial, id: &str) -> Linked<BTreeSet<String>> {
    let mut store = KeyValue::open(dial, &bucket_name(id), bucket::KEY).await?;
    let mut read = async || membership::Membership::parse(&store.get().await?.0).map_err(LinkError::Refused);
    let before = read().await?.relays;
    sleep(before.values().map(|member| member.lease).max().unwrap_or_default()).await;
    let members = read().await?.relays.into_iter();
    let running = members.filter(|(name, member)| before.get(name).is_none_or(|old| old.heartbeat != member.heartbeat));
    Ok(running.flat_map(|(_, member)| member.offers).collect())
}

impl Membership {
    pub fn new(relay: Arc<Relay>, cluster: &Cluster, id: &str) -> Self {
        let name = format!("{}-{:06x}", gethostname::gethostname().display(), fastrand::u32(..1 << 24));
        info!("joining the cluster `{id}` as {name}");
        let bucket = |role, suffix| {
            let name = bucket_name(id) + suffix;
            Bucket::new(relay.dial(&cluster.endpoint, "cluster"), role, name, cluster.lease / 5)
        };
        Self {
            membership: bucket("lease store", ""),
            backup: bucket("backup lease store", "-reserve"),
            shared: Shared {
                relay,
                member: Mutex::new(LocalMember::new(name, cluster.lease)),
                lease: cluster.lease,
                membership_leader: Mutex::default(),

                troubles: Mutex::default(),
            },
        }
    }

    /// Renews until the future is dropped.
    pub async fn run(&mut self) {
        tokio::join!(self.shared.keep_membership(&mut self.membership), self.shared.keep_backup(&mut self.backup));
    }

    /// Frees this relay's services at once. They must have stopped.
    pub async fn leave(&mut self) {
        let Self { shared, membership, .. } = self;
        let leave = |membership: &mut _, now| shared.member.lock().leave(membership, shared.relay.status(), now);
        let leaving = async { while membership.change(leave).await.is_none() {} };
        let _ = timeout(shared.lease, leaving).await;
    }
}

impl Shared {
    async fn keep_membership(&self, bucket: &mut Bucket) {
        loop {
            let stored =
                bucket.change(|membership, now| self.member.lock().revise(membership, self.relay.status(), now)).await;
            self.take_stock(0, bucket);
            let Some((assignment, began)) = stored else { continue };
            self.relay.assign(assignment);
            self.relay.cluster_lease().extend(self.member.lock().membership_stored(began));
            let is_first = self.member.lock().is_first();
            *self.membership_leader.lock() = if is_first { bucket.leader().await } else { None };
            let _ = timeout(self.pause(), self.relay.membership_due.notified()).await;
        }
    }

    async fn keep_backup(&self, bucket: &mut Bucket) {
        loop {
            let stored = bucket.change(|backup, now| self.member.lock().revise_backup(backup, now)).await;
            self.take_stock(1, bucket);
            let Some((entry, _)) = stored else { continue };
            for name in entry.expired.keys() {
                warn!("cluster: relay {name} has not renewed its lease, so its services pass on");
                self.relay.membership_due.notify_one();
            }
            if let Some(end) = self.member.lock().backup_stored(entry) {
                self.relay.cluster_lease().extend(end);
            }
            let membership_leader = self.membership_leader.lock().clone();
            if membership_leader.is_some() && bucket.leader().await == membership_leader {
                bucket.step_down().await;
            }
            let expiry = self.member.lock().next_expiry(Instant::now());
            sleep(self.pause().min(expiry.unwrap_or(Duration::MAX))).await;
        }
    }

    fn pause(&self) -> Duration {
        (self.lease / 8).mul_f64(0.75 + fastrand::f64() / 2.0)
    }

    fn take_stock(&self, index: usize, bucket: &Bucket) {
        if self.member.lock().forget_if_cut_off(Instant::now()) {
            self.relay.assign(Default::default());
        }
        let mut troubles = self.troubles.lock();
        troubles[index] = bucket.trouble(self.lease * 5);
        self.relay.set_cluster_trouble(troubles.iter().flatten().next().cloned());
    }
}
