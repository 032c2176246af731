//! `topicMappingFunction`: from a source path to a target path and, where that is exact, back again.

use std::fmt;
use std::str::FromStr;

use super::{Filter, Level, path};

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    text: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    /// A count of 0 means "to the end".
    Levels {
        start: usize,
        count: usize,
    },
}

impl Default for Mapping {
    fn default() -> Self {
        Self { text: "<path(0)>".into(), parts: vec![Part::Levels { start: 0, count: 0 }] }
    }
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("a mapping cannot be empty; `<path(0)>` keeps the path as it is".into());
        }
        let mut parts = Vec::new();
        let mut rest = text;
        while let Some(open) = rest.find('<') {
            let end = rest[open..].find('>').map_or(rest.len(), |close| open + close + 1);
            let directive = &rest[open..end];
            parts.extend((open > 0).then(|| Part::Text(rest[..open].into())));
            parts.push(parse_directive(directive).ok_or_else(|| {
                format!("`{directive}` is not a mapping directive; write `<path(start)>` or `<path(start,count)>`")
            })?);
            rest = &rest[end..];
        }
        parts.extend((!rest.is_empty()).then(|| Part::Text(rest.into())));
        Ok(Self { text: text.into(), parts })
    }
}

fn parse_directive(directive: &str) -> Option<Part> {
    let arguments = directive.strip_prefix("<path(")?.strip_suffix(")>")?;
    let (start, count) = arguments.split_once(',').unwrap_or((arguments, "0"));
    let number = |text: &str| text.trim().parse::<u64>().ok().map(|n| n.min(path::MAX_LEVELS as u64) as usize);
    Some(Part::Levels { start: number(start)?, count: number(count)? })
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Mapping {
    /// Where `source` lands, or `None` if a directive starts past its end.
    pub fn apply(&self, source: &str) -> Option<String> {
        let mut target = String::with_capacity(source.len() + self.text.len());
        for part in &self.parts {
            target.push_str(match *part {
                Part::Text(ref text) => text,
                Part::Levels { start, count } => {
                    let rest = source.splitn(start + 1, '/').nth(start)?;
                    let end = count.checked_sub(1).and_then(|last| rest.match_indices('/').nth(last));
                    end.map_or(rest, |(end, _)| &rest[..end])
                }
            });
        }
        Some(target)
    }

    pub fn is_identity(&self) -> bool {
        self.parts == Self::default().parts
    }

    /// A filter that covers where the paths of `source` land. `None` if none of them lands anywhere.
    pub fn image(&self, source: &Filter) -> Option<Filter> {
        if let Some(path) = source.as_path() {
            return self.apply(path).map(|target| Filter::exact(&target));
        }
        let known: Vec<Level> = source.levels().collect();
        let mut levels = vec![Some(String::new())];
        let append = |levels: &mut Vec<Option<String>>, pieces: &mut dyn Iterator<Item = Level>| {
            let glued = levels.pop().flatten().zip(pieces.next().flatten()).map(|(text, piece)| text + piece);
            levels.push(glued);
            levels.extend(pieces.map(|piece| piece.map(String::from)));
        };
        let mut open = false;
        for (i, part) in self.parts.iter().enumerate() {
            match *part {
                Part::Text(ref text) => append(&mut levels, &mut text.split('/').map(Some)),
                Part::Levels { start, .. } if start >= known.len() && !source.is_open() => return None,
                Part::Levels { start, count } => {
                    let end = if count == 0 { usize::MAX } else { start + count };
                    let taken = known.get(start..end.min(known.len())).filter(|taken| !taken.is_empty());
                    append(&mut levels, &mut taken.unwrap_or(&[None]).iter().copied());
                    open = source.is_open() && end > known.len() && count != 1;
                }
            }
            if open {
                // Whatever follows an open end has no fixed place, and may be glued to the last level.
                let aligned = match self.parts.get(i + 1) {
                    Some(Part::Text(text)) => text.starts_with('/'),
                    next => next.is_none(),
                };
                if let Some(last) = levels.last_mut().filter(|_| !aligned) {
                    *last = None;
                }
                break;
            }
        }
        Some(Filter::new(levels.iter().map(Option::as_deref), open))
    }

    /// The mapping run backwards, if a target path determines its source. `source_branch` supplies dropped levels.
    pub fn inverse(&self, source_branch: &Filter) -> Option<Inverse> {
        let mut slots = vec![Slot::default()];
        let mut rest = None;
        for part in &self.parts {
            match *part {
                Part::Text(ref text) => {
                    for (i, piece) in text.split('/').enumerate() {
                        slots.extend((i > 0).then(Slot::default));
                        let slot = slots.last_mut()?;
                        if slot.level.is_some() { &mut slot.after } else { &mut slot.before }.push_str(piece);
                    }
                }
                Part::Levels { start, count } => {
                    let to_end = count == 0 || start + count >= path::MAX_LEVELS;
                    for level in start..start + if to_end { 1 } else { count } {
                        slots.extend((level > start).then(Slot::default));
                        if slots.last_mut()?.level.replace(level).is_some() {
                            return None;
                        }
                    }
                    if to_end && rest.replace((slots.len() - 1, start)).is_some() {
                        return None;
                    }
                }
            }
        }
        let (rest, rest_start) = rest?;
        let used = |level| slots.iter().any(|slot| slot.level == Some(level));
        let supplied = |level| source_branch.levels().nth(level).flatten().is_some();
        let exact = (0..rest_start).all(|level| used(level) || supplied(level))
            && slots.iter().enumerate().all(|(i, slot)| i == rest || slot.level.is_none_or(|level| level < rest_start));
        exact.then(|| Inverse { slots, rest, rest_start, source_branch: source_branch.clone() })
    }
}

/// One level of the target path: text around at most one level of the source.
#[derive(Clone, Debug, Default, PartialEq)]
struct Slot {
    before: String,
    level: Option<usize>,
    after: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Inverse {
    slots: Vec<Slot>,
    /// The slot that stretches over the source's levels from `rest_start` to the end.
    rest: usize,
    rest_start: usize,
    source_branch: Filter,
}

impl Inverse {
    /// The source paths that land in `target`.
    pub fn apply(&self, target: &Filter) -> Vec<Filter> {
        let (depth, slots) = (target.depth(), self.slots.len());
        let trailing = slots - 1 - self.rest;
        if !target.is_open() {
            return self.at_depth(target, depth, false).into_iter().collect();
        }
        if trailing == 0 && self.slots[self.rest].after.is_empty() {
            return self.at_depth(target, depth.max(slots), true).into_iter().collect();
        }
        // Text after the stretching slot falls on another level of the filter for each length of path.
        let clear = depth.max(self.rest) + trailing + 1;
        (depth.max(slots)..=clear).filter_map(|length| self.at_depth(target, length, length == clear)).collect()
    }

    /// The sources of the paths in `target` that have `length` levels or, if `open`, more.
    fn at_depth(&self, target: &Filter, length: usize, open: bool) -> Option<Filter> {
        let stretch = length.checked_sub(self.slots.len())?;
        let mut source: Vec<Level> = vec![None; self.rest_start + stretch + 1];
        for (i, level) in target.levels().enumerate() {
            let Some(text) = level else { continue };
            let offset = i.saturating_sub(self.rest).min(stretch);
            let (slot, stretching) = (&self.slots[i - offset], i - offset == self.rest);
            let text = if stretching && offset > 0 { text } else { text.strip_prefix(&slot.before)? };
            let text = if stretching && offset < stretch { text } else { text.strip_suffix(&slot.after)? };
            let fits = match slot.level {
                Some(at) => {
                    source[at + if stretching { offset } else { 0 }].replace(text).is_none_or(|old| old == text)
                }
                None => text.is_empty(),
            };
            if !fits {
                return None;
            }
        }
        Filter::new(source, open).intersect(&self.source_branch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directives_count_levels_from_zero() {
        let cases = [
            ("x/<path(0,1)>", Some("x/a")),
            ("x/<path(0,0)>/y", Some("x/a/b/c/d/y")),
            ("p/<path(0,1)>/q/<path(3)>", Some("p/a/q/d")),
            ("<path(1, 99999)>", Some("b/c/d")),
            ("x", Some("x")),
            ("<path(5)>", None),
        ];
        for (mapping, expected) in cases {
            assert_eq!(mapping.parse::<Mapping>().unwrap().apply("a/b/c/d").as_deref(), expected, "{mapping}");
        }
        assert!("<scalar(/a)>".parse::<Mapping>().unwrap_err().contains("<path(start)>"));
    }

    #[test]
    fn dropped_levels_come_from_the_source_branch() {
        let mapping: Mapping = "dst/<path(1)>".parse().unwrap();
        assert_eq!(mapping.inverse(&Filter::branch("")), None);
        let inverse = mapping.inverse(&Filter::branch("src")).unwrap();
        assert_eq!(inverse.apply(&Filter::exact("dst/a")), [Filter::exact("src/a")]);
        assert_eq!(inverse.apply(&Filter::branch("dst")), [Filter::new([Some("src"), None], true)]);
        assert_eq!(inverse.apply(&Filter::exact("other/a")), []);
    }
}
