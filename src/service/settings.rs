//! A service's plan in the engine's terms, which know nothing of kinds of server.

use xxhash_rust::xxh3::xxh3_64;

use super::Shared;
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::{Reading, Writing};
use crate::demand::Demand;
use crate::engine::{Bounds, Keeping, Settings, TargetSettings};

pub(super) fn of_service(shared: &Shared, plan: &ServicePlan) -> Settings {
    let source = plan.source.clone();
    Settings {
        name: plan.name.clone(),
        mark: shared.identity.mark.clone(),
        naming: source.naming(),
        max_message_bytes: source.max_message_bytes,
        patience: source.patience(),
        reads_queue: matches!(plan.reading, Reading::Queue(_)),
        acknowledges_from_disk: shared.acknowledge_from_disk,
        bounds: Bounds::default(),
        narrowest: Box::new(move |pattern| source.connector().narrowest(pattern)),
    }
}

pub(super) fn of_target(service: &ServicePlan, plan: &TargetPlan) -> TargetSettings {
    let profile = plan.endpoint.kind().profile();
    TargetSettings {
        name: plan.name.clone(),
        label: format!("{}/{}", service.name, plan.name),
        naming: plan.endpoint.naming(),
        mapping: plan.mapping.clone(),
        scope: service.scope(plan),
        keeping: match (profile.retains, profile.topic_properties) {
            (false, _) => Keeping::Nothing,
            (true, false) => Keeping::Retained,
            (true, true) => Keeping::Owned,
        },
        keeps_values: plan.retains,
        keeps_last_event: service.keeps_last_event(plan),
        is_on_demand: plan.on_demand.is_some(),
        ends_with_demand: plan.ends_with_demand(),
        outlasts_source: plan.outlasts_source(),
        keeps_history: plan.properties.time_series.is_some(),
        reads_stream: service.reading.stream().is_some(),
        system_landings: service.system_landings(plan),
        max_message_bytes: plan.endpoint.max_message_bytes,
        limits: plan.limits.clone(),
        retries: plan.retries,
        retry_interval: plan.retry_interval,
        patience: plan.endpoint.patience(),
    }
}

pub(super) fn demand(service: &ServicePlan, plan: &TargetPlan) -> Demand {
    match (&plan.on_demand, &service.selector) {
        (Some(rules), _) => Demand::on_demand(rules.clone()),
        (None, Some(selector)) => Demand::always(selector),
        (None, None) => Demand::everything(),
    }
}

pub(super) fn writing(service: &ServicePlan, plan: &TargetPlan) -> Writing {
    Writing {
        queue: plan.queue.clone(),
        properties: plan.properties,
        lingers: !plan.states_persistence,
        image: service.image(plan),
    }
}

/// Differs if a record of copies might not describe this target's server, or all that it could hold.
pub(super) fn fingerprint(service: &ServicePlan, plan: &TargetPlan) -> u64 {
    let keeps = (plan.retains, service.keeps_last_event(plan), plan.on_demand.is_some(), plan.ends_with_demand());
    xxh3_64(format!("{}\n{}\n{:?}\n{keeps:?}", service.source_label(), plan.endpoint, service.image(plan)).as_bytes())
}
