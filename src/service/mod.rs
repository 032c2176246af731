//! Running services. Each is one task that owns its source, its targets and all its state.
//!
//! [`Relay`] starts and stops them as plans, pauses and cluster assignments change.

mod copies;
mod dormant;
mod flow;
mod health;
mod identity;
mod intake;
mod leases;
mod link;
mod observers;
mod outlet;
mod queues;
mod relay;
mod report;
mod routes;
mod tables;
mod target;
mod task;
mod tenure;
mod why;

pub use leases::{Lease, LeaseRequest};
pub use link::{Link, RECOVERIES};
pub use relay::{Assignment, ControlError, Relay, Standing};
pub use report::{
    AsideAction, AsideOutcome, Explanation, FIRST_VALUE_BUCKETS, Finding, ServiceReport, State, TargetReport,
};
pub use tenure::Tenure;

use std::sync::Arc;
use std::time::Instant;

use crate::connector::{Dial, Endpoint, Identity};
use crate::server::Server;
use crate::store::Store;

/// What all services of one relay share.
struct Shared {
    identity: Arc<Identity>,
    embedded: Option<Server>,
    store: Store,
    observers: observers::Observers,
    tenure: Tenure,
    /// The services that have messages on this relay's disk.
    spooling: dashmap::DashSet<String>,
    /// Whether a message in this relay's spool is safe enough to acknowledge.
    acknowledge_from_disk: bool,
}

impl Shared {
    fn dial(&self, endpoint: &Arc<Endpoint>, user: String) -> Dial {
        Dial {
            endpoint: endpoint.clone(),
            attempt: 0,
            identity: self.identity.clone(),
            user,
            embedded: self.embedded.clone(),
            streams: Arc::default(),
        }
    }
}

/// The time of one turn of a service's loop, and the number of the batch that it reads.
#[derive(Clone, Copy)]
struct Turn {
    now: Instant,
    /// Milliseconds since 1970.
    millis: u64,
    batch: u64,
}

/// Looks a source name up as a service does for each message. For the benchmarks.
#[doc(hidden)]
pub fn route_finder() -> impl FnMut(&[u8]) -> Option<crate::demand::Tag> {
    let (mut routes, subscriptions) =
        (routes::Routes::new(crate::topic::Naming::PLAIN), crate::demand::Subscriptions::default());
    move |name| routes.find(name, &[]).and_then(|id| routes.judge(id, &[], &subscriptions).owner)
}
