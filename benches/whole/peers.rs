//! Beside a third Mosquitto and a third nats-server doing the same job.

use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;

use crate::load::{Load, Reader, dial};
use crate::support::*;
use crate::{compare, in_turn, median};

pub const MOSQUITTO: &str = "max_inflight_messages 1000";

pub fn mirrored(application: Value) -> Value {
    merged(json!({"topicMappingFunction": "mirror/<path(0)>"}), application)
}

/// A source, a target, and either the peer or the relay between them.
struct Bridged {
    source: Broker,
    target: Broker,
    peer: Option<Broker>,
    relay: Option<Relay>,
}

impl Bridged {
    async fn by_relay(kind: Kind, settings: &str, leaf: bool) -> Self {
        let (source, target) = (Broker::with(kind, settings).await, Broker::with(kind, settings).await);
        let (target_config, application) = if leaf {
            (merged(target.config(), target.leaf()), on_demand("mirror"))
        } else {
            (target.config(), always("?fx/"))
        };
        let relay = Relay::ready(bridge(source.config(), target_config, mirrored(application))).await;
        Self { source, target, peer: None, relay: Some(relay) }
    }

    async fn by_mosquitto(qos: u8) -> Self {
        let (source, target) = (Broker::with(Kind::Mqtt, MOSQUITTO).await, Broker::with(Kind::Mqtt, MOSQUITTO).await);
        let peer = mosquitto_bridge(source.port, &target, qos).await;
        logs(&source, "fx/#").await;
        Self { source, target, peer: Some(peer), relay: None }
    }

    /// Mosquitto's `set_tcp_nodelay` covers only the connections that it accepts, so here the target dials the peer.
    async fn by_mosquitto_without_nagle() -> Self {
        let source = Broker::with(Kind::Mqtt, MOSQUITTO).await;
        let peer = bridging(&[(source.port, "# in 0 mirror/fx/ fx/")]).await;
        let target = bridging(&[(peer.port, "mirror/fx/# in 0")]).await;
        logs(&source, "fx/#").await;
        logs(&peer, "0 mirror/fx/#").await;
        Self { source, target, peer: Some(peer), relay: None }
    }

    async fn by_nats_server() -> Self {
        let accounts = r#"accounts {
            SRC { users: [{user: s, password: s}], exports: [{stream: "fx.>"}] }
            DST { users: [{user: u, password: u}], imports: [{stream: {account: SRC, subject: "fx.>"}, prefix: mirror}] }
        }"#;
        let hub = Broker::with(Kind::Nats, accounts).await;
        // With an inbox, the load would have reply subjects here, which the relay's side is spared.
        let users = "no_auth_user: a, authorization { users: [{user: a, password: a, permissions: {subscribe: {deny: '_INBOX.>'}}}] }";
        let leaf = async |user: &str| {
            let hub = format!("nats://{user}:{user}@127.0.0.1:{}", hub.leaf_port);
            Broker::with(Kind::Nats, &format!("{users}\nleafnodes {{ remotes: [{{url: '{hub}'}}] }}")).await
        };
        let (source, target) = (leaf("s").await, leaf("u").await);
        let leaves = async || fetch(http().get(format!("http://127.0.0.1:{}/leafz", hub.http_port))).await.1;
        until("both leaves are linked", leaves, |leaves| leaves.contains(r#""leafnodes": 2"#)).await;
        Self { source, target, peer: Some(hub), relay: None }
    }

    async fn measure(&self, load: Load) -> [f64; 4] {
        let mut readers = [Reader::open(dial(&self.target.url()), "mirror/fx").await];
        // The peer passes the new interest on to the source.
        sleep(Duration::from_millis(200)).await;
        let process = self
            .peer
            .as_ref()
            .and_then(|peer| peer.process.as_ref())
            .unwrap_or_else(|| self.relay.as_ref().unwrap().process());
        let figures = load.run(dial(&self.source.url()), &mut readers, process).await;
        [figures.cpu, figures.rate / 1000.0, figures.p99, figures.memory]
    }
}

async fn logs(broker: &Broker, text: &str) {
    let log = async || broker.process.as_ref().unwrap().log();
    until(&format!("the broker logs {text:?}"), log, |log| log.contains(text)).await;
}

/// A Mosquitto with a `connection` block for each port and its `topic` line.
async fn bridging(connections: &[(u16, &str)]) -> Broker {
    let block = |(port, topic): &(u16, &str)| {
        format!(
            "\nconnection to{port}\naddress 127.0.0.1:{port}\ncleansession true\nnotifications false\ntopic {topic}"
        )
    };
    Broker::with(Kind::Mqtt, &format!("{MOSQUITTO}{}", connections.iter().map(block).collect::<String>())).await
}

async fn mosquitto_bridge(source_port: u16, target: &Broker, qos: u8) -> Broker {
    let (from, to) = (format!("# in {qos} mirror/fx/ fx/"), format!("mirror/fx/# out {qos}"));
    let peer = bridging(&[(source_port, &from), (target.port, &to)]).await;
    logs(target, "New bridge connected").await;
    peer
}

async fn paced(what: &str, start: impl AsyncFn(bool) -> Bridged, load: Load) {
    let [cpu, _, p99, _] =
        in_turn(what, async |relay| start(relay).await.measure(Load { rate: Some(10_000), ..load }).await).await;
    compare(&format!("{what} at 10,000/s: p99, µs"), p99, ..=1.25);
    compare(&format!("{what} at 10,000/s: CPU, µs a message"), cpu, ..=1.0);
}

pub async fn mqtt() {
    for qos in [0, 1] {
        let start = async |relay| {
            if relay { Bridged::by_relay(Kind::Mqtt, MOSQUITTO, false).await } else { Bridged::by_mosquitto(qos).await }
        };
        let load = Load { qos_1: qos == 1, ..Load::default() };
        for size in [128, 4096] {
            let what = format!("MQTT QoS {qos}, {size} B");
            let [cpu, rate, _, memory] =
                in_turn(&what, async |relay| start(relay).await.measure(Load { size, ..load }).await).await;
            compare(&format!("{what}: CPU, µs a message"), cpu, ..=0.5);
            compare(&format!("{what}: k messages/s"), rate, 0.95..);
            compare(&format!("{what}: peak memory, MiB"), memory, ..);
        }
        paced(&format!("MQTT QoS {qos}"), start, load).await;
    }
    let start = async |relay| match relay {
        true => Bridged::by_relay(Kind::Mqtt, MOSQUITTO, false).await,
        false => Bridged::by_mosquitto_without_nagle().await,
    };
    paced("MQTT QoS 0, the peer without Nagle,", start, Load::default()).await;
}

pub async fn nats() {
    let start = async |relay| {
        if relay { Bridged::by_relay(Kind::Nats, "", false).await } else { Bridged::by_nats_server().await }
    };
    for (size, window) in [(128, 10_000), (4096, 1000)] {
        let what = format!("NATS, {size} B");
        let [cpu, rate, _, memory] =
            in_turn(&what, async |relay| start(relay).await.measure(Load { size, window, ..Load::default() }).await)
                .await;
        compare(&format!("{what}: CPU, µs a message"), cpu, ..=0.5);
        if size == 128 {
            compare(&format!("{what}: k messages/s"), rate, 1.5..)
        } else {
            compare(&format!("{what}: k messages/s"), rate, ..)
        }
        compare(&format!("{what}: peak memory, MiB"), memory, ..=1.0);
    }
    paced("NATS", start, Load::default()).await;
}

/// From a new subscription to its first message, while the source ticks on that topic every 100 µs.
pub async fn first_value() {
    let measure = async |relay| {
        let bridged =
            if relay { Bridged::by_relay(Kind::Nats, "", true).await } else { Bridged::by_nats_server().await };
        let (topic, ticked) = std::sync::mpsc::channel::<u32>();
        let mut source = std::net::TcpStream::connect(("127.0.0.1", bridged.source.port)).unwrap();
        let ticker = std::thread::spawn(move || {
            let (mut current, _) = (0, source.set_nodelay(true));
            std::io::Write::write_all(&mut source, b"CONNECT {\"verbose\":false}\r\n").unwrap();
            for _ in 0..200_000 {
                match ticked.recv_timeout(Duration::from_micros(50)) {
                    Err(std::sync::mpsc::RecvTimeoutError::Disconnected) => break,
                    next => current = next.unwrap_or(current),
                }
                std::io::Write::write_all(&mut source, format!("PUB fx.{current} 1\r\n1\r\n").as_bytes()).unwrap();
            }
        });
        let mut client =
            BufReader::new(tokio::net::TcpStream::connect(("127.0.0.1", bridged.target.port)).await.unwrap());
        client.get_ref().set_nodelay(true).unwrap();
        client.write_all(b"CONNECT {\"verbose\":false}\r\n").await.unwrap();
        let mut times = Vec::new();
        for n in 1..=300 {
            topic.send(n).unwrap();
            sleep(Duration::from_millis(2)).await;
            let (began, mut line) = (Instant::now(), String::new());
            client.write_all(format!("SUB mirror.fx.{n} {n}\r\n").as_bytes()).await.unwrap();
            while !line.starts_with(&format!("MSG mirror.fx.{n} "))
                && !line.starts_with(&format!("HMSG mirror.fx.{n} "))
            {
                line.clear();
                timeout(DEADLINE, client.read_line(&mut line)).await.unwrap().unwrap();
            }
            times.push(began.elapsed().as_secs_f64() * 1e6);
        }
        drop(topic);
        ticker.join().unwrap();
        [median(times)]
    };
    compare("NATS with `leafUrl`: subscribe to first value, p50 µs", in_turn("first value", measure).await[0], ..=1.5);
}

/// One publisher to 200 WebSocket subscribers. Gives thousands of deliveries for each CPU second of the server.
async fn broadcast(kind: Kind) -> f64 {
    let port = free_port();
    let mut server = match kind {
        Kind::Mqtt => {
            Broker::with(kind, &format!("listener {port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4")).await
        }
        Kind::Nats => Broker::with(kind, &format!("websocket {{ listen: 127.0.0.1:{port}, no_tls: true }}")).await,
        _ => Broker::start(kind).await,
    };
    if kind != Kind::Relay {
        server.process.as_mut().unwrap().listening(port).await;
    }
    let (url, greeting, confirmation): (_, &[u8], &[u8]) = match kind {
        Kind::Mqtt => (
            format!("ws://127.0.0.1:{port}"),
            b"\x10\x0C\0\x04MQTT\x04\x02\0\0\0\0\x82\x09\0\x01\0\x04fx/#\0",
            b"\x90\x03",
        ),
        Kind::Nats => {
            (format!("ws://127.0.0.1:{port}"), b"CONNECT {\"verbose\":false}\r\nSUB fx.> 1\r\nPING\r\n", b"PONG")
        }
        _ => (server.url(), br#"{"op":"subscribe","selector":"?fx/","id":1}"#, b"ok"),
    };
    let subscribe = async |_| {
        let request = tokio_tungstenite::tungstenite::ClientRequestBuilder::new(url.parse().unwrap());
        let mut socket = tokio_tungstenite::connect_async(if kind == Kind::Mqtt {
            request.with_sub_protocol("mqtt")
        } else {
            request
        })
        .await
        .unwrap()
        .0;
        socket
            .send(if kind == Kind::Relay {
                Message::text(str::from_utf8(greeting).unwrap())
            } else {
                Message::binary(greeting)
            })
            .await
            .unwrap();
        while memchr::memmem::find(&socket.next().await.unwrap().unwrap().into_data(), confirmation).is_none() {}
        socket
    };
    let mut sockets = Vec::new();
    for n in 0..200 {
        sockets.push(subscribe(n).await);
    }
    let mut publisher =
        topic_relay::connector::Publisher::connect(dial(&server.url()), topic_relay::topic::Filter::branch("fx"))
            .await
            .unwrap();
    let event = topic_relay::topic::Message {
        unacknowledged: true,
        ..topic_relay::topic::Message::new(Default::default(), format!("\"{}~\"", "x".repeat(125)))
    };
    let (process, mut rounds) = (server.process.as_ref().unwrap(), 0);
    let (began, cpu) = (Instant::now(), process.cpu());
    while began.elapsed() < Duration::from_secs(2) {
        publisher.publish((0..100).map(|n| (format!("fx/{n}"), event.clone()))).await.unwrap();
        join_all(sockets.iter_mut().map(async |socket| {
            let mut count = 0;
            while count < 100 {
                count += memchr::memchr_iter(
                    b'~',
                    &timeout(DEADLINE, socket.next()).await.unwrap().unwrap().unwrap().into_data(),
                )
                .count();
            }
            assert_eq!(count, 100);
        }))
        .await;
        rounds += 1;
    }
    f64::from(rounds) * 100.0 * 200.0 / (process.cpu() - cpu) / 1000.0
}

pub async fn websocket() {
    for (name, kind, least) in [("Mosquitto", Kind::Mqtt, 2.0), ("nats-server", Kind::Nats, 1.0)] {
        let [deliveries] = in_turn(name, async |relay| [broadcast(if relay { Kind::Relay } else { kind }).await]).await;
        compare(&format!("200 WebSocket subscribers, beside {name}: k deliveries a CPU second"), deliveries, least..);
    }
}

pub async fn link_bytes() {
    let measure = async |by_relay| {
        let (source, target) = (Broker::with(Kind::Mqtt, MOSQUITTO).await, Broker::with(Kind::Mqtt, MOSQUITTO).await);
        let (proxy, through) = source.proxied().await;
        let _bridges = match by_relay {
            true => (None, Some(Relay::ready(bridge(through, target.config(), mirrored(on_demand("mirror")))).await)),
            false => (Some(mosquitto_bridge(proxy.port, &target, 0).await), None),
        };
        let mut client = target.client().await;
        for n in 9990..10_000 {
            client.subscribe(&format!("mirror/fx/{n}")).await;
        }
        until(
            "the source is subscribed",
            async || source.process.as_ref().unwrap().log(),
            |log| log.contains("fx/#") || log.contains("fx/9999"),
        )
        .await;
        Load { topics: 10_000, most: 50_000, time: DEADLINE, ..Load::default() }
            .run(dial(&source.url()), &mut [], source.process.as_ref().unwrap())
            .await;
        for _ in 0..50 {
            client.next().await;
        }
        [proxy.bytes() as f64 / 1024.0]
    };
    compare(
        "10 of 10,000 topics wanted, beside a static bridge: KiB from the source",
        in_turn("link", measure).await[0],
        ..=0.002,
    );
}
