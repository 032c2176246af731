//! The set of services, moved toward what the plan, the pauses and the cluster ask for.

mod inquiry;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::task::{self, Command, Stop};
use super::{Claim, ClusterLease, Lease, LeaseRequest, ServiceReport, Shared, State, dormant, forget, queues};
use crate::config::{Plan, ServicePlan};
use crate::connector::{Dial, Endpoint};
use crate::server::Server;
use crate::store::{Disk, Store};
use crate::topic::Selector;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("{0}")]
    NotFound(String),
    /// Not possible in the relay's present state or mode.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Invalid(String),
}

impl ControlError {
    fn no_service(name: &str) -> Self {
        Self::NotFound(format!("there is no service named `{name}`"))
    }
}

/// What a cluster needs to know of one relay's services.
#[derive(Default)]
pub struct Status {
    /// Those in its configuration, unless it is stopping.
    pub offers: BTreeSet<String>,
    /// Those that are assigned here, or have not finished stopping.
    pub running: BTreeSet<String>,
    /// Those with a spool here, which should not be moved to even out the load.
    pub pinned: BTreeSet<String>,
    /// Those that have been paused or resumed at run time, against their configuration.
    pub paused: BTreeMap<String, bool>,
}

/// What a cluster has decided.
#[derive(Default)]
pub struct Assignment {
    /// The services that this relay is to run.
    pub own: BTreeSet<String>,
    /// Who runs each service, as far as is known.
    pub holders: BTreeMap<String, String>,
    /// As in [`Status`], for every relay's services.
    pub paused: BTreeMap<String, bool>,
}

struct Running {
    plan: Arc<ServicePlan>,
    commands: mpsc::Sender<Command>,
    task: JoinHandle<ServiceReport>,
    is_stopping: bool,
}

struct Entry {
    plan: Arc<ServicePlan>,
    paused: bool,
    /// Set while the service runs and answers.
    commands: Option<mpsc::Sender<Command>>,
    /// What it said when it last stopped or, before that, what the store held for it.
    last_report: Option<(ServiceReport, Instant)>,
    /// The plan under which it last ran, if its session is at what may be another server.
    former: Option<Arc<ServicePlan>>,
}

#[derive(Default)]
struct DesiredState {
    entries: BTreeMap<String, Entry>,
    /// `None` outside a cluster.
    assignment: Option<Assignment>,
    /// Why the cluster could not move a service now.
    cluster_trouble: Option<String>,
    closing: bool,
}

pub struct Relay {
    /// Something has happened that a cluster's membership should show before its next heartbeat.
    pub membership_due: Notify,
    shared: Arc<Shared>,
    is_static: bool,
    desired: Mutex<DesiredState>,
    /// Locked before `desired`.
    running: Mutex<BTreeMap<String, Running>>,
}

impl DesiredState {
    fn is_assigned(&self, name: &str) -> bool {
        self.assignment.as_ref().is_none_or(|assignment| assignment.own.contains(name))
    }

    /// How to stop a running service, if it must stop.
    fn verdict(&self, running: &ServicePlan) -> Option<Stop> {
        let entry = self.entries.get(&running.name);
        // In a cluster the session at the source is not this relay's alone, so it is left to expire.
        let stop = |hands_over, forgets: bool| Stop {
            next: entry.map(|entry| entry.plan.clone()),
            hands_over,
            forgets_session: forgets && self.assignment.is_none(),
        };
        let Some(entry) = entry else { return Some(stop(false, true)) };
        if entry.paused {
            Some(stop(false, running.targets.iter().all(|target| target.on_demand.is_some())))
        } else if self.assignment.is_some() && (self.closing || !self.is_assigned(&running.name)) {
            Some(stop(true, false))
        } else if !entry.plan.may_resume(running) {
            Some(stop(false, true))
        } else {
            (self.closing || !entry.plan.has_same_intake(running)).then(|| stop(false, false))
        }
    }

    /// Why a service is not running here, if it is not meant to be.
    fn absence(&self, entry: &Entry) -> Option<(State, String)> {
        let name = &entry.plan.name;
        match self
            .assignment
            .as_ref()
            .filter(|_| !self.is_assigned(name))
            .map(|assignment| assignment.holders.get(name))
        {
            Some(Some(holder)) => Some((State::Standby, format!("the service runs on relay {holder}"))),
            Some(None) => Some((State::Down, "no relay of the cluster is known to run the service".into())),
            None => entry.paused.then(|| (State::Paused, "the service is paused".into())),
        }
    }
}

impl Relay {
    pub async fn start(plan: &Plan, embedded: Option<Server>, store: Store) -> Result<Arc<Self>, String> {
        let shared = Shared::new(plan, Claim::establish(plan)?, embedded, store);
        let desired = Mutex::new(DesiredState {
            assignment: plan.cluster.as_ref().map(|_| Default::default()),
            ..DesiredState::default()
        });
        let relay = Arc::new(Self {
            membership_due: Notify::new(),
            shared: Arc::new(shared),
            is_static: plan.is_static,
            desired,
            running: Mutex::default(),
        });
        relay.apply(&plan.services).await;
        Ok(relay)
    }

    /// Services that are the same as before are not touched.
    pub async fn apply(&self, services: &[Arc<ServicePlan>]) {
        let removed = {
            let entries = &mut self.desired.lock().entries;
            let mut old = std::mem::take(entries);
            for plan in services {
                let mut entry = old.remove(&plan.name).unwrap_or(Entry {
                    plan: plan.clone(),
                    paused: plan.paused,
                    commands: None,
                    last_report: None,
                    former: None,
                });
                if entry.plan.has_session()
                    && !plan.source.is_same_server(&entry.plan.source)
                    && plan.may_resume(&entry.plan)
                {
                    entry.former.get_or_insert(entry.plan.clone());
                }
                // A pause made at run time outlasts a reload, unless the file's `state` has changed.
                if entry.plan.paused != plan.paused {
                    entry.paused = plan.paused;
                }
                entries.insert(plan.name.clone(), Entry { plan: plan.clone(), ..entry });
            }
            old
        };
        self.settle().await;
        let paused = removed.values().filter(|entry| entry.paused && !self.shared.is_clustered);
        join_all(paused.map(|entry| forget::clear_up(&self.shared, &entry.plan))).await;
        for plan in self.dormant(|entry| entry.last_report.is_none()) {
            let report = dormant::report(&self.shared.store, &plan).await;
            self.desired
                .lock()
                .entries
                .entry(plan.name.clone())
                .and_modify(|entry| _ = entry.last_report.get_or_insert((report, Instant::now())));
        }
        for (queue, _) in self
            .shared
            .store
            .catalogs(queues::BACKLOGS)
            .await
            .unwrap_or_default()
            .into_iter()
            .filter(|(_, catalog)| !catalog.records.is_empty())
        {
            let known = |service: &Arc<ServicePlan>| {
                service.targets.iter().any(|target| queue == queues::backlog(&service.name, &target.name))
            };
            if !services.iter().any(known) {
                warn!(
                    "{} holds undelivered messages in `{queue}`; they are kept until a service and target of those names return",
                    self.shared.store.directory().display()
                );
            }
        }
    }

    fn dormant(&self, test: impl Fn(&Entry) -> bool) -> Vec<Arc<ServicePlan>> {
        let entries = &self.desired.lock().entries;
        entries
            .values()
            .filter(|entry| entry.commands.is_none() && test(entry))
            .map(|entry| entry.plan.clone())
            .collect()
    }

    pub async fn set_paused(&self, name: &str, paused: bool) -> Result<(), ControlError> {
        {
            let mut desired = self.desired.lock();
            let absence = desired.entries.get(name).and_then(|entry| desired.absence(entry));
            let is_assigned = desired.is_assigned(name);
            let entry = desired.entries.get_mut(name).ok_or_else(|| ControlError::no_service(name))?;
            match absence {
                _ if self.is_static => {
                    return Err(ControlError::Conflict(
                        "`global.framework.mode` is STATIC, which forbids changes".into(),
                    ));
                }
                Some((_, elsewhere)) if !is_assigned => {
                    return Err(ControlError::Conflict(format!("{elsewhere}; ask the relay that runs it")));
                }
                _ => entry.paused = paused,
            }
        }
        info!("{name}: {}", if paused { "paused" } else { "resumed" });
        self.membership_due.notify_one();
        self.settle().await;
        Ok(())
    }

    pub async fn shut_down(&self) {
        self.desired.lock().closing = true;
        self.settle().await;
        self.shared.records.close().await;
    }

    /// Expires leases, and restarts what should be running and is not. Call it a few times a second.
    pub async fn maintain(&self) {
        let have_changed = self.shared.leases.lock().take_change();
        if have_changed {
            let senders: Vec<_> =
                self.desired.lock().entries.values().filter_map(|entry| entry.commands.clone()).collect();
            join_all(senders.iter().map(|commands| commands.send(Command::Leases))).await;
        }
        self.reconcile();
    }

    /// Waits until every service that must stop has done so.
    async fn settle(&self) {
        while self.reconcile() {
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Never waits, so that one service's slow stop holds up no other. Returns whether a change is still under way.
    fn reconcile(&self) -> bool {
        let (mut running, mut desired) = (self.running.lock(), self.desired.lock());
        for (name, service) in running.extract_if(.., |_, service| service.task.is_finished()) {
            let failed = |failure: &_| error!("{name}: the service failed, and is started again: {failure}");
            let report = service.task.now_or_never().and_then(|outcome| outcome.inspect_err(failed).ok());
            desired.entries.entry(name).and_modify(|entry| {
                entry.commands = None;
                entry.last_report = report.map(|report| (report, Instant::now()));
            });
        }
        let mut under_way = false;
        for (name, service) in running.iter_mut() {
            let plan = desired
                .entries
                .get(name)
                .map(|entry| entry.plan.clone())
                .filter(|plan| !Arc::ptr_eq(plan, &service.plan));
            match (desired.verdict(&service.plan), plan) {
                _ if service.is_stopping => {}
                (Some(stop), _) => {
                    service.is_stopping = service.commands.try_send(Command::Stop(stop)).is_ok();
                    desired.entries.entry(name.clone()).and_modify(|entry| entry.commands = None);
                }
                (None, Some(plan)) if service.commands.try_send(Command::Retarget(plan.clone())).is_ok() => {
                    service.plan = plan;
                    continue;
                }
                (None, Some(_)) => {}
                (None, None) => continue,
            }
            under_way = true;
        }
        self.start_missing(&mut running, &mut desired);
        under_way
    }

    fn start_missing(&self, running: &mut BTreeMap<String, Running>, desired: &mut DesiredState) {
        let Some(term) = self.shared.cluster_lease.term(Instant::now()).filter(|_| !desired.closing) else { return };
        let is_missing = |(name, entry): &(&String, &Entry)| {
            !entry.paused && desired.is_assigned(name) && !running.contains_key(*name)
        };
        for plan in desired.entries.iter().filter(is_missing).map(|(_, entry)| entry.plan.clone()).collect::<Vec<_>>() {
            let (commands, inbox) = mpsc::channel(64);
            let Some(entry) = desired.entries.get_mut(&plan.name) else { continue };
            entry.commands = Some(commands.clone());
            let former = entry.former.take().filter(|_| !self.shared.is_clustered);
            let task = tokio::spawn(task::run(self.shared.clone(), plan.clone(), former, term, inbox));
            running.insert(plan.name.clone(), Running { plan, commands, task, is_stopping: false });
        }
    }

    /// Returns the services that the lease concerns, and how long it lasts.
    pub async fn put_lease(&self, name: &str, request: LeaseRequest) -> Result<(Vec<String>, Duration), ControlError> {
        let lease = Lease {
            selector: Selector::from_typed(&request.selector).map_err(ControlError::Invalid)?,
            service: request.service,
            target: request.target,
        };
        let concerns = |entry: &&Entry| entry.plan.targets.iter().any(|target| lease.concerns(&entry.plan, target));
        let services: Vec<String> =
            self.desired.lock().entries.values().filter(concerns).map(|entry| entry.plan.name.clone()).collect();
        if services.is_empty() {
            return Err(ControlError::Invalid("no on-demand service has this selector in its trigger branch; check `selector`, `service` and `target`".into()));
        }
        let ttl = self.shared.leases.lock().put(name, lease, request.ttl_ms).map_err(ControlError::Invalid)?;
        self.maintain().await;
        Ok((services, ttl))
    }

    pub async fn remove_lease(&self, name: &str) -> Result<(), ControlError> {
        let found = self.shared.leases.lock().remove(name);
        self.maintain().await;
        found.then_some(()).ok_or_else(|| ControlError::NotFound(format!("there is no lease named `{name}`")))
    }

    /// Each lease with its name and the time that it has left.
    pub fn leases(&self) -> Vec<(String, Arc<Lease>, Duration)> {
        self.shared
            .leases
            .lock()
            .list()
            .map(|(name, (lease, expires))| (name.clone(), lease.clone(), *expires - Instant::now()))
            .collect()
    }

    pub fn dial(&self, endpoint: &Arc<Endpoint>, user: &str) -> Dial {
        self.shared.dial(endpoint, user.into())
    }

    pub fn cluster_lease(&self) -> &ClusterLease {
        &self.shared.cluster_lease
    }

    pub fn status(&self) -> Status {
        let (running, desired) = (self.running.lock(), self.desired.lock());
        let overridden = desired.entries.iter().filter(|(_, entry)| entry.paused != entry.plan.paused);
        Status {
            offers: desired.entries.keys().filter(|_| !desired.closing).cloned().collect(),
            running: running.keys().chain(desired.assignment.iter().flat_map(|now| &now.own)).cloned().collect(),
            pinned: desired.entries.keys().filter(|name| self.shared.spooling.contains(*name)).cloned().collect(),
            paused: overridden.map(|(name, entry)| (name.clone(), entry.paused)).collect(),
        }
    }

    /// Takes effect at the next [`Self::maintain`].
    pub fn assign(&self, assignment: Assignment) {
        let desired = &mut *self.desired.lock();
        let before = desired.assignment.take().unwrap_or_default().own;
        for (verb, names) in [("takes on", &assignment.own - &before), ("gives up", &before - &assignment.own)] {
            if !names.is_empty() {
                info!("cluster: this relay {verb} {}", Vec::from_iter(names).join(", "));
            }
        }
        for name in assignment.own.difference(&before) {
            if let Some(entry) = desired.entries.get_mut(name) {
                entry.paused = assignment.paused.get(name).copied().unwrap_or(entry.plan.paused);
            }
        }
        desired.assignment = Some(assignment);
    }

    pub fn set_cluster_trouble(&self, trouble: Option<String>) {
        self.desired.lock().cluster_trouble = trouble;
    }
}
