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
pub(super) enum Rights {
    /// A client that has yet to log in.
    #[default]
    None,
    User(User),
    /// A server with no users listens on loopback alone, or has been told to allow anyone.
    Anonymous,
    /// This process.
    Own,
}

impl Rights {
    pub fn anonymous(settings: &Settings) -> Self {
        if Self::Anonymous.survive(settings) { Self::Anonymous } else { Self::None }
    }

    pub fn login(settings: &Settings, principal: &str, password: &str) -> Option<Self> {
        if settings.users.is_empty() {
            return Some(Self::Anonymous);
        }
        settings
            .users
            .iter()
            .find(|user| user.principal == principal && user.password.is(password))
            .cloned()
            .map(Self::User)
    }

    /// Whether `settings` grant these rights too.
    pub fn survive(&self, settings: &Settings) -> bool {
        match self {
            Self::User(user) => settings.users.contains(user),
            Self::Anonymous => settings.users.is_empty() || settings.allow_anonymous,
            Self::None | Self::Own => true,
        }
    }

    pub fn is_admitted(&self) -> bool {
        !matches!(self, Self::None)
    }

    fn allow(&self, test: impl Fn(&User) -> bool) -> bool {
        if let Self::User(user) = self { test(user) } else { self.is_admitted() }
    }

    pub fn may_read(&self, filter: &Filter) -> bool {
        self.allow(|user| user.read.iter().any(|branch| branch.covers(filter)))
    }

    pub fn may_write(&self, path: &str) -> bool {
        self.allow(|user| user.write.iter().any(|branch| branch.matches(path)))
    }

    pub fn may_watch(&self, branch: &Filter) -> bool {
        self.allow(|user| user.read.iter().chain(&user.write).any(|own| own.covers(branch)))
    }
}
