//! The schema folder: `DIRECTORY/INSTANCE.service-now.com.schemas_directory/TABLE.xml`.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use super::{MAX_SCHEMA_BYTES, Table};

pub(super) const FOLDER_SUFFIX: &str = ".service-now.com.schemas_directory";

/// Names that are safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TableId {
    instance: String,
    table: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    pub directory: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error("no schema folder for instance `{instance}`: {} does not exist. Make it with `topic-relay schemas fetch` or `schemas import`, or correct `schema.directory`", path.display())]
    NoFolder { instance: String, path: PathBuf },
    #[error("no schema file for table `{table}`: {} does not exist. Add it with `topic-relay schemas fetch` or `schemas import`", path.display())]
    NoFile { table: String, path: PathBuf },
    #[error("the schema file {} has the wrong structure: {cause}. Replace it with `topic-relay schemas fetch` or `schemas import`", path.display())]
    Malformed { path: PathBuf, cause: String },
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

impl TableId {
    pub fn new(instance: &str, table: &str) -> Result<Self, String> {
        Ok(Self { instance: Self::check_name(instance)?.into(), table: Self::check_name(table)?.into() })
    }

    pub fn check_name(name: &str) -> Result<&str, String> {
        let valid =
            (1..=200).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c));
        valid
            .then_some(name)
            .ok_or_else(|| format!("`{name:.80}` cannot name an instance or a table: use letters, digits, `_` and `-`"))
    }

    pub fn instance(&self) -> &str {
        &self.instance
    }

    pub fn table(&self) -> &str {
        &self.table
    }

    /// Reads a schema that must be this table's.
    pub(super) fn parse(&self, bytes: &[u8]) -> Result<Table, String> {
        let table = Table::parse(bytes)?;
        if table.name.eq_ignore_ascii_case(&self.table) {
            return Ok(table);
        }
        Err(format!("its root is `<{}>`, not `<{}>`", table.name, self.table))
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.instance, self.table)
    }
}

impl Cache {
    pub fn folder(&self, instance: &str) -> PathBuf {
        self.directory.join(format!("{instance}{FOLDER_SUFFIX}"))
    }

    pub fn file(&self, id: &TableId) -> PathBuf {
        self.folder(&id.instance).join(format!("{}.xml", id.table))
    }

    pub fn check_folder(&self, instance: &str) -> Result<(), CacheError> {
        let path = self.folder(instance);
        if path.is_dir() { Ok(()) } else { Err(CacheError::NoFolder { instance: instance.into(), path }) }
    }

    pub fn load(&self, id: &TableId) -> Result<Table, CacheError> {
        id.parse(&self.read(id)?).map_err(|cause| CacheError::Malformed { path: self.file(id), cause })
    }

    pub(super) fn read(&self, id: &TableId) -> Result<Vec<u8>, CacheError> {
        self.check_folder(&id.instance)?;
        let path = self.file(id);
        File::open(&path).and_then(read_bounded).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => CacheError::NoFile { table: id.table.clone(), path },
            _ => CacheError::Io { path, cause },
        })
    }

    /// Replaces the file in one step, so that a reader or a crash never meets half of it.
    pub fn save(&self, id: &TableId, bytes: &[u8]) -> Result<(), CacheError> {
        let (folder, path) = (self.folder(&id.instance), self.file(id));
        let write = || {
            fs::create_dir_all(&folder)?;
            let mut builder = tempfile::Builder::new();
            #[cfg(unix)]
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644));
            let mut file = builder.tempfile_in(&folder)?;
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(&path).map(drop).map_err(|error| error.error)
        };
        write().map_err(|cause| CacheError::Io { path, cause })
    }

    /// Every table that has a file, in order.
    pub fn tables(&self) -> Result<Vec<TableId>, CacheError> {
        let mut tables = Vec::new();
        for instance in names_ending(&self.directory, FOLDER_SUFFIX)? {
            let names = names_ending(&self.folder(&instance), ".xml")?;
            tables.extend(names.iter().filter_map(|table| TableId::new(&instance, table).ok()));
        }
        tables.sort();
        Ok(tables)
    }
}

/// Reads one byte past the limit at most, which is enough for the parser to refuse it.
pub(super) fn read_bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_SCHEMA_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

fn names_ending(folder: &Path, suffix: &str) -> Result<Vec<String>, CacheError> {
    let entries = fs::read_dir(folder).map_err(|cause| CacheError::Io { path: folder.into(), cause })?;
    Ok(entries
        .flatten()
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(suffix)?.to_owned()))
        .collect())
}
