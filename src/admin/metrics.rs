//! The services' reports in Prometheus's text format. No label ever holds a topic.

use std::fmt::Display;

use crate::service::{FIRST_VALUE_BUCKETS, ServiceReport, State, TargetReport};

/// A name, its help, and how to read its value. A name that ends in `_total` is a counter.
type Metric<R> = (&'static str, &'static str, fn(&R) -> f64);

const OF_SERVICES: [Metric<ServiceReport>; 13] = [
    ("service_ready", "Whether the service can deliver, or is not meant to.", |s| f64::from(s.state != State::Down)),
    ("service_degraded", "Whether it delivers only in part.", |s| f64::from(s.state == State::Degraded)),
    ("service_running", "Whether it is meant to run on this relay.", |s| {
        f64::from(!matches!(s.state, State::Paused | State::Standby))
    }),
    ("source_connected", "Whether the link to the source is up.", |s| s.source_connected.into()),
    ("source_reconnects_total", "Connections to the source after the first.", |s| s.source_reconnects as f64),
    ("source_lost_total", "Messages that the source is known to have dropped.", |s| s.source_lost as f64),
    ("source_gaps_total", "Times that the source dropped messages or lost the session.", |s| s.source_gaps as f64),
    ("messages_in_total", "Messages read from the source.", |s| s.messages_in as f64),
    ("bytes_in_total", "Payload bytes read from the source.", |s| s.bytes_in as f64),
    ("upstream_subscriptions", "Subscriptions that the source has confirmed.", |s| s.subscription_count as f64),
    ("held_records", "Records that wait for a schema.", |s| s.held as f64),
    ("schema_drift_fields", "Fields that their table's schema lacks, up to 100.", |s| s.drift.len() as f64),
    ("set_aside_messages", "Messages that are set aside.", |s| s.set_aside as f64),
];

const OF_TARGETS: [Metric<TargetReport>; 13] = [
    ("target_connected", "Whether the link to the target is up.", |t| t.connected.into()),
    ("target_blocked", "Whether the target takes nothing, or holds up the source.", |t| t.blocked.is_some().into()),
    ("target_reconnects_total", "Connections to the target after the first.", |t| t.reconnects as f64),
    ("received_total", "Messages for the target: delivered, filtered, dropped or pending.", |t| {
        t.counters.received as f64
    }),
    ("delivered_total", "Messages that the target has confirmed.", |t| t.counters.delivered as f64),
    ("bytes_out_total", "Payload bytes that the target has confirmed.", |t| t.counters.delivered_bytes as f64),
    ("filtered_total", "Messages that were not for the target.", |t| t.counters.filtered as f64),
    ("pending_messages", "Messages in the backlog.", |t| t.pending as f64),
    ("backlog_memory_bytes", "The backlog's size in memory.", |t| t.memory_bytes as f64),
    ("backlog_disk_bytes", "The backlog's size on disk.", |t| t.disk_bytes as f64),
    ("backlog_age_seconds", "The age of the oldest pending message.", |t| t.oldest_pending_ms as f64 / 1000.0),
    ("wanted_patterns", "Distinct subscriptions that are demand.", |t| t.wanted_count as f64),
    ("demand_unknown", "Whether the target may have subscribers that cannot be named.", |t| {
        t.demand_unknown.is_some().into()
    }),
];

struct Exposition(String);

impl Exposition {
    fn family(&mut self, name: &str, help: &str, kind: Option<&str>) {
        let kind = kind.unwrap_or(if name.ends_with("_total") { "counter" } else { "gauge" });
        self.0 += &format!("# HELP topic_relay_{name} {help}\n# TYPE topic_relay_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        self.0 += &format!("topic_relay_{name}{{{labels}}} {value}\n");
    }
}

/// Names hold no control characters, so JSON's quoting is also Prometheus's.
fn label(name: &str, value: &str) -> String {
    format!("{name}={}", serde_json::Value::from(value))
}

pub(super) fn encode(reports: &[ServiceReport]) -> String {
    let services: Vec<_> = reports.iter().map(|report| (label("service", &report.name), report)).collect();
    let targets = services.iter().flat_map(|(labels, report)| {
        report.targets.iter().map(move |target| (format!("{labels},{}", label("target", &target.name)), target))
    });
    let targets: Vec<_> = targets.collect();
    let mut out = Exposition(String::new());
    for (name, help, read) in OF_SERVICES {
        out.family(name, help, None);
        for (labels, report) in services.iter() {
            out.sample(name, labels, read(report));
        }
    }
    for (name, help, read) in OF_TARGETS {
        out.family(name, help, None);
        for (labels, report) in targets.iter() {
            out.sample(name, labels, read(report));
        }
    }
    out.family("dropped_total", "Messages that the target will not get, by reason.", None);
    for (labels, report) in &targets {
        for (reason, count) in &report.counters.dropped {
            out.sample("dropped_total", &format!("{labels},{}", label("reason", &reason.name())), count);
        }
    }
    out.family("first_value_seconds", "The time from new demand to its first value.", Some("histogram"));
    for (labels, report) in targets.iter().filter(|(_, report)| report.trigger.is_some()) {
        let mut count = 0;
        for (bound, in_bucket) in
            FIRST_VALUE_BUCKETS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(report.first_value_counts)
        {
            count += in_bucket;
            out.sample("first_value_seconds_bucket", &format!("{labels},{}", label("le", &bound)), count);
        }
        out.sample("first_value_seconds_sum", labels, report.first_value_seconds);
        out.sample("first_value_seconds_count", labels, count);
    }
    out.0
}
