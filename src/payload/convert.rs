//! Topic types and payload converters.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

use super::{csv, decode_text, json};
use crate::topic::{Action, Message, TopicType};

#[derive(Clone, Debug, PartialEq)]
pub enum Converter {
    To(TopicType),
    JsonToString,
    CsvToJson { separator: u8, columns: Option<Vec<String>> },
}

/// A service's converters, and the type that its copies take.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Typing {
    pub converters: Vec<Converter>,
    pub stated: Option<TopicType>,
    /// Convert typed values too, not only bytes without a type.
    pub force: bool,
}

impl Converter {
    pub const NAMES: [(&str, Self); 7] = [
        ("$Object_to_String", Self::To(TopicType::String)),
        ("$Object_to_Long", Self::To(TopicType::Int64)),
        ("$Object_to_Double", Self::To(TopicType::Double)),
        ("$Object_to_BINARY", Self::To(TopicType::Binary)),
        ("$Object_to_JSON", Self::To(TopicType::Json)),
        ("$JSON_to_String", Self::JsonToString),
        ("$CSV_to_JSON", Self::CsvToJson { separator: b',', columns: None }),
    ];

    /// The text that follows a byte-order mark. Binary data can start like one too.
    fn behind_mark(&self, payload: &[u8], from: Option<TopicType>) -> Option<Bytes> {
        let (encoding, _) = encoding_rs::Encoding::for_bom(payload)?;
        let is_meant = |text: &Cow<str>| match self {
            Self::To(TopicType::Binary) => false,
            Self::To(TopicType::Json) => {
                (encoding == encoding_rs::UTF_8 && from != Some(TopicType::Binary)) || json::check(text).is_ok()
            }
            _ => true,
        };
        decode_text(payload).ok().filter(is_meant).map(|text| text.into_owned().into())
    }

    fn run(&self, payload: &Bytes, from: Option<TopicType>) -> Result<(Bytes, TopicType), String> {
        let text_only = self.behind_mark(payload, from);
        let (payload, from) =
            text_only.as_ref().map_or((payload, from), |text| (text, from.filter(|from| *from != TopicType::Binary)));
        match *self {
            Self::To(to) => Ok((convert(payload, from, to)?, to)),
            Self::JsonToString => json::check(text(payload)?).map(|()| (payload.clone(), TopicType::String)),
            Self::CsvToJson { separator, ref columns } => {
                let text = if from == Some(TopicType::Json) {
                    convert(payload, from, TopicType::String)?
                } else {
                    payload.clone()
                };
                Ok((csv::to_json(&text, separator, columns.as_deref())?.into(), TopicType::Json))
            }
        }
    }
}

impl Typing {
    pub fn changes_nothing(&self) -> bool {
        self.converters.is_empty() && self.stated.is_none() && !self.force
    }

    pub fn apply(&self, message: &Message) -> Result<Message, String> {
        let mut message = message.clone();
        if message.action == Action::Delete {
            return Ok(message);
        }
        for (step, converter) in self.converters.iter().enumerate() {
            let (payload, to) = converter
                .run(&message.payload, message.topic_type)
                .map_err(|cause| format!("payload converter {}: {cause}", step + 1))?;
            message.payload = payload;
            message.topic_type = Some(to);
        }
        let to = match (self.stated, message.topic_type) {
            (stated, _) if self.force => stated.unwrap_or(TopicType::Json),
            (Some(TopicType::Json), None) => json::check(text(&message.payload)?).map(|()| TopicType::Json)?,
            (Some(stated), None) => stated,
            _ => return Ok(message),
        };
        message.payload = convert(&message.payload, message.topic_type, to)?;
        message.topic_type = Some(to);
        Ok(message)
    }
}

/// The first of JSON, STRING and BINARY that holds the bytes.
pub fn sniff(payload: &[u8]) -> TopicType {
    match std::str::from_utf8(payload) {
        Ok(text) if json::check(text).is_ok() => TopicType::Json,
        Ok(_) => TopicType::String,
        Err(_) => TopicType::Binary,
    }
}

fn text(payload: &[u8]) -> Result<&str, String> {
    std::str::from_utf8(payload).map_err(|error| format!("it is not UTF-8 text at byte {}", error.valid_up_to()))
}

/// A value as another type. Bytes without a type are read as whatever they look like.
pub fn convert(payload: &Bytes, from: Option<TopicType>, to: TopicType) -> Result<Bytes, String> {
    use TopicType::{Binary, Double, Int64, Json, String};
    let scalar = || text(payload).map(|text| json::unquote(text).unwrap_or(Cow::Borrowed(text)));
    let quoted = |text: &str| Bytes::from(serde_json::Value::from(text).to_string());
    match (from, to) {
        (Some(from), to) if from == to => Ok(payload.clone()),
        (_, Binary) | (Some(Int64 | Double), Json) => Ok(payload.clone()),
        (Some(Json), String) => Ok(scalar()?.into_owned().into()),
        (_, String) => text(payload).map(|_| payload.clone()),
        (Some(String), Json) => Ok(quoted(text(payload)?)),
        (Some(_), Json) => Ok(quoted(&BASE64_STANDARD.encode(payload))),
        (None, Json) => convert(payload, Some(sniff(payload)), Json),
        (_, Int64) => {
            let number = json::parse_integer(scalar()?.trim()).ok_or("it is not a whole number that fits 64 bits")?;
            Ok(number.to_string().into())
        }
        (_, Double) => Ok(json::parse_decimal(scalar()?.trim()).ok_or("it is not a finite number")?.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(name: &str, payload: &'static [u8], from: Option<TopicType>) -> Result<Bytes, String> {
        let (_, converter) = Converter::NAMES.into_iter().find(|(known, _)| *known == name).unwrap();
        converter.run(&Bytes::from_static(payload), from).map(|(payload, _)| payload)
    }

    #[test]
    fn each_converter_gives_its_type_or_says_why_not() {
        let json = Some(TopicType::Json);
        assert_eq!(run("$Object_to_String", br#""a\nb""#, json).unwrap(), "a\nb");
        assert_eq!(run("$JSON_to_String", br#""a""#, json).unwrap(), r#""a""#);
        assert_eq!(run("$Object_to_Long", b" 42.0\n", None).unwrap(), "42");
        assert_eq!(run("$Object_to_Double", br#""+.50""#, json).unwrap(), "0.50");
        assert_eq!(run("$Object_to_BINARY", b"\xff", None).unwrap(), &b"\xff"[..]);
        assert_eq!(run("$Object_to_JSON", b"007", None).unwrap(), r#""007""#);
        assert_eq!(run("$Object_to_JSON", b"7", Some(TopicType::String)).unwrap(), r#""7""#);
        assert_eq!(run("$CSV_to_JSON", b"a,b\n1,x\n", None).unwrap(), r#"[{"a":"1","b":"x"}]"#);
        assert_eq!(run("$Object_to_JSON", b"\xff\xfe[\x00]\x00", Some(TopicType::Binary)).unwrap(), "[]");
        assert_eq!(run("$Object_to_JSON", b"\xff\xfeab", None).unwrap(), r#""//5hYg==""#);
        assert!(run("$Object_to_Long", b"1.5", None).unwrap_err().contains("whole number"));
        assert!(run("$Object_to_Double", b"NaN", None).unwrap_err().contains("finite"));
        assert!(run("$JSON_to_String", b"{", None).unwrap_err().contains("not JSON"));
    }

    #[test]
    fn untyped_bytes_take_the_first_type_that_holds_them() {
        assert_eq!(sniff(b" {\"a\" : 1}\n"), TopicType::Json);
        assert_eq!(sniff(b""), TopicType::String);
        assert_eq!(sniff(format!("{}{}", "[".repeat(200), "]".repeat(200)).as_bytes()), TopicType::String);
        assert_eq!(sniff(b"\xff"), TopicType::Binary);
    }
}
