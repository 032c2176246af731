//! Subscribes to channels and patterns. The server sends a copy for each that matches, and names the pattern.

use std::collections::VecDeque;
use std::task::Context;

use foldhash::HashMap;

use super::session::{PING, Reply, Role, Session, decode};
use crate::connector::own_subscriptions::OwnSubscriptions;
use crate::connector::{Dial, Link, Linked, Source};
use crate::demand::{Step, Tag};
use crate::engine::{SourceEvent, SourcePort};
use crate::topic::{Action, Message, Naming, Pattern};

const CHANNEL_TAG: Tag = 1;
/// Starts a pattern among the relay's own subscriptions. A channel starts with a space there.
pub(super) const PATTERN_MARK: char = '*';

const NODE_LOCAL: &str = "in a Redis cluster, keyspace notifications reach only the subscribers of the key's own node, so \
    most would be missed; have the writers publish to a channel instead";

struct RedisSource {
    session: Session,
    naming: Naming,
    is_clustered: bool,
    own: OwnSubscriptions,
    /// A glob's `*` also crosses separators, so two filters can share one. Each has its tag and its count of filters.
    patterns: HashMap<Vec<u8>, (Tag, usize)>,
    last_tag: Tag,
    /// What each reply still to come answers.
    expected: VecDeque<Expected>,
}

#[derive(Default)]
struct Expected {
    request: Option<u64>,
    /// Why the request was not even made.
    refusal: Option<String>,
    /// The holding that the request is about, and whether it is to unsubscribe.
    ends: Option<(String, bool)>,
}

pub(super) async fn open(dial: Dial) -> Linked<Box<dyn Source>> {
    let mut session = Session::open(&dial).await?;
    let is_clustered = session.ask_role().await?.0 == Some(Role::ClusterNode);
    session.wire.ping = PING.into();
    let own = OwnSubscriptions::new(session.peer, String::new(), !dial.identity.mark.is_empty());
    let (patterns, expected) = Default::default();
    Ok(Box::new(RedisSource {
        session,
        naming: dial.endpoint.naming(),
        is_clustered,
        own,
        patterns,
        last_tag: CHANNEL_TAG,
        expected,
    }))
}

impl RedisSource {
    fn glob(&self, pattern: &Pattern) -> Option<String> {
        if let Some(start) = pattern.redis_start() {
            let is_plain = |c: &char| (c.is_ascii_alphanumeric() || *c == '_') && *c != self.naming.separator;
            return Some(start.chars().take_while(is_plain).chain(['*']).collect());
        }
        let filter = pattern.cover();
        let literal = |level| Some(self.naming.level_to_name(level)?.chars().flat_map(quoted).collect());
        let levels: Option<Vec<String>> =
            filter.levels().map(|level| level.map_or(Some("*".into()), literal)).collect();
        Some(levels?.join(&quoted(self.naming.separator).collect::<String>()))
    }

    /// Forgets a holding whose subscription has ended or was refused, unless it has been asked for again since.
    fn end(&mut self, holding: &str, refused: bool) {
        if let Some(glob) = holding.strip_prefix(PATTERN_MARK).map(str::as_bytes) {
            let Some((_, users)) = self.patterns.get_mut(glob) else { return };
            *users = users.saturating_sub(refused.into());
            if *users > 0 {
                return;
            }
            self.patterns.remove(glob);
        }
        self.own.set(holding, false);
    }
}

fn names_notifications(pattern: &Pattern) -> bool {
    let start = pattern.redis_start().unwrap_or(pattern.cover().prefix());
    ["__keyspace@", "__keyevent@", "__subkey"]
        .iter()
        .any(|name| start.starts_with(name) || (pattern.redis_start().is_some() && name.starts_with(start)))
}

fn quoted(c: char) -> impl Iterator<Item = char> {
    matches!(c, '*' | '?' | '[' | ']' | '\\').then_some('\\').into_iter().chain([c])
}

impl Link for RedisSource {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        self.expected.extend(self.session.wire.heartbeat(cx, listening)?.then(Expected::default));
        self.session.wire.flush(cx)
    }
}

impl Source for RedisSource {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        while let Some(reply) = decode(&mut self.session.wire.input)? {
            let refusal = match reply {
                Reply::Many(mut parts) if parts.len() >= 3 && parts[0].ends_with(b"message") => {
                    let (payload, name) = (parts.pop().unwrap_or_default(), parts.pop().unwrap_or_default());
                    let tag = parts
                        .get(1)
                        .map_or(CHANNEL_TAG, |glob| self.patterns.get(&glob[..]).map_or(0, |(tag, _)| *tag));
                    events.push(SourceEvent::Message {
                        name,
                        tag,
                        number: 0,
                        message: Message::new(Action::Event, payload),
                    });
                    continue;
                }
                Reply::Error(text) => Some(text),
                _ => None,
            };
            self.session.wire.keep_alive.answered();
            let Expected { request, refusal: own, ends } = self.expected.pop_front().unwrap_or_default();
            let refusal = refusal.filter(|_| ends.is_some()).or(own);
            if let Some((holding, unsubscribed)) = ends.filter(|(_, unsubscribed)| *unsubscribed || refusal.is_some()) {
                self.end(&holding, !unsubscribed);
            }
            events.extend(request.map(|request| SourceEvent::Answered { request, refusal }));
        }
        Ok(more)
    }
}

impl SourcePort for RedisSource {
    fn request(&mut self, number: u64, step: &Step) -> Tag {
        let subscribe = matches!(step, Step::Subscribe(_));
        let mut command = None;
        let mut tag = 0;
        let is_local = self.is_clustered && subscribe && step.pattern().is_some_and(names_notifications);
        if !is_local && let Step::Subscribe(pattern) | Step::Unsubscribe(pattern) = step {
            if let Some(path) = pattern.as_path() {
                tag = CHANNEL_TAG;
                command = self
                    .naming
                    .to_name(path)
                    .map(|channel| (if subscribe { "SUBSCRIBE" } else { "UNSUBSCRIBE" }, ' ', channel));
            } else if let Some(glob) = self.glob(pattern) {
                self.last_tag = self.last_tag.checked_add(1).unwrap_or(CHANNEL_TAG + 1);
                let (own_tag, users) = self.patterns.entry(glob.clone().into()).or_insert((self.last_tag, 0));
                tag = *own_tag;
                *users = if subscribe { *users + 1 } else { users.saturating_sub(1) };
                command = (subscribe || *users == 0).then_some((
                    if subscribe { "PSUBSCRIBE" } else { "PUNSUBSCRIBE" },
                    PATTERN_MARK,
                    glob,
                ));
            }
        }
        let ends = match command {
            Some((verb, mark, name)) => {
                self.session.send(&[verb, &name]);
                let holding = format!("{mark}{name}");
                self.own.set(&holding, true);
                Some((holding, !subscribe))
            }
            None => {
                self.session.wire.put(&[PING]);
                None
            }
        };
        self.expected.push_back(Expected { request: Some(number), refusal: is_local.then(|| NODE_LOCAL.into()), ends });
        tag
    }
}
