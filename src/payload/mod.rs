//! What happens to a message's bytes when the configuration asks for it: types, converters and table schemas.

mod convert;
mod csv;
pub mod json;
pub mod schema;

pub use convert::{Converter, Typing, convert, sniff};

use std::borrow::Cow;

/// The text of a file or a payload: UTF-8, or whatever its byte-order mark says.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let flaw = if malformed { text.find(char::REPLACEMENT_CHARACTER) } else { memchr::memchr(0, text.as_bytes()) };
    match flaw {
        Some(at) => Err(format!("line {} is not UTF-8 text; save it as UTF-8", text[..at].matches('\n').count() + 1)),
        None => Ok(text),
    }
}
