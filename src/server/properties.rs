//! How a topic is kept. Stored with `FULL` topics: a change needs a new store format.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Persistence {
    /// Until its owner removes it, or has been gone for two heartbeats.
    Service,
    /// Until its owner disconnects.
    Session,
    /// Until the server stops.
    #[default]
    Server,
    /// For good, in the data directory.
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Properties {
    pub persistence: Persistence,
    pub time_series: Option<RetainedRange>,
    /// Leave a topic that somebody else publishes alone, and take over when it is removed.
    pub yields: bool,
}

impl Properties {
    /// A history that is kept for good, and so may outlast its topic at the source.
    pub fn is_archive(&self) -> bool {
        self.persistence == Persistence::Full && self.time_series.is_some()
    }
}

/// The events that a time series keeps: those that satisfy both bounds, and always the latest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RetainedRange {
    pub limit: NonZeroU32,
    pub last_ms: Option<NonZeroU64>,
}

impl RetainedRange {
    const MAX_EVENTS: u64 = 1_000_000;
}

impl Default for RetainedRange {
    fn default() -> Self {
        Self { limit: NonZeroU32::new(10).expect("10 is not 0"), last_ms: None }
    }
}

impl FromStr for RetainedRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let lower = text.to_lowercase();
            let (mut limit, mut last_ms) = (None, None);
            let mut words = lower.split_whitespace().peekable();
            while let Some(word) = words.next() {
                let amount = words.next()?;
                let (digits, unit) =
                    amount.split_at(amount.find(|c: char| !c.is_ascii_digit()).unwrap_or(amount.len()));
                let number = digits.parse::<u64>().ok().filter(|number| *number > 0)?;
                let unit = words.next_if(|next| unit.is_empty() && matches!(*next, "ms" | "s" | "h")).unwrap_or(unit);
                let earlier = match (word, unit) {
                    ("limit", "") => limit.replace(number),
                    ("last", "ms") => last_ms.replace(number),
                    ("last", "s") => last_ms.replace(number.checked_mul(1000)?),
                    ("last", "h") => last_ms.replace(number.checked_mul(3_600_000)?),
                    _ => return None,
                };
                earlier.is_none().then_some(())?;
            }
            limit.or(last_ms)?;
            let limit = Some(limit.unwrap_or(Self::MAX_EVENTS)).filter(|limit| *limit <= Self::MAX_EVENTS)?;
            Some(Self { limit: NonZeroU32::new(limit as u32)?, last_ms: last_ms.and_then(NonZeroU64::new) })
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not a retained range; write `limit N` (at most {}), `last N` with `MS`, `S` or `H`, or both", Self::MAX_EVENTS)
        })
    }
}

impl fmt::Display for RetainedRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "limit {}", self.limit)?;
        self.last_ms.map_or(Ok(()), |ms| write!(f, " last {ms}ms"))
    }
}

impl TryFrom<String> for RetainedRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RetainedRange> for String {
    fn from(range: RetainedRange) -> Self {
        range.to_string()
    }
}
