//! A Mosquitto behind a proxy that gives it a habit of some other MQTT broker.

use std::time::Duration;

use bytes::BytesMut;
use rumqttc::mqttbytes::v5::{Packet, RetainForwardRule};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use super::{Broker, merged};

#[derive(Clone, Copy, PartialEq)]
pub enum Habit {
    /// No subscription identifiers, and no retained values for a wildcard, as on AWS IoT Core.
    Plain,
    /// Messages come this long after the answers that were sent with them.
    Late(Duration),
    /// It closes the connection over a message on this topic, without a word, as RabbitMQ's MQTT plugin does.
    HangsUpOver(&'static str),
    /// It keeps a session for no more seconds than this, and says so.
    ShortSession(u32),
}

pub struct OddBroker {
    pub config: Value,
    task: JoinHandle<()>,
}

impl OddBroker {
    pub async fn start(broker: &Broker, habit: Habit) -> Self {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), broker.port);
        let config = merged(broker.config(), json!({"url": format!("mqtt://{}", listener.local_addr().unwrap())}));
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(serve(client, port, habit));
            }
        });
        Self { config, task }
    }
}

impl Drop for OddBroker {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn read(from: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) -> Option<Packet> {
    loop {
        if let Ok(packet) = Packet::read(input, None) {
            return Some(packet);
        }
        from.read_buf(input).await.ok().filter(|count| *count > 0)?;
    }
}

fn encoded(packet: &Packet) -> BytesMut {
    let mut output = BytesMut::new();
    packet.write(&mut output, None).unwrap();
    output
}

async fn serve(client: TcpStream, port: u16, habit: Habit) -> Option<()> {
    let (mut from_server, mut to_server) = TcpStream::connect(("127.0.0.1", port)).await.ok()?.into_split();
    let (mut from_client, to_client) = client.into_split();
    let (to_client, (late, mut due)) = (tokio::sync::Mutex::new(to_client), mpsc::channel(1024));
    let requests = async {
        let mut input = BytesMut::new();
        loop {
            let mut packet = read(&mut from_client, &mut input).await?;
            if let (Packet::Subscribe(subscribe), Habit::Plain) = (&mut packet, habit) {
                for filter in subscribe.filters.iter_mut().filter(|filter| filter.path.contains(['+', '#'])) {
                    filter.retain_forward_rule = RetainForwardRule::Never;
                }
            }
            match (&mut packet, habit) {
                (Packet::Publish(publish), Habit::HangsUpOver(topic)) if publish.topic == topic => return None,
                (Packet::Connect(connect, ..), Habit::ShortSession(seconds)) => {
                    let asked = &mut connect.properties.as_mut()?.session_expiry_interval;
                    *asked = asked.map(|asked| asked.min(seconds));
                }
                _ => {}
            }
            to_server.write_all(&encoded(&packet)).await.ok()?;
        }
    };
    let answers = async {
        let mut input = BytesMut::new();
        loop {
            let mut packet = read(&mut from_server, &mut input).await?;
            if let (Packet::ConnAck(answer), Habit::Plain) = (&mut packet, habit) {
                answer.properties.as_mut()?.subscription_identifiers_available = Some(0);
            }
            if let (Packet::ConnAck(answer), Habit::ShortSession(seconds)) = (&mut packet, habit) {
                answer.properties.as_mut()?.session_expiry_interval = Some(seconds);
            }
            match (&packet, habit) {
                (Packet::Publish(_), Habit::Late(lag)) => {
                    late.send((Instant::now() + lag, encoded(&packet))).await.ok()?
                }
                _ => to_client.lock().await.write_all(&encoded(&packet)).await.ok()?,
            }
        }
    };
    let messages = async {
        loop {
            let (at, packet) = due.recv().await?;
            sleep_until(at).await;
            to_client.lock().await.write_all(&packet).await.ok()?;
        }
    };
    tokio::select! {
        end = requests => end,
        end = answers => end,
        end = messages => end,
    }
}
