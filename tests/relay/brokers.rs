//! What is particular to each kind of server.

use std::process::Stdio;

use futures::StreamExt;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

fn unknown(service: &Value) -> &str {
    service["targets"][0]["demandUnknown"].as_str().unwrap_or_default()
}

#[tokio::test]
async fn a_watcher_that_lacks_set_up_says_which_and_the_whole_branch_streams() {
    let nats =
        r#"no_auth_user: u, authorization { users: [{user: u, password: p, permissions: {publish: ["fx.>"]}}] }"#;
    let cases = [
        (Kind::Mqtt, "acl_file acl", json!({}), "topic read $SYS/broker/#"),
        (Kind::Nats, nats, json!({}), "demand.leafUrl"),
        (Kind::Redis, "user default on nopass allchannels +@all -pubsub", json!({}), "+pubsub|channels"),
        (Kind::RabbitMq, "", json!({"demand": null}), "demand.managementUrl"),
    ];
    for (kind, settings, extra, remedy) in cases {
        let (source, mut target) = (Broker::start(Kind::Relay).await, Broker::stopped(kind, settings).await);
        std::fs::write(target.folder.path().join("acl"), "topic readwrite fx/#\n").unwrap();
        target.launch().await;
        let relay = Relay::ready(bridge(source.config(), merged(target.config(), extra), on_demand("fx"))).await;
        relay.reports("demand is unknown", |service| unknown(service).contains(remedy)).await;
        source.holds_all_of("fx").await;
        relay.logs(remedy).await;
        assert!(
            relay.get("/metrics").await.1.contains(r#"topic_relay_demand_unknown{service="s",target="default"} 1"#)
        );
    }
}

on_each!(unnamed_subscribers_are_served_and_the_relay_narrows_when_they_go: mqtt, redis);
async fn unnamed_subscribers_are_served_and_the_relay_narrows_when_they_go(kind: Kind) {
    for wait in [false, true] {
        let (source, target) = (Broker::start(Kind::Relay).await, Broker::start(kind).await);
        let mut hidden = target.subscriber("fx/#").await;
        let rules = merged(
            on_demand("fx"),
            json!({"onDemandPublication": {"whenUnknown": if wait { "wait" } else { "stream" }}}),
        );
        let relay = Relay::ready(bridge(source.config(), target.config(), rules)).await;
        relay.reports("demand is unknown", |service| !unknown(service).is_empty()).await;
        let _named = target.subscriber("fx/named").await;
        if wait {
            source.holds(&["fx/named"]).await;
            continue;
        }
        source.holds(&["fx//"]).await;
        source.client().await.publish("fx/a", "1").await;
        hidden.gets(&["fx/a=1"]).await;
        drop(hidden);
        source.holds(&["fx/named"]).await;
        assert_eq!(unknown(&relay.services().await[0]), "");
    }
}

#[tokio::test]
async fn mosquitto_sub_is_served_over_a_websocket_link_that_grants_only_qos_0() {
    let ws_port = free_port();
    let (_source, target) = (
        Broker::with(
            Kind::Mqtt,
            &format!("max_qos 0\nlistener {ws_port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4\nmax_qos 0"),
        )
        .await,
        Broker::start(Kind::Mqtt).await,
    );
    let url = format!("mqtt+ws://127.0.0.1:{ws_port}/mqtt");
    let relay = Relay::ready(bridge(json!({"url": url}), target.config(), on_demand("fx"))).await;
    assert_eq!(command(relay.folder.path(), &["pub", &url, "fx/a", "1.08"]).await.0, 0);
    let mut subscriber = tokio::process::Command::new("mosquitto_sub");
    let output = subscriber
        .args(["-h", "127.0.0.1", "-p", &target.port.to_string(), "-t", "fx/+", "-v", "-C", "1", "-W", "30"])
        .stdin(Stdio::null())
        .output()
        .await
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "fx/a 1.08\n");
    relay.reports("it lets go", |service| service["state"] == "idle").await;
}

#[tokio::test]
async fn a_departure_that_is_not_logged_shows_in_the_next_unheard_publish() {
    let (source, target) =
        (Broker::start(Kind::Nats).await, Broker::with(Kind::Mqtt, "connection_messages false").await);
    let _relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx"))).await;
    let (client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
    source.holds(&["fx/a"]).await;
    drop(client);
    let publish_and_look = async || {
        publisher.publish("fx/a", "1").await;
        source.held().await
    };
    until("the source is released", publish_and_look, Vec::is_empty).await;
}

#[tokio::test]
async fn a_broker_without_mqtt_5_is_named_as_such() {
    let (listener, target) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Broker::start(Kind::Relay).await);
    let url = format!("mqtt://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = (stream.read(&mut [0; 256]).await, stream.write_all(&[0x20, 2, 0, 1]).await);
        }
    });
    Relay::start(bridge(json!({"url": url}), target.config(), always("a")))
        .await
        .is_unready("does not speak MQTT 5")
        .await;
}

/// Three NATS servers with JetStream that know each other.
pub async fn nats_cluster() -> Vec<Broker> {
    nats_cluster_of(async |settings| Broker::with(Kind::Nats, settings).await).await
}

/// `start` is given the settings of each.
pub async fn nats_cluster_of(start: impl AsyncFn(&str) -> Broker) -> Vec<Broker> {
    let ports = [(); 3].map(|()| free_port());
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}")).join(", ");
    let settings = ports.map(|port| format!("server_name: n{port}\njetstream {{ store_dir: js }}\ncluster {{ name: c, listen: 127.0.0.1:{port}, routes: [{routes}] }}"));
    let nodes = futures::future::join_all(settings.iter().map(|settings| start(settings))).await;
    for node in &nodes {
        let routes = async || fetch(http().get(format!("http://127.0.0.1:{}/routez", node.http_port))).await.1;
        until("the cluster has formed", routes, |routes| routes.matches("remote_id").count() >= 2).await;
    }
    nodes
}

#[tokio::test]
async fn a_queue_subscriber_on_another_nats_node_is_served_polled_or_pushed() {
    let (source, nodes) = (Broker::start(Kind::Relay).await, nats_cluster().await);
    source.client().await.retain("fx/a", "1").await;
    for signal in [json!({}), nodes[0].leaf()] {
        let _relay = Relay::ready(bridge(source.config(), merged(nodes[0].config(), signal), on_demand("fx"))).await;
        let client = async_nats::connect(nodes[2].url()).await.unwrap();
        let mut workers = client.queue_subscribe("fx.*", "workers".into()).await.unwrap();
        assert_eq!(tokio::time::timeout(DEADLINE, workers.next()).await.unwrap().unwrap().payload, "1");
        source.holds(&["fx/.*"]).await;
        workers.unsubscribe().await.unwrap();
        source.holds(&[]).await;
    }
}

#[tokio::test]
async fn nats_takes_a_token_or_a_credentials_file() {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
    let [operator, account, user] =
        [nkeys::KeyPair::new_operator(), nkeys::KeyPair::new_account(), nkeys::KeyPair::new_user()];
    let jwt = |issuer: &nkeys::KeyPair, subject: &nkeys::KeyPair, claims: Value| {
        let body = json!({"iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": merged(claims, json!({"version": 2}))});
        let signed =
            format!("{}.{}", BASE64.encode(r#"{"typ":"JWT","alg":"ed25519-nkey"}"#), BASE64.encode(body.to_string()));
        format!("{signed}.{}", BASE64.encode(issuer.sign(signed.as_bytes()).unwrap()))
    };
    let unlimited = json!({"subs": -1, "data": -1, "payload": -1});
    let account_jwt =
        jwt(&operator, &account, json!({"type": "account", "limits": merged(unlimited.clone(), json!({"conn": -1}))}));
    let operated = format!(
        "operator: {}\nresolver: MEMORY\nresolver_preload {{ {}: {account_jwt} }}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        account.public_key()
    );
    let user_jwt = jwt(&account, &user, merged(unlimited, json!({"type": "user"})));
    let creds = format!(
        "-----BEGIN NATS USER JWT-----\n{user_jwt}\n------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{}\n",
        user.seed().unwrap()
    );
    for (settings, login) in
        [("authorization { token: s3 }", json!({"token": "s3"})), (&operated, json!({"credentialsFile": "user.creds"}))]
    {
        let (source, target) = (Broker::with(Kind::Nats, settings).await, Broker::start(Kind::Relay).await);
        let mut relay = Relay::new(bridge(merged(source.config(), login), target.config(), always("a")));
        std::fs::write(relay.path("user.creds"), &creds).unwrap();
        relay.launch().await;
        relay.reports("it is subscribed", |service| service["state"] == "streaming").await;
        assert!(
            command(relay.folder.path(), &["pub", &source.url(), "a", "1"]).await.2.contains("the login was refused")
        );
    }
}

#[tokio::test]
async fn nats_subscriptions_past_the_servers_limit_starve_nobody_else() {
    let (source, target) = (Broker::with(Kind::Nats, "max_subscriptions: 3").await, Broker::start(Kind::Relay).await);
    let relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx"))).await;
    let mut client = target.subscriber("fx/first").await;
    source.holds(&["fx/first"]).await;
    let mut greedy = Ws::connect(&target.url()).await.unwrap();
    greedy.call(json!({"op": "subscribe", "selector": "#fx/1////fx/2////fx/3////fx/4"})).await;
    let service = relay
        .reports("two are refused", |service| service["reasons"].as_array().is_some_and(|reasons| reasons.len() == 2))
        .await;
    assert_eq!((&service["state"], &service["sourceReconnects"]), (&json!("degraded"), &json!(0)));
    source.client().await.publish("fx/first", "1").await;
    client.gets(&["fx/first=1"]).await;
}

#[tokio::test]
async fn subscribers_on_redis_replicas_and_cluster_nodes_count() {
    let source = Broker::start(Kind::Relay).await;
    source.client().await.retain("fx/a:b", "1").await;
    let primary = Broker::with(Kind::Redis, "repl-diskless-sync-delay 0").await;
    let replica = Broker::with(Kind::Redis, &format!("replicaof 127.0.0.1 {}", primary.port)).await;
    let bus_ports = [free_port(), free_port()];
    let [one, other] =
        bus_ports.map(|port| format!("cluster-enabled yes\ncluster-port {port}\ncluster-require-full-coverage no"));
    let (one, other) = (Broker::with(Kind::Redis, &one).await, Broker::with(Kind::Redis, &other).await);
    let ask = |server: &Broker, words: &str| {
        let (name, arguments) = words.split_once(' ').unwrap();
        redis::cmd(name)
            .arg(arguments.split(' ').collect::<Vec<_>>())
            .query::<String>(&mut redis::Client::open(server.url()).unwrap().get_connection().unwrap())
            .unwrap()
    };
    ask(&one, &format!("CLUSTER MEET 127.0.0.1 {} {}", other.port, bus_ports[1]));
    until("the replica is linked", async || ask(&primary, "INFO replication"), |info| info.contains("state=online"))
        .await;
    until(
        "the nodes have met",
        async || [&one, &other].map(|node| ask(node, "CLUSTER NODES")).concat(),
        |nodes| nodes.matches(" connected").count() == 4 && !nodes.contains("handshake"),
    )
    .await;
    for (named, elsewhere) in [(&primary, &replica), (&one, &other)] {
        let _relay =
            Relay::ready(bridge(source.config(), merged(named.config(), json!({"separator": ":"})), on_demand("fx")))
                .await;
        elsewhere.subscriber("fx:a%3Ab").await.gets(&["fx:a%3Ab=1"]).await;
        source.holds(&[]).await;
    }
}

on_each!(what_a_service_declared_goes_when_it_is_removed_or_stays_away: mqtt, rabbitmq);
async fn what_a_service_declared_goes_when_it_is_removed_or_stays_away(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(Kind::Relay).await);
    let declared = async || match kind {
        Kind::Mqtt => {
            String::from_utf8(source.subscriber("$SYS/broker/subscriptions/count").await.next().await.payload).unwrap()
                != "0"
        }
        _ => source.rabbit(Method::GET, "bindings/VHOST", Value::Null).await != json!([]),
    };
    for removed in [true, false] {
        let config = bridge(
            merged(source.config(), json!({"sessionExpiryMs": if removed { 600_000 } else { 1000 }})),
            target.config(),
            always("fx/a"),
        );
        let mut relay = Relay::ready(config.clone()).await;
        until("it is declared", &declared, |declared| *declared).await;
        if removed {
            relay.reload(merged(config, json!({"services": []}))).await
        } else {
            relay.kill()
        }
        until("nothing is left", &declared, |declared| !declared).await;
    }
}

#[tokio::test]
async fn rabbitmq_is_set_up_again_after_a_restart_a_deleted_queue_or_a_new_exchange() {
    let (mut node, other, target) =
        (Node::start().await, Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await);
    let url = format!("amqp://127.0.0.1:{}", node.port);
    let exchange = async |node: &Node, method: Method| {
        node.api(
            method.clone(),
            "exchanges/%2F/prices",
            if method == Method::PUT { json!({"type": "topic", "durable": true}) } else { Value::Null },
        )
        .await
    };
    let mut config = bridge(
        json!({"url": url, "exchange": "prices", "heartbeatMs": 2000, "reconnectIntervalMs": 200}),
        target.config(),
        always("fx/a"),
    );
    config["sharedConfigs"].as_array_mut().unwrap().push(shared("other", other.config()));
    config["services"].as_array_mut().unwrap().push(service("t", "other", always("fx/b")));
    let relay = Relay::start(config).await;
    relay.is_unready("the exchange `prices` does not exist").await;
    let mut client = target.subscriber("fx/a").await;
    for fault in ["none", "queue", "exchange", "restart"] {
        match fault {
            "queue" => {
                let name = node.api(Method::GET, "queues/%2F", Value::Null).await.1[0]["name"].take();
                assert_eq!(
                    node.api(Method::DELETE, &format!("queues/%2F/{}", name.as_str().unwrap()), Value::Null).await.0,
                    204
                );
            }
            "exchange" => assert_eq!(exchange(&node, Method::DELETE).await.0, 204),
            "restart" => node.restart().await,
            _ => {}
        }
        exchange(&node, Method::PUT).await;
        let message = json!({"properties": {}, "routing_key": "fx.a", "payload": fault, "payload_encoding": "string"});
        until(
            "it is routed again",
            async || node.api(Method::POST, "exchanges/%2F/prices/publish", message.clone()).await.1,
            |reply| reply["routed"] == true,
        )
        .await;
        while client.next().await.payload != fault.as_bytes() {}
    }
    assert_eq!(relay.services().await[1]["sourceReconnects"], 0);
    node.stop().await;
}

on_each!(pub_and_sub_work_on_every_kind);
async fn pub_and_sub_work_on_every_kind(kind: Kind) {
    let server = Broker::start(kind).await;
    let (folder, url) = (server.folder.path(), server.url());
    let mut client = server.subscriber("fx/a").await;
    assert_eq!(command(folder, &["pub", &url, "fx/a", "-1.5", "--no-retain"]).await.0, 0);
    client.gets(&["fx/a=-1.5"]).await;
    let publishing = async {
        for _ in 0..3000 {
            client.publish("fx/x", "no").await;
            client.publish("fx/EUR", "1\n").await;
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let arguments = ["sub", &url, "?fx/E.*", "--count", "1"];
    tokio::select! {
        () = publishing => panic!("`sub` printed nothing"),
        printed = command(folder, &arguments) => assert_eq!(printed, (0, "fx/EUR 1\\n\n".into(), String::new())),
    }
}
