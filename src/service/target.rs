//! One target of a service: what its subscribers want, and which messages it is given.

use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use tracing::{info, warn};

use super::leases::DEFAULT_TTL;
use super::observers::Observer;
use super::outlet::Outlet;
use super::report::{FIRST_VALUE_BUCKETS, sample};
use super::routes::Route;
use super::{Lease, Shared, TargetReport, Turn};
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::{LinkError, Listener, Writing};
use crate::delivery::{DropReason, Item};
use crate::demand::{Changes, Demand, Feed, Knowledge, WhenUnknown};
use crate::server::Persistence;
use crate::topic::{Address, Filter, Index, Inverse, Message, Pattern, Role};

/// If the watcher still fails when the target has been reachable this long, it is not just the same outage.
const WATCHER_GRACE: Duration = Duration::from_secs(2);
const MAX_TIMED_DEMANDS: usize = 1024;

/// What the service knows of a message that it offers.
#[derive(Clone, Copy)]
pub(super) struct Cue {
    /// The topic has a current value at the source.
    pub has_value: bool,
    /// It is certainly no repeat of a value from before this run.
    pub is_news: bool,
}

pub(super) struct Target {
    pub plan: Arc<TargetPlan>,
    pub demand: Demand,
    pub outlet: Outlet,
    pub label: String,
    pub scope: Vec<Filter>,
    /// Set while it is being taken out of service: until when it may drain.
    pub leaving: Option<Instant>,
    /// Copies from earlier that this run has not written or removed, and whether each only stands in for a value.
    pub leftovers: HashMap<Arc<str>, bool>,
    /// Until its demand is known it takes everything, since messages may be owed to a predecessor's subscribers.
    pub presumes: bool,
    pub watcher_failure: Option<LinkError>,
    /// What an event becomes on a topic that has no current value at the source.
    events_become: Role,
    /// `None` if several source topics may land on one path.
    inverse: Option<Inverse>,
    watching: Option<(Arc<Observer>, Listener)>,
    leased: HashSet<Pattern>,
    /// Leases do not survive a restart, so for a while their holders may still be about to renew them.
    leases_known_at: Option<Instant>,
    crowded: bool,
    /// New demand that has had no value yet.
    unserved: Index<Option<Instant>>,
    first_values: ([u64; FIRST_VALUE_BUCKETS.len() + 1], Duration),
}

impl Target {
    pub async fn open(shared: &Shared, service: &ServicePlan, plan: &TargetPlan) -> Self {
        let (plan, label) = (Arc::new(plan.clone()), format!("{}/{}", service.name, plan.name));
        let source_retains = service.source.kind.capabilities().retains;
        let events_become = match () {
            () if !plan.retains || service.source.kind == plan.endpoint.kind => Role::Event,
            // A mere stand-in would never replace a copy that has outlasted its value.
            () if source_retains && !plan.outlasts_source() => Role::Latest,
            () => Role::Value,
        };
        let sweeps = plan.properties.persistence == Persistence::Service
            || (plan.properties.persistence != Persistence::Session && source_retains && !plan.outlasts_source());
        let (image, lists_leftovers) = (service.image(&plan), sweeps && plan.retains);
        let multiplies = !plan.mapping.is_identity() || service.schema.is_some();
        let writing =
            Writing { queue: plan.queue.clone(), properties: plan.properties, image, lists_leftovers, multiplies };

        let demand = plan.on_demand.clone().map_or_else(
            || service.selector.as_ref().map_or_else(Demand::everything, Demand::always),
            Demand::on_demand,
        );
        let watching =
            plan.on_demand.as_ref().filter(|_| !plan.endpoint.leases_only && plan.queue.is_none()).map(|rules| {
                let observer =
                    shared.observers.observe(shared.dial(&plan.endpoint, label.clone()), rules.trigger.prefix().into());
                let listener = observer.board.listen(rules.trigger.clone());
                (observer, listener)
            });
        let scope = service.scope(&plan);
        let within_scope = || plan.mapping.inverse(scope.first().filter(|_| scope.len() == 1)?);
        let inverse = plan.mapping.inverse(&Filter::branch("")).or_else(within_scope);
        let mut target = Self {
            outlet: Outlet::open(shared, service, plan.clone(), writing).await,
            scope,
            inverse,
            leaving: None,
            leftovers: HashMap::default(),
            presumes: false,
            watcher_failure: None,
            events_become,
            leased: HashSet::default(),
            leases_known_at: None,
            crowded: false,
            unserved: Index::default(),
            first_values: Default::default(),

            watching,
            demand,
            label,
            plan,
        };
        if target.plan.on_demand.is_some() && target.watching.is_none() {
            let (queue, leases_only) =
                (Knowledge::Unknown("a queue has no subscriptions to watch".into()), target.plan.endpoint.leases_only);
            target.leases_known_at = leases_only.then(|| Instant::now() + DEFAULT_TTL);
            target.learn(if leases_only { Knowledge::Provisional } else { queue }, Instant::now());
        }
        target
    }

    /// Takes in the watcher's news, and lets go of what is due.
    pub fn follow_demand(&mut self, cx: &mut Context<'_>, now: Instant) -> Option<Changes> {
        if let Some(news) = self.watching.as_ref().and_then(|(_, listener)| listener.poll(cx)) {
            news.changes.iter().for_each(|(pattern, held)| self.demand.set(Feed::Server, pattern, *held, now));
            if let Some(knowledge) = news.knowledge {
                self.watcher_failure = None;
                self.learn(knowledge, now);
            }
            if let Some(failure) = news.failure {
                if matches!(failure, LinkError::Refused(_))
                    || self.outlet.link.up_for().is_some_and(|time| time > WATCHER_GRACE)
                        && self.watcher_failure.is_some()
                {
                    self.learn(Knowledge::Unknown(format!("the demand watcher does not work: {failure}")), now);
                }
                self.watcher_failure = Some(failure);
            }
        }
        if self.leases_known_at.take_if(|at| *at <= now).is_some() {
            self.learn(Knowledge::Complete, now);
        }
        self.demand.release_due(now);
        let changes = self.demand.take_changes()?;
        if self.demand.is_crowded() && !self.crowded {
            warn!(
                "{}: more topics are wanted than `maxSubscriptions`, so one subscription to the whole branch replaces them",
                self.label
            );
        }
        self.crowded = self.demand.is_crowded();
        if self.unserved.len() >= MAX_TIMED_DEMANDS {
            self.unserved = Index::default();
        }
        for arrived in changes.touched.iter().filter_map(|(_, arrived)| arrived.as_ref()).take(MAX_TIMED_DEMANDS) {
            *self.unserved.entry(arrived) = Some(now);
        }
        Some(changes)
    }

    fn learn(&mut self, knowledge: Knowledge, now: Instant) {
        match (self.demand.knowledge(), &knowledge, &self.plan.on_demand) {
            (old, Knowledge::Unknown(reason), Some(rules)) if *old != knowledge => {
                let action = if rules.when_unknown == WhenUnknown::Stream {
                    "streaming the whole branch"
                } else {
                    "waiting for demand that can be named in"
                };
                warn!("{}: demand is unknown, so {action} `{}/`: {reason}", self.label, rules.trigger.prefix());
            }
            (Knowledge::Unknown(_), Knowledge::Complete, _) => info!("{}: demand is known again", self.label),
            _ => {}
        }
        self.demand.learn(knowledge, now);
    }

    pub fn set_leases(&mut self, service: &ServicePlan, leases: &[Arc<Lease>]) {
        let relevant = leases.iter().filter(|lease| lease.concerns(service, &self.plan));
        let leased: HashSet<Pattern> = relevant.flat_map(|lease| lease.selector.patterns()).cloned().collect();
        let now = Instant::now();
        leased
            .symmetric_difference(&self.leased)
            .for_each(|pattern| self.demand.set(Feed::Lease, pattern, leased.contains(pattern), now));
        self.leased = leased;
    }

    /// Whether copies are removed when demand for them ends, or the service does.
    pub fn removes_copies(&self) -> bool {
        self.plan.endpoint.kind.capabilities().retains && self.plan.properties.persistence == Persistence::Service
    }

    /// The one source path in its scope that lands on `path`, where that can be told.
    pub fn source_of(&self, path: &str) -> Option<Arc<str>> {
        let source = self.inverse.as_ref()?.apply(&Filter::exact(path)).pop()?;
        source.as_path().filter(|source| self.scope.iter().any(|all| all.matches(source))).map(Arc::from)
    }

    /// Whether an equal copy on the target shows that a topic's first value has been delivered before.
    fn may_hold_already(&self) -> bool {
        self.inverse.is_some()
    }

    pub fn observer(&self) -> Option<Arc<Observer>> {
        self.watching.as_ref().map(|(observer, _)| observer.clone())
    }

    /// Stops taking part. Draining and closing are the service's to drive.
    pub fn leave(&mut self, deadline: Instant) {
        (self.leaving, self.watching, self.presumes) = (Some(deadline), None, false);
    }

    /// Gives the target one message of a topic, or counts why not.
    pub fn offer(&mut self, route: &mut Route, message: &Message, cue: Cue, turn: Turn) {
        let address = match &route.address {
            _ if !route.wanted => return self.outlet.backlog.pass_over(None),
            Ok(address) => address,
            Err(reason) => return self.outlet.backlog.pass_over(Some(*reason)),
        };
        let retains = self.plan.retains;
        let role = match message.role {
            Role::Removal if !retains && !self.plan.endpoint.kind.capabilities().topic_properties => {
                route.has_copy = false;
                return self.outlet.backlog.pass_over(None);
            }
            // An empty event must not erase a retained value.
            Role::Event if !cue.has_value && !message.payload.is_empty() => self.events_become,
            Role::Bygone => Role::Event,
            Role::Value | Role::Restore if !retains => Role::Event,
            Role::Value if !route.has_copy && !cue.is_news && self.may_hold_already() => Role::Replay,
            role => role,
        };
        route.has_copy = match message.role {
            Role::Removal => false,
            Role::Event | Role::Bygone => {
                route.has_copy
                    || (self.removes_copies()
                        && (role != Role::Event || self.plan.endpoint.kind.capabilities().topic_properties))
            }
            _ => true,
        };
        // A server that knows a stand-in from a value lets it pass by, and so keeps the old value.
        let passes_by = |stands_in: &bool| {
            role == Role::Latest && !stands_in && self.plan.endpoint.kind.capabilities().topic_properties
        };
        if !self.leftovers.is_empty()
            && role != Role::Event
            && !self.leftovers.get(&address.path).is_some_and(passes_by)
        {
            self.leftovers.remove(&address.path);
        }
        if std::mem::take(&mut route.is_new) && !self.unserved.is_empty() {
            self.time_first_value(&address.path, turn.now);
        }
        let item = Item::new(address.clone(), Message { role, ..message.clone() }, turn.batch, turn.millis);
        let ordinal = self.outlet.backlog.push(item);
        if role != Role::Event {
            route.value_end = ordinal + 1;
        }
    }

    pub fn remove_copy(&mut self, address: Arc<Address>, turn: Turn) {
        self.outlet.backlog.push(Item::new(address, Message::new(Role::Removal, ""), turn.batch, turn.millis));
    }

    pub fn address(&self, path: Arc<str>) -> Result<Arc<Address>, DropReason> {
        let name = self.plan.endpoint.naming().to_name(&path).ok_or(DropReason::InvalidName)?;
        Ok(Arc::new(Address { path, name: name.into_bytes().into_boxed_slice().into() }))
    }

    fn time_first_value(&mut self, path: &str, now: Instant) {
        let served: Vec<Pattern> = self.unserved.matching(path).map(|(pattern, _)| pattern.clone()).collect();
        for waited in served.iter().filter_map(|pattern| self.unserved.remove(pattern)?).map(|since| now - since) {
            self.first_values.0[FIRST_VALUE_BUCKETS.partition_point(|bound| *bound < waited.as_secs_f64())] += 1;
            self.first_values.1 += waited;
        }
    }

    /// Takes in the target's answers. Returns whether more may be ready at once.
    pub fn receive(&mut self, cx: &mut Context<'_>, turn: Turn) -> bool {
        self.outlet.receive(cx, self.watching.as_ref().map(|(observer, _)| &*observer.board), turn)
    }

    /// Sends and saves. With `may_spool`, an acknowledgement that `awaited` says is waiting may rest on the disk.
    pub fn send(&mut self, cx: &mut Context<'_>, awaited: bool, may_spool: bool, turn: Turn) -> bool {
        let more = self.outlet.send(cx, awaited || self.leaving.is_some(), turn);
        let given_up = self.has_given_up(turn.now);
        let backlog = &mut self.outlet.backlog;
        let spooling = || backlog.disk_bytes() > 0 && backlog.pending() > backlog.in_flight();
        let hurry =
            if awaited { may_spool && (given_up || spooling() || backlog.is_overdue(turn.millis)) } else { given_up };
        more | backlog.poll(cx, hurry, turn.millis) | self.outlet.aside.poll(cx, turn.millis)
    }

    /// Whether a leaving target is past hope of draining.
    pub fn has_given_up(&self, now: Instant) -> bool {
        self.leaving.is_some_and(|deadline| now >= deadline || self.outlet.link.error.is_some())
    }

    /// Why the source has to wait for this target.
    pub fn holds_up_source(&self) -> Option<String> {
        let backlog = &self.outlet.backlog;
        (backlog.is_blocking() || self.outlet.aside.is_blocking()).then(|| {
            backlog
                .disk_failure()
                .map_or("its backlog is full".into(), |failure| format!("its backlog cannot grow: {failure}"))
        })
    }

    pub fn report(&self, report: &mut TargetReport, millis: u64) {
        let Outlet { link, backlog, .. } = &self.outlet;
        (report.connected, report.reconnects) = (link.get().is_some(), link.connects.saturating_sub(1));
        let causes: Vec<String> = [self.outlet.blocked(), self.holds_up_source()].into_iter().flatten().collect();
        report.blocked = (!causes.is_empty()).then(|| causes.join("; "));
        (report.counters, report.pending) = (backlog.counters.clone(), backlog.pending());
        (report.memory_bytes, report.disk_bytes) = (backlog.memory_bytes(), backlog.disk_bytes());
        report.oldest_pending_ms = backlog.oldest_at().map_or(0, |at| millis.saturating_sub(at));
        report.wanted_count = self.demand.asked_count();
        report.wanted = sample(self.demand.asked());
        report.demand_unknown =
            if let Knowledge::Unknown(reason) = self.demand.knowledge() { Some(reason.clone()) } else { None };
        (report.first_value_counts, report.first_value_seconds) =
            (self.first_values.0, self.first_values.1.as_secs_f64());
    }
}
