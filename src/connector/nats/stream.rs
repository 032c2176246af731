//! Reads a JetStream stream through a durable pull consumer.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use serde_json::json;

use super::frames::Delivery;
use super::session::{Session, api_error};
use crate::connector::transport::in_time;
use crate::connector::{Dial, LinkError, Linked};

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
    acknowledged: u64,
    unacknowledged: VecDeque<Bytes>,
}

impl Consumer {
    pub async fn open(dial: &Dial, session: &mut Session, stream: &str, name: &str) -> Linked<Self> {
        let id = format!("{stream}.{name}");
        session.listen_for_replies();
        let mut info = in_time(dial, session.request(&format!("$JS.API.CONSUMER.INFO.{id}"), b"", b"")).await??;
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
            return Err(LinkError::Refused(format!("cannot read the stream `{stream}`: {description}")));
        }
        let number = |part: &str, key: &str| info[part][key].as_u64().unwrap_or(0);
        let (last_delivery, last_message) = (number("delivered", "consumer_seq"), number("delivered", "stream_seq"));
        // What an earlier connection left unacknowledged must come again before anything newer, not after `ACK_WAIT`.
        if info["num_ack_pending"].as_u64() > Some(0) {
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

    /// Whether the delivery is a message of the stream, and not the server's word about a pull.
    pub fn accept(&mut self, session: &mut Session, delivery: &Delivery) -> Linked<bool> {
        if delivery.reply.is_empty() {
            return match delivery.status() {
                Some(status) if status.starts_with("503") || status.contains("Deleted") => {
                    Err(LinkError::Down(format!("the stream's consumer is gone ({status})")))
                }
                Some(status) if status.contains("Exceeded MaxRequest") => {
                    Err(LinkError::Refused(format!("the server refuses to be read: {status}")))
                }
                _ => Ok(false),
            };
        }
        // `$JS.ACK.STREAM.CONSUMER.…` has this number seventh. The longer form has two more levels before it.
        let levels: Vec<&[u8]> = delivery.reply.split(|byte| *byte == b'.').collect();
        let number = levels
            .get(if levels.len() > 9 { 8 } else { 6 })
            .and_then(|digits| std::str::from_utf8(digits).ok()?.parse().ok());
        if number > Some(self.last_delivery + 1) {
            return Err(LinkError::Down(
                "a delivery from the stream went astray; reading on from the last acknowledged one".into(),
            ));
        }
        self.last_delivery = number.unwrap_or(self.last_delivery + 1);
        self.unacknowledged.push_back(Bytes::copy_from_slice(&delivery.reply));
        if self.last_delivery.is_multiple_of(self.batch) {
            self.pull(session, self.batch);
        }
        Ok(true)
    }

    pub fn awaits_acknowledgement(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    pub fn acknowledge(&mut self, session: &mut Session, count: u64) {
        while self.acknowledged < count
            && let Some(subject) = self.unacknowledged.pop_front()
        {
            session.publish(&subject, None, b"", b"");
            self.acknowledged += 1;
        }
    }

    pub fn delete(&self, session: &mut Session) {
        session.publish(format!("$JS.API.CONSUMER.DELETE.{}", self.id).as_bytes(), Some("delete"), b"", b"");
    }
}
