//! The relay's binary beside its peers, on real servers. `cargo bench --bench whole -- mqtt nats` runs some groups, and
//! `RUNS=1` makes it quicker. Tables go to stdout and progress to stderr.

mod load;
mod own;
mod peers;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/relay/support/mod.rs"]
mod support;
mod watching;
mod wide;

use std::ops::RangeBounds;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

fn runs() -> usize {
    std::env::var("RUNS").map_or(5, |runs| runs.parse().unwrap())
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures the two sides in turn, with fresh processes each time, and gives each figure's medians.
async fn in_turn<const N: usize>(what: &str, mut measure: impl AsyncFnMut(bool) -> [f64; N]) -> [(f64, f64); N] {
    let mut all = Vec::new();
    for run in 1..=runs() {
        eprintln!("{what}: run {run} of {}", runs());
        all.push((measure(false).await, measure(true).await));
    }
    std::array::from_fn(|i| (median(all.iter().map(|run| run.0[i])), median(all.iter().map(|run| run.1[i]))))
}

fn figure(value: f64) -> String {
    format!(
        "{value:.*}",
        if value >= 100.0 {
            0
        } else if value >= 0.1 {
            2
        } else {
            4
        }
    )
}

fn verdict(value: f64, target: impl RangeBounds<f64>) -> String {
    use std::ops::Bound::Included;
    let wanted = match (target.start_bound(), target.end_bound()) {
        (Included(least), _) => format!("≥ {least}"),
        (_, Included(most)) => format!("≤ {most}"),
        _ => return " | ".into(),
    };
    format!("{wanted} | {}", if target.contains(&value) { "met" } else { "**missed**" })
}

/// A row whose target is for the ratio of the relay to the other side.
fn compare(what: &str, (other, relay): (f64, f64), target: impl RangeBounds<f64>) {
    println!(
        "| {what} | {} | {} | {} | {} |",
        figure(other),
        figure(relay),
        figure(relay / other),
        verdict(relay / other, target)
    );
}

/// A row whose target is for the figure itself.
fn state(what: &str, value: f64, target: impl RangeBounds<f64>) {
    println!("| {what} | | {} | | {} |", figure(value), verdict(value, target));
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let groups: [(&str, LocalBoxFuture<()>); 14] = [
        ("mqtt", peers::mqtt().boxed_local()),
        ("nats", peers::nats().boxed_local()),
        ("first-value", peers::first_value().boxed_local()),
        ("websocket", peers::websocket().boxed_local()),
        ("link", peers::link_bytes().boxed_local()),
        ("fanout", own::fanout().boxed_local()),
        ("dead-member", own::dead_member().boxed_local()),
        ("spool", own::spool().boxed_local()),
        ("topics", own::wanted_topics().boxed_local()),
        ("services", own::services().boxed_local()),
        ("signals", wide::signals().boxed_local()),
        ("watching", watching::run().boxed_local()),
        ("pairs", wide::pairs().boxed_local()),
        ("shapes", wide::shapes().boxed_local()),
    ];
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    assert!(
        chosen.iter().all(|name| groups.iter().any(|(known, _)| known == name)),
        "the groups are {:?}",
        groups.map(|(name, _)| name)
    );
    println!("| Work | Other | Relay | Ratio | Target | |\n|---|--:|--:|--:|---|---|");
    for (_, group) in
        groups.into_iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name))
    {
        group.await;
    }
}
