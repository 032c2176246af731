//! One field's text as typed JSON.

use jiff::civil::{Date, DateTime};

use crate::payload::json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Boolean,
    Integer,
    Decimal,
    DateTime,
    Date,
    Duration,
    Reference,
    List,
    Text,
}

impl Kind {
    pub fn of(internal_type: &str) -> Self {
        match internal_type.to_ascii_lowercase().as_str() {
            "boolean" => Self::Boolean,
            "integer" | "longint" | "auto_increment" | "order_index" | "numeric" | "day_of_week" | "month_of_year" => {
                Self::Integer
            }
            "decimal" | "float" | "double" | "percent_complete" => Self::Decimal,
            "glide_date_time" | "due_date" | "datetime" => Self::DateTime,
            "glide_date" | "date" => Self::Date,
            "glide_duration" | "timer" => Self::Duration,
            "guid" | "reference" | "document_id" | "domain_id" => Self::Reference,
            "glide_list" => Self::List,
            _ => Self::Text,
        }
    }

    /// Appends the JSON for `text`, or says what was expected.
    pub fn write(self, text: &str, out: &mut Vec<u8>) -> Result<(), &'static str> {
        let value = text.trim();
        match self {
            Self::Text => json::write(out, text),
            _ if value.is_empty() => out.extend_from_slice(b"null"),
            Self::Reference => json::write(out, value),
            Self::List if value.starts_with('[') => return Err("is not a list of ids joined by commas"),
            Self::List => {
                json::write(out, &value.split(',').map(str::trim).filter(|id| !id.is_empty()).collect::<Vec<_>>())
            }
            Self::Boolean if value.eq_ignore_ascii_case("true") || value == "1" => json::write(out, &true),
            Self::Boolean if value.eq_ignore_ascii_case("false") || value == "0" => json::write(out, &false),
            Self::Boolean => return Err("is not `true` or `false`"),
            Self::Integer => {
                json::write(out, &json::parse_integer(value).ok_or("is not a whole number that fits 64 bits")?)
            }
            Self::Decimal => {
                let number =
                    json::parse_decimal(value).ok_or("is not a number with a decimal point and no grouping")?;
                out.extend_from_slice(number.as_bytes());
            }
            Self::Date => {
                date(value).ok_or_else(|| not_a_date(value, "is not a date of the form YYYY-MM-DD"))?;
                json::write(out, value);
            }
            Self::DateTime => {
                date_time(value)
                    .ok_or_else(|| not_a_date(value, "is not a UTC time of the form YYYY-MM-DD HH:MM:SS"))?;
                for piece in ["\"", &value[..10], "T", &value[11..19], "Z\""] {
                    out.extend_from_slice(piece.as_bytes());
                }
            }
            Self::Duration => {
                let end = date_time(value).ok_or("is not a duration of the form 1970-01-DD HH:MM:SS")?;
                json::write(out, &end.duration_since(DateTime::constant(1970, 1, 1, 0, 0, 0, 0)).as_secs());
            }
        }
        Ok(())
    }
}

fn not_a_date(value: &str, otherwise: &'static str) -> &'static str {
    match value.find(['/', '.', '-']) {
        Some(1 | 2) => "is an ambiguous date, since day and month could be either way round; send YYYY-MM-DD",
        _ => otherwise,
    }
}

fn date(text: &str) -> Option<Date> {
    matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _]).then(|| text.parse().ok()).flatten()
}

fn date_time(text: &str) -> Option<DateTime> {
    let text = text.strip_suffix('Z').unwrap_or(text);
    let shaped =
        matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, b' ' | b'T', _, _, b':', _, _, b':', _, _]);
    shaped.then(|| text.parse().ok()).flatten()
}
