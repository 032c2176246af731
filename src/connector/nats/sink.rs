//! Publishes from a client connection. A subject that belongs to a stream is confirmed by the stream, and any other by
//! the reply to a later ping.

use std::collections::BTreeSet;
use std::task::Context;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::frames::{Delivery, Frame, header_block};
use super::read_filter;
use super::session::{NO_METADATA_LEADER, PING, Session, api_error, denied_subject, fatal};
use crate::connector::endpoint::Purpose;
use crate::connector::receipts::{Answer, Receipts};
use crate::connector::{Dial, Link, Linked, Refusal, Sink, SinkEvent, Writing};
use crate::topic::{Address, Index, Message, Meta};

const STREAM_LIST: &str = "$JS.API.STREAM.LIST";
const STREAMS_TOKEN: &str = "streams";
/// JetStream's errors for a message, or its headers, past the stream's size limit.
const TOO_LARGE: [u64; 2] = [10054, 10097];
/// JetStream's errors for an account, or a server, that has it switched off.
const NOT_ENABLED: [u64; 2] = [10039, 10076];
/// A cluster that has just lost its leader lists nothing for seconds. After this long, the last list serves.
const LISTING_PATIENCE: Duration = Duration::from_millis(500);
/// A stream stores only the first message with each value of this header.
const ID_HEADER: &str = "Nats-Msg-Id";

struct NatsSink {
    session: Session,
    receipts: Receipts,
    dial: Dial,
    opened: Instant,
    multiplies: bool,
    /// The header block of a message that has no headers of its own.
    plain_headers: Vec<u8>,
    /// The subjects of the account's streams. `None` until they have been listed once, or the first heartbeat is due.
    streams: Option<Index<()>>,
    listing: BTreeSet<String>,
    may_list: bool,
    /// Stream messages in flight by ticket, since a denied publish is reported only by its subject.
    awaited: std::collections::VecDeque<(u64, bytes::Bytes)>,
}

pub(super) async fn open(dial: Dial, Writing { multiplies, .. }: Writing) -> Linked<Box<dyn Sink>> {
    let mut session = Session::open(&dial, &dial.name(Purpose::Sink)).await?;
    session.listen_for_replies();
    let (receipts, listing, awaited) = Default::default();
    let (opened, plain_headers) = (Instant::now(), header_block(&Meta::default(), &dial.identity.mark));
    // Without JetStream nobody answers, and a subscriber to `>` even keeps the server from saying so.
    let may_list = session.info.jetstream || !session.info.cluster.is_empty();
    let known = || dial.confirming.lock().as_ref().filter(|_| may_list).map(index).unwrap_or_default();
    let streams = (!session.info.jetstream).then(known);
    let mut sink =
        NatsSink { session, receipts, plain_headers, dial, opened, multiplies, streams, listing, may_list, awaited };
    sink.list_streams(0);
    Ok(Box::new(sink))
}

fn index(subjects: &BTreeSet<String>) -> Index<()> {
    let mut index = Index::default();
    subjects.iter().for_each(|subject| *index.entry(&read_filter(subject).into()));
    index
}

/// Of the messages made from one original, only those with the same subject and payload then share an id.
fn with_own_id(meta: &Meta, address: &Address, payload: &[u8]) -> Meta {
    let mut meta = meta.clone();
    for (_, id) in meta.headers.iter_mut().filter(|(name, _)| name == ID_HEADER) {
        *id += &format!("-{:08x}{:08x}", crc32fast::hash(&address.name), crc32fast::hash(payload));
    }
    meta
}

impl NatsSink {
    fn list_streams(&mut self, offset: u64) {
        if !self.may_list {
            return;
        }
        if offset == 0 {
            self.listing.clear();
        }
        self.session.publish(
            STREAM_LIST.as_bytes(),
            Some(STREAMS_TOKEN),
            b"",
            json!({"offset": offset}).to_string().as_bytes(),
        );
    }

    fn read_streams(&mut self, page: &Value) {
        let code = api_error(page).map(|(code, _)| code);
        if code == Some(NO_METADATA_LEADER) {
            return;
        }
        // A list that fails, or that leaves out streams with no leader, does not mean that those are gone.
        let has_failed = page.is_null() || code.is_some_and(|code| !NOT_ENABLED.contains(&code));
        if has_failed || page["missing"].get(0).is_some() {
            self.listing.extend(self.dial.confirming.lock().iter().flatten().cloned());
        }
        let streams = page["streams"].as_array().map_or(&[][..], Vec::as_slice);
        let subjects = streams
            .iter()
            .filter(|stream| stream["config"]["no_ack"] != true)
            .filter_map(|stream| stream["config"]["subjects"].as_array());
        self.listing.extend(subjects.flatten().filter_map(Value::as_str).map(String::from));
        let listed = page["offset"].as_u64().unwrap_or(0) + streams.len() as u64;
        if !streams.is_empty() && Some(listed) < page["total"].as_u64() {
            self.list_streams(listed);
        } else {
            self.streams = Some(index(&self.listing));
            *self.dial.confirming.lock() = Some(std::mem::take(&mut self.listing));
        }
    }

    fn read_reply(&mut self, reply: &Delivery) {
        let body = serde_json::from_slice::<Value>(&reply.payload).unwrap_or_default();
        match self.session.reply_token(reply).map(|token| (token, token.parse())) {
            Some((STREAMS_TOKEN, _)) => self.read_streams(&body),
            Some((_, Ok(ticket))) => {
                let answer = match api_error(&body) {
                    Some((code, text)) if TOO_LARGE.contains(&code) => {
                        Answer::Refused(Refusal::Permanent(format!("the stream said: {text}")))
                    }
                    Some((_, text)) => Answer::Refused(Refusal::Temporary(format!("the stream said: {text}"))),
                    None if reply.status().is_some() => {
                        Answer::Refused(Refusal::Temporary("the stream does not answer".into()))
                    }
                    None if body.get("stream").is_some() => Answer::Taken,
                    // An ordinary subscriber has answered what looked like a request.
                    None => return,
                };
                self.receipts.answer(ticket, answer);
            }
            _ => {}
        }
    }

    fn read_frames(&mut self, events: &mut Vec<SinkEvent>) -> Linked<()> {
        while let Some(frame) = self.session.buffered()? {
            match frame {
                Frame::Pong => {
                    self.receipts.fence_answered();
                    self.receipts.report(events);
                }
                Frame::Message(reply) => self.read_reply(&reply),
                Frame::Error(text) => match denied_subject(&text).ok_or_else(|| fatal(&text))? {
                    subject if subject == STREAM_LIST || subject.starts_with(&self.session.inbox) => {
                        (self.streams, self.may_list) = (Some(Index::default()), false);
                    }
                    subject => match self
                        .awaited
                        .iter()
                        .position(|(_, name)| *name == subject)
                        .and_then(|at| self.awaited.remove(at))
                    {
                        Some((ticket, _)) => self.receipts.answer(ticket, Answer::Refused(Refusal::Permanent(text))),
                        None => events.push(SinkEvent::Denied { name: subject.into(), reason: text }),
                    },
                },
                _ => {}
            }
        }
        Ok(())
    }
}

impl Link for NatsSink {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if self.streams.is_none() && self.opened.elapsed() > LISTING_PATIENCE.min(self.dial.endpoint.heartbeat / 2) {
            self.streams = self.dial.confirming.lock().as_ref().map(index);
        }
        if self.session.wire.beat(cx, listening)? {
            self.receipts.sent_fence();
            self.streams.get_or_insert_default();
            self.list_streams(0);
        }
        self.session.wire.flush(cx)
    }
}

impl Sink for NatsSink {
    fn has_room(&self) -> bool {
        self.session.wire.has_room() && self.streams.is_some()
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        let is_stored = (self.streams.as_ref())
            .is_some_and(|streams| !streams.is_empty() && streams.matching(&address.path).next().is_some());
        let own = message.meta.as_deref().map(|meta| match is_stored && self.multiplies {
            true => header_block(&with_own_id(meta, address, &message.payload), &self.dial.identity.mark),
            false => header_block(meta, &self.dial.identity.mark),
        });
        let headers = if self.session.info.headers { own.as_deref().unwrap_or(&self.plain_headers) } else { &[] };
        if headers.len() + message.payload.len() > self.session.info.max_payload {
            return Err(Refusal::TooLarge { limit: self.session.info.max_payload });
        }
        if is_stored {
            let ticket = self.receipts.next_ticket();
            self.session.publish(&address.name, Some(itoa::Buffer::new().format(ticket)), headers, &message.payload);
            self.awaited.push_back((ticket, address.name.clone()));
            self.receipts.wrote_awaited();
        } else {
            self.session.publish(&address.name, None, headers, &message.payload);
            self.receipts.wrote_plain();
        }
        Ok(())
    }

    fn fence(&mut self) {
        if self.receipts.needs_fence() {
            self.session.wire.put(&[PING]);
            self.receipts.sent_fence();
        }
    }

    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        let outcome = self.read_frames(events);
        self.receipts.report(events);
        while self.awaited.pop_front_if(|(ticket, _)| *ticket < self.receipts.oldest_ticket()).is_some() {}
        outcome.map(|()| more)
    }
}
