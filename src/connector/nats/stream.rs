//! Reads a JetStream stream through a durable pull consumer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};

use super::frames::Delivery;
use super::read_filter;
use super::session::{Session, api_error};
use crate::connector::transport::in_time;
use crate::connector::{Dial, LinkError, Linked};
use crate::topic::Selector;

const MAX_UNACKNOWLEDGED: u64 = 8192;
const PULL: u64 = 1024;
const ACK_WAIT: Duration = Duration::from_secs(60);
const CONSUMER_NOT_FOUND: u64 = 10014;

pub(super) struct Consumer {
    /// `STREAM.CONSUMER`, as it ends the API's subjects.
    id: String,
    pull_lifetime: Duration,
    /// How many messages one pull asks for. Twice as many are within the server's limit.
    batch: u64,
    /// The consumer's number for the last delivery. A gap means that one went astray.
    last_delivery: u64,
    /// How many messages of earlier connections are to come again. They come in any order, so they are gathered first.
    owed: usize,
    gathered: BTreeMap<u64, Delivery>,
    acknowledged: u64,
    /// Each with its number in the stream, and the subject that acknowledges it.
    unacknowledged: VecDeque<(u64, Bytes)>,
}

impl Consumer {
    pub async fn open(
        dial: &Dial,
        session: &mut Session,
        stream: &str,
        selector: Option<&Selector>,
        name: &str,
    ) -> Linked<Self> {
        let id = format!("{stream}.{name}");
        session.listen_for_replies();
        let mut info = in_time(dial, quiet_info(session, &id)).await??;
        if let Some(selector) = selector {
            in_time(dial, spare_work_queue(session, stream, selector)).await??;
        }
        if api_error(&info).is_some_and(|(code, _)| code == CONSUMER_NOT_FOUND) {
            let config = json!({
                "durable_name": name,
                "deliver_policy": "all",
                "ack_policy": "explicit",
                "ack_wait": ACK_WAIT.as_nanos() as u64,
                "max_ack_pending": MAX_UNACKNOWLEDGED,
                "inactive_threshold": dial.endpoint.session_expiry.as_nanos() as u64,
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
        if owed > 0 {
            for message in (number("ack_floor", "stream_seq") + 1)
                .max(last_message.saturating_sub(16 * MAX_UNACKNOWLEDGED))..=last_message
            {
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
        let consumer = Self {
            id,
            pull_lifetime: dial.endpoint.heartbeat,
            batch: info["config"]["max_batch"].as_u64().map_or(PULL, |limit| (limit / 2).clamp(1, PULL)),
            last_delivery,
            owed,
            gathered: BTreeMap::new(),
            acknowledged: 0,
            unacknowledged: VecDeque::new(),
        };
        consumer.renew(session);
        Ok(consumer)
    }

    /// Pulls expire, so that those of a dead connection soon stop taking messages. Call this at each heartbeat.
    pub fn renew(&self, session: &mut Session) {
        self.pull(session, 2 * self.batch);
    }

    fn pull(&self, session: &mut Session, batch: u64) {
        let request = json!({"batch": batch, "expires": self.pull_lifetime.as_nanos() as u64}).to_string();
        session.publish(
            format!("$JS.API.CONSUMER.MSG.NEXT.{}", self.id).as_bytes(),
            Some("pull"),
            b"",
            request.as_bytes(),
        );
    }

    /// Takes a message of the stream, or the server's word about a pull, and passes on the messages that are due.
    pub fn accept(
        &mut self,
        session: &mut Session,
        delivery: Delivery,
        mut pass_on: impl FnMut(Delivery),
    ) -> Linked<()> {
        match delivery.status().filter(|_| delivery.reply.is_empty()) {
            Some(status) if status.starts_with("503") || status.contains("Deleted") => {
                return Err(LinkError::Down(format!("the stream's consumer is gone ({status})")));
            }
            Some(status) if status.contains("Exceeded MaxRequest") => {
                return Err(LinkError::Refused(format!("the server refuses to be read: {status}")));
            }
            // A pull has expired unfilled, so whatever is still owed has left the stream.
            Some(status) if status.starts_with("408") => self.owed = 0,
            _ if delivery.reply.is_empty() => {}
            _ => self.gather(session, delivery)?,
        }
        while self.gathered.len() >= self.owed
            && let Some((message, delivery)) = self.gathered.pop_first()
        {
            self.owed = 0;
            self.unacknowledged.push_back((message, Bytes::copy_from_slice(&delivery.reply)));
            pass_on(delivery);
        }
        Ok(())
    }

    fn gather(&mut self, session: &mut Session, delivery: Delivery) -> Linked<()> {
        // `$JS.ACK.STREAM.CONSUMER.COUNT.MESSAGE.DELIVERY.…`. The longer form has two more levels at the front.
        let levels: Vec<&[u8]> = delivery.reply.split(|byte| *byte == b'.').collect();
        let number = |at: usize| {
            std::str::from_utf8(levels.get(if levels.len() > 9 { at + 2 } else { at })?).ok()?.parse::<u64>().ok()
        };
        let (message, number) =
            number(5).zip(number(6)).ok_or(LinkError::Down("the stream sent a malformed reply subject".into()))?;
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
            self.gathered.insert(message, delivery);
        }
        if number.is_multiple_of(self.batch) {
            self.pull(session, self.batch);
        }
        Ok(())
    }

    pub fn awaits_acknowledgement(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    pub fn acknowledge(&mut self, session: &mut Session, count: u64) {
        while self.acknowledged < count
            && let Some((_, subject)) = self.unacknowledged.pop_front()
        {
            session.publish(&subject, None, b"", b"");
            self.acknowledged += 1;
        }
    }

    pub fn delete(&self, session: &mut Session) {
        session.publish(format!("$JS.API.CONSUMER.DELETE.{}", self.id).as_bytes(), Some("delete"), b"", b"");
    }
}

/// The consumer reads the whole stream, and a work queue deletes whatever is acknowledged.
async fn spare_work_queue(session: &mut Session, stream: &str, selector: &Selector) -> Linked<()> {
    let info = session.request(&format!("$JS.API.STREAM.INFO.{stream}"), b"", b"").await?;
    if let Some((_, description)) = api_error(&info) {
        return Err(unreadable(stream, description));
    }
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

fn unreadable(stream: &str, cause: &str) -> LinkError {
    LinkError::Refused(format!("cannot read the stream `{stream}`: {cause}"))
}

/// The consumer's state, once the pulls of earlier connections can no longer take messages.
async fn quiet_info(session: &mut Session, id: &str) -> Linked<Value> {
    let mut patience = Duration::from_millis(500);
    loop {
        // A request that is made during an election is never answered.
        let subject = format!("$JS.API.CONSUMER.INFO.{id}");
        let Ok(info) = tokio::time::timeout(patience, session.request(&subject, b"", b"")).await else {
            patience += patience / 4;
            continue;
        };
        let info = info?;
        if info["num_waiting"].as_u64().unwrap_or(0) == 0 {
            return Ok(info);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
