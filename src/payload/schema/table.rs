//! One table's schema, read from ServiceNow's XML.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::value::Kind;
use super::{MAX_SCHEMA_BYTES, xml};
use crate::payload::decode_text;

#[derive(Debug, PartialEq)]
pub struct Table {
    pub name: String,
    pub(super) columns: HashMap<String, Column>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Column {
    pub kind: Kind,
    pub internal_type: String,
}

impl Table {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_SCHEMA_BYTES {
            return Err(format!("it is larger than the limit of {} MiB", MAX_SCHEMA_BYTES >> 20));
        }
        let text = decode_text(bytes)?;
        let opening = text.trim_start().chars().take(20).collect::<String>().to_lowercase();
        if opening.starts_with("<html") || opening.starts_with("<!doctype html") {
            return Err("it is an HTML page, as a sleeping instance or a login form sends".into());
        }
        let root = xml::parse(&text)?;
        let mut columns = HashMap::default();
        for element in root.children.iter().filter(|child| child.name() == "element") {
            let required = |attribute| {
                let value = element.attribute(attribute)?.map(|value| value.trim().to_owned());
                value.ok_or_else(|| format!("`{:.80}` lacks the attribute `{attribute}`", element.source))
            };
            let (name, internal_type) = (required("name")?, required("internal_type")?);
            let column = Column { kind: Kind::of(&internal_type), internal_type };
            if columns.get(&name).is_some_and(|earlier| *earlier != column) {
                return Err(format!("the column `{name}` is given two different types"));
            }
            columns.insert(name, column);
        }
        match root.name() {
            name if !columns.is_empty() => Ok(Self { name: name.into(), columns }),
            "error" => Err(format!(
                "it is an error reply ({:.200}): check the table's name and the account's rights",
                root.text.trim()
            )),
            "tables" => Err("it is a list of tables, not one table's schema".into()),
            name => Err(format!("its root `<{name}>` holds no `<element name=… internal_type=…/>`")),
        }
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.contains_key(name)
    }

    pub fn column_count(&self) -> usize {
        self.columns.len()
    }

    /// A line for each column that `newer` adds (`+`), removes (`-`) or retypes (`~`).
    pub fn differences(&self, newer: &Self) -> Vec<String> {
        let names: BTreeSet<&String> = self.columns.keys().chain(newer.columns.keys()).collect();
        let change = |name: &String| match (self.columns.get(name), newer.columns.get(name)) {
            (None, Some(new)) => Some(format!("+ {name} ({})", new.internal_type)),
            (Some(old), None) => Some(format!("- {name} ({})", old.internal_type)),
            (Some(old), Some(new)) if old != new => {
                Some(format!("~ {name} ({} -> {})", old.internal_type, new.internal_type))
            }
            _ => None,
        };
        names.into_iter().filter_map(change).collect()
    }
}
