//! ServiceNow table schemas: the cache folder, fetching, and turning all-text records into typed JSON.

pub mod archive;
mod cache;
mod fetch;
mod record;
mod table;
mod value;
mod xml;

pub use cache::{Cache, CacheError, TableId};
pub use fetch::{FetchError, Instance};
pub use record::{Misfit, Typed, type_records};
pub use table::Table;

use std::collections::BTreeMap;

use crate::topic::Mapping;

/// Far above the widest real table, whose schema is some hundred kilobytes.
const MAX_SCHEMA_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub instance: Mapping,
    pub table: Mapping,
    pub cache: Cache,
    pub use_cache: bool,
    pub instances: BTreeMap<String, Instance>,
    pub max_held_bytes: u64,
}

impl Settings {
    /// The table that records on `path` belong to.
    pub fn table_of(&self, path: &str) -> Result<TableId, String> {
        let name =
            |mapping: &Mapping| mapping.apply(path).ok_or_else(|| format!("`{mapping}` gives nothing for `{path}`"));
        TableId::new(&name(&self.instance)?, &name(&self.table)?)
    }
}
