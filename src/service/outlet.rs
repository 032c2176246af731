//! Empties one target's backlog into its sink, and deals with what the target refuses.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashSet;
use tracing::warn;

use super::queues;
use super::{Link, Shared, Turn};
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::{Board, LinkError, Linked, Refusal, Sink, SinkEvent, Writing};
use crate::delivery::{Aside, Backlog, DropReason, Item, Setback, Throttle};
use crate::net::pace;
use crate::topic::{Role, path};

/// When no acknowledgement waits for them, confirmations are asked for no more often than this.
const FENCE_INTERVAL: Duration = Duration::from_millis(20);

/// After this long without a confirmation nothing more is sent, since it might overtake what has gone missing.
const STALL: Duration = Duration::from_secs(1);

const SYSTEM_NAME: &str = "its name is of the kind that servers keep for themselves; map it below a level of your own";

/// What the rest of the target needs to hear of.
#[derive(Default)]
pub(super) struct Tidings {
    /// A new connection, to a server that may have lost values: those below this ordinal, which it will not get anyway.
    pub doubtful_below: Option<u64>,
    /// Copies that earlier connections made, or an earlier run left in the spool, and whether each only stands in.
    pub leftovers: Vec<(Arc<str>, bool)>,
    pub leftovers_listed: bool,
}

pub(super) struct Outlet {
    pub link: Link<Box<dyn Sink>>,
    pub backlog: Backlog,
    pub aside: Aside,
    pub tidings: Tidings,
    pub flushed: bool,
    plan: Arc<TargetPlan>,
    label: String,
    writing: Writing,
    /// System names can come although no selector spells them out.
    guards_system: bool,
    events: Vec<SinkEvent>,
    denied: Vec<(Bytes, String)>,
    throttle: Throttle,
    /// The topics whose value is to be sent again after the pause.
    refused_values: HashSet<Arc<str>>,
    /// This many messages go one at a time, to find the one that the server closes the link over.
    suspects: usize,
    /// Messages below this ordinal are from an earlier run's spool, if that matters.
    inherited_to: u64,
    progressed: Instant,
    fenced: Instant,
}

impl Outlet {
    pub async fn open(shared: &Shared, service: &ServicePlan, plan: Arc<TargetPlan>, writing: Writing) -> Self {
        let (guards_system, service) = (service.reads_everything() && plan.queue.is_none(), &service.name);
        let label = format!("{service}/{}", plan.name);
        let (naming, store) = (plan.endpoint.naming(), &shared.store);
        let backlog =
            Backlog::open(store.clone(), queues::backlog(service, &plan.name).into(), naming, plan.limits.clone())
                .await;
        Self {
            link: Link::new(shared.dial(&plan.endpoint, label.clone()), "target"),
            aside: Aside::open(store.clone(), queues::aside(service, Some(&plan.name)).into(), naming).await,
            inherited_to: if writing.lists_leftovers { backlog.next_ordinal() } else { 0 },
            tidings: Tidings::default(),
            flushed: true,
            events: Vec::new(),
            denied: Vec::new(),
            throttle: Throttle::new(plan.retry_interval),
            refused_values: HashSet::default(),
            suspects: 0,
            progressed: Instant::now(),
            fenced: Instant::now(),
            backlog,
            plan,
            label,
            writing,
            guards_system,
        }
    }

    pub fn has_sent_inherited(&self) -> bool {
        self.inherited_to == 0
    }

    /// Why the target takes nothing although it is connected.
    pub fn blocked(&self) -> Option<String> {
        let refusing = self.throttle.reason().map(|reason| format!("it refuses messages: {reason}"));
        self.link.get()?.blocked().map(String::from).or(refusing)
    }

    /// Connects, and takes in the target's answers. Returns whether more may be ready at once.
    pub fn receive(&mut self, cx: &mut Context<'_>, board: Option<&Board>, turn: Turn) -> bool {
        let connector = self.plan.endpoint.kind.connector();
        if let Poll::Ready(Ok(())) = self.link.poll(cx, |dial| connector.sink(dial, self.writing.clone())) {
            (self.tidings.doubtful_below, self.tidings.leftovers_listed) = (Some(self.backlog.floor()), false);
            self.progressed = turn.now;
        }
        let Some(sink) = self.link.get_mut() else { return false };
        let mut events = std::mem::take(&mut self.events);
        let outcome = sink.read(cx, &mut events);
        if !events.is_empty() {
            pace::record(0, 0);
        }
        let mut last = None;
        for event in events.drain(..) {
            match event {
                SinkEvent::Confirmed(count) => {
                    let newest = self.backlog.flight().get((count as usize).saturating_sub(1));
                    last = newest
                        .filter(|item| board.is_some() && item.message.role != Role::Removal)
                        .map(|item| (item.address.clone(), item.at));
                    self.confirm(count as usize, turn);
                }
                SinkEvent::Refused(refusal) => self.land(Some(refusal), turn),
                SinkEvent::Denied { name, reason } => self.denied.push((name, reason)),
                SinkEvent::Unheard => {
                    if let Some((board, (address, at))) = board.zip(last.take()) {
                        board.note_unheard(&address.path, Duration::from_millis(turn.millis.saturating_sub(at) + 1));
                    }
                }
                SinkEvent::Leftover { path, stands_in } => self.tidings.leftovers.push((path, stands_in)),
                SinkEvent::LeftoversListed => self.tidings.leftovers_listed = self.writing.lists_leftovers,
            }
        }
        self.events = events;
        outcome.unwrap_or_else(|error| self.fail(cx, error, turn))
    }

    /// Writes what waits. With `urgent`, an acknowledgement depends on it. Returns whether to call again at once.
    pub fn send(&mut self, cx: &mut Context<'_>, urgent: bool, turn: Turn) -> bool {
        self.try_send(cx, urgent, turn).unwrap_or_else(|error| self.fail(cx, error, turn))
    }

    fn try_send(&mut self, cx: &mut Context<'_>, urgent: bool, turn: Turn) -> Linked<bool> {
        if self.backlog.in_flight() == 0 {
            self.progressed = turn.now;
            self.throttle.rest(turn.now);
            self.refused_values.clear();
        }
        let (mut filled, is_stalled) = (false, turn.now - self.progressed > STALL);
        while let Some(sink) = self.link.get_mut().filter(|_| {
            !is_stalled
                && self.throttle.allows(self.backlog.in_flight())
                && (self.suspects == 0 || self.backlog.in_flight() == 0)
        }) {
            filled = !sink.has_room();
            let Some(item) = (!filled).then(|| self.backlog.peek()).flatten() else { break };
            if item.ordinal < self.inherited_to {
                let (path, role) = (item.address.path.clone(), item.message.role);
                let is_copy = !matches!(role, Role::Event | Role::Removal);
                self.tidings.leftovers.extend(is_copy.then_some((path, role == Role::Latest)));
            }
            let limit = self.plan.endpoint.max_message_bytes;
            let written = match () {
                () if item.message.has_expired() => {
                    self.backlog.take();
                    self.backlog.counters.count_drop(DropReason::Expired, 1);
                    continue;
                }
                () if item.address.name.is_empty() => Err(Refusal::InvalidName),
                () if self.guards_system && path::is_system(&item.address.path) => {
                    Err(Refusal::Permanent(SYSTEM_NAME.into()))
                }
                () if item.message.payload.len() > limit => Err(Refusal::TooLarge { limit }),
                () => sink.write(&item.address, &item.message),
            };
            match written {
                Ok(()) => self.backlog.sent(),
                Err(refusal) => {
                    self.backlog.take().into_iter().for_each(|item| self.refused(item, refusal.clone(), turn))
                }
            }
        }
        if self.inherited_to > 0 && self.backlog.first_unsent() >= self.inherited_to {
            self.inherited_to = 0;
        }
        let Some(sink) = self.link.get_mut() else { return Ok(false) };
        let is_waiting = urgent || self.suspects > 0 || self.throttle.is_narrow(self.backlog.in_flight());
        if is_waiting || self.backlog.is_flight_heavy() || turn.now - self.fenced >= FENCE_INTERVAL {
            sink.fence();
            self.fenced = turn.now;
        }
        self.flushed = sink.flush(cx, true)?;
        if !self.flushed || sink.blocked().is_some() {
            self.progressed = turn.now;
        }
        // The link answers its heartbeats, but a confirmation has gone missing. Sending again is the only way on.
        let patience = self.plan.endpoint.patience();
        if turn.now - self.progressed > patience {
            return Err(LinkError::Down(format!("no message has been confirmed for {patience:?}")));
        }
        Ok(filled && sink.has_room())
    }

    /// The oldest `count` messages in flight have been confirmed.
    fn confirm(&mut self, count: usize, turn: Turn) {
        if self.denied.is_empty() && self.refused_values.is_empty() {
            (self.progressed, self.suspects) = (turn.now, self.suspects.saturating_sub(count));
            self.delivered(count);
        } else {
            (0..count).for_each(|_| self.land(None, turn));
        }
    }

    fn delivered(&mut self, count: usize) {
        self.backlog.delivered(count);
        self.throttle.delivered(count);
    }

    /// The oldest message in flight has been answered for.
    fn land(&mut self, refusal: Option<Refusal>, turn: Turn) {
        let Some((address, role)) = self.backlog.flight().front().map(|item| (item.address.clone(), item.message.role))
        else {
            return;
        };
        (self.progressed, self.suspects) = (turn.now, self.suspects.saturating_sub(1));
        let denial = self.denied.iter().position(|(name, _)| *name == address.name).map(|at| self.denied.remove(at).1);
        let refusal = refusal.or(denial.map(Refusal::Permanent));
        if refusal.is_none() && (role == Role::Event || !self.refused_values.contains(&address.path)) {
            return self.delivered(1);
        }
        let Some(item) = self.backlog.land() else { return };
        match refusal {
            Some(refusal) => self.refused(item, refusal, turn),
            // The refused value will be written over this newer one, so this one must follow it again.
            None => self.backlog.retry(item),
        }
    }

    fn refused(&mut self, mut item: Item, refusal: Refusal, turn: Turn) {
        let is_away = matches!(refusal, Refusal::Unavailable(_));
        let is_spent = self.plan.retries == 0 || (item.refusals >= self.plan.retries && !self.throttle.is_crowded());
        let (kind, reason) = match refusal {
            // One that may yet be taken waits in the backlog sooner than push another out.
            Refusal::Temporary(reason) if is_spent && self.aside.has_room(&item) => (DropReason::Refused, reason),
            Refusal::Temporary(reason) | Refusal::Unavailable(reason) => {
                let (was_paused, waiting) = (!self.throttle.allows(0), self.backlog.pending() + 1);
                let setback = self.throttle.refused(is_away, &reason, waiting, turn.now);
                if !was_paused {
                    warn!("{}: {reason}; trying again", self.label);
                }
                item.refusals = item.refusals.saturating_add(u32::from(setback == Setback::Refusing && !is_away));
                self.refused_values.extend((item.message.role != Role::Event).then(|| item.address.path.clone()));
                return self.backlog.retry(item);
            }
            Refusal::InvalidName => {
                warn!(
                    "{}: dropped a message on {:?}, a name that the target cannot take",
                    self.label, item.address.path
                );
                return self.backlog.counters.count_drop(DropReason::InvalidName, 1);
            }
            Refusal::TooLarge { limit } => (
                DropReason::TooLarge,
                format!("with its name and headers it is larger than the target's limit of {limit} bytes"),
            ),
            Refusal::Permanent(reason) => (DropReason::Refused, reason),
        };
        self.backlog.counters.count_drop(kind, 1);
        self.aside.add(&item, reason);
    }

    fn fail(&mut self, cx: &mut Context<'_>, error: LinkError, turn: Turn) -> bool {
        match (&error, self.backlog.in_flight()) {
            (LinkError::Poisoned(reason), 1) => self.land(Some(Refusal::Permanent(reason.clone())), turn),
            (LinkError::Poisoned(_), in_flight) => self.suspects = in_flight,
            _ => {}
        }
        self.backlog.rewind();
        self.denied.clear();
        self.flushed = true;
        self.link.fail(cx, error);
        true
    }
}
