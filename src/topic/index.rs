//! A map keyed by pattern that finds the patterns matching a path with one look-up for each distinct shape.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::HashTable;

use super::filter::Shape;
use super::{Filter, Pattern};

/// The entries whose patterns have one text. Never empty, and nearly always just one.
type Bucket<V> = Box<[(Pattern, V)]>;

pub struct Index<V> {
    buckets: HashTable<Bucket<V>>,
    hasher: foldhash::fast::RandomState,
    shapes: BTreeMap<Shape, usize>,
    /// The texts in order. Only `within` needs them, so they are kept from its first call on.
    ordered: Option<BTreeMap<Arc<str>, ()>>,
    len: usize,
}

impl<V> Default for Index<V> {
    fn default() -> Self {
        Self { buckets: HashTable::new(), hasher: Default::default(), shapes: BTreeMap::new(), ordered: None, len: 0 }
    }
}

fn text_of<V>(bucket: &Bucket<V>) -> &Arc<str> {
    &bucket[0].0.cover().text
}

impl<V> Index<V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, pattern: &Pattern) -> Option<&V> {
        self.bucket(&pattern.cover().text).iter().find(|(key, _)| key == pattern).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, pattern: &Pattern) -> Option<&mut V> {
        let text = &pattern.cover().text;
        let bucket = self.buckets.find_mut(self.hasher.hash_one(text), |bucket| text_of(bucket) == text)?;
        bucket.iter_mut().find(|(key, _)| key == pattern).map(|(_, value)| value)
    }

    pub fn entry(&mut self, pattern: &Pattern) -> &mut V
    where
        V: Default,
    {
        let (Filter { text, shape }, rehash) =
            (pattern.cover(), |bucket: &Bucket<V>| self.hasher.hash_one(text_of(bucket)));
        let bucket = self
            .buckets
            .entry(self.hasher.hash_one(text), |bucket| text_of(bucket) == text, rehash)
            .or_insert_with(Bucket::default)
            .into_mut();
        let position = bucket.iter().position(|(key, _)| key == pattern).unwrap_or_else(|| {
            *self.shapes.entry(*shape).or_default() += 1;
            self.ordered.as_mut().map(|ordered| ordered.insert(text.clone(), ()));
            self.len += 1;
            *bucket = std::mem::take(bucket).into_iter().chain([(pattern.clone(), V::default())]).collect();
            bucket.len() - 1
        });
        &mut bucket[position].1
    }

    pub fn remove(&mut self, pattern: &Pattern) -> Option<V> {
        let Filter { text, shape } = pattern.cover();
        let mut slot = self.buckets.find_entry(self.hasher.hash_one(text), |bucket| text_of(bucket) == text).ok()?;
        let position = slot.get().iter().position(|(key, _)| key == pattern)?;
        let mut entries = std::mem::take(slot.get_mut()).into_vec();
        let (_, value) = entries.swap_remove(position);
        if entries.is_empty() {
            slot.remove();
            self.ordered.as_mut().map(|ordered| ordered.remove(text));
        } else {
            *slot.get_mut() = entries.into();
        }
        match self.shapes.get_mut(shape) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.shapes.remove(shape)),
        }
        self.len -= 1;
        Some(value)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &(Pattern, V)> {
        self.buckets.iter().flatten()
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
    pub fn within<'a>(&'a mut self, filter: &'a Filter) -> impl Iterator<Item = &'a (Pattern, V)> {
        self.ordered.get_or_insert_with(|| self.buckets.iter().map(|bucket| (text_of(bucket).clone(), ())).collect());
        let this = &*self;
        let candidates =
            this.ordered.iter().flat_map(|ordered| filter.candidates(ordered)).flat_map(|(text, ())| this.bucket(text));
        candidates.filter(|(pattern, _)| filter.covers(pattern.cover()))
    }

    fn bucket(&self, text: &str) -> &[(Pattern, V)] {
        self.buckets.find(self.hasher.hash_one(text), |bucket| **text_of(bucket) == *text).map_or(&[], |bucket| bucket)
    }

    fn projections<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a (Pattern, V)> {
        self.shapes.keys().flat_map(move |shape| {
            let entries = shape.project(path).map_or(&[][..], |text| self.bucket(&text));
            entries.iter().filter(move |(pattern, _)| pattern.cover().shape == *shape)
        })
    }
}
