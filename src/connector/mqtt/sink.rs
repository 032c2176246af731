//! Publishes within the broker's announced limits. QoS 1 is confirmed by its PUBACK, QoS 0 by a later reply.

use std::hash::BuildHasher;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use rumqttc::mqttbytes::QoS;
use rumqttc::mqttbytes::v5::{Packet, Publish, PublishProperties};

use super::packets::{Incoming, decode};
use super::session::Session;
use super::{NAMING, OWNER_PROPERTY, is_forbidden, write_filter};
use crate::connector::endpoint::Purpose;
use crate::connector::receipts::{Answer, Receipts};
use crate::connector::{Dial, Link, Linked, Refusal, Sink, SinkEvent, Writing};
use crate::topic::{Address, Message, Meta, Role, VIA_HEADER, unix_millis};

/// Publishes use the packet identifiers up to this one, and the search for leftovers those above.
const PUBLISH_IDS: u64 = 1 << 15;
/// Ends the owner's name on a stand-in.
const STAND_IN: &str = "#latest";
/// Others may change a retained value at any time, so what was listed is trusted no longer than this.
const LISTING_LIFE: Duration = Duration::from_secs(60);

struct MqttSink {
    session: Session,
    receipts: Receipts,
    mark: String,
    /// For each way to publish, the owner to state: none for an event, and one for a value and for a stand-in.
    owners: [Option<String>; 3],
    /// For messages with no properties of their own, in the same order. Reused to save allocations.
    plain: [Publish; 3],
    max_in_flight: usize,
    max_packet_bytes: usize,
    qos_1_allowed: bool,
    retain_allowed: bool,
    listing_leftovers: bool,
    /// Each listed value that has not been written since, by name: its hash, or `None` if it is somebody else's.
    listed: HashMap<Box<[u8]>, Option<u64>>,
    opened: Instant,
}

pub(super) async fn open(dial: Dial, writing: Writing) -> Linked<Box<dyn Sink>> {
    let mut session = Session::open(&dial, dial.name(Purpose::Sink), false).await?;
    let mut receipts = Receipts::default();
    let searched = writing.image.iter().filter(|_| writing.lists_leftovers).filter_map(write_filter);
    for (id, filter) in (PUBLISH_IDS as u16 + 1..u16::MAX).step_by(2).zip(searched) {
        session.subscribe(id, filter.clone(), QoS::AtLeastOnce, None, false);
        session.unsubscribe(id + 1, filter);
    }
    session.ping();
    receipts.sent_fence();
    let (mark, owner) = (dial.identity.mark.clone(), dial.owner());
    let owners = [None, Some(owner.clone()), Some(owner + STAND_IN)];
    Ok(Box::new(MqttSink {
        max_in_flight: session.granted(|granted| granted.receive_max).map_or(u64::MAX, u64::from).clamp(1, PUBLISH_IDS)
            as usize,
        max_packet_bytes: session.max_packet_bytes(),
        qos_1_allowed: session.granted(|granted| granted.max_qos) != Some(0),
        retain_allowed: session.granted(|granted| granted.retain_available) != Some(0),
        plain: owners.each_ref().map(|owner| packet(&Meta::default(), &mark, owner.as_deref())),
        listing_leftovers: true,
        session,
        receipts,
        mark,
        owners,
        listed: HashMap::default(),
        opened: Instant::now(),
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
        if self.session.wire.beat(cx, listening)? {
            self.receipts.sent_fence();
            if self.opened.elapsed() > LISTING_LIFE {
                self.listed = HashMap::default();
            }
        }
        self.session.wire.flush(cx)
    }

    fn close(&mut self, _: bool) {
        self.session.disconnect(true);
    }
}

impl Sink for MqttSink {
    fn has_room(&self) -> bool {
        !self.listing_leftovers && self.session.wire.has_room() && self.receipts.awaited() < self.max_in_flight
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        let way = match message.role {
            Role::Event => 0,
            role => usize::from(self.retain_allowed) * (1 + usize::from(role == Role::Latest)),
        };
        if way > 0
            && !self.listed.is_empty()
            && let Some(listed) = self.listed.remove(&*address.name)
            && match (message.role, listed) {
                (Role::Restore, None) => true,
                (Role::Restore | Role::Replay, Some(hash)) => hash == self.listed.hasher().hash_one(message.content()),
                _ => false,
            }
        {
            self.receipts.wrote_plain();
            return Ok(());
        }
        let mut own = message.meta.as_deref().map(|meta| packet(meta, &self.mark, self.owners[way].as_deref()));
        let publish = own.as_mut().unwrap_or(&mut self.plain[way]);
        let confirmed = self.qos_1_allowed && !message.unacknowledged;
        (publish.qos, publish.pkid) = if confirmed {
            (QoS::AtLeastOnce, (self.receipts.next_ticket() % PUBLISH_IDS) as u16 + 1)
        } else {
            (QoS::AtMostOnce, 0)
        };
        (publish.topic, publish.payload) = (address.name.clone(), message.payload.clone());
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

    fn fence(&mut self) {
        if self.receipts.needs_fence() {
            self.session.ping();
            self.receipts.sent_fence();
        }
    }

    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        let outcome = self.read_packets(events);
        self.receipts.report(events);
        outcome.map(|()| more)
    }
}

impl MqttSink {
    fn read_packets(&mut self, events: &mut Vec<SinkEvent>) -> Linked<()> {
        while let Some(packet) = decode(&mut self.session.wire.input)? {
            self.session.wire.pulse.answered();
            match packet {
                Incoming::PubAck { packet_id, reason } => {
                    let oldest = self.receipts.oldest_ticket();
                    let ticket = oldest + (u64::from(packet_id) + PUBLISH_IDS - 1 - oldest % PUBLISH_IDS) % PUBLISH_IDS;
                    self.receipts.answer(ticket, read_answer(reason));
                }
                Incoming::Other(packet) if matches!(*packet, Packet::PingResp) => {
                    self.receipts.fence_answered();
                    events.extend(std::mem::take(&mut self.listing_leftovers).then_some(SinkEvent::LeftoversListed));
                }
                Incoming::Publish(publish) => {
                    publish.packet_id.into_iter().for_each(|id| self.session.acknowledge(id));
                    let way = self.owners.iter().position(|owner| *owner == publish.owner).unwrap_or(0);
                    if let Some(path) = NAMING.to_path(&publish.topic).filter(|_| publish.retain) {
                        let meta = publish.meta.and_then(|meta| meta.shared());
                        let value = Message { meta, ..Message::new(Role::Value, publish.payload) };
                        let hash = (way > 0).then(|| self.listed.hasher().hash_one(value.content()));
                        self.listed.extend((way < 2).then(|| (publish.topic[..].into(), hash)));
                        events
                            .extend((way > 0).then(|| SinkEvent::Leftover { path: path.into(), stands_in: way == 2 }));
                    }
                }
                Incoming::Other(_) => {}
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
        0x97 => Refusal::Temporary(said("quota exceeded")),
        _ => Refusal::Temporary(said("unspecified error")),
    })
}
