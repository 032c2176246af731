//! The bindings on the topic exchange: changes from the event exchange, snapshots from the management API.

use std::convert::Infallible;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::AMQPValue;
use foldhash::HashSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::frames::Delivery;
use super::management::{Binding, Management};
use super::session::{DATA, Frame, Session, classic, method, short, virtual_host};
use super::{NAMING, properties, tables};
use crate::connector::endpoint::{Holder, Purpose};
use crate::connector::subscription_counts::SubscriptionCounts;
use crate::connector::watcher::poll_pause;
use crate::connector::{Dial, InterestSet, LinkError, Linked, RabbitMq};
use crate::demand::Knowledge;
use crate::topic::Filter;

const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30);
/// How long the broker may take to report the watcher's own binding.
const SELF_TEST: Duration = Duration::from_secs(2);

impl Binding {
    /// Levels after a `#` cannot narrow a filter, so they are left to the broker.
    fn filter(&self) -> Filter {
        NAMING.read_filter(&self.routing_key, "*", "#", 0)
    }
}

enum Change {
    Bound(Binding),
    Unbound(Binding),
    /// Only a snapshot can tell what is left.
    Unclear,
}

pub async fn run(dial: Dial, interval: Duration, interest: &InterestSet) -> Linked<Infallible> {
    let (mut counts, management) = (SubscriptionCounts::new(interest), Management::of(&dial));
    let mut session = match (listen(&dial).await, &management) {
        (Err(LinkError::Refused(cause)), Some(management)) => {
            warn!("polling bindings, since {cause}");
            loop {
                let (bindings, pause) = snapshot(&dial, management, interval).await?;
                counts.replace(bindings, Binding::filter);
                counts.conclude(None);
                sleep(pause).await;
            }
        }
        (session, _) => session?,
    };
    if management.is_none() {
        interest.know(Knowledge::Unknown(
            "bindings older than the relay's connection cannot be listed; set `demand.managementUrl`".into(),
        ));
    }
    let (mut snapshot_due, mut pause) = (Instant::now(), interval);
    loop {
        let mut changes = Vec::new();
        let waiting = snapshot_due > Instant::now();
        if waiting {
            changes.extend(timeout_at(snapshot_due, next_change(&dial, &mut session)).await.ok().transpose()?);
        } else if let Some(management) = &management {
            // Changes made meanwhile are applied after the snapshot. Each is a statement, so repeating one is harmless.
            let mut snapshot = std::pin::pin!(snapshot(&dial, management, interval));
            let (bindings, rest) = loop {
                tokio::select! {
                    bindings = &mut snapshot => break bindings?,
                    change = next_change(&dial, &mut session) => changes.push(change?),
                }
            };
            pause = rest;
            counts.replace(bindings, Binding::filter);
            counts.conclude(None);
        }
        if !waiting {
            snapshot_due = Instant::now() + SNAPSHOT_INTERVAL.max(pause);
        }
        for change in changes {
            match change {
                Change::Bound(binding) => counts.insert(binding, Binding::filter),
                Change::Unbound(binding) => counts.remove(&binding),
                Change::Unclear => snapshot_due = snapshot_due.min(Instant::now() + pause),
            }
        }
    }
}

/// The event exchange lives in the default virtual host, and reports on all of them.
async fn listen(dial: &Dial) -> Linked<Session> {
    let attempt = async {
        let mut session = Session::open(dial, &dial.name(Purpose::Watch), "/").await?;
        let declared = session
            .call(DATA, method!(queue::Queue::Declare { exclusive: true, auto_delete: true, arguments: classic() }))
            .await??;
        let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(queue::DeclareOk { queue, .. })) = declared else {
            return Err(LinkError::Down("the broker did not declare a queue".into()));
        };
        for key in ["binding.*", "exchange.deleted"] {
            let bind = method!(queue::Queue::Bind {
                queue: queue.clone(),
                exchange: short(EVENT_EXCHANGE),
                routing_key: short(key)
            });
            session.call(DATA, bind).await??;
        }
        session.call(DATA, method!(basic::Basic::Consume { queue, no_ack: true })).await??;
        let silent = |_| LinkError::Refused("the broker does not report the watcher's own binding".into());
        timeout(SELF_TEST, first_binding(&mut session)).await.map_err(silent)??;
        Ok(session)
    };
    attempt.await.map_err(|error| match error {
        LinkError::Refused(cause) => LinkError::Refused(format!(
            "binding events cannot be read ({cause}). Enable the `rabbitmq_event_exchange` plugin, and let this user declare \
             `amq.gen*` queues and read `{EVENT_EXCHANGE}` in the virtual host `/`"
        )),
        other => other,
    })
}

/// Some versions leave the events off without a word. Where they are on, the second binding is reported under the first.
async fn first_binding(session: &mut Session) -> Linked<()> {
    loop {
        if let Frame::Delivery(event) = session.next().await?
            && properties::parse(&event.properties)
                .headers()
                .as_ref()
                .is_some_and(|all| all.contains_key("source_name"))
        {
            return Ok(());
        }
    }
}

async fn next_change(dial: &Dial, session: &mut Session) -> Linked<Change> {
    loop {
        match session.next().await? {
            Frame::Delivery(event) => {
                if let Some(change) = read_event(dial, &event) {
                    return Ok(change);
                }
            }
            Frame::Closed(_, failure) => return Err(failure.into()),
            _ => {}
        }
    }
}

fn read_event(dial: &Dial, event: &Delivery) -> Option<Change> {
    let properties = properties::parse(&event.properties);
    let headers = properties.headers().as_ref()?.inner();
    let header = |name: &str| headers.get(name).and_then(tables::text);
    let exchange = header(if event.key == "exchange.deleted" { "name" } else { "source_name" })?;
    if header("vhost")? != virtual_host(dial) || exchange != RabbitMq::of(&dial.endpoint).exchange {
        return None;
    }
    let Some((destination, routing_key)) = header("destination_name").zip(header("routing_key")) else {
        return Some(Change::Unclear);
    };
    // Bindings that differ only in their arguments are one here, and events spell arguments unlike the snapshot.
    let has_arguments =
        matches!(headers.get("arguments"), Some(AMQPValue::FieldArray(arguments)) if !arguments.is_empty());
    (dial.holder(&destination) == Holder::Subscriber).then(|| match &event.key[..] {
        b"binding.created" => Change::Bound(Binding { destination, routing_key }),
        _ if has_arguments => Change::Unclear,
        _ => Change::Unbound(Binding { destination, routing_key }),
    })
}

/// The subscribers' bindings, and how long the broker is to be left alone after that.
async fn snapshot(dial: &Dial, management: &Management, interval: Duration) -> Linked<(HashSet<Binding>, Duration)> {
    let began = Instant::now();
    let (bindings, bytes) = management.bindings().await?;
    let subscribers = bindings.into_iter().filter(|binding| dial.holder(&binding.destination) == Holder::Subscriber);
    Ok((subscribers.collect(), poll_pause(interval, began.elapsed(), bytes)))
}
