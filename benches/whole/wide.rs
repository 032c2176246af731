//! Inputs that the relay was not tuned to. One short run each: these are for finding outliers.

use std::time::{Duration, Instant};

use serde_json::json;
use topic_relay::connector::{Dial, Endpoint};
use topic_relay::net::TlsFiles;

use crate::load::{Load, Reader, dial};
use crate::peers::{MOSQUITTO, mirrored};
use crate::support::*;
use crate::{figure, median, state};

fn brief() -> Load {
    Load { time: Duration::from_secs(1), ..Load::default() }
}

async fn start(kind: Kind) -> Broker {
    Broker::with(kind, if kind == Kind::Mqtt { MOSQUITTO } else { "" }).await
}

/// From a new subscription on each kind of target to the source's current value.
pub async fn signals() {
    for (kind, leaf, most) in [
        (Kind::Relay, false, 5.0),
        (Kind::Mqtt, false, 5.0),
        (Kind::Nats, true, 5.0),
        (Kind::RabbitMq, false, 5.0),
        (Kind::Nats, false, 100.0),
        (Kind::Redis, false, 100.0),
    ] {
        let (source, target) = (Broker::start(Kind::Relay).await, Broker::start(kind).await);
        let _relay = Relay::ready(bridge(
            source.config(),
            merged(target.config(), if leaf { target.leaf() } else { json!({}) }),
            on_demand("fx"),
        ))
        .await;
        let (mut publisher, mut client, mut times) = (source.client().await, target.client().await, Vec::new());
        for name in (0..31).map(|n| format!("fx/{n}")) {
            publisher.retain(&name, "1").await;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..100))).await;
            let began = Instant::now();
            client.subscribe(&name).await;
            client.gets(&[&format!("{name}=1")]).await;
            times.push(began.elapsed().as_secs_f64() * 1000.0);
        }
        state(
            &format!(
                "Subscribe to first value on {}{}: p50, ms",
                kind.profile().name,
                if leaf { " with `leafUrl`" } else { "" }
            ),
            median(times),
            ..=most,
        );
    }
}

pub async fn pairs() {
    for from in Kind::ALL {
        let mut cells = Vec::new();
        for to in Kind::ALL {
            eprintln!("{from:?} to {to:?}");
            let (source, target) = (start(from).await, start(to).await);
            let relay = Relay::ready(bridge(source.config(), target.config(), mirrored(always("?fx/")))).await;
            let mut readers = [Reader::open(dial(&target.url()), "mirror/fx").await];
            cells.push(figure(brief().run(dial(&source.url()), &mut readers, relay.process()).await.cpu));
        }
        println!(
            "| {} to topic-relay, MQTT, NATS, Redis, RabbitMQ: CPU, µs a message | | {} | | | |",
            from.profile().name,
            cells.join(", ")
        );
    }
}

pub async fn shapes() {
    let (plain, long) = (always("?fx/"), Load { time: Duration::from_secs(4), ..Load::default() });
    let cases = [
        ("16 B", Load { size: 16, ..brief() }, plain.clone()),
        ("128 B", brief(), plain.clone()),
        ("64 KiB", Load { size: 64 << 10, window: 64, ..brief() }, plain.clone()),
        ("1 MiB", Load { size: (1 << 20) - 100, window: 8, ..brief() }, plain.clone()),
        ("1 topic", Load { topics: 1, ..brief() }, plain.clone()),
        ("100,000 topics", Load { topics: 100_000, ..long }, plain.clone()),
        ("1,000,000 topics", Load { topics: 1_000_000, ..long }, plain.clone()),
        ("a regular expression", brief(), always(r"*fx/\d+")),
        ("a converter", brief(), plain.clone()),
        ("churning demand", brief(), on_demand("mirror")),
        ("JetStream on the target, and no stream", long, plain.clone()),
        ("JetStream on the target, into a stream", long, plain.clone()),
        ("TLS on both links", brief(), plain),
    ];
    for (what, load, application) in cases {
        eprintln!("NATS, {what}");
        let folder = tempfile::tempdir().unwrap();
        let (tls, at, secure) = (CERTIFICATES.write(folder.path()), folder.path().display(), what.starts_with("TLS"));
        let settings = if secure {
            format!("tls {{ cert_file: '{at}/cert.pem', key_file: '{at}/key.pem' }}")
        } else {
            String::new()
        };
        let source = Broker::with(Kind::Nats, &settings).await;
        let target = Broker::with(Kind::Nats, if what.starts_with("JetStream") { JETSTREAM } else { &settings }).await;
        if what.ends_with("into a stream") {
            target.add_stream(json!({"subjects": ["mirror.>"]})).await;
        }
        let url = |server: &Broker| if secure { format!("nats+tls://localhost:{}", server.port) } else { server.url() };
        let config = |server: &Broker| {
            if secure { json!({"url": url(server), "tls": tls}) } else { merged(server.config(), server.leaf()) }
        };
        let client = |server: &Broker| {
            Dial::client(Endpoint {
                tls: TlsFiles { ca: Some(folder.path().join("ca.pem")), identity: None },
                ..Endpoint::parse(&url(server)).unwrap()
            })
        };
        let mut plan = bridge(config(&source), config(&target), mirrored(application));
        if what == "a converter" {
            plan["services"][0]["config"]["framework"] = json!({"payloadConverters": [{"name": "$Object_to_String"}]});
        }
        let relay = Relay::ready(plan).await;
        let mut readers = [Reader::open(client(&target), "mirror/fx").await];
        relay.reports("it streams", |service| service["state"] == "streaming").await;
        let churning = async {
            if what.starts_with("churning") {
                let mut fickle = target.client().await;
                for name in (0..100_000).map(|n| format!("mirror/other/{n}")) {
                    fickle.subscribe(&name).await;
                    fickle.unsubscribe(&name).await;
                }
            }
            std::future::pending().await
        };
        let figures = tokio::select! {
            figures = load.run(client(&source), &mut readers, relay.process()) => figures,
            figures = churning => figures,
        };
        println!(
            "| NATS, {what}: CPU, µs a message; k messages/s; MiB | | {}; {}; {:.0} | | | |",
            figure(figures.cpu),
            figure(figures.rate / 1000.0),
            figures.memory
        );
    }
}
