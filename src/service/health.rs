//! A running service's state, and the reasons for it.

use std::time::Instant;

use super::pipeline::Pipeline;
use super::report::{SAMPLE, sample};
use super::tables::Tables;
use super::target::TargetLink;
use super::{ServiceReport, State, TargetReport};
use crate::config::Shortfalls;
use crate::delivery::Aside;
use crate::demand::Knowledge;
use crate::engine::{Stage, Target};
use crate::topic::unix_millis;

/// Why the source has to wait for this target.
pub(super) fn holds_up_source(target: &Target) -> Option<String> {
    let backlog = target.backlog();
    (backlog.is_blocking() || target.aside().is_blocking()).then(|| match backlog.disk_failure() {
        Some(failure) => format!("its backlog cannot grow: {failure}"),
        None => "its backlog is full".into(),
    })
}

/// Why the target takes nothing although it is connected.
fn blocked(target: &Target, link: &TargetLink) -> Option<String> {
    let refusing = || target.refusing().map(|reason| format!("it refuses messages: {reason}"));
    link.link.get()?.blocked().map(String::from).or_else(refusing)
}

pub(super) fn target_trouble(target: &Target, link: &TargetLink) -> Option<String> {
    let name = &link.plan.name;
    let blocking = |cause: String| format!("blocked by target `{name}`: {cause}");
    match (link.link.trouble(), holds_up_source(target)) {
        (Some(trouble), Some(cause)) => Some(format!("{trouble}; {}", blocking(cause))),
        (Some(trouble), None) if link.plan.is_member => Some(format!("{trouble} (member `{name}`)")),
        (Some(trouble), None) => Some(trouble),
        (None, cause) => blocked(target, link).or(cause).map(blocking),
    }
}

pub(super) fn demand_trouble(target: &Target, link: &TargetLink) -> Option<String> {
    let server = &link.plan.endpoint;
    match (target.demand.knowledge(), &link.watcher_failure) {
        (Knowledge::Unknown(_), _) => None,
        (_, Some(failure)) => Some(format!("demand watcher on {server}: {failure}")),
        (Knowledge::Unheard, None) => Some(format!("demand watcher on {server}: still connecting")),
        _ => None,
    }
}

pub(super) fn source_trouble(pipeline: &Pipeline) -> Option<String> {
    if pipeline.source.get().is_none() && !pipeline.engine.may_connect() {
        return Some(format!(
            "source {}: not consumed until the targets can take or spool its messages",
            pipeline.plan.source_label()
        ));
    }
    let unconfirmed = || format!("source {}: not yet confirmed, still connecting", pipeline.plan.source);
    pipeline.source.trouble().or_else(|| (!pipeline.engine.is_confirmed()).then(unconfirmed))
}

fn trouble_of(target: &Target, link: &TargetLink) -> Option<String> {
    target_trouble(target, link).or_else(|| demand_trouble(target, link))
}

fn stage_trouble(pipeline: &Pipeline) -> Option<String> {
    let is_blocked =
        pipeline.engine.is_blocked() && pipeline.targets().all(|(target, _)| holds_up_source(target).is_none());
    is_blocked.then(|| "blocked: there is no room for more held or set-aside messages".into())
}

/// The first reason why the service cannot deliver, other than a first attempt to connect that has yet to end.
pub(super) fn failure(pipeline: &Pipeline) -> Option<String> {
    let has_failed = |(target, link): &(&Target, &TargetLink)| {
        link.link.error.is_some()
            || link.watcher_failure.is_some()
            || blocked(target, link).or(holds_up_source(target)).is_some()
    };
    stage_trouble(pipeline)
        .or_else(|| pipeline.source.error.as_ref().and_then(|_| pipeline.source.trouble()))
        .or_else(|| pipeline.targets().filter(has_failed).find_map(|(target, link)| trouble_of(target, link)))
}

/// Why the service delivers only in part.
fn impairments(pipeline: &Pipeline) -> Vec<String> {
    let engine = &pipeline.engine;
    let refusals = engine.subscriptions().refusals().take(SAMPLE);
    let mut reasons: Vec<_> =
        refusals.map(|(pattern, reason)| format!("the source refuses `{pattern}`: {reason}")).collect();
    reasons.extend(engine.losses.troubles(Instant::now()));
    reasons.extend(engine.stage.tables.iter().flat_map(Tables::problems).take(SAMPLE).map(|(_, problem)| problem));
    for (target, link) in pipeline.targets() {
        reasons.extend(target.backlog().disk_failure().map(String::from));
        if target.has_untracked_values() {
            let name = &link.plan.name;
            reasons
                .push(format!("target `{name}` has more copies than can be checked after a break; split the service"));
        }
    }
    let set_aside: usize = engine.asides().map(Aside::count).sum();
    if set_aside > 0 {
        reasons.push(format!("{set_aside} message(s) are set aside; see `topic-relay set-aside list`"));
    }
    reasons.extend(engine.asides().find_map(Aside::failure).map(|cause| format!("cannot set messages aside: {cause}")));
    reasons
}

pub(super) fn report(pipeline: &Pipeline) -> ServiceReport {
    let (engine, subscriptions) = (&pipeline.engine, pipeline.engine.subscriptions());
    let of_targets = pipeline.targets().filter_map(|(target, link)| trouble_of(target, link));
    let mut reasons: Vec<_> =
        stage_trouble(pipeline).into_iter().chain(source_trouble(pipeline)).chain(of_targets).collect();
    let is_down = !reasons.is_empty();
    reasons.extend(impairments(pipeline));
    let state = if is_down {
        State::Down
    } else if !reasons.is_empty() {
        State::Degraded
    } else if subscriptions.open_count() > 0 {
        State::Streaming
    } else {
        State::Idle
    };
    let outline = ServiceReport::outline(&pipeline.plan);
    let describe = |((target, link), outline)| target_report(pipeline, target, link, outline);
    ServiceReport {
        state,
        reasons,
        source_connected: pipeline.source.get().is_some(),
        source_reconnects: pipeline.source.connects.saturating_sub(1),
        source_lost: engine.losses.messages,
        source_gaps: engine.losses.gaps,
        messages_in: engine.messages_in,
        bytes_in: engine.bytes_in,
        subscription_count: subscriptions.open_count(),
        subscriptions: sample(subscriptions.open()),
        held: engine.stage.backlogs().map(|held| held.pending()).sum(),
        drift: engine.stage.tables.iter().flat_map(Tables::drift).take(SAMPLE).collect(),
        set_aside: engine.asides().map(Aside::count).sum(),
        targets: pipeline.targets().zip(outline.targets.clone()).map(describe).collect(),
        ..outline
    }
}

fn target_report(pipeline: &Pipeline, target: &Target, link: &TargetLink, outline: TargetReport) -> TargetReport {
    let (backlog, sink) = (target.backlog(), target.policy().sink);
    let causes: Vec<String> = [blocked(target, link), holds_up_source(target)].into_iter().flatten().collect();
    let shortfalls = Shortfalls {
        source_never_resends: pipeline.source.get().is_some_and(|source| source.is_downgraded()),
        source_forgets_after: pipeline.source.get().and_then(|source| source.shortened_expiry()),
        target_hides_streams: link.link.get().is_some_and(|sink| sink.hides_streams()),
        target_never_confirms: !sink.confirms,
        target_never_retains: link.plan.retains && !sink.allows_retain,
    };
    TargetReport {
        connected: link.link.get().is_some(),
        reconnects: link.link.connects.saturating_sub(1),
        blocked: (!causes.is_empty()).then(|| causes.join("; ")),
        guarantee: pipeline.plan.guarantee(&link.plan, shortfalls),
        is_weakened: shortfalls != Shortfalls::default(),
        counters: backlog.counters.clone(),
        pending: backlog.pending(),
        memory_bytes: backlog.memory_bytes(),
        disk_bytes: backlog.disk_bytes(),
        oldest_pending_ms: backlog.oldest_at().map_or(0, |at| unix_millis().saturating_sub(at)),
        wanted_count: target.demand.asked_count(),
        wanted: sample(target.demand.asked()),
        demand_unknown: if let Knowledge::Unknown(reason) = target.demand.knowledge() {
            Some(reason.clone())
        } else {
            None
        },
        first_value_counts: target.first_values.counts,
        first_value_seconds: target.first_values.total.as_secs_f64(),
        ..outline
    }
}
