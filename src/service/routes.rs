//! What is known of each source topic, so that names, mappings and selectors are worked out once a topic.
//!
//! A topic with a current value or a copy is *kept*. The others are only a cache, which is emptied when it is full.

use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::target::Target;
use crate::delivery::DropReason;
use crate::demand::{Subscriptions, Tag};
use crate::topic::{Address, Filter, Message, Naming, Table};

const MAX_CACHED: usize = 1 << 17;

pub(super) struct Topic {
    pub path: Arc<str>,
    /// The tag of the subscription whose copies count, if a confirmed one covers the topic.
    pub owner: Option<Tag>,
    /// One for each target, in their order.
    pub routes: Box<[Route]>,
    pub current: Option<Box<Current>>,
    /// When its last message arrived, in milliseconds since 1970.
    pub last_at: u64,
    /// The service's set-aside entry that holds its latest message, if one does.
    pub last_aside: Option<NonZeroU64>,
    /// Its last message had crossed this relay before.
    pub was_echo: bool,
    /// So had its current value, which is therefore another service's to look after.
    pub holds_echo: bool,
    generation: u64,
    is_kept: bool,
}

pub(super) struct Route {
    pub address: Result<Arc<Address>, DropReason>,
    pub wanted: bool,
    /// The target has been given something that is current, or that must be removed in the end.
    pub has_copy: bool,
    /// The backlog holds the copy until its floor has reached this.
    pub value_end: u64,
    /// Nothing has been offered since demand last changed.
    pub is_new: bool,
}

/// The source's current value, for targets that come to want it while the subscription is already open.
pub(super) struct Current {
    pub message: Message,
    /// False while it may have changed unseen, after a break in the subscription.
    pub is_confirmed: bool,
    /// The source is about to send it again, which is no news unless it differs.
    pub replay_due: bool,
    /// It came from the session's queue, which need not hold a later removal. So it stands only if it is sent again.
    pub needs_replay: bool,
}

pub(super) struct Routes {
    naming: Naming,
    topics: Slab<Topic>,
    by_name: HashMap<Arc<[u8]>, usize>,
    kept: Table<Arc<str>, usize>,
    generation: u64,
    /// The source has resumed an earlier run's subscriptions, so a target whose demand is not yet known takes all.
    pub resumed: bool,
}

impl Route {
    pub fn new(source: &Arc<str>, target: &Target) -> Self {
        let path =
            target.plan.mapping.apply(source).map(|path| if *path == **source { source.clone() } else { path.into() });
        Self {
            address: path.ok_or(DropReason::Unmapped).and_then(|path| target.address(path)),
            wanted: false,
            has_copy: false,
            value_end: 0,
            is_new: true,
        }
    }
}

impl Routes {
    pub fn new(naming: Naming) -> Self {
        Self {
            naming,
            topics: Slab::new(),
            by_name: HashMap::default(),
            kept: Table::default(),
            generation: 1,
            resumed: false,
        }
    }

    /// Demand or subscriptions have changed, so each topic must be judged again at its next use.
    pub fn invalidate(&mut self) {
        self.generation += 1;
    }

    /// The topic with this name at the source. `None` if the name is no path.
    pub fn find(&mut self, name: &[u8], targets: &[Target]) -> Option<usize> {
        if let Some(id) = self.by_name.get(name) {
            return Some(*id);
        }
        let path: Arc<str> = self.naming.to_path(name)?.into();
        if self.topics.len() - self.kept.len() >= MAX_CACHED.max(self.kept.len()) {
            self.by_name.retain(|_, id| self.topics[*id].is_kept);
            self.topics.retain(|_, topic| topic.is_kept);
        }
        let routes = targets.iter().map(|target| Route::new(&path, target)).collect();
        let key = if path.as_bytes() == name { path.clone().into() } else { name.into() };
        let id = self.topics.insert(Topic {
            path,
            owner: None,
            routes,
            current: None,
            last_at: 0,
            last_aside: None,
            was_echo: false,
            holds_echo: false,
            generation: 0,
            is_kept: false,
        });
        self.by_name.insert(key, id);
        Some(id)
    }

    /// The topic, with its owner and its routes up to date.
    pub fn judge(&mut self, id: usize, targets: &[Target], subscriptions: &Subscriptions) -> &mut Topic {
        let topic = &mut self.topics[id];
        if topic.generation != self.generation {
            topic.generation = self.generation;
            topic.owner = subscriptions.owner(&topic.path).map(|(_, tag)| tag);
            for (route, target) in topic.routes.iter_mut().zip(targets) {
                let landing = route.address.as_ref().map_or("", |address| &address.path);
                let presumed = || {
                    (self.resumed || target.presumes)
                        && !target.demand.is_settled()
                        && target.scope.iter().any(|all| all.matches(&topic.path))
                };
                (route.wanted, route.is_new) = (target.demand.wants(&topic.path, landing) || presumed(), true);
            }
        }
        topic
    }

    pub fn get(&mut self, id: usize) -> &mut Topic {
        &mut self.topics[id]
    }

    /// Call this after changing a topic's value or copies.
    pub fn file(&mut self, id: usize) {
        let topic = &mut self.topics[id];
        let is_kept = topic.current.is_some() || topic.holds_echo || topic.routes.iter().any(|route| route.has_copy);
        match (std::mem::replace(&mut topic.is_kept, is_kept), is_kept) {
            (false, true) => *self.kept.entry(&topic.path).0 = id,
            (true, false) => _ = self.kept.remove(&topic.path),
            _ => {}
        }
    }

    pub fn kept_in(&self, filter: &Filter) -> Vec<usize> {
        // Selecting the whole tree would put the table in order for nothing.
        if *filter == Filter::branch("") {
            self.all_kept()
        } else {
            self.kept.select(filter).map(|(_, id)| *id).collect()
        }
    }

    pub fn all_kept(&self) -> Vec<usize> {
        self.kept.iter().map(|(_, id)| *id).collect()
    }

    pub fn by_path(&self, path: &str) -> Option<&Topic> {
        self.by_name.get(self.naming.to_name(path)?.as_bytes()).map(|id| &self.topics[*id])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Topic> {
        self.topics.iter().map(|(_, topic)| topic)
    }

    /// The targets have changed. `earlier` gives each one's former position, or that of its predecessor.
    pub fn retarget(&mut self, targets: &[Target], earlier: &[Option<usize>]) {
        for (_, topic) in &mut self.topics {
            let mut old: Vec<Option<Route>> = std::mem::take(&mut topic.routes).into_iter().map(Some).collect();
            let route = |(target, earlier): (&Target, &Option<usize>)| {
                match earlier.and_then(|at| old[at].take()) {
                    // A successor has a backlog of its own.
                    Some(route) if target.presumes => Route { value_end: 0, ..route },
                    Some(route) => route,
                    None => Route::new(&topic.path, target),
                }
            };
            topic.routes = targets.iter().zip(earlier).map(route).collect();
        }
        self.all_kept().into_iter().for_each(|id| self.file(id));
        self.invalidate();
    }
}
