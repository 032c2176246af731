//! Finds the records in a JSON or XML payload, bare or wrapped, and types each by its table.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Table;
use super::value::Kind;
use super::xml::{self, Element};
use crate::payload::{decode_text, json};

/// The field that marks a deletion. It is in the payload, since not every server has headers.
const ACTION: &str = "__action";

#[derive(Debug, Default)]
pub struct Typed {
    pub records: Vec<Result<Vec<u8>, Misfit>>,
    /// Fields that the schema lacks. They pass through as they are.
    pub drift: Vec<String>,
}

/// A record with a value that does not fit its column.
#[derive(Debug)]
pub struct Misfit {
    /// That record alone, as it was written.
    pub record: String,
    pub reason: String,
}

enum Value<'a> {
    Text(Cow<'a, str>),
    /// JSON that is neither a string nor an object with a `value`.
    Json(&'a str),
    Nested,
}

pub fn type_records(table: &Table, payload: &[u8]) -> Result<Typed, String> {
    let text = decode_text(payload)?;
    let mut typed = Typed::default();
    match text.trim_start().chars().next() {
        Some('<') => typed.add_xml(table, &xml::parse(&text)?),
        Some('{' | '[') => {
            json::check_depth(&text)?;
            typed.add_json(table, &text, true).map_err(|error| format!("it is not a JSON record: {error}"))?;
        }
        _ => return Err("it is neither a JSON nor an XML record".into()),
    }
    Ok(typed)
}

impl Typed {
    fn add_json(&mut self, table: &Table, text: &str, may_wrap: bool) -> serde_json::Result<()> {
        if text.trim_start().starts_with('[') {
            let records: Vec<&RawValue> = serde_json::from_str(text)?;
            for record in records.iter().map(|record| record.get()) {
                if record.starts_with(['{', '[']) {
                    self.add_json(table, record, false)?;
                // A reply that has timed out ends its list with an empty string.
                } else if !is_empty(record) {
                    self.refuse(table, record, "it stands among the records, and is not one");
                }
            }
            return Ok(());
        }
        let Fields(fields) = serde_json::from_str(text)?;
        let wraps = |(name, inner): &&(Cow<str>, &str)| {
            matches!(&**name, "result" | "records")
                && inner.starts_with(['{', '['])
                && !is_wrapped_field(inner)
                && (!table.has_column(name)
                    || fields.iter().all(|(other, _)| other == name || !table.has_column(other)))
        };
        if let Some((_, inner)) = fields.iter().find(wraps).filter(|_| may_wrap) {
            // Only the error is set aside, so that resending it repeats no record.
            if let Some((name, error)) = fields.iter().find(|(name, raw)| is_error(name, raw)) {
                let cause = format!("the records came with an error, so some may be missing: {error:.300}");
                self.refuse(table, &format!(r#"{{"{name}":{error}}}"#), &cause);
            }
            return self.add_json(table, inner, false);
        }
        if is_error_reply(table, &fields) {
            self.refuse(table, text, "it is an error reply");
            return Ok(());
        }
        self.add(table, text, fields.iter().map(|(name, raw)| (&**name, json_value(raw))));
        Ok(())
    }

    fn add_xml(&mut self, table: &Table, root: &Element) {
        let wraps = matches!(root.name(), "xml" | "unload" | "record_update" | "response");
        let records = if wraps { &root.children[..] } else { std::slice::from_ref(root) };
        if let Some(error) = root.attribute("error").ok().flatten().filter(|error| wraps && !error.is_empty()) {
            let start = root.source.split_inclusive('>').next().unwrap_or_default();
            self.refuse(table, start, &format!("it is an error reply: {error:.300}"));
        }
        let names_table = records.iter().any(|record| record.name() == table.name);
        for record in records {
            let action = record.attribute("action").ok().flatten().unwrap_or_default();
            let flaw = match record.name() {
                // An update set lists clean-ups of related tables beside its record.
                _ if wraps && action == "delete_multiple" => continue,
                "error" if table.name != "error" => "it is an error reply".into(),
                name if record.children.is_empty() => format!("`<{name}>` holds no fields"),
                name if names_table && name != table.name => format!("`<{name}>` belongs to another table"),
                _ => {
                    let mark = action.eq_ignore_ascii_case("delete").then(|| (ACTION, Value::Text("DELETE".into())));
                    let fields = record.children.iter().map(|field| (field.name(), xml_value(field)));
                    self.add(table, record.source, mark.into_iter().chain(fields));
                    continue;
                }
            };
            self.refuse(table, record.source, &flaw);
        }
    }

    fn refuse(&mut self, table: &Table, record: &str, cause: &str) {
        self.records.push(Err(Misfit { record: record.into(), reason: format!("table `{}`: {cause}", table.name) }));
    }

    fn add<'a>(&mut self, table: &Table, source: &str, mut fields: impl Iterator<Item = (&'a str, Value<'a>)>) {
        let mut out = Vec::with_capacity(source.len() + 64);
        out.push(b'{');
        let mut seen = foldhash::HashSet::with_capacity_and_hasher(fields.size_hint().0, Default::default());
        let written = fields.try_for_each(|(name, value)| {
            if !seen.insert(name) {
                return Err(format!("table `{}`, field `{name}`: it is given twice", table.name));
            }
            let column = table.columns.get(name);
            if column.is_none() && !name.starts_with("dv_") && name != ACTION {
                self.drift.push(name.into());
            }
            if out.len() > 1 {
                out.push(b',');
            }
            json::write(&mut out, name);
            out.push(b':');
            write_value(column.map_or(Kind::Text, |column| column.kind), &value, &mut out).map_err(|cause| {
                let internal_type = column.map_or("not in the schema", |column| &column.internal_type);
                format!("table `{}`, field `{name}` ({internal_type}): {cause}", table.name)
            })
        });
        out.push(b'}');
        self.records.push(written.map(|()| out).map_err(|reason| Misfit { record: source.into(), reason }));
    }
}

fn write_value(kind: Kind, value: &Value, out: &mut Vec<u8>) -> Result<(), String> {
    let text = match *value {
        Value::Text(ref text) => text,
        Value::Json(raw) if raw == "null" || kind == Kind::Text || (kind == Kind::List && raw.starts_with('[')) => {
            out.extend_from_slice(raw.as_bytes());
            return Ok(());
        }
        Value::Json(raw) if !raw.starts_with(['{', '[']) => raw,
        _ => return Err("it is a nested structure with no `value` in it".into()),
    };
    kind.write(text, out).map_err(|expected| format!("`{text:.60}` {expected}"))
}

fn members(raw: &str) -> Vec<(Cow<'_, str>, &str)> {
    let object = raw.starts_with('{').then(|| serde_json::from_str::<Fields>(raw).ok()).flatten();
    object.map_or(Vec::new(), |Fields(members)| members)
}

/// Tells a field named `result` from a wrapper around a record, which may well have a column named `value`.
fn is_wrapped_field(raw: &str) -> bool {
    let members = members(raw);
    let describes = |name: &str| matches!(name, "value" | "link") || name.starts_with("display_value");
    members.iter().any(|(name, _)| name == "value") && members.iter().all(|(name, _)| describes(name))
}

fn is_empty(raw: &str) -> bool {
    matches!(&*raw.split_whitespace().collect::<String>(), "null" | "false" | r#""""# | "{}" | "[]")
}

fn is_error(name: &str, raw: &str) -> bool {
    matches!(name, "error" | "errors" | "__error") && !is_empty(raw)
}

/// A table may have columns named `error` and `status`, so it takes an error with no record's data beside it.
fn is_error_reply(table: &Table, fields: &[(Cow<str>, &str)]) -> bool {
    let reports = |(name, raw): &(Cow<str>, &str)| match &**name {
        "error" | "errors" => !table.has_column(name) || members(raw).iter().any(|(name, _)| name == "message"),
        _ => false,
    };
    let is_data = |(name, raw): &(Cow<str>, &str)| {
        !matches!(&**name, "error" | "errors" | "status") && table.has_column(name) && !is_empty(raw)
    };
    (fields.iter().any(reports) && !fields.iter().any(is_data))
        || fields.iter().any(|(name, raw)| name == "__error" && is_error(name, raw))
}

fn json_value(raw: &str) -> Value<'_> {
    let inner = members(raw).into_iter().find(|(name, _)| name == "value");
    let raw = inner.map_or(raw, |(_, value)| value);
    match raw.strip_prefix('"').and_then(|raw| raw.strip_suffix('"')) {
        Some(plain) if !plain.contains('\\') => Value::Text(plain.into()),
        Some(_) => json::unquote(raw).map_or(Value::Json(raw), Value::Text),
        None => Value::Json(raw),
    }
}

fn xml_value<'a>(field: &'a Element) -> Value<'a> {
    let inner = field.children.iter().find(|child| child.name() == "value");
    match inner.unwrap_or(field) {
        leaf if leaf.children.is_empty() => Value::Text(Cow::Borrowed(&leaf.text)),
        _ => Value::Nested,
    }
}

/// An object's members in order, with their values unparsed.
struct Fields<'a>(Vec<(Cow<'a, str>, &'a str)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<json::Text, &RawValue>()? {
            self.0.push((name.0, value.get()));
        }
        Ok(self)
    }
}
