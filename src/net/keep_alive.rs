//! The heartbeat of one link: when to ping, and when to give the link up.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::io::InspectReader;

use super::Stream;

/// With two ticks a heartbeat, a link is found dead between one and a half and two heartbeats after it fell silent.
const PATIENCE: u32 = 3;
/// On a link that brings this much in a tick, a reply may just be queued behind data.
const BUSY_RECEIVING: usize = 1 << 10;
/// Likewise for the ping. Buffers take a little even from a dead link.
const BUSY_SENDING: usize = 64 << 10;

pub struct KeepAlive {
    timer: Pin<Box<Sleep>>,
    heartbeat: Duration,
    sent: usize,
    received: Arc<AtomicUsize>,
    unanswered: u32,
}

impl KeepAlive {
    pub fn new(heartbeat: Duration) -> Self {
        Self { timer: Box::pin(sleep(heartbeat / 2)), heartbeat, sent: 0, received: Arc::default(), unanswered: 0 }
    }

    /// The peer's socket took some data.
    pub fn sent(&mut self, bytes: usize) {
        self.sent += bytes;
    }

    pub fn received(&mut self, bytes: usize) {
        self.received.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Counts what is read from the stream as received, for a reader that sees only whole frames.
    pub fn listen(&self, stream: Box<dyn Stream>) -> Box<dyn Stream> {
        let received = self.received.clone();
        Box::new(InspectReader::new(stream, move |data| _ = received.fetch_add(data.len(), Ordering::Relaxed)))
    }

    /// The peer has replied to something, which proves both directions.
    pub fn answered(&mut self) {
        self.unanswered = 0;
    }

    /// Whether to ping now. Pass `listening` false for a link that cannot be judged, as when it is not being read.
    pub fn poll(&mut self, cx: &mut Context<'_>, listening: bool) -> Result<bool, String> {
        let mut due = false;
        while self.timer.poll_unpin(cx).is_ready() {
            self.timer.as_mut().reset(Instant::now() + self.heartbeat / 2);
            let (sent, received) = (std::mem::take(&mut self.sent), self.received.swap(0, Ordering::Relaxed));
            if sent >= BUSY_SENDING || received >= BUSY_RECEIVING || !listening {
                self.unanswered = 0;
            }
            if self.unanswered >= PATIENCE {
                return Err(format!("no reply to heartbeats for {:?}", self.heartbeat * PATIENCE / 2));
            }
            self.unanswered += 1;
            due = true;
        }
        Ok(due)
    }
}
