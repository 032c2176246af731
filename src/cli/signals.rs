//! The signals that end or reload a running command.

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::Outcome;

pub(super) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
}

impl Signals {
    pub fn install() -> Outcome<Self> {
        let install = |kind| signal(kind).map_err(|error| format!("cannot handle signals: {error}"));
        Ok(Self {
            interrupt: install(SignalKind::interrupt())?,
            terminate: install(SignalKind::terminate())?,
            hangup: install(SignalKind::hangup())?,
        })
    }

    /// Waits for a signal. True if it asks for a reload, and false if for the end.
    pub async fn wants_reload(&mut self) -> bool {
        tokio::select! {
            _ = self.interrupt.recv() => false,
            _ = self.terminate.recv() => false,
            _ = self.hangup.recv() => true,
        }
    }

    pub async fn end(&mut self) {
        while self.wants_reload().await {}
    }
}
