//! Several relays from one configuration: apart, and as a cluster.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::brokers::nats_cluster;
use crate::delivery::{drain, pour};
use crate::support::*;

fn clustered(config: Value, nodes: &[Broker]) -> Value {
    let urls: Vec<_> = nodes.iter().map(Broker::url).collect();
    merged(config, json!({"id": "edge", "global": {"application": {"cluster": {"url": urls}}}}))
}

async fn streaming(relay: &Relay) -> usize {
    relay.services().await.iter().filter(|service| service["state"] == "streaming").count()
}

async fn share(relays: &[Relay], expected: &[usize]) {
    until(
        "the services are shared",
        async || futures::future::join_all(relays.iter().map(streaming)).await,
        |counts| counts == expected,
    )
    .await;
}

#[tokio::test]
async fn two_relays_from_one_file_have_client_ids_of_their_own_that_survive_a_restart() {
    let (source, target) = (Broker::start(Kind::Mqtt).await, Broker::start(Kind::Nats).await);
    let mut first =
        Relay::ready(merged(bridge(source.config(), target.config(), always("a")), json!({"id": "edge"}))).await;
    let elsewhere = json!({"global": {"application": {"admin": {"listen": "127.0.0.1:0"}}}});
    first.configure(merged(
        merged(bridge(source.config(), target.config(), always("a")), json!({"id": "edge"})),
        elsewhere,
    ));
    let start = |log: &str| {
        Process::start(
            std::process::Command::new(BINARY)
                .arg("run")
                .current_dir(first.folder.path())
                .env("TMPDIR", first.folder.path()),
            &first.path(log),
        )
    };
    let subscribers = async || {
        source
            .process
            .as_ref()
            .unwrap()
            .log()
            .lines()
            .filter_map(|line| Some(line.strip_suffix(" 1 a")?.split(' ').nth(1)?.to_owned()))
            .collect::<Vec<_>>()
    };
    let second = start("second");
    until("both have subscribed", &subscribers, |ids| ids.len() == 2).await;
    drop(second);
    let _again = start("again");
    let ids = until("the second is back", &subscribers, |ids| ids.len() == 3).await;
    assert!(ids[0] != ids[1] && ids[1] == ids[2], "{ids:?}");
    assert_eq!(first.services().await[0]["sourceReconnects"], 0);
    first.stop().await;
}

#[tokio::test]
async fn a_standby_takes_over_what_was_unacknowledged_and_a_resumed_relay_stands_down() {
    let (source, target, store) = (
        Broker::start(Kind::Mqtt).await,
        Broker::start(Kind::Nats).await,
        [Broker::with(Kind::Nats, "jetstream { store_dir: js }").await],
    );
    let config = clustered(bridge(source.config(), target.config(), on_demand("fx")), &store);
    let mut client = target.subscriber("fx/#").await;
    let mut relays = vec![Relay::ready(config.clone()).await];
    relays.push(Relay::ready(config).await);
    share(&relays, &[1, 0]).await;
    relays[0].process().signal("STOP");
    pour(&source, 1..=100, 0).await;
    assert_eq!(drain(&mut client, 1..=100).await, 0);
    relays[0].process().signal("CONT");
    relays[0].logs("standing down").await;
    relays[0].reports("it stands by", |service| service["state"] == "standby").await;
    pour(&source, 101..=200, 0).await;
    assert_eq!(drain(&mut client, 101..=200).await, 0);

    // A clean stop hands over without waiting for the lease.
    relays[1].stop().await;
    let stopped = Instant::now();
    share(&relays[..1], &[1]).await;
    assert!(stopped.elapsed() < Duration::from_millis(2900), "{:?}", stopped.elapsed());
}

#[tokio::test]
async fn thirty_services_spread_over_three_relays_and_survive_losing_a_relay_or_a_node() {
    let (source, target, mut nodes) =
        (Broker::start(Kind::Nats).await, Broker::start(Kind::Nats).await, nats_cluster().await);
    let services: Vec<Value> =
        (0..30).map(|n| service(&format!("s{n}"), "source", on_demand(&format!("fx/{n}")))).collect();
    let config = clustered(
        json!({"diffusion": target.config(), "sharedConfigs": [shared("source", source.config())], "services": services}),
        &nodes,
    );
    let (mut client, mut publisher) = (target.subscriber("fx/#").await, source.client().await);
    let mut relays = futures::future::join_all([(); 3].map(|()| Relay::start(config.clone()))).await;
    let mut each_comes_once = async || {
        for n in (0..30).chain([0]) {
            publisher.publish(&format!("fx/{n}/a"), "1").await;
            client.gets(&[&format!("fx/{n}/a=1")]).await;
        }
    };
    share(&relays, &[10, 10, 10]).await;
    each_comes_once().await;

    relays.pop();
    let killed = Instant::now();
    share(&relays, &[15, 15]).await;
    assert!(killed.elapsed() < Duration::from_secs(5), "{:?}", killed.elapsed());
    println!("a relay was killed: all services were back after {:?}", killed.elapsed());
    each_comes_once().await;

    // The worst node to lose is the one that leads the bucket's stream.
    let listed =
        async_nats::connect(nodes[0].url()).await.unwrap().request("$JS.API.STREAM.LIST", "".into()).await.unwrap();
    let leader = serde_json::from_slice::<Value>(&listed.payload).unwrap()["streams"][0]["cluster"]["leader"].take();
    nodes.retain(|node| {
        !node.process.as_ref().unwrap().log().contains(&format!("Name:     {}", leader.as_str().unwrap()))
    });
    assert_eq!(nodes.len(), 2);
    let (killed, mut last_gap) = (Instant::now(), Duration::ZERO);
    let mut look = async || {
        if streaming(&relays[0]).await + streaming(&relays[1]).await < 30 {
            last_gap = killed.elapsed();
        }
        killed.elapsed() - last_gap
    };
    until("they have all run for more than a lease", &mut look, |steady| *steady > Duration::from_secs(4)).await;
    println!("the leading NATS node was killed: all services were back after {last_gap:?}");
    share(&relays, &[15, 15]).await;
    each_comes_once().await;
}
