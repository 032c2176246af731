//! The text of a topic selector: four forms and two qualifiers.

use std::fmt;
use std::str::FromStr;

use super::pattern::Reach;
use super::{Filter, Pattern, path};

const MAX_BYTES: usize = 1 << 20;
const MAX_EXPRESSION_BYTES: usize = 16 << 10;
const MAX_EXPRESSIONS: usize = 1_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    text: String,
    patterns: Vec<Pattern>,
}

impl Selector {
    /// For a selector that a person has typed, who may have used a broker's wildcards.
    pub fn from_typed(text: &str) -> Result<Self, String> {
        let is_bare = !text.starts_with(['>', '?', '*', '#']);
        if is_bare && text.split(['/', '.']).any(|level| matches!(level, "#" | "+" | "*" | ">")) {
            return Err(
                "this selects one literal path, not a wildcard; write a selector such as `?fx//`, or put `>` first"
                    .into(),
            );
        }
        text.parse()
    }

    pub fn patterns(&self) -> &[Pattern] {
        &self.patterns
    }

    pub fn matches(&self, path: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(path))
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("a selector may be at most {MAX_BYTES} bytes"));
        }
        let members = text.strip_prefix('#').map_or_else(|| vec![text], split_set);
        let mut patterns = Vec::new();
        let mut expressions = 0;
        for member in members {
            let pattern = parse_member(member).map_err(|cause| format!("`{text:.200}` is not a selector: {cause}"))?;
            expressions += usize::from(pattern.has_regex());
            if expressions > MAX_EXPRESSIONS {
                return Err(format!("a selector may hold at most {MAX_EXPRESSIONS} regular expressions"));
            }
            patterns.push(pattern);
        }
        Ok(Self { text: text.into(), patterns })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// In a longer run of slashes the separator is the last four: the others are the member's qualifier.
fn split_set(mut rest: &str) -> Vec<&str> {
    let mut members = Vec::new();
    while let Some(start) = rest.find("////") {
        let end = rest.len() - rest[start..].trim_start_matches('/').len();
        members.push(&rest[..end - 4]);
        rest = &rest[end..];
    }
    members.push(rest);
    members
}

fn parse_member(text: &str) -> Result<Pattern, String> {
    let (form, body) = match text.chars().next() {
        Some(form @ ('>' | '?' | '*')) => (form, &text[1..]),
        Some(first @ ('#' | '$' | '%' | '&' | '<')) => {
            return Err(format!("write `>` before a path that starts with `{first}`"));
        }
        _ => ('>', text),
    };
    let (body, reach) = match (body.strip_suffix("//"), body.strip_suffix('/')) {
        (Some(body), _) => (body, Reach::Both),
        (None, Some(body)) => (body, Reach::Descendants),
        (None, None) => (body, Reach::Itself),
    };
    let body = body.strip_prefix('/').unwrap_or(body);
    if body.is_empty() {
        return Err("it names no path; `?.*//` selects every topic".into());
    }
    if form != '>' && body.len() > MAX_EXPRESSION_BYTES {
        return Err(format!("a pattern may be at most {MAX_EXPRESSION_BYTES} bytes"));
    }
    path::check(body)?;
    match form {
        '?' => Pattern::by_level(text, body, reach),
        '*' => Pattern::by_path(text, body, reach),
        _ if body.split('/').any(str::is_empty) => Err("it has an empty level; remove the extra `/`".into()),
        _ => Ok(Filter::new(body.split('/').map(Some), reach == Reach::Both).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selects(selector: &str, path: &str) -> bool {
        selector.parse::<Selector>().unwrap().matches(path)
    }

    #[test]
    fn the_dialect_is_javas() {
        assert!(selects(r"?a/\d\w", "a/1x") && !selects(r"?a/\d", "a/٣") && !selects(r"?a/\w", "a/ö"));
        assert!(selects(r"?\Qa.b*\E", "a.b*") && !selects(r"?\Qa.b*\E", "axb"));
        assert!(selects(r"?\p{Alpha}+", "ab") && !selects(r"?\p{Alpha}+", "ö") && selects(r"?\p{L}+", "ö"));
        assert!(selects("?[[:alpha:]]", ":") && !selects("?[[:alpha:]]", "b"));
        assert!(selects(r"?\<a\>", "<a>") && selects(r"?[\d&&[^1]]", "2") && selects(r"?\0101", "A"));
    }

    #[test]
    fn what_cannot_be_matched_in_linear_time_is_refused_by_name() {
        let cases = [
            ("?(?=a)a", "look-around"),
            ("?(?<!a)b", "look-around"),
            (r"?(a)\1", "back-references"),
            ("?a*+", "possessive"),
            ("?a{2}+", "possessive"),
            ("?(?>a)", "atomic"),
            ("?(a{1000}){1000}", "too large"),
        ];
        for (selector, name) in cases {
            assert!(selector.parse::<Selector>().unwrap_err().contains(name), "{selector}");
        }
    }

    #[test]
    fn a_pattern_that_cannot_match_in_a_branch_is_cut_to_nothing() {
        let cut = |text: &str| text.parse::<Selector>().unwrap().patterns[0].cut_to(&Filter::branch("fx"));
        for outside in ["?eq.*//", "*eq.*", ">fxx", "*[a-e]+/x", "*f.x"] {
            assert_eq!(cut(outside), None, "{outside}");
        }
        for inside in ["?f.//", "*.*USD", "*f./", "*f.", "*f.//", "*(fx|eq)/a"] {
            assert!(cut(inside).is_some(), "{inside}");
        }
    }
}
