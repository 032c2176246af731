//! The current values of a stream that keeps a limited number of messages for each subject, as a bucket does.
//!
//! A subscription or a fetch is a short-lived consumer that starts with each matching subject's last message, so only
//! the wanted subjects are read. It is acknowledged only to pace the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foldhash::HashMap;
use serde_json::{Value, json};

use super::census::{self, Census};
use super::frames::Delivery;
use super::headers::{MARKER_HEADER, OPERATION_HEADER, TTL_HEADER};
use super::session::{Session, api_error};
use super::stream::Position;
use super::{read_filter, write_filter};
use crate::connector::{Dial, LinkError, Linked};
use crate::engine::SourceEvent;
use crate::topic::{Action, Condition, Filter, Message, Pattern};

const MAX_UNACKNOWLEDGED: u64 = 256;
const MAX_UNACKNOWLEDGED_BYTES: u64 = 2 << 20;
/// After this many of the link's heartbeats without a word, a consumer is gone.
const SILENT_HEARTBEATS: u8 = 6;
const HOUR_NANOS: u64 = 3_600_000_000_000;
/// The server deletes a consumer that has had no client for this long.
const ORPHAN_NANOS: u64 = 30_000_000_000;
/// JetStream's error for a filter that matches none of the stream's subjects.
const NO_SUCH_SUBJECT: u64 = 10093;

struct Watch {
    /// The request that it answers once it has given the values that were there.
    request: Option<u64>,
    /// It goes on after that, as a subscription.
    stays: bool,
    received: u64,
    /// How many of its messages may be unacknowledged.
    window: u64,
    /// How many values were there, once the server has said.
    expected: Option<u64>,
    /// The newest message that was left for the service's own consumer to bring.
    left: u64,
    /// The subject that acknowledges its last message, until that is done.
    unacknowledged: Option<Bytes>,
    silent_heartbeats: u8,
}

pub(super) struct ValueStream {
    stream: String,
    /// `None` where messages also come from other streams, on any subject.
    subjects: Option<Vec<Filter>>,
    max_age_millis: u64,
    idle_heartbeat_nanos: u64,
    keeps_history: bool,
    census: Census,
    average_bytes: u64,
    largest_read: Arc<AtomicU64>,
    /// Each consumer's name is this and its number.
    prefix: String,
    watches: HashMap<u64, Watch>,
    subscribed: HashMap<Pattern, u64>,
    /// Requests, each to be answered once the service's own consumer has reached a place in the stream.
    deferred: Vec<(u64, u64)>,
}

impl ValueStream {
    /// `None` unless the stream keeps values.
    pub fn new(dial: &Dial, stream: &str, info: &Value) -> Option<Self> {
        let (config, count) = (&info["config"], |key: &str| info["state"][key].as_u64().unwrap_or(0));
        if config["retention"] != "limits" || config["max_msgs_per_subject"].as_i64() <= Some(0) {
            return None;
        }
        let subjects = config["subjects"]
            .as_array()
            .filter(|_| config["sources"].is_null() && config["subject_transform"].is_null());
        Some(Self {
            stream: stream.into(),
            subjects: subjects.map(|all| all.iter().filter_map(Value::as_str).map(read_filter).collect()),
            max_age_millis: config["max_age"].as_u64().unwrap_or(0) / 1_000_000,
            idle_heartbeat_nanos: (dial.endpoint.heartbeat.as_nanos() as u64).max(100_000_000),
            keeps_history: config["max_msgs_per_subject"] != 1,
            census: Census::new(stream, info),
            average_bytes: count("bytes") / count("messages").max(1),
            largest_read: dial.largest_read.clone(),
            prefix: format!("topic-relay-{:016x}-", fastrand::u64(..)),
            watches: HashMap::default(),
            subscribed: HashMap::default(),
            deferred: Vec::new(),
        })
    }

    /// How many messages may be on their way. A server closes a link that is sent too many bytes at once.
    pub fn window(&self) -> u64 {
        let bytes = self.average_bytes.max(self.largest_read.load(Ordering::Relaxed));
        (MAX_UNACKNOWLEDGED_BYTES / bytes.max(1)).clamp(2, MAX_UNACKNOWLEDGED)
    }

    /// A message of the stream as a set or a delete.
    pub fn message(&self, delivery: &Delivery, position: &Position) -> Message {
        let mut meta = delivery.meta();
        let is_marker = |(name, value): &(String, String)| {
            name == MARKER_HEADER || (name == OPERATION_HEADER && matches!(value.as_str(), "DEL" | "PURGE"))
        };
        let action = if meta.headers.iter().any(is_marker) { Action::Delete } else { Action::Set };
        // The stream lets a value go without a word.
        let ttl = meta.headers.iter().find(|(name, _)| name == TTL_HEADER).and_then(|(_, text)| ttl_millis(text));
        let lifetime = ttl.into_iter().chain([self.max_age_millis]).filter(|millis| *millis > 0).min();
        if let Some(lifetime) = lifetime.filter(|_| action == Action::Set) {
            let end = (position.stored_at_nanos / 1_000_000).saturating_add(lifetime);
            meta.expires_at = Some(meta.expires_at.map_or(end, |own| own.min(end)));
        }
        Message { meta: meta.shared(), ..Message::new(action, delivery.payload.clone()) }
    }

    /// Starts to read `pattern`. Returns false if the stream can hold nothing there, so that the answer is due at once.
    pub fn watch(&mut self, session: &mut Session, request: u64, pattern: &Pattern, stays: bool) -> bool {
        let mut parts = self.subjects.iter().flatten().filter_map(|subject| subject.intersect(pattern.cover()));
        // Older servers take only a filter that lies within one of the stream's subjects, or around one.
        let filter = match (parts.next(), parts.next()) {
            (None, _) if self.subjects.is_some() => return false,
            (Some(part), None) => part,
            _ => pattern.cover().clone(),
        };
        let Some(subject) = write_filter(&filter) else { return false };
        let (name, inbox) = (format!("{}{request}", self.prefix), format!("{}watch.{request}", session.inbox));
        let window = self.window();
        let mut config = json!({
            "name": name,
            "deliver_subject": inbox,
            "deliver_policy": "last_per_subject",
            "filter_subject": subject,
            "ack_policy": "all",
            "ack_wait": HOUR_NANOS,
            "max_ack_pending": window,
            "idle_heartbeat": self.idle_heartbeat_nanos,
            "inactive_threshold": ORPHAN_NANOS,
            "num_replicas": 1,
            "mem_storage": true,
        });
        // Before 2.10, a server skips one of the last messages each time that it finds the window full.
        if session.info.is_before(2, 10) && filter.as_path().is_none() {
            if self.keeps_history {
                config["ack_policy"] = "none".into();
                config["max_ack_pending"] = 0.into();
                config["flow_control"] = true.into();
            } else {
                config["deliver_policy"] = "all".into();
            }
        }
        let body = json!({"stream_name": self.stream, "config": config}).to_string();
        session.wire.put(&[format!("SUB {inbox} w{request}\r\n").as_bytes()]);
        let create = format!("$JS.API.CONSUMER.CREATE.{}.{name}", self.stream);
        session.publish(create.as_bytes(), Some(&format!("c{request}")), b"", body.as_bytes());
        let watch = Watch {
            request: Some(request),
            stays,
            received: 0,
            window,
            expected: None,
            left: 0,
            unacknowledged: None,
            silent_heartbeats: 0,
        };
        self.watches.insert(request, watch);
        if stays {
            self.subscribed.insert(pattern.clone(), request);
        }
        true
    }

    pub fn unwatch(&mut self, session: &mut Session, pattern: &Pattern) {
        if let Some(id) = self.subscribed.remove(pattern) {
            self.end(session, id);
        }
    }

    pub fn close(&mut self, session: &mut Session) {
        for id in self.watches.keys().copied().collect::<Vec<_>>() {
            self.end(session, id);
        }
    }

    fn end(&mut self, session: &mut Session, id: u64) {
        if self.watches.remove(&id).is_some() {
            session.wire.put(&[format!("UNSUB w{id}\r\n").as_bytes()]);
            let delete = format!("$JS.API.CONSUMER.DELETE.{}.{}{id}", self.stream, self.prefix);
            session.publish(delete.as_bytes(), Some("ended"), b"", b"");
        }
    }

    /// Has a request answered once the service's own consumer has passed `place`.
    pub fn defer(&mut self, request: u64, place: u64) {
        self.deferred.push((request, place));
    }

    pub fn answer_deferred(&mut self, passed: u64, events: &mut Vec<SourceEvent>) {
        let due = self.deferred.extract_if(.., |(_, place)| *place <= passed);
        events.extend(due.map(|(request, _)| SourceEvent::Answered { request, refusal: None }));
    }

    /// Call this at each of the link's heartbeats while it is being read. With `is_read_whole`, a consumer reads it all.
    pub fn check(&mut self, session: &mut Session, is_read_whole: bool) -> Linked<()> {
        for watch in self.watches.values_mut() {
            watch.silent_heartbeats += 1;
            if watch.silent_heartbeats > SILENT_HEARTBEATS {
                return Err(LinkError::Down("a consumer of the stream has fallen silent".into()));
            }
        }
        if (is_read_whole || !self.watches.is_empty()) && self.census.tick(session) {
            return Err(LinkError::Down("values have left the stream unannounced; reading them again".into()));
        }
        Ok(())
    }

    /// Takes a delivery if it is one of these consumers'. Messages past `passed` are left to the service's own.
    pub fn accept(
        &mut self,
        session: &mut Session,
        delivery: &Delivery,
        passed: u64,
        events: &mut Vec<SourceEvent>,
    ) -> Linked<bool> {
        if delivery.reply.starts_with(b"$JS.FC.") && delivery.status().is_some() {
            session.publish(&delivery.reply, None, b"", b"");
            return Ok(true);
        }
        if delivery.reply.starts_with(b"$JS.ACK.") {
            self.census.note_value();
        }
        let number = |text: &str| text.parse::<u64>().ok();
        let token = session.reply_token(delivery).filter(|_| delivery.reply.is_empty());
        if token == Some(census::TOKEN) {
            self.census.read(&delivery.payload);
        } else if let Some(id) = token.and_then(|token| number(token.strip_prefix('c')?)) {
            self.created(session, id, delivery, events)?;
        } else if let Some(id) = token.and_then(|token| number(token.strip_prefix("watch.")?)) {
            self.idle(session, id, delivery, events)?;
        } else if let Some(position) = Position::of(delivery)
            && let Some(id) = position.consumer.strip_prefix(&self.prefix).and_then(number)
        {
            self.delivered(session, id, delivery, &position, passed, events)?;
        } else {
            return Ok(token == Some("ended"));
        }
        Ok(true)
    }

    fn created(
        &mut self,
        session: &mut Session,
        id: u64,
        reply: &Delivery,
        events: &mut Vec<SourceEvent>,
    ) -> Linked<()> {
        let info: Value = serde_json::from_slice(&reply.payload)
            .map_err(|_| LinkError::Down("JetStream does not answer: it may be between two leaders".into()))?;
        let Some(watch) = self.watches.get_mut(&id) else { return Ok(()) };
        if let Some((code, description)) = api_error(&info) {
            let refusal = (code != NO_SUCH_SUBJECT).then(|| format!("the stream said: {description}"));
            events.extend(watch.request.map(|request| SourceEvent::Answered { request, refusal }));
            self.subscribed.retain(|_, other| *other != id);
            self.end(session, id);
            return Ok(());
        }
        let count = |value: &Value| value.as_u64().unwrap_or(0);
        let expected = count(&info["delivered"]["consumer_seq"]) + count(&info["num_pending"]);
        watch.expected = Some(expected);
        if watch.received >= expected {
            self.complete(session, id, events);
        }
        Ok(())
    }

    /// The server has had nothing to send for a while.
    fn idle(&mut self, session: &mut Session, id: u64, status: &Delivery, events: &mut Vec<SourceEvent>) -> Linked<()> {
        let Some(watch) = self.watches.get_mut(&id) else { return Ok(()) };
        let sent = status.meta().headers.into_iter().find(|(name, _)| name == "Nats-Last-Consumer");
        if sent.and_then(|(_, count)| count.parse().ok()) != Some(watch.received) {
            return Err(astray());
        }
        watch.silent_heartbeats = 0;
        match watch.unacknowledged.take() {
            Some(subject) => session.publish(&subject, None, b"", b""),
            None => self.complete(session, id, events),
        }
        Ok(())
    }

    fn delivered(
        &mut self,
        session: &mut Session,
        id: u64,
        delivery: &Delivery,
        position: &Position,
        passed: u64,
        events: &mut Vec<SourceEvent>,
    ) -> Linked<()> {
        let message = self.message(delivery, position);
        let Some(watch) = self.watches.get_mut(&id) else { return Ok(()) };
        if position.delivery > watch.received + 1 {
            return Err(astray());
        }
        self.largest_read.fetch_max(delivery.size(), Ordering::Relaxed);
        watch.received = position.delivery;
        watch.silent_heartbeats = 0;
        watch.unacknowledged = Some(Bytes::copy_from_slice(&delivery.reply));
        if let Some(subject) =
            watch.unacknowledged.take_if(|_| position.delivery.is_multiple_of(watch.window.div_ceil(4)))
        {
            session.publish(&subject, None, b"", b"");
        }
        if position.message > passed {
            watch.left = watch.left.max(position.message);
        } else {
            let message = if watch.request.is_some() { message.when(Condition::UnlessEqual) } else { message };
            events.push(SourceEvent::Message {
                name: delivery.subject.clone(),
                tag: 0,
                number: position.message,
                message,
            });
        }
        if position.pending == 0 || watch.expected.is_some_and(|expected| watch.received >= expected) {
            self.complete(session, id, events);
        }
        Ok(())
    }

    fn complete(&mut self, session: &mut Session, id: u64, events: &mut Vec<SourceEvent>) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        let Some(request) = watch.request.take() else { return };
        if watch.left > 0 {
            self.deferred.push((request, watch.left));
        } else {
            events.push(SourceEvent::Answered { request, refusal: None });
        }
        if !watch.stays {
            self.end(session, id);
        }
    }
}

/// From seconds, or a text such as `1m30s`.
fn ttl_millis(text: &str) -> Option<u64> {
    let seconds = text.parse().map(jiff::SignedDuration::from_secs);
    seconds.or_else(|_| text.parse()).ok()?.as_millis().try_into().ok()
}

fn astray() -> LinkError {
    LinkError::Down("a delivery from the stream went astray; reading the current values again".into())
}
