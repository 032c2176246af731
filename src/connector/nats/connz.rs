//! Demand on NATS, polled from each server's list of connections.
//!
//! Only the server's own cluster, and those that gateways join to it, are asked. The subscribers beyond a leaf link show
//! as that link's subscriptions, and an answer from there could be large enough to break it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::frames::{Delivery, Frame};
use super::read_filter;
use super::session::{Session, fatal};
use crate::connector::endpoint::{Holder, Purpose};
use crate::connector::subscription_counts::SubscriptionCounts;
use crate::connector::watcher::poll_pause;
use crate::connector::{Dial, InterestSet, LinkError, Linked};
use crate::demand::Knowledge;

const CONNZ: &str = "$SYS.REQ.ACCOUNT.PING.CONNZ";
/// Connections a page. Each page costs the server a pass over all of them, so it is not small.
const PAGE: usize = 2000;
/// Connections that close move the later ones forward, so pages overlap.
const OVERLAP: usize = 50;
/// A server passes every request on to its leaf links, even one that nobody there will answer.
const PAUSE_BESIDE_LEAVES: Duration = Duration::from_secs(1);
/// How long the other servers' answers may trail the first.
const TRAIL: Duration = Duration::from_millis(100);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(60);
const DISCOVERY_TIME: Duration = Duration::from_secs(1);
/// Held by a leaf link whose far end has gateways.
const GATEWAY_REPLIES: &str = "_GR_.>";

#[derive(Deserialize)]
struct Reply {
    server: Server,
    data: Page,
}

#[derive(Deserialize)]
struct Server {
    id: String,
    name: String,
    #[serde(default)]
    cluster: String,
}

#[derive(Deserialize)]
struct Page {
    offset: usize,
    total: usize,
    connections: Vec<Connection>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Connection {
    cid: u64,
    kind: String,
    name: String,
    subscriptions_list: Vec<String>,
}

impl Connection {
    fn is_leaf(&self) -> bool {
        self.kind == "Leafnode"
    }
}

/// One server's pages so far. They are in the order of the connections' ids.
#[derive(Default)]
struct Pages {
    last_id: u64,
    subjects: HashSet<String>,
    has_leaves: bool,
}

impl Pages {
    /// Returns the offset of the next page, if there is one.
    fn add(&mut self, page: Page, is_subscriber: impl Fn(&str) -> bool) -> Option<usize> {
        if page.offset > 0 && page.connections.first().is_none_or(|first| first.cid > self.last_id) {
            return Some(page.offset.saturating_sub(PAGE / 2));
        }
        let (count, end) = (page.connections.len(), page.offset + page.connections.len());
        self.last_id = page.connections.last().map_or(0, |last| last.cid).max(self.last_id);
        for connection in page.connections.into_iter().filter(|connection| is_subscriber(&connection.name)) {
            self.has_leaves |= connection.is_leaf();
            self.subjects.extend(connection.subscriptions_list);
        }
        (count > OVERLAP && end < page.total).then(|| end - OVERLAP)
    }
}

#[derive(Default)]
struct Listed {
    whole: Pages,
    next: Option<Pages>,
    asked: Option<Instant>,
}

/// The other clusters. Those with a leaf link that holds the watcher's own inbox are reached through that link.
#[derive(Default)]
struct Discovery {
    began: Option<Instant>,
    answered: BTreeSet<String>,
    beyond_leaves: BTreeSet<String>,
    joined: BTreeSet<String>,
    has_ended: bool,
}

struct Poller<'a> {
    dial: Dial,
    session: Session,
    counts: SubscriptionCounts<'a, String>,
    servers: HashMap<String, Listed>,
    discovery: Discovery,
    /// When the round began, when its last answer came, and the size of its answers.
    asked: Instant,
    answered: Option<Instant>,
    bytes: usize,
}

fn unusable(cause: &str) -> LinkError {
    LinkError::Refused(format!(
        "subscribers cannot be listed ({cause}). Allow this user to publish to `{CONNZ}` and subscribe to `_INBOX.>`, or set `demand.leafUrl`"
    ))
}

/// Each server of a cluster answers for itself, and nothing marks the last answer. So a server's subscriptions stand
/// until it answers again, or has been silent for long enough to have lost its clients.
pub async fn watch(dial: Dial, interval: Duration, interest: &InterestSet) -> Linked<Infallible> {
    let session = Session::open_for_requests(&dial, &dial.name(Purpose::Watch)).await?;
    let (counts, patience) = (SubscriptionCounts::new(interest), dial.endpoint.patience());
    let (servers, discovery) = Default::default();
    let mut poller =
        Poller { dial, session, counts, servers, discovery, asked: Instant::now(), answered: None, bytes: 0 };
    loop {
        poller.ask();
        let is_paging = |poller: &Poller| poller.servers.values().any(|server| server.next.is_some());
        let trail = |poller: &Poller| match poller.answered {
            Some(at) if !is_paging(poller) => at + TRAIL.min(interval),
            at => at.unwrap_or(poller.asked) + patience,
        };
        poller.read_until(trail).await?;
        match poller.answered {
            None if poller.servers.is_empty() => return Err(unusable("no server answers")),
            // Rights that were enough a moment ago are not the cause.
            None => return Err(LinkError::Down("no server lists its subscribers any more".into())),
            Some(_) if is_paging(&poller) => {}
            Some(_) => match poller.discover() {
                true => poller.counts.conclude(None),
                false => interest.know(Knowledge::Provisional),
            },
        }
        let is_silent = |server: &Listed| server.asked.is_some_and(|at| at.elapsed() > patience);
        if poller.servers.extract_if(|_, server| is_silent(server)).count() > 0 {
            poller.recount();
        }
        let has_leaves = poller.servers.values().any(|server| server.whole.has_leaves);
        let interval = if has_leaves { interval.max(PAUSE_BESIDE_LEAVES) } else { interval };
        let next = |poller: &Poller| {
            let answered = poller.answered.unwrap_or(poller.asked);
            answered + poll_pause(interval, answered - poller.asked, poller.bytes)
        };
        poller.read_until(next).await?;
    }
}

impl Poller<'_> {
    fn ask(&mut self) {
        self.asked = Instant::now();
        self.answered = None;
        self.bytes = 0;
        for server in self.servers.values_mut() {
            server.asked.get_or_insert(self.asked);
            server.next = None;
        }
        let others = self.discovery.joined.iter().map(|cluster| json!({"cluster": cluster, "exact_match": true}));
        for servers in others.chain([self.session.info.own_servers()]).collect::<Vec<_>>() {
            self.ask_for_page(servers, 0, "first");
        }
    }

    fn ask_for_page(&mut self, mut request: Value, offset: usize, token: &str) {
        request["subscriptions"] = true.into();
        request["offset"] = offset.into();
        request["limit"] = PAGE.into();
        self.session.publish(CONNZ.as_bytes(), Some(token), b"", request.to_string().as_bytes());
    }

    async fn read_until(&mut self, deadline: impl Fn(&Self) -> Instant) -> Linked<()> {
        while let Ok(frame) = timeout_at(deadline(self), self.session.next()).await {
            match frame? {
                Frame::Message(reply) => self.read(&reply)?,
                Frame::Error(text) if text.starts_with("Permissions") => return Err(unusable(&text)),
                Frame::Error(text) => return Err(fatal(&text)),
                _ => {}
            }
        }
        Ok(())
    }

    fn read(&mut self, reply: &Delivery) -> Linked<()> {
        let (now, token) = (Instant::now(), self.session.reply_token(reply));
        if reply.status().is_some() {
            return Err(unusable("no server offers CONNZ"));
        }
        // An ordinary subscriber may answer what looks like a request.
        let Ok(Reply { server, data }) = serde_json::from_str(&String::from_utf8_lossy(&reply.payload)) else {
            return Ok(());
        };
        if token == Some("discovery") {
            let is_beyond = data.connections.iter().any(Connection::is_leaf);
            self.discovery.beyond_leaves.extend(is_beyond.then(|| server.cluster.clone()));
            self.discovery.answered.insert(server.cluster);
            return Ok(());
        }
        let info = &self.session.info;
        let is_own = if info.is_clustered() { server.cluster == info.cluster } else { server.name == info.server_name };
        let is_first = token == Some("first") && (is_own || self.discovery.joined.contains(&server.cluster));
        let pages = if is_first { Some(Pages::default()) } else { self.take_pages(&server.id, token) };
        let Some(mut pages) = pages else { return Ok(()) };
        self.answered = Some(now);
        self.bytes += reply.payload.len();
        let next = pages.add(data, |name| self.dial.holder(name) == Holder::Subscriber);
        let listed = self.servers.entry(server.id.clone()).or_default();
        listed.asked = next.map(|_| now);
        if let Some(offset) = next {
            listed.next = Some(pages);
            self.ask_for_page(
                json!({"server_name": server.name, "exact_match": true}),
                offset,
                &page_token(&server.id),
            );
        } else if std::mem::replace(&mut listed.whole, pages).subjects != listed.whole.subjects {
            self.recount();
        }
        Ok(())
    }

    fn take_pages(&mut self, id: &str, token: Option<&str>) -> Option<Pages> {
        self.servers.get_mut(id).filter(|_| token == Some(&page_token(id)))?.next.take()
    }

    fn recount(&mut self) {
        let subjects = self.servers.values().flat_map(|server| &server.whole.subjects).cloned().collect();
        self.counts.replace(subjects, |subject| read_filter(subject));
    }

    /// Looks for other clusters when that is due. Returns whether the last round has asked all that there are.
    fn discover(&mut self) -> bool {
        let is_spoke = self.servers.values().any(|server| server.whole.subjects.contains(GATEWAY_REPLIES));
        if !self.session.info.is_clustered() || is_spoke {
            return true;
        }
        let Discovery { began, answered, beyond_leaves, joined, has_ended } = &mut self.discovery;
        if began.is_none_or(|at| at.elapsed() >= DISCOVERY_INTERVAL) {
            *began = Some(Instant::now());
            let request = json!({"filter_subject": format!("{}discovery", self.session.inbox), "limit": 16});
            self.session.publish(CONNZ.as_bytes(), Some("discovery"), b"", request.to_string().as_bytes());
        } else if began.is_some_and(|at| at.elapsed() >= DISCOVERY_TIME) {
            answered.retain(|cluster| {
                !cluster.is_empty() && *cluster != self.session.info.cluster && !beyond_leaves.contains(cluster)
            });
            *has_ended |= answered == joined;
            joined.clone_from(answered);
        }
        *has_ended
    }
}

fn page_token(server_id: &str) -> String {
    format!("page{:08x}", crc32fast::hash(server_id.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_connection_is_missed_however_many_close_between_two_pages() {
        for closing in [0, OVERLAP - 1, OVERLAP, 700, PAGE - 1] {
            let (mut open, mut pages, mut next) = (Vec::from_iter(1..=9000), Pages::default(), Some(0));
            while let Some(offset) = next {
                let row =
                    |&cid: &u64| Connection { cid, subscriptions_list: vec![cid.to_string()], ..Default::default() };
                let connections = open.iter().skip(offset).take(PAGE).map(row).collect();
                next = pages.add(Page { offset, total: open.len(), connections }, |_| true);
                open.drain(..closing.min(open.len() / 4));
            }
            assert!(open.iter().all(|cid| pages.subjects.contains(&cid.to_string())), "{closing}");
        }
    }
}
