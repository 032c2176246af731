//! Consumes a queue: the user's, or one of the service's own that is bound to the topic exchange.
//!
//! AMQP cannot list bindings. So they lead to a small exchange in front of the queue, and each connection makes a new
//! one. Deleting the old ones removes whatever earlier runs had bound, and the queue never misses a message.

use std::collections::VecDeque;
use std::task::Context;
use std::time::{Duration, Instant};

use amq_protocol::protocol::AMQPClass;
use amq_protocol::types::AMQPValue;
use foldhash::HashSet;

use super::session::{
    CONTROL, DATA, Frame, NOT_FOUND, Session, classic, method, passive_exchange, passive_queue, short, table,
    virtual_host,
};
use super::{NAMING, RabbitMq, properties};
use crate::connector::endpoint::Purpose;
use crate::connector::{Dial, Link, LinkError, Linked, Reading, Source};
use crate::demand::{Step, Tag};
use crate::engine::{SourceCapabilities, SourceEvent, SourcePort};
use crate::topic::Message;

const PREFETCH: u16 = 8192;
const FUNNELS: usize = 4;
/// Deleting an exchange removes its bindings without a word, so on a quiet link this many are made again each heartbeat.
const REBINDS: usize = 200;

struct RabbitSource {
    session: Session,
    exchange: String,
    queue: String,
    /// The exchange that this connection's bindings lead to. `None` for the user's own queue.
    funnel: Option<String>,
    old_funnels: Vec<String>,
    bound: HashSet<String>,
    to_rebind: Vec<String>,
    /// Calls on the control channel that await their reply, each with the request that it answers.
    calls: VecDeque<(Option<u64>, AMQPClass)>,
    received: u64,
    received_at_last_heartbeat: u64,
    acknowledged: u64,
}

pub(super) async fn open(dial: Dial, reading: Reading) -> Linked<Box<dyn Source>> {
    let name = dial.name(Purpose::Source);
    let mut session = Session::open(&dial, &name, &virtual_host(&dial)).await?;
    let (queue, funnel, old_funnels) = match reading {
        Reading::Queue(queue) => {
            await_vacancy(&dial, &mut session, &queue).await?;
            refuse_stream(&mut session, &queue).await?;
            (queue, None, Vec::new())
        }
        reading => {
            let (funnel, old) = declare(&dial, &mut session, &name, reading == Reading::Durable).await?;
            (name, Some(funnel), old)
        }
    };
    session.call(DATA, method!(basic::Basic::Qos { prefetch_count: PREFETCH })).await??;
    // Being alone on its own queue keeps the order: what a dead connection still holds comes back first.
    session.call(DATA, method!(basic::Basic::Consume { queue: short(&queue), exclusive: funnel.is_some() })).await??;
    let (bound, to_rebind, calls) = Default::default();
    let exchange = RabbitMq::of(&dial.endpoint).exchange.clone();
    let (received, received_at_last_heartbeat, acknowledged) = (0, 0, 0);
    Ok(Box::new(RabbitSource {
        session,
        exchange,
        queue,
        funnel,
        old_funnels,
        bound,
        to_rebind,
        calls,
        received,
        received_at_last_heartbeat,
        acknowledged,
    }))
}

pub(super) async fn kept(dial: Dial, removes: bool) -> Linked<Option<String>> {
    let name = dial.name(Purpose::Source);
    let mut session = Session::open(&dial, &name, &virtual_host(&dial)).await?;
    let depth = session.depth(&dial, &name).await?;
    if removes && depth.is_some() {
        session.call(CONTROL, method!(queue::Queue::Delete { queue: short(&name) })).await??;
    }
    session.close();
    let _ = session.next().await;
    Ok(depth.map(|depth| format!("the queue `{name}`, with {depth} message(s)")))
}

/// Another consumer may be a dead connection of this service, whose messages must come back before newer ones are read.
/// One that outlasts the broker's heartbeats is somebody else's.
async fn await_vacancy(dial: &Dial, session: &mut Session, queue: &str) -> Linked<()> {
    let deadline = Instant::now() + dial.endpoint.patience();
    while Instant::now() < deadline {
        match session.call(CONTROL, passive_queue(queue)).await?? {
            AMQPClass::Queue(amq_protocol::protocol::queue::AMQPMethod::DeclareOk(state))
                if state.consumer_count > 0 =>
            {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            _ => break,
        }
    }
    Ok(())
}

/// A stream keeps no place for its consumers, so whatever came while the relay was away would be missed. AMQP cannot
/// ask for a queue's type, but the others refuse an offset. A stream takes it, or asks for a prefetch count.
async fn refuse_stream(session: &mut Session, queue: &str) -> Linked<()> {
    let arguments = table([("x-stream-offset", AMQPValue::LongString("next".into()))]);
    match session.call(CONTROL, method!(basic::Basic::Consume { queue: short(queue), arguments })).await? {
        Err(failure) if !failure.text.contains("prefetch count") => Ok(()),
        _ => Err(LinkError::Refused(format!(
            "`{queue}` is a stream, from which the relay could not resume; give `sourceQueue` a classic or quorum queue"
        ))),
    }
}

/// Declares the queue and a new funnel. Returns that funnel, and the old ones.
async fn declare(dial: &Dial, session: &mut Session, queue: &str, durable: bool) -> Linked<(String, Vec<String>)> {
    session.require_exchange(dial).await?;
    if !session.exists(dial, passive_queue(queue)).await? {
        let expiry = AMQPValue::LongLongInt(RabbitMq::of(&dial.endpoint).session_expiry.as_millis() as i64);
        let mut arguments = classic();
        if durable {
            arguments.insert(short("x-expires"), expiry);
        }
        session
            .call(
                CONTROL,
                method!(queue::Queue::Declare { queue: short(queue), durable, exclusive: !durable, arguments }),
            )
            .await??;
    }
    let (mut free, mut old) = (Vec::new(), Vec::new());
    for name in (0..FUNNELS).map(|number| format!("{queue}.{number}")) {
        if session.exists(dial, passive_exchange(&name)).await? { old.push(name) } else { free.push(name) }
    }
    let funnel = free.into_iter().next().unwrap_or_else(|| old.remove(0));
    // It goes by itself when the queue does, and its bindings with it.
    let declaration = method!(exchange::Exchange::Declare {
        exchange: short(&funnel),
        kind: short("fanout"),
        durable,
        auto_delete: true,
        internal: true
    });
    session.call(CONTROL, declaration).await??;
    session.call(CONTROL, method!(queue::Queue::Bind { queue: short(queue), exchange: short(&funnel) })).await??;
    Ok((funnel, old))
}

impl RabbitSource {
    fn call(&mut self, request: Option<u64>, method: AMQPClass) {
        self.session.send(CONTROL, method.clone());
        self.calls.push_back((request, method));
    }

    fn binding(&self, key: &str, bind: bool) -> Option<AMQPClass> {
        let (destination, source, routing_key) = (short(self.funnel.as_ref()?), short(&self.exchange), short(key));
        Some(match bind {
            true => method!(exchange::Exchange::Bind { destination, source, routing_key }),
            false => method!(exchange::Exchange::Unbind { destination, source, routing_key }),
        })
    }

    fn rebind(&mut self) {
        if self.to_rebind.is_empty() {
            self.to_rebind.extend(self.bound.iter().cloned());
        }
        for key in self.to_rebind.split_off(self.to_rebind.len().saturating_sub(REBINDS)) {
            if let Some(bind) = self.binding(&key, true).filter(|_| self.bound.contains(&key)) {
                self.call(None, bind);
            }
        }
    }
}

impl Link for RabbitSource {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if self.session.wire.heartbeat(cx, listening)? {
            let quiet = std::mem::replace(&mut self.received_at_last_heartbeat, self.received) == self.received;
            // The built-in exchanges cannot be deleted.
            if quiet && self.calls.is_empty() && !self.exchange.starts_with("amq.") {
                self.rebind();
            }
        }
        self.session.wire.flush(cx)
    }

    fn close(&mut self, forget: bool) {
        if forget && self.funnel.is_some() {
            self.session.send(CONTROL, method!(queue::Queue::Delete { queue: short(&self.queue) }));
        }
        self.session.close();
    }
}

impl Source for RabbitSource {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        while let Some(frame) = self.session.buffered()? {
            let refusal = match frame {
                Frame::Delivery(delivery) => {
                    self.received += 1;
                    let (meta, topic) = properties::read(&delivery.properties);
                    // A message that reached the user's queue through a fanout exchange may have no routing key.
                    let name = topic.filter(|_| self.funnel.is_none()).map_or(delivery.key, Into::into);
                    let name = if name.is_empty() && self.funnel.is_none() { self.queue.clone().into() } else { name };
                    events.push(SourceEvent::Message {
                        name,
                        tag: 0,
                        number: 0,
                        message: Message { payload: delivery.body, meta: meta.shared(), ..Message::default() },
                    });
                    continue;
                }
                Frame::Method(CONTROL, AMQPClass::Channel(_)) => continue,
                Frame::Method(CONTROL, _) => None,
                Frame::Closed(CONTROL, failure)
                    if failure.code != NOT_FOUND && matches!(self.calls.front(), Some((Some(_), _))) =>
                {
                    // The broker has discarded the calls behind the one that it refused.
                    for (_, method) in self.calls.iter().skip(1) {
                        self.session.send(CONTROL, method.clone());
                    }
                    Some(failure.text)
                }
                Frame::Closed(_, failure) => return Err(failure.into()),
                _ => continue,
            };
            events.extend(
                self.calls
                    .pop_front()
                    .and_then(|(request, _)| request)
                    .map(|request| SourceEvent::Answered { request, refusal }),
            );
        }
        Ok(more)
    }
}

impl SourcePort for RabbitSource {
    fn request(&mut self, number: u64, step: &Step) -> Tag {
        let mut call = None;
        if let Step::Subscribe(pattern) | Step::Unsubscribe(pattern) = step
            && let Some(key) = NAMING.write_filter(pattern.cover(), "*", Some("#"))
        {
            let bind = matches!(step, Step::Subscribe(_));
            call = self.binding(&key, bind);
            let _ = if bind { self.bound.insert(key) } else { self.bound.remove(&key) };
        }
        self.call(Some(number), call.unwrap_or(method!(basic::Basic::Qos {})));
        0
    }

    fn awaits_acknowledgement(&self) -> bool {
        self.acknowledged < self.received
    }

    fn acknowledge(&mut self, count: u64) {
        if count > self.acknowledged {
            self.acknowledged = count;
            self.session.send(DATA, method!(basic::Basic::Ack { delivery_tag: count, multiple: true }));
        }
    }

    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities { resumed: !self.old_funnels.is_empty(), ..SourceCapabilities::default() }
    }

    fn discard_inherited(&mut self, _: bool) -> bool {
        for funnel in std::mem::take(&mut self.old_funnels) {
            self.call(None, method!(exchange::Exchange::Delete { exchange: short(&funnel) }));
        }
        false
    }
}
