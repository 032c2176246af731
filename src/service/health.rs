//! A running service's state, and the reasons for it.

use super::flow::Flow;
use super::report::{SAMPLE, sample};
use super::tables::Tables;
use super::target::Target;
use super::{ServiceReport, State};
use crate::delivery::Aside;
use crate::demand::Knowledge;
use crate::topic::unix_millis;

pub(super) fn target_trouble(target: &Target) -> Option<String> {
    let name = &target.plan.name;
    let blocked = |cause: String| format!("blocked by target `{name}`: {cause}");
    match (target.outlet.link.trouble(), target.holds_up_source()) {
        (Some(trouble), Some(cause)) => Some(format!("{trouble}; {}", blocked(cause))),
        (Some(trouble), None) if name == "default" => Some(trouble),
        (Some(trouble), None) => Some(format!("{trouble} (member `{name}`)")),
        (None, cause) => target.outlet.blocked().or(cause).map(blocked),
    }
}

pub(super) fn demand_trouble(target: &Target) -> Option<String> {
    let server = &target.plan.endpoint;
    match (target.demand.knowledge(), &target.watcher_failure) {
        (Knowledge::Unknown(_), _) => None,
        (_, Some(failure)) => Some(format!("demand watcher on {server}: {failure}")),
        (Knowledge::Unheard, None) => Some(format!("demand watcher on {server}: still connecting")),
        _ => None,
    }
}

pub(super) fn source_trouble(flow: &Flow) -> Option<String> {
    let unconfirmed = || {
        (!flow.intake.is_confirmed).then(|| format!("source {}: not yet confirmed, still connecting", flow.plan.source))
    };
    flow.intake.link.trouble().or_else(unconfirmed)
}

/// Why the service cannot deliver.
pub(super) fn troubles(flow: &Flow) -> Vec<String> {
    let targets = flow.targets.iter().filter_map(|target| target_trouble(target).or_else(|| demand_trouble(target)));
    let mut troubles: Vec<String> = source_trouble(flow).into_iter().chain(targets).collect();
    if flow.is_blocked() && flow.targets.iter().all(|target| target.holds_up_source().is_none()) {
        troubles.insert(0, "blocked: there is no room for more held or set-aside messages".into());
    }
    troubles
}

pub(super) fn report(flow: &Flow) -> ServiceReport {
    let mut report = ServiceReport::outline(&flow.plan);
    let subscriptions = &flow.intake.subscriptions;
    report.reasons = troubles(flow);
    let is_down = !report.reasons.is_empty();
    report.reasons.extend(
        subscriptions
            .refusals()
            .take(SAMPLE)
            .map(|(pattern, reason)| format!("the source refuses `{pattern}`: {reason}")),
    );
    report.reasons.extend(flow.tables.iter().flat_map(Tables::problems).take(SAMPLE).map(|(_, problem)| problem));
    report
        .reasons
        .extend(flow.targets.iter().filter_map(|target| target.outlet.backlog.disk_failure().map(String::from)));
    report
        .reasons
        .extend(flow.asides().find_map(Aside::failure).map(|cause| format!("cannot set messages aside: {cause}")));
    report.state = match () {
        () if is_down => State::Down,
        () if !report.reasons.is_empty() => State::Degraded,
        () if subscriptions.open_count() > 0 => State::Streaming,
        () => State::Idle,
    };
    (report.source_connected, report.source_reconnects) =
        (flow.intake.link.get().is_some(), flow.intake.link.connects.saturating_sub(1));
    (report.messages_in, report.bytes_in, report.subscription_count) =
        (flow.messages_in, flow.bytes_in, subscriptions.open_count());
    report.subscriptions = sample(subscriptions.open());
    report.held = flow.tables.iter().flat_map(Tables::backlogs).map(|held| held.pending()).sum();
    report.drift = flow.tables.iter().flat_map(Tables::drift).take(SAMPLE).collect();
    report.set_aside = flow.asides().map(Aside::count).sum();
    let millis = unix_millis();
    flow.targets.iter().zip(&mut report.targets).for_each(|(target, report)| target.report(report, millis));
    report
}
