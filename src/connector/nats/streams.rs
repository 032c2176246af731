//! What is known of the streams that a link writes to. It outlasts the connection, and is saved for the next run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::read_filter;
use crate::topic::{Filter, Index};

/// What is saved under another version is left unread.
const VERSION: u8 = 1;
/// Of the subjects that only their acknowledgements have given away.
const MAX_SEEN: usize = 10_000;

/// Stands for the domain of a stream that has none, where the relay's own server has one. Nobody can ask there.
pub(super) const NO_DOMAIN: &str = "*";

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct StreamId {
    /// Empty for that of the server which the relay is connected to.
    pub domain: String,
    pub name: String,
}

/// What a stream's configuration says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Description {
    subjects: Vec<String>,
    pub max_bytes: Option<u64>,
    pub allows_ttl: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Stream {
    description: Option<Description>,
    /// Paths that it has acknowledged, and that no description covers.
    seen: BTreeSet<String>,
    /// The server has had a leaf link while no list knew this stream.
    may_be_afar: bool,
}

#[derive(Default)]
pub struct Streams {
    /// JetStream has listed them in this run.
    pub(super) is_listed: bool,
    /// The paths whose stream fell silent on the latest connection.
    pub(super) doubted: BTreeSet<String>,
    known: BTreeMap<StreamId, Stream>,
    is_unsaved: bool,
}

impl Description {
    pub fn of(config: &Value) -> Self {
        let subjects = config["subjects"].as_array().into_iter().flatten().filter(|_| config["no_ack"] != true);
        Self {
            subjects: subjects.filter_map(Value::as_str).map(String::from).collect(),
            max_bytes: config["max_bytes"].as_u64().filter(|bytes| *bytes > 0),
            allows_ttl: config["allow_msg_ttl"] == true,
        }
    }

    fn filters(&self) -> impl Iterator<Item = Filter> {
        self.subjects.iter().map(|subject| read_filter(subject))
    }

    fn overlaps(&self, image: &[Filter]) -> bool {
        self.filters().any(|filter| image.iter().any(|written| written.intersect(&filter).is_some()))
    }
}

impl Streams {
    pub fn restore(saved: &[u8]) -> Self {
        let known = saved.strip_prefix(&[VERSION]).and_then(|rest| postcard::from_bytes(rest).ok());
        Self { known: known.unwrap_or_default(), ..Self::default() }
    }

    /// What to save, if that has changed.
    pub fn take_unsaved(&mut self) -> Option<Vec<u8>> {
        std::mem::take(&mut self.is_unsaved).then(|| postcard::to_stdvec(&(VERSION, &self.known)).ok())?
    }

    pub(super) fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub(super) fn description(&self, id: &StreamId) -> Option<&Description> {
        self.known.get(id)?.description.as_ref()
    }

    /// Whether the stream's own configuration names the path.
    pub(super) fn is_described(&self, id: &StreamId, path: &str) -> bool {
        self.description(id).is_some_and(|stream| stream.filters().any(|filter| filter.matches(path)))
    }

    pub(super) fn may_be_afar(&self, id: &StreamId) -> bool {
        self.known.get(id).is_some_and(|stream| stream.may_be_afar)
    }

    pub(super) fn note_leaf_link(&mut self) {
        for stream in self.known.values_mut().filter(|stream| stream.description.is_none()) {
            self.is_unsaved |= !std::mem::replace(&mut stream.may_be_afar, true);
        }
    }

    pub(super) fn index(&self) -> Index<StreamId> {
        let mut index = Index::default();
        for (id, stream) in &self.known {
            let seen = stream.seen.iter().map(|path| Filter::exact(path));
            for filter in stream.description.iter().flat_map(Description::filters).chain(seen) {
                *index.entry(&filter.into()) = id.clone();
            }
        }
        index
    }

    /// Returns whether there was room to remember it.
    pub(super) fn note_acknowledged(&mut self, id: &StreamId, path: &str) -> bool {
        let seen = &mut self.known.entry(id.clone()).or_default().seen;
        let is_added = seen.len() < MAX_SEEN && seen.insert(path.into());
        self.is_unsaved |= is_added;
        is_added
    }

    /// A stream that could take nothing of `image` is left out.
    pub(super) fn describe(&mut self, id: &StreamId, description: Description, image: &[Filter]) {
        if !description.overlaps(image) && self.known.get(id).is_none_or(|stream| stream.seen.is_empty()) {
            return self.forget(id);
        }
        let stream = self.known.entry(id.clone()).or_default();
        if stream.description.as_ref() != Some(&description) {
            // Those that are left come through a mapping or an import, and will be seen again if they still do.
            let (covered, is_first) = (description.filters().collect::<Vec<_>>(), stream.description.is_none());
            stream.seen.retain(|path| is_first && !covered.iter().any(|filter| filter.matches(path)));
            stream.description = Some(description);
            self.is_unsaved = true;
        }
    }

    /// Takes the list of the server's own domain. The `missing` ones exist, but could not be described.
    pub(super) fn list(&mut self, listed: BTreeMap<String, Description>, missing: &BTreeSet<String>, image: &[Filter]) {
        let exists = |name| listed.contains_key(name) || missing.contains(name);
        let own = self.known.keys().filter(|id| id.domain.is_empty() && !exists(&id.name));
        for id in own.cloned().collect::<Vec<_>>() {
            self.note_not_found(&id);
        }
        for (name, description) in listed {
            self.describe(&StreamId { domain: String::new(), name }, description, image);
        }
        self.is_listed = true;
    }

    /// One that the API has never known is in another account, or beyond a leaf link without a domain of its own.
    pub(super) fn note_not_found(&mut self, id: &StreamId) {
        if self.description(id).is_some() {
            self.forget(id);
        }
    }

    pub(super) fn forget_seen(&mut self, id: &StreamId) {
        if let Some(stream) = self.known.get_mut(id) {
            stream.seen.clear();
            self.is_unsaved = true;
        }
    }

    pub(super) fn forget(&mut self, id: &StreamId) {
        self.is_unsaved |= self.known.remove(id).is_some();
    }
}
