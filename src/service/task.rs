//! A service's life: its loop, the commands that it takes, swapping targets, and stopping.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Sleep, sleep, timeout};
use tracing::{error, warn};

use super::flow::Flow;
use super::tables::Tables;
use super::target::Target;
use super::{AsideAction, AsideOutcome, Explanation, Lease, ServiceReport, Shared, Turn, health, why};
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::Reading;
use crate::delivery::Backlog;
use crate::topic::Filter;

const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How long targets get to confirm what is pending before the rest is spooled: at a stop, and when one is swapped.
const STOP_DRAIN: Duration = Duration::from_secs(5);
const SWAP_DRAIN: Duration = Duration::from_secs(1);
const GOODBYE: Duration = Duration::from_millis(250);

pub(super) enum Command {
    Report(oneshot::Sender<ServiceReport>),
    Why(String, oneshot::Sender<Vec<Explanation>>),
    Aside {
        action: AsideAction,
        target: Option<String>,
        id: Option<u64>,
        answer: oneshot::Sender<Vec<AsideOutcome>>,
    },
    Leases(Arc<[Arc<Lease>]>),
    /// The same source, with other targets.
    Retarget(Arc<ServicePlan>),
    Stop(Stop),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    /// It will be back, so the source keeps its session.
    Suspend,
    /// Another relay carries on at once, so the copies stay too.
    HandOver,
    /// The source drops what it keeps for this service.
    Forget,
}

struct Task {
    flow: Flow,
    commands: mpsc::Receiver<Command>,
    leases: Arc<[Arc<Lease>]>,
    timer: Pin<Box<Sleep>>,
    term: u64,
    last_error: Option<String>,
}

/// Why the loop has paused.
enum Break {
    Retarget(Arc<ServicePlan>),
    Stop(Stop),
    /// The leaving targets are done.
    Drained,
    /// The cluster lease has lapsed, and nothing more may be written.
    Deposed,
}

/// Returns the service's last report.
pub(super) async fn run(
    shared: Arc<Shared>,
    plan: Arc<ServicePlan>,
    leases: Arc<[Arc<Lease>]>,
    term: u64,
    commands: mpsc::Receiver<Command>,
) -> ServiceReport {
    let flow = Flow::open(shared, plan.clone()).await;
    let mut task = Task { flow, commands, leases, timer: Box::pin(sleep(Duration::ZERO)), term, last_error: None };
    let mut reason = Break::Retarget(plan);
    loop {
        reason = match reason {
            Break::Retarget(plan) => task.retarget(plan).await,
            Break::Drained => task.drive().await,
            Break::Stop(stop) => break task.stop(stop).await,
            Break::Deposed => {
                break warn!("{}: standing down, since this relay's cluster lease has lapsed", task.flow.plan.name);
            }
        };
    }
    task.report()
}

impl Task {
    async fn drive(&mut self) -> Break {
        loop {
            match poll_fn(|cx| self.poll(cx)).await {
                Some(reason) => return reason,
                // This also lets the runtime look at the sockets again.
                None => tokio::task::yield_now().await,
            }
        }
    }

    /// `None` if there is more to do at once.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Break>> {
        let turn = self.flow.begin_turn();
        if self.flow.shared.tenure.term(turn.now) != Some(self.term) {
            return Poll::Ready(Some(Break::Deposed));
        }
        let leaving = self.flow.targets.iter().any(|target| target.leaving.is_some());
        while !leaving && let Poll::Ready(command) = self.commands.poll_recv(cx) {
            if let Some(reason) = self.obey(command.unwrap_or(Command::Stop(Stop::Suspend))) {
                return Poll::Ready(Some(reason));
            }
        }
        let ticked = self.timer.is_elapsed();
        if ticked {
            self.flow.tick(turn);
            self.last_error = health::troubles(&self.flow)
                .into_iter()
                .next()
                .filter(|trouble| !trouble.ends_with("connecting"))
                .or(self.last_error.take());
        }
        let more = self.flow.turn(cx, turn);
        if leaving && self.has_drained(turn) {
            return Poll::Ready(Some(Break::Drained));
        }
        let releases = self.flow.targets.iter().filter_map(|target| target.demand.next_release());
        let due =
            releases.fold(turn.now + if self.flow.is_busy() { BUSY_TICK } else { IDLE_TICK }, Instant::min).into();
        if ticked || due < self.timer.deadline() {
            self.timer.as_mut().reset(due);
        }
        if self.timer.poll_unpin(cx).is_ready() || more { Poll::Ready(None) } else { Poll::Pending }
    }

    fn obey(&mut self, command: Command) -> Option<Break> {
        match command {
            Command::Report(answer) => drop(answer.send(self.report())),
            Command::Why(topic, answer) => drop(answer.send(why::explain(&self.flow, &topic))),
            Command::Aside { action, target, id, answer } => {
                drop(answer.send(self.act_on_aside(action, target.as_deref(), id)))
            }
            Command::Leases(leases) => {
                self.flow.targets.iter_mut().for_each(|target| target.set_leases(&self.flow.plan, &leases));
                self.leases = leases;
            }
            Command::Retarget(plan) => return Some(Break::Retarget(plan)),
            Command::Stop(stop) => return Some(Break::Stop(stop)),
        }
        None
    }

    fn report(&self) -> ServiceReport {
        let report = health::report(&self.flow);
        ServiceReport { last_error: report.reasons.first().or(self.last_error.as_ref()).cloned(), ..report }
    }

    fn act_on_aside(&mut self, action: AsideAction, only: Option<&str>, id: Option<u64>) -> Vec<AsideOutcome> {
        let Flow { plan, targets, aside, .. } = &mut self.flow;
        let asides = targets
            .iter_mut()
            .map(|target| (Some(target.plan.name.clone()), &mut target.outlet.aside))
            .chain([(None, aside)]);
        let mut outcomes = Vec::new();
        for (target, aside) in asides {
            let listed =
                aside.list().map(|entry| AsideOutcome { service: plan.name.clone(), target: target.clone(), entry });
            for outcome in listed.filter(|outcome| outcome.is_chosen(only, id)).collect::<Vec<_>>() {
                match action {
                    AsideAction::List => {}
                    AsideAction::Resend => aside.resend(outcome.entry.id),
                    AsideAction::Discard => aside.discard(outcome.entry.id),
                }
                outcomes.push(outcome);
            }
        }
        outcomes
    }

    fn has_drained(&self, turn: Turn) -> bool {
        let flow = &self.flow;
        // What is neither acknowledged nor allowed on this relay's disk is left for the source to send again.
        let left_to_source = flow.awaits_acknowledgement() && !flow.shared.acknowledge_from_disk;
        let is_done = |target: &Target| {
            let backlog = &target.outlet.backlog;
            let given_up = target.has_given_up(turn.now);
            (backlog.pending() == 0 || given_up)
                && (backlog.is_at_rest() || (given_up && left_to_source))
                && target.outlet.aside.is_at_rest()
        };
        let intake_done =
            || flow.aside.is_at_rest() && flow.tables.iter().flat_map(Tables::backlogs).all(Backlog::is_at_rest);
        flow.targets.iter().filter(|target| target.leaving.is_some()).all(is_done) && (!flow.closing || intake_done())
    }

    /// Drains and closes the targets for which `leaves` holds. They stay in the list, for the caller to remove.
    async fn retire(
        &mut self,
        leaves: impl Fn(&Target) -> bool,
        drain: Duration,
        keeps_copies: impl Fn(&Target) -> bool,
    ) -> Break {
        let leaving: Vec<usize> =
            (0..self.flow.targets.len()).filter(|index| leaves(&self.flow.targets[*index])).collect();
        if leaving.is_empty() {
            return Break::Drained;
        }
        poll_fn(|cx| {
            let turn = self.flow.begin_turn();
            for &index in &leaving {
                self.flow.targets[index].leave(turn.now + drain);
                let keeps_copies = keeps_copies(&self.flow.targets[index]);
                self.flow.targets[index].demand.clear();
                self.flow.tend(cx, index, turn);
                if !keeps_copies {
                    self.flow.copies(turn).reconcile(index, &[(Filter::branch(""), None)]);
                }
            }
            Poll::Ready(())
        })
        .await;
        if let Break::Deposed = self.drive().await {
            return Break::Deposed;
        }
        let (mut abandoned, is_resent) = (false, self.flow.awaits_acknowledgement());
        for target in self.flow.targets.iter_mut().filter(|target| target.leaving.is_some()) {
            if target.outlet.backlog.oldest_unsafe().is_some() {
                abandoned = true;
                match target.outlet.backlog.disk_failure().unwrap_or("the spool has no room for them") {
                    _ if is_resent => warn!(
                        "{}: undelivered messages stay unacknowledged, for the source to send again",
                        target.label
                    ),
                    cause => error!("{}: undelivered messages are lost: {cause}", target.label),
                }
            }
            if let Some(sink) = target.outlet.link.get_mut() {
                sink.close(false);
                let _ = poll_fn(|cx| Poll::Ready(sink.flush(cx, false))).await;
            }
        }
        // What was abandoned must never be acknowledged, and a new connection has the source send it again.
        if abandoned && is_resent && !self.flow.closing {
            let turn = self.flow.begin_turn();
            poll_fn(|cx| Poll::Ready(self.flow.disconnect(cx, None, turn))).await;
        }
        Break::Drained
    }

    async fn retarget(&mut self, plan: Arc<ServicePlan>) -> Break {
        let succeeds = |old: &TargetPlan, new: &TargetPlan| {
            (&old.name, &old.endpoint, &old.mapping, old.retains)
                == (&new.name, &new.endpoint, &new.mapping, new.retains)
        };
        let predecessors: Vec<_> = self.flow.targets.iter().map(|target| target.plan.clone()).collect();
        // A new watcher might not be able to name the subscribers that these have seen.
        let _watchers: Vec<_> = self.flow.targets.iter().map(Target::observer).collect();
        let has_successor = |target: &Target| plan.targets.iter().any(|new| succeeds(&target.plan, new));
        if let Break::Deposed =
            self.retire(|target| !plan.targets.contains(&target.plan), SWAP_DRAIN, has_successor).await
        {
            return Break::Deposed;
        }
        let mut old: Vec<Option<Target>> =
            self.flow.targets.drain(..).map(|target| Some(target).filter(|target| target.leaving.is_none())).collect();
        let mut earlier = Vec::new();
        for wanted in &plan.targets {
            let position = old.iter().position(|target| target.as_ref().is_some_and(|target| *target.plan == *wanted));
            let mut target = match position.and_then(|position| old[position].take()) {
                Some(kept) => kept,
                None => Target::open(&self.flow.shared, &plan, wanted).await,
            };
            let predecessor = predecessors.iter().position(|old| succeeds(old, wanted));
            if position.is_none() {
                let has_held = self.flow.tables.iter().flat_map(Tables::backlogs).any(|held| held.pending() > 0);
                target.presumes = has_held || predecessor.is_some();
            }
            target.set_leases(&plan, &self.leases);
            self.flow.targets.push(target);
            earlier.push(predecessor);
        }
        self.flow.routes.retarget(&self.flow.targets, &earlier);
        self.flow.plan = plan;
        Break::Drained
    }

    async fn stop(&mut self, stop: Stop) {
        self.flow.closing = true;
        if let Break::Deposed = self.retire(|_| true, STOP_DRAIN, |_| stop == Stop::HandOver).await {
            return;
        }
        let keeps_session = self.flow.plan.source.kind.capabilities().redelivers.is_some()
            || matches!(self.flow.plan.reading, Reading::Stream(..));
        let Some(source) = self.flow.intake.link.get_mut().filter(|_| keeps_session) else { return };
        source.close(stop == Stop::Forget);
        // Closing with input unread would reset the connection, and could lose the last acknowledgements with it.
        let mut discarded = Vec::new();
        let goodbye = poll_fn(|cx| {
            let _ = source.flush(cx, false);
            loop {
                discarded.clear();
                match source.read(cx, &mut discarded) {
                    Ok(true) => {}
                    Ok(false) => return Poll::Pending,
                    Err(_) => return Poll::Ready(()),
                }
            }
        });
        let _ = timeout(GOODBYE, goodbye).await;
    }
}
