//! Subscribes at QoS 1 in a persistent session, and acknowledges only when told to.
//!
//! A session's subscriptions cannot be listed, so each one's identifier encodes where its wildcards are. With the
//! topic of any message that it delivers, that gives back the filter, even one that an earlier run left behind.

use std::collections::VecDeque;
use std::task::Context;

use foldhash::HashMap;
use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::{Packet, SubscribeReasonCode};

use super::packets::{Incoming, Publish, decode};
use super::session::Session;
use super::write_filter;
use crate::connector::endpoint::Purpose;
use crate::connector::holdings::Holdings;
use crate::connector::{Dial, Link, Linked, Reading, Source, SourceEvent};
use crate::demand::{Step, Tag};
use crate::topic::{Filter, Message, Role};

/// A tag is 1, plus a bit for each `+`, plus the depth of a `#` above those. It fits an identifier's 28 bits.
const TAGGED_LEVELS: usize = 22;
/// Above every other tag. Marks a subscription that is made only to fetch a retained value.
const RECHECK: Tag = 1 << 27;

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

struct MqttSource {
    session: Session,
    holdings: Holdings,
    tags_allowed: bool,
    /// Requests by packet identifier, each with its filter.
    requests: HashMap<u16, (u64, String)>,
    last_packet_id: u16,
    /// For each ping in flight, what its answer means.
    pings: VecDeque<Option<SourceEvent>>,
    received: u64,
    /// Each with its position among the messages received.
    unacknowledged: VecDeque<(u64, u16)>,
}

pub(super) async fn open(dial: Dial, reading: Reading) -> Linked<Box<dyn Source>> {
    let name = dial.name(Purpose::Source);
    let mut session = Session::open(&dial, name.clone(), reading == Reading::Durable).await?;
    let pings = VecDeque::from_iter(session.resumed.then_some(Some(SourceEvent::CaughtUp)));
    if session.resumed {
        session.ping();
    }
    Ok(Box::new(MqttSource {
        holdings: Holdings::new(session.peer, name, !dial.identity.mark.is_empty()),
        tags_allowed: session.granted(|granted| granted.subscription_identifiers_available) != Some(0),
        session,
        requests: HashMap::default(),
        last_packet_id: 0,
        pings,
        received: 0,
        unacknowledged: VecDeque::new(),
    }))
}

impl MqttSource {
    fn next_packet_id(&mut self) -> u16 {
        self.last_packet_id = self.last_packet_id % u16::MAX + 1;
        self.last_packet_id
    }

    fn message(&mut self, publish: Publish) -> SourceEvent {
        let Publish { topic, payload, retain, packet_id, tag, meta, .. } = publish;
        self.unacknowledged.extend(packet_id.map(|id| (self.received, id)));
        self.received += 1;
        let role = match (retain, payload.is_empty()) {
            (false, _) => Role::Event,
            (true, false) => Role::Value,
            (true, true) => Role::Removal,
        };
        let message = Message {
            payload,
            role,
            topic_type: None,
            unacknowledged: packet_id.is_none(),
            meta: meta.and_then(|meta| meta.shared()),
        };
        SourceEvent::Message { name: topic, tag: if tag == RECHECK && retain { 0 } else { tag }, message }
    }
}

impl Link for MqttSource {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        self.pings.extend(self.session.wire.beat(cx, listening)?.then_some(None));
        self.session.wire.flush(cx)
    }

    fn close(&mut self, forget: bool) {
        self.session.disconnect(forget);
    }
}

impl Source for MqttSource {
    fn request(&mut self, number: u64, step: &Step) -> Tag {
        let filter = match step {
            Step::Subscribe(pattern) | Step::Unsubscribe(pattern) => Some(pattern.cover()),
            Step::Fence => None,
        };
        let fits = |text: &String| text.len() + 16 <= self.session.max_packet_bytes();
        // No topic can match a filter that MQTT cannot write, so there is nothing to subscribe to.
        let Some((filter, text)) = filter.and_then(|filter| Some((filter, write_filter(filter).filter(fits)?))) else {
            self.session.ping();
            self.pings.push_back(Some(SourceEvent::Answered { request: number, refusal: None }));
            return 0;
        };
        let packet_id = self.next_packet_id();
        self.requests.insert(packet_id, (number, text.clone()));
        if matches!(step, Step::Unsubscribe(_)) {
            self.session.unsubscribe(packet_id, text);
            return 0;
        }
        let tag = self.tags_allowed.then(|| tag(filter));
        self.holdings.set(&text, true);
        self.session.subscribe(packet_id, text, QoS::AtLeastOnce, tag.map(|tag| tag as usize), true);
        tag.unwrap_or(0)
    }

    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        while let Some(packet) = decode(&mut self.session.wire.input)? {
            if let Incoming::Publish(publish) = packet {
                events.push(self.message(publish));
                continue;
            }
            let Some(packet) = packet.other() else { continue };
            let (pkid, held, refusal) = match packet {
                Packet::PingResp => {
                    self.session.wire.pulse.answered();
                    events.extend(self.pings.pop_front().flatten());
                    continue;
                }
                Packet::SubAck(answer) => match answer.return_codes.first() {
                    Some(SubscribeReasonCode::Success(_)) | None => (answer.pkid, true, None),
                    Some(code) => (answer.pkid, false, Some(format!("the broker answered {code:?}"))),
                },
                Packet::UnsubAck(answer) => (answer.pkid, false, None),
                _ => continue,
            };
            if let Some((request, filter)) = self.requests.remove(&pkid) {
                self.holdings.set(&filter, held);
                events.push(SourceEvent::Answered { request, refusal });
            }
        }
        Ok(more)
    }

    fn awaits_acknowledgement(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    fn acknowledge(&mut self, count: u64) {
        while let Some((_, packet_id)) = self.unacknowledged.pop_front_if(|(position, _)| *position < count) {
            self.session.acknowledge(packet_id);
        }
    }

    fn resumed(&self) -> bool {
        self.session.resumed
    }

    fn identify(&self, tag: Tag, path: &str) -> Option<Filter> {
        let shape = tag.checked_sub(1).filter(|_| tag != RECHECK)?;
        let open_at = (shape >> TAGGED_LEVELS) as usize;
        let levels = path.split('/').take(if open_at == 0 { usize::MAX } else { open_at }).enumerate();
        Some(Filter::new(
            levels.map(|(i, level)| (i >= TAGGED_LEVELS || shape >> i & 1 == 0).then_some(level)),
            open_at > 0,
        ))
    }

    fn recheck(&mut self, path: &str) -> bool {
        let filter = Filter::exact(path);
        let Some(text) = write_filter(&filter).filter(|_| self.tags_allowed) else { return false };
        let (first, second) = (self.next_packet_id(), self.next_packet_id());
        if !self.holdings.has(&text) {
            // Without the publisher's flag, only the retained value itself comes marked as retained.
            self.session.subscribe(first, text.clone(), QoS::AtLeastOnce, Some(RECHECK as usize), false);
            self.session.unsubscribe(second, text);
        } else if self.requests.values().all(|(_, pending)| *pending != text) {
            self.session.subscribe(first, text, QoS::AtLeastOnce, Some(tag(&filter) as usize), true);
        }
        true
    }

    fn discard_inherited(&mut self, idle: bool) -> bool {
        // Subscriptions on silent topics never give themselves away. Only a new session is rid of them.
        idle && self.session.resumed
    }
}
