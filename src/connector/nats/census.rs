//! Notices that values have left a stream without a marker, as in a purge, by the number of its subjects.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::session::Session;

pub(super) const TOKEN: &str = "census";
/// In the link's ticks, of which there are two a heartbeat.
const INTERVAL: u64 = 4;
/// The cure is to read every value again, which may cost this many a tick on average.
const VALUES_A_TICK: u64 = 250;

pub(super) struct Census {
    subject: String,
    /// Subjects go by themselves, and so do their copies. Only a stream that is empty too soon tells anything.
    has_expiry: bool,
    max_age: Duration,
    last_value: Instant,
    subjects: u64,
    has_lost: bool,
    ticks: u64,
}

fn subjects(info: &Value) -> u64 {
    info["state"]["num_subjects"].as_u64().unwrap_or(0)
}

impl Census {
    pub fn new(stream: &str, info: &Value) -> Self {
        let max_age = info["config"]["max_age"].as_u64().filter(|nanos| *nanos > 0).map(Duration::from_nanos);
        Self {
            subject: format!("$JS.API.STREAM.INFO.{stream}"),
            has_expiry: max_age.is_some() || info["config"]["allow_msg_ttl"] == true,
            max_age: max_age.unwrap_or(Duration::MAX),
            last_value: Instant::now(),
            subjects: subjects(info),
            has_lost: false,
            ticks: 0,
        }
    }

    /// Call this at each tick while values are being read. Returns whether to read them again.
    pub fn tick(&mut self, session: &mut Session) -> bool {
        self.ticks += 1;
        if self.ticks.is_multiple_of(INTERVAL) {
            session.publish(self.subject.as_bytes(), Some(TOKEN), b"", b"");
        }
        self.has_lost && self.subjects <= self.ticks * VALUES_A_TICK
    }

    pub fn read(&mut self, reply: &[u8]) {
        let info: Value = serde_json::from_slice(reply).unwrap_or_default();
        if info["state"].is_object() {
            let count = subjects(&info);
            let is_emptied = count == 0 && self.last_value.elapsed() < self.max_age;
            self.has_lost |= count < self.subjects && (is_emptied || !self.has_expiry);
            self.subjects = count;
        }
    }

    /// A value has been read, so the stream is not empty.
    pub fn note_value(&mut self) {
        self.subjects = self.subjects.max(1);
        self.last_value = Instant::now();
    }
}
