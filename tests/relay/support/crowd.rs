//! Many clients that do nothing but hold two subscriptions each.

use reqwest::Method;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Broker, Kind};

/// For this process, and the servers that it starts from now on.
pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

fn mqtt_hello(id: &str, filters: [String; 2]) -> Vec<u8> {
    let text = |text: &str| [&[0, text.len() as u8], text.as_bytes()].concat();
    let packet = |kind: u8, body: Vec<u8>| [vec![kind, body.len() as u8], body].concat();
    let filters = filters.map(|filter| [text(&filter), vec![0]].concat()).concat();
    [packet(0x10, [text("MQTT"), vec![4, 2, 0, 0], text(id)].concat()), packet(0x82, [vec![0, 1], filters].concat())]
        .concat()
}

impl Broker {
    /// On RabbitMQ, where demand is bindings, each is only a queue.
    pub async fn crowd(&self, count: usize) -> Vec<TcpStream> {
        allow_many_files();
        if self.kind == Kind::RabbitMq {
            let queue = |n| json!({"name": format!("q{n}"), "durable": false, "auto_delete": false, "arguments": {}});
            let binding = |n| {
                json!({"source": "amq.topic", "destination": format!("q{}", n / 2), "destination_type": "queue",
                    "routing_key": format!("devices.{n}.#"), "arguments": {}})
            };
            for first in (0..count).step_by(200) {
                let end = count.min(first + 200);
                let (queues, bindings): (Vec<_>, Vec<_>) =
                    ((first..end).map(queue).collect(), (2 * first..2 * end).map(binding).collect());
                self.rabbit(Method::POST, "definitions/VHOST", json!({"queues": queues, "bindings": bindings})).await;
            }
            return Vec::new();
        }
        let mut clients = Vec::new();
        for n in 0..count {
            let hello = match self.kind {
                Kind::Nats => format!("CONNECT {{\"verbose\":false,\"name\":\"device-{n}\"}}\r\nSUB _INBOX.{n:032}.* 1\r\nSUB devices.{n}.> 2\r\n").into(),
                Kind::Redis => format!("SUBSCRIBE replies/{n:032} devices/{n}\r\n").into(),
                _ => mqtt_hello(&format!("device-{n}"), [format!("replies/{n:032}"), format!("devices/{n}/#")]),
            };
            let mut client = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
            client.write_all(&hello).await.unwrap();
            client.read_u8().await.unwrap();
            clients.push(client);
        }
        clients
    }
}
