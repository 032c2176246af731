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

use super::pipeline::Pipeline;
use super::{AsideAction, AsideOutcome, Explanation, ServiceReport, Shared, health, why};
use crate::config::{ServicePlan, TargetPlan};
use crate::delivery::Aside;
use crate::engine::{Departure, Target};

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
    /// The leases have changed. The service reads them itself, so the order of two such commands does not matter.
    Leases,
    /// The same source, with other targets.
    Retarget(Arc<ServicePlan>),
    Stop(Stop),
}

pub(super) struct Stop {
    /// The plan under which the service goes on, here or elsewhere, now or later. `None` if it has been removed.
    pub next: Option<Arc<ServicePlan>>,
    /// Another relay carries on at once.
    pub hands_over: bool,
    /// The source is to drop what it keeps for this service.
    pub forgets_session: bool,
}

struct Task {
    pipeline: Pipeline,
    commands: mpsc::Receiver<Command>,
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
    former: Option<Arc<ServicePlan>>,
    term: u64,
    commands: mpsc::Receiver<Command>,
) -> ServiceReport {
    // The rare steps are boxed, so that each service's task does not carry their state all its life.
    let pipeline = Box::pin(Pipeline::open(shared, plan.clone(), former)).await;
    let mut task = Task { pipeline, commands, timer: Box::pin(sleep(Duration::ZERO)), term, last_error: None };
    let mut reason = Break::Retarget(plan);
    loop {
        reason = match reason {
            Break::Retarget(plan) => Box::pin(task.retarget(plan)).await,
            Break::Drained => task.drive().await,
            Break::Stop(stop) => break Box::pin(task.stop(stop)).await,
            Break::Deposed => {
                break warn!("{}: standing down, since this relay's cluster lease has lapsed", task.pipeline.plan.name);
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
        let turn = self.pipeline.begin_turn();
        if self.pipeline.shared.cluster_lease.term(turn.now) != Some(self.term) {
            return Poll::Ready(Some(Break::Deposed));
        }
        let is_draining = self.pipeline.engine.targets().iter().any(Target::is_leaving);
        while !is_draining && let Poll::Ready(command) = self.commands.poll_recv(cx) {
            let next = || Some(self.pipeline.plan.clone());
            let stop = || Command::Stop(Stop { next: next(), hands_over: false, forgets_session: false });
            if let Some(reason) = self.obey(command.unwrap_or_else(stop)) {
                return Poll::Ready(Some(reason));
            }
        }
        let has_ticked = self.timer.is_elapsed();
        if has_ticked {
            self.pipeline.publish_spooling();
            self.last_error = health::failure(&self.pipeline).or(self.last_error.take());
        }
        let more = self.pipeline.turn(cx, turn);
        if is_draining && self.pipeline.engine.has_drained() {
            return Poll::Ready(Some(Break::Drained));
        }
        let due = self.pipeline.engine.deadline().into();
        if has_ticked || due < self.timer.deadline() {
            self.timer.as_mut().reset(due);
        }
        if self.timer.poll_unpin(cx).is_ready() || more { Poll::Ready(None) } else { Poll::Pending }
    }

    fn obey(&mut self, command: Command) -> Option<Break> {
        match command {
            Command::Report(answer) => drop(answer.send(self.report())),
            Command::Why(topic, answer) => drop(answer.send(why::explain(&self.pipeline, &topic))),
            Command::Aside { action, target, id, answer } => {
                drop(answer.send(self.act_on_asides(action, target.as_deref(), id)))
            }
            Command::Leases => self.read_leases(),
            Command::Retarget(plan) => return Some(Break::Retarget(plan)),
            Command::Stop(stop) => return Some(Break::Stop(stop)),
        }
        None
    }

    fn read_leases(&mut self) {
        let Pipeline { plan, shared, engine, links, .. } = &mut self.pipeline;
        let leases = shared.leases.lock().current();
        for (link, target) in links.iter_mut().zip(engine.targets_mut()) {
            link.set_leases(target, plan, &leases);
        }
    }

    fn report(&self) -> ServiceReport {
        let report = health::report(&self.pipeline);
        ServiceReport { last_error: report.reasons.first().or(self.last_error.as_ref()).cloned(), ..report }
    }

    fn act_on_asides(&mut self, action: AsideAction, only: Option<&str>, id: Option<u64>) -> Vec<AsideOutcome> {
        let Pipeline { plan, engine, links, .. } = &mut self.pipeline;
        let mut outcomes = Vec::new();
        let mut act = |target: Option<String>, aside: &mut Aside| {
            let outcome = |entry| AsideOutcome { service: plan.name.clone(), target: target.clone(), entry };
            let chosen: Vec<_> = aside.list().map(outcome).filter(|outcome| outcome.is_chosen(only, id)).collect();
            for outcome in chosen {
                match action {
                    AsideAction::List => {}
                    AsideAction::Resend => aside.resend(outcome.entry.id),
                    AsideAction::Discard => aside.discard(outcome.entry.id),
                }
                outcomes.push(outcome);
            }
        };
        for (link, target) in links.iter().zip(engine.targets_mut()) {
            act(Some(link.plan.name.clone()), target.aside_mut());
        }
        act(None, &mut engine.aside);
        outcomes
    }

    /// Drains and closes the targets that have a departure. They stay in the list, for the caller to remove.
    async fn retire(&mut self, departure: impl Fn(&TargetPlan) -> Option<Departure>, drain: Duration) -> Break {
        let Pipeline { engine, links, .. } = &mut self.pipeline;
        engine.begin_turn(Instant::now(), crate::topic::unix_millis());
        for (index, link) in links.iter().enumerate() {
            if let Some(departure) = departure(&link.plan) {
                engine.leave(index, departure, drain);
            }
        }
        if !engine.targets().iter().any(Target::is_leaving) {
            return Break::Drained;
        }
        if let Break::Deposed = self.drive().await {
            return Break::Deposed;
        }
        let Pipeline { engine, links, .. } = &mut self.pipeline;
        let (mut has_abandoned, is_resent) = (false, engine.awaits_acknowledgement());
        for (link, target) in links.iter_mut().zip(engine.targets_mut()).filter(|(_, target)| target.is_leaving()) {
            let label = &target.policy().settings.label;
            if target.has_unsafe_messages() {
                has_abandoned = true;
                match target
                    .backlog()
                    .disk_failure()
                    .or(target.aside().failure())
                    .unwrap_or("the spool has no room for them")
                {
                    _ if is_resent => {
                        warn!("{label}: undelivered messages stay unacknowledged, for the source to send again")
                    }
                    cause => error!("{label}: undelivered messages are lost: {cause}"),
                }
            }
            if let Some(sink) = link.link.get_mut() {
                sink.close(false);
                let _ = poll_fn(|cx| Poll::Ready(sink.flush(cx, false))).await;
            }
        }
        // What was abandoned must never be acknowledged, and a new connection has the source send it again.
        if has_abandoned && is_resent && !engine.is_closing() {
            poll_fn(|cx| Poll::Ready(self.pipeline.disconnect(cx, None))).await;
        }
        Break::Drained
    }

    async fn retarget(&mut self, plan: Arc<ServicePlan>) -> Break {
        let leaving = self.pipeline.links.iter_mut().filter(|link| !plan.targets.contains(&link.plan));
        // A new watcher might not be able to name the subscribers that these have seen.
        let _watchers: Vec<_> = leaving.map(|link| link.stop_watching()).collect();
        let departure = |old: &TargetPlan| {
            let has_successor = plan.targets.iter().any(|new| new.succeeds(old));
            (!plan.targets.contains(old)).then_some(if has_successor { Departure::KeepAll } else { Departure::Release })
        };
        if let Break::Deposed = self.retire(departure, SWAP_DRAIN).await {
            return Break::Deposed;
        }
        let old = self.pipeline.engine.take_targets().into_iter().zip(self.pipeline.links.drain(..));
        let mut old: Vec<_> = old.enumerate().collect();
        let (mut targets, mut earlier) = (Vec::new(), Vec::new());
        for wanted in &plan.targets {
            let position = old.iter().position(|(_, (_, link))| wanted.succeeds(&link.plan));
            let (index, predecessor) = position.map(|position| old.remove(position)).unzip();
            let (target, link) = match predecessor {
                Some((kept, link)) if !kept.is_leaving() => (kept, link),
                predecessor => {
                    let (mut target, link) = self.pipeline.open_target(&plan, wanted).await;
                    if let Some((predecessor, _)) = predecessor {
                        target.succeed(predecessor, Instant::now());
                    }
                    (target, link)
                }
            };
            targets.push(target);
            earlier.push(index);
            self.pipeline.links.push(link);
        }
        self.pipeline.engine.set_targets(targets, &earlier);
        self.pipeline.plan = plan;
        self.read_leases();
        Break::Drained
    }

    async fn stop(&mut self, stop: Stop) {
        self.pipeline.engine.close();
        for link in &mut self.pipeline.links {
            link.stop_watching();
        }
        let departure = |old: &TargetPlan| {
            let goes_on = stop.next.iter().flat_map(|next| &next.targets).any(|new| new.succeeds(old));
            Some(match goes_on {
                _ if stop.hands_over => Departure::KeepAll,
                true if !old.ends_with_service() => Departure::KeepWanted,
                _ => Departure::Release,
            })
        };
        if let Break::Deposed = self.retire(departure, STOP_DRAIN).await {
            return;
        }
        let plan = &self.pipeline.plan;
        let keeps_session = plan.source.kind().profile().redelivers.is_some() || plan.reading.stream().is_some();
        let Some(source) = self.pipeline.source.get_mut().filter(|_| keeps_session) else { return };
        source.close(stop.forgets_session);
        if stop.forgets_session {
            self.pipeline.engine.forget_session();
        }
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
