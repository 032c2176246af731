//! Keeps each target's copies true to the source's current values, through changes of demand and broken links.

mod audit;

use std::cell::LazyCell;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::Turn;
use super::routes::{Current, Route, Routes};
use super::target::{Cue, Target};
use crate::demand::Subscriptions;
use crate::topic::{Filter, Message, Pattern, Role};

const CURRENT: Cue = Cue { has_value: true, is_news: false };

pub(super) struct Copies<'a> {
    pub routes: &'a mut Routes,
    pub targets: &'a mut [Target],
    pub subscriptions: &'a Subscriptions,
    /// The source may be sending the values that it held before it was subscribed to.
    pub replaying: bool,
    pub turn: Turn,
}

impl Copies<'_> {
    /// Offers a message to every target. `queued` says that the source kept it from before the present subscription.
    pub fn dispatch(&mut self, id: usize, message: &Message, queued: bool) {
        let topic = self.routes.get(id);
        topic.last_aside.take_if(|_| message.role != Role::Bygone);
        let mut is_replay = false;
        match message.role {
            Role::Value | Role::Restore | Role::Replay | Role::Latest => {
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
            Role::Event | Role::Bygone => {}
        }
        let cue = Cue { has_value: topic.current.is_some(), is_news: queued || !self.replaying };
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
        let mut wide = HashSet::default();
        let regions = touched
            .iter()
            .map(|(region, _)| region)
            .filter(|region| region.as_path().is_some() || wide.insert(*region));
        let arrived =
            LazyCell::new(|| touched.iter().filter_map(|(_, arrived)| arrived.as_ref()).collect::<HashSet<_>>());
        for id in regions.flat_map(|region| self.routes.kept_in(region)).collect::<BTreeSet<_>>() {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            let (route, target) = (&mut topic.routes[index], &mut self.targets[index]);
            let Ok(address) = &route.address else { continue };
            // A server that keeps nothing cannot greet a later subscriber, so the relay does, if nobody else would hear it twice.
            let greets = !target.plan.endpoint.kind.capabilities().retains
                && !target.presumes
                && target.demand.sole_asker(&address.path).is_some_and(|asker| arrived.contains(asker));
            if !route.wanted {
                match std::mem::take(&mut route.has_copy) {
                    true if target.removes_copies() => target.remove_copy(address.clone(), self.turn),
                    true if target.plan.outlasts_source() => {}
                    // It stays, so it must be checked against the source when it is next wanted.
                    true if target.plan.retains && target.source_of(&address.path).is_some() => {
                        _ = target.leftovers.insert(address.path.clone(), false)
                    }
                    _ => {}
                }
            } else if let Some(current) =
                topic.current.as_ref().filter(|current| current.is_confirmed && (!route.has_copy || greets))
            {
                target.offer(route, &current.message, CURRENT, self.turn);
            }
            self.routes.file(id);
        }
    }

    /// A target may have lost the values that it was given below `ordinal`, so it gets those that are current again.
    pub fn restore(&mut self, index: usize, ordinal: u64) {
        // Where several topics land on one path, only the last to write there counts.
        let mut writers = HashMap::default();
        for id in self.routes.all_kept().into_iter().filter(|_| self.targets[index].plan.retains) {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            if let route @ Route { address: Ok(address), wanted: true, has_copy: true, .. } = &topic.routes[index] {
                let writer = (route.value_end, topic.last_at, id);
                writers.entry(address.path.clone()).and_modify(|last| *last = writer.max(*last)).or_insert(writer);
            }
        }
        for (.., id) in writers.into_values().filter(|(end, ..)| *end <= ordinal).collect::<BTreeSet<_>>() {
            let topic = self.routes.get(id);
            if let Some(current) = &topic.current {
                let message = Message { role: Role::Restore, ..current.message.clone() };
                self.targets[index].offer(&mut topic.routes[index], &message, CURRENT, self.turn);
            }
        }
    }

    /// The topic's value has crossed this relay, so the service that brought it looks after it at both ends.
    pub fn yield_to_echo(&mut self, id: usize) {
        let topic = self.routes.get(id);
        topic.current = None;
        for (route, target) in topic.routes.iter_mut().zip(self.targets.iter_mut()) {
            route.has_copy = false;
            route.address.iter().for_each(|address| _ = target.leftovers.remove(&address.path));
        }
    }
}
