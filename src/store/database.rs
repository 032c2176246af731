//! The folder of the queues' logs: its lock, its format version, and which log is whose.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::log::{self, Log};
use super::{Catalog, Change, make_private_directory};

/// The version of everything in the folder, the bodies included.
const FORMAT: &str = "2";
pub(super) const IN_USE: &str = "another relay has it open; give each relay its own `global.application.dataDirectory`";

pub(super) struct Database {
    directory: PathBuf,
    /// The file that states the format. `None` until the folder exists and has been read.
    lock: Option<File>,
    logs: BTreeMap<u64, Log>,
    /// What a queue holds would mislead once a write has been lost, so a failed write erases the queue.
    pub is_disposable: bool,
}

impl Database {
    pub fn open_if_present(directory: PathBuf) -> Result<Self, String> {
        let mut database = Self { directory, lock: None, logs: BTreeMap::new(), is_disposable: false };
        if database.directory.exists() {
            database.open().map_err(|error| database.failure(&error))?;
        }
        Ok(database)
    }

    fn open(&mut self) -> io::Result<()> {
        if self.lock.is_some() {
            return Ok(());
        }
        make_private_directory(&self.directory)?;
        let lock = self.take_lock()?;
        let mut segments = BTreeSet::new();
        for file in fs::read_dir(&self.directory)? {
            segments.extend(file?.file_name().to_str().and_then(log::identify));
        }
        self.logs.clear();
        for (id, number) in segments {
            self.logs.entry(id).or_insert_with(|| Log::new(&self.directory, id)).load(number)?;
        }
        self.lock = Some(lock);
        Ok(())
    }

    fn take_lock(&self) -> io::Result<File> {
        let mut file = File::options().read(true).append(true).create(true).open(self.directory.join("format"))?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other(IN_USE),
            TryLockError::Error(error) => error,
        })?;
        let mut stated = Vec::new();
        file.read_to_end(&mut stated)?;
        match String::from_utf8_lossy(&stated).trim() {
            FORMAT => {}
            "" => {
                file.write_all(format!("{FORMAT}\n").as_bytes())?;
                file.sync_all()?;
                self.directory.parent().map_or(Ok(()), log::sync_directory)?;
            }
            other if other.parse::<u32>().is_ok() => {
                let cause =
                    format!("it has format {other}, and this topic-relay reads format {FORMAT}; run a newer one");
                return Err(io::Error::other(cause));
            }
            // The file is damaged. Frames of another format would not pass for this one's.
            _ => {}
        }
        Ok(file)
    }

    fn failure(&self, error: &io::Error) -> String {
        format!("cannot use {}: {error}", self.directory.display())
    }

    pub fn is_empty(&self) -> bool {
        self.logs.values().all(|log| log.catalog.records.is_empty())
    }

    /// The queues whose name starts with `prefix`. One whose name was lost to damage is found by its whole name.
    pub fn catalogs(&self, prefix: &str) -> BTreeMap<String, Catalog> {
        let exact = xxh3_64(prefix.as_bytes());
        let named = self.logs.iter().filter_map(|(id, log)| {
            let name =
                if *id == exact { prefix } else { log.name.as_deref().filter(|name| name.starts_with(prefix))? };
            Some((name.to_owned(), log.catalog.clone()))
        });
        named.collect()
    }

    pub fn commit(&mut self, queue: &str, change: Change) -> Result<(), String> {
        self.open().map_err(|error| self.failure(&error))?;
        let id = xxh3_64(queue.as_bytes());
        let log = self.logs.entry(id).or_insert_with(|| Log::new(&self.directory, id));
        log.name.get_or_insert_with(|| queue.into());
        let outcome = log.commit(change);
        if outcome.is_err() && self.is_disposable {
            log.erase();
        }
        outcome.map_err(|error| self.failure(&error))
    }

    pub fn read(&self, queue: &str, key: u64) -> Result<Option<Bytes>, String> {
        let log = self.logs.get(&xxh3_64(queue.as_bytes()));
        log.map_or(Ok(None), |log| log.read(key)).map_err(|error| self.failure(&error))
    }
}

/// Where the logs lie in a data directory.
pub(super) fn folder(data_directory: &Path) -> PathBuf {
    data_directory.join("store")
}
