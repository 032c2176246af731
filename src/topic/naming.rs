//! Paths to a server's own names and back, one to one in both directions.
//!
//! A character that the server would misread is written `%XX`, and a `/` inside one of the server's levels is `%2F` in
//! the path. Text that already looks like such an escape gains or loses a `25` after its `%`. Nothing else is touched,
//! so every name survives the trip to a path and back, and so does every path.

use std::borrow::Cow;

use super::{Filter, path};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Naming {
    pub separator: char,
    /// Characters that cannot stand inside a level, besides the separator.
    pub reserved: &'static str,
    /// Whole levels that mean something else to the server: one character each, or empty.
    pub reserved_levels: &'static [&'static str],
    pub max_bytes: usize,
    pub max_levels: usize,
    /// Names that the server cannot take and that have no escape.
    pub forbids: Option<Forbidden>,
}

#[derive(Clone, Copy, Debug)]
pub struct Forbidden(pub fn(char) -> bool);

impl PartialEq for Forbidden {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Naming {
    pub const PLAIN: Self = Self {
        separator: '/',
        reserved: "",
        reserved_levels: &[],
        max_bytes: path::MAX_BYTES,
        max_levels: path::MAX_LEVELS,
        forbids: None,
    };

    /// Plain names, without the characters for which `forbidden` holds.
    pub const fn without(forbidden: fn(char) -> bool) -> Self {
        Self { forbids: Some(Forbidden(forbidden)), ..Self::PLAIN }
    }

    /// The server's name for a path, or `None` if it has none.
    pub fn to_name(&self, path: &str) -> Option<String> {
        path::check(path).ok()?;
        self.join(path.split('/').map(|level| self.level_to_name(level)))
    }

    /// The path for a server's name, or `None` if the name is not UTF-8 or is past the limits of a path.
    pub fn to_path(&self, name: &[u8]) -> Option<String> {
        let levels = std::str::from_utf8(name).ok()?.split(self.separator).map(|level| self.level_to_path(level));
        Some(levels.collect::<Vec<_>>().join("/")).filter(|path| path::check(path).is_ok())
    }

    /// A filter in the server's syntax, given its wildcard for one level and the level that ends an open filter.
    pub fn write_filter(&self, filter: &Filter, any: &str, end: Option<&str>) -> Option<String> {
        let levels = filter.levels().map(|level| level.map_or(Some(any.into()), |text| self.level_to_name(text)));
        self.join(levels.chain(end.filter(|_| filter.is_open()).map(|end| Some(end.into()))))
    }

    /// Reads a filter in the server's syntax. `rest` opens the end, and itself stands for `rest_levels` levels.
    pub fn read_filter(&self, text: &str, any: &str, rest: &str, rest_levels: usize) -> Filter {
        let mut open = false;
        let fixed = text.split(self.separator).take_while(|level| {
            open = *level == rest;
            !open
        });
        let levels: Vec<_> = fixed.map(|level| (level != any).then(|| self.level_to_path(level))).collect();
        let more = std::iter::repeat_n(None, if open { rest_levels } else { 0 });
        Filter::new(levels.iter().map(Option::as_deref).chain(more), open)
    }

    fn join<'a>(&self, levels: impl Iterator<Item = Option<Cow<'a, str>>>) -> Option<String> {
        let name = levels
            .collect::<Option<Vec<_>>>()
            .filter(|levels| levels.len() <= self.max_levels)?
            .join(self.separator.encode_utf8(&mut [0; 4]));
        (name.len() <= self.max_bytes).then_some(name)
    }

    fn is_reserved(&self, c: char) -> bool {
        self.separator != '/' && (c == self.separator || self.reserved.contains(c))
    }

    fn is_slash(&self, c: char) -> bool {
        self.separator != '/' && c == '/'
    }

    pub fn level_to_name<'a>(&self, level: &'a str) -> Option<Cow<'a, str>> {
        if self.forbids.is_some_and(|Forbidden(forbidden)| level.contains(forbidden)) {
            return None;
        }
        Some(match self.reserved_level(level) {
            Some((word, depth)) => escaped(word, depth + 1).into(),
            None => shift(level, |c| self.is_reserved(c), |c| self.is_slash(c)),
        })
    }

    fn level_to_path<'a>(&self, level: &'a str) -> Cow<'a, str> {
        match self.reserved_level(level) {
            Some((word, depth)) => escaped(word, depth.saturating_sub(1)).into(),
            None => shift(level, |c| self.is_slash(c), |c| self.is_reserved(c)),
        }
    }

    /// The reserved word that `level` is, and how many times it has been escaped.
    fn reserved_level(&self, level: &str) -> Option<(&'static str, usize)> {
        let (depth, code) = if level.starts_with('%') { unescaped(level) } else { (0, level) };
        let spelled = |word: &&&str| if depth == 0 { **word == code } else { escaped(word, 1)[1..] == *code };
        self.reserved_levels.iter().find(spelled).map(|word| (*word, depth))
    }
}

/// `word` escaped `depth` times: `.`, `%2E`, `%252E` and so on.
fn escaped(word: &str, depth: usize) -> String {
    let Some(extra) = depth.checked_sub(1) else { return word.into() };
    let code = word.bytes().next().map(|byte| format!("{byte:02X}")).unwrap_or_default();
    format!("%{}{code}", "25".repeat(extra))
}

/// For text that starts with `%`: the depth of the escape, and the text from its code on.
fn unescaped(text: &str) -> (usize, &str) {
    let code = text[1..].trim_start_matches("25");
    ((text.len() - code.len()).div_ceil(2), code)
}

/// Escapes the characters of `deeper` once more, and those of `shallower` once less.
fn shift(level: &str, deeper: impl Fn(char) -> bool, shallower: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !level.contains(|c| c == '%' || deeper(c)) {
        return level.into();
    }
    let mut out = String::with_capacity(level.len() + 8);
    let mut rest = level;
    while let Some(first) = rest.chars().next() {
        let escape = (first == '%').then(|| unescaped(rest)).and_then(|(depth, code)| {
            let digits =
                code.get(..2).filter(|digits| digits.bytes().all(|d| matches!(d, b'0'..=b'9' | b'A'..=b'F')))?;
            let c = char::from(u8::from_str_radix(digits, 16).ok()?);
            (deeper(c) || shallower(c)).then_some((c, depth, &code[2..]))
        });
        let (c, depth, after) = escape.unwrap_or((first, 0, &rest[first.len_utf8()..]));
        let depth = if deeper(c) { depth + 1 } else { depth.saturating_sub(1) };
        out.push_str(&escaped(c.encode_utf8(&mut [0; 4]), depth));
        rest = after;
    }
    out.into()
}
