//! Polls the channels of every node. A message published on one reaches replicas and the rest of a cluster, but each
//! node lists only its own subscribers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::session::{Reply, Role, Session};
use super::source::PATTERN_MARK;
use crate::connector::own_subscriptions::OwnSubscriptions;
use crate::connector::subscription_counts::SubscriptionCounts;
use crate::connector::watcher::poll_pause;
use crate::connector::{Dial, Endpoint, InterestSet, LinkError, Linked};
use crate::topic::Filter;

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

const NO_DISCOVERY: &str =
    "subscribers on replicas and other cluster nodes cannot be ruled out; give this user `+info +cluster|nodes`";

/// The other nodes by host and port, each with its connection or the reason why it has none.
type Others = BTreeMap<(String, u16), Linked<Session>>;

pub async fn run(dial: Dial, interval: Duration, interest: &InterestSet) -> Linked<Infallible> {
    let naming = dial.endpoint.naming();
    let mut first = Session::open(&dial).await?;
    let (mut others, mut counts) = (Others::new(), SubscriptionCounts::new(interest));
    let (mut next_discovery, mut undiscovered) = (Instant::now(), None);
    loop {
        if next_discovery <= Instant::now() {
            // A replica lists neither its primary's subscribers nor the other replicas'.
            Role::require_primary(first.ask_role().await?.0)?;
            undiscovered = (!discover(&dial, &mut first, &mut others).await?).then_some(NO_DISCOVERY);
            next_discovery = Instant::now() + DISCOVERY_INTERVAL;
        }
        let (began, received) = (Instant::now(), received_bytes(&first, &others));
        let mut channels = HashSet::default();
        let mut unnamed = survey(&mut first, &mut channels).await?;
        for ((host, port), node) in &mut others {
            let surveyed = match node {
                Ok(session) => survey(session, &mut channels).await,
                Err(error) => Err(error.clone()),
            };
            unnamed = unnamed.or(surveyed.unwrap_or_else(|error| {
                let reason = format!("the node {host}:{port} cannot be asked for its subscribers: {error}");
                *node = Err(error);
                Some(reason)
            }));
        }
        let pause = poll_pause(interval, began.elapsed(), received_bytes(&first, &others).saturating_sub(received));
        channels.retain(|channel: &Bytes| std::str::from_utf8(channel).is_ok());
        counts.replace(channels, |channel| Filter::exact(&naming.to_path(channel).unwrap_or_default()));
        counts.conclude(unnamed.or(undiscovered.map(String::from)));
        // A node that dies in a long pause must not pass for one whose subscribers stay as they are.
        let end = Instant::now() + pause;
        while end > Instant::now() + DISCOVERY_INTERVAL {
            sleep(DISCOVERY_INTERVAL).await;
            first.call(&["PING"]).await?;
        }
        sleep_until(end).await;
    }
}

fn received_bytes(first: &Session, others: &Others) -> usize {
    others.values().flatten().chain([first]).map(|session| session.wire.received_bytes).sum()
}

/// Adds a node's channels, and says why it may have other subscribers.
async fn survey(session: &mut Session, channels: &mut HashSet<Bytes>) -> Linked<Option<String>> {
    // The relay's own subscriptions come and go meanwhile, so those held before or after the question are both left out.
    let before = own(session);
    let listed = match session.call(&["PUBSUB", "CHANNELS"]).await? {
        Reply::Many(listed) => listed,
        Reply::Error(text) if !text.starts_with("NOPERM") && !text.starts_with("ERR") => {
            return Err(LinkError::Down(text));
        }
        _ => {
            return Err(LinkError::Refused(
                "channels cannot be listed; give this user `+pubsub|channels +pubsub|numsub +pubsub|numpat`".into(),
            ));
        }
    };
    let patterns = session.call(&["PUBSUB", "NUMPAT"]).await?;
    let mut held = own(session);
    for (holding, count) in before {
        held.entry(holding).and_modify(|later| *later = count.max(*later)).or_insert(count);
    }
    let own_count = |channel: &[u8]| held.get(&[b" ", channel].concat()).copied().unwrap_or(0);
    let (shared, foreign): (Vec<Bytes>, Vec<Bytes>) =
        listed.into_iter().partition(|channel| !held.is_empty() && own_count(channel) > 0);
    channels.extend(foreign.iter().map(|channel| Bytes::copy_from_slice(channel)));
    if !shared.is_empty() {
        match session.call(&[&["PUBSUB".into(), "NUMSUB".into()], &shared[..]].concat()).await? {
            Reply::Many(counts) => {
                let wanted = counts.chunks_exact(2).filter(|pair| number(&pair[1]) > own_count(&pair[0]));
                channels.extend(wanted.map(|pair| Bytes::copy_from_slice(&pair[0])));
            }
            _ => channels.extend(shared),
        }
    }
    let own_holders =
        || held.iter().filter(|(holding, _)| holding.starts_with(&[PATTERN_MARK as u8])).map(|(_, count)| *count);
    let (mut patterns, mut own_patterns) = (patterns, own_holders().count());
    // NUMPAT counts a pattern once however many hold it, so a client could hide behind one of the relay's own.
    if own_patterns > 0
        && let Reply::One(clients) = session.call(&["CLIENT", "LIST", "TYPE", "pubsub"]).await?
    {
        let total: usize =
            clients.split(|byte| *byte == b' ').filter_map(|field| field.strip_prefix(b"psub=")).map(number).sum();
        (patterns, own_patterns) = (Reply::One(total.to_string().into()), own_holders().sum());
    }
    Ok(match patterns {
        Reply::One(count) if number(&count) <= own_patterns => None,
        Reply::One(count) => Some(format!(
            "Redis has {} pattern subscription(s) (PSUBSCRIBE), which it cannot name. Subscribe to channels by name, or state demand with leases",
            number(&count) - own_patterns
        )),
        _ => Some("pattern subscriptions cannot be ruled out; give this user `+pubsub|numpat`".into()),
    })
}

fn own(session: &Session) -> HashMap<Vec<u8>, usize> {
    let mut held = HashMap::default();
    OwnSubscriptions::visit(session.peer, |_, holding| *held.entry(holding.into()).or_default() += 1);
    held
}

fn number(digits: &[u8]) -> usize {
    String::from_utf8_lossy(digits).parse().unwrap_or(0)
}

/// Brings `others` up to date. False if this user may not ask.
async fn discover(dial: &Dial, first: &mut Session, others: &mut Others) -> Linked<bool> {
    let (mut found, clustered) = match first.call(&["CLUSTER", "NODES"]).await? {
        Reply::One(nodes) => (cluster_nodes(&String::from_utf8_lossy(&nodes)), true),
        Reply::Error(text) if text.starts_with("NOPERM") => return Ok(false),
        _ => match replicas(first).await? {
            Some(replicas) => (replicas, false),
            None => return Ok(false),
        },
    };
    let mut previous = std::mem::take(others);
    while let Some(address) = found.pop() {
        if others.contains_key(&address) {
            continue;
        }
        let mut node = match previous.remove(&address) {
            Some(Ok(session)) => Ok(session),
            _ => connect(dial, &address).await,
        };
        if let Some(session) = node.as_mut().ok().filter(|_| !clustered) {
            found.extend(replicas(session).await.ok().flatten().unwrap_or_default());
        }
        others.insert(address, node);
    }
    Ok(true)
}

async fn connect(dial: &Dial, (host, port): &(String, u16)) -> Linked<Session> {
    let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
    let url = format!("{}://{host}:{port}", dial.url().scheme())
        .parse()
        .map_err(|_| LinkError::Down("its address is malformed".into()))?;
    Session::open(&dial.through(Arc::new(Endpoint { urls: vec![url], ..(*dial.endpoint).clone() }))).await
}

/// Reads lines such as `ID 10.0.0.2:6379@16379 master - 0 0 1 connected 0-5460`.
fn cluster_nodes(text: &str) -> Vec<(String, u16)> {
    let node = |line: &str| {
        let mut words = line.split(' ').skip(1);
        let (host, port) = words.next()?.split('@').next()?.rsplit_once(':')?;
        let usable = words.next()?.split(',').all(|flag| !matches!(flag, "myself" | "fail" | "noaddr" | "handshake"));
        usable.then_some((host.to_owned(), port.parse().ok()?))
    };
    text.lines().filter_map(node).collect()
}

/// Reads lines such as `slave0:ip=10.0.0.3,port=6379,state=online`.
async fn replicas(session: &mut Session) -> Linked<Option<Vec<(String, u16)>>> {
    let Reply::One(info) = session.call(&["INFO", "replication"]).await? else { return Ok(None) };
    let replica = |line: &str| {
        let (host, rest) = line.strip_prefix("slave")?.split_once(":ip=")?.1.split_once(",port=")?;
        Some((host.to_owned(), rest.split(',').next()?.parse().ok().filter(|port| *port != 0)?))
    };
    Ok(Some(String::from_utf8_lossy(&info).lines().filter_map(replica).collect()))
}
