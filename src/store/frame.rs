//! A record as stored. Each frame names itself and carries a checksum, so it can be found in a wrecked file.
//!
//! Layout: the magic, the length of the rest (u32, little-endian), its CRC-32, a postcard `Label`, the body.

use serde::{Deserialize, Serialize};

/// The version of everything in the file, the bodies included.
pub(super) const FORMAT: u64 = 1;
pub(super) const MAGIC: &[u8; 12] = b"\xF0topic-rly\x00\x01";
pub(super) const PREAMBLE: usize = MAGIC.len() + 8;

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

#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    pub queue: String,
    /// The queue's floor when the frame was written.
    pub floor: u64,
    pub header: Header,
}

/// Writes over what `frame` holds, so that one buffer serves for every frame.
pub(super) fn encode<'a>(label: &Label, body: &[u8], frame: &'a mut Vec<u8>) -> &'a [u8] {
    frame.clear();
    frame.extend_from_slice(MAGIC);
    frame.resize(PREAMBLE, 0);
    postcard::to_io(label, &mut *frame).expect("writing plain data to memory cannot fail");
    frame.extend_from_slice(body);
    let (length, checksum) = ((frame.len() - PREAMBLE) as u32, crc32fast::hash(&frame[PREAMBLE..]));
    frame[MAGIC.len()..PREAMBLE].copy_from_slice([length.to_le_bytes(), checksum.to_le_bytes()].as_flattened());
    frame
}

/// The length of the whole frame that starts with `preamble`.
pub(super) fn length(preamble: &[u8]) -> Option<usize> {
    Some(PREAMBLE + u32::from_le_bytes(*preamble.strip_prefix(MAGIC)?.first_chunk()?) as usize)
}

pub(super) fn decode(frame: &[u8]) -> Option<(Label, &[u8])> {
    let content = frame.get(PREAMBLE..length(frame)?)?;
    (frame[PREAMBLE - 4..PREAMBLE] == crc32fast::hash(content).to_le_bytes())
        .then(|| postcard::take_from_bytes(content).ok())?
}
