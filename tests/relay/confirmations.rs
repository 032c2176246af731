//! What it takes for a message to count as delivered.

use serde_json::{Value, json};

use crate::brokers::{nats_cluster, nats_cluster_of};
use crate::chaos::ask_jetstream;
use crate::delivery::{drain, pour, target};
use crate::support::*;

pub fn forget_records(relay: &Relay) {
    for entry in std::fs::read_dir(relay.path("topic-relay-data")).unwrap().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("copies-") {
            std::fs::remove_dir_all(entry.path()).unwrap();
        }
    }
}

/// The stream takes one message, so exactly one may count until it has room.
async fn is_held_by_a_full_stream(relay: &Relay, source: &Broker, home: &Broker, before: u64) {
    pour(source, 1..=10, 0).await;
    relay.is_unready("maximum messages exceeded").await;
    assert_eq!(target(&relay.services().await[0])["delivered"], before + 1);
    home.jetstream("STREAM.UPDATE.FX", json!({"name": "FX", "subjects": ["fx.>"]})).await;
    relay.delivers(before + 10).await;
    home.stores(10).await;
}

fn hurried() -> Value {
    merged(always("?fx//"), json!({"retryIntervalMs": 50}))
}

const MAPPING: &str = r#"mappings { "in.>": "fx.>" }"#;

/// The settings of a server with JetStream, on which the user `relay` may not ask about streams.
fn restricted_to(inbox: &str) -> String {
    let rights = format!(r#"permissions: {{publish: ["fx.>"], subscribe: ["{inbox}.>"]}}"#);
    let users = format!("[{{user: admin, password: p}}, {{user: relay, password: p, {rights}}}]");
    format!("{JETSTREAM}\nno_auth_user: admin, authorization {{ users: {users} }}")
}

/// Waits until `edge` has this many subscriptions to `fx` from beyond its leaf link.
async fn hears_from_hub(edge: &Broker, count: usize) {
    let heard = async || edge.monitor("leafz?subs=1").await.to_string().matches("fx.").count();
    until("the link is as it should be", heard, |heard| *heard == count).await;
}

/// Makes the stream `FX` on a cluster, and returns the place of the node that holds it.
async fn place_stream(client: &async_nats::Client, nodes: &[Broker]) -> usize {
    let stream = json!({"name": "FX", "subjects": ["fx.>"]});
    let create = async || ask_jetstream(client, "$JS.API.STREAM.CREATE.FX".into(), stream.to_string()).await;
    let made = until("the stream exists", create, |reply| reply["cluster"]["leader"].is_string()).await;
    nodes.iter().position(|node| node.is_named(&made["cluster"]["leader"])).unwrap()
}

fn takes_one() -> Value {
    json!({"max_msgs": 1, "discard": "new"})
}

#[tokio::test]
async fn a_stream_confirms_for_a_user_who_cannot_list_it_or_has_an_inbox_of_its_own() {
    for (inbox, stated) in [("_INBOX", None), ("_INBOX_relay", None), ("replies.a", Some("replies.a.>"))] {
        let (source, server) = (Broker::start(Kind::Nats).await, Broker::with(Kind::Nats, &restricted_to(inbox)).await);
        server.add_stream(takes_one()).await;
        let login = merged(server.config(), json!({"principal": "relay", "password": "p"}));
        let config = |prefix| bridge(source.config(), merged(login.clone(), json!({"inboxPrefix": prefix})), hurried());
        let relay = Relay::start(config(None)).await;
        if stated.is_some() {
            relay.is_unready("set `inboxPrefix`").await;
            relay.reload(config(stated)).await;
        }
        relay.is_ready().await;
        is_held_by_a_full_stream(&relay, &source, &server, 0).await;
    }
}

#[tokio::test]
async fn a_stream_that_is_new_confirms_from_its_first_message_and_one_that_is_deleted_holds_up_nothing() {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::with(Kind::Nats, JETSTREAM).await);
    let relay =
        Relay::ready(bridge(source.config(), merged(server.config(), json!({"heartbeatMs": 2000})), hurried())).await;
    let mut client = server.subscriber("fx/#").await;
    pour(&source, 1..=3, 0).await;
    assert_eq!(drain(&mut client, 1..=3).await, 0);
    relay.delivers(3).await;
    server.add_stream(takes_one()).await;
    is_held_by_a_full_stream(&relay, &source, &server, 3).await;
    server.jetstream("STREAM.DELETE.FX", Value::Null).await;
    pour(&source, 1..=3, 0).await;
    relay.delivers(16).await;
}

#[tokio::test]
async fn a_stream_behind_a_subject_mapping_confirms() {
    let settings = format!("{JETSTREAM}\n{MAPPING}");
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::with(Kind::Nats, &settings).await);
    server.add_stream(takes_one()).await;
    let rules = merged(hurried(), json!({"topicMappingFunction": "in/<path(1)>"}));
    let relay = Relay::ready(bridge(source.config(), server.config(), rules)).await;
    is_held_by_a_full_stream(&relay, &source, &server, 0).await;
}

/// A server, and a login that may not ask about its streams.
async fn secretive() -> (Broker, Value) {
    let server = Broker::newer(&restricted_to("_INBOX")).await;
    let login = merged(server.config(), json!({"principal": "relay", "password": "p", "heartbeatMs": 500}));
    (server, login)
}

#[tokio::test]
async fn a_server_that_stops_its_streams_before_its_clients_loses_nothing() {
    for is_hidden in [false, true] {
        let (source, (mut server, login)) = (Broker::start(Kind::Nats).await, secretive().await);
        server.add_stream(json!({})).await;
        // A lame duck with no clients would exit at once.
        let _client = server.subscriber("other").await;
        let to = if is_hidden { login } else { server.config() };
        let relay = Relay::ready(bridge(source.config(), to, always("?fx//"))).await;
        pour(&source, 1..=3, 0).await;
        relay.delivers(3).await;
        server.process.as_ref().unwrap().signal("USR2");
        let log = async || server.process.as_ref().unwrap().log();
        until("its streams have stopped", log, |log| log.contains("JetStream Shutdown\n")).await;
        pour(&source, 4..=20, 0).await;
        relay.is_unready("").await;
        server.restart().await;
        relay.delivers(20).await;
        server.stores(20).await;
    }
}

#[tokio::test]
async fn a_hidden_stream_that_is_deleted_holds_up_nothing() {
    for subscribed in ["fx/#", "other"] {
        let (source, (server, login)) = (Broker::start(Kind::Nats).await, secretive().await);
        server.add_stream(json!({})).await;
        let _client = server.subscriber(subscribed).await;
        let relay = Relay::ready(bridge(source.config(), login, always("?fx//"))).await;
        pour(&source, 1..=3, 0).await;
        relay.delivers(3).await;
        server.jetstream("STREAM.DELETE.FX", Value::Null).await;
        pour(&source, 4..=9, 0).await;
        relay.delivers(9).await;
    }
}

#[tokio::test]
async fn a_message_that_no_longer_fits_its_whole_stream_is_set_aside() {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::newer(JETSTREAM).await);
    server.add_stream(json!({})).await;
    let relay = Relay::ready(bridge(source.config(), server.config(), hurried())).await;
    pour(&source, 1..=1, 0).await;
    relay.delivers(1).await;
    let limited = json!({"name": "FX", "subjects": ["fx.>"], "discard": "new", "max_bytes": 1000});
    server.jetstream("STREAM.UPDATE.FX", limited).await;
    for (number, size) in [(2, 5000), (3, 940), (4, 0)] {
        pour(&source, number..=number, size).await;
    }
    relay.reports("both are set aside", |service| service["setAside"] == 2).await;
    server.stores(2).await;
}

#[tokio::test]
async fn a_stream_beyond_a_leaf_link_is_waited_for_even_across_a_restart() {
    for edge_settings in ["jetstream { store_dir: js, domain: edge }", ""] {
        let mut hub = Broker::newer("jetstream { store_dir: js, domain: hub }").await;
        hub.add_stream(json!({})).await;
        let (source, edge) =
            (Broker::start(Kind::Mqtt).await, Broker::newer(&format!("{edge_settings}\n{}", hub.as_hub())).await);
        hears_from_hub(&edge, 1).await;
        let mut relay = Relay::ready(bridge(source.config(), edge.config(), always("?fx//"))).await;
        source.client().await.publish("fx/first", "0").await;
        relay.delivers(1).await;
        let has_asked = async || hub.monitor("jsz").await["api"]["total"].as_u64();
        until("the relay has asked about the stream", has_asked, |total| *total > Some(1)).await;
        source.client().await.publish("fx/first", "0").await;
        relay.delivers(2).await;
        hub.process.take().unwrap().terminate().await;
        hears_from_hub(&edge, 0).await;
        pour(&source, 1..=10, 0).await;
        relay.is_unready("the stream `FX` does not answer").await;
        relay.stop().await;
        relay.launch().await;
        relay.is_unready("the stream `FX` does not answer").await;
        hub.launch().await;
        relay.delivers(10).await;
        hub.stores(12).await;
    }
}

#[tokio::test]
async fn a_stream_on_a_hub_without_a_domain_is_not_taken_for_a_deleted_one() {
    for edge_settings in ["jetstream { store_dir: js, domain: edge }", JETSTREAM] {
        let (source, mut hub) = (Broker::start(Kind::Mqtt).await, Broker::newer(JETSTREAM).await);
        hub.add_stream(json!({})).await;
        let edge = Broker::newer(&format!("{edge_settings}\n{}", hub.as_hub())).await;
        hears_from_hub(&edge, 1).await;
        let to = merged(edge.config(), json!({"heartbeatMs": 250}));
        let mut relay = Relay::ready(bridge(source.config(), to, always("?fx//"))).await;
        pour(&source, 1..=3, 0).await;
        relay.delivers(3).await;
        hub.process.take().unwrap().terminate().await;
        hears_from_hub(&edge, 0).await;
        relay.stop().await;
        relay.launch().await;
        pour(&source, 4..=9, 0).await;
        stays_undelivered(&relay, 0).await;
        hub.launch().await;
        hub.stores(9).await;
    }
}

/// For several heartbeats of 250 ms.
async fn stays_undelivered(relay: &Relay, before: u64) {
    relay.is_unready("").await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert_eq!(target(&relay.services().await[0])["delivered"], before);
}

#[tokio::test]
async fn a_mapped_stream_whose_node_is_down_is_waited_for() {
    let mut nodes = nats_cluster_of(async |settings| Broker::newer(&format!("{settings}\n{MAPPING}")).await).await;
    let client = async_nats::connect(nodes[0].url()).await.unwrap();
    let mut home = nodes.remove(place_stream(&client, &nodes).await);
    let (source, to) = (Broker::start(Kind::Nats).await, merged(nodes[0].config(), json!({"heartbeatMs": 250})));
    let rules = merged(always("?fx//"), json!({"topicMappingFunction": "in/<path(1)>"}));
    let relay = Relay::ready(bridge(source.config(), to, rules)).await;
    pour(&source, 1..=3, 0).await;
    relay.delivers(3).await;
    home.process.take().unwrap().terminate().await;
    pour(&source, 4..=9, 0).await;
    stays_undelivered(&relay, 3).await;
    home.launch().await;
    relay.delivers(9).await;
    home.stores(9).await;
}

#[tokio::test]
async fn where_no_stream_can_be_a_message_asks_for_no_reply() {
    let (source, server) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Nats).await);
    let _relay = Relay::ready(bridge(source.config(), server.config(), always("?fx//"))).await;
    let Client::Nats(_client, mut messages, _) = server.subscriber("fx/#").await else { unreachable!() };
    pour(&source, 1..=1, 0).await;
    assert_eq!(futures::StreamExt::next(&mut messages).await.unwrap().reply, None);
}

#[tokio::test]
async fn an_id_that_the_source_stored_again_is_stored_again_and_a_repeat_is_not() {
    let (source, server) =
        (Broker::with_stream(json!({"duplicate_window": 100_000_000})).await, Broker::with_stream(json!({})).await);
    let publisher = async_nats::connect(source.url()).await.unwrap();
    let headers = async_nats::HeaderMap::from_iter([(async_nats::header::NATS_MESSAGE_ID, 7.into())]);
    for count in 1..=3 {
        let publish =
            async || publisher.request_with_headers("fx.a", headers.clone(), "1".into()).await.unwrap().payload;
        let is_stored = |reply: &bytes::Bytes| serde_json::from_slice::<Value>(reply).unwrap()["seq"] == count;
        until("the source takes the id again", publish, is_stored).await;
    }
    for _ in 0..2 {
        // Each relay reads the stream from its start.
        let relay = Relay::ready(bridge(source.config(), server.config(), json!({"sourceStream": "FX"}))).await;
        relay.delivers(3).await;
        server.stores(3).await;
    }
}

#[tokio::test]
async fn a_backlog_does_not_overflow_a_streams_buffer() {
    const COUNT: u32 = 40_000;
    let (source, server) =
        (Broker::start(Kind::Nats).await, Broker::newer("jetstream { store_dir: js, max_buffered_msgs: 10000 }").await);
    server.add_stream(json!({})).await;
    let (proxy, through) = server.proxied().await;
    proxy.set(Fault::Down);
    let relay = Relay::start(bridge(source.config(), through, always("?fx//"))).await;
    source.holds_all_of("fx").await;
    pour(&source, 1..=COUNT, 0).await;
    relay.reports("all wait", |service| target(service)["pending"] == COUNT).await;
    let mut client = server.subscriber("fx/#").await;
    proxy.set(Fault::None);
    assert_eq!(drain(&mut client, 1..=COUNT).await, 0, "a message that the stream refuses is sent again");
    server.stores(COUNT.into()).await;
}

#[tokio::test]
async fn a_redis_replica_is_no_target_from_the_start_or_after_a_failover() {
    let (source, one, other) =
        (Broker::start(Kind::Nats).await, Broker::start(Kind::Redis).await, Broker::start(Kind::Redis).await);
    let follow = |server: &Broker, words: [&str; 2]| {
        redis::cmd("REPLICAOF")
            .arg(&words)
            .exec(&mut redis::Client::open(server.url()).unwrap().get_connection().unwrap())
            .unwrap()
    };
    follow(&one, ["127.0.0.1", &other.port.to_string()]);
    let alone = Relay::start(bridge(source.config(), one.config(), always("?fx//"))).await;
    alone.is_unready("it is a replica").await;
    drop(alone);
    let both = merged(one.config(), json!({"url": [one.url(), other.url()]}));
    let relay = Relay::ready(bridge(source.config(), both, always("?fx//"))).await;
    let mut client = other.subscriber("fx/#").await;
    pour(&source, 1..=3, 0).await;
    drain(&mut client, 1..=3).await;
    relay.delivers(3).await;
    follow(&one, ["NO", "ONE"]);
    follow(&other, ["127.0.0.1", &one.port.to_string()]);
    let mut client = one.subscriber("fx/#").await;
    pour(&source, 4..=6, 0).await;
    assert_eq!(drain(&mut client, 4..=6).await, 0);
}

#[tokio::test]
async fn what_rabbitmq_routes_nowhere_is_counted_apart_and_check_says_so() {
    let (source, rabbit) = (Broker::start(Kind::Nats).await, Broker::start(Kind::RabbitMq).await);
    let relay = Relay::ready(bridge(source.config(), rabbit.config(), always("?fx//"))).await;
    let _client = rabbit.subscriber("fx/1").await;
    pour(&source, 1..=300, 0).await;
    relay.reports("all have come", |service| target(service)["received"] == 300).await;
    assert_eq!(relay.delivers(100).await["dropped"], json!({"unrouted": 200}));
    let said = command(relay.folder.path(), &["check"]).await.1;
    assert!(said.contains("An exchange keeps nothing for absent consumers"), "{said}");
}

#[tokio::test]
async fn a_stream_whose_node_is_down_is_waited_for_across_a_restart_and_uses_no_retries() {
    let (source, mut nodes) = (Broker::start(Kind::Mqtt).await, nats_cluster().await);
    let urls: Vec<_> = nodes.iter().map(Broker::url).collect();
    let client = async_nats::connect(&urls).await.unwrap();
    let home = place_stream(&client, &nodes).await;
    let rules = merged(always("?fx//"), json!({"publicationRetries": 1, "retryIntervalMs": 20}));
    let mut relay = Relay::ready(bridge(source.config(), nodes[(home + 1) % 3].config(), rules)).await;
    pour(&source, 1..=10, 0).await;
    relay.reports("the first are stored", |service| target(service)["delivered"] == 10).await;
    nodes[home].stop().await;
    let probe = async || client.request("fx.probe", "".into()).await.err().map(|error| error.kind());
    until("the cluster has noticed", probe, |error| *error == Some(async_nats::RequestErrorKind::NoResponders)).await;
    pour(&source, 11..=20, 0).await;
    relay.is_unready("the stream `FX` does not answer").await;
    relay.kill();
    forget_records(&relay);
    relay.launch().await;
    relay.is_unready("cannot say which subjects").await;
    pour(&source, 21..=30, 0).await;
    nodes[home].launch().await;
    let service = relay.reports("all are confirmed", |service| target(service)["delivered"] == 20).await;
    let stored = async || {
        ask_jetstream(&client, "$JS.API.STREAM.INFO.FX".into(), "{}".into()).await["state"]["messages"].as_u64()
    };
    assert_eq!((until("it answers", stored, Option::is_some).await, &service["setAside"]), (Some(30), &json!(0)));
}

#[tokio::test]
async fn a_copy_into_the_same_stream_is_not_taken_for_a_duplicate() {
    let server = Broker::with_stream(json!({"subjects": ["fx.>", "copy.>"]})).await;
    let rules = merged(always("?fx//"), json!({"topicMappingFunction": "copy/<path(0)>"}));
    let relay = Relay::ready(bridge(server.config(), server.config(), rules)).await;
    let client = async_nats::connect(server.url()).await.unwrap();
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("Nats-Msg-Id", "7");
    for _ in 0..2 {
        client.request_with_headers("fx.a", headers.clone(), "1".into()).await.unwrap();
    }
    relay.reports("both are confirmed", |service| target(service)["delivered"] == 2).await;
    let info = client.request("$JS.API.STREAM.INFO.FX", "".into()).await.unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&info.payload).unwrap()["state"]["messages"], 2, "one and its copy");
}
