//! The engine's driver: its links, its clock and its store. One call of [`Pipeline::turn`] is one turn of the engine.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::task::AtomicWaker;
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

use super::conversion::Conversion;
use super::target::TargetLink;
use super::{Link, Shared, forget, queues, settings};
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::{LinkError, Source};
use crate::delivery::{Aside, Backlog};
use crate::engine::{Bounds, Engine, Policy, Reconnect, Record, SessionRecord, SourceEvent, Stored, Target, Turn};
use crate::net::pace;
use crate::topic::unix_millis;

pub(super) struct Pipeline {
    pub plan: Arc<ServicePlan>,
    pub shared: Arc<Shared>,
    pub engine: Engine<Conversion>,
    pub source: Link<Box<dyn Source>>,
    /// One for each of the engine's targets, in their order.
    pub links: Vec<TargetLink>,
    /// Its session is to go, if the source turns out not to be the same server.
    former: Option<Arc<ServicePlan>>,
    events: Vec<SourceEvent>,
    /// Woken by the store's answers.
    waker: Arc<AtomicWaker>,
}

impl Pipeline {
    /// It has no targets yet.
    pub async fn open(shared: Arc<Shared>, plan: Arc<ServicePlan>, former: Option<Arc<ServicePlan>>) -> Self {
        let waker = Arc::default();
        let disk = shared.store.waking(&waker);
        let stage = Conversion::open(&plan, disk.clone()).await;
        let aside = Aside::open(disk, queues::aside(&plan.name, None).into(), plan.source.naming()).await;
        let session = match if plan.has_session() { shared.records.get().await } else { None } {
            Some(records) => {
                let (queue, source) = (queues::session(&plan.name).into(), xxh3_64(plan.source_label().as_bytes()));
                Some(SessionRecord::open(records.waking(&waker), queue, source).await)
            }
            None => None,
        };
        Self {
            engine: Engine::new(settings::of_service(&shared, &plan), stage, aside, session, Instant::now()),
            former,
            source: Link::new(shared.dial(&plan.source, plan.name.clone()), "source"),
            links: Vec::new(),
            events: Vec::new(),
            waker,
            plan,
            shared,
        }
    }

    pub async fn open_target(&mut self, service: &ServicePlan, plan: &TargetPlan) -> (Target, TargetLink) {
        let (disk, naming) = (self.shared.store.waking(&self.waker), plan.endpoint.naming());
        let backlog = queues::backlog(&service.name, &plan.name).into();
        let aside = queues::aside(&service.name, Some(&plan.name)).into();
        // The embedded server is listed for nothing, and in a cluster other relays write the same copies.
        let needs_record =
            plan.endpoint.kind().profile().retains && !plan.endpoint.is_embedded() && !self.shared.is_clustered;
        let record = match if needs_record { self.shared.records.get().await } else { None } {
            Some(records) => {
                let queue = queues::copies(&service.name, &plan.name).into();
                Some(Record::open(records.waking(&self.waker), queue, settings::fingerprint(service, plan)).await)
            }
            None => None,
        };
        let stored = Stored {
            backlog: Backlog::open(disk.clone(), backlog, naming, plan.limits.clone()).await,
            aside: Aside::open(disk, aside, naming).await,
            record,
        };
        let policy = Policy::new(settings::of_target(service, plan), service.has_values());
        let mut target =
            Target::new(policy, settings::demand(service, plan), stored, Bounds::default(), Instant::now());
        let link = TargetLink::new(&self.shared, service, plan, &mut target).await;
        (target, link)
    }

    pub fn begin_turn(&mut self) -> Turn {
        self.engine.begin_turn(Instant::now(), unix_millis())
    }

    /// Returns whether there is more to do at once.
    pub fn turn(&mut self, cx: &mut Context<'_>, turn: Turn) -> bool {
        self.waker.register(cx.waker());
        let mut more = false;
        for (link, target) in self.links.iter_mut().zip(self.engine.targets_mut()) {
            more |= link.receive(cx, target, turn);
            link.follow_watcher(cx, target, turn.now);
        }
        self.engine.follow_demand();
        let (is_listening, may_connect) = (self.engine.is_listening(), self.engine.may_connect());
        if is_listening {
            more |= self.read(cx);
        }
        more |= self.engine.advance();
        for (index, link) in self.links.iter_mut().enumerate() {
            more |= link.send(cx, &mut self.engine, index, turn);
        }
        let is_closing = self.engine.is_closing();
        more |= self.engine.stage.poll(cx, is_closing, turn);
        more |= self.engine.save();
        more |= self.write(cx, is_listening);
        more |= !may_connect && self.engine.may_connect();
        more || (!is_listening && self.engine.is_listening())
    }

    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        let (connector, reading) = (self.plan.source.connector(), &self.plan.reading);
        if self.source.get().is_none() && !self.engine.may_connect() {
            self.source.abort(cx);
            return false;
        }
        let is_new =
            matches!(self.source.poll(cx, |dial| connector.source(dial, reading.clone())), Poll::Ready(Ok(())));
        let Some(source) = self.source.get_mut() else { return false };
        if is_new {
            self.engine.source_connected(source.capabilities());
            if let Some(expiry) = source.shortened_expiry() {
                warn!("{}: the source keeps the session for only {expiry:?} after a break", self.plan.name);
            }
            if let Some(former) = self.former.take().filter(|_| !source.capabilities().resumed) {
                tokio::spawn(forget::leave_source(self.shared.clone(), former));
            }
        }
        let outcome = source.read(cx, &mut self.events);
        let (messages, bytes) = (self.engine.messages_in, self.engine.bytes_in);
        self.engine.handle_source(&mut self.events, &mut **source);
        if self.engine.messages_in > messages {
            let count = (self.engine.messages_in - messages) as usize;
            pace::record(count * self.links.len(), (self.engine.bytes_in - bytes) as usize);
        }
        outcome.unwrap_or_else(|error| self.disconnect(cx, Some(error)))
    }

    /// Returns whether the link has been dropped.
    fn write(&mut self, cx: &mut Context<'_>, is_listening: bool) -> bool {
        let Some(source) = self.source.get_mut() else { return false };
        match self.engine.request(&mut **source) {
            Ok(()) => source.flush(cx, is_listening).err().is_some_and(|error| self.disconnect(cx, Some(error))),
            Err(Reconnect::Failed(cause)) => self.disconnect(cx, Some(LinkError::Down(cause))),
            Err(Reconnect::Afresh) => {
                source.close(true);
                let _ = source.flush(cx, false);
                self.disconnect(cx, None)
            }
        }
    }

    /// Drops the link to the source: over an error, or else to begin afresh.
    pub fn disconnect(&mut self, cx: &mut Context<'_>, error: Option<LinkError>) -> bool {
        self.engine.source_disconnected();
        match error {
            Some(error) => self.source.fail(cx, error),
            None => self.source.renew(cx),
        }
        true
    }

    pub fn targets(&self) -> impl Iterator<Item = (&Target, &TargetLink)> {
        self.engine.targets().iter().zip(&self.links)
    }

    /// Tells the cluster whether the service has messages on this relay's disk.
    pub fn publish_spooling(&self) {
        if self.engine.targets().iter().any(|target| target.backlog().disk_bytes() > 0) {
            self.shared.spooling.insert(self.plan.name.clone());
        } else {
            self.shared.spooling.remove(&self.plan.name);
        }
    }
}
