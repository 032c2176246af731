//! Fanout, acknowledgements, the backlog and its spool.

use std::ops::RangeInclusive;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use topic_relay::connector::{Dial, Endpoint, Publisher};
use topic_relay::topic::{Action, Filter, Message};

use crate::support::*;

/// Publishes numbered messages quickly, each padded to `size`, on `fx/0` to `fx/2` in turn.
pub async fn pour(server: &Broker, numbers: RangeInclusive<u32>, size: usize) {
    let padding = " ".repeat(size);
    let event = |n| (format!("fx/{}", n % 3), Message::new(Action::Event, format!("{n}{padding}")));
    publish_all(server, numbers.map(event)).await;
}

pub async fn pour_values(server: &Broker, values: impl Iterator<Item = (String, String)>) {
    publish_all(server, values.map(|(name, value)| (name, Message::new(Action::Set, value)))).await;
}

async fn publish_all(server: &Broker, messages: impl Iterator<Item = (String, Message)>) {
    let dial = Dial::client(Endpoint::parse(&server.url()).unwrap());
    Publisher::connect(dial, Filter::branch("fx")).await.unwrap().publish(messages).await.unwrap();
}

pub fn number(got: &Got) -> u32 {
    std::str::from_utf8(got.payload[..got.payload.len().min(10)].trim_ascii()).unwrap().parse().unwrap()
}

/// Reads until every number has come, checks that first arrivals are in order, and returns how many were repeats.
pub async fn drain(client: &mut Client, numbers: RangeInclusive<u32>) -> usize {
    let mut repeats = 0;
    for expected in numbers {
        loop {
            match number(&client.next().await) {
                earlier if earlier < expected => repeats += 1,
                got => break assert_eq!(got, expected),
            }
        }
    }
    repeats
}

pub fn fanout(source: Value, targets: &[(&str, Value)], application: Value) -> Value {
    let members: Vec<Value> = targets.iter().map(|(name, _)| json!({"name": name, "sharedConfigName": name})).collect();
    let servers: Vec<Value> =
        targets.iter().cloned().chain([("source", source)]).map(|(name, server)| shared(name, server)).collect();
    json!({"diffusion": {"listen": "127.0.0.1:0"}, "sharedConfigs": servers, "services": [service("s", "source", merged(json!({"fanout": members}), application))]})
}

pub fn target(service: &Value) -> &Value {
    &service["targets"][0]
}

/// A relay from `source` to a NATS server that it cannot reach yet, and a subscriber there.
pub async fn behind_an_outage(source: &Broker, application: Value, prelude: &str) -> (Relay, Proxy, Client, Broker) {
    let server = Broker::start(Kind::Nats).await;
    let (proxy, through) = server.proxied().await;
    proxy.set(Fault::Down);
    let mut relay = Relay::new(bridge(source.config(), through, merged(always("?fx//"), application)));
    relay.prelude = prelude.into();
    relay.launch().await;
    relay.reports("it is subscribed", |service| service["subscriptionCount"].as_u64() > Some(0)).await;
    (relay, proxy, server.subscriber("fx/#").await, server)
}

#[tokio::test]
async fn one_queue_fans_out_to_five() {
    let rabbit = Broker::start(Kind::RabbitMq).await;
    rabbit.rabbit(Method::PUT, "queues/VHOST/in", json!({"durable": true})).await;
    rabbit.rabbit(Method::POST, "bindings/VHOST/e/amq.topic/q/in", json!({"routing_key": "#"})).await;
    rabbit
        .rabbit(Method::PUT, "queues/VHOST/out.0", json!({"durable": false, "arguments": {"x-max-length": 5000}}))
        .await;
    let members: Vec<Value> = (0..5)
        .map(|n| json!({"name": format!("m{n}"), "sharedConfigName": "source", "queue": format!("out.{n}")}))
        .collect();
    let relay = Relay::ready(fanout(rabbit.config(), &[], json!({"sourceQueue": "in", "fanout": members}))).await;
    // What was unroutable for a moment is not lost.
    rabbit.rabbit(Method::DELETE, "queues/VHOST/out.4", Value::Null).await;
    pour(&rabbit, 1..=300, 0).await;
    let service = relay
        .reports("all five have it all", |service| {
            service["targets"].as_array().unwrap().iter().all(|target| target["delivered"] == 300)
        })
        .await;
    assert_eq!(service["messagesIn"], 300);
    for n in 0..5 {
        let mut client = rabbit.client().await;
        client.consume(&format!("out.{n}")).await;
        assert_eq!(drain(&mut client, 1..=300).await, 0);
        assert_eq!(rabbit.rabbit(Method::GET, &format!("queues/VHOST/out.{n}"), Value::Null).await["durable"], n > 0);
    }
}

#[tokio::test]
async fn one_source_is_read_once_for_a_target_of_each_kind_and_each_gets_what_it_wants() {
    let (source, servers) =
        (Broker::start(Kind::Mqtt).await, futures::future::join_all(Kind::ALL.map(Broker::start)).await);
    let targets: Vec<_> = servers.iter().map(|server| (server.kind.profile().name, server.config())).collect();
    let relay = Relay::ready(fanout(source.config(), &targets, on_demand("fx"))).await;
    let mut clients = futures::future::join_all(servers.iter().map(|server| server.subscriber("fx/all"))).await;
    clients[1].subscribe("fx/one").await;
    let wanted = |service: &Value| {
        service["targets"].as_array().unwrap().iter().map(|target| target["wantedCount"].clone()).collect::<Value>()
    };
    relay
        .reports("all demand is known", |service| {
            wanted(service) == json!([1, 2, 1, 1, 1]) && service["subscriptionCount"] == 2
        })
        .await;
    let mut publisher = source.client().await;
    publisher.publish("fx/one", "1").await;
    publisher.publish("fx/all", "2").await;
    clients[1].gets(&["fx/one=1"]).await;
    for client in &mut clients {
        client.gets(&["fx/all=2"]).await;
    }
    let service = relay.services().await.remove(0);
    assert_eq!((&service["messagesIn"], &target(&service)["filtered"]), (&json!(2), &json!(1)));
}

#[tokio::test]
async fn a_member_that_is_down_from_the_start_delays_no_release() {
    let (source, up, down) =
        (Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await, Broker::stopped(Kind::Relay, "").await);
    let _relay =
        Relay::start(fanout(source.config(), &[("up", up.config()), ("down", down.config())], on_demand("fx"))).await;
    let client = up.subscriber("fx/a").await;
    source.holds(&["fx/a"]).await;
    drop(client);
    source.holds(&[]).await;
}

on_each!(nothing_is_acknowledged_before_the_target_confirms: mqtt, nats, rabbitmq);
async fn nothing_is_acknowledged_before_the_target_confirms(kind: Kind) {
    let (source, stream) = if kind == Kind::Nats {
        (Broker::with_stream(json!({})).await, json!("FX"))
    } else {
        (Broker::start(kind).await, Value::Null)
    };
    let server = Broker::start(Kind::Mqtt).await;
    let (proxy, through) = server.proxied().await;
    let mut relay = Relay::ready(bridge(
        source.config(),
        through,
        merged(always("?fx//"), json!({"sourceStream": stream, "maxDiskBytes": 0})),
    ))
    .await;
    let mut client = server.subscriber("fx/#").await;
    pour(&source, 1..=500, 0).await;
    assert_eq!(drain(&mut client, 1..=500).await, 0);
    relay.reports("all are confirmed", |service| target(service)["delivered"] == 500).await;
    proxy.set(Fault::RepliesHeld);
    pour(&source, 501..=1000, 0).await;
    relay.reports("all are pending", |service| target(service)["pending"] == 500).await;
    relay.kill();
    proxy.set(Fault::None);
    pour(&source, 1001..=1100, 0).await;
    relay.launch().await;
    assert!(drain(&mut client, 501..=1100).await <= 20, "only Mosquitto's window of 20 was in flight");
}

#[tokio::test]
async fn a_full_backlog_drops_its_oldest_when_told_to() {
    for disk in [0, 300_000] {
        let source = Broker::start(Kind::Mqtt).await;
        let (relay, proxy, mut client, _server) = behind_an_outage(
            &source,
            json!({"maxMemoryBytes": 100_000, "maxDiskBytes": disk, "whenFull": "dropOldest"}),
            "",
        )
        .await;
        pour(&source, 1..=5000, 1000).await;
        relay
            .reports("all are read, and few kept", |service| {
                target(service)["received"] == 5000 && target(service)["pending"].as_u64() < Some(500)
            })
            .await;
        proxy.set(Fault::None);
        let mut arrived = Vec::new();
        while arrived.last() != Some(&5000) {
            arrived.push(number(&client.next().await));
        }
        assert!(arrived[0] > 4000 && arrived.is_sorted_by(|a, b| a < b), "{arrived:?}");
        assert_eq!(target(&relay.services().await[0])["dropped"], json!({"overflow": 5000 - arrived.len()}));
        assert!(relay.log().lines().count() < 20, "{}", relay.log());
    }
}

#[tokio::test]
async fn backlogs_drain_both_ways_through_a_small_window_and_a_lost_acknowledgement() {
    let (far, near) = (
        Broker::with(Kind::Mqtt, "max_inflight_messages 5").await,
        Broker::with(Kind::Mqtt, "max_inflight_messages 5").await,
    );
    let (to_far, to_near) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Nats).await);
    let ((far_proxy, far_config), (near_proxy, near_config)) = (far.proxied().await, near.proxied().await);
    let member = |name| json!({"diffusionTopicSelector": "?fx//", "fanout": [{"name": "m", "sharedConfigName": name}]});
    let servers = [
        shared("far", merged(far_config, json!({"heartbeatMs": 3000}))),
        shared("near", near_config),
        shared("a", to_far.config()),
        shared("b", to_near.config()),
    ];
    let relay = Relay::ready(json!({"diffusion": {"listen": "127.0.0.1:0"}, "sharedConfigs": servers, "services": [service("s", "a", member("far")), service("t", "b", member("near"))]})).await;
    let (mut there, mut here) = (far.subscriber("fx/#").await, near.subscriber("fx/#").await);
    [&far_proxy, &near_proxy].iter().for_each(|proxy| proxy.set(Fault::Down));
    futures::join!(pour(&to_far, 1..=10_000, 0), pour(&to_near, 1..=10_000, 0));
    until(
        "all wait",
        async || relay.services().await,
        |services| services.iter().all(|service| target(service)["pending"] == 10_000),
    )
    .await;
    far_proxy.set(Fault::LoseOneAck);
    near_proxy.set(Fault::None);
    let repeats = futures::join!(drain(&mut there, 1..=10_000), drain(&mut here, 1..=10_000));
    assert!(far_proxy.fault() == Fault::None && repeats.0 <= 5 && repeats.1 == 0, "{repeats:?}");
}

#[tokio::test]
async fn memory_levels_off_when_the_target_stops_reading() {
    let (source, server) = (Broker::start(Kind::Redis).await, Broker::start(Kind::Redis).await);
    let (proxy, through) = server.proxied().await;
    let limits = json!({"maxMemoryBytes": 8 << 20, "maxDiskBytes": 16 << 20});
    let relay = Relay::ready(bridge(
        source.config(),
        merged(through, json!({"heartbeatMs": 60_000})),
        merged(always("?fx//"), limits),
    ))
    .await;
    proxy.set(Fault::Frozen);
    pour(&source, 1..=2048, 1 << 20).await;
    relay.is_unready("blocked by target `default`: its backlog is full").await;
    assert!(relay.process().memory("VmHWM") < 8.0 + 64.0, "{} MiB", relay.process().memory("VmHWM"));
}

#[tokio::test]
async fn a_memory_alarm_is_reported_as_the_reason_for_being_blocked() {
    let (source, node) = (Broker::start(Kind::Nats).await, Node::with("vm_memory_high_watermark.absolute = 1MB").await);
    let relay = Relay::ready(bridge(
        source.config(),
        json!({"url": format!("amqp://127.0.0.1:{}", node.port)}),
        always("?fx//"),
    ))
    .await;
    pour(&source, 1..=100, 0).await;
    relay.is_unready("RabbitMQ has stopped reading: low on memory").await;
    assert_eq!(target(&relay.services().await[0])["pending"], 100);
    node.stop().await;
}

#[tokio::test]
async fn a_frozen_member_holds_up_nobody_and_catches_up_in_order() {
    let (source, servers) =
        (Broker::start(Kind::RabbitMq).await, futures::future::join_all([Kind::Nats; 3].map(Broker::start)).await);
    let (proxy, through) = servers[2].proxied().await;
    let targets = [
        ("a", servers[0].config()),
        ("b", servers[1].config()),
        ("c", merged(through, json!({"heartbeatMs": 60_000}))),
    ];
    let relay = Relay::ready(fanout(source.config(), &targets, always("?fx//"))).await;
    let mut clients = futures::future::join_all(servers.iter().map(|server| server.subscriber("fx/#"))).await;
    proxy.set(Fault::Frozen);
    // More than the source sends without being acknowledged.
    pour(&source, 1..=20_000, 0).await;
    for client in &mut clients[..2] {
        assert_eq!(drain(client, 1..=20_000).await, 0);
    }
    assert!(relay.services().await[0]["targets"][2]["diskBytes"].as_u64() > Some(0));
    proxy.set(Fault::None);
    assert_eq!(drain(&mut clients[2], 1..=20_000).await, 0);
    relay.reports("the spool is empty", |service| service["targets"][2]["diskBytes"] == 0).await;
}

on_each!(order_holds_when_the_link_to_the_target_is_cut);
async fn order_holds_when_the_link_to_the_target_is_cut(kind: Kind) {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::start(kind).await);
    let (proxy, through) = server.proxied().await;
    let _relay = Relay::ready(bridge(source.config(), through, always("?fx//"))).await;
    let mut client = server.subscriber("fx/#").await;
    for (sent, read) in [(1..=2000, 1..=100), (2001..=5000, 101..=2100)] {
        pour(&source, sent, 0).await;
        drain(&mut client, read).await;
        proxy.cut();
    }
    drain(&mut client, 2101..=5000).await;
}

#[tokio::test]
async fn a_target_that_is_behind_skips_to_the_newest_only_when_told_to() {
    for (mode, expected) in [
        ("SIMPLE_SYNC", &["fx/a=1", "fx/a=2", "fx/b=2", "fx/b=", "fx/end=."][..]),
        ("STREAMING", &["fx/a=2", "fx/b=", "fx/end=."]),
    ] {
        let (source, server) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Mqtt).await);
        let (proxy, through) = server.proxied().await;
        proxy.set(Fault::Down);
        let relay =
            Relay::start(bridge(source.config(), through, merged(always("?fx//"), json!({"updateMode": mode})))).await;
        let (mut client, mut publisher) = (server.subscriber("fx/#").await, source.client().await);
        source.holds(&["fx/#"]).await;
        for (name, value) in [("fx/a", "1"), ("fx/a", "2"), ("fx/b", "2"), ("fx/b", ""), ("fx/end", ".")] {
            publisher.retain(name, value).await;
        }
        relay.reports("all are read", |service| target(service)["received"] == 5).await;
        proxy.set(Fault::None);
        client.gets(expected).await;
    }
}

#[tokio::test]
async fn twenty_kills_under_load_with_a_member_down_lose_nothing() {
    // More than the default queue holds can be published while the relay is dead.
    let source = Broker::with(Kind::Mqtt, "max_queued_messages 100000").await;
    let (up, down) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Nats).await);
    let (proxy, through) = down.proxied().await;
    proxy.set(Fault::Down);
    let mut relay = Relay::start(fanout(
        source.config(),
        &[("up", up.config()), ("down", through)],
        merged(always("?fx//"), json!({"maxMemoryBytes": 20_000})),
    ))
    .await;
    source.holds(&["fx/#"]).await;
    let (mut early, mut late) = (up.subscriber("fx/#").await, down.subscriber("fx/#").await);
    let (mut random, mut sent) = (fastrand::Rng::with_seed(17), 0);
    for _ in 0..20 {
        let (count, moment) = (random.u32(200..600), Duration::from_millis(random.u64(..150)));
        let killing = async {
            tokio::time::sleep(moment).await;
            relay.kill();
        };
        futures::join!(pour(&source, sent + 1..=sent + count, 100), killing);
        sent += count;
        relay.launch().await;
    }
    drain(&mut early, 1..=sent).await;
    assert!(
        relay.reports("it has opened", |service| service["sourceConnected"] == true).await["targets"][1]["diskBytes"]
            != 0
    );
    proxy.set(Fault::None);
    drain(&mut late, 1..=sent).await;
}

#[tokio::test]
async fn correcting_a_dead_targets_address_loses_nothing() {
    let source = Broker::start(Kind::Mqtt).await;
    let (relay, _proxy, mut client, server) = behind_an_outage(&source, json!({"maxDiskBytes": 0}), "").await;
    pour(&source, 1..=5, 0).await;
    relay.reports("all are pending", |service| target(service)["pending"] == 5).await;
    relay.reload(bridge(source.config(), server.config(), always("?fx//"))).await;
    drain(&mut client, 1..=5).await;
}

#[tokio::test]
async fn a_member_comes_and_goes_under_load_with_no_gap_for_the_others() {
    let (source, steady, guest) =
        (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Nats).await, Broker::start(Kind::Redis).await);
    let targets = [("steady", steady.config()), ("guest", guest.config())];
    let config = |count: usize| fanout(source.config(), &targets[..count], always("?fx//"));
    let relay = Relay::ready(config(1)).await;
    let (mut client, mut visitor) = (steady.subscriber("fx/#").await, guest.subscriber("fx/#").await);
    futures::join!(pour(&source, 1..=3000, 0), relay.reload(config(2)));
    relay.reports("the guest has joined", |service| service["targets"][1]["connected"] == true).await;
    futures::join!(pour(&source, 3001..=6000, 0), async {
        (drain(&mut visitor, 3001..=3010).await, relay.reload(config(1)).await)
    });
    assert_eq!(drain(&mut client, 1..=6000).await, 0);
    let service = relay.reports("the guest has left", |service| service["targets"][1].is_null()).await;
    assert_eq!((&service["sourceReconnects"], &target(&service)["reconnects"]), (&json!(0), &json!(0)));
}

#[tokio::test]
async fn a_source_that_would_lose_messages_is_refused_by_name() {
    let rabbit = Broker::start(Kind::RabbitMq).await;
    let work = Broker::with_stream(json!({"retention": "workqueue"})).await;
    for kind in ["stream", "quorum"] {
        rabbit
            .rabbit(
                Method::PUT,
                &format!("queues/VHOST/{kind}"),
                json!({"durable": true, "arguments": {"x-queue-type": kind}}),
            )
            .await;
    }
    let part_of_stream = |selector| merged(always(selector), json!({"sourceStream": "FX"}));
    let cases = [
        (&rabbit, json!({"sourceQueue": "stream"}), Some("`stream` is a stream")),
        (&rabbit, json!({"sourceQueue": "quorum"}), None),
        (&work, part_of_stream("?fx/a//"), Some("it is a work queue")),
        (&work, part_of_stream("?fx//"), None),
    ];
    for (source, application, refusal) in cases {
        let relay = Relay::start(bridge(source.config(), json!({"listen": "127.0.0.1:0"}), application)).await;
        match refusal {
            Some(cause) => relay.is_unready(cause).await,
            None => relay.is_ready().await,
        }
    }
}
