//! Asks a consumer for messages, one pull at a time.
//!
//! The server puts all of a pull into the connection's buffer at once, and closes a link that holds 64 MB or has not
//! drained in 10 s. So a pull is bounded in bytes, by what the link has been carrying in about a second.

use std::time::{Duration, Instant};

use serde_json::json;

use super::session::Session;

const BYTES: (u64, u64) = (64 << 10, 8 << 20);
const QUICK: Duration = Duration::from_millis(500);
const SLOW: Duration = Duration::from_secs(2);
/// Old servers forget a message that is due again and does not fit a pull's bytes. Those are pulled by number, and this
/// many of the usual largest size fit the connection's buffer.
const MAX_REPEATS: u64 = 48;

pub(super) struct Pulls {
    subject: String,
    lifetime: Duration,
    max_batch: u64,
    max_bytes: u64,
    /// The next message alone is larger than that.
    is_next_larger: bool,
    largest: u64,
    received: u64,
    current: Pull,
}

struct Pull {
    number: u64,
    began: Instant,
    heard: Instant,
    batch: u64,
    max_bytes: Option<u64>,
    messages: u64,
    bytes: u64,
}

impl Pulls {
    /// `id` is `STREAM.CONSUMER`. Pulls expire, so that those of a dead connection soon stop taking messages.
    pub fn new(id: &str, lifetime: Duration, max_batch: u64) -> Self {
        Self {
            subject: format!("$JS.API.CONSUMER.MSG.NEXT.{id}"),
            lifetime,
            max_batch,
            max_bytes: BYTES.0,
            is_next_larger: false,
            largest: 1,
            received: 0,
            current: Pull::new(0, 0, None),
        }
    }

    pub fn pull(&mut self, session: &mut Session, are_repeats_due: bool) {
        let (batch, max_bytes) = if std::mem::take(&mut self.is_next_larger) {
            (1, None)
        } else if are_repeats_due {
            ((self.max_bytes / self.largest).min(self.received).clamp(1, MAX_REPEATS), None)
        } else {
            (self.max_batch, Some(self.max_bytes))
        };
        self.current = Pull::new(self.current.number + 1, batch.min(self.max_batch), max_bytes);
        let request = json!({
            "batch": self.current.batch,
            "max_bytes": max_bytes.unwrap_or(0),
            "expires": self.lifetime.as_nanos() as u64,
        });
        session.publish(self.subject.as_bytes(), Some(&self.token()), b"", request.to_string().as_bytes());
    }

    fn token(&self) -> String {
        format!("pull{}", self.current.number)
    }

    /// Returns whether the pull is over.
    pub fn count(&mut self, bytes: u64) -> bool {
        let pull = &mut self.current;
        pull.heard = Instant::now();
        pull.messages += 1;
        pull.bytes += bytes;
        self.received += 1;
        self.largest = self.largest.max(bytes);
        let is_over = pull.messages >= pull.batch || pull.max_bytes.is_some_and(|limit| pull.bytes >= limit);
        if is_over {
            self.adjust();
        }
        is_over
    }

    /// Takes the server's word about a pull. Returns whether to ask again at once.
    pub fn is_ended_by(&mut self, token: Option<&str>, status: &str) -> bool {
        if token != Some(&self.token()) {
            return false;
        }
        let is_full = status.contains("Exceeds MaxBytes");
        if is_full {
            self.is_next_larger = self.current.messages == 0;
            self.adjust();
        }
        is_full || status.starts_with("408") || status.contains("Leadership")
    }

    /// Whether the server has said nothing about a pull that should have expired, as when its leader has changed.
    pub fn is_lost(&self) -> bool {
        self.current.heard.elapsed() > self.lifetime * 3 / 2
    }

    fn adjust(&mut self) {
        let (took, bytes) = (self.current.began.elapsed(), self.current.bytes);
        if took < QUICK {
            self.max_bytes = self.max_bytes.max(2 * bytes).min(BYTES.1);
        } else if took > SLOW {
            self.max_bytes = (self.max_bytes / 2).max(BYTES.0);
        }
    }
}

impl Pull {
    fn new(number: u64, batch: u64, max_bytes: Option<u64>) -> Self {
        let now = Instant::now();
        Self { number, began: now, heard: now, batch, max_bytes, messages: 0, bytes: 0 }
    }
}
