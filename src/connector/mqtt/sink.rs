//! Publishes within the broker's announced limits. QoS 1 is confirmed by its PUBACK, QoS 0 by a later reply.

use std::collections::VecDeque;
use std::task::Context;

use bytes::Bytes;
use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::{Packet, Publish, PublishProperties};

use super::packets::{self, Incoming, decode};
use super::session::Session;
use super::{NAMING, OWNER_PROPERTY, PROBE_FILTER, QUEUE, is_forbidden, write_filter};
use crate::connector::endpoint::Purpose;
use crate::connector::own_subscriptions::OwnSubscriptions;
use crate::connector::receipts::{Answer, Receipts};
use crate::connector::{Dial, Link, Linked, Sink};
use crate::engine::{Query, Refusal, Sighting, SinkCapabilities, SinkEvent, SinkPort};
use crate::topic::{Action, Address, Condition, Digest, Message, Meta, VIA_HEADER, unix_millis};

/// Publishes use the packet identifiers up to this one, looks those up to `LOOK_IDS`, and probes the rest.
const PUBLISH_IDS: u64 = 1 << 15;
const LOOK_IDS: u16 = u16::MAX - 1024;
/// Ends the owner's name on a stand-in.
const STAND_IN: &str = "#latest";

struct Probe {
    packet_id: u16,
    number: u64,
    /// How many pings went before it.
    pings: usize,
}

struct MqttSink {
    session: Session,
    /// Its looks, which a watcher of the same broker must not take for demand.
    own: OwnSubscriptions,
    receipts: Receipts,
    mark: String,
    /// For each way to publish, the owner to state: none for an event, and one for a value and for a stand-in.
    owners: [Option<String>; 3],
    /// For messages with no properties of their own, in the same order. Reused to save allocations.
    plain: [Publish; 3],
    max_in_flight: usize,
    max_packet_bytes: usize,
    capabilities: SinkCapabilities,
    looks: u64,
    probes: VecDeque<Probe>,
    answered_pings: usize,
}

pub(super) async fn open(dial: Dial) -> Linked<Box<dyn Sink>> {
    let session = Session::open(&dial, dial.name(Purpose::Sink), false).await?;
    let (mark, owner) = (dial.identity.mark.clone(), dial.owner());
    let owners = [None, Some(owner.clone()), Some(owner + STAND_IN)];
    let max_in_flight = session.granted(|granted| granted.receive_max).map_or(u64::MAX, u64::from);
    Ok(Box::new(MqttSink {
        max_in_flight: max_in_flight.clamp(1, PUBLISH_IDS) as usize,
        max_packet_bytes: session.max_packet_bytes(),
        capabilities: SinkCapabilities {
            allows_retain: session.granted(|granted| granted.retain_available) != Some(0),
            confirms: session.granted(|granted| granted.max_qos) != Some(0),
            marks_stale: false,
            queue: Some(QUEUE),
        },
        plain: owners.each_ref().map(|owner| packet(&Meta::default(), &mark, owner.as_deref())),
        own: OwnSubscriptions::new(session.peer, dial.name(Purpose::Sink), !mark.is_empty()),
        session,
        receipts: Receipts::default(),
        mark,
        owners,
        looks: 0,
        probes: VecDeque::new(),
        answered_pings: 0,
    }))
}

/// Text as MQTT allows it: forbidden characters are percent-encoded.
fn allowed(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_forbidden(c) {
            out.extend(c.encode_utf8(&mut [0; 4]).bytes().map(percent_encoding::percent_encode_byte));
        } else {
            out.push(c);
        }
    }
    out
}

/// A packet that lacks only its topic and payload. It is retained if it has an owner.
fn packet(meta: &Meta, mark: &str, owner: Option<&str>) -> Publish {
    let own = [(VIA_HEADER, meta.via_after(mark)), (OWNER_PROPERTY, owner.unwrap_or_default().into())];
    let headers = meta.headers.iter().map(|(name, value)| (allowed(name), allowed(value)));
    let own =
        own.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.into(), allowed(&value)));
    let properties = PublishProperties {
        payload_format_indicator: meta.declared_utf8.then_some(1),
        message_expiry_interval: meta
            .expires_at
            .map(|at| at.saturating_sub(unix_millis()).div_ceil(1000).clamp(1, u32::MAX.into()) as u32),
        topic_alias: None,
        response_topic: meta.reply_to.as_deref().and_then(|topic| NAMING.to_name(topic)),
        correlation_data: meta.correlation.clone(),
        user_properties: headers.chain(own).collect(),
        subscription_identifiers: Vec::new(),
        content_type: meta.content_type.as_deref().map(allowed),
    };
    Publish { retain: owner.is_some(), ..Publish::new("", QoS::AtMostOnce, Bytes::new(), Some(properties)) }
}

impl Link for MqttSink {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if self.session.wire.heartbeat(cx, listening)? {
            self.receipts.sent_fence();
        }
        self.session.wire.flush(cx)
    }

    fn close(&mut self, _: bool) {
        self.session.disconnect(true);
    }
}

impl Sink for MqttSink {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        let outcome = self.read_packets(events);
        self.receipts.report(events);
        outcome.map(|()| more)
    }
}

impl SinkPort for MqttSink {
    fn capabilities(&self) -> SinkCapabilities {
        self.capabilities
    }

    fn has_room(&self) -> bool {
        self.session.wire.has_room() && self.receipts.awaited() < self.max_in_flight
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        let way = match message.action {
            Action::Event => 0,
            _ => {
                usize::from(self.capabilities.allows_retain)
                    * (1 + usize::from(message.condition == Condition::StandIn))
            }
        };
        let mut own = message.meta.as_deref().map(|meta| packet(meta, &self.mark, self.owners[way].as_deref()));
        let publish = own.as_mut().unwrap_or(&mut self.plain[way]);
        let confirmed = self.capabilities.confirms && !message.unacknowledged;
        publish.qos = if confirmed { QoS::AtLeastOnce } else { QoS::AtMostOnce };
        publish.pkid = if confirmed { (self.receipts.next_ticket() % PUBLISH_IDS) as u16 + 1 } else { 0 };
        publish.topic = address.name.clone();
        if message.action != Action::Delete {
            publish.payload = message.payload.clone();
        }
        let output = &mut self.session.wire.output;
        let start = output.len();
        let written = match publish.size() > self.max_packet_bytes {
            true => Err(Refusal::TooLarge { limit: self.max_packet_bytes }),
            false => {
                publish.write(output).map_err(|error| Refusal::Permanent(format!("MQTT cannot carry it: {error}")))
            }
        };
        publish.payload = Bytes::new();
        written.inspect_err(|_| output.truncate(start))?;
        if confirmed {
            self.receipts.wrote_awaited()
        } else {
            self.receipts.wrote_plain()
        }
        Ok(())
    }

    fn query(&mut self, query: Query) {
        self.looks += 1;
        let packet_id = PUBLISH_IDS as u16 + 1 + (self.looks % (u64::from(LOOK_IDS) - PUBLISH_IDS)) as u16;
        let text = |filter| write_filter(filter).filter(|text| text.len() + 16 <= self.max_packet_bytes);
        match &query {
            Query::Look(filter) => {
                if let Some(text) = text(filter) {
                    self.own.set(&text, true);
                    self.session.listen(packet_id, text);
                }
            }
            Query::EndLook(filter) => {
                if let Some(text) = text(filter) {
                    self.own.set(&text, false);
                    self.session.unsubscribe(packet_id, text);
                }
            }
            &Query::Probe(number) => {
                let packet_id = LOOK_IDS + 1 + (number % u64::from(u16::MAX - LOOK_IDS)) as u16;
                let pings = self.answered_pings + self.receipts.unanswered_fences();
                self.probes.push_back(Probe { packet_id, number, pings });
                self.session.unsubscribe(packet_id, PROBE_FILTER.into());
            }
            Query::List { .. } | Query::Mark { .. } => {}
        }
    }

    fn fence(&mut self) {
        if self.receipts.needs_fence() {
            self.session.ping();
            self.receipts.sent_fence();
        }
    }
}

impl MqttSink {
    fn ping_answered(&mut self) {
        self.answered_pings += 1;
        self.receipts.fence_answered();
    }

    fn probe_answered(&mut self, packet_id: u16) -> Option<SinkEvent> {
        let at = self.probes.iter().position(|probe| probe.packet_id == packet_id)?;
        let probe = self.probes.drain(..=at).next_back()?;
        // The answers to earlier pings may have been dropped behind a long listing.
        while self.answered_pings < probe.pings {
            self.ping_answered();
        }
        Some(SinkEvent::Probed(probe.number))
    }

    fn sighting(&self, publish: packets::Publish) -> Option<SinkEvent> {
        let path = NAMING.to_path(&publish.topic).filter(|_| publish.retain && !publish.payload.is_empty())?;
        let sighting = match self.owners.iter().position(|owner| *owner == publish.owner) {
            None | Some(0) => Sighting::Foreign,
            Some(way) => {
                let meta = publish.meta.and_then(|meta| meta.shared());
                let digest = Digest::of(&Message { meta, ..Message::new(Action::Set, publish.payload) });
                Sighting::Ours { digest: Some(digest), stands_in: way == 2 }
            }
        };
        Some(SinkEvent::Seen(path.into(), sighting))
    }

    fn read_packets(&mut self, events: &mut Vec<SinkEvent>) -> Linked<()> {
        while let Some(packet) = decode(&mut self.session.wire.input)? {
            self.session.wire.keep_alive.answered();
            match packet {
                Incoming::PubAck { packet_id, reason } => {
                    let oldest = self.receipts.oldest_ticket();
                    let ticket = oldest + (u64::from(packet_id) + PUBLISH_IDS - 1 - oldest % PUBLISH_IDS) % PUBLISH_IDS;
                    self.receipts.answer(ticket, read_answer(reason));
                }
                Incoming::Publish(publish) => {
                    if let Some(id) = publish.packet_id {
                        self.session.acknowledge(id);
                    }
                    events.extend(self.sighting(publish));
                }
                Incoming::Other(packet) => match *packet {
                    Packet::PingResp => self.ping_answered(),
                    Packet::UnsubAck(answer) => events.extend(self.probe_answered(answer.pkid)),
                    _ => {}
                },
            }
        }
        Ok(())
    }
}

fn read_answer(reason: u8) -> Answer {
    let said = |what: &str| format!("the broker answered {reason:#04X} ({what})");
    Answer::Refused(match reason {
        0x10 => return Answer::Unheard,
        ..0x80 => return Answer::Taken,
        0x87 => Refusal::Permanent(said("not authorized")),
        0x90 => Refusal::InvalidName,
        0x95 => Refusal::Permanent(said("too large")),
        0x99 => Refusal::Permanent(said("payload format invalid")),
        0x97 => Refusal::Full(said("quota exceeded")),
        _ => Refusal::Temporary(said("unspecified error")),
    })
}
