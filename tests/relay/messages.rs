//! Names, sizes and properties on their way between kinds.

use std::time::Duration;

use lapin::types::{AMQPValue, FieldTable};
use reqwest::Method;
use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::{Publish, PublishProperties};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn mqtt_to_mqtt_keeps_empty_levels_and_the_publishers_flags() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Mqtt).await);
    let rules = json!({"onDemandPublication": {"triggerTopicBranch": "dst"}, "topicMappingFunction": "dst/<path(1)>"});
    let mut config = bridge(
        source.config(),
        target.config(),
        merged(rules, json!({"onDemandPublication": {"sourceTopicBranch": "src"}})),
    );
    config["services"].as_array_mut().unwrap().push(service(
        "root",
        "source",
        merged(always("src"), json!({"topicMappingFunction": "dst"})),
    ));
    let _relay = Relay::ready(config).await;
    let (mut client, mut publisher) = (target.subscriber("dst/#").await, source.client().await);
    source.holds(&["src", "src/+/#"]).await;
    publisher.publish("src", "0").await;
    client.gets(&["dst=0"]).await;
    for name in ["srcx/a", "src/", "src//a", "src/a/"] {
        publisher.publish(name, "1").await;
    }
    client.gets(&["dst/=1", "dst//a=1", "dst/a/=1"]).await;
    for (qos, retain) in [(QoS::AtMostOnce, true), (QoS::AtLeastOnce, false)] {
        publisher.mqtt().publish(Publish { retain, ..Publish::new("src/flags", qos, "1", None) }).await.unwrap();
        let got = client.mqtt().next().await.unwrap();
        assert_eq!((got.qos, got.retain), (qos, retain));
    }
}

on_each!(escaped_names_stay_distinct_and_come_back_as_they_were: nats, rabbitmq);
async fn escaped_names_stay_distinct_and_come_back_as_they_were(kind: Kind) {
    let (source, middle, end) =
        (Broker::start(Kind::Relay).await, Broker::start(kind).await, Broker::start(Kind::Relay).await);
    let _there = Relay::ready(bridge(source.config(), middle.config(), on_demand("/"))).await;
    let _back = Relay::ready(bridge(middle.config(), end.config(), on_demand("/"))).await;
    let mut publisher = source.client().await;
    let names = ["a.b/c", "a/b/c", "a%2Eb/c", "a/*/c", "a/>", "a b/#x"];
    for name in names {
        publisher.retain(name, name).await;
    }
    let mut escaped = middle.subscriber("a%2Eb/c").await;
    escaped.gets(&["a%2Eb/c=a.b/c"]).await;
    source.holds(&["a.b/c"]).await;
    escaped.leave().await;
    source.holds(&[]).await;
    for name in names {
        end.subscriber(name).await.gets(&[&format!("{name}={name}")]).await;
    }
}

on_each!(an_awkward_name_from_redis_never_takes_the_link_down);
async fn an_awkward_name_from_redis_never_takes_the_link_down(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Redis).await, Broker::start(kind).await);
    let relay = Relay::ready(bridge(source.config(), target.config(), always("?fx//"))).await;
    let mut client = target.subscriber("fx/plain").await;
    let mut publisher = redis::Client::open(source.url()).unwrap().get_connection().unwrap();
    let levels: [&[u8]; 11] =
        [b"a\r\nb", b"\xFF", b"+", b"#", b"*", b">", &[b'x'; 300], b"a b", b"\0", &[b'/'; 220], &[b'y'; 5000]];
    for (n, level) in levels.iter().enumerate() {
        for (channel, payload) in [([b"fx/", *level].concat(), 0), (b"fx/plain".into(), n)] {
            redis::cmd("PUBLISH").arg(channel).arg(payload).exec(&mut publisher).unwrap();
        }
        client.gets(&[&format!("fx/plain={n}")]).await;
    }
    let target = relay
        .reports("all are accounted for", |service| {
            service["targets"][0]["received"] == 22 && service["targets"][0]["pending"] == 0
        })
        .await["targets"][0]
        .take();
    let taken = target["delivered"].as_u64().unwrap() + target["dropped"]["unrouted"].as_u64().unwrap_or(0);
    assert_eq!(taken + target["dropped"]["invalid_name"].as_u64().unwrap(), 22);
    assert_eq!(target["reconnects"], 0);
}

#[tokio::test]
async fn a_shared_subscription_is_demand_for_its_filter() {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Mqtt).await);
    let _relay = Relay::ready(bridge(source.config(), target.config(), on_demand("b"))).await;
    let mut client = target.subscriber("$share/g/b").await;
    source.holds(&["b"]).await;
    source.client().await.publish("b", "1").await;
    client.gets(&["b=1"]).await;
}

#[tokio::test]
async fn what_is_too_large_for_the_target_is_counted_once_and_blocks_nothing() {
    let cases = [
        (Kind::Relay, r#"{"maximumMessageSize": 65536}"#, json!({}), 65_536),
        (Kind::Mqtt, "max_packet_size 65536", json!({}), 65_536),
        (Kind::Mqtt, "message_size_limit 65536", json!({}), 65_536),
        (Kind::Nats, "max_payload: 65536", json!({}), 65_536),
        (Kind::Redis, "", json!({"maximumMessageSize": 65536}), 65_536),
        (Kind::RabbitMq, "", json!({}), 1_500_000),
    ];
    for (kind, settings, extra, limit) in cases {
        let (source, target) = (Broker::start(Kind::Redis).await, Broker::with(kind, settings).await);
        let relay = Relay::ready(bridge(source.config(), merged(target.config(), extra), always("a"))).await;
        let (mut client, mut publisher) = (target.subscriber("a").await, source.client().await);
        for size in [20 << 10, limit - 200] {
            publisher.publish("a", vec![b'x'; size]).await;
            assert_eq!(client.next().await.payload.len(), size);
        }
        relay.reports("both are confirmed", |service| service["targets"][0]["delivered"] == 2).await;
        for payload in [vec![b'x'; limit + 1], vec![b'x'; 2 << 20], b"ok".into()] {
            publisher.publish("a", payload).await;
        }
        client.gets(&["a=ok"]).await;
        let service = relay.reports("the rest is settled", |service| service["targets"][0]["delivered"] == 3).await;
        assert_eq!(
            (&service["targets"][0]["received"], &service["setAside"]),
            (&json!(5), &json!(2)),
            "{kind:?} {settings}"
        );
    }
}

fn properties(expiry: Option<u32>) -> PublishProperties {
    PublishProperties {
        user_properties: vec![("k".into(), "1".into()), ("k".into(), "2".into())],
        content_type: Some("text/plain".into()),
        correlation_data: Some("c-1".into()),
        message_expiry_interval: expiry,
        ..Default::default()
    }
}

on_each!(properties_cross_there_and_back: ws, mqtt, nats, rabbitmq);
async fn properties_cross_there_and_back(kind: Kind) {
    let (source, middle, end) =
        (Broker::start(Kind::Mqtt).await, Broker::start(kind).await, Broker::start(Kind::Mqtt).await);
    let _there = Relay::ready(bridge(source.config(), middle.config(), always("a"))).await;
    let _back = Relay::ready(bridge(middle.config(), end.config(), always("a"))).await;
    let (mut halfway, mut back) = (middle.subscriber("a").await, end.subscriber("a").await);
    source
        .client()
        .await
        .mqtt()
        .publish(Publish::new("a", QoS::AtLeastOnce, "1", Some(properties(Some(100)))))
        .await
        .unwrap();
    let expected = [("Content-Type", "text/plain"), ("Correlation-Id", "c-1"), ("k", "1"), ("k", "2")]
        .map(|(name, value)| (name.into(), value.into()));
    assert_eq!(halfway.next().await.headers, expected);
    let mut returned = back.mqtt().next().await.unwrap().properties.unwrap();
    assert_eq!(returned.user_properties[2].1.split(',').count(), 2, "it carries both relays' marks");
    assert!(matches!(returned.message_expiry_interval.take(), Some(70..=100)));
    returned.user_properties.truncate(2);
    assert_eq!(returned, properties(None));
}

on_each!(a_message_that_expires_while_held_is_dropped_and_counted);
async fn a_message_that_expires_while_held_is_dropped_and_counted(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(kind).await);
    let (proxy, through) = target.proxied().await;
    proxy.set(Fault::Down);
    let relay = Relay::start(bridge(source.config(), through, always("a"))).await;
    source.holds(&["a"]).await;
    let (mut client, mut publisher) = (target.subscriber("a").await, source.client().await);
    for (payload, expiry) in [("short", 2), ("long", 100)] {
        publisher
            .mqtt()
            .publish(Publish::new("a", QoS::AtLeastOnce, payload, Some(properties(Some(expiry)))))
            .await
            .unwrap();
    }
    let held = Duration::from_millis(2100).as_millis() as u64;
    relay
        .reports("it has been held too long", |service| service["targets"][0]["oldestPendingMs"].as_u64() > Some(held))
        .await;
    proxy.set(Fault::None);
    client.gets(&["a=long"]).await;
    assert_eq!(relay.services().await[0]["targets"][0]["dropped"], json!({"expired": 1}));
}

#[tokio::test]
async fn system_names_cross_only_where_a_selector_spells_them_out() {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await);
    let _relay = Relay::ready(bridge(source.config(), target.config(), always(r"#?.*//////?\$named//"))).await;
    let (mut client, mut publisher) = (target.subscriber("#").await, source.client().await);
    for name in ["_INBOX/a", "$JS/a", "$named/a", "a"] {
        publisher.publish(name, "1").await;
    }
    client.gets(&["$named/a=1", "a=1"]).await;
}

#[tokio::test]
async fn headers_nested_beyond_reason_stop_nothing() {
    let (rabbit, server) = (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Relay).await);
    rabbit.rabbit(Method::PUT, "queues/VHOST/in", Value::Null).await;
    let _relay = Relay::ready(bridge(rabbit.config(), server.config(), json!({"sourceQueue": "in"}))).await;
    let mut client = server.subscriber("in").await;
    let deep = (0..40).fold(AMQPValue::Boolean(true), |inner, _| AMQPValue::FieldArray(vec![inner].into()));
    let mut headers = FieldTable::default();
    headers.insert("deep".into(), deep);
    rabbit.client().await.publish_amqp("", "in", "1", lapin::BasicProperties::default().with_headers(headers)).await;
    assert_eq!(client.next().await.headers, [("deep".into(), format!("{}null{}", "[".repeat(32), "]".repeat(32)))]);
}

#[tokio::test]
async fn nested_amqp_headers_cross_as_plain_json() {
    let (rabbit, server) = (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Nats).await);
    let _relay = Relay::ready(bridge(rabbit.config(), server.config(), always("fx/a"))).await;
    let mut client = server.subscriber("fx/a").await;
    let headers =
        json!({"list": ["a", 2], "table": {"n": 1.5, "yes": true}, "tables": [{"keys": ["k"], "queue": "work"}]});
    let message = json!({"properties": {"headers": headers}, "routing_key": "fx.a", "payload": "1", "payload_encoding": "string"});
    rabbit.rabbit(Method::POST, "exchanges/VHOST/amq.topic/publish", message).await;
    let expected = [
        ("list", "2"),
        ("list", "a"),
        ("table", r#"{"n":1.5,"yes":true}"#),
        ("tables", r#"[{"keys":["k"],"queue":"work"}]"#),
    ];
    assert_eq!(client.next().await.headers, expected.map(|(name, value)| (name.into(), value.into())));
}

#[tokio::test]
async fn the_shortest_and_the_longest_expiry_are_delivered() {
    let (rabbit, mqtt, server) =
        (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Mqtt).await, Broker::start(Kind::RabbitMq).await);
    let mut config = bridge(rabbit.config(), server.config(), always("fx/a"));
    config["sharedConfigs"].as_array_mut().unwrap().push(shared("mqtt", mqtt.config()));
    config["services"].as_array_mut().unwrap().push(service("t", "mqtt", always("fx/a")));
    let (_relay, mut client) = (Relay::ready(config).await, server.subscriber("fx/a").await);
    let at_once = lapin::BasicProperties::default().with_expiration("0".into());
    rabbit.client().await.publish_amqp("amq.topic", "fx.a", "now", at_once).await;
    client.gets(&["fx/a=now"]).await;
    let for_ever = Publish::new("fx/a", QoS::AtLeastOnce, "ever", Some(properties(Some(u32::MAX))));
    mqtt.client().await.mqtt().publish(for_ever).await.unwrap();
    client.gets(&["fx/a=ever"]).await;
}

#[tokio::test]
async fn a_csv_row_without_a_header_is_named_by_columns_or_else_set_aside() {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Nats).await);
    let config = |columns: Value| {
        let mut config = bridge(source.config(), server.config(), always("fx/a"));
        config["services"][0]["config"]["framework"] =
            json!({"payloadConverters": [{"name": "$CSV_to_JSON", "parameters": {"columns": columns}}]});
        config
    };
    let (relay, mut client) = (Relay::ready(config(Value::Null)).await, server.subscriber("fx/a").await);
    source.client().await.publish("fx/a", "007,Bonn").await;
    relay.reports("it is set aside", |service| service["setAside"] == 1).await;
    relay.reload(config(json!(["id", "city"]))).await;
    relay.is_ready().await;
    relay.ask(&["set-aside", "resend", "s"]).await;
    client.gets(&[r#"fx/a=[{"id":"007","city":"Bonn"}]"#]).await;
}
