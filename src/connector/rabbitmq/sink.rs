//! Publishes with confirms, to the topic exchange or straight to a queue.

use std::collections::VecDeque;
use std::task::Context;

use amq_protocol::protocol::{AMQPClass, basic, connection, queue};
use bytes::Bytes;

use super::frames::Delivery;
use super::properties;
use super::session::{CONTROL, DATA, Frame, Session, method, passive_queue, short, virtual_host};
use crate::connector::endpoint::Purpose;
use crate::connector::receipts::{Answer, Receipts};
use crate::connector::{Dial, Link, LinkError, Linked, Sink, Writing};
use crate::engine::{Refusal, SinkEvent, SinkPort};
use crate::topic::{Address, Message, Meta};

struct RabbitSink {
    session: Session,
    receipts: Receipts,
    exchange: String,
    queue: Option<String>,
    mark: String,
    /// The properties of a message that has none of its own.
    plain: Vec<u8>,
    blocked: Option<String>,
    queue_is_gone: bool,
    /// The routing key and the body of each message that the exchange could yet return, with its ticket.
    returnable: VecDeque<(u64, Bytes, Bytes)>,
    /// The tickets that the queue has refused, while it is being asked how much it holds.
    refused: Vec<u64>,
}

pub(super) async fn open(dial: Dial, writing: Writing) -> Linked<Box<dyn Sink>> {
    let mut session = Session::open(&dial, &dial.name(Purpose::Sink), &virtual_host(&dial)).await?;
    match writing.queue.as_deref().map(short) {
        None => session.require_exchange(&dial).await?,
        // An existing queue is used as it is: declaring it with other arguments would fail.
        Some(queue) if session.exists(&dial, passive_queue(queue.as_str())).await? => {}
        Some(queue) => drop(session.call(CONTROL, method!(queue::Queue::Declare { queue, durable: true })).await??),
    }
    session.call(DATA, method!(confirm::Confirm::Select {})).await??;
    let (mark, exchange) = (dial.identity.mark.clone(), super::RabbitMq::of(&dial.endpoint).exchange.clone());
    let plain = properties::write(&Meta::default(), &mark, None).map_err(LinkError::Refused)?;
    Ok(Box::new(RabbitSink {
        session,
        receipts: Receipts::default(),
        exchange,
        queue: writing.queue,
        mark,
        plain,
        blocked: None,
        queue_is_gone: false,
        returnable: VecDeque::new(),
        refused: Vec::new(),
    }))
}

fn full() -> Answer {
    Answer::Refused(Refusal::Full("a queue is full (basic.nack)".into()))
}

impl RabbitSink {
    /// Delivery tags count from 1, and tickets from 0.
    fn tickets(&self, tag: u64, multiple: bool) -> std::ops::Range<u64> {
        let first = if multiple { self.receipts.oldest_ticket() } else { tag.saturating_sub(1) };
        first..tag.min(self.receipts.next_ticket())
    }

    /// A return has no tag. It comes in the order of publishing, and before the message's confirm.
    fn returned(&mut self, message: &Delivery) {
        while let Some((ticket, key, body)) = self.returnable.pop_front() {
            if key == message.key && body == message.body && !self.receipts.is_answered(ticket) {
                return self.receipts.answer(ticket, Answer::Refused(Refusal::Unrouted));
            }
        }
    }

    fn refuse(&mut self, ticket: u64) {
        let Some(queue) = &self.queue else { return self.receipts.answer(ticket, full()) };
        if self.refused.is_empty() {
            self.session.send(CONTROL, passive_queue(queue));
        }
        if let Err(at) = self.refused.binary_search(&ticket) {
            self.refused.insert(at, ticket);
        }
    }

    /// A queue that refuses a message although it is empty may never have room for that one.
    fn explain_refusals(&mut self, depth: u32) {
        let misfit =
            || Answer::Refused(Refusal::Temporary("the queue refuses it (basic.nack), though it is empty".into()));
        // Among several, the refusals may be older than the consumer that has emptied the queue.
        let is_alone = self.receipts.awaited() == 1;
        for ticket in std::mem::take(&mut self.refused) {
            self.receipts.answer(ticket, if depth == 0 && is_alone { misfit() } else { full() });
        }
    }

    fn read_frames(&mut self, events: &mut Vec<SinkEvent>) -> Linked<()> {
        while let Some(frame) = self.session.buffered()? {
            match frame {
                Frame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Ack(ack))) => {
                    for ticket in self.tickets(ack.delivery_tag, ack.multiple) {
                        if self.refused.binary_search(&ticket).is_err() {
                            self.receipts.answer(ticket, Answer::Taken);
                        }
                    }
                }
                Frame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Nack(nack))) => {
                    for ticket in self.tickets(nack.delivery_tag, nack.multiple) {
                        self.refuse(ticket);
                    }
                }
                Frame::Method(CONTROL, AMQPClass::Queue(queue::AMQPMethod::DeclareOk(state))) => {
                    self.explain_refusals(state.message_count)
                }
                Frame::Method(_, AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked))) => {
                    self.blocked = Some(format!("RabbitMQ has stopped reading: {}", blocked.reason));
                }
                Frame::Method(_, AMQPClass::Connection(connection::AMQPMethod::Unblocked(_))) => self.blocked = None,
                // Its confirm follows, and neither that nor any later one may count.
                Frame::Returned(_) if self.queue.is_some() => {
                    if !self.queue_is_gone {
                        self.receipts.report(events);
                    }
                    self.queue_is_gone = true;
                }
                Frame::Returned(message) => self.returned(&message),
                Frame::Closed(_, failure) if failure.code == 406 || failure.text.contains("access to topic") => {
                    return Err(LinkError::Poisoned(format!("the broker said: {}", failure.text)));
                }
                // The queue has gone since, or this user may not ask about it.
                Frame::Closed(CONTROL, _) => self.explain_refusals(u32::MAX),
                Frame::Closed(_, failure) => return Err(failure.into()),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Link for RabbitSink {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        // A blocked broker answers no ping, but its own heartbeats still arrive; a dead peer then shows as a TCP error.
        self.session.wire.heartbeat(cx, listening && self.blocked.is_none())?;
        self.session.wire.flush(cx)
    }

    fn close(&mut self, _: bool) {
        self.session.close();
    }
}

impl Sink for RabbitSink {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        let outcome = self.read_frames(events);
        let mut void = Vec::new();
        self.receipts.report(if self.queue_is_gone { &mut void } else { events });
        while self.returnable.pop_front_if(|(ticket, ..)| *ticket < self.receipts.oldest_ticket()).is_some() {}
        // Connecting anew declares the queue. Any sooner, the tail of this connection could land there first.
        if self.queue_is_gone && self.receipts.awaited() == 0 {
            return Err(LinkError::Down("the queue was deleted".into()));
        }
        outcome.map(|()| more)
    }
}

impl SinkPort for RabbitSink {
    fn has_room(&self) -> bool {
        self.session.wire.has_room() && self.blocked.is_none() && !self.queue_is_gone
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        let topic = self.queue.as_ref().map(|_| &address.name[..]);
        let own = (message.meta.is_some() || topic.is_some())
            .then(|| properties::write(message.meta.as_deref().unwrap_or(&Meta::default()), &self.mark, topic))
            .transpose()
            .map_err(Refusal::Permanent)?;
        let properties = own.as_deref().unwrap_or(&self.plain);
        if properties.len() > self.session.max_properties_bytes() {
            return Err(Refusal::TooLarge { limit: self.session.max_properties_bytes() });
        }
        match &self.queue {
            Some(queue) => self.session.publish("", queue.as_bytes(), properties, &message.payload),
            None => {
                self.session.publish(&self.exchange, &address.name, properties, &message.payload);
                self.returnable.push_back((self.receipts.next_ticket(), address.name.clone(), message.payload.clone()));
            }
        }
        self.receipts.wrote_awaited();
        Ok(())
    }

    fn blocked(&self) -> Option<&str> {
        self.blocked.as_deref()
    }
}
