//! Tells watching clients which selectors are demand under their branch.

use std::sync::Arc;

use foldhash::HashSet;

use super::protocol::Notice;
use crate::topic::{Filter, Pattern};

pub(super) struct Watch {
    pub session: usize,
    pub name: Arc<str>,
    branch: Filter,
    shown: HashSet<Pattern>,
}

impl Watch {
    pub fn new(session: usize, name: &str) -> Self {
        Self { session, name: name.into(), branch: Filter::branch(name), shown: HashSet::default() }
    }

    /// What to tell the watcher about `pattern`, if anything has changed.
    pub fn review(&mut self, pattern: &Pattern, is_demand: impl FnOnce() -> bool) -> Option<Notice> {
        pattern.cover().intersect(&self.branch)?;
        let (branch, selector) = (|| self.name.clone(), || pattern.to_string());
        match (is_demand(), self.shown.contains(pattern)) {
            (true, false) if pattern.cut_to(&self.branch).is_some() => {
                self.shown.insert(pattern.clone());
                Some(Notice::Wanted { branch: branch(), selector: selector() })
            }
            (false, true) => {
                self.shown.remove(pattern);
                Some(Notice::Unwanted { branch: branch(), selector: selector() })
            }
            _ => None,
        }
    }
}
