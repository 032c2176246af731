//! Subscribes at QoS 1 in a persistent session, and acknowledges only when told to.
//!
//! A session's subscriptions cannot be listed, so each one's identifier encodes where its wildcards are. With the
//! topic of any message that it delivers, that gives back the filter, even one that an earlier run left behind.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::{Packet, SubscribeReasonCode};

use super::packets::{Incoming, Publish, decode};
use super::session::Session;
use super::{Mqtt, PROBE_FILTER, QUEUE, write_filter};
use crate::connector::endpoint::Purpose;
use crate::connector::own_subscriptions::OwnSubscriptions;
use crate::connector::transport::in_time;
use crate::connector::{Dial, Link, LinkError, Linked, Reading, Source};
use crate::demand::{Step, Tag};
use crate::engine::{Numbering, Replay, SourceCapabilities, SourceEvent, SourcePort};
use crate::topic::{Action, Filter, Message};

/// A tag is 1, plus a bit for each `+`, plus the depth of a `#` above those. It fits an identifier's 28 bits.
const TAGGED_LEVELS: usize = 22;

/// The filter itself or, if its wildcards lie too deep for a tag, a wider one.
pub(super) fn taggable(filter: &Filter) -> Filter {
    if filter.depth() <= TAGGED_LEVELS || filter.as_path().is_some() {
        return filter.clone();
    }
    Filter::new(filter.levels().take(TAGGED_LEVELS), true)
}

fn tag(filter: &Filter) -> Tag {
    let wild: Tag =
        filter.levels().take(TAGGED_LEVELS).enumerate().map(|(i, level)| Tag::from(level.is_none()) << i).sum();
    1 + wild + if filter.is_open() { (filter.depth() as Tag) << TAGGED_LEVELS } else { 0 }
}

/// Retained by Mosquitto at QoS 2, so it comes with a packet identifier. No filter has this tag.
const WITNESS: (&str, Tag) = ("$SYS/broker/version", (1 << 28) - 1);

/// MQTT sends a message again only on a new connection, so a rewind makes one.
enum Rewind {
    /// The broker closes the old one once it has read every acknowledgement.
    Leaving,
    Connecting(BoxFuture<'static, Linked<Session>>),
}

/// What an answer from the broker means.
enum Awaited {
    Subscription { request: u64, filter: String },
    Request(u64),
    Probe(u64),
    Nothing,
}

struct MqttSource {
    dial: Dial,
    session: Session,
    rewind: Option<Rewind>,
    own: OwnSubscriptions,
    tags_allowed: bool,
    is_downgraded: bool,
    /// By packet identifier.
    awaited: HashMap<u16, Awaited>,
    last_packet_id: u16,
    /// A fetch is a subscription until it ends. Each says whether its filter is to stay subscribed after that.
    fetches: HashMap<String, bool>,
    received: u64,
    /// Each with its position among the messages received.
    unacknowledged: VecDeque<(u64, u16)>,
}

pub(super) async fn open(dial: Dial, reading: Reading) -> Linked<Box<dyn Source>> {
    let name = dial.name(Purpose::Source);
    let session = Session::open(&dial, name.clone(), reading == Reading::Durable).await?;
    Ok(Box::new(MqttSource {
        own: OwnSubscriptions::new(session.peer, name, !dial.identity.mark.is_empty()),
        tags_allowed: session.granted(|granted| granted.subscription_identifiers_available) != Some(0),
        is_downgraded: false,
        dial,
        session,
        rewind: None,
        awaited: HashMap::default(),
        last_packet_id: 0,
        fetches: HashMap::default(),
        received: 0,
        unacknowledged: VecDeque::new(),
    }))
}

impl MqttSource {
    fn await_answer(&mut self, awaited: Awaited) -> u16 {
        self.last_packet_id = self.last_packet_id % u16::MAX + 1;
        self.awaited.insert(self.last_packet_id, awaited);
        self.last_packet_id
    }

    fn subscribe(&mut self, request: u64, filter: &Filter, text: String) -> Tag {
        let packet_id = self.await_answer(Awaited::Subscription { request, filter: text.clone() });
        let tag = self.tags_allowed.then(|| tag(filter));
        self.own.set(&text, true);
        self.session.subscribe(packet_id, text, tag.map(|tag| tag as usize));
        tag.unwrap_or(0)
    }

    fn unsubscribe(&mut self, awaited: Awaited, text: Option<String>) {
        let (packet_id, text) = (self.await_answer(awaited), text.unwrap_or_else(|| PROBE_FILTER.into()));
        self.own.set(&text, false);
        self.session.unsubscribe(packet_id, text);
    }

    fn message(&mut self, publish: Publish) -> SourceEvent {
        let Publish { topic, payload, retain, packet_id, tag, meta, .. } = publish;
        self.unacknowledged.extend(packet_id.map(|id| (self.received, id)));
        self.received += 1;
        if tag == WITNESS.1 {
            return SourceEvent::Witness(packet_id.map_or(0, u64::from));
        }
        let action = match (retain, payload.is_empty()) {
            (false, _) => Action::Event,
            (true, false) => Action::Set,
            (true, true) => Action::Delete,
        };
        let meta = meta.and_then(|meta| meta.shared());
        let message = Message { unacknowledged: packet_id.is_none(), meta, ..Message::new(action, payload) };
        SourceEvent::Message { name: topic, tag, number: packet_id.map_or(0, u64::from), message }
    }

    fn read_packets(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        while let Some(packet) = decode(&mut self.session.wire.input)? {
            match packet {
                Incoming::Publish(publish) if self.rewind.is_some() && publish.packet_id.is_some() => {}
                Incoming::Publish(publish) => events.push(self.message(publish)),
                other => events.extend(other.other().and_then(|packet| self.answer(packet))),
            }
        }
        Ok(more)
    }

    fn answer(&mut self, packet: Packet) -> Option<SourceEvent> {
        self.session.wire.keep_alive.answered();
        let (packet_id, code) = match packet {
            Packet::SubAck(answer) => (answer.pkid, answer.return_codes.first().copied()),
            Packet::UnsubAck(answer) => (answer.pkid, None),
            _ => return None,
        };
        Some(match (self.awaited.remove(&packet_id)?, code) {
            (Awaited::Nothing, _) => return None,
            (Awaited::Probe(number), _) => SourceEvent::Probed(number),
            (Awaited::Subscription { request, .. }, Some(SubscribeReasonCode::Success(qos))) => {
                self.is_downgraded |= qos == QoS::AtMostOnce;
                SourceEvent::Answered { request, refusal: None }
            }
            (Awaited::Subscription { request, filter }, Some(code)) => {
                self.own.set(&filter, false);
                SourceEvent::Answered { request, refusal: Some(format!("the broker answered {code:?}")) }
            }
            (Awaited::Subscription { request, .. } | Awaited::Request(request), _) => {
                SourceEvent::Answered { request, refusal: None }
            }
        })
    }
}

/// MQTT cannot ask about a session without making one, so one that is new is removed again.
pub(super) async fn kept(dial: Dial, removes: bool) -> Linked<Option<String>> {
    let name = dial.name(Purpose::Source);
    // Only a clean start removes a session at once. Its own then ends with the connection.
    let mut session = Session::open(&dial, name.clone(), true).await?;
    let exists = session.resumed;
    if removes || !exists {
        session = Session::open(&dial, name.clone(), false).await?;
    }
    session.disconnect(false);
    while in_time(&dial, session.wire.receive(decode)).await?.is_ok() {}
    Ok(exists.then(|| format!("the session `{name}`")))
}

async fn resume(dial: Dial) -> Linked<Session> {
    let session = Session::open(&dial, dial.name(Purpose::Source), true).await?;
    if session.resumed { Ok(session) } else { Err(LinkError::Down("the broker has lost the session".into())) }
}

impl Link for MqttSource {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if matches!(self.rewind, Some(Rewind::Connecting(_))) {
            return Ok(false);
        }
        self.session.wire.heartbeat(cx, listening)?;
        self.session.wire.flush(cx)
    }

    fn close(&mut self, forget: bool) {
        for (text, _) in std::mem::take(&mut self.fetches).into_iter().filter(|(_, stays)| !stays) {
            self.unsubscribe(Awaited::Nothing, Some(text));
        }
        self.session.disconnect(forget);
    }
}

impl Source for MqttSource {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool> {
        if let Some(Rewind::Connecting(attempt)) = &mut self.rewind {
            let Poll::Ready(session) = attempt.poll_unpin(cx) else { return Ok(false) };
            self.session = session?;
            self.rewind = None;
        }
        match self.read_packets(cx, events) {
            Err(LinkError::Closed(_)) if self.rewind.is_some() => {
                self.rewind = Some(Rewind::Connecting(resume(self.dial.clone()).boxed()));
                Ok(true)
            }
            outcome => outcome,
        }
    }

    fn shortened_expiry(&self) -> Option<Duration> {
        let granted = self.session.granted(|granted| granted.session_expiry_interval)?;
        (u64::from(granted) < Mqtt::of(&self.dial.endpoint).session_expiry.as_secs())
            .then(|| Duration::from_secs(granted.into()))
    }

    fn is_downgraded(&self) -> bool {
        self.is_downgraded
    }
}

impl SourcePort for MqttSource {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities {
            replay: Replay::Lossy(QUEUE),
            numbering: Numbering::Packets,
            resumed: self.session.resumed,
            max_requests: QUEUE.length / 4,
        }
    }

    fn request(&mut self, number: u64, step: &Step) -> Tag {
        let fits = |text: &String| text.len() + 16 <= self.session.max_packet_bytes();
        // No topic can match a filter that MQTT cannot write, so there is nothing to subscribe to.
        let text = step.pattern().and_then(|pattern| write_filter(pattern.cover())).filter(fits);
        let ended = match (step, text) {
            (Step::Subscribe(pattern), Some(text)) => {
                self.fetches.entry(text.clone()).and_modify(|stays| *stays = true);
                return self.subscribe(number, pattern.cover(), text);
            }
            (Step::Fetch(pattern), Some(text)) => {
                self.fetches.entry(text.clone()).or_insert(self.own.has(&text));
                return self.subscribe(number, pattern.cover(), text);
            }
            (Step::Unsubscribe(_), Some(text)) => match self.fetches.get_mut(&text) {
                Some(stays) => {
                    *stays = false;
                    None
                }
                None => Some(text),
            },
            (Step::EndFetch(_), Some(text)) => (self.fetches.remove(&text) == Some(false)).then_some(text),
            _ => None,
        };
        self.unsubscribe(Awaited::Request(number), ended);
        0
    }

    fn probe(&mut self, number: u64) {
        self.unsubscribe(Awaited::Probe(number), None);
    }

    fn awaits_acknowledgement(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    fn acknowledge(&mut self, count: u64) {
        while let Some((_, packet_id)) = self.unacknowledged.pop_front_if(|(position, _)| *position < count) {
            self.session.acknowledge(packet_id);
        }
    }

    fn witness(&mut self) {
        let (topic, tag) = WITNESS;
        if self.tags_allowed && !self.own.has(topic) {
            let packet_id = self.await_answer(Awaited::Nothing);
            self.session.subscribe(packet_id, topic.into(), Some(tag as usize));
            self.unsubscribe(Awaited::Nothing, Some(topic.into()));
        }
    }

    fn rewind(&mut self, count: u64) {
        self.unacknowledged.clear();
        self.received = count;
        self.session.disconnect(false);
        self.rewind = Some(Rewind::Leaving);
    }

    fn is_rewinding(&self) -> bool {
        self.rewind.is_some()
    }

    fn abandon(&mut self, first: u16, count: u16) {
        // Acknowledgements must keep the order of the packets.
        let at = self.unacknowledged.iter().rposition(|(_, id)| id % u16::MAX + 1 == first).map_or(0, |at| at + 1);
        let later = self.unacknowledged.split_off(at);
        let position = later.front().map_or(self.received, |(position, _)| *position);
        let ids = std::iter::successors(Some(first), |id| Some(id % u16::MAX + 1)).take(count.into());
        self.unacknowledged.extend(ids.map(|id| (position, id)).chain(later));
    }

    fn identify(&self, tag: Tag, path: &str) -> Option<Filter> {
        let shape = tag.checked_sub(1)?;
        let open_at = (shape >> TAGGED_LEVELS) as usize;
        let levels = path.split('/').take(if open_at == 0 { usize::MAX } else { open_at }).enumerate();
        Some(Filter::new(
            levels.map(|(i, level)| (i >= TAGGED_LEVELS || shape >> i & 1 == 0).then_some(level)),
            open_at > 0,
        ))
    }

    fn discard_inherited(&mut self, idle: bool) -> bool {
        // Subscriptions on silent topics never give themselves away. Only a new session is rid of them.
        idle && self.session.resumed
    }
}
