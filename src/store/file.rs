//! The redb file: its tables, its format version, and which failures mean damage.

use std::path::Path;

use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use super::frame::FORMAT;

pub(super) const RECORDS: TableDefinition<(&str, u64), &[u8]> = TableDefinition::new("records");
pub(super) const FLOORS: TableDefinition<&str, u64> = TableDefinition::new("floors");
pub(super) const MARKS: TableDefinition<&str, &[u8]> = TableDefinition::new("marks");
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const CACHE_BYTES: usize = 4 << 20;

pub(super) enum Failure {
    Damaged(String),
    Other(String),
}

impl<E: Into<redb::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        use std::io::ErrorKind::{InvalidData, UnexpectedEof};
        match error.into() {
            redb::Error::DatabaseAlreadyOpen => Self::Other(
                "another relay has it open; give each relay its own `global.application.dataDirectory`".into(),
            ),
            redb::Error::Io(error) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
                Self::Other(error.to_string())
            }
            error @ redb::Error::PreviousIo => Self::Other(error.to_string()),
            error => Self::Damaged(error.to_string()),
        }
    }
}

pub(super) fn create(path: &Path) -> Result<redb::Database, Failure> {
    let mut directory = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut directory, 0o700);
    directory.recursive(true).create(path.parent().unwrap_or(path))?;
    let database = redb::Builder::new().set_cache_size(CACHE_BYTES).create(path)?;
    let format = match database.begin_read()?.open_table(META) {
        Err(redb::TableError::TableDoesNotExist(_)) => None,
        meta => meta?.get("format")?.map(|format| format.value()),
    };
    match format {
        Some(FORMAT) => {}
        Some(other) => {
            return Err(Failure::Other(format!(
                "it has format {other}, and this topic-relay reads format {FORMAT}; run a newer one"
            )));
        }
        None => {
            let transaction = database.begin_write()?;
            transaction.open_table(META)?.insert("format", FORMAT)?;
            drop((transaction.open_table(RECORDS)?, transaction.open_table(FLOORS)?));
            transaction.commit()?;
        }
    }
    Ok(database)
}

/// A growing spool would otherwise fill the system's cache, which a container's limit counts, and finding fresh pages
/// for it costs more than writing them.
pub(super) fn release_cache(path: &Path) {
    if let Ok(_file) = std::fs::File::open(path) {
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
    }
}
