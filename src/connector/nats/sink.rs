//! Publishes from a client connection. Wherever a stream could take a message, the message asks for its answer. Any
//! other is confirmed by the reply to a later ping.

use std::borrow::Cow;
use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use serde::Deserialize;
use tokio::time::{Sleep, sleep};
use tracing::warn;

use super::awaited::Awaited;
use super::directory::Directory;
use super::frames::{Delivery, Frame, header_block};
use super::headers::{Destination, outgoing};
use super::session::{NO_METADATA_LEADER, PING, Session, denied_subject, fatal, no_inbox};
use super::streams::{NO_DOMAIN, StreamId};
use crate::connector::endpoint::Purpose;
use crate::connector::receipts::Answer;
use crate::connector::{Dial, Link, LinkError, Linked, Sink, Writing};
use crate::engine::{Refusal, SinkEvent, SinkPort};
use crate::topic::{Address, Message, Meta};

/// JetStream's errors for want of room: in the account, on the server, in memory, on disk, in the stream's buffer.
const NO_ROOM: [u64; 5] = [10002, 10023, 10028, 10047, 10167];
/// Its error from the store, whose text alone says whether the stream is at one of its limits.
const STORE_FAILED: u64 = 10077;
/// For a stream that is between leaders or offline, or that is still storing an earlier copy of the message.
const AWAY: [u64; 5] = [NO_METADATA_LEADER, 10009, 10118, 10194, 10158];
const NO_ROLLUP: u64 = 10111;
/// What a file store adds to a message's subject, headers and payload.
const RECORD_BYTES: u64 = 34;

struct NatsSink {
    session: Session,
    mark: String,
    /// The header block of a message that has no headers of its own.
    plain_headers: Vec<u8>,
    /// `None` for a user who may not get replies.
    directory: Option<Directory>,
    awaited: Awaited,
    patience: Duration,
    timer: Pin<Box<Sleep>>,
}

#[derive(Deserialize)]
struct Acknowledgement<'a> {
    #[serde(borrow)]
    stream: Cow<'a, str>,
    #[serde(rename = "seq")]
    _sequence: u64,
    #[serde(default, borrow)]
    domain: Cow<'a, str>,
    error: Option<Failure>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    code: u16,
    err_code: u64,
    description: String,
}

pub(super) async fn open(dial: Dial, writing: Writing) -> Linked<Box<dyn Sink>> {
    let mut session = Session::open(&dial, &dial.name(Purpose::Sink)).await?;
    let has_inbox = session.try_to_listen(&dial).await?;
    if !has_inbox && (session.info.jetstream || !dial.streams.lock().is_empty()) {
        return Err(no_inbox().about("a stream could not confirm what it stores"));
    }
    let mark = dial.identity.mark.clone();
    Ok(Box::new(NatsSink {
        plain_headers: header_block(&Meta::default(), &mark),
        patience: dial.endpoint.patience(),
        directory: has_inbox.then(|| Directory::open(dial, writing.image, &mut session)),
        awaited: Awaited::new(),
        timer: Box::pin(sleep(Duration::ZERO)),
        session,
        mark,
    }))
}

impl Failure {
    /// With `can_fit`, the stream's limit in bytes is above the message's size, as far as is known.
    fn refusal(&self, can_fit: bool) -> Refusal {
        let reason = format!("the stream said: {}", self.description);
        match self.err_code {
            code if NO_ROOM.contains(&code) => Refusal::Full(reason),
            code if AWAY.contains(&code) => Refusal::Unavailable(reason),
            STORE_FAILED if !can_fit || self.description.contains("large") => Refusal::Permanent(reason),
            STORE_FAILED if self.description.starts_with("maximum") => Refusal::Full(reason),
            STORE_FAILED => Refusal::Unavailable(reason),
            code if code == NO_ROLLUP || self.code == 400 => Refusal::Permanent(reason),
            _ => Refusal::Temporary(reason),
        }
    }
}

impl NatsSink {
    fn read_reply(&mut self, reply: &Delivery) {
        let Self { session, directory: Some(directory), awaited, .. } = self else { return };
        let Some(token) = session.reply_token(reply) else { return };
        let Ok(ticket) = token.parse() else {
            return directory.read(token, &serde_json::from_slice(&reply.payload).unwrap_or_default(), session);
        };
        let sent = awaited.get(ticket);
        if reply.headers.starts_with(b"NATS/1.0 503") {
            let stream = sent.and_then(|sent| directory.note_silence(&sent.path, session));
            let away = |name| Answer::Refused(Refusal::Unavailable(format!("the stream `{name}` does not answer")));
            return awaited.answer(ticket, stream.map_or(Answer::Taken, away));
        }
        // An ordinary subscriber may answer what looks like a request.
        let Ok(Acknowledgement { stream, domain, error, .. }) = serde_json::from_slice(&reply.payload) else { return };
        let domain = match &*domain {
            own if own == session.info.domain => "",
            "" if error.is_none() => NO_DOMAIN,
            other => other,
        };
        let id = || StreamId { domain: domain.to_string(), name: stream.to_string() };
        let Some(sent) = sent else {
            if awaited.note_late_answer(ticket) {
                directory.note_answer(id(), None, session);
                if let Some(failure) = error {
                    warn!(
                        "the stream `{stream}` has refused a message too late to send it again: {}",
                        failure.description
                    );
                }
            }
            return;
        };
        if directory.stream_of(&sent.path).is_none() {
            // A refusal names no domain, so whose it is shows only when it takes a message.
            directory.note_answer(id(), Some(&*sent.path).filter(|_| error.is_none()), session);
        }
        directory.note_life(&sent.path);
        let refusal = error.map(|failure| {
            // Its limits may have changed.
            if let Some(id) = directory.stream_of(&sent.path).filter(|_| failure.err_code == STORE_FAILED) {
                directory.ask_about(id.clone(), session);
            }
            let limit = directory.describe(&sent.path, |stream| stream.max_bytes).flatten();
            failure.refusal(limit.is_none_or(|limit| sent.bytes as u64 + RECORD_BYTES < limit))
        });
        awaited.answer(ticket, refusal.map_or(Answer::Taken, Answer::Refused));
    }

    fn read_frames(&mut self, events: &mut Vec<SinkEvent>) -> Linked<()> {
        while let Some(frame) = self.session.buffered()? {
            match frame {
                Frame::Pong => {
                    self.awaited.ping_answered();
                    self.awaited.receipts.report(events);
                }
                Frame::Message(reply) => self.read_reply(&reply),
                Frame::Error(text) => {
                    let subject = denied_subject(&text).filter(|subject| !subject.starts_with(&self.session.inbox));
                    let subject = subject.ok_or_else(|| fatal(&text))?;
                    if let Some(ticket) = self.awaited.find(subject.as_bytes()) {
                        self.awaited.answer(ticket, Answer::Refused(Refusal::Permanent(text)));
                    } else if !self.directory.as_mut().is_some_and(|directory| directory.denied(&subject)) {
                        events.push(SinkEvent::Denied { name: subject.into(), reason: text });
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn at_heartbeat(&mut self) -> Linked<()> {
        self.awaited.sent_ping();
        let Some(directory) = &mut self.directory else { return Ok(()) };
        directory.refresh(&mut self.session);
        // The stream may have been deleted, with an ordinary subscriber left on its subject.
        if let Some((sent, _)) = self.awaited.oldest().filter(|(_, waited)| *waited > self.patience / 4) {
            directory.note_silence(&sent.path, &mut self.session);
        }
        directory.doubt().map_or(Ok(()), |path| {
            Err(LinkError::Down(format!("the stream of `{path}` does not answer; a new link will show if it is gone")))
        })
    }
}

impl Link for NatsSink {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if let Some(directory) = &mut self.directory {
            directory.wait();
        }
        if self.session.wire.heartbeat(cx, listening)? {
            self.at_heartbeat()?;
        }
        self.session.wire.flush(cx)
    }
}

impl Sink for NatsSink {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let mut more = self.session.wire.fill(cx)?;
        let outcome = self.read_frames(events);
        // An answer that has arrived and is not yet read is no silence.
        if let Some(directory) = self.directory.as_ref().filter(|_| outcome.is_ok() && !more)
            && let Some(due) = self.awaited.settle_silent(|path| directory.stream_of(path).is_some())
        {
            self.timer.as_mut().reset(due.into());
            more = self.timer.poll_unpin(cx).is_ready();
        }
        self.awaited.receipts.report(events);
        outcome.map(|()| more)
    }

    fn hides_streams(&self) -> bool {
        self.directory.is_none()
    }
}

impl SinkPort for NatsSink {
    fn has_room(&self) -> bool {
        self.session.wire.has_room()
            && self.awaited.has_room()
            && self.directory.as_ref().is_none_or(Directory::is_known)
    }

    fn blocked(&self) -> Option<&str> {
        self.directory.as_ref()?.trouble()
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        let directory = self.directory.as_ref().filter(|directory| directory.may_have_streams());
        let to = || Destination {
            address,
            may_be_stream: directory.is_some(),
            allows_ttl: directory.and_then(|known| known.describe(&address.path, |stream| stream.allows_ttl))
                == Some(true),
        };
        let own = message.meta.as_deref().map(|meta| header_block(&outgoing(meta, &message.payload, to), &self.mark));
        let headers = if self.session.info.headers { own.as_deref().unwrap_or(&self.plain_headers) } else { &[] };
        let bytes = headers.len() + message.payload.len();
        if bytes > self.session.info.max_payload {
            return Err(Refusal::TooLarge { limit: self.session.info.max_payload });
        }
        if let Some(directory) = directory {
            let is_captured = directory.stream_of(&address.path).is_some();
            let ticket = self.awaited.push(address, address.name.len() + bytes, is_captured);
            self.session.publish(&address.name, Some(itoa::Buffer::new().format(ticket)), headers, &message.payload);
        } else {
            self.session.publish(&address.name, None, headers, &message.payload);
            self.awaited.receipts.wrote_plain();
        }
        Ok(())
    }

    fn fence(&mut self) {
        if self.awaited.needs_ping() {
            self.session.wire.put(&[PING]);
            self.awaited.sent_ping();
        }
    }
}
