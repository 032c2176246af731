//! Keeps each target's copies true to the source's current values, through changes of demand and broken links.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;

use super::Turn;
use super::routes::{Current, Routes};
use super::target::{Cue, Target};
use crate::demand::{Knowledge, Subscriptions};
use crate::topic::{Filter, Message, Pattern, Role};

const CURRENT: Cue = Cue { has_value: true, is_news: false };

pub(super) struct Copies<'a> {
    pub routes: &'a mut Routes,
    pub targets: &'a mut [Target],
    pub subscriptions: &'a Subscriptions,
    pub turn: Turn,
}

impl Copies<'_> {
    /// Offers a message to every target. `queued` says that the source kept it from before the present subscription.
    pub fn dispatch(&mut self, id: usize, message: &Message, queued: bool) {
        let topic = self.routes.get(id);
        let mut is_replay = false;
        match message.role {
            Role::Value | Role::Restore | Role::Latest => {
                is_replay = !queued
                    && topic
                        .current
                        .as_ref()
                        .is_some_and(|current| current.replay_due && current.message.payload == message.payload);
                let current = Current {
                    message: message.detached(),
                    is_confirmed: true,
                    replay_due: queued,
                    needs_replay: false,
                };
                match &mut topic.current {
                    Some(old) => **old = current,
                    empty => *empty = Some(Box::new(current)),
                }
            }
            Role::Removal => topic.current = None,
            Role::Event => {}
        }
        let cue = Cue { has_value: topic.current.is_some(), is_news: queued };
        for (route, target) in topic.routes.iter_mut().zip(self.targets.iter_mut()) {
            if is_replay && route.has_copy {
                target.outlet.backlog.pass_over(None)
            } else {
                target.offer(route, message, cue, self.turn)
            }
        }
        self.routes.file(id);
    }

    /// A target's demand has changed in these regions: gives it the values that it now wants, and removes the others.
    pub fn reconcile(&mut self, index: usize, touched: &[(Filter, Option<Pattern>)]) {
        let regions: HashSet<&Filter> = touched.iter().map(|(region, _)| region).collect();
        let arrived: HashSet<&Pattern> = touched.iter().filter_map(|(_, arrived)| arrived.as_ref()).collect();
        for id in regions.into_iter().flat_map(|region| self.routes.kept_in(region)).collect::<BTreeSet<_>>() {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            let (route, target) = (&mut topic.routes[index], &mut self.targets[index]);
            let Ok(address) = &route.address else { continue };
            // A server that keeps nothing cannot greet a later subscriber, so the relay does, if nobody else would hear it twice.
            let greets = !target.plan.endpoint.kind.capabilities().retains
                && !target.presumes
                && target.demand.sole_asker(&address.path).is_some_and(|asker| arrived.contains(asker));
            if !route.wanted {
                if std::mem::take(&mut route.has_copy) && target.removes_copies() {
                    target.remove_copy(address.clone(), self.turn);
                }
            } else if let Some(current) =
                topic.current.as_ref().filter(|current| current.is_confirmed && (!route.has_copy || greets))
            {
                target.offer(route, &current.message, CURRENT, self.turn);
            }
            self.routes.file(id);
        }
    }

    /// A target may have lost its values, so it gets the current ones again, apart from those that are on their way.
    pub fn restore(&mut self, index: usize) {
        let (retains, floor) = (self.targets[index].plan.retains, self.targets[index].outlet.backlog.floor());
        for id in self.routes.all_kept().into_iter().filter(|_| retains) {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            let route = &mut topic.routes[index];
            let is_due = route.wanted && route.has_copy && route.value_end <= floor;
            if let Some(current) = topic.current.as_ref().filter(|_| is_due) {
                let message = Message { role: Role::Restore, ..current.message.clone() };
                self.targets[index].offer(route, &message, CURRENT, self.turn);
            }
        }
    }

    /// Nothing has been watching `region` at the source for a moment. Returns whether any value there is still wanted.
    pub fn doubt(&mut self, region: &Filter) -> bool {
        let mut any = false;
        for id in self.routes.kept_in(region) {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            if let Some(current) = topic.current.as_mut().filter(|_| topic.owner.is_none()) {
                (current.is_confirmed, current.replay_due) = (false, true);
                if topic.routes.iter().any(|route| route.wanted) { any = true } else { topic.current = None }
            }
            self.routes.file(id);
        }
        any
    }

    /// Every value so far has come from a resumed session's queue, or from before the break.
    pub fn expect_replays(&mut self) {
        for id in self.routes.all_kept() {
            self.routes.get(id).current.iter_mut().for_each(|current| current.needs_replay = true);
        }
    }

    /// The source has sent every current value that is subscribed to. What it did not send no longer exists.
    pub fn audit(&mut self) {
        for id in self.routes.all_kept() {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            let is_watched = topic.owner.is_some();
            match &mut topic.current {
                Some(current) if !current.is_confirmed || (current.needs_replay && is_watched) => {
                    self.dispatch(id, &Message::new(Role::Removal, ""), false)
                }
                Some(current) => current.replay_due &= !is_watched,
                None => {}
            }
        }
        for index in (0..self.targets.len()).filter(|index| self.knows_enough(*index)).collect::<Vec<_>>() {
            self.remove_leftovers(index, true);
        }
    }

    /// Takes on the copies that an earlier run left, apart from those that this run has made again meanwhile.
    pub fn adopt_leftovers(&mut self, index: usize, image: &[Filter]) {
        let target = &mut self.targets[index];
        let routes = self.routes.iter().map(|topic| &topic.routes[index]).filter(|route| route.has_copy);
        let current: HashSet<&str> =
            routes.filter_map(|route| route.address.as_ref().ok()).map(|address| &*address.path).collect();
        let is_ours = target.removes_copies();
        let listed = std::mem::take(&mut target.outlet.tidings.leftovers).into_iter();
        target.leftovers.extend(
            listed.filter(|(path, _)| {
                !current.contains(&**path) && (is_ours || image.iter().any(|all| all.matches(path)))
            }),
        );
    }

    /// Whether demand is known well enough to call a leftover stale. Where a resumed session still feeds it, there is no hurry.
    fn knows_enough(&self, index: usize) -> bool {
        let demand = &self.targets[index].demand;
        demand.is_settled() || (*demand.knowledge() == Knowledge::Provisional && !self.routes.resumed)
    }

    /// Removes the leftovers that no demand accounts for and, once `audited`, those whose value the source has not sent.
    pub fn remove_leftovers(&mut self, index: usize, audited: bool) {
        let judges = self.targets[index].removes_copies() && self.knows_enough(index);
        let target = &mut self.targets[index];
        let is_stale = |path: &Arc<str>, stands_in: &mut bool| match target.demand.may_explain(path) {
            true => audited && !*stands_in,
            false => judges,
        };
        let stale: Vec<_> = target.leftovers.extract_if(is_stale).map(|(path, _)| path).collect();
        for address in stale.into_iter().filter_map(|path| target.address(path).ok()).collect::<Vec<_>>() {
            target.remove_copy(address, self.turn);
        }
    }
}
