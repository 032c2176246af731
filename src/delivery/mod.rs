//! What stands between reading a message and knowing that a target has it: the backlog, its spool, and the counts.

#![deny(clippy::disallowed_methods, clippy::disallowed_types, clippy::disallowed_macros)]

mod aside;
mod backlog;
mod counters;
mod spool;
mod throttle;
mod window;

pub use aside::{Aside, AsideEntry};
pub use backlog::{Backlog, Limits, WhenFull};
pub use counters::{Counters, DropReason};
pub use throttle::{Setback, Throttle};
pub use window::Window;

use std::sync::Arc;

use crate::topic::{Address, Message};

/// A message on its way to one target.
#[derive(Clone, Debug)]
pub struct Item {
    pub address: Arc<Address>,
    pub message: Message,
    /// Its place in the backlog. Rises for the life of the store.
    pub ordinal: u64,
    /// The batch that brought it in, whose acknowledgement waits for it.
    pub batch: u64,
    /// When it arrived, in milliseconds since 1970.
    pub at: u64,
    /// How often the target has refused it.
    pub refusals: u32,
}

impl Item {
    pub fn new(address: Arc<Address>, message: Message, batch: u64, at: u64) -> Self {
        Self { address, message, ordinal: 0, batch, at, refusals: 0 }
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.address.path.len() + self.message.weight()
    }
}
