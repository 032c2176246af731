//! What watching demand costs the watched server, when that has many clients and nothing changes.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use crate::support::*;
use crate::{figure, state};

const CLIENTS: usize = 10_000;
/// Two of RabbitMQ's snapshots, and several of the slowest polls.
const TIME: Duration = Duration::from_secs(60);

/// The server's CPU, in % of a core.
async fn load(cpu: impl Fn() -> f64) -> f64 {
    let (before, began) = (cpu(), Instant::now());
    sleep(TIME).await;
    100.0 * (cpu() - before) / began.elapsed().as_secs_f64()
}

pub async fn run() {
    allow_many_files();
    let servers = [
        (Kind::Nats, false, "ping_interval: 1h"),
        (Kind::Nats, true, "ping_interval: 1h"),
        (Kind::Redis, false, "maxclients 11000"),
        (Kind::Mqtt, false, "sys_interval 10"),
        (Kind::RabbitMq, false, ""),
    ];
    for (kind, leaf, settings) in servers {
        let (source, target) = (Broker::start(Kind::Relay).await, Broker::with(kind, settings).await);
        let node = if kind == Kind::RabbitMq { Some(Node::shared().await) } else { None };
        let cpu = || node.map_or_else(|| target.process.as_ref().unwrap().cpu(), Node::cpu);
        let config = bridge(
            source.config(),
            merged(target.config(), if leaf { target.leaf() } else { json!({}) }),
            on_demand("fx"),
        );
        let _crowd = target.crowd(CLIENTS).await;
        sleep(Duration::from_secs(10)).await;
        let alone = load(cpu).await;
        let _relay = Relay::ready(config).await;
        let watched = load(cpu).await;
        let name = format!("{}{}", kind.profile().name, if leaf { " with `leafUrl`" } else { "" });
        state(
            &format!("{name}, watched with 10,000 clients, {} unwatched: its added CPU, % of a core", figure(alone)),
            watched - alone,
            ..=5.0,
        );
        let (mut publisher, mut client, mut slowest) = (source.client().await, target.client().await, 0f64);
        for name in (0..3).map(|n| format!("fx/{n}")) {
            publisher.retain(&name, "1").await;
            let began = Instant::now();
            client.subscribe(&name).await;
            client.gets(&[&format!("{name}=1")]).await;
            slowest = slowest.max(began.elapsed().as_secs_f64());
        }
        state("The same: subscribe to first value, slowest of 3, s", slowest, ..);
    }
}
