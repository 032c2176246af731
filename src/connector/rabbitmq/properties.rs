//! AMQP properties to and from a message's meta. Between two RabbitMQ servers, typed headers and the rest survive.

use std::collections::BTreeMap;

use amq_protocol::protocol::basic::{AMQPProperties, gen_properties, parse_properties};
use amq_protocol::types::{AMQPValue, ShortString};
use bytes::{Buf, Bytes};

use super::session::short;
use super::tables::{self, text};
use crate::topic::{Meta, RECORD_HEADER, VIA_HEADER, unix_millis};

/// The routing key that a message would have had, when it is written straight to a queue.
const TOPIC_HEADER: &str = "Topic-Relay-Topic";
const PERSISTENT: u8 = 2;
/// Headers that the broker or a plugin obeys: to route the copy to further queues, to delay it, to discard it as a
/// duplicate, to keep it from federated brokers, or to count it as delivered before.
const COMMANDS: [&str; 10] = [
    "CC",
    "BCC",
    "x-cc",
    "x-delay",
    "x-deduplication-header",
    "x-cache-ttl",
    "x-received-from",
    "x-delivery-count",
    "x-acquired-count",
    "x-stream-offset",
];
/// The broker closes the channel over a longer `expiration` than ten years.
const MAX_EXPIRATION_MILLIS: u64 = 315_360_000_000;

type Setter = fn(AMQPProperties, ShortString) -> AMQPProperties;

pub(super) fn parse(encoded: &[u8]) -> AMQPProperties {
    readable(encoded).and_then(|encoded| Some(parse_properties(&encoded[..]).ok()?.1)).unwrap_or_default()
}

fn readable(mut encoded: &[u8]) -> Option<Vec<u8>> {
    let flags = encoded.try_get_u16().ok()?;
    let mut out = flags.to_be_bytes().to_vec();
    for bit in (2..16).rev().filter(|bit| flags >> bit & 1 == 1) {
        // The headers, the delivery mode, the priority and the timestamp are the properties that are not short strings.
        let length = match bit {
            13 => 4 + u32::from_be_bytes(*encoded.first_chunk()?) as usize,
            11 | 12 => 1,
            6 => 8,
            _ => 1 + usize::from(*encoded.first()?),
        };
        let field = encoded.split_off(..length)?;
        match bit {
            13 => out.extend(tables::with_length(tables::readable(&field[4..], true, 0)?)),
            6 | 11 | 12 => out.extend_from_slice(field),
            _ => out.extend(tables::short_text(&field[1..])),
        }
    }
    Some(out)
}

/// The meta, and the topic's name if the message carries one.
pub(super) fn read(encoded: &[u8]) -> (Meta, Option<String>) {
    let (mut meta, mut topic) = (Meta::default(), None);
    if matches!(encoded, [0, 0] | [0x10, 0, _]) {
        return (meta, topic);
    }
    let properties = parse(encoded);
    let owned = |field: &Option<ShortString>| field.as_ref().map(ToString::to_string);
    for (name, value) in properties.headers().iter().flatten() {
        match (name.as_str(), value) {
            (TOPIC_HEADER, _) => topic = text(value),
            (_, AMQPValue::FieldArray(values)) if !values.into_iter().any(is_nested) => {
                for value in values.into_iter().filter_map(text) {
                    meta.add_header(name.to_string(), value);
                }
            }
            _ => {
                if let Some(value) = text(value) {
                    meta.add_header(name.to_string(), value);
                }
            }
        }
    }
    meta.content_type = owned(properties.content_type());
    meta.reply_to = owned(properties.reply_to());
    meta.correlation = owned(properties.correlation_id()).map(Bytes::from);
    let lifetime = owned(properties.expiration()).and_then(|millis| millis.parse::<u64>().ok());
    // 0 asks for delivery only to a consumer that is there, which the relay was.
    meta.expires_at = lifetime.filter(|millis| *millis > 0).map(|millis| unix_millis().saturating_add(millis));
    meta.native = Some(Bytes::copy_from_slice(encoded));
    (meta, topic)
}

pub(super) fn write(meta: &Meta, mark: &str, topic: Option<&[u8]>) -> Result<Vec<u8>, String> {
    let original = meta.native.as_deref().map(parse);
    let mut headers = match &original {
        Some(original) => original.headers().clone().unwrap_or_default().inner().clone(),
        None => headers_of(meta),
    };
    headers.retain(|name, _| !COMMANDS.contains(&name.as_str()) && name.as_str() != TOPIC_HEADER);
    let via = meta.via_after(mark);
    let (topic, record) = (topic.unwrap_or_default(), meta.record_number().as_bytes());
    for (name, value) in [(VIA_HEADER, via.as_bytes()), (TOPIC_HEADER, topic), (RECORD_HEADER, record)] {
        headers.extend((!value.is_empty()).then(|| (short(name), AMQPValue::LongString(value.into()))));
    }
    let mut properties = AMQPProperties::default().with_delivery_mode(PERSISTENT);
    if !headers.is_empty() {
        properties = properties.with_headers(headers.into());
    }
    // `user_id` is left out: the broker would refuse one that is not the relay's own login.
    let original = original.unwrap_or_default();
    let remaining =
        meta.expires_at.map(|at| at.saturating_sub(unix_millis()).clamp(1, MAX_EXPIRATION_MILLIS).to_string());
    let immediate = original.expiration().as_ref().map(ShortString::as_str).filter(|text| text.parse() == Ok(0u64));
    let texts: [(Setter, Option<&str>); 8] = [
        (AMQPProperties::with_content_type, meta.content_type.as_deref()),
        (AMQPProperties::with_reply_to, meta.reply_to.as_deref()),
        (AMQPProperties::with_correlation_id, meta.correlation.as_deref().and_then(as_short)),
        (AMQPProperties::with_expiration, remaining.as_deref().or(immediate)),
        (AMQPProperties::with_content_encoding, original.content_encoding().as_ref().map(ShortString::as_str)),
        (AMQPProperties::with_message_id, original.message_id().as_ref().map(ShortString::as_str)),
        (AMQPProperties::with_type, original.kind().as_ref().map(ShortString::as_str)),
        (AMQPProperties::with_app_id, original.app_id().as_ref().map(ShortString::as_str)),
    ];
    for (with, value) in texts {
        properties = value.into_iter().map(short).fold(properties, with);
    }
    properties = original.priority().iter().copied().fold(properties, AMQPProperties::with_priority);
    properties = original.timestamp().iter().copied().fold(properties, AMQPProperties::with_timestamp);
    gen_properties(&properties)(Vec::new().into())
        .map(|written| written.write)
        .map_err(|error| format!("AMQP cannot carry its headers: {error}"))
}

fn is_nested(value: &AMQPValue) -> bool {
    matches!(value, AMQPValue::FieldArray(_) | AMQPValue::FieldTable(_))
}

fn as_short(data: &[u8]) -> Option<&str> {
    std::str::from_utf8(data).ok().filter(|text| text.len() <= 255 && !text.contains(char::is_control))
}

/// A repeated name becomes an array. Correlation data that is no short text goes in a header instead.
fn headers_of(meta: &Meta) -> BTreeMap<ShortString, AMQPValue> {
    let unfit =
        Meta { correlation: meta.correlation.clone().filter(|data| as_short(data).is_none()), ..Meta::default() };
    let mut grouped = BTreeMap::<ShortString, Vec<AMQPValue>>::new();
    for (name, value) in meta.headers.iter().chain(&unfit.to_headers()) {
        grouped.entry(short(name)).or_default().push(AMQPValue::LongString(value.as_str().into()));
    }
    let collapse = |mut values: Vec<AMQPValue>| {
        if values.len() == 1 { values.remove(0) } else { AMQPValue::FieldArray(values.into()) }
    };
    grouped.into_iter().map(|(name, values)| (name, collapse(values))).collect()
}
