//! What must hold: at each write, after each turn, and once all is quiet.

use std::collections::{BTreeMap, BTreeSet};

use topic_relay::engine::Keeping;
use topic_relay::topic::{Action, Condition, Filter, Message};

use crate::history::{Brief, History, Id, expires, id_of, is_equal, is_flawed};
use crate::link::Time;
use crate::relay::Errand;
use crate::setup::{QUEUE, SourceKind, TargetSetup, landing};
use crate::target::Held;
use crate::world::World;

/// Longer than any fault, release delay or expiry lasts.
const CALM: Time = 4000;
/// Longer than the longest that the engine puts anything off.
const LONGEST_CALM: Time = 700_000;

type Verdict = Result<(), String>;

fn require(holds: bool, violation: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(violation()) }
}

fn origin(path: &str) -> String {
    format!("from{}", &path["copy".len()..])
}

/// What one target has been given.
#[derive(Default)]
pub struct Ledger {
    pub index: usize,
    /// The paths that were right when all was last quiet, and have been wanted ever since.
    pub steady: BTreeSet<String>,
    /// What the relay's earlier lives had counted as dropped.
    pub earlier_drops: u64,
    pub listings: usize,
    writes: usize,
    delivered: BTreeMap<String, Vec<Id>>,
    /// These were refused for the time being, so later ones may have overtaken them.
    refused: BTreeSet<Id>,
    excused_below: Id,
}

impl Ledger {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    /// What was skipped may come from the spool after a crash, with all that followed it.
    pub fn note_break(&mut self, setup: &TargetSetup, history: &History) {
        if setup.sheds() {
            self.excused_below = history.next_id();
        }
    }

    /// In the order of their first arrival.
    pub fn delivered(&self, path: &str) -> &[Id] {
        self.delivered.get(path).map_or(&[], Vec::as_slice)
    }

    pub fn note_refused(&mut self, path: &str, message: &Message) {
        self.refused.extend(id_of(message));
        self.steady.remove(path);
    }

    pub fn judge_write(
        &mut self,
        setup: &TargetSetup,
        path: &str,
        message: &Message,
        held: Option<&Held>,
        history: &mut History,
    ) {
        self.writes += 1;
        let verdict =
            self.judge_change(setup, path, message, held, history).and(self.judge_order(path, message, history));
        if let Err(violation) = verdict {
            history.violate(format!("{violation}: {path} {} on target {}", Brief(message), self.index));
        }
    }

    fn judge_change(
        &self,
        setup: &TargetSetup,
        path: &str,
        message: &Message,
        held: Option<&Held>,
        history: &History,
    ) -> Verdict {
        let published = id_of(message).map(|id| &history.get(id).message);
        let was_event = published.is_some_and(|published| published.action == Action::Event);
        let since = history.touched.get(&origin(path)).map_or(&[][..], Vec::as_slice);
        let is_sound = |id: &Id| {
            let message = id.checked_sub(1).map(|at| &history.published[at].message);
            message.is_some_and(|message| message.action != Action::Delete && !is_flawed(message) && !expires(message))
        };
        // Without a record, an empty listing is taken at its word, or every start on an empty broker would wait.
        let lists_at_once = setup.keeping == Keeping::Retained && setup.replays_wildcards && setup.replay_lag == 0;
        match (message.action, held) {
            (Action::Set, _) if was_event => require(setup.keeps_last_event, || "an event was retained".into()),
            (Action::Set, Some(Held::Ours(_))) if self.steady.contains(path) && lists_at_once => {
                require(!since.is_empty() || history.hides_replays, || "a copy that was right was written again".into())
            }
            (Action::Delete, Some(Held::Foreign { is_behind_look })) if setup.keeping == Keeping::Retained => {
                require(*is_behind_look, || "somebody else's value was removed".into())
            }
            (Action::Delete, Some(Held::Ours(_))) if self.steady.contains(path) => {
                require(!since.iter().all(is_sound), || "a value that is wanted, and still there, was removed".into())
            }
            _ => Ok(()),
        }
    }

    /// A message may come again, and the source may change the order itself. The relay never does.
    fn judge_order(&mut self, path: &str, message: &Message, history: &History) -> Verdict {
        let Some(id) = id_of(message) else { return Ok(()) };
        let (own, delivered) = (history.get(id), self.delivered.entry(path.into()).or_default());
        if delivered.contains(&id) {
            return Ok(());
        }
        let has_overtaken = |other: &&Id| {
            let later = history.get(**other);
            // The current value is stated afresh for a new subscriber, however many events have passed since.
            let is_comparable = own.message.action == Action::Event || later.message.action != Action::Event;
            **other > id && is_comparable && own.read.zip(later.read).is_some_and(|(own, later)| own.1 < later.0)
        };
        let is_excused = id < self.excused_below || self.refused.contains(&id);
        let overtaker = delivered.iter().find(has_overtaken).copied().filter(|_| !is_excused);
        delivered.push(id);
        require(overtaker.is_none(), || format!("it was overtaken by #{}", overtaker.unwrap_or(0)))
    }

    /// A value that equals one which was delivered may be taken for that one.
    fn has_had(&self, id: Id, history: &History) -> bool {
        let own = history.get(id);
        let stands_for = |other: &Id| {
            *other == id || (own.message.action == Action::Set && is_equal(&own.message, &history.get(*other).message))
        };
        self.delivered.get(&landing(&own.path)).is_some_and(|delivered| delivered.iter().any(stands_for))
    }
}

impl World {
    pub fn check_memory(&mut self) {
        let (Some(relay), bounds) = (&self.relay, self.setup.bounds) else { return };
        let engine = &relay.engine;
        // An event that no target keeps leaves nothing behind but its route.
        let entry_bytes = 256;
        let has_bounded_mirror = engine.targets().iter().zip(&self.setup.targets).all(|(target, setup)| {
            let events = if setup.keeps_last_event || setup.keeping == Keeping::Owned { bounds.kept_events } else { 0 };
            target.mirror_bytes() <= (self.setup.topics.len() + events) * entry_bytes
        });
        let is_bounded = engine.routes().count() <= bounds.routes
            && engine.value_bytes() <= bounds.value_bytes
            && engine.doubt_count() <= self.setup.topics.len();
        if !is_bounded || !has_bounded_mirror {
            self.history.violate("memory has grown past its bounds".into());
        }
    }

    fn has_violation(&self) -> Verdict {
        self.history.violation.clone().map_or(Ok(()), Err)
    }

    fn is_quiet(&self) -> bool {
        let is_steady = |relay: &crate::relay::Relay| {
            let mut backlogs = relay.engine.targets().iter().map(|target| target.backlog());
            let is_empty = backlogs.all(|backlog| backlog.pending() == 0 && backlog.disk_failure().is_none());
            is_empty && relay.errand.is_none() && relay.watchers.iter().all(|watcher| watcher.due.is_none())
        };
        let has_written = self.disks.both().iter().all(|disk| disk.due().is_none());
        self.relay.as_ref().is_some_and(is_steady) && has_written && self.targets.iter().all(|target| target.is_idle())
    }

    /// Lets time pass until `check` holds with nothing on its way.
    fn settle(&mut self, check: impl Fn(&Self) -> Verdict) -> Verdict {
        self.history.note(format_args!("== calm"));
        if let Some(relay) = &mut self.relay {
            relay.fuse = None;
        }
        let began = self.now();
        loop {
            self.run_for(CALM + (self.now() - began) / 2);
            self.has_violation()?;
            let verdict =
                require(self.is_quiet(), || "the relay never comes to rest".into()).and_then(|()| check(self));
            if verdict.is_ok() || self.now() - began > LONGEST_CALM {
                return verdict;
            }
        }
    }

    /// Waits until every rule holds, and takes note of the copies that nothing should disturb from now on.
    pub fn calm(&mut self) -> Verdict {
        self.settle(|world| {
            let engine = &world.relay.as_ref().unwrap().engine;
            let is_done = world.source.is_idle() && engine.is_at_rest();
            require(is_done, || "the relay never stops asking".into())?;
            for index in 0..world.targets.len() {
                world.check_copies(index)?;
                world.check_deliveries(index)?;
            }
            world.check_subscriptions()
        })?;
        self.history.touched.clear();
        self.history.hides_replays = self.setup.source.replay_lag > 200;
        for index in 0..self.targets.len() {
            let is_steady = |source: &&String| {
                let path = landing(source);
                let has_copy = matches!(self.targets[index].get(&path), Some(Held::Ours(_)))
                    && !self.is_out_of_sight(index, &path);
                has_copy
                    && self.is_wanted(index, source)
                    && self.source.value(source).is_some_and(|value| !is_flawed(value))
            };
            let steady = self.setup.topics.iter().filter(is_steady).map(|source| landing(source)).collect();
            let target = &mut self.targets[index];
            target.ledger.steady = if target.setup.sheds() { BTreeSet::new() } else { steady };
        }
        for published in self.history.published.iter_mut().filter(|published| published.is_acknowledged) {
            published.owed_to.clear();
        }
        Ok(())
    }

    /// Whether the source can be made to give this topic's value, given what the target's clients have asked for.
    fn is_obtainable(&self, index: usize, path: &str) -> bool {
        let source = &self.setup.source;
        let replays_all = source.replays_wildcards && self.setup.topics.len() < QUEUE.length / 2;
        source.kind != SourceKind::Mqtt || replays_all || self.demand[index].contains(&Filter::exact(path))
    }

    /// A copy that the relay has lost track of cannot be found where no listing reaches it, nor a loss that leaves no sign.
    fn is_out_of_sight(&self, index: usize, path: &str) -> bool {
        let target = &self.targets[index];
        let is_unlistable = !target.setup.replays_wildcards || target.held.len() >= QUEUE.length;
        (is_unlistable && target.unlisted.contains(path))
            || target.rolled_back.contains(path)
            || self.source.unnoticeable.contains(&origin(path))
    }

    fn check_copies(&self, index: usize) -> Verdict {
        let target = &self.targets[index];
        let paths = self.setup.topics.iter().map(|topic| landing(topic)).chain(target.held.keys().cloned());
        for path in paths.filter(|path| target.setup.keeping.has_values() && !self.is_out_of_sight(index, path)) {
            self.check_copy(index, &path).map_err(|violation| format!("{violation}: {path} on target {index}"))?;
        }
        Ok(())
    }

    fn check_copy(&self, index: usize, path: &str) -> Verdict {
        let (target, source) = (&self.targets[index], origin(path));
        let (is_wanted, value) = (self.is_wanted(index, &source), self.source.value(&source));
        let is_owed = is_wanted && value.is_some_and(|value| !is_flawed(value));
        let copy = match target.get(path) {
            Some(Held::Foreign { .. }) => return Ok(()),
            Some(Held::Ours(copy)) => copy,
            None => {
                let was_right = target.ledger.steady.contains(path) && !self.history.touched.contains_key(&source);
                let is_due = is_owed && (self.is_obtainable(index, path) || was_right);
                return require(!is_due, || "a wanted value is missing".into());
            }
        };
        let was_event = id_of(copy).is_some_and(|id| self.history.get(id).message.action == Action::Event);
        if !is_wanted {
            require(!target.setup.ends_with_demand, || "a copy has outlasted its demand".into())?;
            let is_marked = copy.is_stale || target.setup.keeping != Keeping::Owned;
            require(is_marked, || "a copy that is no longer followed is not marked as stale".into())
        } else if was_event {
            let hides_value = is_owed && self.is_obtainable(index, path) && copy.condition == Condition::StandIn;
            require(!hides_value, || "an event stands in for a value".into())
        } else {
            let is_current = is_owed && value.is_some_and(|value| is_equal(value, copy));
            require(is_current, || format!("the copy {} is not the source's value", Brief(copy)))?;
            require(!copy.is_stale, || "a current value is marked as stale".into())
        }
    }

    /// What was acknowledged has been delivered, stored or counted.
    fn check_deliveries(&self, index: usize) -> Verdict {
        let (target, relay) = (&self.targets[index], self.relay.as_ref().unwrap());
        let (mut uncounted, losses) = (0, self.earlier_losses + relay.engine.losses.messages);
        for (published, id) in self.history.published.iter().zip(1..) {
            let message = &published.message;
            let is_owed = published.is_acknowledged && published.owed_to.contains(&index);
            // A removal shows in the copies. So does a value that a newer one has replaced before it was fetched.
            let may_be_replaced = message.action == Action::Set && self.setup.source.kind == SourceKind::Bucket;
            if !is_owed
                || message.action == Action::Delete
                || may_be_replaced
                || target.ledger.has_had(id, &self.history)
            {
                continue;
            }
            if is_flawed(message) && self.disks.store.holds("aside/", &message.payload) {
                continue;
            }
            let may_drop = expires(message) || target.setup.sheds();
            require(may_drop, || format!("#{id} was acknowledged, and is lost to target {index}"))?;
            uncounted += 1;
        }
        let counted = target.ledger.earlier_drops + relay.drops(index);
        require(uncounted <= counted || target.setup.sheds(), || format!("target {index} has not counted a drop"))?;
        require(!self.source.has_wasted || self.source.has_overflowed, || {
            "a message that the source could have sent again was given up".into()
        })?;
        require(self.source.abandoned <= losses, || {
            "a message that never came was acknowledged, and not counted".into()
        })
    }

    fn check_subscriptions(&self) -> Verdict {
        let left = self.source.subscriptions();
        let is_unwanted = self.demand.iter().all(Vec::is_empty);
        require(!is_unwanted || left.is_empty(), || format!("{left:?} is left at the source"))?;
        let looks = self.targets.iter().flat_map(|target| target.looks()).collect::<Vec<_>>();
        require(looks.is_empty(), || format!("{looks:?} is left at a target"))
    }

    /// While the source is away, no copy on a topic-relay server passes for current.
    pub fn check_outage(&mut self) -> Verdict {
        self.cut_source();
        self.source.down_until = Time::MAX;
        self.settle(|world| {
            let marking = world.targets.iter().filter(|target| target.setup.keeping == Keeping::Owned);
            let mut copies = marking.flat_map(|target| target.held.keys().map(move |path| (path, target.get(path))));
            let fresh = copies.find(|(_, held)| matches!(held, Some(Held::Ours(copy)) if !copy.is_stale));
            require(fresh.is_none(), || format!("{} passes for current while the source is away", fresh.unwrap().0))
        })?;
        self.source.down_until = 0;
        Ok(())
    }

    /// A break in which nothing changes costs no write, and with a record no listing.
    pub fn check_quiet_break(&mut self) -> Verdict {
        let count = |world: &Self| -> Vec<_> {
            world.targets.iter().map(|target| (target.ledger.writes, target.ledger.listings)).collect()
        };
        let is_plain = |target: &crate::target::Target| {
            let is_steady = |path: &String| target.ledger.steady.contains(path);
            let has_copies = !target.held.is_empty() && target.held.keys().all(is_steady);
            target.setup.keeping == Keeping::Retained
                && has_copies
                && target.held.len() == self.setup.topics.len()
                && !self.history.hides_replays
        };
        let (before, plain): (_, Vec<_>) = (count(self), self.targets.iter().map(is_plain).collect());
        self.history.note(format_args!("== a quiet break"));
        match self.random.usize(..3) {
            0 => self.cut_source(),
            1 => self.cut_target(0),
            _ => self.begin(Errand::Stop),
        }
        self.calm()?;
        let mut counts = before.into_iter().zip(count(self)).zip(plain);
        require(counts.all(|((before, after), is_plain)| !is_plain || before == after), || {
            "a break in which nothing changed has cost a write or a listing".into()
        })
    }

    /// The relay's own requests do not overflow the source's queue.
    pub fn check_pace(&mut self) -> Verdict {
        let is_exact = self.demand.iter().flatten().all(|filter| filter.as_path().is_some());
        let (before, is_plain) = (self.source.dropped, is_exact && self.setup.source.replay_lag == 0);
        self.history.note(format_args!("== a subscription to each topic"));
        self.subscribe_to_each(0);
        self.calm()?;
        require(!is_plain || self.source.dropped == before, || "the relay's requests have overflowed the source".into())
    }
}
