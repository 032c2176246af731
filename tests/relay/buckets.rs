//! JetStream buckets, and streams limited by messages a subject, as sources of current values.

use serde_json::json;

use crate::copies::shown;
use crate::support::*;
use crate::values::{becomes, current};

/// A bucket as NATS clients make it.
async fn bucket() -> (Broker, async_nats::Client) {
    let server = Broker::with(Kind::Nats, "jetstream { store_dir: js }").await;
    let client = async_nats::connect(server.url()).await.unwrap();
    let config = json!({"name": "KV_px", "subjects": ["$KV.px.>"], "max_msgs_per_subject": 1, "discard": "new"});
    client.request("$JS.API.STREAM.CREATE.KV_px", config.to_string().into()).await.unwrap();
    (server, client)
}

async fn put(client: &async_nats::Client, subject: &str, value: &str) {
    client.request(subject.to_owned(), value.to_owned().into()).await.unwrap();
}

async fn delete(client: &async_nats::Client, subject: &str) {
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("KV-Operation", "DEL");
    client.request_with_headers(subject.to_owned(), headers, "".into()).await.unwrap();
}

on_each!(a_bucket_is_mirrored_through_deletions_and_restarts: ws, mqtt);
async fn a_bucket_is_mirrored_through_deletions_and_restarts(kind: Kind) {
    let ((source, client), mut target) = (bucket().await, Broker::start(kind).await);
    for key in ["a", "b", "c"] {
        put(&client, &format!("$KV.px.{key}"), "1").await;
    }
    let rules = json!({"sourceStream": "KV_px", "topicMappingFunction": "px/<path(2)>"});
    let mut relay = Relay::ready(bridge(source.config(), target.config(), rules)).await;
    becomes(&target, "px/c", Some("1")).await;
    delete(&client, "$KV.px.b").await;
    becomes(&target, "px/b", None).await;
    relay.stop().await;
    delete(&client, "$KV.px.c").await;
    relay.launch().await;
    becomes(&target, "px/c", None).await;
    relay.stop().await;
    target.restart().await;
    relay.launch().await;
    becomes(&target, "px/a", Some("1")).await;
    assert_eq!(current(&target, "px/b").await, None);
}

#[tokio::test]
async fn a_purge_that_leaves_no_marker_removes_the_copies() {
    for rules in [json!({}), on_demand("px")] {
        let ((source, client), target) = (bucket().await, Broker::start(Kind::Mqtt).await);
        for key in ["a", "b"] {
            put(&client, &format!("$KV.px.{key}"), "1").await;
        }
        let rules = merged(rules, json!({"sourceStream": "KV_px", "topicMappingFunction": "px/<path(2)>"}));
        let from = merged(source.config(), json!({"heartbeatMs": 500}));
        let _relay = Relay::ready(bridge(from, target.config(), rules)).await;
        let _client = target.subscriber("px/#").await;
        becomes(&target, "px/b", Some("1")).await;
        source.jetstream("STREAM.PURGE.KV_px", json!({"filter": "$KV.px.b"})).await;
        becomes(&target, "px/b", None).await;
        becomes(&target, "px/a", Some("1")).await;
        source.jetstream("STREAM.PURGE.KV_px", json!({})).await;
        becomes(&target, "px/a", None).await;
    }
}

#[tokio::test]
async fn an_object_store_replicates_under_its_own_subjects() {
    let (source, server) = (Broker::newer(JETSTREAM).await, Broker::newer(JETSTREAM).await);
    for broker in [&source, &server] {
        let config = json!({"name": "OBJ_o", "subjects": ["$O.o.C.>", "$O.o.M.>"], "allow_rollup_hdrs": true});
        broker.jetstream("STREAM.CREATE.OBJ_o", config).await;
    }
    let relay = Relay::ready(bridge(source.config(), server.config(), json!({"sourceStream": "OBJ_o"}))).await;
    let publisher = source.client().await;
    for (count, version) in [(2, "1"), (4, "2")] {
        publisher.publish_nats(&format!("$O.o.C.{version}"), &[], "chunk").await;
        publisher.publish_nats("$O.o.M.name", &[("Nats-Rollup", "sub")], version).await;
        relay.delivers(count).await;
    }
    assert_eq!(server.jetstream("STREAM.INFO.OBJ_o", json!({})).await["state"]["messages"], 3);
}

#[tokio::test]
async fn on_demand_only_the_wanted_keys_are_read() {
    let ((source, client), target) = (bucket().await, Broker::start(Kind::Relay).await);
    put(&client, "$KV.px.a", "1").await;
    put(&client, "$KV.px.large", &"x".repeat(500_000)).await;
    let (proxy, through) = source.proxied().await;
    let rules = merged(on_demand("px"), json!({"sourceStream": "KV_px", "topicMappingFunction": "px/<path(2)>"}));
    let _relay = Relay::ready(bridge(through, target.config(), rules)).await;
    let mut reader = target.subscriber("px/a").await;
    reader.gets(&["px/a=1"]).await;
    put(&client, "$KV.px.large", &"y".repeat(500_000)).await;
    put(&client, "$KV.px.a", "2").await;
    delete(&client, "$KV.px.a").await;
    reader.gets(&["px/a=2", "px/a="]).await;
    assert_eq!(shown(&target, "px/large").await, None);
    assert!(proxy.bytes() < 50_000, "{} bytes were read", proxy.bytes());
}

#[tokio::test]
async fn a_stream_that_keeps_a_few_messages_a_subject_gives_the_last_of_each() {
    let source = Broker::with_stream(json!({"max_msgs_per_subject": 3})).await;
    let (client, target) = (async_nats::connect(source.url()).await.unwrap(), Broker::start(Kind::Mqtt).await);
    for (subject, value) in [("fx.a", "1"), ("fx.a", "2"), ("fx.b", "3")] {
        put(&client, subject, value).await;
    }
    let rules = merged(on_demand("fx"), json!({"sourceStream": "FX"}));
    let _relay = Relay::ready(bridge(source.config(), target.config(), rules)).await;
    let mut reader = target.subscriber("fx/#").await;
    reader.gets(&["fx/a=2", "fx/b=3"]).await;
    put(&client, "fx.a", "4").await;
    reader.gets(&["fx/a=4"]).await;
    assert_eq!(current(&target, "fx/a").await.as_deref(), Some("4"));
}

/// A server closes a link for which it holds more than 64 MB.
#[tokio::test]
async fn large_messages_are_read_a_few_at_a_time() {
    let source = Broker::with_stream(json!({"max_msgs_per_subject": 1})).await;
    let (client, target) = (async_nats::connect(source.url()).await.unwrap(), Broker::start(Kind::Redis).await);
    for n in 0..150 {
        put(&client, &format!("fx.{n}"), &"x".repeat(900_000)).await;
    }
    for (rules, history) in [(json!({}), 1), (on_demand("fx"), 1), (on_demand("fx"), 2)] {
        source
            .jetstream("STREAM.UPDATE.FX", json!({"name": "FX", "subjects": ["fx.>"], "max_msgs_per_subject": history}))
            .await;
        let (proxy, through) = source.proxied().await;
        proxy.set(Fault::Delay(std::time::Duration::from_millis(5)));
        let to = merged(target.config(), json!({"demand": {"leasesOnly": true}}));
        let relay = Relay::ready(bridge(through, to, merged(rules, json!({"sourceStream": "FX"})))).await;
        fetch(http().put(relay.url("/api/leases/all")).body(r#"{"selector": "?fx//"}"#)).await;
        relay.delivers(150).await;
    }
    assert_eq!(source.monitor("varz").await["slow_consumers"], 0);
}
