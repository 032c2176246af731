//! The on-demand rules.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

/// A `serve` process as the source, behind a proxy, and a relay with the embedded server as the target.
struct Embedded {
    source: Broker,
    proxy: Proxy,
    relay: Relay,
    url: String,
}

impl Embedded {
    async fn start(application: Value) -> Self {
        let (source, listen) = (Broker::start(Kind::Relay).await, format!("127.0.0.1:{}", free_port()));
        let (proxy, through) = source.proxied().await;
        let relay = Relay::ready(bridge(through, json!({"listen": listen}), application)).await;
        Self { source, proxy, relay, url: format!("ws://{listen}") }
    }

    async fn subscriber(&self, filter: &str) -> Client {
        let mut client = Client::connect(Kind::Relay, &self.url).await.unwrap();
        client.subscribe(filter).await;
        client
    }

    async fn ws(&self) -> Ws {
        Ws::connect(&self.url).await.unwrap()
    }

    async fn topics(&self) -> Vec<String> {
        let events = self.ws().await.call(json!({"op": "fetch", "selector": "?.*//"})).await;
        events
            .iter()
            .filter_map(|event| Some(format!("{}={}", event["path"].as_str()?, event["value"].as_str()?)))
            .collect()
    }

    async fn has(&self, expected: &[&str]) {
        until(&format!("the target has {expected:?}"), async || self.topics().await, |topics| topics == expected).await;
    }
}

fn requests(op: &str, key: &str, names: impl Iterator<Item = String>) -> Value {
    names.map(|name| json!({"op": op, key: name, "value": 1})).collect()
}

#[tokio::test]
async fn a_service_file_of_its_own_works_with_and_without_a_selector() {
    for (selector, opened) in [(Value::Null, "fx/EURUSD"), (json!("?fx//"), "fx//")] {
        let (source, port) = (Broker::start(Kind::Relay).await, free_port());
        let mut relay = Relay::new(
            json!({"diffusion": {"listen": format!("127.0.0.1:{port}")}, "sharedConfigs": [shared("remoteDiffusionServer", source.config())]}),
        );
        let application = json!({
            "diffusionTopicSelector": selector,
            "topicMappingFunction": "<path(0)>",
            "replicateTopicType": true,
            "onDemandPublication": {"triggerTopicBranch": "fx/"},
        });
        std::fs::write(relay.path("fx.json"), service("fxOnDemand", "remoteDiffusionServer", application).to_string())
            .unwrap();
        relay.prelude = r#"exec "$0" run services.json fx.json"#.into();
        relay.launch().await;
        relay.is_ready().await;
        Ws::connect(&source.url())
            .await
            .unwrap()
            .call(json!({"op": "set", "path": "fx/EURUSD", "type": "DOUBLE", "value": 1.08}))
            .await;
        assert_eq!(source.held().await, [""; 0]);
        let mut client = Ws::connect(&format!("ws://127.0.0.1:{port}")).await.unwrap();
        client.send(json!({"op": "subscribe", "selector": "fx/EURUSD"})).await.unwrap();
        let value = client.next().await;
        assert_eq!(
            (&value["path"], &value["type"], &value["value"]),
            (&json!("fx/EURUSD"), &json!("DOUBLE"), &json!(1.08))
        );
        source.holds(&[opened]).await;
    }
}

#[tokio::test]
async fn only_the_wanted_one_of_a_thousand_topics_crosses_the_link() {
    let setup = Embedded::start(on_demand("fx")).await;
    let mut feed = Ws::connect(&setup.source.url()).await.unwrap();
    let mut tick = async || {
        feed.send(requests("set", "path", (0..1000).map(|n| format!("fx/{n}")))).await.unwrap();
        feed.call(json!({"op": "ping"})).await;
    };
    tick().await;
    let mut client = setup.subscriber("fx/7").await;
    client.gets(&["fx/7=1"]).await;
    tick().await;
    client.gets(&["fx/7=1"]).await;
    drop(client);
    setup.source.holds(&[]).await;
    tick().await;
    assert_eq!(setup.relay.services().await[0]["messagesIn"], 2);
    assert!(setup.proxy.bytes() < 2000, "{} bytes crossed", setup.proxy.bytes());
}

#[tokio::test]
async fn one_subscription_serves_all_until_the_last_has_gone() {
    let setup = Embedded::start(on_demand("fx")).await;
    let mut upstream = Ws::connect(&setup.source.url()).await.unwrap();
    upstream.call(json!({"op": "watch", "branch": "fx"})).await;
    let (mut first, mut second) = (setup.subscriber("fx/a").await, setup.subscriber("fx/a").await);
    first.subscribe("fx/a").await;
    assert_eq!(upstream.next().await["op"], "wanted");
    first.unsubscribe("fx/a").await;
    // The release of a later subscription shows that the delay has passed for this one too.
    first.subscribe("fx/b").await;
    assert_eq!(upstream.next().await["selector"], ">fx/b");
    first.unsubscribe("fx/b").await;
    assert_eq!(upstream.next().await["selector"], ">fx/b");
    setup.source.client().await.retain("fx/a", "1").await;
    second.gets(&["fx/a=1"]).await;
    drop(second);
    assert_eq!(upstream.next().await, json!({"op": "unwanted", "branch": "fx", "selector": ">fx/a"}));
    setup.has(&[]).await;
}

#[tokio::test]
async fn nothing_is_left_after_churn_with_cut_links() {
    let (source, target) = (Broker::start(Kind::Relay).await, Broker::start(Kind::Relay).await);
    let ((upstream, source_config), (downstream, target_config)) = (source.proxied().await, target.proxied().await);
    let relay = Relay::ready(bridge(source_config, target_config, on_demand("fx"))).await;
    let mut clients = futures::future::join_all((0..20).map(|_| target.client())).await;
    let mut random = fastrand::Rng::with_seed(3);
    for step in 0..1000 {
        let (client, topic) = (&mut clients[random.usize(..20)], format!("fx/{}", random.u8(..10)));
        if random.bool() {
            client.subscribe(&topic).await
        } else {
            client.unsubscribe(&topic).await
        }
        if step % 150 == 149 {
            [&upstream, &downstream][random.usize(..2)].cut();
        }
    }
    until("all ten are held", async || source.held().await.len(), |count| *count == 10).await;
    clients.clear();
    source.holds(&[]).await;
    relay
        .reports("the demand table is empty", |service| {
            service["targets"][0]["wantedCount"] == 0 && service["state"] == "idle"
        })
        .await;
}

on_each!(a_swap_made_while_the_relay_is_down_is_followed);
async fn a_swap_made_while_the_relay_is_down_is_followed(kind: Kind) {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(kind).await);
    let (mut client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
    let mut relay = Relay::new(bridge(source.config(), target.config(), on_demand("fx")));
    for (topic, next) in [("fx/a", "fx/b"), ("fx/b", "fx/c")] {
        relay.launch().await;
        relay.reports("something is subscribed", |service| service["state"] == "streaming").await;
        publisher.publish(topic, "1").await;
        client.gets(&[&format!("{topic}=1")]).await;
        relay.kill();
        client.subscribe(next).await;
        client.unsubscribe(topic).await;
    }
}

#[tokio::test]
async fn ten_thousand_subscriptions_come_back_together_over_a_slow_link() {
    let setup = Embedded::start(on_demand("fx")).await;
    setup.proxy.set(Fault::Delay(Duration::from_millis(50)));
    let mut client = setup.ws().await;
    client.send(requests("subscribe", "selector", (0..10_000).map(|n| format!("fx/{n}")))).await.unwrap();
    setup.relay.reports("all are open", |service| service["subscriptionCount"] == 10_000).await;
    let cut = Instant::now();
    setup.proxy.cut();
    setup
        .relay
        .reports("all are back", |service| service["sourceReconnects"] == 1 && service["subscriptionCount"] == 10_000)
        .await;
    // One at a time, they would take a thousand seconds.
    assert!(cut.elapsed() < Duration::from_secs(10));
    assert_eq!(setup.source.held().await.len(), 10_000);
}

#[tokio::test]
async fn invented_topics_fold_into_one_subscription_to_the_branch() {
    let setup = Embedded::start(on_demand("fx")).await;
    let mut publisher = setup.source.client().await;
    publisher.retain("secret/a", "no").await;
    let mut greedy = setup.ws().await;
    for part in 0..20 {
        greedy.send(requests("subscribe", "selector", (0..10_000).map(|n| format!("fx/{part}-{n}")))).await.unwrap();
    }
    greedy.call(json!({"op": "ping"})).await;
    setup
        .relay
        .reports("one subscription is left", |service| {
            service["subscriptionCount"] == 1 && service["targets"][0]["wantedCount"] == 200_001
        })
        .await;
    setup.relay.logs("maxSubscriptions").await;
    let mut everything = setup.subscriber("#").await;
    setup.source.holds(&["fx//"]).await;
    publisher.retain("fx/real", "1").await;
    everything.gets(&["fx/real=1"]).await;
    assert!(setup.relay.process().memory("VmHWM") < 600.0);
}

#[tokio::test]
async fn somebody_elses_topic_is_left_alone_and_taken_over_when_it_goes() {
    let setup = Embedded::start(on_demand("fx")).await;
    let (mut theirs, mut publisher) = (setup.subscriber("other").await, setup.source.client().await);
    for name in ["fx/a", "fx/b"] {
        publisher.retain(name, "remote").await;
    }
    theirs.retain("fx/a", "local").await;
    let (mut client, _other) = (setup.subscriber("fx/a").await, setup.subscriber("fx/b").await);
    setup.source.holds(&["fx/b"]).await;
    let wide = setup.subscriber("fx/#").await;
    setup.source.holds_all_of("fx").await;
    publisher.retain("fx/a", "newer").await;
    publisher.retain("fx/b", "newer").await;
    setup.has(&["fx/a=local", "fx/b=newer"]).await;
    theirs.retain("fx/a", "").await;
    client.gets(&["fx/a=local", "fx/a=newer"]).await;
    drop(wide);
    setup.source.holds(&["fx/a", "fx/b"]).await;
}

#[tokio::test]
async fn demand_runs_backwards_through_the_mapping() {
    let mapped = json!({"topicMappingFunction": "dst/<path(1)>", "onDemandPublication": {"sourceTopicBranch": "src"}});
    let setup = Embedded::start(merged(on_demand("dst"), mapped)).await;
    let mut client = setup.subscriber("dst/a").await;
    setup.source.holds(&["src/a"]).await;
    setup.source.client().await.retain("src/a", "1").await;
    client.gets(&["dst/a=1"]).await;
}

#[tokio::test]
async fn a_selector_may_open_an_unrelated_tree() {
    let setup = Embedded::start(merged(on_demand("trigger"), always("?rates//"))).await;
    setup.source.client().await.retain("rates/usd", "4").await;
    let client = setup.subscriber("trigger/anything").await;
    setup.has(&["rates/usd=4"]).await;
    drop(client);
    setup.has(&[]).await;
    setup.source.holds(&[]).await;
}

#[tokio::test]
async fn a_regular_expression_is_applied_exactly_and_later_demand_still_gets_its_value() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Relay).await);
    let _relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx"))).await;
    let mut publisher = source.client().await;
    publisher.retain("fx/AUD", "1").await;
    publisher.retain("fx/EUR", "2").await;
    let mut client = Ws::connect(&target.url()).await.unwrap();
    client.send(json!({"op": "subscribe", "selector": "?fx/E.*"})).await.unwrap();
    assert_eq!(client.next().await["path"], "fx/EUR");
    assert_eq!(client.call(json!({"op": "fetch", "selector": "fx/AUD"})).await.len(), 1);
    target.subscriber("fx/AUD").await.gets(&["fx/AUD=1"]).await;
    source.holds(&["fx/+"]).await;
}

#[tokio::test]
async fn the_other_two_types_of_service_work_always_on_and_on_demand() {
    for demanded in [false, true] {
        let (remote, local) = (Broker::start(Kind::Relay).await, Broker::start(Kind::Relay).await);
        let settings = |branch: &str| {
            merged(
                json!({"topicMappingFunction": format!("{branch}/<path(0)>")}),
                if demanded { on_demand(branch) } else { json!({}) },
            )
        };
        let selector = if demanded { json!({}) } else { always("?fx//") };
        let services = json!([
            {"serviceName": "out", "serviceType": "STREAM_TO_REMOTE", "config": {"sharedConfigName": "remote", "framework": selector, "application": settings("far")}},
            {"serviceName": "across", "serviceType": "LOCAL_TO_LOCAL", "config": {"framework": {"sink": selector}, "application": settings("near")}},
        ]);
        let _relay = Relay::ready(json!({"diffusion": local.config(), "sharedConfigs": [shared("remote", remote.config())], "services": services})).await;
        local.client().await.retain("fx/a", "1").await;
        assert_eq!(local.held().await.is_empty(), demanded);
        remote.subscriber("far/fx/a").await.gets(&["far/fx/a=1"]).await;
        local.subscriber("near/fx/a").await.gets(&["near/fx/a=1"]).await;
    }
}

on_each!(another_relays_subscription_is_demand);
async fn another_relays_subscription_is_demand(middle: Kind) {
    let (source, middle, target) =
        (Broker::start(Kind::Relay).await, Broker::start(middle).await, Broker::start(Kind::Relay).await);
    let _first = Relay::ready(bridge(source.config(), middle.config(), on_demand("fx"))).await;
    let _second = Relay::ready(bridge(middle.config(), target.config(), on_demand("fx"))).await;
    source.client().await.retain("fx/a", "1").await;
    let mut client = target.subscriber("fx/a").await;
    client.gets(&["fx/a=1"]).await;
    drop(client);
    source.holds(&[]).await;
}

on_each!(both_ways_on_one_tree_gives_no_echo_and_both_release: ws, mqtt, nats, rabbitmq);
async fn both_ways_on_one_tree_gives_no_echo_and_both_release(kind: Kind) {
    let (far, near) = (Broker::start(kind).await, Broker::start(kind).await);
    let mut config = bridge(
        far.config(),
        merged(near.config(), if kind == Kind::Nats { near.leaf() } else { json!({}) }),
        on_demand("fx"),
    );
    let back = json!({"serviceName": "back", "serviceType": "STREAM_TO_REMOTE", "config": {"sharedConfigName": "source", "application": on_demand("fx")}});
    config["services"].as_array_mut().unwrap().push(back);
    let relay = Relay::ready(config).await;
    let all_are = async |state: &str| {
        until(
            state,
            async || relay.services().await,
            |services| services.iter().all(|service| service["state"] == state),
        )
        .await
    };
    let (mut there, mut here, mut publisher) =
        (far.subscriber("fx/#").await, near.subscriber("fx/#").await, far.client().await);
    all_are("streaming").await;
    for payload in ["same", "same"] {
        publisher.publish("fx/a", payload).await;
    }
    here.gets(&["fx/a=same", "fx/a=same"]).await;
    near.client().await.publish("fx/b", "end").await;
    there.gets(&["fx/a=same", "fx/a=same", "fx/b=end"]).await;
    here.gets(&["fx/b=end"]).await;
    futures::join!(here.leave(), there.leave());
    all_are("idle").await;
    futures::join!(far.holds(&[]), near.holds(&[]));
}

on_each!(one_server_under_two_names_is_not_copied_forever: ws, mqtt, nats, rabbitmq);
async fn one_server_under_two_names_is_not_copied_forever(kind: Kind) {
    let server = Broker::start(kind).await;
    let (_proxy, other_name) = server.proxied().await;
    let relay = Relay::ready(bridge(
        other_name,
        server.config(),
        merged(always("#a////b////?copy//"), json!({"topicMappingFunction": "copy/<path(0)>"})),
    ))
    .await;
    let (mut client, mut publisher) = (server.subscriber("copy/#").await, server.client().await);
    publisher.publish("a", "1").await;
    relay.reports("the copy has come back", |service| service["targets"][0]["filtered"] == 1).await;
    publisher.publish("b", "2").await;
    client.gets(&["copy/a=1", "copy/b=2"]).await;
}

on_each!(each_message_comes_once_while_demand_widens_and_narrows);
async fn each_message_comes_once_while_demand_widens_and_narrows(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(Kind::Relay).await);
    let relay = Relay::ready(bridge(
        source.config(),
        target.config(),
        merged(on_demand("fx"), json!({"onDemandPublication": {"releaseDelayMs": 0}})),
    ))
    .await;
    let (mut steady, mut publisher) = (target.subscriber("fx/a/b").await, source.client().await);
    let mut fickle = Ws::connect(&target.url()).await.unwrap();
    relay.reports("it is subscribed", |service| service["state"] == "streaming").await;
    let mut random = fastrand::Rng::with_seed(11);
    for n in 0..600 {
        let selector = ["?fx//", "?fx/.*/b", "?fx/a/.*", "?fx/a//"][random.usize(..4)];
        fickle
            .call(json!({"op": if random.u8(..3) == 0 { "subscribe" } else { "unsubscribe" }, "selector": selector}))
            .await;
        publisher.retain("fx/a/b", n.to_string()).await;
    }
    for n in 0..600 {
        steady.gets(&[&format!("fx/a/b={n}")]).await;
    }
}

on_each!(a_restarted_source_holds_exactly_what_is_wanted_now);
async fn a_restarted_source_holds_exactly_what_is_wanted_now(kind: Kind) {
    let (mut source, target) = (Broker::start(kind).await, Broker::start(Kind::Relay).await);
    let relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx"))).await;
    let mut client = target.subscriber("fx/a").await;
    client.subscribe("fx/b").await;
    source.holds(&["fx/a", "fx/b"]).await;
    source.stop().await;
    relay.is_unready("source").await;
    client.unsubscribe("fx/b").await;
    client.subscribe("fx/c").await;
    relay.reports("b is released", |service| service["targets"][0]["wanted"] == json!([">fx/a", ">fx/c"])).await;
    source.launch().await;
    relay.is_ready().await;
    assert_eq!(source.held().await, ["fx/a", "fx/c"]);
}

on_each!(what_an_earlier_run_subscribed_to_is_let_go: mqtt, rabbitmq);
async fn what_an_earlier_run_subscribed_to_is_let_go(kind: Kind) {
    let (source, target) = (Broker::start(kind).await, Broker::start(Kind::Relay).await);
    let (proxy, through) = target.proxied().await;
    let mut relay = Relay::ready(bridge(source.config(), through, on_demand("fx"))).await;
    let (mut stays, goes, mut publisher) =
        (target.subscriber("fx/a").await, target.subscriber("fx/b/#").await, source.client().await);
    source.holds(&["fx/a", "fx/b/#"]).await;
    relay.kill();
    drop(goes);
    publisher.publish("fx/a", "while away").await;
    publisher.publish("fx/b/c", "unwanted").await;
    // Until demand is known again, nothing is let go, and nothing is thrown away.
    proxy.set(Fault::Down);
    relay.launch().await;
    relay.reports("both are pending", |service| service["targets"][0]["pending"] == 2).await;
    assert_eq!(source.held().await, ["fx/a", "fx/b/#"]);
    proxy.set(Fault::None);
    stays.gets(&["fx/a=while away"]).await;
    source.holds(&["fx/a"]).await;
}
