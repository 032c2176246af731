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

/// Whether the path belongs to a server's own housekeeping, such as `$SYS`, `$JS` or `_INBOX`.
///
/// The names count on every kind, since a copy made elsewhere could be relayed on to the kind that they belong to.
pub fn is_system(path: &str) -> bool {
    path.starts_with('$') || matches!(path.split('/').next(), Some("_INBOX" | "_GR_" | "_R_"))
}
