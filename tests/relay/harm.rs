//! The relay harms no server: it copies no control traffic, and watching demand costs little.

use serde_json::json;

use crate::delivery::target;
use crate::support::*;

const SYSTEM_NAMES: [&str; 8] = [
    "$JS/API/STREAM/DELETE/FX",
    "_INBOX/a",
    "_INBOX_bob/a",
    "_STAN/discover",
    "__sentinel__:hello",
    "__redis__:invalidate",
    "__keyspace@0__:a",
    "__keyevent@0__:del",
];

on_each!(no_system_name_crosses_unasked_or_by_way_of_a_mapping);
async fn no_system_name_crosses_unasked_or_by_way_of_a_mapping(kind: Kind) {
    let (source, server) = (Broker::start(Kind::Redis).await, Broker::start(kind).await);
    let mut config =
        bridge(source.config(), server.config(), merged(always("?in//"), json!({"topicMappingFunction": "<path(1)>"})));
    config["services"].as_array_mut().unwrap().push(service("whole", "source", always("?.*//")));
    let relay = Relay::ready(config).await;
    let (_client, mut publisher) = (server.subscriber("#").await, source.client().await);
    for name in SYSTEM_NAMES.into_iter().chain(["__mine", "_mine"]) {
        publisher.publish(name, "1").await;
        publisher.publish(&format!("in/{name}"), "1").await;
    }
    relay.reports("those that would land as one are set aside", |service| service["setAside"] == 8).await;
    relay.delivers(2).await;
    let whole = async || relay.services().await[1]["targets"][0].take();
    until("the others are left out", whole, |whole| whole["delivered"] == 12 && whole["filtered"] == 8).await;
}

#[tokio::test]
async fn sentinels_channel_is_no_demand_and_never_reaches_a_redis() {
    let (source, server) = (Broker::start(Kind::Redis).await, Broker::start(Kind::Redis).await);
    let _sentinel = server.subscriber("__sentinel__:hello").await;
    let relay = Relay::ready(bridge(source.config(), server.config(), on_demand("/"))).await;
    let _client = server.subscriber("news").await;
    source.holds(&["news"]).await;
    relay.reload(bridge(source.config(), server.config(), always("__sentinel__:hello"))).await;
    source.holds(&["__sentinel__:hello"]).await;
    source.client().await.publish("__sentinel__:hello", "1").await;
    relay.reports("it is set aside", |service| service["setAside"] == 1).await;
}

#[tokio::test]
async fn keyspace_notifications_cross_when_named_and_are_refused_from_a_cluster() {
    let (lone, server) =
        (Broker::with(Kind::Redis, "notify-keyspace-events KA").await, Broker::start(Kind::Relay).await);
    let node = Broker::with(Kind::Redis, &format!("cluster-enabled yes\ncluster-port {}", free_port())).await;
    for (selector, separator, path) in
        [("?__keyspace@0__:.*", "/", "__keyspace@0__:k"), ("?__keyspace@0__//", ":", "__keyspace@0__/k")]
    {
        let from = |source: &Broker| {
            bridge(merged(source.config(), json!({"separator": separator})), server.config(), always(selector))
        };
        let (_relay, mut client) = (Relay::ready(from(&lone)).await, server.subscriber(path).await);
        redis::cmd("SET")
            .arg("k")
            .arg(1)
            .exec(&mut redis::Client::open(lone.url()).unwrap().get_connection().unwrap())
            .unwrap();
        client.gets(&[&format!("{path}=set")]).await;
        let refused = Relay::start(from(&node)).await;
        refused
            .reports("it is refused", |service| service["reasons"].to_string().contains("keyspace notifications"))
            .await;
    }
}

#[tokio::test]
async fn no_header_commands_a_nats_target() {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::newer(JETSTREAM).await);
    server.add_stream(json!({"allow_rollup_hdrs": true, "allow_atomic": true, "allow_msg_ttl": true, "allow_msg_schedules": true})).await;
    let relay = Relay::ready(bridge(source.config(), server.config(), always("?fx//"))).await;
    let (mut client, publisher) = (server.subscriber("fx/#").await, source.client().await);
    let commands: [&[(&str, &str)]; 8] = [
        &[("Nats-Batch-Id", "b"), ("Nats-Batch-Sequence", "1")],
        &[("Nats-Batch-Id", "b"), ("Nats-Batch-Sequence", "2"), ("Nats-Batch-Commit", "1")],
        &[("Nats-Schedule", "@at 2000-01-01T00:00:00Z"), ("Nats-Schedule-Target", "fx.later")],
        &[("Nats-Incr", "+1")],
        &[("Nats-TTL", "1s")],
        &[("Nats-Expected-Stream", "OTHER"), ("Nats-Stream-Source", "A 1")],
        &[("Nats-Trace-Dest", "fx.trace"), ("Nats-Trace-Only", "true"), ("Nmqtt-Pub", "1")],
        &[("Nats-Rollup", "all")],
    ];
    for headers in commands {
        publisher.publish_nats("fx.a", &[headers, &[("Own", "kept")]].concat(), "1").await;
        assert_eq!(client.next().await.headers, [("Own".into(), "kept".into())]);
    }
    relay.delivers(8).await;
    server.stores(8).await;
}

#[tokio::test]
async fn a_bucket_replicates_with_its_purges_and_the_end_of_a_short_lived_key() {
    let (source, server) = (Broker::newer(JETSTREAM).await, Broker::newer(JETSTREAM).await);
    let config = json!({"name": "KV_px", "subjects": ["$KV.px.>"], "max_msgs_per_subject": 5, "allow_rollup_hdrs": true, "allow_direct": true});
    let markers =
        json!({"allow_msg_ttl": true, "subject_delete_marker_ttl": 60_000_000_000u64, "max_msgs_per_subject": 1});
    source.jetstream("STREAM.CREATE.KV_px", merged(config.clone(), markers)).await;
    server.jetstream("STREAM.CREATE.KV_px", config).await;
    let _relay = Relay::ready(bridge(source.config(), server.config(), json!({"sourceStream": "KV_px"}))).await;
    let copy =
        async_nats::jetstream::new(async_nats::connect(server.url()).await.unwrap()).get_key_value("px").await.unwrap();
    let becomes = async |key: &str, value: Option<&str>| {
        until(key, async || copy.get(key).await.unwrap(), |got| got.as_deref() == value.map(str::as_bytes)).await;
    };
    let publisher = source.client().await;
    publisher.publish_nats("$KV.px.brief", &[("Nats-TTL", "2s")], "1").await;
    becomes("brief", Some("1")).await;
    for value in ["1", "2"] {
        publisher.publish_nats("$KV.px.a", &[], value).await;
        becomes("a", Some(value)).await;
    }
    publisher.publish_nats("$KV.px.a", &[("KV-Operation", "PURGE"), ("Nats-Rollup", "sub")], "").await;
    becomes("a", None).await;
    let history = server.jetstream("STREAM.INFO.KV_px", json!({"subjects_filter": "$KV.px.a"})).await;
    assert_eq!(history["state"]["subjects"]["$KV.px.a"], 1);
    becomes("brief", None).await;
}

#[tokio::test]
async fn no_header_commands_a_rabbitmq_target() {
    let (source, rabbit) = (Broker::start(Kind::Nats).await, Broker::start(Kind::RabbitMq).await);
    let _relay = Relay::ready(bridge(source.config(), rabbit.config(), always("?fx//"))).await;
    let mut client = rabbit.subscriber("fx/a").await;
    let headers =
        ["CC", "BCC", "x-delay", "x-deduplication-header", "x-received-from", "x-own"].map(|name| (name, "1"));
    source.client().await.publish_nats("fx.a", &headers, "1").await;
    assert_eq!(client.next().await.headers, [("x-own".into(), "1".into())]);
}

async fn source_with_a_value() -> Broker {
    let source = Broker::start(Kind::Relay).await;
    source.client().await.retain("fx/a", "1").await;
    source
}

#[tokio::test]
async fn a_poll_is_paged_and_nothing_beyond_a_leaf_link_answers_it() {
    let (hub, source) = (Broker::newer("").await, source_with_a_value().await);
    let edge = Broker::newer(&hub.as_hub()).await;
    let _crowd = hub.crowd(2500).await;
    for server in [&edge, &hub] {
        let _relay = Relay::ready(bridge(source.config(), server.config(), on_demand("fx"))).await;
        // It is the hub's newest client, so on the hub it is on the last page.
        hub.subscriber("fx/a").await.gets(&["fx/a=1"]).await;
        source.holds(&[]).await;
    }
    let leaves = edge.monitor("leafz").await["leafs"].take();
    assert!(leaves[0]["in_bytes"].as_u64() < Some(5000) && leaves[0]["out_bytes"].as_u64() < Some(5000), "{leaves}");
    assert_eq!(edge.process.as_ref().unwrap().log().matches("Leafnode connection created").count(), 1);
}

#[tokio::test]
async fn a_subscriber_beyond_a_gateway_is_served_and_its_clusters_leaf_is_not_polled() {
    let (ports, source) = ([free_port(), free_port()], source_with_a_value().await);
    let gateways = format!(
        r#"[{{name: c0, url: "nats://127.0.0.1:{}"}}, {{name: c1, url: "nats://127.0.0.1:{}"}}]"#,
        ports[0], ports[1]
    );
    let accounts = "accounts { SYS {} }\nsystem_account: SYS";
    let settings = |n: usize| {
        format!(
            "{accounts}\nserver_name: s{n}\ngateway {{ name: c{n}, listen: 127.0.0.1:{}, gateways: {gateways} }}",
            ports[n]
        )
    };
    let (near, far) = (Broker::newer(&settings(0)).await, Broker::newer(&settings(1)).await);
    let edge = Broker::newer(&format!("server_name: edge\n{}", far.as_hub())).await;
    let _crowd = edge.crowd(50).await;
    for server in [&near, &far] {
        until(
            "the gateway is up",
            async || server.monitor("gatewayz").await,
            |seen| seen["outbound_gateways"] != json!({}),
        )
        .await;
    }
    let _relay = Relay::ready(bridge(source.config(), near.config(), on_demand("fx"))).await;
    for server in [&far, &edge] {
        server.subscriber("fx/a").await.gets(&["fx/a=1"]).await;
        source.holds(&[]).await;
    }
    let leaves = edge.monitor("leafz").await["leafs"].take();
    assert!(leaves[0]["out_bytes"].as_u64() < Some(5000), "{leaves}");
}

#[tokio::test]
async fn a_system_name_in_a_stream_crosses_below_another_level_and_is_otherwise_set_aside() {
    let (source, server) =
        (Broker::with_stream(json!({"subjects": ["$orders.>"]})).await, Broker::start(Kind::Relay).await);
    let members = json!([{"name": "same"}, {"name": "below", "topicMappingFunction": "in/<path(0)>"}]);
    let relay =
        Relay::ready(bridge(source.config(), server.config(), json!({"sourceStream": "FX", "fanout": members}))).await;
    let mut client = server.subscriber("in/#").await;
    async_nats::connect(source.url()).await.unwrap().request("$orders.new", "1".into()).await.unwrap();
    client.gets(&["in/$orders/new=1"]).await;
    relay.reports("it is set aside", |service| service["setAside"] == 1 && target(service)["delivered"] == 0).await;
    let members = json!([{"name": "same", "topicMappingFunction": "in/late/<path(0)>"}]);
    relay.reload(bridge(source.config(), server.config(), json!({"sourceStream": "FX", "fanout": members}))).await;
    relay.reports("it is reloaded", |service| service["targets"][1].is_null() && service["setAside"] == 1).await;
    relay.ask(&["set-aside", "resend", "s"]).await;
    client.gets(&["in/late/$orders/new=1"]).await;
}
