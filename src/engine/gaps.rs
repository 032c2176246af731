//! Finds gaps in a source's packet identifiers, and has the missing messages sent again, in order.
//!
//! Mosquitto drops a packet that finds its socket's queue full, but keeps the message in flight until the client next
//! connects. So what follows a gap is left unread, and the source is *rewound*. A gap that is still there is a loss.

use std::time::{Duration, Instant};

use super::loss::LULL;
use super::port::Queue;

/// A broker that reuses identifiers goes back by less than this.
const STEP_BACK: u16 = 1024;
const WITNESS_TIME: Duration = Duration::from_secs(2);

/// Follows the packet identifiers of one connection.
#[derive(Clone, Copy, Default)]
enum Packets {
    #[default]
    Unseen,
    First(u16),
    Counting(u16),
    /// They do not count the messages, so their gaps say nothing.
    Arbitrary,
}

impl Packets {
    /// The first of the identifiers that were skipped before this one, and how many they are.
    #[inline]
    fn gap_before(&mut self, id: u16) -> Option<(u16, u16)> {
        let (last, is_counting) = match *self {
            Self::Unseen => {
                *self = Self::First(id);
                return None;
            }
            Self::Arbitrary => return None,
            Self::First(last) => (last, false),
            Self::Counting(last) => (last, true),
        };
        let expected = last % u16::MAX + 1;
        let skipped = if id >= expected { id - expected } else { u16::MAX - (expected - id) };
        *self = match skipped {
            0 => Self::Counting(id),
            _ if id == 1 || skipped > u16::MAX - STEP_BACK => Self::Arbitrary,
            _ if is_counting => Self::Counting(id),
            _ => Self::First(id),
        };
        (skipped > 0 && matches!(self, Self::Counting(_))).then_some((expected, skipped))
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Reading,
    /// A witness was asked for at this time, since a gap at the end of a burst shows only with the next packet.
    Witnessing(Instant),
    /// Nothing more is read. Up to this many packets may be missing.
    Stopped(u16),
    /// The first packet since the rewind has yet to come.
    Rewound(u16),
}

/// What a packet turns out to be.
#[derive(Debug, PartialEq)]
pub(super) enum Arrival {
    Next,
    /// It is the first after a gap. Like those behind it, it will come again.
    Gap,
    Unread,
    /// It follows `count` that are gone for good. The broker may yet hold those from `held_from` against its window.
    AfterLoss {
        count: u16,
        held_from: Option<u16>,
    },
}

pub(super) struct Gaps {
    queue: Queue,
    packets: Packets,
    phase: Phase,
    /// So many more packets fit the queue that the last rewind has emptied, so a gap among them is a loss.
    trusted: usize,
    /// That starts as this many queues. It doubles while rewinds bring nothing back, which makes them rare.
    patience: usize,
    /// The packets since the last lull, and how many they were at the last look, with the time since when.
    burst: usize,
    lull: (usize, Instant),
}

impl Gaps {
    pub fn new(queue: Queue, now: Instant) -> Self {
        let (packets, phase) = (Packets::default(), Phase::Reading);
        Self { queue, packets, phase, trusted: 0, patience: 1, burst: 0, lull: (0, now) }
    }

    #[inline]
    pub fn arrive(&mut self, id: u16) -> Arrival {
        let (before, phase) = (self.packets, self.phase);
        if matches!(phase, Phase::Stopped(_)) {
            return Arrival::Unread;
        }
        self.phase = Phase::Reading;
        self.burst += usize::from(!matches!(phase, Phase::Witnessing(_)));
        self.trusted = self.trusted.saturating_sub(1);
        match (self.packets.gap_before(id), phase) {
            (gap, Phase::Rewound(missing)) => self.after_rewind(id, gap.map_or(0, |(_, count)| count), missing),
            (None, _) => Arrival::Next,
            (Some((first, count)), _) if self.trusted > 0 => Arrival::AfterLoss { count, held_from: Some(first) },
            (Some((_, count)), _) => {
                self.packets = before;
                self.phase = Phase::Stopped(count);
                Arrival::Gap
            }
        }
    }

    fn after_rewind(&mut self, id: u16, skipped: u16, missing: u16) -> Arrival {
        self.patience = if skipped == missing { self.patience.saturating_mul(2) } else { 1 };
        self.trusted = (self.queue.length / 2).saturating_mul(self.patience);
        self.packets = Packets::Counting(id);
        // Further on than the gap went is really further back: the last acknowledgements were lost.
        if (1..=missing).contains(&skipped) {
            Arrival::AfterLoss { count: skipped, held_from: None }
        } else {
            Arrival::Next
        }
    }

    /// Whether the source is to be rewound, once everything before the gap has been acknowledged.
    pub fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped(_))
    }

    pub fn rewound(&mut self) {
        if let Phase::Stopped(missing) = self.phase {
            self.phase = Phase::Rewound(missing);
        }
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.phase, Phase::Witnessing(_) | Phase::Stopped(_)) || self.queue.may_overflow_at(self.burst)
    }

    /// Returns whether to ask for a witness. If none comes, only a rewind can show that the burst was whole.
    pub fn is_witness_due(&mut self, is_listening: bool, now: Instant) -> bool {
        if self.lull.0 != self.burst || !is_listening {
            self.lull = (self.burst, now);
        }
        match self.phase {
            Phase::Witnessing(_) if !is_listening => self.phase = Phase::Witnessing(now),
            Phase::Witnessing(since) if now - since >= WITNESS_TIME => self.phase = Phase::Stopped(u16::MAX / 2),
            Phase::Reading if now - self.lull.1 >= LULL => {
                let may_be_cut_short = self.queue.may_overflow_at(std::mem::take(&mut self.burst));
                if may_be_cut_short && matches!(self.packets, Packets::Counting(_)) {
                    self.phase = Phase::Witnessing(now);
                    return true;
                }
            }
            Phase::Rewound(_) => self.burst = 0,
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gaps(ids: &[u16]) -> Vec<(u16, u16)> {
        let mut packets = Packets::default();
        ids.iter().filter_map(|id| packets.gap_before(*id)).collect()
    }

    #[test]
    fn a_gap_counts_on_a_broker_that_numbers_its_messages() {
        assert_eq!(gaps(&[7, 8, 12, 13, 50_000]), [(9, 3), (14, 49_986)]);
        assert_eq!(gaps(&[65_534, 65_535, 1, 2]), []);
        assert_eq!(gaps(&[65_533, 65_534, 3]), [(65_535, 3)]);
    }

    #[test]
    fn identifiers_that_are_reused_or_random_show_no_gap() {
        assert_eq!(gaps(&[1, 2, 3, 1, 2, 4, 9]), []);
        assert_eq!(gaps(&[5, 6, 7, 5, 9]), []);
        assert_eq!(gaps(&[900, 31_000, 44_000, 7000]), []);
    }
}
