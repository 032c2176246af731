//! Paths, selectors, mappings and messages. Nothing here does I/O.

mod filter;
mod index;
mod java_regex;
mod mapping;
mod message;
mod naming;
pub mod path;
mod pattern;
mod selector;
mod table;

pub use filter::{Filter, Level};
pub use index::Index;
pub use mapping::{Inverse, Mapping};
pub use message::{Address, Message, Meta, RECORD_HEADER, Role, TopicType, VIA_HEADER, unix_millis};
pub use naming::Naming;
pub use pattern::Pattern;
pub use selector::Selector;
pub use table::Table;
