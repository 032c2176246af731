//! One target's account: received = delivered + filtered + dropped + pending.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DropReason {
    /// The mapping starts past the end of the path.
    Unmapped,
    InvalidName,
    TooLarge,
    Expired,
    /// The backlog was full, with `dropOldest`.
    Overflow,
    /// A newer value took its place, with `STREAMING` or `SIMPLE`.
    Superseded,
    Refused,
    /// No queue was bound for it.
    Unrouted,
    /// A converter or a schema could not take it.
    InvalidPayload,
    /// Its part of the spool was unreadable.
    Damaged,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counters {
    pub received: u64,
    pub delivered: u64,
    /// Not for this target: unwanted, or already through this relay.
    pub filtered: u64,
    pub dropped: BTreeMap<DropReason, u64>,
    pub delivered_bytes: u64,
}

impl DropReason {
    pub fn name(self) -> String {
        serde_json::to_value(self).ok().and_then(|name| name.as_str().map(String::from)).unwrap_or_default()
    }
}

impl Counters {
    /// Messages that left the backlog without their topics being known.
    pub fn vanished(&self) -> u64 {
        [DropReason::Overflow, DropReason::Damaged].iter().filter_map(|reason| self.dropped.get(reason)).sum()
    }

    pub fn count_drop(&mut self, reason: DropReason, count: u64) {
        if count > 0 {
            *self.dropped.entry(reason).or_default() += count;
        }
    }
}
