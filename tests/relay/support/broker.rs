//! A private server of any kind, and what it says the relay holds on it.

use std::collections::BTreeSet;
use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{BINARY, Client, Kind, Node, Process, Proxy, Ws, fetch, free_port, http, merged, until};

pub const JETSTREAM: &str = "jetstream { store_dir: js }";

pub struct Broker {
    pub kind: Kind,
    pub port: u16,
    /// NATS's monitoring port, or RabbitMQ's management port.
    pub http_port: u16,
    pub leaf_port: u16,
    pub virtual_host: String,
    pub folder: TempDir,
    pub process: Option<Process>,
    settings: String,
    nats_program: &'static str,
}

impl Broker {
    pub async fn start(kind: Kind) -> Self {
        Self::with(kind, "").await
    }

    /// `settings` are lines of the server's own configuration, or a JSON `diffusion` block for a topic-relay server.
    pub async fn with(kind: Kind, settings: &str) -> Self {
        let mut broker = Self::stopped(kind, settings).await;
        broker.launch().await;
        broker
    }

    pub async fn stopped(kind: Kind, settings: &str) -> Self {
        let [mut port, mut http_port, leaf_port] = [(); 3].map(|()| free_port());
        if kind == Kind::RabbitMq {
            let node = Node::shared().await;
            (port, http_port) = (node.port, node.management);
        }
        let (virtual_host, folder) = (format!("v{leaf_port}"), tempfile::tempdir().unwrap());
        Self {
            kind,
            port,
            http_port,
            leaf_port,
            virtual_host,
            folder,
            process: None,
            settings: settings.into(),
            nats_program: "nats-server",
        }
    }

    /// nats-server 2.12 or later.
    pub async fn newer(settings: &str) -> Self {
        let nats_program = concat!(env!("CARGO_MANIFEST_DIR"), "/target/newer/nats-server");
        let mut broker = Self { nats_program, ..Self::stopped(Kind::Nats, settings).await };
        broker.launch().await;
        broker
    }

    /// Lines for a NATS server that is to be a leaf of this one.
    pub fn as_hub(&self) -> String {
        format!("leafnodes {{ remotes: [{{url: \"nats://127.0.0.1:{}\"}}], reconnect: 1 }}", self.leaf_port)
    }

    /// A request to JetStream's API.
    pub async fn jetstream(&self, what: &str, body: Value) -> Value {
        let (client, body) = (
            async_nats::connect(self.url()).await.unwrap(),
            if body.is_null() { String::new() } else { body.to_string() },
        );
        let reply = client.request(format!("$JS.API.{what}"), body.into()).await.unwrap();
        serde_json::from_slice(&reply.payload).unwrap()
    }

    /// Makes the stream `FX`, which holds `fx.>` unless `config` says otherwise.
    pub async fn add_stream(&self, config: Value) {
        let made =
            self.jetstream("STREAM.CREATE.FX", merged(json!({"name": "FX", "subjects": ["fx.>"]}), config)).await;
        assert!(made["error"].is_null(), "{made}");
    }

    /// Waits until `FX` holds this many messages.
    pub async fn stores(&self, count: u64) {
        let stored = async || self.jetstream("STREAM.INFO.FX", Value::Null).await["state"]["messages"].take();
        until(&format!("the stream holds {count}"), stored, |stored| *stored == count).await;
    }

    /// A page of NATS's monitoring port.
    pub async fn monitor(&self, page: &str) -> Value {
        serde_json::from_str(&fetch(http().get(format!("http://127.0.0.1:{}/{page}", self.http_port))).await.1)
            .unwrap_or_default()
    }

    pub async fn with_stream(config: Value) -> Self {
        let server = Self::with(Kind::Nats, JETSTREAM).await;
        server.add_stream(config).await;
        server
    }

    pub async fn launch(&mut self) {
        let Self { port, http_port, leaf_port, settings, .. } = &self;
        let (program, arguments, config): (&str, &[&str], String) = match self.kind {
            Kind::Relay if settings.is_empty() => {
                (BINARY, &["serve", "--listen", &format!("127.0.0.1:{port}")], String::new())
            }
            Kind::Relay => {
                let server =
                    merged(json!({"listen": format!("127.0.0.1:{port}")}), serde_json::from_str(settings).unwrap());
                (
                    BINARY,
                    &["run", "config"],
                    json!({"diffusion": server, "global": {"application": {"admin": {"listen": "127.0.0.1:0"}}}})
                        .to_string(),
                )
            }
            Kind::Mqtt => {
                let logs = ["error", "warning", "notice", "subscribe", "unsubscribe"]
                    .map(|kind| format!("log_type {kind}\n"))
                    .concat();
                let base = "user root\nallow_anonymous true\nset_tcp_nodelay true\nsys_interval 1\nlog_dest stderr\nlog_dest topic";
                ("mosquitto", &["-c", "config"], format!("{base}\n{logs}listener {port} 127.0.0.1\n{settings}\n"))
            }
            Kind::Nats => {
                let leaves = if settings.contains("leafnodes") {
                    String::new()
                } else {
                    format!("leafnodes {{ listen: 127.0.0.1:{leaf_port} }}")
                };
                (
                    self.nats_program,
                    &["-c", "config"],
                    format!("listen: 127.0.0.1:{port}\nhttp: 127.0.0.1:{http_port}\n{leaves}\n{settings}\n"),
                )
            }
            Kind::Redis => {
                ("redis-server", &["./config"], format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{settings}\n"))
            }
            Kind::RabbitMq => {
                let made =
                    Node::shared().await.api(Method::PUT, &format!("vhosts/{}", self.virtual_host), Value::Null).await;
                return assert!(made.0 < 300, "{made:?}");
            }
        };
        let folder = self.folder.path();
        std::fs::write(folder.join("config"), config).unwrap();
        let _ = std::fs::remove_file(folder.join("log"));
        let mut process =
            Process::start(Command::new(program).args(arguments).current_dir(folder), &folder.join("log"));
        process.listening(*port).await;
        self.process = Some(process);
    }

    /// Kills it, and all that it holds. On the shared RabbitMQ node, deleting the virtual host does that.
    pub async fn stop(&mut self) {
        if self.process.take().is_none() && self.kind == Kind::RabbitMq {
            Node::shared().await.api(Method::DELETE, &format!("vhosts/{}", self.virtual_host), Value::Null).await;
        }
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.launch().await;
    }

    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    fn url_at(&self, port: u16) -> String {
        let path = if self.kind == Kind::RabbitMq { format!("/{}", self.virtual_host) } else { String::new() };
        format!("{}://127.0.0.1:{port}{path}", self.kind.profile().schemes[0].name)
    }

    /// Its `diffusion` block.
    pub fn config(&self) -> Value {
        let demand = if self.kind == Kind::RabbitMq {
            json!({"managementUrl": format!("http://127.0.0.1:{}", self.http_port)})
        } else {
            Value::Null
        };
        json!({"url": self.url(), "reconnectIntervalMs": 200, "demand": demand})
    }

    /// A proxy in front of it, and the `diffusion` block that goes through that.
    pub async fn proxied(&self) -> (Proxy, Value) {
        let proxy = Proxy::start(self.port).await;
        let config = merged(self.config(), json!({"url": self.url_at(proxy.port)}));
        (proxy, config)
    }

    /// Whether this is the running NATS node that JetStream calls `name`.
    pub fn is_named(&self, name: &Value) -> bool {
        self.process
            .as_ref()
            .zip(name.as_str())
            .is_some_and(|(node, name)| node.log().contains(&format!("Name:     {name}")))
    }

    pub fn leaf(&self) -> Value {
        json!({"demand": {"leafUrl": format!("nats://127.0.0.1:{}", self.leaf_port)}})
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.kind, &self.url()).await.unwrap()
    }

    /// A new client that holds one subscription.
    pub async fn subscriber(&self, filter: &str) -> Client {
        let mut client = self.client().await;
        client.subscribe(filter).await;
        client
    }

    pub async fn rabbit(&self, method: Method, path: &str, body: Value) -> Value {
        let (status, body) = Node::shared().await.api(method, &path.replace("VHOST", &self.virtual_host), body).await;
        assert!(status < 300 || status == 404, "{path}: {status} {body}");
        body
    }

    /// What relays subscribe to here, in the server's own wildcards but with `/` between levels. Redis and a
    /// topic-relay server do not say who subscribed, and Redis shows each pattern only as `(pattern)`.
    pub async fn held(&self) -> Vec<String> {
        let texts = |list: &Value| {
            list.as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .map(|name| name.replace('.', "/"))
                .collect::<Vec<_>>()
        };
        let mut held = BTreeSet::new();
        match self.kind {
            Kind::Relay => {
                let events = Ws::connect(&self.url()).await.unwrap().call(json!({"op": "watch", "branch": ""})).await;
                held.extend(
                    events
                        .iter()
                        .filter_map(|event| event["selector"].as_str())
                        .map(|selector| selector.trim_start_matches(['>', '?']).to_owned()),
                );
            }
            Kind::Mqtt => {
                for line in self.process.as_ref().unwrap().log().lines() {
                    match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                        [_, id, "1", filter] if id.contains("-source-") => drop(held.insert(filter.to_owned())),
                        [_, id, filter] if id.contains("-source-") => drop(held.remove(filter)),
                        _ => {}
                    }
                }
            }
            Kind::Nats => {
                let connections = self.monitor("connz?subs=1").await["connections"].take();
                let sources = connections
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|connection| connection["name"].as_str().is_some_and(|name| name.contains("-source-")));
                held.extend(sources.flat_map(|connection| texts(&connection["subscriptions_list"])));
            }
            Kind::Redis => {
                let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
                held.extend(redis::cmd("PUBSUB").arg("CHANNELS").query::<Vec<String>>(&mut connection).unwrap());
                held.extend(
                    (redis::cmd("PUBSUB").arg("NUMPAT").query::<usize>(&mut connection).unwrap() > 0)
                        .then(|| "(pattern)".into()),
                );
            }
            Kind::RabbitMq => {
                let bindings = self.rabbit(Method::GET, "bindings/VHOST", Value::Null).await;
                let ours = bindings
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|binding| binding["destination_type"] == "exchange");
                held.extend(texts(&ours.map(|binding| binding["routing_key"].clone()).collect()));
            }
        }
        held.into_iter().collect()
    }

    pub async fn holds(&self, expected: &[&str]) {
        until(&format!("{:?} holds {expected:?}", self.kind), async || self.held().await, |held| held == expected)
            .await;
    }

    /// Waits until the relay holds a wildcard here, and nothing outside `branch`.
    pub async fn holds_all_of(&self, branch: &str) {
        let is_wide = |filter: &String| filter.ends_with(['#', '>', '/', ')']);
        let is_inside =
            |filter: &String| filter == branch || filter.starts_with(&format!("{branch}/")) || filter == "(pattern)";
        until(
            &format!("{:?} holds all of {branch}", self.kind),
            async || self.held().await,
            |held| held.iter().any(is_wide) && held.iter().all(is_inside),
        )
        .await;
    }
}
