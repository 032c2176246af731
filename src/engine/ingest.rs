//! From the source's events to the targets' queues: second copies, loop marks, replays, and the stage between.

use std::num::NonZeroU64;
use std::sync::Arc;

use bytes::Bytes;
use tracing::warn;

use super::Engine;
use super::acks::Origin;
use super::mirror::Trust;
use super::offer::Offer;
use super::port::{Numbering, Replay, SourceEvent, SourcePort};
use super::replica::{Provenance, as_event};
use super::stage::{Outputs, Stage};
use super::values::{Novelty, Output};
use crate::delivery::{DropReason, Item};
use crate::demand::Tag;
use crate::topic::{Action, Address, Condition, Filter, Message};

/// How many held or set-aside messages re-enter in one turn.
const REENTRIES: usize = 512;

impl<S: Stage> Engine<S> {
    /// Takes a batch from the source.
    pub fn handle_source(&mut self, events: &mut Vec<SourceEvent>, source: &mut dyn SourcePort) {
        let before = self.session.position;
        if !events.is_empty() {
            self.session.progressed = self.turn.now;
        }
        for event in events.drain(..) {
            match event {
                SourceEvent::Message { name, tag, number, message } => {
                    if self.count_packet(number, source) {
                        self.accept(&name, tag, number, &message, source);
                    }
                }
                SourceEvent::Witness(number) => _ = self.count_packet(number, source),
                SourceEvent::Answered { request, refusal } => self.answered(request, refusal),
                SourceEvent::Probed(number) => self.probed(number, source),
            }
        }
        if self.session.position > before && source.awaits_acknowledgement() {
            self.acks.push(self.turn.batch, Origin::Source(self.session.position));
        }
    }

    fn count_skipped(&mut self, reason: Option<DropReason>) {
        for target in &mut self.targets {
            target.count_skipped(reason);
        }
    }

    #[inline]
    fn accept(&mut self, name: &Bytes, tag: Tag, number: u64, message: &Message, source: &dyn SourcePort) {
        self.messages_in += 1;
        self.bytes_in += message.payload.len() as u64;
        let Some(id) = self.routes.find(name, &self.targets) else {
            let name = name[..name.len().min(200)].escape_ascii();
            warn!("{}: dropped a message on \"{name}\", a name that is not UTF-8 or is too long", self.settings.name);
            return self.count_skipped(Some(DropReason::InvalidName));
        };
        let topic = self.routes.refresh(id, &self.targets, &self.subscriptions);
        topic.last_at = self.turn.millis;
        let last_tag = std::mem::replace(&mut topic.last_tag, tag);
        let can = self.session.capabilities;
        if can.resumed
            && topic.subscription != Some(tag)
            && !self.resync.is_fetching()
            && let Some(filter) = source.identify(tag, &topic.path)
        {
            self.subscriptions.inherit(&filter.into());
        }
        // In a resumed session, what comes before its subscription's answer was queued, and is no replay.
        let is_watched = topic.subscription.is_some() || (!can.resumed && self.subscriptions.is_opening(&topic.path));
        self.session.has_queue |= !is_watched && matches!(can.replay, Replay::Lossy(_));
        if self.session.second_copies.is_second(id, tag, last_tag, message) {
            return self.count_skipped(None);
        }
        topic.was_echo = message.has_crossed(&self.settings.mark);
        if topic.was_echo {
            self.ignore_echo(id, message);
        } else if message.action != Action::Event {
            self.accept_value(id, number, message, is_watched);
        } else if topic.routes.iter().any(|route| route.wanted) {
            self.process(id, message, false);
        } else {
            self.count_skipped(None);
        }
    }

    /// A value that has crossed this relay is looked after, at both ends, by the service that brought it.
    fn ignore_echo(&mut self, id: usize, message: &Message) {
        self.count_skipped(None);
        if self.settings.reads_queue {
            warn!("{}: discarded a message that a relay with this `id` had put in the queue", self.settings.name);
        }
        if message.action == Action::Event {
            return;
        }
        let topic = self.routes.get(id);
        self.values.remove(&topic.path);
        self.resync.heard(&topic.path, true, false, self.turn.now);
        for (route, target) in topic.routes.iter().zip(&mut self.targets) {
            if let Ok(address) = &route.address {
                target.replica.mirror.forget(&address.path);
            }
        }
    }

    fn accept_value(&mut self, id: usize, number: u64, message: &Message, is_watched: bool) {
        let (topic, can) = (self.routes.get(id), self.session.capabilities);
        let path = topic.path.clone();
        let mut is_restated = message.is_restatement();
        if can.numbering == Numbering::Stream {
            // The one consumer of a whole stream repeats nothing, so all that it brings is news.
            let may_overlap = is_restated || can.replay == Replay::Complete;
            if may_overlap && number < topic.last_number {
                return self.count_skipped(None);
            }
            is_restated |= may_overlap && number == topic.last_number;
            topic.last_number = topic.last_number.max(number);
        }
        let restated = || message.clone().when(Condition::UnlessEqual);
        if message.action == Action::Delete {
            self.values.remove(&path);
            if let Some(overflow) = &mut self.session.overflow {
                overflow.count_value(false, number != 0);
            }
            self.resync.heard(&path, true, false, self.turn.now);
            self.process(id, &if is_restated { restated() } else { message.clone() }, true);
            return;
        }
        let novelty = match can.numbering {
            Numbering::Stream if is_restated => self.values.observe(&path, &restated(), true),
            Numbering::Stream => self.values.observe(&path, message, false),
            _ => self.values.observe(&path, message, is_watched),
        };
        if can.numbering != Numbering::Stream && is_watched {
            let is_replaying = self.subscriptions.unanswered() > 0 || !self.resync.is_synced();
            is_restated = novelty == Novelty::Repeat || (novelty == Novelty::First && is_replaying);
        }
        if let Some(overflow) = &mut self.session.overflow {
            // It may have come from the session's queue or another subscription, with its replay still to follow.
            if novelty == Novelty::First && (self.resync.is_fetching() || (can.resumed && !self.resync.is_synced())) {
                self.values.expect_replay(&path);
            }
            overflow.count_value(is_restated, number != 0);
            self.resync.count_replayed(is_restated);
            is_restated |= is_watched && novelty == Novelty::First && self.resync.may_replay(self.turn.now);
        }
        // An answer can overtake a session's queue, so a value may be older than a removal that the queue never held.
        // It then counts as the present one only when the source has given it twice.
        let may_be_old = self.session.has_queue && self.values.contains(&path);
        let mut is_verified = is_watched && (novelty == Novelty::Repeat || !may_be_old);
        is_verified |= match self.values.output(&path).filter(|_| novelty == Novelty::Repeat) {
            Some(Output::Ready(value)) => {
                let value = value.clone().when(Condition::UnlessEqual);
                self.dispatch(id, &value, true, true)
            }
            Some(Output::Held | Output::Withheld) => {
                self.count_skipped(None);
                for target in &mut self.targets {
                    target.review(&Filter::exact(&path));
                }
                false
            }
            None if is_restated => self.process(id, &restated(), is_verified),
            None => self.process(id, message, is_verified),
        };
        self.values.set_verified(&path, is_verified);
        self.resync.heard(&path, is_verified, novelty == Novelty::Repeat, self.turn.now);
        if !is_verified {
            self.resync.doubt(&path);
        }
    }

    /// Takes a message through the stage. Returns whether it restates what a target was last given.
    #[inline]
    fn process(&mut self, id: usize, message: &Message, is_verified: bool) -> bool {
        let limit = self.settings.max_message_bytes;
        let outputs = if message.payload.len() > limit {
            let reason = format!("it is larger than the source's `maximumMessageSize` of {limit} bytes");
            self.set_aside(id, message.clone(), DropReason::TooLarge, reason, true);
            return false;
        } else if self.stage.is_identity() {
            return self.dispatch(id, message, is_verified, false);
        } else {
            self.stage.accept(&self.routes.get(id).path, message, self.turn)
        };
        if outputs.is_empty() && message.action == Action::Set {
            self.values.set_output(&self.routes.get(id).path, Output::Held);
        }
        self.dispatch_all(id, outputs, is_verified)
    }

    fn dispatch_all(&mut self, id: usize, outputs: Outputs, is_verified: bool) -> bool {
        let (count, mut restates) = (outputs.len(), false);
        for (output, number) in outputs.into_iter().zip(1..) {
            match output {
                Ok(message) => restates = self.dispatch(id, &message, is_verified, false),
                Err((message, reason)) => {
                    self.set_aside(id, message, DropReason::InvalidPayload, reason, number == count)
                }
            }
        }
        restates
    }

    /// Offers a message to every target.
    #[inline]
    fn dispatch(&mut self, id: usize, message: &Message, is_verified: bool, is_repeat: bool) -> bool {
        let topic = self.routes.get(id);
        if message.condition != Condition::Outdated {
            topic.last_aside = None;
        }
        if message.action == Action::Set && !is_repeat {
            self.values.set_ready(&topic.path, message);
        }
        let is_event = message.action == Action::Event;
        let (trust, has_value) =
            (Trust::of(message, is_verified || is_event), is_event && self.values.contains(&topic.path));
        let offer = Offer { origin: &topic.path, message, trust, has_value, is_repeat };
        let mut restates = false;
        for (route, target) in topic.routes.iter_mut().zip(&mut self.targets) {
            restates |= target.offer(route, &offer, self.turn);
        }
        restates
    }

    /// With `is_newest`, nothing follows it on its topic for now, so the copies are no longer current.
    fn set_aside(&mut self, id: usize, message: Message, kind: DropReason, reason: String, is_newest: bool) {
        let topic = self.routes.get(id);
        if message.action == Action::Set && is_newest {
            self.values.set_output(&topic.path, Output::Withheld);
        }
        let has_value = self.values.contains(&topic.path);
        let offer =
            Offer { origin: &topic.path, message: &message, trust: Trust::Verified, has_value, is_repeat: false };
        for (route, target) in topic.routes.iter().zip(&mut self.targets) {
            target.count_skipped(route.wanted.then_some(kind));
            if is_newest {
                target.withhold(route, &offer, self.turn);
            }
        }
        let address = Arc::new(Address { path: topic.path.clone(), name: Bytes::new() });
        let item = Item::new(address, message, self.turn.batch, self.turn.millis);
        let entry = self.aside.add(&item, reason);
        if item.message.condition != Condition::Outdated {
            topic.last_aside = NonZeroU64::new(entry);
        }
    }

    /// Lets held records and resent messages back in. Returns whether any came.
    pub(super) fn reenter(&mut self) -> bool {
        let mut count = 0;
        while count < REENTRIES {
            if let Some((held, path, outputs)) = self.stage.release(self.turn) {
                self.acks.push(self.turn.batch, Origin::Held(held));
                if let Some(id) = self.refreshed(&path) {
                    self.dispatch_all(id, outputs, self.values.verified(&path).is_some());
                }
            } else if let Some((entry, item)) = self.aside.poll_resend() {
                self.acks.push(self.turn.batch, Origin::Aside { target: None, entry });
                self.resend(entry, item);
            } else {
                break;
            }
            count += 1;
        }
        for index in 0..self.targets.len() {
            if let Some((entry, item)) = self.targets[index].aside_mut().poll_resend() {
                let target = Some(self.targets[index].policy().settings.name.clone());
                self.acks.push(self.turn.batch, Origin::Aside { target, entry });
                self.targets[index].sender.suspects.pardon();
                self.resend_to(index, item);
                count += 1;
            }
        }
        count > 0
    }

    pub(super) fn refreshed(&mut self, path: &str) -> Option<usize> {
        let id = self.routes.find_path(path, &self.targets)?;
        self.routes.refresh(id, &self.targets, &self.subscriptions);
        Some(id)
    }

    /// Unless a resent message is known to be its topic's latest, it passes as an event. Such a removal is void.
    fn resend(&mut self, entry: u64, Item { address, message, .. }: Item) {
        let Some(id) = self.refreshed(&address.path) else { return };
        if self.routes.get(id).last_aside == NonZeroU64::new(entry) {
            self.process(id, &message.when(Condition::Always), self.values.verified(&address.path).is_some());
        } else if message.action != Action::Delete {
            self.process(id, &as_event(&message).when(Condition::Outdated), false);
        }
    }

    fn resend_to(&mut self, index: usize, mut item: Item) {
        let target = &mut self.targets[index];
        item.address = target.policy().readdress(&item.address.path).unwrap_or(item.address);
        let origin = target.policy().source_of(&item.address.path);
        let value = origin.as_ref().and_then(|origin| self.values.output(origin));
        let is_latest = match value {
            Some(Output::Ready(value)) => item.message.action == Action::Set && value.payload == item.message.payload,
            Some(_) => false,
            None => origin
                .as_ref()
                .and_then(|origin| self.routes.by_path(origin))
                .is_some_and(|topic| topic.last_at == item.at && topic.routes[index].queued_to == item.ordinal + 1),
        };
        let Item { address, message, .. } = item;
        if is_latest && message.action != Action::Event {
            let is_event = message.condition == Condition::StandIn || !target.policy().source_has_values;
            let is_verified = is_event || origin.as_ref().is_some_and(|origin| self.values.verified(origin).is_some());
            let from = Provenance { origin: origin.as_ref(), trust: Trust::of(&message, is_verified), is_event };
            let condition = if message.is_restatement() { Condition::Always } else { message.condition };
            target.replica.queue(&mut target.sender.backlog, &address, message.when(condition), from, self.turn);
        } else if message.action != Action::Delete {
            target.sender.backlog.push(Item::new(address, as_event(&message), self.turn.batch, self.turn.millis));
        }
    }
}
