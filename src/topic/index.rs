//! A map keyed by pattern that finds the patterns matching a path with one look-up for each distinct shape.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::filter::Shape;
use super::table::Filed;
use super::{Filter, Pattern, Table};

pub struct Index<V> {
    table: Table<Pattern, V>,
    /// How many patterns have each shape.
    shapes: BTreeMap<Shape, usize>,
}

impl Filed for Pattern {
    fn text(&self) -> &Arc<str> {
        &self.cover().text
    }
}

impl<V> Default for Index<V> {
    fn default() -> Self {
        Self { table: Table::default(), shapes: BTreeMap::new() }
    }
}

impl<V> Index<V> {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn get(&self, pattern: &Pattern) -> Option<&V> {
        self.table.get(pattern)
    }

    pub fn get_mut(&mut self, pattern: &Pattern) -> Option<&mut V> {
        self.table.get_mut(pattern)
    }

    pub fn entry(&mut self, pattern: &Pattern) -> &mut V
    where
        V: Default,
    {
        let (value, is_new) = self.table.entry(pattern);
        if is_new {
            *self.shapes.entry(pattern.cover().shape).or_default() += 1;
        }
        value
    }

    pub fn remove(&mut self, pattern: &Pattern) -> Option<V> {
        let (value, shape) = (self.table.remove(pattern)?, &pattern.cover().shape);
        match self.shapes.get_mut(shape) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.shapes.remove(shape)),
        }
        Some(value)
    }

    /// In the order of [`Table::iter`].
    pub fn iter(&self) -> impl Iterator<Item = &(Pattern, V)> {
        self.table.iter()
    }

    pub fn matching<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a (Pattern, V)> {
        self.projections(path).filter(move |(pattern, _)| pattern.refines_to(path))
    }

    /// The other patterns that match everything `pattern` does.
    pub fn wider_than<'a>(&'a self, pattern: &'a Pattern) -> impl Iterator<Item = &'a (Pattern, V)> {
        let cover = pattern.cover();
        self.projections(&cover.text)
            .filter(move |(key, _)| key != pattern && !key.has_regex() && key.cover().covers(cover))
    }

    /// The patterns that `filter` covers.
    pub fn within<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a (Pattern, V)> {
        self.table.candidates(filter).filter(|(pattern, _)| filter.covers(pattern.cover()))
    }

    fn projections<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a (Pattern, V)> {
        self.shapes.keys().filter_map(|shape| Some((shape, shape.project(path)?))).flat_map(|(shape, text)| {
            self.table.with_text(text).filter(move |(pattern, _)| pattern.cover().shape == *shape)
        })
    }
}
