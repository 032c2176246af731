//! What the store holds for a service that is not running.

use super::{AsideOutcome, ServiceReport, queues};
use crate::config::ServicePlan;
use crate::delivery::AsideEntry;
use crate::store::{Store, catalog};
use crate::topic::unix_millis;

pub(super) async fn set_aside(store: &Store, plan: &ServicePlan) -> Vec<AsideOutcome> {
    let mut outcomes = Vec::new();
    for target in plan.targets.iter().map(|target| Some(target.name.clone())).chain([None]) {
        let stored = catalog(store, &queues::aside(&plan.name, target.as_deref())).await;
        let entries = stored.records.values().map(AsideEntry::from);
        outcomes.extend(entries.map(|entry| AsideOutcome {
            service: plan.name.clone(),
            target: target.clone(),
            entry,
        }));
    }
    outcomes
}

/// As when a service starts, what is pending counts as received.
pub(super) async fn report(store: &Store, plan: &ServicePlan) -> ServiceReport {
    let mut report = ServiceReport { set_aside: set_aside(store, plan).await.len(), ..ServiceReport::outline(plan) };
    for target in &mut report.targets {
        let stored = catalog(store, &queues::backlog(&plan.name, &target.name)).await;
        for chunk in stored.records.values().filter(|chunk| chunk.end > stored.floor) {
            target.pending += u64::from(chunk.count).min(chunk.end - stored.floor) as usize;
            target.disk_bytes += chunk.stored_bytes();
            target.oldest_pending_ms = target.oldest_pending_ms.max(unix_millis().saturating_sub(chunk.at));
        }
        target.counters.received = target.pending as u64;
    }
    report
}
