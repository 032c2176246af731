//! The wildcard algebra that every kind of server shares: literal levels, any-one-level, and an open end.

use std::borrow::Cow;

use std::fmt;
use std::sync::Arc;

use super::path;

/// One level of a filter. `None` stands for any one level.
pub type Level<'a> = Option<&'a str>;

/// A filter without its literals. A shape and a path that it matches determine the filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Shape {
    wild: u32,
    depth: u16,
    open: bool,
}

impl Shape {
    fn is_wild(self, level: usize) -> bool {
        level < Filter::WILD_LEVELS && self.wild >> level & 1 == 1
    }

    /// The text that a filter of this shape must have to match `path`.
    pub(super) fn project(self, path: &str) -> Option<Cow<'_, str>> {
        let mut ends = path.bytes().enumerate().filter(|(_, byte)| *byte == b'/').map(|(at, _)| at).chain([path.len()]);
        let end = ends.nth(usize::from(self.depth) - 1).filter(|end| self.open || *end == path.len())?;
        if self.wild == 0 {
            return Some(Cow::Borrowed(&path[..end]));
        }
        let levels = path[..end].split('/').enumerate().map(|(i, level)| if self.is_wild(i) { "" } else { level });
        Some(Cow::Owned(levels.collect::<Vec<_>>().join("/")))
    }
}

/// A set of paths. An open filter also matches every descendant of what its levels match.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Filter {
    /// The levels joined by `/`, with the wild ones left empty.
    pub(super) text: Arc<str>,
    pub(super) shape: Shape,
}

impl Filter {
    /// Wildcards can stand in this many leading levels. A deeper one widens the filter to an open end.
    pub const WILD_LEVELS: usize = 32;

    pub fn new<'a>(levels: impl IntoIterator<Item = Level<'a>>, open: bool) -> Self {
        let mut text = String::new();
        let mut shape = Shape { wild: 0, depth: 0, open };
        for (i, level) in levels.into_iter().enumerate() {
            if i >= path::MAX_LEVELS || (level.is_none() && i >= Self::WILD_LEVELS) {
                shape.open = true;
                break;
            }
            if i > 0 {
                text.push('/');
            }
            match level {
                Some(literal) => text.push_str(literal),
                None => shape.wild |= 1 << i,
            }
            shape.depth += 1;
        }
        if shape.depth == 0 {
            shape = Shape { wild: 1, depth: 1, open: true };
        }
        Self { text: text.into(), shape }
    }

    pub fn exact(path: &str) -> Self {
        Self::new(path.split('/').map(Some), false)
    }

    /// A path and its descendants. A slash at either end is ignored, and the empty branch is the whole tree.
    pub fn branch(branch: &str) -> Self {
        let branch = branch.trim_end_matches('/');
        let branch = branch.strip_prefix('/').unwrap_or(branch);
        Self::new(branch.split_terminator('/').map(Some), true)
    }

    pub fn levels(&self) -> impl Iterator<Item = Level<'_>> {
        self.text.split('/').enumerate().map(|(i, level)| (!self.shape.is_wild(i)).then_some(level))
    }

    pub fn depth(&self) -> usize {
        self.shape.depth.into()
    }

    pub fn is_open(&self) -> bool {
        self.shape.open
    }

    /// The one path that the filter matches, if it has no wildcard.
    pub fn as_path(&self) -> Option<&str> {
        (self.shape.wild == 0 && !self.shape.open).then_some(&self.text)
    }

    /// The literal levels before the first wildcard. Every matching path starts with this text.
    pub fn prefix(&self) -> &str {
        let bytes: usize = self.levels().map_while(|level| level.map(|text| text.len() + 1)).sum();
        &self.text[..bytes.min(self.text.len())]
    }

    pub fn matches(&self, path: &str) -> bool {
        let mut theirs = path.split('/');
        self.levels().all(|level| theirs.next().is_some_and(|text| level.is_none_or(|own| own == text)))
            && (self.shape.open || theirs.next().is_none())
    }

    /// Whether every path that `other` matches is matched by this filter too.
    pub fn covers(&self, other: &Self) -> bool {
        let long_enough = if self.is_open() {
            other.depth() >= self.depth()
        } else {
            !other.is_open() && other.depth() == self.depth()
        };
        long_enough && self.levels().zip(other.levels()).all(|(own, theirs)| own.is_none() || own == theirs)
    }

    /// The paths that both filters match.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let (short, long) = if self.depth() <= other.depth() { (self, other) } else { (other, self) };
        if short.covers(long) {
            return Some(long.clone());
        }
        if short.depth() < long.depth() && !short.is_open() {
            return None;
        }
        let levels = long.levels().zip(short.levels().chain(std::iter::repeat(None))).map(|pair| match pair {
            (Some(a), Some(b)) if a != b => None,
            (a, b) => Some(a.or(b)),
        });
        Some(Self::new(levels.collect::<Option<Vec<_>>>()?, short.is_open() && long.is_open()))
    }

    /// The same paths as one or two filters, for servers whose open end needs at least one more level.
    pub fn split_open_end(&self) -> Vec<Self> {
        if !self.is_open() || self.levels().last() == Some(None) {
            return vec![self.clone()];
        }
        let parent = Self::new(self.levels().take(Self::WILD_LEVELS - 1), false);
        vec![Self::new(parent.levels().chain([None]), true), parent]
    }
}

/// Writes the filter as a selector that reads back as the same filter.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.as_path().is_some_and(|path| path.split('/').all(|level| !level.is_empty())) {
            return write!(f, ">{}", self.text);
        }
        for (i, level) in self.levels().enumerate() {
            f.write_str(if i == 0 { "?" } else { "/" })?;
            match level {
                None => f.write_str(".*")?,
                Some("") => f.write_str("()")?,
                Some(literal) => f.write_str(&regex_syntax::escape(literal).replace("\\-", "-"))?,
            }
        }
        f.write_str(if self.is_open() { "//" } else { "" })
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
