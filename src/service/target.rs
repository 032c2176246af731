//! The I/O of one target: its sink, and the watcher and the leases that tell its demand.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use tracing::{info, warn};

use super::conversion::Conversion;
use super::leases::DEFAULT_TTL;
use super::stream_record::StreamRecord;
use super::watchers::SharedWatcher;
use super::{Lease, Link, Shared, queues, settings};
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::{Kind, LinkError, Listener, Sink, Writing};
use crate::demand::{Feed, Knowledge, WhenUnknown};
use crate::engine::{Engine, LinkEnd, SinkEvent, Target, Turn};
use crate::net::pace;
use crate::topic::Pattern;

/// If the watcher still fails when the target has been reachable this long, it is not just the same outage.
const WATCHER_GRACE: Duration = Duration::from_secs(2);

pub(super) struct TargetLink {
    pub plan: Arc<TargetPlan>,
    pub link: Link<Box<dyn Sink>>,
    pub watcher_failure: Option<LinkError>,
    writing: Writing,
    streams: Option<StreamRecord>,
    events: Vec<SinkEvent>,
    watching: Option<(Arc<SharedWatcher>, Listener)>,
    leased: HashSet<Pattern>,
    /// Leases do not survive a restart, so for a while their holders may still be about to renew them.
    leases_known_at: Option<Instant>,
}

impl TargetLink {
    pub async fn new(shared: &Shared, service: &ServicePlan, plan: &TargetPlan, target: &mut Target) -> Self {
        let dial = shared.dial(&plan.endpoint, target.policy().settings.label.clone());
        let watched = plan.on_demand.as_ref().zip(plan.endpoint.watcher.as_ref()).filter(|_| plan.queue.is_none());
        let watching = watched.map(|(rules, watcher)| {
            let watcher = shared.watchers.share(watcher, dial.clone(), rules.trigger.prefix().into());
            let listener = watcher.interest.listen(rules.trigger.clone());
            (watcher, listener)
        });
        let streams = match if plan.endpoint.kind() == Kind::Nats { shared.records.get().await } else { None } {
            Some(records) => Some(
                StreamRecord::open(records.clone(), queues::streams(&service.name, &plan.name).into(), &dial).await,
            ),
            None => None,
        };
        let mut link = Self {
            streams,
            plan: Arc::new(plan.clone()),
            link: Link::new(dial, "target"),
            watcher_failure: None,
            writing: settings::writing(service, plan),
            events: Vec::new(),
            watching,
            leased: HashSet::default(),
            leases_known_at: None,
        };
        let now = Instant::now();
        if plan.on_demand.is_some() && plan.endpoint.watcher.is_none() {
            link.leases_known_at = Some(now + DEFAULT_TTL);
            link.learn(target, Knowledge::Provisional, now);
        } else if plan.on_demand.is_some() && plan.queue.is_some() {
            link.learn(target, Knowledge::Unknown("a queue has no subscriptions to watch".into()), now);
        }
        link
    }

    /// Connects, and takes in the target's answers. Returns whether more may be ready at once.
    pub fn receive(&mut self, cx: &mut Context<'_>, target: &mut Target, turn: Turn) -> bool {
        if let Some(streams) = &mut self.streams {
            streams.save(turn.now);
        }
        let connector = self.plan.endpoint.connector();
        let attempt = self.link.poll(cx, |dial| connector.sink(dial, self.writing.clone()));
        let Some(sink) = self.link.get_mut() else {
            if attempt.is_ready() {
                target.disconnected(LinkEnd::Outage, turn);
            }
            if self.link.error.is_some() {
                target.give_up(turn.now);
            }
            return false;
        };
        if let Poll::Ready(Ok(())) = attempt {
            target.connected(sink.capabilities(), turn.now);
        }
        let outcome = sink.read(cx, &mut self.events);
        if !self.events.is_empty() {
            pace::record(0, 0);
            target.handle(&mut self.events, turn, |path, age| {
                if let Some((watcher, _)) = &self.watching {
                    watcher.interest.note_unheard(path, age);
                }
            });
        }
        outcome.unwrap_or_else(|error| self.fail(cx, target, error, turn))
    }

    /// Writes what waits. Returns whether to call again at once.
    pub fn send(&mut self, cx: &mut Context<'_>, engine: &mut Engine<Conversion>, index: usize, turn: Turn) -> bool {
        let Some(sink) = self.link.get_mut() else { return false };
        let has_more = engine.send(index, &mut **sink);
        let target = &mut engine.targets_mut()[index];
        let outcome = sink.flush(cx, !target.is_in_transit(turn.now)).and_then(|is_flushed| {
            target.flushed(!is_flushed || sink.blocked().is_some(), turn.now).map_err(LinkError::Down)
        });
        match outcome {
            Ok(()) => has_more && sink.has_room(),
            Err(error) => self.fail(cx, target, error, turn),
        }
    }

    fn fail(&mut self, cx: &mut Context<'_>, target: &mut Target, error: LinkError, turn: Turn) -> bool {
        let end = match &error {
            LinkError::Poisoned(reason) => LinkEnd::Poisoned(reason),
            LinkError::Closed(reason) => LinkEnd::HungUp(reason),
            LinkError::Down(_) | LinkError::Refused(_) => LinkEnd::Outage,
        };
        let has_culprit = target.disconnected(end, turn);
        self.link.fail(cx, if has_culprit { LinkError::Poisoned(error.to_string()) } else { error });
        true
    }

    /// Takes in the watcher's news.
    pub fn follow_watcher(&mut self, cx: &mut Context<'_>, target: &mut Target, now: Instant) {
        if self.leases_known_at.take_if(|at| *at <= now).is_some() {
            self.learn(target, Knowledge::Complete, now);
        }
        let Some(news) = self.watching.as_ref().and_then(|(_, listener)| listener.poll(cx)) else { return };
        for (pattern, held) in news.changes.iter() {
            target.demand.set(Feed::Server, pattern, *held, now);
        }
        if let Some(knowledge) = news.knowledge {
            self.watcher_failure = None;
            self.learn(target, knowledge, now);
        }
        if let Some(failure) = news.failure {
            let outlasts_outage = self.watcher_failure.is_some() && self.link.up_for() > Some(WATCHER_GRACE);
            if outlasts_outage || matches!(failure, LinkError::Refused(_)) {
                self.learn(target, Knowledge::Unknown(format!("the demand watcher does not work: {failure}")), now);
            }
            self.watcher_failure = Some(failure);
        }
    }

    fn learn(&self, target: &mut Target, knowledge: Knowledge, now: Instant) {
        let label = &target.policy().settings.label;
        match (target.demand.knowledge(), &knowledge, &self.plan.on_demand) {
            (old, Knowledge::Unknown(reason), Some(rules)) if *old != knowledge => {
                let action = match rules.when_unknown {
                    WhenUnknown::Stream => "streaming the whole branch",
                    WhenUnknown::Wait => "waiting for demand that can be named in",
                };
                warn!("{label}: demand is unknown, so {action} `{}/`: {reason}", rules.trigger.prefix());
            }
            (Knowledge::Unknown(_), Knowledge::Complete, _) => info!("{label}: demand is known again"),
            _ => {}
        }
        target.demand.learn(knowledge, now);
    }

    pub fn set_leases(&mut self, target: &mut Target, service: &ServicePlan, leases: &[Arc<Lease>]) {
        let relevant = leases.iter().filter(|lease| lease.concerns(service, &self.plan));
        let leased: HashSet<Pattern> = relevant.flat_map(|lease| lease.selector.patterns()).cloned().collect();
        let now = Instant::now();
        for pattern in leased.symmetric_difference(&self.leased) {
            target.demand.set(Feed::Lease, pattern, leased.contains(pattern), now);
        }
        self.leased = leased;
    }

    /// Demand stays as it is now. Returns the watcher, which lasts for as long as somebody holds it.
    pub fn stop_watching(&mut self) -> Option<Arc<SharedWatcher>> {
        self.watching.take().map(|(watcher, _)| watcher)
    }
}
