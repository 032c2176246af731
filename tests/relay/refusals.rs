//! What a target will not take: for now, for good, or without saying which.

use reqwest::Method;
use serde_json::{Value, json};

use crate::delivery::{drain, fanout, number, pour, target};
use crate::support::*;

/// A relay from NATS to a RabbitMQ queue with these limits, and no retries to speak of.
async fn into_queue(source: &Broker, rabbit: &Broker, limit: Value, retries: u32) -> Relay {
    let arguments = merged(limit, json!({"x-overflow": "reject-publish"}));
    rabbit.rabbit(Method::PUT, "queues/VHOST/short", json!({"durable": true, "arguments": arguments})).await;
    let member = json!({"name": "m", "sharedConfigName": "rabbit", "queue": "short"});
    let rules =
        merged(always("?fx//"), json!({"fanout": [member], "publicationRetries": retries, "retryIntervalMs": 40}));
    Relay::ready(fanout(source.config(), &[("rabbit", rabbit.config())], rules)).await
}

#[tokio::test]
async fn messages_wait_in_order_for_a_full_queue_and_use_no_retries() {
    let (source, rabbit) = (Broker::start(Kind::Nats).await, Broker::start(Kind::RabbitMq).await);
    let relay = into_queue(&source, &rabbit, json!({"x-max-length": 10}), 1).await;
    let mut client = rabbit.client().await;
    pour(&source, 1..=300, 0).await;
    relay.is_unready("a queue is full").await;
    // That is many times the pause between retries.
    relay.reports("they have waited", |service| target(service)["oldestPendingMs"].as_u64() > Some(1000)).await;
    client.consume("short").await;
    assert_eq!(drain(&mut client, 1..=300).await, 0);
    assert_eq!(relay.delivers(300).await["dropped"], json!({}));
}

#[tokio::test]
async fn messages_wait_in_order_for_a_full_stream_and_use_no_retries() {
    let (source, server) =
        (Broker::start(Kind::Nats).await, Broker::with_stream(json!({"max_msgs": 10, "discard": "new"})).await);
    let rules = merged(always("?fx//"), json!({"publicationRetries": 0, "retryIntervalMs": 20}));
    let relay = Relay::ready(bridge(source.config(), server.config(), rules)).await;
    pour(&source, 1..=30, 0).await;
    for last in [10, 20, 30] {
        relay.reports("the stream is full", |service| target(service)["delivered"] == last).await;
        let stream = async_nats::jetstream::new(async_nats::connect(server.url()).await.unwrap())
            .get_stream("FX")
            .await
            .unwrap();
        for place in last - 9..=last {
            assert_eq!(stream.get_raw_message(place).await.unwrap().payload, place.to_string());
        }
        if last < 30 {
            relay.is_unready("maximum messages exceeded").await;
        }
        stream.purge().await.unwrap();
    }
    assert_eq!(relay.delivers(30).await["dropped"], json!({}));
}

#[tokio::test]
async fn what_is_larger_than_a_whole_queue_or_stream_is_set_aside() {
    let (source, rabbit) = (Broker::start(Kind::Nats).await, Broker::start(Kind::RabbitMq).await);
    let stream = Broker::with_stream(json!({"max_bytes": 2000, "discard": "new"})).await;
    let relays = [
        into_queue(&source, &rabbit, json!({"x-max-length-bytes": 2000}), 2).await,
        Relay::ready(bridge(source.config(), stream.config(), always("?fx//"))).await,
    ];
    let mut client = rabbit.client().await;
    pour(&source, 1..=1, 5000).await;
    for relay in &relays {
        relay.reports("it is set aside", |service| service["setAside"] == 1).await;
    }
    pour(&source, 2..=3, 0).await;
    client.consume("short").await;
    assert_eq!(number(&client.next().await), 2);
    stream.stores(2).await;
}

#[tokio::test]
async fn what_a_stream_can_never_take_is_set_aside_at_once_and_degrades_the_service_until_it_is_dealt_with() {
    let (source, server) = (Broker::start(Kind::Redis).await, Broker::with_stream(json!({"max_msg_size": 1000})).await);
    let rules = merged(always("?fx//"), json!({"retryIntervalMs": 600_000}));
    let relay = Relay::ready(bridge(source.config(), server.config(), rules)).await;
    pour(&source, 1..=2, 2000).await;
    pour(&source, 3..=4, 0).await;
    relay.delivers(2).await;
    relay.reports("it is degraded", |service| service["state"] == "degraded" && service["setAside"] == 2).await;
    let listed = relay.ask(&["set-aside", "list"]).await;
    assert!(listed.contains("default:2") && listed.contains("exceeds maximum"), "{listed}");
    server.jetstream("STREAM.UPDATE.FX", json!({"name": "FX", "subjects": ["fx.>"]})).await;
    let mut client = server.subscriber("fx/#").await;
    relay.ask(&["set-aside", "discard", "s", "default:1"]).await;
    relay.ask(&["set-aside", "resend", "s"]).await;
    assert_eq!(number(&client.next().await), 2);
    relay.reports("nothing is left aside", |service| service["state"] == "streaming").await;
}

#[tokio::test]
async fn a_message_past_a_limit_that_is_announced_late_or_never_repeats_no_other() {
    let account = "accounts { A { limits { max_payload: 2000 }, users: [{user: u, password: p}] } }\nno_auth_user: u";
    for (server, size) in [(Broker::newer(account).await, 3000), (Broker::start(Kind::RabbitMq).await, 1_600_000)] {
        let (source, (proxy, through)) = (Broker::start(Kind::Redis).await, server.proxied().await);
        proxy.set(Fault::Down);
        let relay = Relay::start(bridge(source.config(), through, always("?fx//"))).await;
        source.holds_all_of("fx").await;
        let mut client = server.subscriber("fx/#").await;
        pour(&source, 1..=100, 0).await;
        pour(&source, 0..=0, size).await;
        pour(&source, 101..=200, 0).await;
        relay.reports("all wait", |service| target(service)["pending"] == 201).await;
        proxy.set(Fault::None);
        assert_eq!(drain(&mut client, 1..=200).await, 0);
        relay.reports("it is set aside", |service| service["setAside"] == 1).await;
    }
}

#[tokio::test]
async fn a_topic_that_the_broker_hangs_up_over_is_set_aside_and_the_rest_flow() {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Mqtt).await);
    let odd = OddBroker::start(&server, Habit::HangsUpOver("fx/0")).await;
    let relay = Relay::ready(bridge(source.config(), odd.config.clone(), always("?fx//"))).await;
    let mut client = server.subscriber("fx/1").await;
    pour(&source, 1..=300, 0).await;
    let target = relay.delivers(200).await;
    assert_eq!(target["dropped"], json!({"refused": 100}));
    assert!(target["reconnects"].as_u64() < Some(20), "{target}");
    let mut got = vec![number(&client.next().await)];
    while got.last() != Some(&298) {
        got.push(number(&client.next().await));
    }
    assert!(got.len() < 110, "{got:?}");
    got.dedup();
    assert_eq!(got, Vec::from_iter((1..=298).step_by(3)));
    assert!(relay.ask(&["set-aside", "list"]).await.contains("the link ends whenever it is sent"));
}

#[tokio::test]
async fn an_exchange_that_is_not_of_topics_is_refused_by_name() {
    let (rabbit, other) = (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Nats).await);
    rabbit.rabbit(Method::PUT, "exchanges/VHOST/orders", json!({"type": "direct", "durable": true})).await;
    let named = merged(rabbit.config(), json!({"exchange": "orders"}));
    let without_api = merged(named.clone(), json!({"demand": null}));
    for (source, target) in [(named, other.config()), (other.config(), without_api)] {
        let relay = Relay::start(bridge(source, target, always("?fx//"))).await;
        relay.is_unready("the exchange `orders` is of the type `direct`").await;
    }
    let relay =
        Relay::new(bridge(merged(rabbit.config(), json!({"exchange": "amq.fanout"})), other.config(), always("a")));
    assert!(command(relay.folder.path(), &["check"]).await.2.contains("`amq.fanout` is not a topic exchange"));
}

#[tokio::test]
async fn a_refused_value_does_not_end_up_over_a_newer_one() {
    let (source, server) = (Broker::start(Kind::Relay).await, Broker::start(Kind::Mqtt).await);
    let (proxy, through) = server.proxied().await;
    let rules = merged(always("?fx//"), json!({"retryIntervalMs": 20}));
    let relay = Relay::ready(bridge(source.config(), through, rules)).await;
    let (mut client, mut publisher) = (server.subscriber("fx/#").await, source.client().await);
    publisher.retain("fx/a", "0").await;
    relay.reports("the link is quiet", |service| target(service)["delivered"] == 1).await;
    proxy.set(Fault::RepliesHeld);
    publisher.retain("fx/a", "1").await;
    publisher.retain("fx/a", "2").await;
    client.gets(&["fx/a=0", "fx/a=1", "fx/a=2"]).await;
    proxy.set(Fault::RefuseOneAck);
    client.gets(&["fx/a=1", "fx/a=2"]).await;
    relay.reports("each counts once", |service| target(service)["delivered"] == 3).await;
}

#[tokio::test]
async fn a_publish_that_is_denied_is_set_aside_at_once_and_survives_a_restart() {
    let cases = [
        (
            Kind::Relay,
            r#"{"users": [{"principal": "u", "password": "p", "write": ["fx/1"]}]}"#,
            json!({"principal": "u", "password": "p"}),
        ),
        (Kind::Mqtt, "acl_file acl", json!({})),
        (
            Kind::Nats,
            r#"no_auth_user: u, authorization { users: [{user: u, password: p, permissions: {publish: ["fx.1"]}}] }"#,
            json!({}),
        ),
        (Kind::Redis, "user default on nopass resetchannels &fx/1 +@all", json!({})),
    ];
    for (kind, settings, login) in cases {
        let (source, mut server) = (Broker::start(Kind::Nats).await, Broker::stopped(kind, settings).await);
        std::fs::write(server.folder.path().join("acl"), "topic readwrite fx/1\n").unwrap();
        server.launch().await;
        let mut relay = Relay::ready(bridge(source.config(), merged(server.config(), login), always("?fx//"))).await;
        pour(&source, 1..=30, 0).await;
        relay
            .reports("each is settled", |service| {
                target(service)["delivered"] == 10 && target(service)["dropped"]["refused"] == 20
            })
            .await;
        relay.stop().await;
        relay.launch().await;
        relay
            .reports("they are still there", |service| service["setAside"] == 20 && service["state"] == "degraded")
            .await;
    }
}
