//! Rebuilds a damaged store from the whole frames that its bytes still hold.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::file::{self, FLOORS, Failure, RECORDS};
use super::frame::{self, Header, MAGIC, PREAMBLE};
use crate::topic::unix_millis;

const WINDOW: usize = 1 << 20;

#[derive(Default)]
struct Found {
    floor: u64,
    /// By key: the header, and the frame's place in the file.
    frames: BTreeMap<u64, (Header, u64, usize)>,
}

/// Returns how many items were kept, and where the damaged file now is.
pub(super) fn rebuild(path: &Path) -> Result<(u64, PathBuf), Failure> {
    let mut wreck = File::open(path)?;
    let queues = scan(&mut wreck)?;
    let rebuilt = path.with_extension("rebuilt");
    let _ = fs::remove_file(&rebuilt);
    let database = file::create(&rebuilt)?;
    let transaction = database.begin_write()?;
    let mut kept = 0;
    for (queue, Found { floor, frames }) in &queues {
        transaction.open_table(FLOORS)?.insert(queue.as_str(), floor)?;
        let mut records = transaction.open_table(RECORDS)?;
        // Freed pages still hold frames that were finished with long ago.
        for (header, offset, length) in frames.values().filter(|(header, ..)| header.end > *floor) {
            records.insert((queue.as_str(), header.key), &read_at(&mut wreck, *offset, *length)?[..])?;
            kept += u64::from(header.count);
        }
    }
    transaction.commit()?;
    drop(database);
    let aside = path.with_extension(format!("damaged-{}", unix_millis()));
    fs::rename(path, &aside)?;
    fs::rename(&rebuilt, path)?;
    Ok((kept, aside))
}

fn scan(file: &mut File) -> io::Result<BTreeMap<String, Found>> {
    let mut queues = BTreeMap::<String, Found>::new();
    let (mut start, mut unread) = (0, 0);
    loop {
        let window = read_at(file, start, WINDOW + PREAMBLE)?;
        for hit in memchr::memmem::find_iter(&window, MAGIC).take_while(|hit| *hit < WINDOW) {
            let offset = start + hit as u64;
            // Inside a whole frame, the magic is part of somebody's payload.
            let Some(length) = frame::length(&window[hit..]).filter(|_| offset >= unread) else { continue };
            if let Some((label, _)) = frame::decode(&read_at(file, offset, length)?) {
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
