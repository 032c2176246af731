//! Finds the copies whose value left the source while nobody was watching, and removes them.

use std::sync::Arc;

use foldhash::HashSet;

use super::Copies;
use crate::connector::Source;
use crate::demand::Knowledge;
use crate::service::routes::Topic;
use crate::service::target::Cue;
use crate::topic::{Filter, Message, Role};

/// How many values are asked for again at a time. Each round in which none is found doubles that, up to the most.
const RECHECKS: usize = 400;
const MOST_RECHECKS: usize = 10_000;

impl Copies<'_> {
    /// Nothing has been watching `region` at the source for a moment. Returns whether any value there is still wanted.
    pub fn doubt(&mut self, region: &Filter) -> bool {
        let mut any = false;
        for id in self.routes.kept_in(region) {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            let is_wanted = topic.routes.iter().any(|route| route.wanted);
            topic.holds_echo &= is_wanted || topic.owner.is_some();
            if let Some(current) = topic.current.as_mut().filter(|_| topic.owner.is_none()) {
                (current.is_confirmed, current.replay_due) = (false, true);
                if is_wanted { any = true } else { topic.current = None }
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

    /// The source has answered every subscription, and the last audit's `rechecked` paths. A value that it has not sent
    /// no longer exists, unless it is worth asking for again. Returns the paths that have been asked for now.
    pub fn audit(&mut self, source: &mut dyn Source, rechecked: &HashSet<Arc<str>>) -> HashSet<Arc<str>> {
        // A source that sent some of them may have dropped the rest again. One that sent none had none to send.
        let has_come =
            |topic: &Topic| topic.current.as_ref().is_some_and(|current| current.is_confirmed && !current.needs_replay);
        let is_conclusive = !rechecked.iter().any(|path| self.routes.by_path(path).is_some_and(has_come));
        let limit = if is_conclusive { (2 * rechecked.len()).clamp(RECHECKS, MOST_RECHECKS) } else { RECHECKS };
        let mut asked = HashSet::default();
        let mut is_gone = |path: &Arc<str>| match () {
            () if is_conclusive && rechecked.contains(path) => true,
            () if asked.len() >= limit || asked.contains(path) => false,
            () => !(source.recheck(path) && asked.insert(path.clone())),
        };
        for id in self.routes.all_kept() {
            let topic = self.routes.judge(id, self.targets, self.subscriptions);
            let is_watched = topic.owner.is_some();
            match &mut topic.current {
                Some(current) if current.is_confirmed && !(current.needs_replay && is_watched) => {
                    current.replay_due &= !is_watched
                }
                Some(_) if !is_watched || is_gone(&topic.path) => self.presume_removed(id),
                _ => {}
            }
        }
        for index in (0..self.targets.len()).filter(|index| self.knows_enough(*index)).collect::<Vec<_>>() {
            self.remove_unwanted_leftovers(index);
            let target = &self.targets[index];
            let values = target.leftovers.iter().filter(|(_, stands_in)| !**stands_in).map(|(path, _)| path);
            let stale = values.filter(|path| match target.source_of(path) {
                Some(origin) if !target.demand.wants(&origin, path) => target.removes_copies(),
                Some(origin) => self.subscriptions.owner(&origin).is_some() && is_gone(&origin),
                None => target.demand.may_explain(path),
            });
            self.remove_leftovers(index, stale.cloned().collect());
        }
        asked
    }

    fn presume_removed(&mut self, id: usize) {
        let (topic, cue) = (self.routes.get(id), Cue { has_value: false, is_news: true });
        topic.current = None;
        for (route, target) in topic.routes.iter_mut().zip(self.targets.iter_mut()) {
            if target.plan.outlasts_source() {
                route.has_copy = false;
            } else {
                target.offer(route, &Message::new(Role::Removal, ""), cue, self.turn);
            }
        }
        self.routes.file(id);
    }

    /// Takes on the copies that the target has listed, apart from those that stand for something at the source.
    pub fn adopt_leftovers(&mut self, index: usize, image: &[Filter]) {
        let target = &mut self.targets[index];
        let live = self.routes.iter().filter(|topic| topic.holds_echo || topic.routes[index].has_copy);
        let live: HashSet<&str> =
            live.filter_map(|topic| topic.routes[index].address.as_ref().ok()).map(|address| &*address.path).collect();
        let is_ours = target.removes_copies();
        let listed = std::mem::take(&mut target.outlet.tidings.leftovers).into_iter();
        let is_in_scope = |path: &str| is_ours || image.iter().any(|all| all.matches(path));
        target.leftovers.extend(listed.filter(|(path, _)| !live.contains(&**path) && is_in_scope(path)));
    }

    /// Removes the leftovers that no demand accounts for, where copies end with their demand.
    pub fn remove_unwanted_leftovers(&mut self, index: usize) {
        let target = &self.targets[index];
        if target.removes_copies() && self.knows_enough(index) {
            let unwanted = target.leftovers.keys().filter(|path| !target.demand.may_explain(path));
            self.remove_leftovers(index, unwanted.cloned().collect());
        }
    }

    /// Whether demand is known well enough to call a leftover stale. Where a resumed session still feeds it, there is no hurry.
    fn knows_enough(&self, index: usize) -> bool {
        let demand = &self.targets[index].demand;
        demand.is_settled() || (*demand.knowledge() == Knowledge::Provisional && !self.routes.resumed)
    }

    fn remove_leftovers(&mut self, index: usize, paths: Vec<Arc<str>>) {
        let target = &mut self.targets[index];
        for path in paths {
            target.leftovers.remove(&path);
            target.address(path).into_iter().for_each(|address| target.remove_copy(address, self.turn));
        }
    }
}
