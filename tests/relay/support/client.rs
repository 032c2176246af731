//! Ordinary clients, which share no code with the relay's connectors. Names are written with `/`, and `fx/#` is the
//! wildcard, whatever the kind.

use std::collections::{HashMap, VecDeque};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::BytesMut;
use futures::stream::SelectAll;
use futures::{SinkExt, StreamExt};
use lapin::options::{BasicConsumeOptions, ConfirmSelectOptions, QueueDeclareOptions};
use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::{
    Connect, ConnectAuth, Packet, PubAck, PubAckReason, Publish, Subscribe, SubscribeFilter, Unsubscribe,
};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use super::{DEADLINE, Kind};

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Got {
    pub name: String,
    pub payload: Vec<u8>,
    /// The relay's own are left out. A content type and correlation data appear under their header names.
    pub headers: Vec<(String, String)>,
}

pub struct Ws {
    pub socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    unread: VecDeque<String>,
}

impl Ws {
    pub async fn connect(url: &str) -> Result<Self, Failure> {
        Ok(Self {
            socket: tokio_tungstenite::connect_async_with_config(url, None, true).await?.0,
            unread: VecDeque::new(),
        })
    }

    pub async fn send(&mut self, request: impl ToString) -> Result<(), Failure> {
        Ok(self.socket.send(Message::text(request.to_string())).await?)
    }

    /// One object, as it was written. The error holds the reason if the server closed the connection.
    pub async fn next_text(&mut self) -> Result<String, Failure> {
        while self.unread.is_empty() {
            match timeout(DEADLINE, self.socket.next()).await?.ok_or("closed")?? {
                Message::Text(text) if text.starts_with('[') => self
                    .unread
                    .extend(serde_json::from_str::<Vec<&RawValue>>(&text)?.iter().map(|raw| raw.get().into())),
                Message::Text(text) => self.unread.push_back(text.to_string()),
                Message::Close(frame) => return Err(format!("closed: {frame:?}").into()),
                _ => {}
            }
        }
        Ok(self.unread.pop_front().unwrap())
    }

    pub async fn next(&mut self) -> Value {
        serde_json::from_str(&self.next_text().await.unwrap()).unwrap()
    }

    async fn exchange(&mut self, mut request: Value) -> Result<Vec<String>, Failure> {
        request["id"] = "call".into();
        self.send(request).await?;
        let mut events = vec![self.next_text().await?];
        while !events[events.len() - 1].contains(r#""id":"call""#) {
            events.push(self.next_text().await?);
        }
        Ok(events)
    }

    /// Every event up to the request's answer, which comes last.
    pub async fn call(&mut self, request: Value) -> Vec<Value> {
        self.exchange(request).await.unwrap().iter().map(|text| serde_json::from_str(text).unwrap()).collect()
    }

    /// A request that must succeed. What came before its answer stays unread.
    async fn perform(&mut self, request: Value) -> Result<(), Failure> {
        let mut events = self.exchange(request).await?;
        assert!(events.pop().is_some_and(|answer| answer.contains(r#""op":"ok""#)));
        events.into_iter().rev().for_each(|event| self.unread.push_front(event));
        Ok(())
    }
}

pub struct Mqtt {
    stream: TcpStream,
    input: BytesMut,
    unread: VecDeque<Publish>,
    /// The broker had no subscriber for the last message that it confirmed.
    pub was_unheard: bool,
}

impl Mqtt {
    async fn connect(address: &str) -> Result<Self, Failure> {
        let mut client = Self {
            stream: TcpStream::connect(address).await?,
            input: BytesMut::new(),
            unread: VecDeque::new(),
            was_unheard: false,
        };
        client.stream.set_nodelay(true)?;
        let connect = Connect {
            keep_alive: 600,
            client_id: format!("c{}", fastrand::u64(..)),
            clean_start: true,
            properties: None,
        };
        client.call(Packet::Connect(connect, None, ConnectAuth::None)).await.map(|()| client)
    }

    async fn send(&mut self, packet: Packet) -> Result<(), Failure> {
        let mut output = BytesMut::new();
        packet.write(&mut output, None)?;
        Ok(self.stream.write_all(&output).await?)
    }

    /// Whether the packet was the answer to something.
    async fn read(&mut self) -> Result<bool, Failure> {
        loop {
            match Packet::read(&mut self.input, None) {
                Ok(Packet::Publish(publish)) => {
                    let ack =
                        (publish.qos == QoS::AtLeastOnce).then(|| Packet::PubAck(PubAck::new(publish.pkid, None)));
                    self.unread.push_back(publish);
                    return futures::future::OptionFuture::from(ack.map(|ack| self.send(ack)))
                        .await
                        .transpose()
                        .map(|_| false);
                }
                Ok(Packet::PubAck(answer)) => {
                    self.was_unheard = answer.reason == PubAckReason::NoMatchingSubscribers;
                    return Ok(true);
                }
                Ok(_) => return Ok(true),
                Err(_) if timeout(DEADLINE, self.stream.read_buf(&mut self.input)).await?? == 0 => {
                    return Err("closed".into());
                }
                Err(_) => {}
            }
        }
    }

    async fn call(&mut self, packet: Packet) -> Result<(), Failure> {
        self.send(packet).await?;
        while !self.read().await? {}
        Ok(())
    }

    pub async fn publish(&mut self, publish: Publish) -> Result<(), Failure> {
        match publish.qos {
            QoS::AtMostOnce => self.send(Packet::Publish(publish)).await,
            _ => self.call(Packet::Publish(Publish { pkid: 1, ..publish })).await,
        }
    }

    pub async fn next(&mut self) -> Result<Publish, Failure> {
        while self.unread.is_empty() {
            self.read().await?;
        }
        Ok(self.unread.pop_front().unwrap())
    }
}

pub enum Client {
    Ws(Box<Ws>),
    Mqtt(Mqtt),
    Nats(async_nats::Client, SelectAll<async_nats::Subscriber>, Vec<String>),
    Redis(redis::aio::MultiplexedConnection, redis::aio::PubSub),
    Rabbit(Box<lapin::Connection>, lapin::Channel, Option<lapin::Consumer>),
}

/// The client's own `flush` does not wait for the server, and a request that the server itself answers does.
async fn round_trip(client: &async_nats::Client) -> Result<(), Failure> {
    Ok(client.request("$SYS.REQ.ACCOUNT.PING.STATZ", "".into()).await.map(drop)?)
}

fn dotted(name: &str) -> String {
    name.replace('/', ".")
}

fn selector(filter: &str) -> String {
    filter
        .strip_suffix('#')
        .map_or(format!(">{filter}"), |branch| if branch.is_empty() { "?.*//".into() } else { format!("?{branch}/") })
}

impl Client {
    pub async fn connect(kind: Kind, url: &str) -> Result<Self, Failure> {
        Ok(match kind {
            Kind::Relay => Self::Ws(Box::new(Ws::connect(url).await?)),
            Kind::Mqtt => Self::Mqtt(Mqtt::connect(url.trim_start_matches("mqtt://")).await?),
            Kind::Nats => Self::Nats(async_nats::connect(url).await?, SelectAll::new(), Vec::new()),
            Kind::Redis => {
                let (client, patient) = (
                    redis::Client::open(url)?,
                    redis::AsyncConnectionConfig::new().set_response_timeout(Some(DEADLINE)),
                );
                Self::Redis(
                    client.get_multiplexed_async_connection_with_config(&patient).await?,
                    client.get_async_pubsub().await?,
                )
            }
            Kind::RabbitMq => {
                let connection = lapin::Connection::connect(url, Default::default()).await?;
                let channel = connection.create_channel().await?;
                channel.confirm_select(ConfirmSelectOptions::default()).await?;
                Self::Rabbit(Box::new(connection), channel, None)
            }
        })
    }

    pub fn mqtt(&mut self) -> &mut Mqtt {
        if let Self::Mqtt(client) = self { client } else { panic!("not an MQTT client") }
    }

    /// Publishes to an exchange of RabbitMQ's, and waits for the confirm.
    pub async fn publish_amqp(&self, exchange: &str, key: &str, payload: &str, properties: lapin::BasicProperties) {
        let Self::Rabbit(_, channel, _) = self else { panic!("not a RabbitMQ client") };
        let sent =
            channel.basic_publish(exchange.into(), key.into(), Default::default(), payload.as_bytes(), properties);
        sent.await.unwrap().await.unwrap();
    }

    /// Publishes to NATS, and waits until the server has it.
    pub async fn publish_nats(&self, subject: &str, headers: &[(&str, &str)], payload: &str) {
        let Self::Nats(client, ..) = self else { panic!("not a NATS client") };
        let mut map = async_nats::HeaderMap::new();
        for (name, value) in headers {
            map.append(*name, *value);
        }
        client.publish_with_headers(subject.to_owned(), map, payload.to_owned().into()).await.unwrap();
        round_trip(client).await.unwrap();
    }

    pub async fn subscribe(&mut self, filter: &str) {
        self.try_subscribe(filter).await.unwrap();
    }

    pub async fn try_subscribe(&mut self, filter: &str) -> Result<(), Failure> {
        match self {
            Self::Ws(client) => client.perform(json!({"op": "subscribe", "selector": selector(filter)})).await?,
            Self::Mqtt(client) => {
                let filters =
                    vec![SubscribeFilter { preserve_retain: true, ..SubscribeFilter::new(filter, QoS::AtLeastOnce) }];
                client.call(Packet::Subscribe(Subscribe { pkid: 1, filters, properties: None })).await?;
            }
            Self::Nats(client, subscribers, filters) => {
                subscribers.push(client.subscribe(dotted(filter).replace('#', ">")).await?);
                filters.push(filter.into());
                round_trip(client).await?;
            }
            Self::Redis(_, listener) if filter.ends_with('#') => listener.psubscribe(filter.replace('#', "*")).await?,
            Self::Redis(_, listener) => listener.subscribe(filter).await?,
            Self::Rabbit(_, channel, consumer) => {
                if consumer.is_none() {
                    channel
                        .queue_declare(
                            "".into(),
                            QueueDeclareOptions { exclusive: true, ..Default::default() },
                            Default::default(),
                        )
                        .await?;
                    *consumer = Some(
                        channel
                            .basic_consume(
                                "".into(),
                                "".into(),
                                BasicConsumeOptions { no_ack: true, ..Default::default() },
                                Default::default(),
                            )
                            .await?,
                    );
                }
                channel
                    .queue_bind(
                        "".into(),
                        "amq.topic".into(),
                        dotted(filter).into(),
                        Default::default(),
                        Default::default(),
                    )
                    .await?;
            }
        }
        Ok(())
    }

    pub async fn unsubscribe(&mut self, filter: &str) {
        match self {
            Self::Ws(client) => {
                client.perform(json!({"op": "unsubscribe", "selector": selector(filter)})).await.unwrap()
            }
            Self::Mqtt(client) => client
                .call(Packet::Unsubscribe(Unsubscribe { pkid: 1, filters: vec![filter.into()], properties: None }))
                .await
                .unwrap(),
            Self::Nats(_, subscribers, filters) => {
                // The set of subscriptions does not keep its order, so all are made again.
                let (old, kept) = (std::mem::take(subscribers), std::mem::take(filters));
                for other in kept.iter().filter(|other| *other != filter) {
                    self.subscribe(other).await;
                }
                drop(old);
            }
            Self::Redis(_, listener) if filter.ends_with('#') => {
                listener.punsubscribe(filter.replace('#', "*")).await.unwrap()
            }
            Self::Redis(_, listener) => listener.unsubscribe(filter).await.unwrap(),
            Self::Rabbit(_, channel, _) => channel
                .queue_unbind("".into(), "amq.topic".into(), dotted(filter).into(), Default::default())
                .await
                .unwrap(),
        }
    }

    /// Reads a RabbitMQ queue that exists.
    pub async fn consume(&mut self, queue: &str) {
        let Self::Rabbit(_, channel, consumer) = self else { panic!("not a RabbitMQ client") };
        *consumer = Some(
            channel
                .basic_consume(
                    queue.into(),
                    "".into(),
                    BasicConsumeOptions { no_ack: true, ..Default::default() },
                    Default::default(),
                )
                .await
                .unwrap(),
        );
    }

    /// An event, which leaves the current value alone.
    pub async fn publish(&mut self, name: &str, payload: impl AsRef<[u8]>) {
        self.try_publish(name, payload.as_ref(), false).await.unwrap();
    }

    /// A current value where the server keeps those. Empty, it removes the value.
    pub async fn retain(&mut self, name: &str, payload: impl AsRef<[u8]>) {
        self.try_publish(name, payload.as_ref(), true).await.unwrap();
    }

    pub async fn try_publish(&mut self, name: &str, payload: &[u8], retain: bool) -> Result<(), Failure> {
        match self {
            Self::Ws(client) if retain && payload.is_empty() => {
                client.perform(json!({"op": "remove", "path": name})).await?
            }
            Self::Ws(client) => {
                let (kind, value) = std::str::from_utf8(payload)
                    .map_or_else(|_| ("BINARY", BASE64_STANDARD.encode(payload)), |text| ("STRING", text.into()));
                client
                    .perform(json!({"op": "set", "path": name, "type": kind, "value": value, "retain": retain}))
                    .await?;
            }
            Self::Mqtt(client) => {
                client
                    .publish(Publish { retain, ..Publish::new(name, QoS::AtLeastOnce, payload.to_vec(), None) })
                    .await?
            }
            Self::Nats(client, ..) => {
                client.publish(dotted(name), payload.to_vec().into()).await?;
                round_trip(client).await?;
            }
            Self::Redis(connection, _) => redis::cmd("PUBLISH").arg(name).arg(payload).exec_async(connection).await?,
            Self::Rabbit(_, channel, _) => drop(
                channel
                    .basic_publish(
                        "amq.topic".into(),
                        dotted(name).into(),
                        Default::default(),
                        payload,
                        Default::default(),
                    )
                    .await?
                    .await?,
            ),
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Got {
        timeout(DEADLINE, self.try_next()).await.expect("a message comes").unwrap()
    }

    /// Each of these must come next, as `NAME=PAYLOAD`. A removal has an empty payload.
    pub async fn gets(&mut self, expected: &[&str]) {
        for expected in expected {
            let got = timeout(DEADLINE, self.try_next())
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_else(|| panic!("{expected} did not come"));
            assert_eq!(format!("{}={}", got.name, String::from_utf8_lossy(&got.payload)), *expected);
        }
    }

    pub async fn try_next(&mut self) -> Result<Got, Failure> {
        let mut got = match self {
            Self::Ws(client) => {
                let text = client.next_text().await?;
                let (event, raw) =
                    (serde_json::from_str::<Value>(&text)?, serde_json::from_str::<HashMap<&str, &RawValue>>(&text)?);
                let pad = |side: usize| event["pad"][side].as_str().unwrap_or_default();
                let payload = match event["type"].as_str() {
                    None => Vec::new(),
                    Some("STRING") => event["value"].as_str().unwrap().into(),
                    Some("BINARY") => BASE64_STANDARD.decode(event["value"].as_str().unwrap())?,
                    Some(_) => [pad(0), raw["value"].get(), pad(1)].concat().into(),
                };
                Got {
                    name: event["path"].as_str().unwrap().into(),
                    payload,
                    headers: serde_json::from_value(event["headers"].clone()).unwrap_or_default(),
                }
            }
            Self::Mqtt(client) => {
                let Publish { topic, payload, properties, .. } = client.next().await?;
                let headers = properties.into_iter().flat_map(|properties| {
                    let correlation = properties
                        .correlation_data
                        .map(|data| ("Correlation-Id".into(), String::from_utf8_lossy(&data).into()));
                    properties
                        .user_properties
                        .into_iter()
                        .chain(properties.content_type.map(|text| ("Content-Type".into(), text)))
                        .chain(correlation)
                });
                Got { name: String::from_utf8(topic.into())?, payload: payload.into(), headers: headers.collect() }
            }
            Self::Nats(_, subscribers, _) => {
                let message = subscribers.next().await.ok_or("closed")?;
                let headers =
                    message.headers.iter().flat_map(|headers| headers.iter()).flat_map(|(name, values)| {
                        values.iter().map(move |value| (name.to_string(), value.to_string()))
                    });
                Got {
                    name: message.subject.replace('.', "/"),
                    headers: headers.collect(),
                    payload: message.payload.into(),
                }
            }
            Self::Redis(_, listener) => {
                let message = listener.on_message().next().await.ok_or("closed")?;
                Got {
                    name: message.get_channel_name().into(),
                    payload: message.get_payload_bytes().into(),
                    headers: Vec::new(),
                }
            }
            Self::Rabbit(_, _, consumer) => {
                let delivery = consumer.as_mut().unwrap().next().await.ok_or("closed")??;
                let properties = &delivery.properties;
                let mut headers = Vec::new();
                for (name, value) in properties.headers().iter().flatten() {
                    let values = value.as_array().map_or(std::slice::from_ref(value), |array| array.as_slice());
                    headers.extend(
                        values.iter().filter_map(|value| Some((name.to_string(), value.as_long_string()?.to_string()))),
                    );
                }
                headers.extend(properties.content_type().iter().map(|text| ("Content-Type".into(), text.to_string())));
                headers
                    .extend(properties.correlation_id().iter().map(|text| ("Correlation-Id".into(), text.to_string())));
                Got { name: delivery.routing_key.as_str().replace('.', "/"), payload: delivery.data, headers }
            }
        };
        got.headers.retain(|(name, _)| !name.starts_with("Topic-Relay-"));
        got.headers.sort();
        Ok(got)
    }

    pub async fn leave(self) {
        if let Self::Rabbit(connection, ..) = self {
            let _ = connection.close(200, "".into()).await;
        }
    }
}
