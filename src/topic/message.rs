//! A message apart from any protocol. These types are written to the disk spool: a change needs a new store format.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Lists the relays that a message has crossed, joined by commas.
pub const VIA_HEADER: &str = "Topic-Relay-Via";
/// Which record of its original a message is, counted from 1, if that held several.
pub const RECORD_HEADER: &str = "Topic-Relay-Record";
const EXPIRES_HEADER: &str = "Topic-Relay-Expires";
const CONTENT_TYPE_HEADER: &str = "Content-Type";
const REPLY_TO_HEADER: &str = "Reply-To";
const CORRELATION_HEADER: &str = "Correlation-Id";
const BINARY_CORRELATION_HEADER: &str = "Correlation-Id-Bin";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum TopicType {
    Json,
    String,
    Int64,
    Double,
    Binary,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Passes by, and leaves the topic's current value alone.
    #[default]
    Event,
    /// Becomes the topic's current value.
    Value,
    /// A current value sent again, in case the target has lost it. What somebody else has written since stays.
    Restore,
    Removal,
    /// An event that stands in for the current value of a topic that has none of its own.
    Latest,
    /// A current value that the target may have from an earlier run, in which case it is no news.
    Replay,
    /// An old message sent again. It reaches every target as an event, even one that would keep an event as a value.
    Bygone,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Text for every type but `BINARY`; a `STRING` has no quotes.
    pub payload: Bytes,
    pub role: Role,
    pub topic_type: Option<TopicType>,
    /// The publisher asked for no acknowledgement, as with MQTT's QoS 0.
    pub unacknowledged: bool,
    pub meta: Option<Arc<Meta>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meta {
    pub headers: Vec<(String, String)>,
    pub via: String,
    pub content_type: Option<String>,
    pub reply_to: Option<String>,
    pub correlation: Option<Bytes>,
    /// Milliseconds since 1970.
    pub expires_at: Option<u64>,
    pub declared_utf8: bool,
    /// The properties as the source's protocol encoded them, for a target of the same kind.
    pub native: Option<Bytes>,
}

/// Where a message goes: its path, and the target server's name for that path.
#[derive(Debug, PartialEq)]
pub struct Address {
    pub path: Arc<str>,
    pub name: Bytes,
}

pub fn unix_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

impl Message {
    pub fn new(role: Role, payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), role, ..Self::default() }
    }

    /// A copy that does not keep the read buffer of the original alive.
    pub fn detached(&self) -> Self {
        Self { payload: Bytes::copy_from_slice(&self.payload), ..self.clone() }
    }

    /// Marks this as one of several records that came in one message, so that equal ones can be told apart.
    pub fn number_record(&mut self, number: usize) {
        Arc::make_mut(self.meta.get_or_insert_default()).headers.push((RECORD_HEADER.into(), number.to_string()));
    }

    /// All that a subscriber sees of it, to compare with another.
    pub fn content(&self) -> (&[u8], Vec<(String, String)>) {
        (&self.payload, self.meta.as_deref().map(Meta::to_headers).unwrap_or_default())
    }

    pub fn has_crossed(&self, relay: &str) -> bool {
        self.meta.as_ref().is_some_and(|meta| meta.via.split(',').any(|mark| mark == relay))
    }

    pub fn has_expired(&self) -> bool {
        self.meta.as_ref().and_then(|meta| meta.expires_at).is_some_and(|at| at <= unix_millis())
    }

    /// Roughly the memory that the message holds.
    pub fn weight(&self) -> usize {
        let meta = self.meta.as_ref().map_or(0, |meta| {
            let headers: usize = meta.headers.iter().map(|(name, value)| 64 + name.len() + value.len()).sum();
            256 + headers + meta.via.len() + meta.native.as_ref().map_or(0, Bytes::len)
        });
        self.payload.len() + meta
    }
}

impl Meta {
    pub fn shared(self) -> Option<Arc<Self>> {
        (self != Self::default()).then(|| Arc::new(self))
    }

    /// Takes a header from a protocol that has fields of its own for the standard properties.
    pub fn add_header(&mut self, name: String, value: String) {
        if name == VIA_HEADER { self.via = value } else { self.headers.push((name, value)) }
    }

    /// The marks that the message carries once it has crossed `relay` too. A client that is no relay has no mark.
    pub fn via_after(&self, relay: &str) -> String {
        let comma = if self.via.is_empty() || relay.is_empty() { "" } else { "," };
        format!("{}{comma}{relay}", self.via)
    }

    pub fn record_number(&self) -> &str {
        self.headers.iter().rfind(|(name, _)| name == RECORD_HEADER).map_or("", |(_, number)| number)
    }

    /// Reads the headers of a protocol that has nothing else.
    pub fn from_headers(headers: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut meta = Self::default();
        for (name, value) in headers {
            match name.as_str() {
                CONTENT_TYPE_HEADER if meta.content_type.is_none() => meta.content_type = Some(value),
                REPLY_TO_HEADER if meta.reply_to.is_none() => meta.reply_to = Some(value),
                CORRELATION_HEADER if meta.correlation.is_none() => meta.correlation = Some(value.into()),
                BINARY_CORRELATION_HEADER => meta.correlation = BASE64_STANDARD.decode(value).ok().map(Bytes::from),
                EXPIRES_HEADER => meta.expires_at = value.parse().ok(),
                _ => meta.add_header(name, value),
            }
        }
        meta
    }

    /// Everything but the marks as headers, for a protocol that has nothing else.
    pub fn to_headers(&self) -> Vec<(String, String)> {
        let correlation = self.correlation.as_ref().map(|data| match std::str::from_utf8(data) {
            Ok(text) if !text.contains(char::is_control) => (CORRELATION_HEADER, text.to_owned()),
            _ => (BINARY_CORRELATION_HEADER, BASE64_STANDARD.encode(data)),
        });
        let standard = [
            self.content_type.clone().map(|value| (CONTENT_TYPE_HEADER, value)),
            self.reply_to.clone().map(|value| (REPLY_TO_HEADER, value)),
            correlation,
            self.expires_at.map(|at| (EXPIRES_HEADER, at.to_string())),
        ];
        let standard = standard.into_iter().flatten().map(|(name, value)| (name.to_owned(), value));
        self.headers.iter().cloned().chain(standard).collect()
    }
}
