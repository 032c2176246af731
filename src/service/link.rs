//! The one reconnect loop: for sources, sinks, demand watchers and the cluster's link alike. It never gives up.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::{Sleep, sleep};
use tracing::{info, warn};

use crate::connector::{Dial, LinkError, Linked};

/// The log target of lines that end a warning, and so repeat as often as it does.
pub const RECOVERIES: &str = module_path!();
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// A link that lasts this long has ended the outage before it.
const STABLE: Duration = Duration::from_secs(1);

enum Phase<T> {
    Waiting(Pin<Box<Sleep>>),
    Connecting(BoxFuture<'static, Linked<T>>),
    Up(T, Instant),
}

pub struct Link<T> {
    dial: Dial,
    role: &'static str,
    phase: Phase<T>,
    outage_began: Instant,
    /// Why the link is down. `None` while it is up, and before the first attempt has ended.
    pub error: Option<LinkError>,
    pub connects: u64,
}

impl<T> Link<T> {
    pub fn new(dial: Dial, role: &'static str) -> Self {
        Self {
            dial,
            role,
            phase: Phase::Waiting(Box::pin(sleep(Duration::ZERO))),
            outage_began: Instant::now(),
            error: None,
            connects: 0,
        }
    }

    pub fn get(&self) -> Option<&T> {
        if let Phase::Up(link, _) = &self.phase { Some(link) } else { None }
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        if let Phase::Up(link, _) = &mut self.phase { Some(link) } else { None }
    }

    pub fn up_for(&self) -> Option<Duration> {
        if let Phase::Up(_, since) = &self.phase { Some(since.elapsed()) } else { None }
    }

    /// Why the link is not up, in words.
    pub fn trouble(&self) -> Option<String> {
        let cause = || self.error.as_ref().map_or("still connecting".into(), ToString::to_string);
        self.get().is_none().then(|| format!("{} {}: {}", self.role, self.dial.endpoint, cause()))
    }

    /// Works toward a connection. Ready once for each attempt, with its outcome.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        connect: impl Fn(Dial) -> BoxFuture<'static, Linked<T>>,
    ) -> Poll<Linked<()>> {
        if let Phase::Waiting(pause) = &mut self.phase {
            std::task::ready!(pause.poll_unpin(cx));
            self.phase = Phase::Connecting(connect(self.dial.clone()));
        }
        let Phase::Connecting(attempt) = &mut self.phase else { return Poll::Pending };
        match std::task::ready!(attempt.poll_unpin(cx)) {
            Ok(link) => {
                if self.error.take().is_some() {
                    info!("{}: {} {} is connected", self.dial.user, self.role, self.dial.server());
                }
                self.connects += 1;
                self.phase = Phase::Up(link, Instant::now());
                Poll::Ready(Ok(()))
            }
            Err(error) => {
                self.fail(cx, error.clone());
                Poll::Ready(Err(error))
            }
        }
    }

    /// Drops the connection. The pause before the next attempt grows with the outage, and has jitter.
    pub fn fail(&mut self, cx: &mut Context<'_>, error: LinkError) {
        if self.up_for().is_some_and(|time| time >= STABLE) || matches!(error, LinkError::Poisoned(_)) {
            self.outage_began = Instant::now();
        }
        if self.error.as_ref().is_none_or(|last| last.to_string() != error.to_string()) {
            warn!("{}: {} {}: {error}; trying again", self.dial.user, self.role, self.dial.server());
        }
        let pause = (self.outage_began.elapsed() / 4).max(SHORTEST_PAUSE).min(self.dial.endpoint.longest_pause);
        self.dial.attempt += 1;
        self.error = Some(error);
        self.pause(cx, pause.mul_f64(0.5 + fastrand::f64() / 2.0));
    }

    /// Gives up an attempt that is under way. The next [`Self::poll`] makes another.
    pub fn abort(&mut self, cx: &mut Context<'_>) {
        if matches!(self.phase, Phase::Connecting(_)) {
            self.renew(cx);
        }
    }

    /// Drops a healthy connection and makes another.
    pub fn renew(&mut self, cx: &mut Context<'_>) {
        self.pause(cx, SHORTEST_PAUSE);
    }

    fn pause(&mut self, cx: &mut Context<'_>, time: Duration) {
        self.phase = Phase::Waiting(Box::pin(sleep(time)));
        cx.waker().wake_by_ref();
    }
}
