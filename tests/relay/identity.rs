//! What a relay keeps at the servers: how it finds that again, and how it lets it go.

use reqwest::Method;
use serde_json::{Value, json};

use crate::delivery::{drain, pour, target};
use crate::storage::files;
use crate::support::*;
use crate::values::{becomes, current};

/// A source that keeps messages for the relay, and the keys that read all of `fx` from it.
async fn durable(kind: Kind) -> (Broker, Value) {
    match kind {
        Kind::Nats => (Broker::with_stream(json!({})).await, json!({"sourceStream": "FX"})),
        _ => (Broker::start(kind).await, always("?fx//")),
    }
}

on_each!(a_relay_that_has_moved_resumes_its_session_and_knows_its_own_messages: mqtt, nats, rabbitmq);
async fn a_relay_that_has_moved_resumes_its_session_and_knows_its_own_messages(kind: Kind) {
    let ((source, rules), server) = (durable(kind).await, Broker::start(Kind::Relay).await);
    let config = bridge(source.config(), server.config(), rules);
    let (mut relay, mut client) = (Relay::ready(config.clone()).await, Ws::connect(&server.url()).await.unwrap());
    client.call(json!({"op": "subscribe", "selector": "?fx//"})).await;
    pour(&source, 1..=1, 0).await;
    let mark = client.next().await["via"].take();
    relay.delivers(1).await;
    relay.stop().await;
    pour(&source, 2..=2, 0).await;
    let mut moved = Relay::new(config);
    std::fs::rename(relay.path("topic-relay-data"), moved.path("topic-relay-data")).unwrap();
    moved.launch().await;
    let got = client.next().await;
    assert!(got["path"] == "fx/2" && got["via"] == mark && !mark.is_null(), "{got}");
}

/// The names that release 0.1.0 gave its sessions, which saved no identity.
#[tokio::test]
async fn a_first_start_takes_the_names_of_the_first_release() {
    let (source, server) = (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Relay).await);
    let relay = Relay::ready(bridge(source.config(), server.config(), always("?fx//"))).await;
    let hash = |text: &str| format!("{:08x}", crc32fast::hash(text.as_bytes()));
    let directory = relay.folder.path().canonicalize().unwrap().join("topic-relay-data");
    let home = hash(&format!("{}\n{}", gethostname::gethostname().display(), directory.display()));
    let mark = hash(&format!("relay-{home}{}", hash("services.json")));
    let queues = source.rabbit(Method::GET, "queues/VHOST", Value::Null).await;
    assert_eq!(queues[0]["name"], format!("topic-relay-{mark}-source-s-{}", hash(&format!("{home}-0\ns"))));
}

#[tokio::test]
async fn subscriptions_on_silent_topics_are_released_after_a_kill() {
    let (source, server) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    let mut relay = Relay::ready(bridge(source.config(), server.config(), on_demand("fx"))).await;
    let (_stays, mut leaves) = (server.subscriber("fx/stays").await, server.client().await);
    for n in 0..300 {
        leaves.subscribe(&format!("fx/{n}")).await;
    }
    let saved = async || {
        files(&relay.path("topic-relay-data"))
            .iter()
            .filter_map(|path| std::fs::read(path).ok())
            .collect::<Vec<_>>()
            .concat()
    };
    until("the last is on record", saved, |saved| memchr::memmem::find(saved, b">fx/299").is_some()).await;
    relay.kill();
    drop(leaves);
    relay.launch().await;
    source.holds(&["fx/stays"]).await;
}

#[tokio::test]
async fn no_reload_restarts_a_stream() {
    let (source, server) = (Broker::with_stream(json!({})).await, Broker::start(Kind::Nats).await);
    let (_proxy, through) = source.proxied().await;
    let config = |from: Value, selector: Value| {
        bridge(from, server.config(), json!({"sourceStream": "FX", "diffusionTopicSelector": selector}))
    };
    let (relay, mut client) =
        (Relay::ready(config(source.config(), json!("fx/1"))).await, server.subscriber("fx/#").await);
    let changes =
        [config(source.config(), json!("?fx//")), config(source.config(), Value::Null), config(through, Value::Null)];
    for (changed, n) in changes.into_iter().zip([1, 4, 7]) {
        pour(&source, n..=n, 0).await;
        client.gets(&[&format!("fx/1={n}")]).await;
        relay.delivers(1).await;
        relay.reload(changed).await;
    }
    pour(&source, 8..=8, 0).await;
    client.gets(&["fx/2=8"]).await;
}

on_each!(a_new_address_keeps_the_session_and_a_new_server_ends_it: mqtt, rabbitmq);
async fn a_new_address_keeps_the_session_and_a_new_server_ends_it(kind: Kind) {
    let (source, other, server) =
        (Broker::start(kind).await, Broker::start(kind).await, Broker::start(Kind::Nats).await);
    let config = |from: Value| bridge(from, server.config(), always("?fx//"));
    let (relay, mut client) = (Relay::ready(config(source.config())).await, server.subscriber("fx/#").await);
    let (proxy, through) = source.proxied().await;
    proxy.set(Fault::Down);
    relay.reload(config(through)).await;
    pour(&source, 1..=3, 0).await;
    proxy.set(Fault::None);
    assert_eq!(drain(&mut client, 1..=3).await, 0);
    relay.reload(config(other.config())).await;
    relay.logs("s: removed the").await;
    assert_eq!(relay.services().await[0]["sourceGaps"], 0);
}

#[tokio::test]
async fn a_session_that_is_cut_short_is_shown_and_its_loss_is_a_counted_gap() {
    let (source, server) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Nats).await);
    let odd = OddBroker::start(&source, Habit::ShortSession(1)).await;
    let mut relay = Relay::ready(bridge(odd.config.clone(), server.config(), always("?fx//"))).await;
    let service = relay.reports("it is weakened", |service| target(service)["isWeakened"] == true).await;
    assert!(
        service["sourceGaps"] == 0 && target(&service)["guarantee"].to_string().contains("within the 1 s"),
        "{service}"
    );
    relay.stop().await;
    until("the session has expired", async || source.process.as_ref().unwrap().log(), |log| log.contains("Expiring"))
        .await;
    relay.launch().await;
    let service = relay.reports("it is degraded", |service| service["state"] == "degraded").await;
    assert!(
        service["sourceGaps"] == 1 && service["reasons"].to_string().contains("lost the relay's session"),
        "{service}"
    );
}

#[tokio::test]
async fn the_relays_own_queue_is_classic_whatever_the_virtual_hosts_default() {
    for default in ["quorum", "stream"] {
        let (source, server) = (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Nats).await);
        source.rabbit(Method::PUT, "vhosts/VHOST", json!({"default_queue_type": default})).await;
        let _relay = Relay::ready(bridge(source.config(), server.config(), always("?fx//"))).await;
        let queue = source.rabbit(Method::GET, "queues/VHOST", Value::Null).await[0].take();
        assert!(queue["type"] == "classic" && queue["arguments"]["x-queue-type"] == "classic", "{queue}");
    }
}

#[tokio::test]
async fn restarts_behind_a_full_backlog_do_not_use_up_a_queues_delivery_limit() {
    for disk_bytes in [0, 1] {
        let (rabbit, server) = (Broker::start(Kind::RabbitMq).await, Broker::start(Kind::Nats).await);
        let arguments = json!({"x-queue-type": "quorum", "x-delivery-limit": 3});
        rabbit.rabbit(Method::PUT, "queues/VHOST/in", json!({"durable": true, "arguments": arguments})).await;
        let publisher = rabbit.client().await;
        for n in 1..=10 {
            publisher.publish_amqp("", "in", &n.to_string(), Default::default()).await;
        }
        let (proxy, through) = server.proxied().await;
        proxy.set(Fault::Down);
        let rules = json!({"sourceQueue": "in", "maxDiskBytes": disk_bytes, "maxMemoryBytes": 1});
        let mut relay = Relay::start(bridge(rabbit.config(), through, rules)).await;
        relay.reports("the spool is full", |service| target(service)["diskBytes"].as_u64() >= Some(disk_bytes)).await;
        for _ in 0..6 {
            relay.stop().await;
            relay.launch().await;
            relay.is_unready("not consumed until").await;
        }
        let mut client = server.subscriber("in").await;
        proxy.set(Fault::None);
        drain(&mut client, 1..=10).await;
    }
}

on_each!(forget_lists_a_session_and_removes_it_only_when_told_to: mqtt, nats, rabbitmq);
async fn forget_lists_a_session_and_removes_it_only_when_told_to(kind: Kind) {
    let ((source, rules), server) = (durable(kind).await, Broker::start(Kind::Redis).await);
    let mut config = bridge(source.config(), server.config(), rules.clone());
    config["services"].as_array_mut().unwrap().push(service("t", "source", rules));
    let mut relay = Relay::ready(config).await;
    let folder = relay.folder.path().to_owned();
    let forget = async |arguments: &[&str]| command(&folder, &[&["forget"], arguments].concat()).await;
    let (status, _, log) = forget(&["--yes"]).await;
    assert!(status == 1 && log.contains("the relay is running"), "{log}");
    relay.stop().await;
    assert_eq!(forget(&["u"]).await.0, 1);
    let lines = [(&[][..], 2, 0), (&["s", "--yes"], 1, 1), (&[], 1, 0), (&["--yes"], 1, 1), (&[], 0, 0)];
    for (arguments, listed, removed) in lines {
        let (status, said, log) = forget(arguments).await;
        assert_eq!(
            (status, said.matches(" keeps the ").count(), said.matches(": removed the ").count()),
            (0, listed, removed),
            "{said}{log}"
        );
    }
    relay.launch().await;
    assert_eq!(relay.reports("it is new", |service| service["state"] == "streaming").await["sourceGaps"], 0);
}

on_each!(forget_removes_the_copies_and_nobody_elses_values: ws, mqtt);
async fn forget_removes_the_copies_and_nobody_elses_values(kind: Kind) {
    let (source, server) = (Broker::start(Kind::Relay).await, Broker::start(kind).await);
    for name in ["fx/a", "fx/b"] {
        source.client().await.retain(name, "1").await;
    }
    server.client().await.retain("fx/theirs", "2").await;
    let mut relay = Relay::ready(bridge(source.config(), server.config(), always("?fx//"))).await;
    relay.delivers(2).await;
    relay.stop().await;
    assert!(command(relay.folder.path(), &["forget"]).await.1.contains("keeps 2 copies"));
    assert!(current(&server, "fx/a").await.is_some());
    assert!(command(relay.folder.path(), &["forget", "--yes"]).await.1.contains("removed 2 copies"));
    for (name, value) in [("fx/a", None), ("fx/b", None), ("fx/theirs", Some("2"))] {
        assert_eq!(current(&server, name).await.as_deref(), value);
    }
}

#[tokio::test]
async fn forget_names_what_it_cannot_reach_and_takes_no_other_relays_copies() {
    let (source, server) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Mqtt).await);
    let config = merged(bridge(source.config(), server.config(), always("?fx//")), json!({"id": "site"}));
    let mut relay = Relay::ready(config.clone()).await;
    source.client().await.retain("fx/a", "1").await;
    becomes(&server, "fx/a", Some("1")).await;
    let (status, _, log) = command(Relay::new(config.clone()).folder.path(), &["forget", "--yes"]).await;
    assert!(status == 1 && log.contains("holds no identity"), "{log}");
    relay.stop().await;
    relay.configure(merged(config, json!({"services": []})));
    let said = command(relay.folder.path(), &["forget", "--yes"]).await.1;
    assert!(said.starts_with("s: may have left") && !said.contains("keep nothing"), "{said}");
    assert!(current(&server, "fx/a").await.is_some());
}

#[tokio::test]
async fn a_service_that_is_paused_and_then_removed_leaves_no_copy() {
    let (source, server) = (Broker::start(Kind::Relay).await, Broker::start(Kind::Mqtt).await);
    source.client().await.retain("fx/a", "1").await;
    let config = bridge(source.config(), server.config(), on_demand("fx"));
    let (relay, mut client) = (Relay::ready(config.clone()).await, server.subscriber("fx/a").await);
    client.gets(&["fx/a=1"]).await;
    relay.ask(&["pause", "s"]).await;
    relay.reload(merged(config, json!({"services": []}))).await;
    becomes(&server, "fx/a", None).await;
}
