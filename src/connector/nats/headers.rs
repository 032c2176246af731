//! Which of a message's headers go to a NATS server. One that commanded its source must not command this server too.

use std::borrow::Cow;

use crate::topic::{Address, Meta};

/// A stream stores only the first message with each value of this header.
pub(super) const ID_HEADER: &str = "Nats-Msg-Id";
/// When a stream stored a message that has an id, which tells apart those that use one id again.
pub(super) const STORED_HEADER: &str = "Topic-Relay-Stored";
pub(super) const MARKER_HEADER: &str = "Nats-Marker-Reason";
pub(super) const OPERATION_HEADER: &str = "KV-Operation";
pub(super) const TTL_HEADER: &str = "Nats-TTL";

/// The server keeps every name that starts `Nats-` for itself, and each release adds commands. These only describe.
const DESCRIPTIVE: [&str; 9] = [
    ID_HEADER,
    "Nats-Stream",
    "Nats-Subject",
    "Nats-Sequence",
    "Nats-Last-Sequence",
    "Nats-Time-Stamp",
    "Nats-Msg-Size",
    "Nats-Service-Error",
    "Nats-Service-Error-Code",
];

/// What takes the message.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub address: &'a Address,
    pub may_be_stream: bool,
    pub allows_ttl: bool,
}

fn is_reserved(name: &str) -> bool {
    name.starts_with("Nats-") || name.starts_with("Nmqtt-")
}

pub(super) fn outgoing<'a>(meta: &'a Meta, payload: &[u8], to: impl FnOnce() -> Destination<'a>) -> Cow<'a, Meta> {
    if !meta.headers.iter().any(|(name, _)| is_reserved(name)) {
        return Cow::Borrowed(meta);
    }
    let Destination { address, may_be_stream, allows_ttl } = to();
    let value_of = |header| meta.headers.iter().find(|(name, _)| name == header).map(|(_, value)| value.as_str());
    // These are how a bucket or an object store says that a key is purged, replaced or short-lived.
    let is_bucket = address.name.starts_with(b"$KV.") || address.name.starts_with(b"$O.");
    let crosses = |(name, value): &&(String, String)| match name.as_str() {
        "Nats-Rollup" => is_bucket && value == "sub",
        TTL_HEADER => is_bucket && allows_ttl,
        STORED_HEADER => !may_be_stream,
        name => !is_reserved(name) || DESCRIPTIVE.contains(&name),
    };
    let mut headers: Vec<_> = meta.headers.iter().filter(crosses).cloned().collect();
    if let (Some(reason), None) = (value_of(MARKER_HEADER), value_of(OPERATION_HEADER)) {
        headers.push((OPERATION_HEADER.into(), if reason == "Remove" { "DEL" } else { "PURGE" }.into()));
    }
    // Different messages then have different ids, and each has the same one whenever it is sent again.
    for (_, id) in headers.iter_mut().filter(|(name, _)| may_be_stream && name == ID_HEADER) {
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        for piece in
            [&address.name, payload, meta.record_number().as_bytes(), value_of(STORED_HEADER).unwrap_or("").as_bytes()]
        {
            hasher.update(&(piece.len() as u64).to_le_bytes());
            hasher.update(piece);
        }
        *id += &format!("-{:016x}", hasher.digest());
    }
    Cow::Owned(Meta { headers, ..meta.clone() })
}
