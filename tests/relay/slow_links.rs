//! A link that is slow is not taken for a dead one, whichever way the data goes.

use serde_json::json;

use crate::delivery::{drain, pour, target};
use crate::support::*;

/// Bytes a second. With a heartbeat of 250 ms, each load here takes several times what a silent link is allowed.
const RATE: usize = 60_000;

async fn slow(server: &Broker) -> (Proxy, serde_json::Value) {
    let (proxy, through) = server.proxied().await;
    proxy.set(Fault::Slow(RATE));
    (proxy, merged(through, json!({"heartbeatMs": 250})))
}

on_each!(a_backlog_and_a_large_message_reach_a_target_over_a_slow_link);
async fn a_backlog_and_a_large_message_reach_a_target_over_a_slow_link(kind: Kind) {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::start(kind).await);
    let (_proxy, through) = slow(&server).await;
    let relay = Relay::ready(bridge(source.config(), through, always("?fx//"))).await;
    let mut client = server.subscriber("fx/#").await;
    pour(&source, 1..=200, 1000).await;
    pour(&source, 201..=201, 3 * RATE).await;
    drain(&mut client, 1..=201).await;
    relay.reports("all is confirmed", |service| target(service)["delivered"] == 201).await;
}

on_each!(a_burst_and_a_large_message_come_from_a_source_over_a_slow_link);
async fn a_burst_and_a_large_message_come_from_a_source_over_a_slow_link(kind: Kind) {
    let (source, server) = (Broker::start(kind).await, Broker::start(Kind::Nats).await);
    let (_proxy, through) = slow(&source).await;
    let _relay = Relay::ready(bridge(through, server.config(), always("?fx//"))).await;
    let mut client = server.subscriber("fx/#").await;
    pour(&source, 1..=100, 1000).await;
    pour(&source, 101..=101, 2 * RATE).await;
    assert_eq!(drain(&mut client, 1..=101).await, 0);
}
