//! Who may read and write which branches.

use super::Settings;
use crate::net::Secret;
use crate::topic::Filter;

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub principal: String,
    pub password: Secret,
    pub read: Vec<Filter>,
    pub write: Vec<Filter>,
}

#[derive(Clone, Default)]
pub(super) struct Rights {
    /// False until a client that must log in has done so.
    pub admitted: bool,
    read: Vec<Filter>,
    write: Vec<Filter>,
}

impl Rights {
    pub fn all() -> Self {
        Self { admitted: true, read: vec![Filter::branch("")], write: vec![Filter::branch("")] }
    }

    /// A server with no users listens on loopback alone, or has been told to allow anyone.
    pub fn anonymous(settings: &Settings) -> Self {
        if settings.users.is_empty() || settings.allow_anonymous { Self::all() } else { Self::default() }
    }

    pub fn login(settings: &Settings, principal: &str, password: &str) -> Option<Self> {
        if settings.users.is_empty() {
            return Some(Self::all());
        }
        let user = settings.users.iter().find(|user| user.principal == principal && user.password.is(password))?;
        Some(Self { admitted: true, read: user.read.clone(), write: user.write.clone() })
    }

    pub fn may_read(&self, filter: &Filter) -> bool {
        self.read.iter().any(|branch| branch.covers(filter))
    }

    pub fn may_write(&self, path: &str) -> bool {
        self.write.iter().any(|branch| branch.matches(path))
    }

    pub fn may_watch(&self, branch: &Filter) -> bool {
        self.read.iter().chain(&self.write).any(|own| own.covers(branch))
    }
}
