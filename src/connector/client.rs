//! A source and a sink behind plain async calls, for programs that are no relay. Neither reconnects.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::{Dial, LinkError, Linked, Reading, Sink, Source, Writing};
use crate::demand::{Closing, Subscriptions};
use crate::engine::{Query, Refusal, Sighting, SinkEvent, SourceEvent};
use crate::topic::{Address, Filter, Message, Naming, Selector};

/// How long a broker must have sent no value for a look to be over.
const QUIET: Duration = Duration::from_millis(400);

pub struct Publisher {
    sink: Box<dyn Sink>,
    naming: Naming,
    patience: Duration,
}

pub struct Subscriber {
    source: Box<dyn Source>,
    naming: Naming,
    selector: Selector,
    subscriptions: Subscriptions,
    received: u64,
    ready: Vec<(String, Message)>,
}

fn refused(refusal: Refusal) -> LinkError {
    LinkError::Refused(match refusal {
        Refusal::InvalidName => "the server cannot take this name".into(),
        Refusal::TooLarge { limit } => format!("the message is larger than the server's limit of {limit} bytes"),
        Refusal::Unrouted => "no queue is bound for it".into(),
        Refusal::Permanent(reason)
        | Refusal::Temporary(reason)
        | Refusal::Full(reason)
        | Refusal::Unavailable(reason) => reason,
    })
}

impl Publisher {
    /// `image` holds every path that will be published to.
    pub async fn connect(dial: Dial, image: Filter) -> Linked<Self> {
        Self::open(dial, Writing { image: vec![image], ..Writing::default() }).await
    }

    pub async fn open(dial: Dial, writing: Writing) -> Linked<Self> {
        let (naming, patience) = (dial.endpoint.naming(), dial.endpoint.patience());
        Ok(Self { sink: dial.endpoint.clone().connector().sink(dial, writing).await?, naming, patience })
    }

    /// Returns once the server has confirmed them all.
    pub async fn publish(&mut self, messages: impl IntoIterator<Item = (impl AsRef<str>, Message)>) -> Linked<()> {
        let (mut messages, mut unconfirmed, mut events) = (messages.into_iter().peekable(), 0, Vec::new());
        let mut unblocked = Instant::now();
        poll_fn(|cx| {
            loop {
                let more = self.sink.read(cx, &mut events)?;
                for event in events.drain(..) {
                    match event {
                        SinkEvent::Confirmed(count) => unconfirmed -= count,
                        // As with any other kind of server, a publisher needs no subscriber.
                        SinkEvent::Refused(Refusal::Unrouted) => unconfirmed -= 1,
                        SinkEvent::Refused(refusal) => return Poll::Ready(Err(refused(refusal))),
                        SinkEvent::Denied { reason, .. } => return Poll::Ready(Err(LinkError::Refused(reason))),
                        _ => {}
                    }
                }
                while let Some((path, message)) = messages.next_if(|_| self.sink.has_room()) {
                    let name = self.naming.to_name(path.as_ref()).ok_or(Refusal::InvalidName).map_err(refused)?;
                    self.sink
                        .write(&Address { path: path.as_ref().into(), name: name.into() }, &message)
                        .map_err(refused)?;
                    unconfirmed += 1;
                }
                self.sink.fence();
                self.sink.flush(cx, true)?;
                match self.sink.blocked() {
                    Some(reason) if unblocked.elapsed() > self.patience => {
                        return Poll::Ready(Err(LinkError::Down(reason.into())));
                    }
                    Some(_) => {}
                    None => unblocked = Instant::now(),
                }
                match messages.peek() {
                    None if unconfirmed == 0 => return Poll::Ready(Ok(())),
                    next if more || (next.is_some() && self.sink.has_room()) => {}
                    _ => return Poll::Pending,
                }
            }
        })
        .await
    }

    /// The values that the server holds under this publisher's name. A broker is asked about `image`, and then about
    /// each of the `expected` paths that it has not shown.
    pub async fn copies(&mut self, image: &[Filter], expected: &[Arc<str>]) -> Linked<BTreeSet<Arc<str>>> {
        let mut found = BTreeSet::new();
        let Some(queue) = self.sink.capabilities().queue else {
            self.sink.query(Query::List { checksum: fastrand::u64(..) });
            while !self.hear(&mut found).await?.iter().any(|event| matches!(event, SinkEvent::Listed { .. })) {}
            return Ok(found);
        };
        self.look(image, &mut found).await?;
        let unseen: Vec<_> =
            expected.iter().filter(|path| !found.contains(*path)).map(|path| Filter::exact(path)).collect();
        for paths in unseen.chunks(queue.length / 4) {
            self.look(paths, &mut found).await?;
        }
        Ok(found)
    }

    /// Subscribes until a probe has been answered with nothing around it, since values may trail the answers.
    async fn look(&mut self, filters: &[Filter], found: &mut BTreeSet<Arc<str>>) -> Linked<()> {
        for filter in filters {
            self.sink.query(Query::Look(filter.clone()));
        }
        let mut is_answered = false;
        while !is_answered {
            self.sink.query(Query::Probe(fastrand::u64(..)));
            while let Ok(events) = timeout(QUIET, self.hear(found)).await {
                is_answered |= events?.iter().any(|event| matches!(event, SinkEvent::Probed(_)));
            }
        }
        for filter in filters {
            self.sink.query(Query::EndLook(filter.clone()));
        }
        Ok(())
    }

    /// At least one event. Safe to cancel.
    async fn hear(&mut self, found: &mut BTreeSet<Arc<str>>) -> Linked<Vec<SinkEvent>> {
        let mut events = Vec::new();
        poll_fn(|cx| {
            self.sink.flush(cx, true)?;
            while self.sink.read(cx, &mut events)? && events.is_empty() {}
            if events.is_empty() { Poll::Pending } else { Poll::Ready(Ok::<_, LinkError>(())) }
        })
        .await?;
        for event in &events {
            if let SinkEvent::Seen(path, Sighting::Ours { .. }) = event {
                found.insert(path.clone());
            }
        }
        Ok(events)
    }

    pub async fn close(mut self) {
        self.sink.close(true);
        let _ = poll_fn(|cx| Poll::Ready(self.sink.flush(cx, false))).await;
    }
}

impl Subscriber {
    /// Returns once the server has confirmed the subscription.
    pub async fn connect(dial: Dial, selector: Selector) -> Linked<Self> {
        let (endpoint, mut subscriptions) = (dial.endpoint.clone(), Subscriptions::default());
        let (connector, naming) = (endpoint.connector(), endpoint.naming());
        for native in selector.patterns().iter().flat_map(|pattern| connector.narrowest(pattern)) {
            subscriptions.want(&native);
        }
        let source = connector.source(dial, Reading::Passing).await?;
        let mut subscriber = Self { source, naming, selector, subscriptions, received: 0, ready: Vec::new() };
        subscriber
            .until(|subscriber| subscriber.subscriptions.requests() > 0 && subscriber.subscriptions.unanswered() == 0)
            .await?;
        Ok(subscriber)
    }

    /// At least one message, each with its path. Safe to cancel.
    pub async fn next(&mut self) -> Linked<Vec<(String, Message)>> {
        self.until(|subscriber| !subscriber.ready.is_empty()).await.map(|()| std::mem::take(&mut self.ready))
    }

    async fn until(&mut self, is_done: impl Fn(&Self) -> bool) -> Linked<()> {
        let mut events = Vec::new();
        poll_fn(|cx| {
            while !is_done(self) {
                let more = self.source.read(cx, &mut events)?;
                events.drain(..).try_for_each(|event| self.take(event))?;
                let window = self.source.capabilities().max_requests;
                self.subscriptions
                    .send_due(Closing::default(), window, 0, |number, step| self.source.request(number, step));
                self.source.acknowledge(self.received);
                self.source.flush(cx, true)?;
                if !more && !is_done(self) {
                    return Poll::Pending;
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    fn take(&mut self, event: SourceEvent) -> Linked<()> {
        match event {
            SourceEvent::Probed(_) | SourceEvent::Witness(_) => {}
            SourceEvent::Answered { refusal: Some(reason), .. } => {
                return Err(LinkError::Refused(format!("the subscription is refused: {reason}")));
            }
            SourceEvent::Answered { request, .. } => drop(self.subscriptions.answered(request, None)),
            SourceEvent::Message { name, tag, message, .. } => {
                self.received += 1;
                let counts = |path: &String| {
                    self.selector.patterns().iter().any(|pattern| pattern.matches(path) && pattern.may_cross(path))
                        && (tag == 0 || self.subscriptions.covering(path).is_none_or(|(_, oldest)| oldest == tag))
                };
                let path = self.naming.to_path(&name).filter(counts);
                self.ready.extend(path.map(|path| (path, message)));
            }
        }
        Ok(())
    }
}
