//! What counts as a topic path: levels joined by `/`. A level may be empty, as in MQTT.

pub const MAX_BYTES: usize = 65_535;
pub const MAX_LEVELS: usize = 256;

pub fn check(path: &str) -> Result<(), String> {
    if path.is_empty() {
        Err("a path cannot be empty".into())
    } else if path.len() > MAX_BYTES {
        Err(format!("a path may be at most {MAX_BYTES} bytes"))
    } else if path.len() >= MAX_LEVELS && path.split('/').count() > MAX_LEVELS {
        Err(format!("a path may have at most {MAX_LEVELS} levels"))
    } else {
        Ok(())
    }
}

/// First levels on NATS: inboxes, replies through gateways and imports, and the subjects of NATS Streaming.
const NATS_LEVELS: [&str; 4] = ["_INBOX", "_GR_", "_R_", "_STAN"];
/// On NATS, the usual form of a user's own inbox prefix. On Redis: Sentinel, client-side caching and notifications.
const STARTS: [&str; 7] =
    ["_INBOX_", "__sentinel__", "__redis__", "__keyspace@", "__keyevent@", "__subkeyspace", "__subkeyevent"];

/// Whether the path belongs to a server's own housekeeping, such as `$SYS`, `_INBOX` or `__sentinel__:hello`.
///
/// The names count on every kind, since a copy made elsewhere could be relayed on to the kind that they belong to.
#[inline]
pub fn is_system(path: &str) -> bool {
    match path.as_bytes().first() {
        Some(b'$') => true,
        Some(b'_') => {
            path.split('/').next().is_some_and(|level| NATS_LEVELS.contains(&level))
                || STARTS.iter().any(|start| path.starts_with(start))
        }
        _ => false,
    }
}
