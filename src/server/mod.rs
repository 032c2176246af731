//! The embedded topic server: typed topics with a current value, subscriptions, and the demand that they make.
//!
//! [`Server`] holds the state. A [`Session`] is one client of it, whether behind a WebSocket or in this process.

mod access;
mod durable;
mod listener;
mod outbox;
mod properties;
pub mod protocol;
mod socket;
mod stale;
mod state;
mod topics;
mod watches;

pub use access::User;
pub use listener::listen;
pub use properties::{Persistence, Properties, RetainedRange};

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;

use crate::net::TlsFiles;
use crate::store::Store;
use protocol::{Event, Request};
use state::State;

pub const SUBPROTOCOL: &str = "topic-relay.v1";

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub listen: String,
    pub users: Vec<User>,
    pub allow_anonymous: bool,
    pub allowed_origins: Vec<String>,
    pub tls: Option<TlsFiles>,
    pub heartbeat: Duration,
    pub max_frame_bytes: usize,
    /// How many updates a client may fall behind.
    pub max_queue: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:8080".into(),
            users: Vec::new(),
            allow_anonymous: false,
            allowed_origins: Vec::new(),
            tls: None,
            heartbeat: Duration::from_secs(5),
            max_frame_bytes: 16 << 20,
            max_queue: 1_000_000,
        }
    }
}

#[derive(Clone)]
pub struct Server {
    state: Arc<Mutex<State>>,
    store: Store,
}

pub struct Session {
    state: Arc<Mutex<State>>,
    id: usize,
}

impl Server {
    /// Starts with the `FULL` topics that `store` holds.
    pub async fn new(settings: Settings, store: Store) -> Self {
        let mut state = State::new(settings);
        durable::restore(&store, &mut state.topics).await;
        Self { state: Arc::new(Mutex::new(state)), store }
    }

    pub fn reconfigure(&self, settings: Settings) {
        self.state.lock().reconfigure(settings);
    }

    /// A session for this process, with every right.
    pub fn session(&self) -> Session {
        self.open(access::Rights::Own, usize::MAX)
    }

    /// Saves `FULL` topics and removes what departed owners left.
    pub async fn maintain(&self) {
        self.state.lock().remove_abandoned();
        durable::save(&self.store, &self.state).await;
    }

    fn open(&self, rights: access::Rights, max_behind: usize) -> Session {
        Session { id: self.state.lock().open(rights, max_behind), state: self.state.clone() }
    }

    fn settings(&self) -> Arc<Settings> {
        self.state.lock().settings.clone()
    }
}

impl Session {
    /// Handles requests, or answers for those that could not be read. Returns whether the session can take more.
    pub fn handle(&self, requests: impl IntoIterator<Item = protocol::Parsed<Request>>) -> bool {
        let mut state = self.state.lock();
        state.batch += 1;
        for request in requests {
            state.handle(self.id, request);
        }
        state.outbox(self.id).has_room()
    }

    /// Takes a batch of events. An error is the reason why the server has closed the session.
    pub fn poll_events(&self, cx: &mut Context<'_>, events: &mut Vec<Event>) -> Poll<Result<(), String>> {
        self.state.lock().outbox(self.id).poll_take(cx, events)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.state.lock().close(self.id);
    }
}
