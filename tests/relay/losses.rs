//! A Mosquitto at its default limits as the source: what it drops, and what the relay does about that.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use crate::delivery::{drain, pour, pour_values};
use crate::support::*;
use crate::values::becomes;

/// Of 1 KB each, they fill both ends' socket buffers and then the broker's queue of 1,000.
const TOO_MANY: usize = 15_000;

fn kilobyte(number: usize) -> String {
    format!("v{number:0>1000}")
}

#[tokio::test]
async fn dropped_values_are_noticed_and_fetched_again() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    let (proxy, through) = source.proxied().await;
    let relay = Relay::ready(bridge(through, target.config(), always("?fx//"))).await;
    proxy.set(Fault::Frozen);
    pour_values(&source, (0..TOO_MANY).map(|n| (format!("fx/{}", n % 10), kilobyte(n)))).await;
    proxy.set(Fault::None);
    for n in TOO_MANY - 10..TOO_MANY {
        becomes(&target, &format!("fx/{}", n % 10), Some(&kilobyte(n))).await;
    }
    let report = relay.reports("the loss is counted", |service| service["sourceGaps"].as_u64() > Some(0)).await;
    assert!(report["reasons"].to_string().contains("max_queued_messages"), "{report}");
}

/// Nothing follows the dropped messages. A user who may not read the broker's own topics can be shown no witness.
#[tokio::test]
async fn what_a_stall_has_left_in_flight_is_fetched_in_order() {
    for settings in ["", "acl_file acl"] {
        let (mut source, target) = (Broker::stopped(Kind::Mqtt, settings).await, Broker::start(Kind::Redis).await);
        std::fs::write(source.folder.path().join("acl"), "topic readwrite fx/#\n").unwrap();
        source.launch().await;
        let (proxy, through) = source.proxied().await;
        let relay = Relay::ready(bridge(through, target.config(), always("?fx//"))).await;
        let mut client = target.subscriber("fx/#").await;
        proxy.set(Fault::Frozen);
        pour(&source, 1..=TOO_MANY as u32, 1000).await;
        proxy.set(Fault::None);
        assert_eq!(drain(&mut client, 1..=TOO_MANY as u32).await, 0);
        assert!(source.process.as_ref().unwrap().log().contains("being dropped"));
        assert_eq!(relay.services().await[0]["sourceLost"], 0);
    }
}

#[tokio::test]
async fn what_overflows_the_queue_of_a_relay_that_is_away_is_counted() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Redis).await);
    let mut relay = Relay::ready(bridge(source.config(), target.config(), always("?fx//"))).await;
    relay.stop().await;
    pour(&source, 1..=1500, 0).await;
    relay.launch().await;
    relay.delivers(1000).await;
    relay.reports("the rest are counted", |service| service["sourceLost"] == 500).await;
}

#[tokio::test]
async fn a_subscriber_to_one_topic_gets_what_a_wildcards_replay_has_left_out() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    pour_values(&source, (0..TOO_MANY).map(|n| (format!("fx/{n}"), kilobyte(n)))).await;
    let (proxy, through) = source.proxied().await;
    let relay = Relay::ready(bridge(through, target.config(), on_demand("fx"))).await;
    proxy.set(Fault::RepliesHeld);
    let _wide = target.subscriber("fx/#").await;
    source.holds_all_of("fx").await;
    // Mosquitto does one thing at a time, so by this answer the replay is over.
    source.subscriber("other").await;
    proxy.set(Fault::None);
    relay.reports("it knows", |service| service["reasons"].to_string().contains("max_queued_messages")).await;
    assert!(source.process.as_ref().unwrap().log().contains("being dropped"));
    for n in [0, TOO_MANY / 2, TOO_MANY - 1] {
        becomes(&target, &format!("fx/{n}"), Some(&kilobyte(n))).await;
    }
}

#[tokio::test]
async fn many_subscriptions_at_once_overflow_nothing() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    pour_values(&source, (0..TOO_MANY).map(|n| (format!("fx/{n}"), kilobyte(n)))).await;
    let (proxy, through) = source.proxied().await;
    let relay = Relay::ready(bridge(through, target.config(), on_demand("fx"))).await;
    proxy.set(Fault::Delay(Duration::from_millis(10)));
    let mut client = Ws::connect(&target.url()).await.unwrap();
    for n in 0..TOO_MANY {
        client.send(json!({"op": "subscribe", "selector": format!("fx/{n}")})).await.unwrap();
    }
    let mut served = BTreeSet::new();
    while served.len() < TOO_MANY {
        served.extend(client.next().await["path"].as_str().map(String::from));
    }
    let report = relay.reports("all are confirmed", |service| service["subscriptionCount"] == TOO_MANY).await;
    assert_eq!((&report["sourceLost"], &report["sourceReconnects"]), (&json!(0), &json!(0)));
    assert!(!source.process.as_ref().unwrap().log().contains("being dropped"));
}

/// Past the window, the wider subscription's answer overtakes what the session has queued for the narrower ones.
#[tokio::test]
async fn nothing_queued_is_taken_for_a_second_copy_when_demand_has_widened() {
    const COUNT: u32 = 70_000;
    let (source, target) = (Broker::with(Kind::Mqtt, "max_queued_messages 0").await, Broker::start(Kind::Redis).await);
    let mut relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx"))).await;
    let mut client = target.client().await;
    for name in ["fx/0", "fx/1", "fx/2"] {
        client.subscribe(name).await;
    }
    source.holds(&["fx/0", "fx/1", "fx/2"]).await;
    relay.stop().await;
    pour(&source, 1..=COUNT, 0).await;
    let _wider = target.subscriber("fx/#").await;
    relay.launch().await;
    assert_eq!(drain(&mut client, 1..=COUNT).await, 0);
}
