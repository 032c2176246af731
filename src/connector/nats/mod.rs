//! NATS. Client libraries cannot open a leaf link, so one small protocol reader serves the leaf and the client links.

mod awaited;
mod census;
pub(super) mod connz;
mod directory;
mod frames;
mod headers;
mod kv;
pub(super) mod leaf;
mod pull;
mod session;
mod sink;
mod source;
mod stream;
mod stream_source;
mod streams;
mod values;

pub use frames::fuzz_frames;
pub use kv::KeyValue;
pub use streams::Streams;

use std::path::PathBuf;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{
    Connector, Dial, Endpoint, Linked, Profile, Protocol, Reading, SESSION_EXPIRY, Scheme, Sink, Source, Writing,
};
use crate::net::Secret;
use crate::topic::{Filter, Naming, Pattern};

const NAMING: Naming = Naming {
    separator: '.',
    reserved: " \t\r\n\x0C\0",
    reserved_levels: &["", "*", ">"],
    // The server closes a link whose control line passes 4096 bytes, and the line holds more than the subject.
    max_bytes: 3900,
    ..Naming::PLAIN
};

fn read_filter(subject: &str) -> Filter {
    NAMING.read_filter(subject, "*", ">", 1)
}

/// For a filter from `narrowest`, whose last level is wild if it is open.
fn write_filter(filter: &Filter) -> Option<String> {
    let mut subject = NAMING.write_filter(filter, "*", None)?;
    if filter.is_open() {
        subject.pop();
        subject.push('>');
    }
    Some(subject)
}

/// Whether subjects can start with this.
pub fn is_prefix(text: &str) -> bool {
    let is_literal = |level: &str| {
        !level.is_empty() && !level.contains(|c: char| c.is_whitespace() || c.is_control() || "*>".contains(c))
    };
    text.len() <= 255 && text.split('.').all(is_literal)
}

pub(super) const PROFILE: Profile = Profile {
    name: "NATS",
    schemes: &[Scheme { name: "nats", port: 4222, tls: false }, Scheme { name: "nats+tls", port: 4222, tls: true }],
    keys: &[
        "token",
        "credentialsFile",
        "inboxPrefix",
        "sessionExpiryMs",
        "leafUrl",
        "pollIntervalMs",
        "sourceStream",
        "cluster",
    ],
    headers: true,
    retains: false,
    topic_properties: false,
    redelivers: None,
    confirms: "the server has taken it, or stored it if its subject belongs to a stream",
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Nats {
    pub token: Option<Secret>,
    pub credentials_file: Option<PathBuf>,
    pub inbox_prefix: Option<String>,
    /// How long a stream keeps the consumer.
    pub session_expiry: Duration,
}

impl Default for Nats {
    fn default() -> Self {
        Self { token: None, credentials_file: None, inbox_prefix: None, session_expiry: SESSION_EXPIRY }
    }
}

impl Nats {
    pub(super) fn of(endpoint: &Endpoint) -> &Self {
        let Protocol::Nats(settings) = &endpoint.protocol else { unreachable!("a connector gets only its own kind") };
        settings
    }
}

impl Connector for Nats {
    fn naming(&self) -> Naming {
        NAMING
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        pattern.cover().split_open_end().into_iter().map(Pattern::from).collect()
    }

    fn source(&self, dial: Dial, reading: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        if reading.stream().is_some() { stream_source::open(dial, reading).boxed() } else { source::open(dial).boxed() }
    }

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial, writing).boxed()
    }

    fn kept(&self, dial: Dial, reading: Reading, removes: bool) -> BoxFuture<'static, Linked<Option<String>>> {
        stream::kept(dial, reading, removes).boxed()
    }
}
