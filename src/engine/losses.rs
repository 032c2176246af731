//! What the source is known to have dropped, for status and metrics.

use std::time::{Duration, Instant};

/// How long a loss keeps the service degraded.
const SHOWN: Duration = Duration::from_secs(60);

pub(super) const SESSION_LOST: &str = "the source has lost the relay's session, and with it whatever was published \
    meanwhile: the session expired, or the server was restarted without it";

#[derive(Default)]
pub struct Losses {
    pub messages: u64,
    /// The times that messages were found missing, whether or not they could be counted or had again.
    pub gaps: u64,
    /// When the source's queue last overflowed, and the setting that would cure it.
    pub(super) overflowed: Option<(Instant, &'static str)>,
    pub(super) session_lost: Option<Instant>,
    /// A wildcard's values do not fit the source's queue, so some have never come.
    pub(super) is_replay_cut_short: bool,
}

impl Losses {
    /// What an operator should know, for as long as it matters.
    pub fn troubles(&self, now: Instant) -> impl Iterator<Item = String> {
        let session = self.session_lost.filter(|at| now - *at < SHOWN).map(|_| SESSION_LOST.into());
        self.overflow(now).into_iter().chain(session)
    }

    pub(super) fn overflow(&self, now: Instant) -> Option<String> {
        let (at, setting) = self.overflowed?;
        let count = if self.messages > 0 { format!("{} message(s)", self.messages) } else { "messages".into() };
        let rest = if self.is_replay_cut_short {
            "a wildcard's current values may not all arrive, though a subscriber to one topic gets its own"
        } else if now - at < SHOWN {
            "current values, and the messages that it still holds, are fetched again"
        } else {
            return None;
        };
        Some(format!(
            "the source has dropped {count} that it had for the relay; {rest}. Unless they had expired, raise {setting}"
        ))
    }
}
