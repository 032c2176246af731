//! Finds and removes what a service that is not running has left on the servers: its session, and its copies.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::{info, warn};

use super::{Claim, Shared, dormant, queues, settings};
use crate::config::{Plan, ServicePlan, TargetPlan};
use crate::connector::{Dial, Endpoint, Linked, Publisher};
use crate::engine::Record;
use crate::server::Server;
use crate::store::{Change, Disk, Store, catalog};
use crate::topic::{Action, Message};

/// A broker may cut a listing short, so it is listed again until nothing is left.
const MAX_LISTINGS: usize = 1000;

/// One relay's traces on the servers.
pub struct Traces {
    shared: Shared,
}

/// Something that a service keeps on a server, in words, or why that cannot be found out.
pub struct Trace {
    pub server: String,
    pub what: Linked<String>,
}

impl Traces {
    pub fn new(plan: &Plan, claim: Claim, embedded: Option<Server>, store: Store) -> Self {
        Self { shared: Shared::new(plan, claim, embedded, store) }
    }

    pub fn dial(&self, endpoint: &Arc<Endpoint>, user: &str) -> Dial {
        self.shared.dial(endpoint, user.into())
    }

    /// With `removes`, they are gone afterwards.
    pub async fn of(&self, service: &ServicePlan, removes: bool) -> Vec<Trace> {
        let session = session(&self.shared, service, removes).await.transpose();
        let mut traces = Vec::from_iter(session.map(|what| Trace { server: service.source.to_string(), what }));
        for target in &service.targets {
            let count = copies(&self.shared, service, target, removes).await;
            if !matches!(count, Ok(0)) {
                let what = count.map(|count| format!("{count} {}", if count == 1 { "copy" } else { "copies" }));
                traces.push(Trace { server: target.label(), what });
            }
        }
        traces
    }

    /// How many of the service's messages are spooled or set aside.
    pub async fn undelivered(&self, service: &ServicePlan) -> usize {
        let report = dormant::report(&self.shared.store, service).await;
        report.set_aside + report.targets.iter().map(|target| target.pending).sum::<usize>()
    }

    /// The services and members that the records know of, and the plan does not.
    pub async fn unplanned(&self, plan: &Plan) -> BTreeSet<String> {
        let Some(records) = self.shared.records.get().await else { return BTreeSet::new() };
        let mut planned = BTreeSet::new();
        for service in &plan.services {
            planned.insert(queues::session(&service.name));
            planned.extend(service.targets.iter().map(|target| queues::copies(&service.name, &target.name)));
        }
        let catalogs = records.catalogs("").await.unwrap_or_default().into_iter();
        let left = catalogs.filter(|(queue, catalog)| !catalog.records.is_empty() && !planned.contains(queue));
        left.filter_map(|(queue, _)| queues::keeper(&queue).map(String::from)).collect()
    }

    pub async fn close(&self) {
        self.shared.records.close().await;
    }
}

/// Does for a service that was removed while it was paused what it would have done itself.
pub(super) async fn clear_up(shared: &Shared, service: &ServicePlan) {
    report(service, session(shared, service, true).await);
    for target in service.targets.iter().filter(|target| target.ends_with_demand()) {
        if let Err(error) = copies(shared, service, target, true).await {
            warn!("{}: its copies stay on {}: {error}", service.name, target.label());
        }
    }
}

/// Removes the session at a source that the service has moved away from.
pub(super) async fn leave_source(shared: Arc<Shared>, former: Arc<ServicePlan>) {
    report(&former, at_source(&shared, &former, true).await);
}

fn report(service: &ServicePlan, removed: Linked<Option<String>>) {
    match removed {
        Ok(Some(what)) => info!("{}: removed {what} from {}", service.name, service.source),
        Ok(None) => {}
        Err(error) => warn!("{}: what it kept at {} is left to expire: {error}", service.name, service.source),
    }
}

/// Tries each of the server's URLs once.
async fn on_any_url<T, F: Future<Output = Linked<T>>>(dial: Dial, step: impl Fn(Dial) -> F) -> Linked<T> {
    let mut outcome = step(dial.clone()).await;
    for attempt in 1..dial.endpoint.urls.len() {
        if outcome.is_err() {
            outcome = step(Dial { attempt, ..dial.clone() }).await;
        }
    }
    outcome
}

async fn at_source(shared: &Shared, service: &ServicePlan, removes: bool) -> Linked<Option<String>> {
    if !service.leaves_state() {
        return Ok(None);
    }
    let kept = |dial| service.source.connector().kept(dial, service.reading.clone(), removes);
    on_any_url(shared.dial(&service.source, service.name.clone()), kept).await
}

async fn session(shared: &Shared, service: &ServicePlan, removes: bool) -> Linked<Option<String>> {
    let found = at_source(shared, service, removes).await?;
    if removes {
        erase(shared, queues::session(&service.name)).await;
    }
    Ok(found)
}

/// Returns how many there were.
async fn copies(shared: &Shared, service: &ServicePlan, target: &TargetPlan, removes: bool) -> Linked<usize> {
    let (queue, mut found) = (queues::copies(&service.name, &target.name), BTreeSet::new());
    if target.endpoint.kind().profile().retains {
        let recorded = match shared.records.get().await {
            Some(records) => Record::open(Arc::new(records.clone()), queue.as_str().into(), 0).await.paths(),
            None => Vec::new(),
        };
        let dial = shared.dial(&target.endpoint, settings::of_target(service, target).label);
        let connect = |dial| Publisher::open(dial, settings::writing(service, target));
        let (mut publisher, image) = (on_any_url(dial, connect).await?, service.image(target));
        for round in 0..MAX_LISTINGS {
            let listed = publisher.copies(&image, if round == 0 { &recorded } else { &[] }).await?;
            let new: Vec<_> = listed.into_iter().filter(|path| found.insert(path.clone())).collect();
            if !removes || new.is_empty() {
                break;
            }
            publisher.publish(new.into_iter().map(|path| (path, Message::new(Action::Delete, "")))).await?;
        }
        publisher.close().await;
    }
    if removes {
        erase(shared, queue).await;
        erase(shared, queues::streams(&service.name, &target.name)).await;
    }
    Ok(found.len())
}

async fn erase(shared: &Shared, queue: String) {
    let Some(records) = shared.records.get().await else { return };
    let delete: Vec<u64> = catalog(records, &queue).await.records.into_keys().collect();
    if !delete.is_empty() {
        // A write that fails erases the queue too.
        let _ = records.write(&queue.into(), Change { delete, ..Change::default() }).await;
    }
}
