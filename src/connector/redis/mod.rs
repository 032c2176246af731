//! Redis and Valkey pub/sub.

mod session;
mod sink;
mod source;
pub(super) mod watch;

pub use session::fuzz_replies;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Connector, Dial, Linked, Profile, Reading, Scheme, Sink, Source, Writing};
use crate::topic::{Naming, Pattern};

pub(super) const PROFILE: Profile = Profile {
    name: "Redis",
    schemes: &[Scheme { name: "redis", port: 6379, tls: false }, Scheme { name: "rediss", port: 6379, tls: true }],
    keys: &["separator", "pollIntervalMs"],
    headers: false,
    retains: false,
    topic_properties: false,
    redelivers: None,
    confirms: "the server has passed it to the subscribers of that moment",
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Redis {
    /// Between a channel's levels.
    pub separator: char,
}

impl Default for Redis {
    fn default() -> Self {
        Self { separator: '/' }
    }
}

impl Connector for Redis {
    fn naming(&self) -> Naming {
        Naming { separator: self.separator, ..Naming::PLAIN }
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        if pattern.redis_start().is_some() {
            return vec![pattern.clone()];
        }
        pattern.cover().split_open_end().into_iter().map(Pattern::from).collect()
    }

    fn source(&self, dial: Dial, _: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial).boxed()
    }

    fn sink(&self, dial: Dial, _: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial).boxed()
    }
}
