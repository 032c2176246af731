//! Where each batch came from, and telling that origin once the batch is safe with every target.

use std::task::Context;

use super::Flow;
use crate::delivery::{Aside, Backlog, Item};
use crate::payload::schema::TableId;
use crate::service::Turn;
use crate::service::tables::Tables;
use crate::topic::{Address, Role};

/// How many held or set-aside messages re-enter in one turn.
const REENTRIES: usize = 512;

/// Who is waiting to hear that a batch is safe.
pub(super) enum Origin {
    /// How many messages of the source's connection it ends with.
    Source(u64),
    Held(TableId),
    /// A resent message: of a target, or of the service itself.
    Aside(Option<String>, u64),
}

/// Unless a resent message is known to be its topic's latest it takes the role `demoted`, or is void if it is a removal.
fn is_still_due(item: &mut Item, is_latest: bool, demoted: Role) -> bool {
    is_latest || std::mem::replace(&mut item.message.role, demoted) != Role::Removal
}

impl Flow {
    /// Lets held records and resent messages back in. Returns whether any came.
    pub fn reenter(&mut self, cx: &mut Context<'_>, turn: Turn) -> bool {
        let before = self.origins.len();
        while self.origins.len() - before < REENTRIES {
            if let Some((table, address, outputs)) = self.tables.as_mut().and_then(|tables| tables.release(turn.now)) {
                self.origins.push_back((turn.batch, Origin::Held(table)));
                self.readmit(&address, |flow, id| flow.convert(id, outputs, false, turn));
            } else if let Some((entry, mut item)) = self.aside.poll_resend(cx) {
                self.origins.push_back((turn.batch, Origin::Aside(None, entry)));
                let latest = self.routes.by_path(&item.address.path).and_then(|topic| topic.last_aside);
                if is_still_due(&mut item, latest.is_some_and(|latest| latest.get() == entry), Role::Bygone) {
                    self.readmit(&item.address, |flow, id| flow.process(id, &item.message, false, turn));
                }
            } else {
                break;
            }
        }
        for (index, target) in self.targets.iter_mut().enumerate() {
            if let Some((entry, mut item)) = target.outlet.aside.poll_resend(cx) {
                self.origins.push_back((turn.batch, Origin::Aside(Some(target.plan.name.clone()), entry)));
                let seen = target.source_of(&item.address.path).and_then(|source| self.routes.by_path(&source));
                let is_latest = seen.is_some_and(|topic| match &topic.current {
                    Some(current) => {
                        item.message.role != Role::Removal && current.message.payload == item.message.payload
                    }
                    None => topic.last_at == item.at && topic.routes[index].value_end == item.ordinal + 1,
                });
                if is_still_due(&mut item, is_latest, Role::Event) {
                    target.outlet.backlog.push(Item::new(item.address, item.message, turn.batch, turn.millis));
                }
            }
        }
        self.origins.len() > before
    }

    fn readmit(&mut self, address: &Address, handle: impl FnOnce(&mut Self, usize)) {
        let Some(id) = self.routes.find(&address.name, &self.targets) else { return };
        let is_watched = self.routes.judge(id, &self.targets, &self.intake.subscriptions).owner.is_some();
        handle(self, id);
        // With no subscription open, nothing says that a value from earlier is still the current one.
        if !is_watched {
            self.routes.get(id).current = None;
            self.routes.file(id);
        }
    }

    /// Tells the origins of every batch that all targets have confirmed or saved. Returns whether that frees anything.
    pub fn acknowledge(&mut self) -> bool {
        if self.origins.is_empty() {
            return false;
        }
        let backlogs = || self.targets.iter().map(|target| &target.outlet.backlog);
        // In a cluster another relay may have to carry on, and it cannot read this one's disk.
        if !self.shared.acknowledge_from_disk && backlogs().any(|backlog| backlog.disk_bytes() > 0) {
            return false;
        }
        let pending = backlogs().filter_map(Backlog::oldest_unsafe).map(|item| item.batch);
        let asides = self.asides().filter_map(Aside::oldest_unsafe_batch);
        let downstream = pending.chain(asides).min().unwrap_or(u64::MAX);
        let oldest_held = |held: &Backlog| match self.shared.acknowledge_from_disk || held.disk_bytes() == 0 {
            true => held.oldest_unsafe().map(|item| item.batch),
            false => Some(0),
        };
        let held = self.tables.iter().flat_map(Tables::backlogs).filter_map(oldest_held).min();
        let (mut position, mut freed) = (None, false);
        let mut index = 0;
        while let Some((batch, origin)) = self.origins.get(index).filter(|(batch, _)| *batch < downstream) {
            // A held record is older than the batch that releases it, so only the others wait for held ones.
            if held.is_some_and(|held| held <= *batch) && !matches!(origin, Origin::Held(_)) {
                index += 1;
                continue;
            }
            match self.origins.remove(index).map(|(_, origin)| origin) {
                Some(Origin::Source(count)) => position = Some(count),
                Some(Origin::Held(table)) => self.tables.iter_mut().for_each(|tables| tables.settled(&table)),
                Some(Origin::Aside(Some(name), entry)) => {
                    self.targets
                        .iter_mut()
                        .filter(|target| target.plan.name == name)
                        .for_each(|target| target.outlet.aside.resent(entry));
                }
                Some(Origin::Aside(None, entry)) => self.aside.resent(entry),
                None => {}
            }
            freed |= position.is_none() || self.tables.is_some();
        }
        if let Some((source, count)) = self.intake.link.get_mut().zip(position) {
            source.acknowledge(count);
        }
        freed
    }
}
