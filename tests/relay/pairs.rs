//! One story, told over every pair of kinds.

use crate::support::*;

macro_rules! from {
    ($($source:ident),*) => {$(
        mod $source {
            async fn to(target: crate::support::Kind) {
                super::story(kind!($source), target).await;
            }
            on_each!(to);
        }
    )*};
}

from!(ws, mqtt, nats, redis, rabbitmq);

/// Waits until both the source and the relay say that exactly this one topic is subscribed.
async fn opened(source: &Broker, relay: &Relay, path: &str) {
    source.holds(&[path]).await;
    relay
        .reports("one subscription is confirmed", |service| {
            service["subscriptions"][0] == format!(">{path}") && service["state"] != "down"
        })
        .await;
}

async fn story(source: Kind, target: Kind) {
    let (mut source, mut target) = (Broker::start(source).await, Broker::start(target).await);
    let mut relay = Relay::ready(bridge(source.config(), target.config(), on_demand("fx/"))).await;
    let mut publisher = source.client().await;

    // Nothing before demand, and then only what is wanted.
    publisher.publish("fx/a", "early").await;
    assert_eq!(source.held().await, [""; 0]);
    let mut one = target.subscriber("fx/a").await;
    opened(&source, &relay, "fx/a").await;
    publisher.publish("fx/b", "unwanted").await;
    publisher.publish("fx/a", "1").await;
    one.gets(&["fx/a=1"]).await;
    assert_eq!(relay.services().await[0]["messagesIn"], 1);

    // Identical bytes.
    for payload in [(0..=255).collect(), Vec::new(), b" { \"a\" :[1.50 ,\t2e3] }\r\n".to_vec(), vec![b'x'; 300_000]] {
        publisher.publish("fx/a", &payload).await;
        assert_eq!(one.next().await.payload, payload);
    }

    // A wildcard is cut down to the branch, and the overlap with `fx/a` brings no second copy.
    let all = target.subscriber("#").await;
    source.holds_all_of("fx").await;
    let mut other = target.subscriber("fx/b/c").await;
    for (name, payload) in [("fxx/a", "outside"), ("fx/a", "2"), ("fx/b/c", "3"), ("fx/a", "4")] {
        publisher.publish(name, payload).await;
    }
    one.gets(&["fx/a=2", "fx/a=4"]).await;
    other.gets(&["fx/b/c=3"]).await;

    // It narrows, and then lets go.
    futures::join!(all.leave(), other.leave());
    opened(&source, &relay, "fx/a").await;
    one.leave().await;
    source.holds(&[]).await;

    // A subscriber older than the relay.
    relay.stop().await;
    let mut older = target.subscriber("fx/old").await;
    relay.launch().await;
    relay.reports("something is subscribed", |service| service["state"] == "streaming").await;
    publisher.publish("fx/old", "5").await;
    older.gets(&["fx/old=5"]).await;

    // The shared RabbitMQ node can be slow enough to confirm that spooling is right.
    let has_spooled = relay.path("topic-relay-data/store").exists();
    assert!(!has_spooled || target.kind == Kind::RabbitMq, "a healthy path spools nothing");

    // Either server restarts empty.
    source.restart().await;
    relay
        .reports("the source is back", |service| service["sourceReconnects"] != 0 && service["subscriptionCount"] != 0)
        .await;
    let has_session = matches!(source.kind, Kind::Mqtt | Kind::RabbitMq);
    assert_eq!(relay.services().await[0]["sourceGaps"], u64::from(has_session));
    until("the source holds something", async || source.held().await, |held| !held.is_empty()).await;
    let mut publisher = source.client().await;
    publisher.publish("fx/old", "6").await;
    older.gets(&["fx/old=6"]).await;
    relay.reports("it is confirmed", |service| service["targets"][0]["pending"] == 0).await;
    drop(older);
    target.restart().await;
    let is_back = |target: &serde_json::Value| target["reconnects"] != 0 && target["demandUnknown"].is_null();
    relay
        .reports("the target is back", |service| {
            is_back(&service["targets"][0]) && service["state"] != "down" && service["subscriptionCount"] == 0
        })
        .await;
    let mut newer = target.subscriber("fx/new").await;
    opened(&source, &relay, "fx/new").await;
    publisher.publish("fx/new", "7").await;
    newer.gets(&["fx/new=7"]).await;
}
