//! Finds out whether a stream could take the sink's messages, and which subjects are known to belong to one.
//!
//! Nothing may be published until JetStream has listed its streams, since a message for one that has no leader looks
//! like a message that nobody listens to. Streams that no list shows give themselves away by their acknowledgements.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::session::{Session, api_error};
use super::streams::{Description, StreamId};
use super::write_filter;
use crate::connector::{Dial, Watcher};
use crate::topic::{Filter, Index};

const LIST: &str = "$JS.API.STREAM.LIST";
const NAMES: &str = "$JS.API.STREAM.NAMES";
const INFO: &str = "$JS.API.INFO";
const STATZ: &str = "$SYS.REQ.ACCOUNT.PING.STATZ";
/// JetStream's errors for an account, or a server, that has it switched off.
const NOT_ENABLED: [u64; 2] = [10039, 10076];
const NOT_FOUND: u64 = 10059;
/// A cluster that has just lost its leader lists nothing for seconds. After this long, an earlier list serves.
const PATIENCE: Duration = Duration::from_millis(500);
/// No election is silent for so long. The requests then only reach some subscriber to `>`.
const SILENCE: Duration = Duration::from_secs(15);
/// How often a server without JetStream is asked whether it has gained a leaf link.
const LEAF_CHECK: Duration = Duration::from_secs(10);
/// How often one stream is asked about, at most.
const ASK_PAUSE: Duration = Duration::from_secs(2);
const MAX_DOUBTS: usize = 4096;

/// On which connection a path's stream has been silent.
#[derive(PartialEq)]
enum Doubt {
    New,
    Inherited,
}

/// Whether there is a leaf link, beyond which anything could be.
#[derive(Clone, Copy, PartialEq)]
enum Leaves {
    Asked,
    None,
    Some,
    /// The user may not ask, or nobody answers.
    Unknown,
}

#[derive(Default)]
struct Listing {
    streams: BTreeMap<String, Description>,
    /// The streams that have no leader, so that the list omits their subjects.
    missing: BTreeSet<String>,
    /// Newer servers list some of those too.
    leaderless: BTreeSet<String>,
    /// How many questions are open about whether any of those matters.
    questions: usize,
}

pub(super) struct Directory {
    dial: Dial,
    /// Every subject that the sink could publish to.
    image: Vec<Filter>,
    captured: Index<StreamId>,
    is_listed: bool,
    may_list: bool,
    /// This server has JetStream, or another has answered.
    has_jetstream: bool,
    leaves: Leaves,
    leaves_asked: Instant,
    /// When JetStream last answered anything, or else when the link was made.
    heard: Instant,
    is_overdue: bool,
    listing: Listing,
    /// The streams that had a leader at the last list.
    running: BTreeSet<String>,
    doubted: BTreeMap<String, Doubt>,
    /// The streams that have been asked about, each with the time. The answer comes under its position.
    asked: Vec<(StreamId, Instant)>,
}

impl Directory {
    pub fn open(dial: Dial, image: Vec<Filter>, session: &mut Session) -> Self {
        let (may_list, now) = (session.info.jetstream || !session.info.cluster.is_empty(), Instant::now());
        let captured = dial.streams.lock().index();
        let doubted = std::mem::take(&mut dial.streams.lock().doubted);
        let mut directory = Self {
            dial,
            image,
            captured,
            is_listed: !may_list,
            may_list,
            has_jetstream: session.info.jetstream,
            leaves: Leaves::Asked,
            leaves_asked: now,
            heard: now,
            is_overdue: false,
            listing: Listing::default(),
            running: BTreeSet::new(),
            doubted: doubted.into_iter().map(|path| (path, Doubt::Inherited)).collect(),
            asked: Vec::new(),
        };
        if may_list {
            // Even an account without JetStream gets an answer to this, and no leaderless stream delays it.
            session.publish(INFO.as_bytes(), Some("INFO"), b"", b"");
        }
        directory.list(session);
        ask(session, STATZ, &session.info.own_servers());
        directory
    }

    pub fn is_known(&self) -> bool {
        self.is_listed && self.leaves != Leaves::Asked
    }

    pub fn trouble(&self) -> Option<&'static str> {
        (self.is_overdue && !self.is_listed)
            .then_some("JetStream cannot say which subjects belong to a stream; it, or one of them, has no leader")
    }

    /// False only where no stream can be reached.
    pub fn may_have_streams(&self) -> bool {
        self.has_jetstream || self.leaves != Leaves::None || !self.captured.is_empty()
    }

    pub fn stream_of<'a>(&'a self, path: &'a str) -> Option<&'a StreamId> {
        if self.captured.is_empty() { None } else { self.captured.matching(path).next().map(|(_, id)| id) }
    }

    /// What the configuration of the path's stream says, if that is known.
    pub fn describe<T>(&self, path: &str, read: impl FnOnce(&Description) -> T) -> Option<T> {
        let id = self.stream_of(path)?;
        self.dial.streams.lock().description(id).map(read)
    }

    fn list(&mut self, session: &mut Session) {
        if self.may_list {
            ask(session, LIST, &json!({"offset": 0}));
        }
    }

    /// Call this at each heartbeat.
    pub fn refresh(&mut self, session: &mut Session) {
        if !self.is_listed || self.is_overdue {
            self.list(session);
        }
        if !self.may_have_streams() && self.leaves_asked.elapsed() >= LEAF_CHECK {
            self.leaves_asked = Instant::now();
            ask(session, STATZ, &session.info.own_servers());
        }
    }

    /// Call this at every turn.
    pub fn wait(&mut self) {
        if self.is_known() || self.heard.elapsed() < PATIENCE {
            return;
        }
        if self.leaves == Leaves::Asked {
            self.leaves = Leaves::Unknown;
        }
        if !self.has_jetstream || self.heard.elapsed() > SILENCE || self.has_earlier_list() {
            self.is_listed = true;
        }
        self.is_overdue |= !self.is_listed;
    }

    fn has_earlier_list(&self) -> bool {
        self.unknown_missing().is_empty() && self.dial.streams.lock().is_listed
    }

    /// The streams without a leader whose subjects no earlier list has.
    fn unknown_missing(&self) -> Vec<&String> {
        let (streams, id) =
            (self.dial.streams.lock(), |name: &String| StreamId { domain: String::new(), name: name.clone() });
        self.listing.missing.iter().filter(|name| streams.description(&id(name)).is_none()).collect()
    }

    /// A stream has answered for a message on `path`, which was not known to be its.
    pub fn note_answer(&mut self, id: StreamId, path: Option<&str>, session: &mut Session) {
        if let Some(path) = path.filter(|path| self.dial.streams.lock().note_acknowledged(&id, path)) {
            *self.captured.entry(&Filter::exact(path).into()) = id.clone();
        }
        self.ask_about(id, session);
    }

    /// The stream of `path` has not answered. Returns its name, unless that path is sure to be no longer its.
    ///
    /// A server stops its streams before it closes its clients, so one connection's silence proves nothing. Where no
    /// list can tell, that of the next does, if the stream cannot just be out of reach.
    pub fn note_silence(&mut self, path: &str, session: &mut Session) -> Option<String> {
        let id = self.stream_of(path)?.clone();
        let is_alone = session.info.jetstream && session.info.cluster.is_empty() && self.leaves != Leaves::Some;
        let mut streams = self.dial.streams.lock();
        let is_in_reach =
            id.domain.is_empty() && ((is_alone && !streams.may_be_afar(&id)) || self.running.contains(&id.name));
        let is_doubtful = is_in_reach && !(self.may_list && streams.is_described(&id, path));
        if is_doubtful && self.doubted.get(path) == Some(&Doubt::Inherited) {
            if self.may_list {
                streams.forget_seen(&id)
            } else {
                streams.forget(&id)
            }
            self.captured = streams.index();
            self.doubted.clear();
            return None;
        }
        if is_doubtful && self.doubted.len() < MAX_DOUBTS {
            self.doubted.insert(path.into(), Doubt::New);
            streams.doubted.insert(path.into());
        }
        drop(streams);
        self.ask_about(id.clone(), session);
        Some(id.name)
    }

    /// A stream has answered for a message on `path`.
    pub fn note_life(&mut self, path: &str) {
        if !self.doubted.is_empty() && self.doubted.remove(path).is_some() {
            self.dial.streams.lock().doubted.remove(path);
        }
    }

    /// A path of which only a new connection can tell whether its stream is gone.
    pub fn doubt(&self) -> Option<&str> {
        self.doubted.iter().find(|(_, doubt)| **doubt == Doubt::New).map(|(path, _)| &**path)
    }

    pub fn ask_about(&mut self, id: StreamId, session: &mut Session) {
        let at = self.asked.iter().position(|(other, _)| *other == id);
        let is_token = |text: &str| !text.contains(|c: char| c.is_whitespace() || c.is_control() || ".*>".contains(c));
        let is_valid = is_token(&id.name) && is_token(&id.domain) && id.name.len() + id.domain.len() < 512;
        if !is_valid || at.map_or(self.asked.len() >= 1024, |at| self.asked[at].1.elapsed() < ASK_PAUSE) {
            return;
        }
        let at = at.unwrap_or(self.asked.len());
        self.asked.splice(at..self.asked.len().min(at + 1), [(id.clone(), Instant::now())]);
        if id.domain.is_empty() && self.leaves != Leaves::Unknown {
            ask(session, STATZ, &session.info.own_servers());
        }
        if id.domain.is_empty() && self.may_list {
            self.list(session);
        } else {
            session.publish(info_subject(&id).as_bytes(), Some(&format!("stream{at}")), b"", b"");
        }
    }

    /// The server has refused a publish to `subject`. Returns whether that was one of these requests.
    pub fn denied(&mut self, subject: &str) -> bool {
        match subject {
            LIST => {
                self.may_list = false;
                self.is_listed = true;
            }
            NAMES => self.conclude(),
            STATZ => self.leaves = Leaves::Unknown,
            INFO => {}
            _ => return self.asked.iter().any(|(id, _)| info_subject(id) == subject),
        }
        true
    }

    /// Takes the reply that came under `token`. One that says that nobody listens has no `body`.
    pub fn read(&mut self, token: &str, body: &Value, session: &mut Session) {
        if token == "STATZ" {
            return self.read_statz(body);
        }
        let code = api_error(body).map(|(code, _)| code);
        if let Some(at) = token.strip_prefix("stream") {
            return self.read_description(at.parse().unwrap_or(usize::MAX), code, &body["config"]);
        }
        // An ordinary subscriber may answer what looks like a request.
        if body.get("type").is_some() {
            self.heard = Instant::now();
            self.has_jetstream = true;
        }
        match (token, code) {
            (_, Some(code)) if NOT_ENABLED.contains(&code) => {
                self.may_list = false;
                self.is_listed = true;
            }
            (_, Some(_)) => {
                self.is_listed |= self.has_earlier_list();
                self.is_overdue = true;
            }
            ("LIST", None) if body.get("total").is_none() => self.is_listed = true,
            ("LIST", None) => self.read_page(body, session),
            ("NAMES", None) if self.listing.questions > 0 => {
                let matters = texts(&body["streams"]).any(|name| self.unknown_missing().contains(&&name));
                self.listing.questions = if matters { 0 } else { self.listing.questions - 1 };
                if matters {
                    self.is_listed = false;
                    self.is_overdue = true;
                } else if self.listing.questions == 0 {
                    self.conclude();
                }
            }
            _ => {}
        }
    }

    fn read_statz(&mut self, body: &Value) {
        self.has_jetstream |= body["server"]["jetstream"] == true;
        // The relay's own leaf link leads nowhere.
        let own = u64::from(matches!(self.dial.endpoint.watcher, Some(Watcher::NatsLeaf(_))));
        let accounts = body["data"].get("account_statz");
        self.leaves = match (accounts.map(|accounts| accounts[0]["leafnodes"].as_u64().unwrap_or(0)), self.leaves) {
            (Some(count), _) if count > own => Leaves::Some,
            (Some(_), Leaves::Asked | Leaves::Unknown) => Leaves::None,
            (None, Leaves::Asked) => Leaves::Unknown,
            (_, known) => known,
        };
        if self.leaves == Leaves::Some {
            self.dial.streams.lock().note_leaf_link();
        }
    }

    fn read_description(&mut self, at: usize, code: Option<u64>, config: &Value) {
        let Some((id, _)) = self.asked.get(at) else { return };
        if code == Some(NOT_FOUND) {
            self.dial.streams.lock().note_not_found(id);
        } else if config.is_object() {
            self.dial.streams.lock().describe(id, Description::of(config), &self.image);
        }
        self.reindex();
    }

    fn read_page(&mut self, page: &Value, session: &mut Session) {
        let offset = page["offset"].as_u64().unwrap_or(0);
        if offset == 0 {
            self.listing = Listing::default();
        }
        let streams = page["streams"].as_array().map_or(&[][..], Vec::as_slice);
        for stream in streams {
            let name = stream["config"]["name"].as_str().unwrap_or_default();
            self.listing.streams.insert(name.into(), Description::of(&stream["config"]));
            if stream["cluster"].is_object() && stream["cluster"]["leader"].as_str().is_none_or(str::is_empty) {
                self.listing.leaderless.insert(name.into());
            }
        }
        self.listing.missing.extend(texts(&page["missing"]));
        let listed = offset + streams.len() as u64;
        if !streams.is_empty() && Some(listed) < page["total"].as_u64() {
            return ask(session, LIST, &json!({"offset": listed}));
        }
        if !self.unknown_missing().is_empty() {
            for subject in self.image.iter().flat_map(Filter::split_open_end).filter_map(|all| write_filter(&all)) {
                ask(session, NAMES, &json!({"subject": subject}));
                self.listing.questions += 1;
            }
        }
        if self.listing.questions == 0 {
            self.conclude();
        }
    }

    fn conclude(&mut self) {
        let Listing { streams, missing, leaderless, .. } = std::mem::take(&mut self.listing);
        self.running =
            streams.keys().filter(|name| !missing.contains(*name) && !leaderless.contains(*name)).cloned().collect();
        self.dial.streams.lock().list(streams, &missing, &self.image);
        self.is_listed = true;
        self.is_overdue = false;
        self.reindex();
    }

    fn reindex(&mut self) {
        self.captured = self.dial.streams.lock().index();
    }
}

fn info_subject(StreamId { domain, name }: &StreamId) -> String {
    let dot = if domain.is_empty() { "" } else { "." };
    format!("$JS{dot}{domain}.API.STREAM.INFO.{name}")
}

/// The reply comes under the last word of the subject.
fn ask(session: &mut Session, subject: &str, request: &Value) {
    session.publish(subject.as_bytes(), subject.rsplit('.').next(), b"", request.to_string().as_bytes());
}

fn texts(list: &Value) -> impl Iterator<Item = String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from)
}
