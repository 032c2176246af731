//! Current values, types, converters and topic properties.

use serde_json::{Value, json};

use crate::support::*;

/// What a new subscriber finds on a topic, without being demand for long.
pub async fn current(server: &Broker, name: &str) -> Option<String> {
    let mut client = server.subscriber(name).await;
    client.subscribe("end").await;
    client.publish("end", "").await;
    Some(client.next().await).filter(|got| got.name == name).map(|got| String::from_utf8(got.payload).unwrap())
}

pub async fn becomes(server: &Broker, name: &str, expected: Option<&str>) {
    until(
        &format!("{name} is {expected:?}"),
        async || current(server, name).await,
        |value| value.as_deref() == expected,
    )
    .await;
}

fn with_framework(mut config: Value, framework: Value) -> Value {
    config["services"][0]["config"]["framework"] = framework;
    config
}

on_each!(each_subscriber_starts_from_the_current_value: ws, mqtt);
async fn each_subscriber_starts_from_the_current_value(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(kind).await);
    let _relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx"))).await;
    let mut publisher = source.client().await;
    publisher.retain("fx/a", "1").await;
    let mut first = target.subscriber("fx/a").await;
    first.gets(&["fx/a=1"]).await;
    publisher.retain("fx/a", "2").await;
    first.gets(&["fx/a=2"]).await;
    let mut second = target.subscriber("fx/a").await;
    publisher.retain("fx/a", "").await;
    first.gets(&["fx/a="]).await;
    second.gets(&["fx/a=2", "fx/a="]).await;
}

on_each!(a_subscriber_of_a_server_without_values_gets_the_current_one_too: nats, redis, rabbitmq);
async fn a_subscriber_of_a_server_without_values_gets_the_current_one_too(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(kind).await);
    let lingering = merged(on_demand("fx"), json!({"onDemandPublication": {"releaseDelayMs": 600_000}}));
    let relay = Relay::ready(bridge(source.config(), target.config(), lingering)).await;
    source.client().await.retain("fx/a", "1").await;
    for _ in 0..2 {
        let mut client = target.subscriber("fx/a").await;
        client.gets(&["fx/a=1"]).await;
        // Later demand for another topic shows that the relay has seen this subscriber go.
        client.leave().await;
        let marker = format!("fx/{}", fastrand::u32(..));
        let _other = target.subscriber(&marker).await;
        relay
            .reports("the marker is wanted", |service| service["targets"][0]["wanted"].to_string().contains(&marker))
            .await;
    }
}

on_each!(an_old_value_is_never_served: ws, mqtt);
async fn an_old_value_is_never_served(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(kind).await);
    let (proxy, through) = source.proxied().await;
    let mut relay = Relay::ready(bridge(
        merged(through, if kind == Kind::Mqtt { json!({"sessionExpiryMs": 1000}) } else { json!({}) }),
        target.config(),
        on_demand("fx"),
    ))
    .await;
    let mut publisher = source.client().await;
    target.client().await.retain("fx/theirs", "kept").await;

    // Changed while nobody wanted it.
    publisher.retain("fx/a", "1").await;
    target.subscriber("fx/a").await.gets(&["fx/a=1"]).await;
    source.holds(&[]).await;
    relay.reports("the copy is removed", |service| service["targets"][0]["delivered"] == 2).await;
    publisher.retain("fx/a", "2").await;
    publisher.retain("fx/b", "same").await;
    let (mut client, mut unchanged) = (target.subscriber("fx/a").await, target.subscriber("fx/b").await);
    client.gets(&["fx/a=2"]).await;

    // Cleared while the link was down, for longer than the source kept the session.
    proxy.set(Fault::Down);
    relay.is_unready("source").await;
    if kind == Kind::Mqtt {
        until(
            "the session expires",
            async || source.process.as_ref().unwrap().log(),
            |log| log.contains("Expiring client"),
        )
        .await;
    }
    publisher.retain("fx/a", "").await;
    proxy.set(Fault::None);
    client.gets(&["fx/a="]).await;
    publisher.retain("fx/b", "next").await;
    unchanged.gets(&["fx/b=same", "fx/b=next"]).await;

    // Left behind by a relay that was killed.
    relay.kill();
    drop((client, unchanged));
    publisher.retain("fx/b", "").await;
    relay.launch().await;
    becomes(&target, "fx/b", None).await;
    assert_eq!(current(&target, "fx/theirs").await.as_deref(), Some("kept"));
}

on_each!(a_target_that_restarts_empty_gets_its_values_back: ws, mqtt);
async fn a_target_that_restarts_empty_gets_its_values_back(kind: Kind) {
    let (source, mut target) = (Broker::start(Kind::Mqtt).await, Broker::start(kind).await);
    let _relay = Relay::ready(bridge(source.config(), target.config(), always("?fx//"))).await;
    source.client().await.retain("fx/a", "1").await;
    becomes(&target, "fx/a", Some("1")).await;
    target.restart().await;
    becomes(&target, "fx/a", Some("1")).await;
}

on_each!(an_event_is_retained_unless_told_not_to_and_an_empty_one_erases_nothing: ws, mqtt);
async fn an_event_is_retained_unless_told_not_to_and_an_empty_one_erases_nothing(kind: Kind) {
    for (dont_retain, expected) in [(false, Some("1")), (true, None)] {
        let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(kind).await);
        let config = bridge(source.config(), target.config(), always("?fx//"));
        let _relay =
            Relay::ready(with_framework(config, json!({"topicProperties": {"doNotRetainValue": dont_retain}}))).await;
        let (mut client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
        publisher.publish("fx/a", "1").await;
        publisher.publish("fx/a", "").await;
        client.gets(&["fx/a=1", "fx/a="]).await;
        assert_eq!(current(&target, "fx/a").await.as_deref(), expected);
    }
}

#[tokio::test]
async fn types_are_kept_stated_or_converted() {
    let cases = [
        (Kind::Relay, json!({}), json!({}), "42", json!(["STRING", "42"])),
        (Kind::Relay, json!({"replicateTopicType": false}), json!({}), "42", json!(["JSON", "42"])),
        (
            Kind::Relay,
            json!({"replicateTopicType": false}),
            json!({"topicProperties": {"topicType": "INT64"}}),
            "42",
            json!(["INT64", 42]),
        ),
        (Kind::Nats, json!({}), json!({}), "42", json!(["JSON", 42])),
        (Kind::Nats, json!({}), json!({}), "4 2", json!(["STRING", "4 2"])),
        (Kind::Nats, json!({}), json!({"topicProperties": {"topicType": "BINARY"}}), "42", json!(["BINARY", "NDI="])),
        (
            Kind::Nats,
            json!({}),
            json!({"payloadConverters": [{"name": "$CSV_to_JSON", "parameters": {"separator": ";"}}, {"name": "$JSON_to_String"}]}),
            "a;b\r\n1;2\r\n",
            json!(["STRING", r#"[{"a":"1","b":"2"}]"#]),
        ),
    ];
    for (kind, application, framework, payload, expected) in cases {
        let (source, target) = (Broker::start(kind).await, Broker::start(Kind::Relay).await);
        let _relay = Relay::ready(with_framework(
            bridge(source.config(), target.config(), merged(always("a"), application)),
            framework,
        ))
        .await;
        let mut client = Ws::connect(&target.url()).await.unwrap();
        client.call(json!({"op": "subscribe", "selector": "a"})).await;
        source.client().await.publish("a", payload).await;
        let event = client.next().await;
        assert_eq!(json!([event["type"], event["value"]]), expected);
    }
}

#[tokio::test]
async fn a_time_series_keeps_its_range() {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await);
    let properties = json!({"topicProperties": {"timeSeries": true, "timeSeriesRetainedRange": "limit 3 last 1H"}});
    let relay = Relay::ready(with_framework(bridge(source.config(), target.config(), always("a")), properties)).await;
    let mut publisher = source.client().await;
    for n in 1..=5 {
        publisher.publish("a", n.to_string()).await;
    }
    relay.reports("all are delivered", |service| service["targets"][0]["delivered"] == 5).await;
    let mut client = Ws::connect(&target.url()).await.unwrap();
    let mut values = async |op: &str, path: &str| {
        client
            .call(json!({"op": op, "selector": path}))
            .await
            .iter()
            .filter_map(|event| event["value"].as_u64())
            .collect::<Vec<_>>()
    };
    assert_eq!(values("fetch", "a").await, [3, 4, 5]);
    assert_eq!(values("subscribe", "a").await, [5]);
    let mut other = Ws::connect(&target.url()).await.unwrap();
    for n in 1..=2 {
        other.call(json!({"op": "set", "path": "b", "value": n, "properties": {"timeSeries": "last 50MS"}})).await;
    }
    until("only the latest is left", async || values("fetch", "b").await, |values| *values == [2]).await;
}

#[tokio::test]
async fn copies_last_as_long_as_their_persistence_policy_says() {
    let (source, mut target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await);
    let (proxy, through) = target.proxied().await;
    let policies = ["SESSION", "SERVICE", "SERVER", "FULL"];
    let services = policies.map(|policy| {
        merged(
            service(policy, "source", always(policy)),
            json!({"config": {"framework": {"topicProperties": {"persistencePolicy": policy}}}}),
        )
    });
    let mut relay = Relay::ready(
        json!({"diffusion": through, "sharedConfigs": [shared("source", source.config())], "services": services}),
    )
    .await;
    let mut publisher = source.client().await;
    for policy in policies {
        publisher.publish(policy, "1").await;
        becomes(&target, policy, Some("1")).await;
    }
    let survivors = async |target: &Broker, gone: usize| {
        for (i, policy) in policies.iter().enumerate() {
            becomes(target, policy, (i >= gone).then_some("1")).await;
        }
    };
    let is_confirmed = |service: &Value| service["targets"][0]["delivered"] == 1;
    until("all are confirmed", async || relay.services().await, |services| services.iter().all(is_confirmed)).await;
    proxy.cut();
    survivors(&target, 1).await;
    until(
        "all are connected again",
        async || relay.services().await,
        |services| services.iter().all(|service| service["targets"][0]["reconnects"] == 1),
    )
    .await;
    relay.stop().await;
    survivors(&target, 2).await;
    let server = target.process.as_mut().unwrap();
    server.signal("TERM");
    server.exited().await;
    target.launch().await;
    survivors(&target, 3).await;
}

#[tokio::test]
async fn a_removed_full_topic_stays_removed_when_the_store_is_salvaged() {
    let mut server = Broker::start(Kind::Relay).await;
    let set = |path: &str| json!({"op": "set", "path": path, "value": 1, "properties": {"persistence": "FULL"}});
    let mut client = Ws::connect(&server.url()).await.unwrap();
    for requests in
        [vec![set("wrecked"), set("kept"), set("removed")], vec![json!({"op": "remove", "path": "removed"})]]
    {
        for request in requests {
            assert_eq!(client.call(request).await[0]["op"], "ok");
        }
        drop(client);
        server.process.take().unwrap().terminate().await;
        server.launch().await;
        client = Ws::connect(&server.url()).await.unwrap();
    }
    server.stop().await;
    crate::storage::damage(&server.folder.path().join("topic-relay-data"), "wrecked", |bytes, at| bytes[at] = 0);
    server.launch().await;
    let left = Ws::connect(&server.url()).await.unwrap().call(json!({"op": "fetch", "selector": "?.*"})).await;
    assert_eq!(left.iter().filter_map(|event| event["path"].as_str()).collect::<Vec<_>>(), ["kept"]);
    let log = server.process.as_ref().unwrap().log();
    assert!(log.contains("is damaged"), "{log}");
}

#[tokio::test]
async fn a_full_value_that_had_yielded_to_a_session_is_saved_at_a_stop() {
    let mut server = Broker::start(Kind::Relay).await;
    let mut clients = Vec::new();
    for (value, properties) in
        [(1, json!({"persistence": "FULL", "yields": true})), (2, json!({"persistence": "SESSION"}))]
    {
        let mut client = Ws::connect(&server.url()).await.unwrap();
        client.call(json!({"op": "hello", "owner": value.to_string(), "properties": properties})).await;
        client.call(json!({"op": "set", "path": "a", "value": value})).await;
        clients.push(client);
    }
    becomes(&server, "a", Some("2")).await;
    server.process.take().unwrap().terminate().await;
    server.launch().await;
    becomes(&server, "a", Some("1")).await;
}
