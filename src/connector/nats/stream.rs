//! Reads a JetStream stream through a durable pull consumer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};

use super::frames::Delivery;
use super::pull::Pulls;
use super::session::{Session, api_error};
use super::{Nats, read_filter};
use crate::connector::endpoint::Purpose;
use crate::connector::transport::in_time;
use crate::connector::{Dial, LinkError, Linked, Reading};
use crate::topic::Selector;

const MAX_UNACKNOWLEDGED: u64 = 8192;
/// Past this, messages that have come again go on in the order that they are in.
const MAX_GATHERED_BYTES: u64 = 32 << 20;
const ACK_WAIT: Duration = Duration::from_secs(60);
const CONSUMER_NOT_FOUND: u64 = 10014;
const STREAM_NOT_FOUND: u64 = 10059;

/// What the subject that acknowledges a delivery says of it.
pub(super) struct Position<'a> {
    pub consumer: &'a str,
    /// Its number in the stream, and among the consumer's deliveries.
    pub message: u64,
    pub delivery: u64,
    pub stored_at_nanos: u64,
    /// How many more the consumer has to deliver.
    pub pending: u64,
}

impl<'a> Position<'a> {
    /// `$JS.ACK.STREAM.CONSUMER.COUNT.MESSAGE.DELIVERY.TIME.PENDING`. The longer form has two more levels at the front.
    pub fn of(delivery: &'a Delivery) -> Option<Self> {
        let levels: Vec<&str> = std::str::from_utf8(&delivery.reply).ok()?.split('.').collect();
        let levels = levels.get(if levels.len() > 9 { 5 } else { 3 }..)?;
        let number = |at: usize| levels.get(at)?.parse::<u64>().ok();
        Some(Self {
            consumer: levels.first()?,
            message: number(2)?,
            delivery: number(3)?,
            stored_at_nanos: number(4)?,
            pending: number(5)?,
        })
    }
}

pub(super) struct Consumer {
    /// Every message of the stream up to this one has been passed on, on this connection or an earlier one.
    pub passed: u64,
    /// This connection reads the stream from its start.
    pub is_from_start: bool,
    /// `STREAM.CONSUMER`, as it ends the API's subjects.
    id: String,
    pulls: Pulls,
    /// The consumer's number for the last delivery. A gap means that one went astray.
    last_delivery: u64,
    /// How many messages of earlier connections are to come again. They come in any order, so they are gathered first.
    owed: usize,
    gathered: BTreeMap<u64, Delivery>,
    gathered_bytes: u64,
    /// Each with its number in the stream, and the subject that acknowledges it.
    unacknowledged: VecDeque<(u64, Bytes)>,
}

impl Consumer {
    pub async fn open(dial: &Dial, session: &mut Session, stream: &str, name: &str) -> Linked<Self> {
        let id = format!("{stream}.{name}");
        let mut info = in_time(dial, quiet_info(session, &id)).await??;
        if api_error(&info).is_some_and(|(code, _)| code == CONSUMER_NOT_FOUND) {
            let config = json!({
                "durable_name": name,
                "deliver_policy": "all",
                "ack_policy": "explicit",
                "ack_wait": ACK_WAIT.as_nanos() as u64,
                "max_ack_pending": MAX_UNACKNOWLEDGED,
                "inactive_threshold": Nats::of(&dial.endpoint).session_expiry.as_nanos() as u64,
            });
            let request = json!({"stream_name": stream, "config": config}).to_string();
            info = in_time(
                dial,
                session.request(&format!("$JS.API.CONSUMER.DURABLE.CREATE.{id}"), b"", request.as_bytes()),
            )
            .await??;
        }
        if let Some((_, description)) = api_error(&info) {
            return Err(unreadable(stream, description));
        }
        let number = |part: &str, key: &str| info[part][key].as_u64().unwrap_or(0);
        let (last_delivery, last_message) = (number("delivered", "consumer_seq"), number("delivered", "stream_seq"));
        // What an earlier connection left unacknowledged must come again before anything newer, not after `ACK_WAIT`.
        let owed = info["num_ack_pending"].as_u64().unwrap_or(0) as usize;
        let first = (number("ack_floor", "stream_seq") + 1).max(last_message.saturating_sub(16 * MAX_UNACKNOWLEDGED));
        // An old server may have stepped back over its last delivery, which then comes again as if it were new.
        if owed > 0 && first <= last_message {
            for message in first..=last_message {
                session.publish(
                    format!("$JS.ACK.{id}.1.{message}.{last_delivery}.0.0").as_bytes(),
                    Some("nak").filter(|_| message == last_message),
                    b"",
                    b"-NAK",
                );
            }
            // Acknowledgements are handled apart from requests, so only the reply to the last shows that all are done.
            in_time(dial, session.reply("nak")).await??;
        }
        let max_batch = info["config"]["max_batch"].as_u64().unwrap_or(u64::MAX).clamp(1, MAX_UNACKNOWLEDGED / 2);
        let mut consumer = Self {
            passed: number("ack_floor", "stream_seq"),
            is_from_start: last_delivery == 0,
            pulls: Pulls::new(&id, dial.endpoint.heartbeat / 2, max_batch),
            id,
            last_delivery,
            owed,
            gathered: BTreeMap::new(),
            gathered_bytes: 0,
            unacknowledged: VecDeque::new(),
        };
        consumer.pulls.pull(session, owed > 0);
        Ok(consumer)
    }

    /// Call this at each heartbeat.
    pub fn renew(&mut self, session: &mut Session) {
        // Part of a large message may be all that a slow link has brought.
        if self.pulls.is_lost() && session.wire.input.is_empty() {
            self.pulls.pull(session, self.owed > 0);
        }
    }

    /// Takes a message of the stream, or the server's word about a pull, and passes on the messages that are due.
    pub fn accept(
        &mut self,
        session: &mut Session,
        delivery: Delivery,
        mut pass_on: impl FnMut(Delivery),
    ) -> Linked<()> {
        let is_pull_over = match delivery.status().filter(|_| delivery.reply.is_empty()) {
            Some(status) if status.starts_with("503") || status.contains("Deleted") => {
                return Err(LinkError::Down(format!("the stream's consumer is gone ({status})")));
            }
            Some(status) if status.contains("Exceeded MaxRequest") => {
                return Err(LinkError::Refused(format!("the server refuses to be read: {status}")));
            }
            Some(status) => {
                // A pull has expired unfilled, so whatever is still owed has left the stream.
                if status.starts_with("408") {
                    self.owed = 0;
                }
                self.pulls.is_ended_by(session.reply_token(&delivery), &status)
            }
            None if delivery.reply.is_empty() => false,
            None => {
                let bytes = delivery.size();
                self.gather(delivery)?;
                self.pulls.count(bytes)
            }
        };
        while (self.gathered.len() >= self.owed || self.gathered_bytes > MAX_GATHERED_BYTES)
            && let Some((message, delivery)) = self.gathered.pop_first()
        {
            self.owed = self.owed.saturating_sub(1);
            self.gathered_bytes = if self.gathered.is_empty() { 0 } else { self.gathered_bytes - delivery.size() };
            self.passed = self.passed.max(message);
            self.unacknowledged.push_back((message, Bytes::copy_from_slice(&delivery.reply)));
            pass_on(delivery);
        }
        if is_pull_over {
            self.pulls.pull(session, self.owed > 0);
        }
        Ok(())
    }

    fn gather(&mut self, delivery: Delivery) -> Linked<()> {
        let Position { message, delivery: number, .. } =
            Position::of(&delivery).ok_or(LinkError::Down("the stream sent a malformed reply subject".into()))?;
        if number > self.last_delivery.saturating_add(1) {
            return Err(LinkError::Down(
                "a delivery from the stream went astray; reading on from the last acknowledged one".into(),
            ));
        }
        self.last_delivery = number;
        // What stays unacknowledged for `ACK_WAIT` is sent again, although the service still has it.
        let is_held = self.unacknowledged.back().is_some_and(|(newest, _)| message <= *newest)
            && self.unacknowledged.binary_search_by_key(&message, |(held, _)| *held).is_ok();
        if !is_held {
            self.gathered_bytes += delivery.size();
            self.gathered.insert(message, delivery);
        }
        Ok(())
    }

    /// Acknowledges the next `count` messages.
    pub fn acknowledge(&mut self, session: &mut Session, count: usize) {
        for (_, subject) in self.unacknowledged.drain(..count.min(self.unacknowledged.len())) {
            session.publish(&subject, None, b"", b"");
        }
    }

    pub fn delete(&self, session: &mut Session) {
        session.publish(format!("$JS.API.CONSUMER.DELETE.{}", self.id).as_bytes(), Some("delete"), b"", b"");
    }
}

pub(super) async fn kept(dial: Dial, reading: Reading, removes: bool) -> Linked<Option<String>> {
    let Reading::Stream(stream, _) = reading else { return Ok(None) };
    let name = dial.name(Purpose::Source);
    let mut session = Session::open_for_requests(&dial, &name).await?;
    let mut ask = async |what: &str| {
        let subject = format!("$JS.API.CONSUMER.{what}.{stream}.{name}");
        let reply = in_time(&dial, ask_patiently(&mut session, &subject)).await??;
        match api_error(&reply) {
            Some((CONSUMER_NOT_FOUND | STREAM_NOT_FOUND, _)) => Ok(None),
            Some((_, description)) => Err(unreadable(&stream, description)),
            None => Ok(Some(reply)),
        }
    };
    let Some(info) = ask("INFO").await? else { return Ok(None) };
    if removes {
        ask("DELETE").await?;
    }
    let unread: u64 = ["num_pending", "num_ack_pending"].iter().filter_map(|key| info[key].as_u64()).sum();
    Ok(Some(format!("the consumer `{name}` of the stream `{stream}`, with {unread} message(s) to go")))
}

/// The stream's configuration and state.
pub(super) async fn stream_info(session: &mut Session, stream: &str) -> Linked<Value> {
    let info = ask_patiently(session, &format!("$JS.API.STREAM.INFO.{stream}")).await?;
    match api_error(&info) {
        Some((_, description)) => Err(unreadable(stream, description)),
        None => Ok(info),
    }
}

/// The consumer reads the whole stream, and a work queue deletes whatever is acknowledged.
pub(super) fn spare_work_queue(info: &Value, stream: &str, selector: &Selector) -> Linked<()> {
    let is_selected = |subject: &Value| {
        let held = read_filter(subject.as_str().unwrap_or(">"));
        selector
            .patterns()
            .iter()
            .any(|pattern| !pattern.has_regex() && pattern.cover().covers(&held) && pattern.may_cross(held.prefix()))
    };
    let config = &info["config"];
    if config["retention"] == "workqueue"
        && !config["subjects"].as_array().is_some_and(|all| all.iter().all(is_selected))
    {
        return Err(unreadable(
            stream,
            "it is a work queue, so what the selector leaves out would be lost; remove the selector",
        ));
    }
    Ok(())
}

pub(super) fn unreadable(stream: &str, cause: &str) -> LinkError {
    LinkError::Refused(format!("cannot read the stream `{stream}`: {cause}"))
}

/// A request that is made during an election is never answered.
async fn ask_patiently(session: &mut Session, subject: &str) -> Linked<Value> {
    let mut patience = Duration::from_millis(500);
    loop {
        match tokio::time::timeout(patience, session.request(subject, b"", b"")).await {
            Ok(reply) => return reply,
            Err(_) => patience += patience / 4,
        }
    }
}

/// The consumer's state, once the pulls of earlier connections can no longer take messages.
async fn quiet_info(session: &mut Session, id: &str) -> Linked<Value> {
    loop {
        let info = ask_patiently(session, &format!("$JS.API.CONSUMER.INFO.{id}")).await?;
        if info["num_waiting"].as_u64().unwrap_or(0) == 0 {
            return Ok(info);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
