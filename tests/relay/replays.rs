//! Current values through restarts, reloads and broken links: none is left stale, and none comes twice.

use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::Publish;
use serde_json::{Value, json};

use crate::support::*;
use crate::values::{becomes, current};

pub async fn delivered(relay: &Relay, count: u64) {
    let is_done = |target: &Value| target["delivered"] == count && target["pending"] == 0;
    relay.reports("all is confirmed", |service| is_done(&service["targets"][0])).await;
}

/// Cuts the link to the target, and waits until the relay is back.
pub async fn reconnect(relay: &Relay, proxy: &Proxy) {
    proxy.set(Fault::Down);
    relay.is_unready("target").await;
    proxy.set(Fault::None);
    relay.is_ready().await;
}

/// A broker queues nothing at QoS 0, so a relay that is away never hears of this.
pub async fn clear_at_qos_0(source: &Broker, name: &str) {
    let removal = Publish { retain: true, ..Publish::new(name, QoS::AtMostOnce, "", None) };
    let mut publisher = source.client().await;
    publisher.mqtt().publish(removal).await.unwrap();
    becomes(source, name, None).await;
}

on_each!(a_value_that_was_cleared_unheard_is_removed: ws, mqtt);
async fn a_value_that_was_cleared_unheard_is_removed(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(kind).await);
    let mut relay = Relay::ready(bridge(source.config(), target.config(), always("?fx//"))).await;
    let mut publisher = source.client().await;
    for name in ["fx/changed", "fx/quiet", "fx/kept"] {
        publisher.retain(name, "1").await;
    }
    publisher.publish("fx/event", "1").await;
    delivered(&relay, 4).await;
    relay.stop().await;
    publisher.retain("fx/changed", "2").await;
    clear_at_qos_0(&source, "fx/changed").await;
    clear_at_qos_0(&source, "fx/quiet").await;
    relay.launch().await;
    becomes(&target, "fx/changed", None).await;
    becomes(&target, "fx/quiet", None).await;
    assert_eq!(current(&target, "fx/kept").await.as_deref(), Some("1"));
    assert_eq!(current(&target, "fx/event").await.is_some(), kind == Kind::Relay, "a stand-in stays");
}

on_each!(an_old_value_does_not_follow_newer_events: ws, mqtt);
async fn an_old_value_does_not_follow_newer_events(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(kind).await);
    let (proxy, through) = target.proxied().await;
    let mut relay = Relay::ready(bridge(source.config(), through, always("?fx//"))).await;
    let (mut client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
    publisher.retain("fx/a", "value").await;
    publisher.publish("fx/a", "1").await;
    delivered(&relay, 2).await;
    reconnect(&relay, &proxy).await;
    relay.stop().await;
    publisher.publish("fx/a", "2").await;
    relay.launch().await;
    relay.reports("the value has come again", |service| service["targets"][0]["received"] == 2).await;
    publisher.publish("fx/a", "3").await;
    client.gets(&["fx/a=value", "fx/a=1", "fx/a=2", "fx/a=3"]).await;
    assert_eq!(current(&target, "fx/a").await.as_deref(), Some("value"), "as at the source");
}

#[tokio::test]
async fn a_target_that_returns_with_an_old_snapshot_is_brought_up_to_date() {
    let (source, mut target) = (Broker::start(Kind::Mqtt).await, Broker::with(Kind::Mqtt, "persistence true").await);
    let relay = Relay::ready(bridge(source.config(), target.config(), always("?fx//"))).await;
    let mut publisher = source.client().await;
    publisher.retain("fx/changed", "1").await;
    publisher.retain("fx/cleared", "1").await;
    delivered(&relay, 2).await;
    target.process.as_ref().unwrap().signal("USR1");
    until("it has saved", async || target.folder.path().join("mosquitto.db").exists(), |saved| *saved).await;
    for (name, value) in [("fx/changed", "2"), ("fx/cleared", ""), ("fx/new", "1")] {
        publisher.retain(name, value).await;
    }
    delivered(&relay, 5).await;
    target.restart().await;
    for (name, value) in [("fx/changed", Some("2")), ("fx/cleared", None), ("fx/new", Some("1"))] {
        becomes(&target, name, value).await;
    }
}

#[tokio::test]
async fn what_a_session_queued_for_two_subscriptions_comes_once() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Nats).await);
    let mut relay = Relay::ready(bridge(source.config(), target.config(), always("fx/a"))).await;
    relay.stop().await;
    // Without its record, the relay does not know of the first subscription until that brings something.
    crate::confirmations::forget_records(&relay);
    relay.configure(bridge(source.config(), target.config(), always("?fx/")));
    relay.launch().await;
    source.holds(&["fx/+/#", "fx/a"]).await;
    relay.stop().await;
    let (mut client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
    for payload in ["1", "1", "2"] {
        publisher.publish("fx/a", payload).await;
    }
    relay.launch().await;
    client.gets(&["fx/a=1", "fx/a=1", "fx/a=2"]).await;
    publisher.publish("fx/a", "3").await;
    client.gets(&["fx/a=3"]).await;
}

on_each!(a_reload_repeats_no_value_and_strands_none: ws, mqtt, nats);
async fn a_reload_repeats_no_value_and_strands_none(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(kind).await);
    let config = |branch, delay: u64| {
        let rules = merged(on_demand(branch), json!({"onDemandPublication": {"releaseDelayMs": delay}}));
        bridge(source.config(), target.config(), rules)
    };
    let (relay, mut publisher) = (Relay::ready(config("fx", 100)).await, source.client().await);
    publisher.retain("fx/a", "value").await;
    let mut client = target.subscriber("fx/a").await;
    client.gets(&["fx/a=value"]).await;
    delivered(&relay, 1).await;
    relay.reload(config("fx", 200)).await;
    relay.reports("demand is known", |service| service["targets"][0]["wanted"] == json!([">fx/a"])).await;
    relay.is_ready().await;
    publisher.publish("fx/a", "1").await;
    client.gets(&["fx/a=1"]).await;
    relay.reload(config("eq", 200)).await;
    source.holds(&[]).await;
    if kind != Kind::Nats {
        client.gets(&["fx/a="]).await;
    }
}

#[tokio::test]
async fn skipping_keeps_the_order_of_a_value_and_an_event() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Mqtt).await);
    let (proxy, through) = target.proxied().await;
    proxy.set(Fault::Down);
    let rules = merged(always("?fx//"), json!({"updateMode": "STREAMING"}));
    let relay = Relay::start(bridge(source.config(), through, rules)).await;
    let (mut client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
    source.holds(&["fx/#"]).await;
    for (count, retain) in [(1, false), (2, true), (3, false)] {
        publisher.try_publish("fx/a", count.to_string().as_bytes(), retain).await.unwrap();
        relay.reports("it is read", |service| service["targets"][0]["received"] == count).await;
    }
    proxy.set(Fault::None);
    client.gets(&["fx/a=2", "fx/a=3"]).await;
}

#[tokio::test]
async fn a_value_that_the_broker_leaves_out_of_a_replay_is_not_taken_for_removed() {
    let stingy = "max_inflight_bytes 1000\nmax_queued_bytes 1000";
    let (source, target) = (Broker::with(Kind::Mqtt, stingy).await, Broker::start(Kind::Relay).await);
    let (proxy, through) = source.proxied().await;
    let mut relay = Relay::ready(bridge(through, target.config(), always("?fx//"))).await;
    let (mut client, mut publisher) = (target.subscriber("fx/#").await, source.client().await);
    for n in 0..30 {
        publisher.retain(&format!("fx/{n}"), "x".repeat(200)).await;
        client.next().await;
    }
    for (gone, restarts) in [("fx/7", false), ("fx/28", true)] {
        if restarts {
            relay.stop().await
        } else {
            proxy.set(Fault::Down)
        }
        until("the relay is away", async || relay.get("/readyz").await.0, |status| *status != 200).await;
        clear_at_qos_0(&source, gone).await;
        if restarts {
            relay.launch().await
        } else {
            proxy.set(Fault::None)
        }
        // A value whose acknowledgement was cut off comes again.
        let removal = until("something is removed", async || client.next().await, |got| got.payload.is_empty()).await;
        assert_eq!(removal.name, gone);
    }
    assert!(source.process.as_ref().unwrap().log().contains("being dropped"));
    for n in (0..30).filter(|n| ![7, 28].contains(n)) {
        assert!(current(&target, &format!("fx/{n}")).await.is_some(), "fx/{n}");
    }
}

on_each!(a_reconnect_leaves_what_somebody_else_has_written_since: ws, mqtt);
async fn a_reconnect_leaves_what_somebody_else_has_written_since(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(kind).await);
    let (proxy, through) = target.proxied().await;
    let relay = Relay::ready(bridge(source.config(), through, always("?fx//"))).await;
    source.client().await.retain("fx/a", "ours").await;
    delivered(&relay, 1).await;
    target.client().await.retain("fx/a", "theirs").await;
    reconnect(&relay, &proxy).await;
    source.client().await.retain("fx/later", "1").await;
    becomes(&target, "fx/later", Some("1")).await;
    assert_eq!(current(&target, "fx/a").await.as_deref(), Some("theirs"));
}

on_each!(topics_that_share_a_path_all_arrive_and_a_reconnect_keeps_the_last: ws, mqtt);
async fn topics_that_share_a_path_all_arrive_and_a_reconnect_keeps_the_last(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(kind).await);
    let (proxy, through) = target.proxied().await;
    let rules = merged(always("?fx//"), json!({"topicMappingFunction": "latest"}));
    let relay = Relay::ready(bridge(source.config(), through, rules)).await;
    let (mut client, mut publisher) = (target.subscriber("latest").await, source.client().await);
    for (name, value) in [("fx/a", "1"), ("fx/b", "1"), ("fx/c", "2"), ("fx/a", "3")] {
        publisher.retain(name, value).await;
    }
    delivered(&relay, 4).await;
    reconnect(&relay, &proxy).await;
    publisher.retain("fx/b", "4").await;
    client.gets(&["latest=1", "latest=1", "latest=2", "latest=3", "latest=4"]).await;
}

#[tokio::test]
async fn a_copy_that_outlasts_its_demand_is_checked_when_it_is_next_wanted() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    let mut config = bridge(source.config(), target.config(), on_demand("fx"));
    config["services"][0]["config"]["framework"] = json!({"topicProperties": {"persistencePolicy": "FULL"}});
    let (relay, mut publisher) = (Relay::ready(config).await, source.client().await);
    publisher.retain("fx/a", "1").await;
    target.subscriber("fx/a").await.gets(&["fx/a=1"]).await;
    relay.reports("it has let go", |service| service["subscriptionCount"] == 0).await;
    publisher.retain("fx/a", "").await;
    target.subscriber("fx/a").await.gets(&["fx/a=1", "fx/a="]).await;
}

#[tokio::test]
async fn a_full_copy_outlasts_a_source_that_restarts_empty_but_not_a_removal() {
    let (mut source, target) = (Broker::start(Kind::Relay).await, Broker::start(Kind::Relay).await);
    let service = |policy: &str| {
        let rules = merged(always("?fx//"), json!({"topicMappingFunction": format!("{policy}/<path(1)>")}));
        merged(
            service(policy, "source", rules),
            json!({"config": {"framework": {"topicProperties": {"persistencePolicy": policy}}}}),
        )
    };
    let (shared, services) = ([shared("source", source.config())], ["FULL", "SERVER"].map(service));
    let mut relay =
        Relay::ready(json!({"diffusion": target.config(), "sharedConfigs": shared, "services": services})).await;
    for (name, stops) in [("a", false), ("b", true)] {
        source.client().await.retain(&format!("fx/{name}"), "1").await;
        for policy in ["FULL", "SERVER"] {
            becomes(&target, &format!("{policy}/{name}"), Some("1")).await;
        }
        if stops {
            relay.stop().await;
        }
        source.restart().await;
        if stops {
            relay.launch().await;
        }
        becomes(&target, &format!("SERVER/{name}"), None).await;
    }
    relay.is_ready().await;
    source.client().await.retain("fx/c", "1").await;
    becomes(&target, "FULL/c", Some("1")).await;
    assert_eq!(command(relay.folder.path(), &["pub", &source.url(), "fx/c", "--remove"]).await.0, 0);
    becomes(&target, "FULL/c", None).await;
    for name in ["FULL/a", "FULL/b"] {
        assert_eq!(current(&target, name).await.as_deref(), Some("1"), "{name}");
    }
}

#[tokio::test]
async fn a_full_series_gains_nothing_from_new_demand_and_goes_on_after_its_source_has_lost_the_value() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    let mut config = bridge(source.config(), target.config(), on_demand("fx"));
    config["services"][0]["config"]["framework"] =
        json!({"topicProperties": {"persistencePolicy": "FULL", "timeSeries": true}});
    let (relay, mut publisher) = (Relay::ready(config).await, source.client().await);
    let mut asker = Ws::connect(&target.url()).await.unwrap();
    publisher.retain("fx/a", "1").await;
    for round in 1..=2 {
        let client = target.subscriber("fx/a").await;
        let has_landed = |target: &Value| target["received"] == round && target["pending"] == 0;
        relay.reports("the value has come", |service| has_landed(&service["targets"][0])).await;
        drop(client);
        relay.reports("it has let go", |service| service["subscriptionCount"] == 0).await;
    }
    assert_eq!(asker.call(json!({"op": "fetch", "selector": "fx/a"})).await.len(), 2, "one event and the answer");
    publisher.retain("fx/a", "").await;
    let _client = target.subscriber("fx/a").await;
    let publish_and_look = async || {
        publisher.publish("fx/a", "2").await;
        current(&target, "fx/a").await
    };
    until("events are kept again", publish_and_look, |value| value.as_deref() == Some("2")).await;
    assert_eq!(asker.call(json!({"op": "remove", "path": "fx/a"})).await[0]["op"], "ok");
}

#[tokio::test]
async fn a_full_copy_follows_the_events_that_were_queued_while_the_relay_was_away() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    let mut config = bridge(source.config(), target.config(), always("?fx//"));
    config["services"][0]["config"]["framework"] = json!({"topicProperties": {"persistencePolicy": "FULL"}});
    let (mut relay, mut publisher) = (Relay::ready(config).await, source.client().await);
    publisher.publish("fx/a", "1").await;
    becomes(&target, "fx/a", Some("1")).await;
    relay.stop().await;
    publisher.publish("fx/a", "2").await;
    relay.launch().await;
    becomes(&target, "fx/a", Some("2")).await;
}
