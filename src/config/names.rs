//! The short texts that a configuration names things with, each checked.

use url::Url;

use crate::connector::is_prefix;
use crate::topic::{Filter, path};

pub(super) fn branch(text: &str) -> Result<Filter, String> {
    let wildcard =
        text.starts_with(['?', '>']) || text.split('/').any(|level| matches!(level, "#" | "+" | "*" | ".*" | ">"));
    if wildcard {
        return Err(format!(
            "`{text:.60}` looks like a selector; write a plain path such as `fx/`, or `/` for the whole tree"
        ));
    }
    if text.trim() != text {
        return Err("this starts or ends with a space; remove it".into());
    }
    path::check(text)
        .map(|()| Filter::branch(text))
        .map_err(|cause| format!("{cause}; write a branch such as `fx/`, or `/` for the whole tree"))
}

pub(super) fn check_name(name: &str) -> Result<(), &'static str> {
    let valid = (1..=200).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_control());
    valid.then_some(()).ok_or("write a name of 1 to 200 bytes without `/` or control characters")
}

/// What stands between the levels of a channel's name.
pub fn separator(text: &str) -> Result<char, &'static str> {
    let single = text.parse::<char>().ok().filter(|c| c.is_ascii_punctuation() && *c != '%');
    single.ok_or("write one punctuation character other than `%` as the separator, such as `:`")
}

/// A web page's origin, as a browser would send it.
pub fn origin(text: &str) -> Result<String, &'static str> {
    let is_bare = |url: &Url| url.has_host() && matches!(url.path(), "" | "/") && !text.contains('*');
    match Url::parse(text).ok().filter(is_bare).map(|url| url.origin()) {
        Some(origin) if origin.is_tuple() => Ok(origin.ascii_serialization()),
        // An app's own scheme.
        Some(_) => Ok(text.trim_end_matches('/').into()),
        // A page from a file.
        None if text == "null" => Ok(text.into()),
        None => Err("write one origin in full, without a path or a wildcard, such as `https://app.example.com`"),
    }
}

/// The name of an exchange or a queue.
pub fn short_name(name: &str) -> Result<String, &'static str> {
    if (1..=255).contains(&name.len()) { Ok(name.into()) } else { Err("write a name of 1 to 255 bytes") }
}

pub(super) fn exchange(name: &str) -> Result<String, String> {
    if matches!(name, "amq.direct" | "amq.fanout" | "amq.headers" | "amq.match") {
        return Err(format!("`{name}` is not a topic exchange; name one that is, such as `amq.topic`"));
    }
    Ok(short_name(name)?)
}

/// A server's permissions write it with a final `.>`, so that may come along.
pub(super) fn inbox_prefix(text: &str) -> Result<String, &'static str> {
    let prefix = text.strip_suffix(".>").or(text.strip_suffix('.')).unwrap_or(text);
    is_prefix(prefix)
        .then(|| prefix.into())
        .ok_or("write the start of a subject, such as `_INBOX_relay`, without spaces or wildcards")
}
