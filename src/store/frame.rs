//! An entry of a queue's log, as stored. Each frame has a checksum, so the whole ones can be found in a damaged file.
//!
//! Layout: the magic, the length of the rest (u32, little-endian), its CRC-32, a postcard [`Entry`], the body. The CRC
//! starts from the frame's offset in its file, so that a frame inside somebody's payload does not pass for one.

use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 4] = b"\xF0tr2";
const PREAMBLE: usize = MAGIC.len() + 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The record holds `count` items, numbered from `key` and below `end`.
    pub key: u64,
    pub end: u64,
    pub count: u32,
    pub bytes: u64,
    /// When the oldest item arrived or was written, in milliseconds since 1970.
    pub at: u64,
    /// Text that can be listed without reading the body.
    pub notes: Vec<String>,
}

impl Header {
    /// The room that a record without notes takes beside its body, at most.
    pub const OVERHEAD: u64 = 48;

    pub fn stored_bytes(&self) -> u64 {
        self.bytes + Self::OVERHEAD
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Entry {
    /// In the first entry of each file.
    pub queue: Option<String>,
    pub floor: u64,
    pub delete: Vec<u64>,
    pub put: Option<Header>,
}

pub(super) struct Frame<'a> {
    pub entry: Entry,
    pub body: &'a [u8],
    pub length: usize,
}

fn checksum(offset: u64, pieces: [&[u8]; 2]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(offset as u32);
    for piece in pieces {
        hasher.update(piece);
    }
    hasher.finalize().to_le_bytes()
}

/// All of the frame that goes before its body.
pub(super) fn encode(entry: &Entry, body: &[u8], offset: u64) -> Vec<u8> {
    let entry = postcard::to_stdvec(entry).expect("writing plain data to memory cannot fail");
    let length = (entry.len() + body.len()) as u32;
    [&MAGIC[..], &length.to_le_bytes(), &checksum(offset, [&entry, body]), &entry].concat()
}

/// The frame that `bytes` start with, if it is whole. They were read from `offset`.
pub(super) fn decode(bytes: &[u8], offset: u64) -> Option<Frame<'_>> {
    let length = PREAMBLE + u32::from_le_bytes(*bytes.strip_prefix(MAGIC)?.first_chunk()?) as usize;
    let content = bytes.get(PREAMBLE..length)?;
    if bytes[PREAMBLE - 4..PREAMBLE] != checksum(offset, [content, &[]]) {
        return None;
    }
    let (entry, body) = postcard::take_from_bytes(content).ok()?;
    Some(Frame { entry, body, length })
}

/// Each whole frame of a file, with its offset.
pub(super) fn scan(file: &[u8]) -> impl Iterator<Item = (u64, Frame<'_>)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let mut starts = memchr::memmem::find_iter(&file[next..], MAGIC).map(|at| next + at);
        let (offset, frame) = starts.find_map(|at| Some((at, decode(&file[at..], at as u64)?)))?;
        next = offset + frame.length;
        Some((offset as u64, frame))
    })
}
