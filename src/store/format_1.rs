//! Migrates store format 1, which is the redb file `store.redb`. Queues, headers and bodies are the same in format 2.
//!
//! Each of its values is a frame: the magic, the length of the rest (u32, little-endian), its CRC-32, a postcard
//! `Label`, the body. So the whole ones can be found in a file that redb cannot read.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use serde::Deserialize;
use tracing::{error, info};

use super::database::{Database, IN_USE, folder};
use super::log::sync_directory;
use super::{Change, Header};
use crate::topic::unix_millis;

const RECORDS: TableDefinition<(&str, u64), &[u8]> = TableDefinition::new("records");
const FLOORS: TableDefinition<&str, u64> = TableDefinition::new("floors");
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const MAGIC: &[u8; 12] = b"\xF0topic-rly\x00\x01";
const PREAMBLE: usize = MAGIC.len() + 8;
const WINDOW: usize = 1 << 20;
const BATCH_BYTES: u64 = 8 << 20;

#[derive(Deserialize)]
struct Label {
    queue: String,
    floor: u64,
    header: Header,
}

enum Failure {
    Damaged,
    Other(String),
}

impl<E: Into<redb::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        match error.into() {
            redb::Error::DatabaseAlreadyOpen => Self::Other(IN_USE.into()),
            redb::Error::Io(error) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
                Self::Other(error.to_string())
            }
            _ => Self::Damaged,
        }
    }
}

/// The new store is made under another name, and the old file's going is the moment at which it takes over.
pub(super) fn migrate(directory: &Path) -> Result<(), String> {
    let (old, made, new) = (directory.join("store.redb"), directory.join("store.migrating"), folder(directory));
    let steps = || -> Result<(), Box<dyn Error>> {
        if old.exists() {
            if !Database::open_if_present(new.clone())?.is_empty() {
                let both = "holds messages too, as after running an older release; move one of the two away";
                return Err(format!("{} {both}", new.display()).into());
            }
            convert(&old, &made).inspect_err(|_| drop(fs::remove_dir_all(&made)))?;
        }
        if made.exists() {
            let _ = fs::remove_dir_all(&new);
            fs::rename(&made, &new)?;
            sync_directory(directory)?;
        }
        Ok(())
    };
    steps().map_err(|cause| format!("cannot migrate {} to store format 2: {cause}", old.display()))
}

fn convert(old: &Path, made: &Path) -> Result<(), Box<dyn Error>> {
    // redb asserts on some kinds of damage instead of reporting them.
    match catch_unwind(AssertUnwindSafe(|| copy(old, made))).unwrap_or(Err(Failure::Damaged)) {
        Ok(()) => {
            info!("{} has been migrated to store format 2", old.display());
            fs::remove_file(old)?;
        }
        Err(Failure::Other(cause)) => return Err(cause.into()),
        Err(Failure::Damaged) => {
            let (kept, wreck) = (salvage(old, made)?, old.with_extension(format!("damaged-{}", unix_millis())));
            fs::rename(old, &wreck)?;
            let (old, wreck) = (old.display(), wreck.display());
            error!("{old} is damaged; {kept} messages that were whole are kept, and the file is set aside as {wreck}");
        }
    }
    Ok(())
}

fn start_afresh(made: &Path) -> Result<Database, String> {
    let _ = fs::remove_dir_all(made);
    Database::open_if_present(made.into())
}

fn copy(old: &Path, made: &Path) -> Result<(), Failure> {
    let mut source = redb::Builder::new().set_cache_size(4 << 20).open(old)?;
    if !source.check_integrity()? {
        return Err(Failure::Damaged);
    }
    let transaction = source.begin_read()?;
    if transaction.open_table(META)?.get("format")?.is_some_and(|format| format.value() != 1) {
        return Err(Failure::Other("it has an unknown format".into()));
    }
    let (records, mut database) = (transaction.open_table(RECORDS)?, start_afresh(made).map_err(Failure::Other)?);
    for entry in transaction.open_table(FLOORS)?.iter()? {
        let (queue, floor) = entry?;
        let mut batch = Batch::new(&mut database, queue.value(), floor.value());
        for record in records.range((queue.value(), 0)..=(queue.value(), u64::MAX))? {
            let stored = record?.1;
            let (label, body) = decode(stored.value()).ok_or(Failure::Damaged)?;
            batch.add(label.header, body).map_err(Failure::Other)?;
        }
        batch.write().map_err(Failure::Other)?;
    }
    Ok(())
}

/// Records on their way into one queue.
struct Batch<'a> {
    database: &'a mut Database,
    queue: &'a str,
    floor: u64,
    put: Vec<(Header, Vec<u8>)>,
    bytes: u64,
}

impl<'a> Batch<'a> {
    fn new(database: &'a mut Database, queue: &'a str, floor: u64) -> Self {
        Self { database, queue, floor, put: Vec::new(), bytes: 0 }
    }

    fn add(&mut self, header: Header, body: &[u8]) -> Result<(), String> {
        self.bytes += header.stored_bytes();
        self.put.push((header, body.into()));
        if self.bytes >= BATCH_BYTES { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> Result<(), String> {
        self.bytes = 0;
        let change = Change { put: std::mem::take(&mut self.put), delete: Vec::new(), floor: self.floor };
        self.database.commit(self.queue, change)
    }
}

#[derive(Default)]
struct Found {
    floor: u64,
    /// By key: the header, and the frame's place in the file.
    frames: BTreeMap<u64, (Header, u64, usize)>,
}

/// Returns how many items were kept.
fn salvage(old: &Path, made: &Path) -> Result<u64, Box<dyn Error>> {
    let (mut wreck, mut database, mut kept) = (File::open(old)?, start_afresh(made)?, 0);
    for (queue, Found { floor, frames }) in scan(&mut wreck)? {
        let mut batch = Batch::new(&mut database, &queue, floor);
        // Freed pages still hold frames that were finished with long ago.
        for (header, offset, length) in frames.into_values().filter(|(header, ..)| header.end > floor) {
            if let Some((_, body)) = decode(&read_at(&mut wreck, offset, length)?) {
                kept += u64::from(header.count);
                batch.add(header, body)?;
            }
        }
        batch.write()?;
    }
    Ok(kept)
}

fn scan(file: &mut File) -> io::Result<BTreeMap<String, Found>> {
    let mut queues = BTreeMap::<String, Found>::new();
    let (mut start, mut unread) = (0, 0);
    loop {
        let window = read_at(file, start, WINDOW + PREAMBLE)?;
        for hit in memchr::memmem::find_iter(&window, MAGIC).take_while(|hit| *hit < WINDOW) {
            let offset = start + hit as u64;
            // Inside a whole frame, the magic is part of somebody's payload.
            let Some(length) = length(&window[hit..]).filter(|_| offset >= unread) else { continue };
            if let Some((label, _)) = decode(&read_at(file, offset, length)?) {
                let found = queues.entry(label.queue).or_default();
                found.floor = found.floor.max(label.floor);
                let age = |header: &Header| (header.end, header.at);
                if found.frames.get(&label.header.key).is_none_or(|(other, ..)| age(other) < age(&label.header)) {
                    found.frames.insert(label.header.key, (label.header, offset, length));
                }
                unread = offset + length as u64;
            }
        }
        if window.len() <= WINDOW {
            return Ok(queues);
        }
        start += WINDOW as u64;
    }
}

fn read_at(file: &mut File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(length as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// The length of the whole frame that starts with `preamble`.
fn length(preamble: &[u8]) -> Option<usize> {
    Some(PREAMBLE + u32::from_le_bytes(*preamble.strip_prefix(MAGIC)?.first_chunk()?) as usize)
}

fn decode(frame: &[u8]) -> Option<(Label, &[u8])> {
    let content = frame.get(PREAMBLE..length(frame)?)?;
    (frame[PREAMBLE - 4..PREAMBLE] == crc32fast::hash(content).to_le_bytes())
        .then(|| postcard::take_from_bytes(content).ok())?
}
