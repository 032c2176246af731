//! How many bytes may be in flight to a target, by what its link has been carrying.
//!
//! Heartbeats and their answers wait behind data. A slow link that is given too much would look dead, and would be
//! given the same again after each reconnect.

use std::time::{Duration, Instant};

const MIN_BYTES: usize = 4 << 10;
const FIRST_BYTES: usize = 64 << 10;
const MAX_BYTES: usize = 4 << 20;
/// How long a full window should take.
const AIM: Duration = Duration::from_secs(2);
/// A round that is over sooner says nothing of the link's limit.
const QUICK: Duration = Duration::from_millis(250);

pub struct Window {
    bytes: usize,
    /// In bytes a second, if the link has shown a limit.
    rate: Option<f64>,
    round: Option<Round>,
}

/// The messages that were in flight at one moment.
struct Round {
    began: Instant,
    bytes: usize,
    unanswered: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { bytes: FIRST_BYTES, rate: None, round: None }
    }
}

impl Window {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// This much is now in flight.
    pub fn sent(&mut self, count: usize, bytes: usize, now: Instant) {
        if bytes >= MIN_BYTES && self.round.as_ref().is_none_or(|round| bytes >= 2 * round.bytes) {
            self.round = Some(Round { began: now, bytes, unanswered: count });
        }
    }

    pub fn answered(&mut self, count: usize, now: Instant) {
        if let Some(round) = &mut self.round {
            round.unanswered = round.unanswered.saturating_sub(count);
        }
        let Some(round) = self.round.take_if(|round| round.unanswered == 0) else { return };
        let (took, is_full) = (now - round.began, round.bytes >= self.bytes);
        if is_full {
            self.bytes = MAX_BYTES.min(2 * self.bytes);
            self.rate = None;
        }
        if took > QUICK {
            self.measure(round.bytes, took);
        }
    }

    /// A round that is cut short counts as half done.
    pub fn disconnected(&mut self, now: Instant) {
        self.bytes = self.bytes.min(FIRST_BYTES);
        if let Some(round) = self.round.take().filter(|round| now - round.began > QUICK) {
            self.measure(round.bytes / 2, now - round.began);
        }
    }

    fn measure(&mut self, bytes: usize, took: Duration) {
        let rate = bytes as f64 / took.as_secs_f64();
        self.bytes = self.bytes.min((rate * AIM.as_secs_f64()) as usize).max(MIN_BYTES);
        self.rate = Some(rate);
    }

    /// Whether the link may just be busy carrying what was sent, so that its silence means nothing yet.
    pub fn is_in_transit(&self, now: Instant) -> bool {
        let Some((round, rate)) = self.round.as_ref().zip(self.rate) else { return false };
        (now - round.began).as_secs_f64() * rate < 2.0 * round.bytes as f64
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "a test needs some instant to start from")]
mod tests {
    use super::*;

    /// Sends 40 flights of `size`d messages. Returns how often the link was given up, and the last flight's bytes.
    fn carry(rate: f64, round_trip: f64, size: usize) -> (usize, usize) {
        let (mut window, mut now, mut timeouts, mut bytes) = (Window::default(), Instant::now(), 0, 0);
        for _ in 0..40 {
            let count = window.bytes().div_ceil(size);
            bytes = count * size;
            window.sent(count, bytes, now);
            let done = now + Duration::from_secs_f64(round_trip + bytes as f64 / rate);
            while now < done && window.is_in_transit(now) {
                now += Duration::from_millis(100);
            }
            now = done.min(now + Duration::from_secs(8));
            if now == done {
                window.answered(count, now);
            } else {
                window.disconnected(now);
                timeouts += 1;
            }
        }
        (timeouts, bytes)
    }

    #[test]
    fn a_slow_link_is_given_up_only_until_its_rate_is_known() {
        for (rate, size, most) in [(20e3, 100, 0), (1e3, 100, 2), (20e3, 1 << 20, 2), (1e5, 64 << 20, 4)] {
            let (timeouts, bytes) = carry(rate, 0.1, size);
            assert!(timeouts <= most, "{timeouts} timeouts at {rate} bytes a second");
            assert!(bytes <= size + MIN_BYTES.max(2 * rate as usize));
        }
    }

    #[test]
    fn a_fast_link_gets_the_whole_window_however_far_it_goes() {
        for round_trip in [0.0001, 0.3, 1.2] {
            assert_eq!(carry(1e8, round_trip, 1024), (0, MAX_BYTES));
        }
    }
}
