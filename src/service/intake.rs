//! The service's side of its source: the link, the subscriptions on it, and how far it has been read.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tracing::{debug, warn};

use super::{Link, Shared};
use crate::config::ServicePlan;
use crate::connector::{Connector, LinkError, Linked, Reading, Source, SourceEvent};
use crate::demand::{Closing, Step, Subscriptions};
use crate::topic::Pattern;

const REFUSAL_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Intake {
    pub link: Link<Box<dyn Source>>,
    pub subscriptions: Subscriptions,
    /// The source has confirmed what was wanted when this connection began.
    pub is_confirmed: bool,
    /// Messages read on this connection.
    pub position: u64,
    pub flushed: bool,
    connector: &'static dyn Connector,
    reading: Reading,
    name: String,
    patience: Duration,
    progressed: Instant,
    retried: Instant,
}

impl Intake {
    pub fn new(shared: &Shared, plan: &ServicePlan) -> Self {
        Self {
            link: Link::new(shared.dial(&plan.source, plan.name.clone()), "source"),
            subscriptions: Subscriptions::default(),
            is_confirmed: false,
            position: 0,
            flushed: true,
            connector: plan.source.kind.connector(),
            reading: plan.reading.clone(),
            name: plan.name.clone(),
            patience: plan.source.patience(),
            progressed: Instant::now(),
            retried: Instant::now(),
        }
    }

    pub fn set_wanted(&mut self, pattern: &Pattern, wanted: bool) {
        for native in self.connector.narrowest(pattern) {
            if wanted { self.subscriptions.want(&native) } else { self.subscriptions.unwant(&native) }
        }
    }

    /// When a connection has just been made, says whether it resumed an earlier one's subscriptions.
    pub fn connect(&mut self, cx: &mut Context<'_>) -> Option<bool> {
        let Poll::Ready(Ok(())) = self.link.poll(cx, |dial| self.connector.source(dial, self.reading.clone())) else {
            return None;
        };
        let resumed = self.link.get()?.resumed();
        if !resumed {
            self.subscriptions.forget_inherited();
        }
        (self.position, self.progressed) = (0, Instant::now());
        self.subscriptions.request_fence();
        Some(resumed)
    }

    pub fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>, now: Instant) -> Linked<bool> {
        let more = self.link.get_mut().map_or(Ok(false), |source| source.read(cx, events));
        if !events.is_empty() {
            self.progressed = now;
        }
        more
    }

    pub fn answered(&mut self, request: u64, refusal: Option<String>) -> Option<Step> {
        let step = self.subscriptions.answered(request, refusal.clone())?;
        match (&step, refusal) {
            (Step::Subscribe(pattern), Some(reason)) => {
                warn!("{}: the source refuses `{pattern}`: {reason}", self.name)
            }
            (Step::Subscribe(pattern), None) => debug!("{}: subscribed to `{pattern}`", self.name),
            (Step::Unsubscribe(pattern), _) => debug!("{}: released `{pattern}`", self.name),
            (Step::Fence, _) => self.is_confirmed = true,
        }
        Some(step)
    }

    /// Sends the requests that are due, and acknowledgements.
    pub fn write(&mut self, cx: &mut Context<'_>, closing: Closing, listening: bool, now: Instant) -> Linked<()> {
        let Some(source) = self.link.get_mut() else {
            self.subscriptions.compact();
            return Ok(());
        };
        if now - self.retried >= REFUSAL_RETRY {
            self.retried = now;
            self.subscriptions.retry_refused();
        }
        if self.subscriptions.unanswered() == 0 || !listening {
            self.progressed = now;
        }
        self.subscriptions.send_due(closing, |number, step| source.request(number, step));
        self.flushed = source.flush(cx, listening)?;
        if now - self.progressed > self.patience {
            return Err(LinkError::Down(format!("no subscription has been answered for {:?}", self.patience)));
        }
        Ok(())
    }

    /// Drops the connection: over an error, or else to begin afresh.
    pub fn disconnect(&mut self, cx: &mut Context<'_>, error: Option<LinkError>) {
        (self.is_confirmed, self.flushed) = (false, true);
        self.subscriptions.disconnected();
        match error {
            Some(error) => self.link.fail(cx, error),
            None => self.link.renew(cx),
        }
    }
}
