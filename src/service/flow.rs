//! One turn of a service: follow demand, read a batch, route it, write it, and acknowledge what is safe.

mod origins;

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashSet;
use tracing::warn;

use super::copies::Copies;
use super::intake::Intake;
use super::queues;
use super::routes::Routes;
use super::tables::{Outputs, Tables};
use super::target::Target;
use super::{Shared, Turn};
use crate::config::ServicePlan;
use crate::connector::{LinkError, Reading, SourceEvent};
use crate::delivery::{Aside, Backlog, DropReason, Item};
use crate::demand::{Closing, Knowledge, Step, Tag};
use crate::net::pace;
use crate::topic::{Address, Filter, Message, Role, unix_millis};
use origins::Origin;

/// Some brokers send retained values a little after they have answered everything else.
const REPLAY_GRACE: Duration = Duration::from_millis(200);
pub(super) struct Flow {
    pub plan: Arc<ServicePlan>,
    pub shared: Arc<Shared>,
    pub intake: Intake,
    pub targets: Vec<Target>,
    pub routes: Routes,
    pub tables: Option<Tables>,
    /// Messages that a converter or a schema could not take.
    pub aside: Aside,
    pub messages_in: u64,
    pub bytes_in: u64,
    /// The service is stopping, and reads no more.
    pub closing: bool,
    events: Vec<SourceEvent>,
    origins: VecDeque<(u64, Origin)>,
    batch: u64,
    /// When to conclude that the source has sent all its current values, and the batch in which it answered the fence.
    audit_at: Option<(Instant, u64)>,
    /// The paths whose value the last audit asked for again.
    rechecked: HashSet<Arc<str>>,
    /// Whether the batch being read may hold values from before their subscription.
    replaying: bool,
    /// An earlier run's subscriptions may still be open: false until a fence has been asked for to discard them.
    discarding: Option<bool>,
    leftovers_due: bool,
    /// The last message that no confirmed subscription covered: its topic, its payload, and the tags of its copies.
    last_stray: Option<(usize, Bytes, Vec<Tag>)>,
}

impl Flow {
    pub async fn open(shared: Arc<Shared>, plan: Arc<ServicePlan>) -> Self {
        let (naming, store) = (plan.source.naming(), &shared.store);
        let tables = plan.schema.clone().map(|settings| Tables::open(settings, store.clone(), &plan.name, naming));
        Self {
            intake: Intake::new(&shared, &plan),
            targets: Vec::new(),
            routes: Routes::new(naming),
            tables: futures::future::OptionFuture::from(tables).await,
            aside: Aside::open(store.clone(), queues::aside(&plan.name, None).into(), naming).await,
            messages_in: 0,
            bytes_in: 0,
            closing: false,
            events: Vec::new(),
            origins: VecDeque::new(),
            batch: 0,
            audit_at: None,
            rechecked: HashSet::default(),
            replaying: false,
            discarding: None,
            leftovers_due: false,
            last_stray: None,
            plan,
            shared,
        }
    }

    pub fn begin_turn(&mut self) -> Turn {
        self.batch += 1;
        Turn { now: Instant::now(), millis: unix_millis(), batch: self.batch }
    }

    /// Returns whether there is more to do at once.
    pub fn turn(&mut self, cx: &mut Context<'_>, turn: Turn) -> bool {
        let mut more = false;
        for index in 0..self.targets.len() {
            more |= self.targets[index].receive(cx, turn);
            self.tend(cx, index, turn);
        }
        let (steady, listening) = (self.is_steady(), self.is_listening());
        if listening {
            more |= self.read(cx, turn);
        }
        if steady && !self.is_blocked_downstream() {
            more |= self.reenter(cx, turn);
        }
        let (awaited, may_spool) = (!self.origins.is_empty(), self.shared.acknowledge_from_disk);
        for target in &mut self.targets {
            more |= target.send(cx, awaited, may_spool, turn);
        }
        more |= self.aside.poll(cx, turn.millis)
            | self.tables.as_mut().is_some_and(|tables| tables.poll(cx, self.closing, turn));
        more |= self.acknowledge();
        let closing = Closing {
            // A successor that has yet to learn its demand may need what its predecessor had open.
            open: steady && self.targets.iter().all(|target| !target.presumes),
            inherited: steady && self.is_settled(),
        };
        if closing.inherited && self.discarding == Some(false) {
            self.discarding = Some(true);
            self.intake.subscriptions.request_fence();
        }
        if let Err(error) = self.intake.write(cx, closing, listening, turn.now) {
            self.disconnect(cx, Some(error), turn);
        }
        more || (!listening && self.is_listening())
    }

    fn is_steady(&self) -> bool {
        !self.closing && self.targets.iter().all(|target| target.leaving.is_none())
    }

    /// The source stays unread while a target is swapped, so that its successor misses nothing.
    fn is_listening(&self) -> bool {
        self.is_steady() && !self.is_blocked()
    }

    fn is_settled(&self) -> bool {
        self.targets.iter().all(|target| target.demand.is_settled())
    }

    /// Whether something waits on the clock, so that the next turn should come soon.
    pub fn is_busy(&self) -> bool {
        self.audit_at.is_some()
            || self.leftovers_due
            || self.tables.as_ref().is_some_and(|tables| tables.backlogs().next().is_some())
            || self.targets.iter().any(|target| {
                target.leaving.is_some()
                    || target.outlet.backlog.pending() > 0
                    || target.outlet.backlog.disk_bytes() > 0
            })
    }

    /// Work that need not be done at every turn.
    pub fn tick(&mut self, turn: Turn) {
        // A broker may be holding values back until earlier messages are acknowledged.
        let unacknowledged = self.origins.iter().find(|(_, origin)| matches!(origin, Origin::Source(_)));
        if let Some(((at, fenced), (batch, _))) = self.audit_at.as_mut().zip(unacknowledged)
            && batch <= fenced
        {
            *at = turn.now + REPLAY_GRACE;
        }
        if self.audit_at.take_if(|(at, _)| *at <= turn.now).is_some()
            && let Some(source) = self.intake.link.get_mut()
        {
            let (routes, targets, subscriptions) =
                (&mut self.routes, &mut self.targets[..], &self.intake.subscriptions);
            self.rechecked =
                Copies { routes, targets, subscriptions, replaying: true, turn }.audit(&mut **source, &self.rechecked);
            if !self.rechecked.is_empty() {
                self.request_audit();
            }
        }
        for index in (0..self.targets.len()).filter(|_| self.leftovers_due).collect::<Vec<_>>() {
            self.copies(turn).remove_unwanted_leftovers(index);
        }
        self.leftovers_due = false;
        if self.targets.iter().any(|target| target.outlet.backlog.disk_bytes() > 0) {
            self.shared.spooling.insert(self.plan.name.clone());
        } else {
            self.shared.spooling.remove(&self.plan.name);
        }
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked_downstream() || self.tables.iter().flat_map(Tables::backlogs).any(Backlog::is_blocking)
    }

    fn is_blocked_downstream(&self) -> bool {
        self.asides().any(Aside::is_blocking) || self.targets.iter().any(|target| target.outlet.backlog.is_blocking())
    }

    /// Each target's set-aside messages, and the service's own.
    pub fn asides(&self) -> impl Iterator<Item = &Aside> {
        self.targets.iter().map(|target| &target.outlet.aside).chain([&self.aside])
    }

    pub fn awaits_acknowledgement(&self) -> bool {
        !self.origins.is_empty()
    }

    pub fn copies(&mut self, turn: Turn) -> Copies<'_> {
        Copies {
            routes: &mut self.routes,
            targets: &mut self.targets,
            subscriptions: &self.intake.subscriptions,
            replaying: self.replaying,
            turn,
        }
    }

    /// Follows one target's demand, and what its connection has brought to light.
    pub fn tend(&mut self, cx: &mut Context<'_>, index: usize, turn: Turn) {
        let target = &mut self.targets[index];
        let standing = |target: &Target| (*target.demand.knowledge() == Knowledge::Unheard, target.demand.is_settled());
        let before = standing(target);
        let changes = target.follow_demand(cx, turn.now);
        let mut leftovers_changed = standing(target) != before;
        let has_sent_inherited = target.outlet.has_sent_inherited();
        // Restoring waits for the backlog, which it might otherwise crowd out.
        let has_caught_up = target.outlet.backlog.pending() == target.outlet.backlog.in_flight();
        let doubtful_below = target.outlet.tidings.doubtful_below.take_if(|_| has_caught_up);
        let listed = has_sent_inherited && std::mem::take(&mut target.outlet.tidings.leftovers_listed);
        if let Some(changes) = changes {
            self.leftovers_due |= !target.leftovers.is_empty();
            let mut arrivals = changes.touched.iter().filter_map(|(_, arrived)| arrived.as_ref());
            leftovers_changed |= !target.leftovers.is_empty()
                && arrivals.any(|asked| asked.as_path().is_none_or(|path| target.leftovers.contains_key(path)));
            changes.opened.iter().for_each(|pattern| self.intake.set_wanted(pattern, true));
            changes.closed.iter().for_each(|pattern| self.intake.set_wanted(pattern, false));
            self.routes.invalidate();
            self.copies(turn).reconcile(index, &changes.touched);
        }
        if self.targets[index].presumes && self.targets[index].demand.is_settled() {
            // What its predecessor wanted may lie outside anything that it can want.
            self.copies(turn).reconcile(index, &[(Filter::branch(""), None)]);
            self.targets[index].presumes = false;
        }
        if let Some(ordinal) = doubtful_below {
            self.copies(turn).restore(index, ordinal);
        }
        if listed {
            let image = self.plan.image(&self.targets[index].plan);
            self.copies(turn).adopt_leftovers(index, &image);
            leftovers_changed = true;
        }
        if leftovers_changed && !self.targets[index].leftovers.is_empty() {
            self.copies(turn).remove_unwanted_leftovers(index);
            // An audit that is due already is not put off, or a stream of arrivals would starve it.
            self.intake.subscriptions.request_fence();
        }
    }

    fn request_audit(&mut self) {
        self.audit_at = None;
        self.intake.subscriptions.request_fence();
    }

    fn read(&mut self, cx: &mut Context<'_>, turn: Turn) -> bool {
        if let Some(resumed) = self.intake.connect(cx) {
            (self.routes.resumed, self.discarding) = (resumed, resumed.then_some(false));
            self.routes.invalidate();
        }
        self.replaying = self.audit_at.is_some() || self.intake.subscriptions.unanswered() > 0;
        let mut events = std::mem::take(&mut self.events);
        let outcome = self.intake.read(cx, &mut events, turn.now);
        let (messages, bytes, mut fenced) = (self.messages_in, self.bytes_in, false);
        for event in events.drain(..) {
            match event {
                SourceEvent::Message { name, tag, message } => self.accept(&name, tag, &message, turn),
                SourceEvent::CaughtUp => self.copies(turn).expect_replays(),
                SourceEvent::Answered { request, refusal } => {
                    self.routes.invalidate();
                    match self.intake.answered(request, refusal) {
                        Some(Step::Unsubscribe(pattern)) if self.copies(turn).doubt(pattern.cover()) => {
                            self.request_audit()
                        }
                        Some(Step::Fence) => fenced = !self.intake.subscriptions.awaits_fence(),
                        _ => {}
                    }
                }
            }
        }
        self.events = events;
        if self.messages_in > messages {
            pace::record((self.messages_in - messages) as usize * self.targets.len(), (self.bytes_in - bytes) as usize);
            self.intake.position += self.messages_in - messages;
            if self.intake.link.get().is_some_and(|source| source.awaits_acknowledgement()) {
                self.origins.push_back((turn.batch, Origin::Source(self.intake.position)));
            }
        }
        match outcome {
            Ok(more) if fenced => self.fenced(cx, turn) | more,
            Ok(more) => more,
            Err(error) => self.disconnect(cx, Some(error), turn),
        }
    }

    /// Everything that was wanted is subscribed, and has sent its current values.
    fn fenced(&mut self, cx: &mut Context<'_>, turn: Turn) -> bool {
        if self.plan.source.kind.capabilities().retains {
            self.audit_at.get_or_insert((turn.now + REPLAY_GRACE, turn.batch));
        }
        let idle = self.intake.subscriptions.is_empty() && self.origins.is_empty();
        let Some(source) = self.intake.link.get_mut().filter(|_| self.discarding.take_if(|asked| *asked).is_some())
        else {
            return false;
        };
        if !source.discard_inherited(idle) {
            return false;
        }
        source.close(true);
        let _ = source.flush(cx, false);
        self.disconnect(cx, None, turn)
    }

    pub fn disconnect(&mut self, cx: &mut Context<'_>, error: Option<LinkError>, turn: Turn) -> bool {
        self.intake.disconnect(cx, error);
        self.origins.retain(|(_, origin)| !matches!(origin, Origin::Source(_)));
        (self.audit_at, self.discarding, self.last_stray) = (None, None, None);
        self.rechecked.clear();
        self.routes.invalidate();
        self.copies(turn).doubt(&Filter::branch(""));
        true
    }

    fn accept(&mut self, name: &Bytes, tag: Tag, message: &Message, turn: Turn) {
        self.messages_in += 1;
        self.bytes_in += message.payload.len() as u64;
        let Some(id) = self.routes.find(name, &self.targets) else {
            warn!(
                "{}: dropped a message on \"{}\", a name that is not UTF-8 or is too long",
                self.plan.name,
                name[..name.len().min(200)].escape_ascii()
            );
            return self
                .targets
                .iter_mut()
                .for_each(|target| target.outlet.backlog.pass_over(Some(DropReason::InvalidName)));
        };
        let topic = self.routes.judge(id, &self.targets, &self.intake.subscriptions);
        topic.last_at = turn.millis;
        let is_stray = tag != 0 && topic.owner != Some(tag);
        if is_stray
            && self.routes.resumed
            && let Some(filter) =
                self.intake.link.get().and_then(|source| source.identify(tag, &self.routes.get(id).path))
        {
            self.intake.subscriptions.inherit(&filter.into());
        }
        let is_repeat = is_stray && (self.routes.get(id).owner.is_some() || self.is_twin(id, tag, &message.payload));
        let topic = self.routes.get(id);
        let is_needed = message.role != Role::Event || topic.routes.iter().any(|route| route.wanted);
        let is_echo = message.has_crossed(&self.shared.identity.mark);
        topic.was_echo = is_echo;
        if is_echo && matches!(self.plan.reading, Reading::Queue(_)) {
            warn!("{}: discarded a message that a relay with this `id` had put in the queue", self.plan.name);
        }
        if message.role != Role::Event && !is_repeat {
            topic.holds_echo = is_echo && message.role != Role::Removal;
            if is_echo {
                self.copies(turn).yield_to_echo(id);
            }
        }
        if is_repeat || !is_needed || is_echo {
            self.routes.file(id);
            self.targets.iter_mut().for_each(|target| target.outlet.backlog.pass_over(None));
        } else if message.payload.len() > self.plan.source.max_message_bytes {
            let reason = format!(
                "it is larger than the source's `maximumMessageSize` of {} bytes",
                self.plan.source.max_message_bytes
            );
            self.set_aside(id, message.clone(), DropReason::TooLarge, reason, turn);
        } else {
            self.process(id, message, is_stray, turn);
        }
    }

    /// A resumed session has queued a copy for each of its subscriptions that match, one right after the other.
    fn is_twin(&mut self, id: usize, tag: Tag, payload: &Bytes) -> bool {
        match &mut self.last_stray {
            Some((topic, bytes, tags)) if *topic == id && bytes == payload && !tags.contains(&tag) => {
                tags.push(tag);
                true
            }
            last => {
                *last = Some((id, payload.clone(), vec![tag]));
                false
            }
        }
    }

    pub fn process(&mut self, id: usize, message: &Message, queued: bool, turn: Turn) {
        let outputs = match &mut self.tables {
            Some(tables) => tables.accept(&self.routes.get(id).path, message, turn),
            None if self.plan.typing.changes_nothing() => return self.copies(turn).dispatch(id, message, queued),
            None => vec![Ok(message.clone())],
        };
        self.convert(id, outputs, queued, turn);
    }

    pub fn convert(&mut self, id: usize, outputs: Outputs, queued: bool, turn: Turn) {
        for output in outputs {
            match output.and_then(|message| self.plan.typing.apply(&message).map_err(|reason| (message, reason))) {
                Ok(message) => self.copies(turn).dispatch(id, &message, queued),
                Err((message, reason)) => self.set_aside(id, message, DropReason::InvalidPayload, reason, turn),
            }
        }
    }

    fn set_aside(&mut self, id: usize, message: Message, kind: DropReason, reason: String, turn: Turn) {
        let topic = self.routes.get(id);
        for (route, target) in topic.routes.iter().zip(&mut self.targets) {
            target.outlet.backlog.pass_over(route.wanted.then_some(kind));
        }
        let address = Arc::new(Address { path: topic.path.clone(), name: Bytes::new() });
        let item = Item::new(address, message, turn.batch, turn.millis);
        if self.replaying && item.message.role == Role::Value {
            self.aside.discard_twin(&item);
        }
        let entry = self.aside.add(&item, reason);
        if item.message.role != Role::Bygone {
            topic.last_aside = NonZeroU64::new(entry);
        }
    }
}
