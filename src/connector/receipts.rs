//! Turns a server's answers, which may come out of order or not at all, into an ordered account of the messages.
//!
//! A message either gets an answer of its own, or is confirmed by a later answer or by the reply to a *fence*, such as
//! a ping: a server handles one connection's input in order.

use std::collections::VecDeque;

use crate::engine::{Refusal, SinkEvent};

pub(super) enum Answer {
    Taken,
    Unheard,
    Refused(Refusal),
}

#[derive(Default)]
pub(super) struct Receipts {
    written: u64,
    reported: u64,
    /// The messages that get their own answer, by position. Their tickets are consecutive from `first_ticket`.
    awaited: VecDeque<(u64, Option<Answer>)>,
    first_ticket: u64,
    fences: VecDeque<u64>,
    fenced: u64,
    /// The end of the last message that needs a fence.
    plain_end: u64,
}

impl Receipts {
    pub fn wrote_plain(&mut self) {
        self.written += 1;
        self.plain_end = self.written;
    }

    pub fn next_ticket(&self) -> u64 {
        self.first_ticket + self.awaited.len() as u64
    }

    pub fn oldest_ticket(&self) -> u64 {
        self.first_ticket
    }

    /// The message just written will be answered under [`Self::next_ticket`].
    pub fn wrote_awaited(&mut self) {
        self.awaited.push_back((self.written, None));
        self.written += 1;
    }

    pub fn awaited(&self) -> usize {
        self.awaited.len()
    }

    /// A ticket that is unknown, or answered already, is ignored.
    pub fn answer(&mut self, ticket: u64, answer: Answer) {
        if let Some((_, slot)) = ticket.checked_sub(self.first_ticket).and_then(|at| self.awaited.get_mut(at as usize))
        {
            slot.get_or_insert(answer);
        }
    }

    pub fn is_answered(&self, ticket: u64) -> bool {
        let slot = ticket.checked_sub(self.first_ticket).and_then(|at| self.awaited.get(at as usize));
        slot.is_none_or(|(_, answer)| answer.is_some())
    }

    pub fn needs_fence(&self) -> bool {
        self.plain_end > self.fences.back().copied().unwrap_or(self.fenced)
    }

    pub fn sent_fence(&mut self) {
        self.fences.push_back(self.written);
    }

    pub fn unanswered_fences(&self) -> usize {
        self.fences.len()
    }

    pub fn fence_answered(&mut self) {
        self.fenced = self.fences.pop_front().unwrap_or(self.fenced);
    }

    pub fn report(&mut self, events: &mut Vec<SinkEvent>) {
        let mut confirm = |through: u64, events: &mut Vec<SinkEvent>, skip: u64| {
            if through > self.reported {
                events.push(SinkEvent::Confirmed(through - self.reported));
            }
            self.reported = self.reported.max(through + skip);
        };
        let mut through = 0;
        while let Some((position, Some(answer))) = self.awaited.pop_front_if(|(_, answer)| answer.is_some()) {
            self.first_ticket += 1;
            through = position + 1;
            match answer {
                Answer::Taken => {}
                Answer::Unheard => {
                    confirm(through, events, 0);
                    events.push(SinkEvent::Unheard);
                }
                Answer::Refused(refusal) => {
                    confirm(position, events, 1);
                    events.push(SinkEvent::Refused(refusal));
                }
            }
        }
        let unanswered = self.awaited.front().map_or(self.written, |(position, _)| *position);
        confirm(through.max(self.fenced.min(unanswered)), events, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reported(receipts: &mut Receipts) -> Vec<i64> {
        let mut events = Vec::new();
        receipts.report(&mut events);
        events.iter().map(|event| if let SinkEvent::Confirmed(count) = event { *count as i64 } else { -1 }).collect()
    }

    #[test]
    fn answers_out_of_order_are_reported_in_order() {
        let mut receipts = Receipts::default();
        receipts.wrote_plain();
        receipts.wrote_awaited();
        receipts.wrote_awaited();
        receipts.wrote_plain();
        receipts.sent_fence();
        receipts.answer(1, Answer::Taken);
        receipts.fence_answered();
        assert_eq!(reported(&mut receipts), [1], "a fence does not vouch for a message that has its own answer");
        receipts.answer(0, Answer::Refused(Refusal::InvalidName));
        assert_eq!(reported(&mut receipts), [-1, 2]);
        assert!(!receipts.needs_fence());
    }
}
