//! How fast to send to a target that refuses messages for the time being, and which refusals count against a message.

use std::time::{Duration, Instant};

/// The pause for a target that is only slow, and for one that is away.
const BREATH: Duration = Duration::from_millis(20);
const OUTAGE_PAUSE: Duration = Duration::from_millis(500);
/// The window grows by one for this many deliveries.
const GROWTH: f64 = 16.0;
/// For this long after a target was full, messages go one at a time, so that none overtakes one that finds it full again.
const SINGLE_FILE: Duration = Duration::from_secs(5);
/// A target that is full is only slow until the pause has grown to this.
const SLOW: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setback {
    /// Only this one uses up a message's retries, and only if the target has taken nothing since the last pause.
    Refusing,
    Full,
    Away,
}

struct Pause {
    until: Instant,
    /// The target has taken others since the last pause, so it is just being sent too much at once.
    is_crowded: bool,
}

pub struct Throttle {
    retry_interval: Duration,
    /// How many messages may be in flight.
    window: f64,
    /// Deliveries since nothing was last in flight.
    burst: usize,
    has_progressed: bool,
    pause: Option<Pause>,
    /// The last pause for a target that has been full ever since.
    backoff: Duration,
    single_file_until: Option<Instant>,
    reason: Option<String>,
}

impl Throttle {
    pub fn new(retry_interval: Duration) -> Self {
        Self {
            retry_interval,
            window: f64::INFINITY,
            burst: 0,
            has_progressed: false,
            pause: None,
            backoff: Duration::ZERO,
            single_file_until: None,
            reason: None,
        }
    }

    pub fn allows(&self, in_flight: usize) -> bool {
        self.pause.is_none() && (in_flight as f64) < self.window
    }

    /// Whether sending waits on confirmations, which should then be asked for at once.
    pub fn is_narrow(&self, in_flight: usize) -> bool {
        in_flight as f64 >= self.window
    }

    /// Why nothing is being sent, unless that is only for a breath.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// Whether a refusal now would only show that too much is being sent at once.
    pub fn is_crowded(&self) -> bool {
        self.pause.as_ref().map_or(self.has_progressed, |pause| pause.is_crowded)
    }

    pub fn delivered(&mut self, count: usize) {
        self.burst += count;
        if count > 0 {
            self.has_progressed = true;
            self.backoff = Duration::ZERO;
            self.reason.take_if(|_| self.pause.is_none());
        }
        if self.single_file_until.is_none() {
            self.window += count as f64 / GROWTH;
        }
    }

    /// Call this while nothing is in flight. Only a delivery, or having nothing left to send, ends the reason.
    pub fn rest(&mut self, has_more: bool, now: Instant) {
        self.burst = 0;
        self.single_file_until.take_if(|until| *until <= now);
        if self.pause.take_if(|pause| pause.until <= now).is_some() {
            self.has_progressed = false;
        }
        if !has_more {
            self.reason = None;
        }
    }

    /// Returns whether the refusal uses up a retry. The first of a flight decides the pause for all of it. `waiting`
    /// counts the messages that may have to go again.
    pub fn refused(&mut self, setback: Setback, reason: &str, waiting: usize, now: Instant) -> bool {
        let is_crowded = self.is_crowded() && setback != Setback::Away;
        if self.pause.is_none() {
            let (pause, window, is_stuck) = match setback {
                Setback::Away => (OUTAGE_PAUSE, 1.0, true),
                Setback::Full => {
                    self.single_file_until = Some(now + SINGLE_FILE);
                    self.backoff = (self.backoff * 2).max(BREATH).min(self.retry_interval);
                    (self.backoff, 1.0, !is_crowded && self.backoff >= SLOW.min(self.retry_interval))
                }
                Setback::Refusing if is_crowded => {
                    (BREATH.min(self.retry_interval), self.window.min(self.burst as f64) / 2.0, false)
                }
                // They run out of retries together, and not one after another.
                Setback::Refusing => (self.retry_interval, waiting as f64, true),
            };
            self.window = if self.single_file_until.is_some() { 1.0 } else { window.max(1.0) };
            self.reason = is_stuck.then(|| reason.into());
            self.pause = Some(Pause { until: now + pause, is_crowded });
        }
        setback == Setback::Refusing && !is_crowded
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "a test needs some instant to start from")]
mod tests {
    use super::*;

    #[test]
    fn only_a_round_without_progress_uses_a_retry() {
        let (mut throttle, mut now) = (Throttle::new(Duration::from_secs(5)), Instant::now());
        throttle.delivered(100);
        assert!(!throttle.refused(Setback::Refusing, "full", 900, now));
        assert!(!throttle.allows(0) && throttle.reason().is_none());
        now += BREATH;
        throttle.rest(true, now);
        assert!(throttle.allows(49) && !throttle.allows(50));
        assert!(throttle.refused(Setback::Refusing, "full", 900, now));
        throttle.rest(true, now + BREATH);
        assert_eq!(throttle.reason(), Some("full"));
        throttle.rest(true, now + Duration::from_secs(5));
        assert!(throttle.allows(899));
    }
}
