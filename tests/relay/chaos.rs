//! Numbered messages over all five kinds, through a seeded schedule of faults.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` set the length and the schedule.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::support::*;

const RECOVERY: Duration = Duration::from_secs(5);
const MEMORY_GROWTH_MIB: f64 = 16.0;

/// What happened on one path.
#[derive(Clone, Default)]
struct Ledger {
    at_least_once: bool,
    is_subscribed: bool,
    /// The numbers that the source confirmed.
    published: Vec<u64>,
    arrived: Vec<u64>,
}

#[derive(Clone, Default)]
struct Record {
    ledgers: Vec<Ledger>,
    recoveries: Vec<Duration>,
    memory: Vec<f64>,
    /// Subscriptions that the sources still held after every subscriber had left.
    leaked: Vec<String>,
}

impl Record {
    /// A summary, and what is wrong.
    fn judge(&self) -> (String, Vec<&'static str>) {
        let (mut lost, mut missed, mut repeats, mut disordered, mut published) = (0, 0, 0, 0, 0);
        for ledger in &self.ledgers {
            let mut seen = std::collections::BTreeSet::new();
            for number in &ledger.arrived {
                let is_late = seen.last().is_some_and(|highest| highest > number);
                if seen.insert(*number) { disordered += usize::from(is_late) } else { repeats += 1 }
            }
            *(if ledger.at_least_once { &mut lost } else { &mut missed }) +=
                ledger.published.iter().filter(|number| !seen.contains(number)).count();
            published += ledger.published.len();
        }
        let slowest = self.recoveries.iter().max().copied().unwrap_or_default();
        let [early, late] = [&self.memory[..self.memory.len() / 2], &self.memory[self.memory.len() / 2..]]
            .map(|half| half.iter().copied().fold(0.0, f64::max));
        let verdicts = [
            (lost > 0, "loss"),
            (repeats > published / 10, "repeats"),
            (disordered > 0, "order"),
            (slowest > RECOVERY, "recovery"),
            (late - early > MEMORY_GROWTH_MIB, "memory"),
            (!self.leaked.is_empty(), "leak"),
        ];
        let summary = format!(
            "{} faults, {published} messages: {lost} lost on at-least-once paths, {missed} missed on the others, {repeats} repeats, {disordered} out of order, \
             slowest recovery {slowest:.2?}, peak memory {early:.1} then {late:.1} MiB, leaked {:?}",
            self.recoveries.len(),
            self.leaked
        );
        (summary, verdicts.into_iter().filter(|(found, _)| *found).map(|(_, name)| name).collect())
    }
}

#[test]
fn the_checker_catches_a_planted_fault_of_each_kind() {
    let ledger = Ledger {
        at_least_once: true,
        published: (0..20).collect(),
        arrived: (0..20).chain([19]).collect(),
        ..Ledger::default()
    };
    let good =
        Record { ledgers: vec![ledger], recoveries: vec![RECOVERY], memory: vec![10.0, 11.0], leaked: Vec::new() };
    assert_eq!(good.judge().1, [""; 0]);
    type Plant = fn(&mut Record);
    let plants: [(&str, Plant); 6] = [
        ("loss", |record| _ = record.ledgers[0].arrived.remove(5)),
        ("repeats", |record| record.ledgers[0].arrived.extend(0..5)),
        ("order", |record| record.ledgers[0].arrived.swap(5, 6)),
        ("recovery", |record| record.recoveries.push(RECOVERY * 2)),
        ("memory", |record| record.memory[1] = 50.0),
        ("leak", |record| record.leaked.push("fx/a".into())),
    ];
    for (name, plant) in plants {
        let mut record = good.clone();
        plant(&mut record);
        assert_eq!(record.judge().1, [name]);
    }
}

async fn publish(kind: Kind, url: String, topic: String, ledger: Arc<Mutex<Ledger>>) {
    let mut number = 0;
    loop {
        if let Ok(mut client) = Client::connect(kind, &url).await {
            loop {
                number += 1;
                let Ok(Ok(())) =
                    timeout(RECOVERY / 5, client.try_publish(&topic, number.to_string().as_bytes(), false)).await
                else {
                    break;
                };
                ledger.lock().published.push(number);
                sleep(Duration::from_millis(20)).await;
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
}

async fn subscribe(kind: Kind, url: String, topic: String, ledger: Arc<Mutex<Ledger>>) {
    loop {
        if let Ok(mut client) = Client::connect(kind, &url).await
            && client.try_subscribe(&topic).await.is_ok()
        {
            ledger.lock().is_subscribed = true;
            while let Ok(got) = client.try_next().await {
                ledger.lock().arrived.extend(String::from_utf8_lossy(&got.payload).parse::<u64>());
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
}

pub async fn ask_jetstream(client: &async_nats::Client, subject: String, body: String) -> Value {
    let reply = timeout(RECOVERY / 5, client.request(subject, body.into())).await.ok().and_then(Result::ok);
    reply.and_then(|reply| serde_json::from_slice(&reply.payload).ok()).unwrap_or_default()
}

async fn append(client: async_nats::Client, topic: String, ledger: Arc<Mutex<Ledger>>) {
    for number in 1u64.. {
        if ask_jetstream(&client, topic.replace('/', "."), number.to_string()).await["seq"].as_u64() > Some(0) {
            ledger.lock().published.push(number);
        }
        sleep(Duration::from_millis(20)).await;
    }
}

async fn read_stream(client: async_nats::Client, ledger: Arc<Mutex<Ledger>>) {
    ledger.lock().is_subscribed = true;
    loop {
        let next = json!({"seq": ledger.lock().arrived.len() + 1}).to_string();
        match ask_jetstream(&client, "$JS.API.STREAM.MSG.GET.OUT".into(), next).await["message"]["data"].as_str() {
            Some(data) => {
                let text = String::from_utf8(BASE64_STANDARD.decode(data).unwrap()).unwrap();
                ledger.lock().arrived.push(text.parse().unwrap());
            }
            None => sleep(Duration::from_millis(20)).await,
        }
    }
}

/// The first two are never restarted, since their subscribers would miss what the relay has delivered. The last two
/// keep their messages through a restart.
const SERVERS: [(Kind, &str); 8] = [
    (Kind::Mqtt, ""),
    (Kind::RabbitMq, ""),
    (Kind::Nats, ""),
    (Kind::Redis, ""),
    (Kind::Relay, ""),
    (Kind::Mqtt, ""),
    (Kind::Nats, "jetstream { store_dir: js }"),
    (Kind::Mqtt, "persistence true"),
];
const STREAMS: usize = 6;
const PERSISTENT: usize = 7;
/// From each server to another. The paths from the first six are on demand.
const TARGETS: [usize; 8] = [1, 0, 3, 4, 5, 2, 1, STREAMS];

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_relay_heals_alone() {
    let setting = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(setting("CHAOS_SEED", 1));
    let mut servers = futures::future::join_all(SERVERS.map(|(kind, settings)| Broker::with(kind, settings))).await;
    let streams = async_nats::connect(servers[STREAMS].url()).await.unwrap();
    for (name, from) in [("IN", STREAMS), ("OUT", PERSISTENT)] {
        let config = json!({"name": name, "subjects": [format!("p{from}.>")]}).to_string();
        streams.request(format!("$JS.API.STREAM.CREATE.{name}"), config.into()).await.unwrap();
    }
    let (proxies, configs): (Vec<Proxy>, Vec<Value>) =
        futures::future::join_all(servers.iter().map(Broker::proxied)).await.into_iter().unzip();
    let shared_configs: Vec<Value> = configs
        .into_iter()
        .enumerate()
        .map(|(i, config)| {
            shared(&i.to_string(), merged(config, json!({"heartbeatMs": 1000, "reconnectIntervalMs": null})))
        })
        .collect();
    let service = |(from, to): (usize, usize)| {
        let reading = match from {
            STREAMS => json!({"sourceStream": "IN"}),
            PERSISTENT => always(&format!("?p{from}//")),
            _ => merged(on_demand(&format!("p{from}")), json!({"onDemandPublication": {"releaseDelayMs": 1000}})),
        };
        let writing = json!({"fanout": [{"name": "m", "sharedConfigName": to.to_string()}]});
        service(&format!("p{from}"), &from.to_string(), merged(reading, writing))
    };
    let services: Vec<Value> = TARGETS.into_iter().enumerate().map(service).collect();
    let mut relay = Relay::ready(
        json!({"diffusion": {"listen": "127.0.0.1:0"}, "sharedConfigs": shared_configs, "services": services}),
    )
    .await;

    let ledgers: [_; SERVERS.len()] = std::array::from_fn(|from| {
        Arc::new(Mutex::new(Ledger { at_least_once: !(2..STREAMS).contains(&from), ..Ledger::default() }))
    });
    let (mut publishers, mut subscribers) = (tokio::task::JoinSet::new(), tokio::task::JoinSet::new());
    for (from, (to, ledger)) in TARGETS.into_iter().zip(ledgers.clone()).enumerate() {
        match to {
            STREAMS => subscribers.spawn(read_stream(streams.clone(), ledger)),
            _ => subscribers.spawn(subscribe(servers[to].kind, servers[to].url(), format!("p{from}/a"), ledger)),
        };
    }
    until("all have subscribed", async || ledgers.iter().all(|ledger| ledger.lock().is_subscribed), |all| *all).await;
    until(
        "every path is open",
        async || relay.services().await,
        |services| services.iter().all(|service| service["state"] == "streaming"),
    )
    .await;
    for (from, (server, ledger)) in servers.iter().zip(ledgers.clone()).enumerate() {
        match from {
            STREAMS => publishers.spawn(append(streams.clone(), format!("p{from}/a"), ledger)),
            _ => publishers.spawn(publish(server.kind, server.url(), format!("p{from}/a"), ledger)),
        };
    }
    let mut record = Record::default();
    for _ in 0..setting("CHAOS_FAULTS", 20) {
        let (which, time, fault) =
            (random.usize(..SERVERS.len()), Duration::from_millis(random.u64(20..400)), random.u8(..20));
        let restarted = random.usize(2..SERVERS.len());
        match fault {
            0..7 => proxies[which].cut(),
            7..15 => proxies[which].set(
                [
                    Fault::Down,
                    Fault::Down,
                    Fault::Down,
                    Fault::Silent,
                    Fault::Frozen,
                    Fault::RepliesHeld,
                    Fault::Delay(time / 4),
                    Fault::Delay(time / 4),
                ][usize::from(fault - 7)],
            ),
            // Mosquitto saves its sessions only at a clean stop.
            15..17 if restarted == PERSISTENT => servers[restarted].process.take().unwrap().terminate().await,
            15..17 => servers[restarted].stop().await,
            17..19 => relay.kill(),
            _ => relay.process().signal("STOP"),
        }
        sleep(if fault < 7 { Duration::ZERO } else { time }).await;
        match fault {
            0..15 => proxies[which].set(Fault::None),
            15..17 => servers[restarted].launch().await,
            17..19 => relay.launch().await,
            _ => relay.process().signal("CONT"),
        }
        let (ended, marks) = (
            Instant::now(),
            ledgers.each_ref().map(|ledger| ledger.lock().published.last().map_or(0, |last| last + 1)),
        );
        let flowing = async || {
            ledgers
                .iter()
                .zip(marks)
                .map(|(ledger, mark)| ledger.lock().arrived.last() > Some(&mark))
                .collect::<Vec<_>>()
        };
        until(&format!("every path flows after fault {fault} on server {which}"), flowing, |flowing| {
            flowing.iter().all(|flows| *flows)
        })
        .await;
        record.recoveries.push(ended.elapsed());
        record.memory.push(relay.process().memory("VmRSS"));
    }
    publishers.shutdown().await;
    let has_all = |ledger: &Arc<Mutex<Ledger>>| {
        Some(ledger.lock())
            .is_some_and(|ledger| !ledger.at_least_once || ledger.arrived.iter().max() >= ledger.published.last())
    };
    until("the last messages have come", async || ledgers.iter().all(has_all), |done| *done).await;
    subscribers.shutdown().await;
    until(
        "the relay is idle",
        async || relay.services().await,
        |services| services[..STREAMS].iter().all(|service| service["state"] == "idle"),
    )
    .await;
    record.leaked = futures::future::join_all(servers[..STREAMS].iter().map(Broker::held)).await.concat();
    record.ledgers = ledgers.iter().map(|ledger| ledger.lock().clone()).collect();
    let (summary, findings) = record.judge();
    println!("{summary}");
    assert_eq!(findings, [""; 0]);
}
