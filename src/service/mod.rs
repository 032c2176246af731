//! Running services. Each is one task that drives an [`Engine`](crate::engine::Engine) with sockets, timers and the store.
//!
//! [`Relay`] starts and stops them as plans, pauses and cluster assignments change.

mod cluster_lease;
mod conversion;
mod dormant;
mod forget;
mod health;
mod identity;
mod leases;
mod link;
mod pipeline;
mod queues;
mod record_store;
mod relay;
mod report;
mod schema_files;
mod settings;
mod stream_record;
mod tables;
mod target;
mod task;
mod watchers;
mod why;

pub use crate::engine::FIRST_VALUE_BUCKETS;
pub use cluster_lease::ClusterLease;
pub use forget::{Trace, Traces};
pub use identity::Claim;
pub use leases::{Lease, LeaseRequest};
pub use link::{Link, RECOVERIES};
use record_store::RecordStore;
pub use relay::{Assignment, ControlError, Relay, Status};
pub use report::{AsideAction, AsideOutcome, Explanation, Finding, ServiceReport, State, TargetReport};

use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Plan;
use crate::connector::{Dial, Endpoint, Identity};
use crate::server::Server;
use crate::store::Store;

/// What all services of one relay share.
struct Shared {
    identity: Arc<Identity>,
    embedded: Option<Server>,
    store: Store,
    records: RecordStore,
    is_clustered: bool,
    watchers: watchers::Watchers,
    leases: Mutex<leases::Leases>,
    cluster_lease: ClusterLease,
    /// The services that have messages on this relay's disk.
    spooling: dashmap::DashSet<String>,
    /// Whether a message in this relay's spool is safe enough to acknowledge.
    acknowledge_from_disk: bool,
    _identity_lock: Option<std::fs::File>,
}

impl Shared {
    fn new(plan: &Plan, claim: Claim, embedded: Option<Server>, store: Store) -> Self {
        Self {
            identity: Arc::new(claim.identity),
            records: RecordStore::new(claim.records),
            is_clustered: plan.cluster.is_some(),
            leases: Mutex::default(),
            watchers: Default::default(),
            spooling: Default::default(),
            cluster_lease: if plan.cluster.is_some() { ClusterLease::lapsed() } else { ClusterLease::default() },
            acknowledge_from_disk: plan.cluster.as_ref().is_none_or(|cluster| cluster.acknowledge_from_disk),
            _identity_lock: claim.lock,
            embedded,
            store,
        }
    }

    fn dial(&self, endpoint: &Arc<Endpoint>, user: String) -> Dial {
        Dial {
            endpoint: endpoint.clone(),
            attempt: 0,
            identity: self.identity.clone(),
            user,
            embedded: self.embedded.clone(),
            streams: Arc::default(),
            largest_read: Arc::default(),
        }
    }
}
