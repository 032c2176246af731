//! AMQP's field tables: made safe for the library to read, and their values as text for other kinds of server.

use amq_protocol::types::AMQPValue;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Buf;
use serde_json::Value;

/// The library reads tables by recursion, and one frame can nest them deep enough to overflow the stack.
const MAX_DEPTH: usize = 32;

/// The fields of a table, or the values of an array, with names that are UTF-8. What lies too deep becomes void.
pub(super) fn readable(mut fields: &[u8], is_table: bool, depth: usize) -> Option<Vec<u8>> {
    let mut out = Vec::with_capacity(fields.len());
    while !fields.is_empty() {
        if is_table {
            let length = fields.try_get_u8().ok()?;
            out.extend(short_text(fields.split_off(..usize::from(length))?));
        }
        let kind = fields.try_get_u8().ok()?;
        let length = match kind {
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'U' | b'u' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'L' | b'l' | b'd' | b'T' => 8,
            b'S' | b'x' | b'A' | b'F' => 4 + u32::from_be_bytes(*fields.first_chunk()?) as usize,
            _ => return None,
        };
        let value = fields.split_off(..length)?;
        match kind {
            b'A' | b'F' if depth >= MAX_DEPTH => out.push(b'V'),
            b'A' | b'F' => {
                out.push(kind);
                out.extend(with_length(readable(&value[4..], kind == b'F', depth + 1)?));
            }
            _ => out.extend([kind].iter().chain(value)),
        }
    }
    Some(out)
}

pub(super) fn with_length(content: Vec<u8>) -> impl Iterator<Item = u8> {
    (content.len() as u32).to_be_bytes().into_iter().chain(content)
}

/// A short string, with its length. One that is not UTF-8, which the library cannot read, is written in hexadecimal.
pub(super) fn short_text(bytes: &[u8]) -> Vec<u8> {
    let digits = || bytes.iter().take(127).flat_map(|byte| format!("{byte:02x}").into_bytes()).collect();
    let text: Vec<u8> = if std::str::from_utf8(bytes).is_ok() { bytes.into() } else { digits() };
    [&[text.len() as u8], &text[..]].concat()
}

/// A string as it is, and any other value as JSON.
pub(super) fn text(value: &AMQPValue) -> Option<String> {
    match json(value) {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    }
}

fn json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(value) => (*value).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortShortUInt(number) => (*number).into(),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::ShortUInt(number) => (*number).into(),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongUInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(seconds) => (*seconds).into(),
        // By way of its text, so that 0.1 gains no digits.
        AMQPValue::Float(number) => number.to_string().parse::<f64>().ok().into(),
        AMQPValue::Double(number) => (*number).into(),
        AMQPValue::DecimalValue(number) => {
            format!("{}e-{}", number.value as i32, number.scale).parse::<f64>().ok().into()
        }
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => BASE64_STANDARD.encode(bytes.as_slice()).into(),
        AMQPValue::FieldArray(values) => values.as_slice().iter().map(json).collect(),
        AMQPValue::FieldTable(fields) => {
            fields.inner().iter().map(|(name, value)| (name.to_string(), json(value))).collect()
        }
    }
}
