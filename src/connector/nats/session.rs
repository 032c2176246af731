//! One connection to a NATS server, as a client or as a leaf: the login, publishing and requests.

use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::frames::{Delivery, Frame, decode};
use super::{Nats, is_prefix};
use crate::connector::transport;
use crate::connector::wire::Wire;
use crate::connector::{Dial, LinkError, Linked};
use crate::net::Secret;

/// JetStream's error while a cluster is between two leaders.
pub(super) const NO_METADATA_LEADER: u64 = 10008;
pub(super) const PING: &[u8] = b"PING\r\n";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Info {
    pub max_payload: usize,
    pub headers: bool,
    pub jetstream: bool,
    pub cluster: String,
    pub server_name: String,
    pub domain: String,
    version: String,
    tls_required: bool,
    nonce: String,
    leafnode_urls: Option<Value>,
}

impl Info {
    pub fn is_before(&self, major: u32, minor: u32) -> bool {
        self.version.split('.').map_while(|number| number.parse::<u32>().ok()).take(2).lt([major, minor])
    }

    /// A server that is only a leaf calls itself a cluster of its own name.
    pub fn is_clustered(&self) -> bool {
        !self.cluster.is_empty() && self.cluster != self.server_name
    }

    /// A request to all servers that only this one and its cluster answer. Older ones take the name for part of theirs.
    pub fn own_servers(&self) -> Value {
        if self.is_clustered() {
            json!({"cluster": self.cluster, "exact_match": true})
        } else {
            json!({"server_name": self.server_name, "exact_match": true})
        }
    }
}

pub(super) struct Session {
    pub wire: Wire,
    pub info: Info,
    /// Replies come to subjects that start with this, once it listens for them.
    pub inbox: String,
    requests: u64,
}

impl Session {
    /// Sends the login and a ping. The reply to that ping, or an error, is still to be read.
    pub async fn greet(dial: &Dial, name: &str, leaf: bool) -> Linked<Self> {
        let mut wire = Wire::new(transport::tcp(dial).await?.0, dial);
        let info = match wire.receive(decode).await? {
            Frame::Info(json) => serde_json::from_slice::<Info>(&json).ok(),
            _ => None,
        };
        let info =
            info.ok_or(LinkError::Refused("this is not a NATS server; check the URL's scheme and port".into()))?;
        if leaf != info.leafnode_urls.is_some() {
            let remedy = if leaf {
                "`leafUrl` must name the port of the server's `leafnodes` block"
            } else {
                "`url` names the leaf port"
            };
            return Err(LinkError::Refused(remedy.into()));
        }
        if dial.uses_tls() {
            wire = Wire::new(transport::secure(dial, wire.into_stream()).await?, dial);
        } else if info.tls_required {
            return Err(LinkError::Refused("the server requires TLS; use the scheme `nats+tls`".into()));
        }
        // A leaf that states a `lang` is taken for a client on the wrong port.
        let mut login = json!({"name": name, "verbose": false, "headers": true, "tls_required": dial.uses_tls(), "version": "2.10.0"});
        if !leaf {
            login["lang"] = "rust".into();
            login["version"] = env!("CARGO_PKG_VERSION").into();
            login["protocol"] = 1.into();
            login["no_responders"] = info.headers.into();
        }
        let token =
            Nats::of(&dial.endpoint).token.as_ref().map(Secret::reveal).transpose().map_err(LinkError::Refused)?;
        let (jwt, signature) = Nats::of(&dial.endpoint)
            .credentials_file
            .as_deref()
            .map(|path| sign(path, &info.nonce))
            .transpose()?
            .unzip();
        // As in other NATS clients, a URL's user without a password is a token.
        let (user, password) = (dial.endpoint.principal.clone(), dial.password()?);
        let (user, token) = if password.is_none() { (None, token.or(user)) } else { (user, token) };
        for (key, value) in
            [("user", user), ("pass", password), ("auth_token", token), ("jwt", jwt), ("sig", signature)]
        {
            if let Some(value) = value {
                login[key] = value.into();
            }
        }
        wire.put(&[b"CONNECT ", login.to_string().as_bytes(), b"\r\n", PING]);
        wire.ping = PING.into();
        Ok(Self { wire, info, inbox: String::new(), requests: 0 })
    }

    pub async fn open(dial: &Dial, name: &str) -> Linked<Self> {
        let mut session = Self::greet(dial, name, false).await?;
        // An account's own limits follow the answer to the first ping.
        session.wire.put(&[PING]);
        for _ in 0..2 {
            session.pong().await?.map_or(Ok(()), |text| Err(fatal(&text)))?;
        }
        Ok(session)
    }

    /// Waits for the answer to a ping. Returns the denial of a right, if one came before it.
    async fn pong(&mut self) -> Linked<Option<String>> {
        let mut denial = None;
        loop {
            match self.next().await? {
                Frame::Pong => return Ok(denial),
                Frame::Error(text) if denied_subject(&text).is_some() => denial = Some(text),
                Frame::Error(text) => return Err(fatal(&text)),
                _ => {}
            }
        }
    }

    pub async fn next(&mut self) -> Linked<Frame> {
        let frame = self.wire.receive(decode).await?;
        self.keep_up(&frame);
        Ok(frame)
    }

    /// The next frame that has been read already.
    pub fn buffered(&mut self) -> Linked<Option<Frame>> {
        Ok(decode(&mut self.wire.input)?.inspect(|frame| self.keep_up(frame)))
    }

    fn keep_up(&mut self, frame: &Frame) {
        match frame {
            Frame::Ping => self.wire.put(&[b"PONG\r\n"]),
            Frame::Pong => self.wire.keep_alive.answered(),
            Frame::Info(json) => {
                let limit = serde_json::from_slice::<Info>(json).ok().map(|info| info.max_payload);
                self.info.max_payload = limit.filter(|limit| *limit > 0).unwrap_or(self.info.max_payload);
            }
            _ => {}
        }
    }

    /// Subscribes to an inbox: under the stated prefix, or else the usual one or one that is named after the user.
    /// Returns whether the server allows any.
    pub async fn try_to_listen(&mut self, dial: &Dial) -> Linked<bool> {
        let user = dial.endpoint.principal.iter().filter(|user| dial.endpoint.password.is_some() && is_prefix(user));
        let usual = user.flat_map(|user| [format!("_INBOX_{user}"), format!("_INBOX.{user}")]);
        let prefixes = match &Nats::of(&dial.endpoint).inbox_prefix {
            Some(stated) => vec![stated.clone()],
            None => std::iter::once("_INBOX".into()).chain(usual).collect(),
        };
        for prefix in prefixes {
            self.inbox = format!("{prefix}.{:016x}.", fastrand::u64(..));
            self.wire.put(&[b"SUB ", self.inbox.as_bytes(), b"* inbox\r\n", PING]);
            if self.pong().await?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A client's connection that listens for replies.
    pub async fn open_for_requests(dial: &Dial, name: &str) -> Linked<Self> {
        let mut session = Self::open(dial, name).await?;
        if session.try_to_listen(dial).await? { Ok(session) } else { Err(no_inbox()) }
    }

    /// The token that a delivery was requested under, if it is a reply.
    pub fn reply_token<'a>(&self, delivery: &'a Delivery) -> Option<&'a str> {
        std::str::from_utf8(delivery.subject.strip_prefix(self.inbox.as_bytes())?).ok()
    }

    /// With a `token`, asks for a reply under it.
    pub fn publish(&mut self, subject: &[u8], token: Option<&str>, headers: &[u8], payload: &[u8]) {
        let mut digits = itoa::Buffer::new();
        self.wire.put(&[if headers.is_empty() { b"PUB " } else { b"HPUB " }, subject, b" "]);
        if let Some(token) = token {
            self.wire.put(&[self.inbox.as_bytes(), token.as_bytes(), b" "]);
        }
        if !headers.is_empty() {
            self.wire.put(&[digits.format(headers.len()).as_bytes(), b" "]);
        }
        self.wire.put(&[digits.format(headers.len() + payload.len()).as_bytes(), b"\r\n", headers, payload, b"\r\n"]);
    }

    pub async fn exchange(&mut self, subject: &str, headers: &[u8], payload: &[u8]) -> Linked<Delivery> {
        self.requests += 1;
        let token = format!("r{}", self.requests);
        self.publish(subject.as_bytes(), Some(&token), headers, payload);
        self.reply(&token).await
    }

    /// A JetStream request. An `error` in the reply is the caller's to judge.
    pub async fn request(&mut self, subject: &str, headers: &[u8], payload: &[u8]) -> Linked<Value> {
        let absent = |_| {
            LinkError::Down(
                "JetStream does not answer: it is between two leaders, or not enabled for this account".into(),
            )
        };
        serde_json::from_slice(&self.exchange(subject, headers, payload).await?.payload).map_err(absent)
    }

    pub async fn reply(&mut self, token: &str) -> Linked<Delivery> {
        loop {
            match self.next().await? {
                Frame::Message(reply) if self.reply_token(&reply) == Some(token) => return Ok(reply),
                Frame::Error(text) => return Err(fatal(&text)),
                _ => {}
            }
        }
    }
}

pub(super) fn no_inbox() -> LinkError {
    let remedy = "this user may not get replies; allow it to subscribe to `_INBOX.>`, or set `inboxPrefix` to a prefix that it has";
    LinkError::Refused(remedy.into())
}

/// The number and the description of the error in a JetStream reply.
pub(super) fn api_error(reply: &Value) -> Option<(u64, &str)> {
    reply
        .get("error")
        .map(|error| (error["err_code"].as_u64().unwrap_or(0), error["description"].as_str().unwrap_or_default()))
}

/// The subject of a `Permissions Violation for Publish to "a.b"`, after which the link stays up.
pub(super) fn denied_subject(error: &str) -> Option<String> {
    let mut quoted = error.strip_prefix("Permissions Violation")?.split_once('"')?.1.chars();
    // The server quotes in Go's way.
    let mut subject = String::new();
    loop {
        let c = match quoted.next()? {
            '"' => return Some(subject),
            '\\' => match quoted.next()? {
                form @ ('x' | 'u' | 'U') => {
                    let digits: String = quoted.by_ref().take(2 << "xuU".find(form)?).collect();
                    char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?
                }
                letter => "abtnvfr".find(letter).map_or(letter, |offset| char::from(7 + offset as u8)),
            },
            c => c,
        };
        subject.push(c);
    }
}

pub(super) fn fatal(error: &str) -> LinkError {
    let text = format!("the server said: {error}");
    match error.to_lowercase() {
        lower if lower.starts_with("auth") => {
            LinkError::Refused(format!("the login was refused; check the credentials ({text})"))
        }
        lower if lower.starts_with("permissions") => LinkError::Refused(text),
        lower if lower.contains("maximum payload") || lower.contains("control line") => LinkError::Poisoned(text),
        _ => LinkError::Down(text),
    }
}

/// The JWT of a credentials file, and the server's nonce signed with its seed.
fn sign(path: &Path, nonce: &str) -> Linked<(String, String)> {
    let text = Secret::File(path.into()).reveal().map_err(LinkError::Refused)?;
    let after = |title: &str| {
        text.lines().skip_while(|line| !(line.contains("BEGIN") && line.contains(title))).nth(1).map(str::trim)
    };
    let signed = || {
        let signature = nkeys::KeyPair::from_seed(after("SEED")?).ok()?.sign(nonce.as_bytes()).ok()?;
        Some((after("JWT")?.to_owned(), BASE64_URL_SAFE_NO_PAD.encode(signature)))
    };
    signed().ok_or_else(|| {
        LinkError::Refused(format!("{} is not a NATS credentials file with a JWT and a seed", path.display()))
    })
}
