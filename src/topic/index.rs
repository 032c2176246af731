//! A map keyed by pattern that finds the patterns matching a path with one look-up for each distinct shape.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::filter::Shape;
use super::{Filter, Pattern};

pub struct Index<V> {
    by_text: BTreeMap<Arc<str>, Vec<(Pattern, V)>>,
    shapes: BTreeMap<Shape, usize>,
    len: usize,
}

impl<V> Default for Index<V> {
    fn default() -> Self {
        Self { by_text: BTreeMap::new(), shapes: BTreeMap::new(), len: 0 }
    }
}

impl<V> Index<V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, pattern: &Pattern) -> Option<&V> {
        self.by_text.get(&pattern.cover().text)?.iter().find(|(key, _)| key == pattern).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, pattern: &Pattern) -> Option<&mut V> {
        self.by_text.get_mut(&pattern.cover().text)?.iter_mut().find(|(key, _)| key == pattern).map(|(_, value)| value)
    }

    pub fn entry(&mut self, pattern: &Pattern) -> &mut V
    where
        V: Default,
    {
        let entries = self.by_text.entry(pattern.cover().text.clone()).or_insert_with(|| Vec::with_capacity(1));
        let position = entries.iter().position(|(key, _)| key == pattern).unwrap_or_else(|| {
            *self.shapes.entry(pattern.cover().shape).or_default() += 1;
            self.len += 1;
            entries.push((pattern.clone(), V::default()));
            entries.len() - 1
        });
        &mut entries[position].1
    }

    pub fn remove(&mut self, pattern: &Pattern) -> Option<V> {
        let Filter { text, shape } = pattern.cover();
        let entries = self.by_text.get_mut(text)?;
        let (_, value) = entries.swap_remove(entries.iter().position(|(key, _)| key == pattern)?);
        if entries.is_empty() {
            self.by_text.remove(text);
        }
        match self.shapes.get_mut(shape) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.shapes.remove(shape)),
        }
        self.len -= 1;
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Pattern, V)> {
        self.by_text.values().flatten()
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
        let candidates = filter.candidates(&self.by_text).flat_map(|(_, entries)| entries);
        candidates.filter(|(pattern, _)| filter.covers(pattern.cover()))
    }

    fn projections<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a (Pattern, V)> {
        self.shapes.keys().flat_map(move |shape| {
            let entries = shape.project(path).and_then(|text| self.by_text.get(&*text));
            entries.into_iter().flatten().filter(move |(pattern, _)| pattern.cover().shape == *shape)
        })
    }
}
