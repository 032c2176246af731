//! Where a server is, how to log in to it, and what the relay calls itself there.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use url::Url;

use super::{Connector, Kind, LinkError, Linked, Protocol, Scheme, Streams, Watcher};
use crate::net::{Secret, TlsFiles};
use crate::server::Server;
use crate::topic::Naming;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub protocol: Protocol,
    /// Without credentials, and tried in turn. Empty for the embedded server.
    pub urls: Vec<Url>,
    pub principal: Option<String>,
    pub password: Option<Secret>,
    pub tls: TlsFiles,
    pub heartbeat: Duration,
    pub longest_pause: Duration,
    pub max_message_bytes: usize,
    pub max_queue: usize,
    /// `None` where demand comes from leases alone.
    pub watcher: Option<Watcher>,
}

impl Endpoint {
    pub fn embedded() -> Self {
        Self {
            protocol: Protocol::Relay,
            urls: Vec::new(),
            principal: None,
            password: None,
            tls: TlsFiles::default(),
            heartbeat: Duration::from_secs(5),
            longest_pause: Duration::from_secs(5),
            max_message_bytes: 64 << 20,
            max_queue: usize::MAX,
            watcher: Some(Watcher::RelayWatch),
        }
    }

    /// A server with default settings. Errors never quote the URL, which may hold a password.
    pub fn parse(url: &str) -> Result<Self, String> {
        let mut endpoint = Self::embedded();
        endpoint.add_url(url)?;
        Ok(endpoint)
    }

    pub fn add_url(&mut self, text: &str) -> Result<(), String> {
        let url = self.take_login(text)?;
        let Some(kind) = Kind::ALL.into_iter().find(|kind| scheme(*kind, &url).is_some()) else {
            let known: Vec<_> =
                Kind::ALL.iter().flat_map(|kind| kind.profile().schemes).map(|scheme| scheme.name).collect();
            return Err(format!("the scheme `{}` is not known; use one of {}", url.scheme(), known.join(", ")));
        };
        if !self.urls.is_empty() && kind != self.kind() {
            return Err("the URLs of one server must all be of one kind".into());
        }
        self.protocol = Protocol::with_defaults(kind);
        self.watcher = Some(Watcher::choose(kind, None, Watcher::DEFAULT_INTERVAL));
        self.urls.push(url);
        Ok(())
    }

    /// Parses a URL and moves its credentials, if it has any, into this endpoint.
    pub fn take_login(&mut self, text: &str) -> Result<Url, String> {
        let form = "write SCHEME://HOST:PORT, and percent-encode any `/`, `?`, `#` or `@` in a password";
        let mut url = Url::parse(text.trim()).map_err(|error| match text.trim() {
            "" => "the URL is empty; write SCHEME://HOST:PORT".into(),
            _ if text.rsplit('@').next().is_some_and(|hosts| hosts.contains(',')) => {
                r#"it lists several servers; a configuration takes them as ["URL", "URL"]"#.into()
            }
            _ => format!("it is not a URL ({error}); {form}"),
        })?;
        if url.query().is_some_and(|query| !query.contains('@')) {
            return Err("a URL takes no options; remove the `?` and what follows it".into());
        }
        if !url.has_host() || url.path().contains('@') || url.fragment().is_some() || url.query().is_some() {
            return Err(format!("it is not the URL of a server; {form}"));
        }
        if url.host_str().is_some_and(|host| host.contains('$')) {
            return Err("its host holds a `$`; inside other text, write a variable as `${NAME}`".into());
        }
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        if !url.username().is_empty() {
            self.principal = Some(decode(url.username()));
        }
        if let Some(password) = url.password() {
            self.password = Some(Secret::Inline(decode(password)));
        }
        let _ = (url.set_password(None), url.set_username(""));
        Ok(url)
    }

    pub fn kind(&self) -> Kind {
        self.protocol.kind()
    }

    pub fn connector(&self) -> &dyn Connector {
        self.protocol.connector()
    }

    pub fn is_embedded(&self) -> bool {
        self.urls.is_empty()
    }

    pub fn uses_tls(&self) -> bool {
        self.urls.iter().any(|url| scheme(self.kind(), url).map_or(url.scheme() == "https", |scheme| scheme.tls))
    }

    /// How long a request may go unanswered on a link that still answers its heartbeats.
    pub fn patience(&self) -> Duration {
        (self.heartbeat * 2).max(Duration::from_secs(2))
    }

    pub fn naming(&self) -> Naming {
        self.connector().naming()
    }

    /// Whether topics published through one can be seen through the other, as far as the configuration shows.
    pub fn is_same_server(&self, other: &Self) -> bool {
        let place = |server: &Self, url: &Url| {
            let host = if crate::net::is_loopback(url) { None } else { url.host_str().map(str::to_lowercase) };
            (host, port(server.kind(), url), server.connector().namespace(url))
        };
        let shares_url =
            self.urls.iter().any(|own| other.urls.iter().any(|theirs| place(self, own) == place(other, theirs)));
        self.kind() == other.kind() && (shares_url || (self.is_embedded() && other.is_embedded()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let urls: Vec<_> = self.urls.iter().map(|url| url.as_str().trim_end_matches('/')).collect();
        if urls.is_empty() { f.write_str("the embedded server") } else { f.write_str(&urls.join(", ")) }
    }
}

/// The start of `text`, in characters that every kind of server accepts in a name.
pub fn safe_name(text: &str) -> String {
    text.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect()
}

fn scheme(kind: Kind, url: &Url) -> Option<&'static Scheme> {
    kind.profile().schemes.iter().find(|scheme| scheme.name == url.scheme())
}

fn port(kind: Kind, url: &Url) -> u16 {
    url.port().or(scheme(kind, url).map(|scheme| scheme.port)).unwrap_or_default()
}

#[derive(Debug, Default)]
pub struct Identity {
    /// Stamped on messages, and shared by relays with one `id`. Empty for a client that is no relay.
    pub mark: String,
    /// Whose sessions these are at the sources: the same after a restart, and shared only within a cluster.
    pub tenant: String,
}

/// One attempt to connect.
#[derive(Clone)]
pub struct Dial {
    pub endpoint: Arc<Endpoint>,
    pub attempt: usize,
    pub identity: Arc<Identity>,
    /// The service, or service and fanout member, that the link is for.
    pub user: String,
    pub embedded: Option<Server>,
    /// What the connections of this link have learned: the streams that take its messages, and the largest that it read.
    pub(crate) streams: Arc<Mutex<Streams>>,
    pub(crate) largest_read: Arc<AtomicU64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Source,
    Sink,
    Watch,
}

/// What a name on the server says about its holder.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    /// An ordinary client, or another relay's source.
    Subscriber,
    /// This relay, or another relay's housekeeping.
    Machinery,
}

impl Dial {
    /// For a client that is no relay, such as `pub` and `sub`.
    pub fn client(endpoint: Endpoint) -> Self {
        let unique = format!("{:x}", fastrand::u128(..));
        let identity = Identity { mark: String::new(), tenant: unique };
        Self {
            endpoint: Arc::new(endpoint),
            attempt: 0,
            identity: Arc::new(identity),
            user: "client".into(),
            embedded: None,
            streams: Arc::default(),
            largest_read: Arc::default(),
        }
    }

    pub(super) fn through(&self, endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, ..self.clone() }
    }

    pub(super) fn url(&self) -> &Url {
        &self.endpoint.urls[self.attempt % self.endpoint.urls.len()]
    }

    /// The one server that this attempt goes to, in words.
    pub fn server(&self) -> String {
        if self.endpoint.urls.len() > 1 {
            self.url().as_str().trim_end_matches('/').into()
        } else {
            self.endpoint.to_string()
        }
    }

    pub(super) fn port(&self) -> u16 {
        port(self.endpoint.kind(), self.url())
    }

    pub(super) fn uses_tls(&self) -> bool {
        scheme(self.endpoint.kind(), self.url()).is_some_and(|scheme| scheme.tls)
    }

    pub(super) fn password(&self) -> Linked<Option<String>> {
        self.endpoint.password.as_ref().map(Secret::reveal).transpose().map_err(LinkError::Refused)
    }

    /// A name for a connection, a session or a queue, which every kind of server accepts.
    pub(super) fn name(&self, purpose: Purpose) -> String {
        let (role, whose) = match purpose {
            Purpose::Source => ("source", self.identity.tenant.clone()),
            Purpose::Sink => ("sink", self.identity.tenant.clone()),
            // A watcher keeps nothing on the server, and several may watch one.
            Purpose::Watch => ("watch", fastrand::u64(..).to_string()),
        };
        let readable = safe_name(&self.user);
        let unique = crc32fast::hash(format!("{whose}\n{}", self.user).as_bytes());
        format!("{}{role}-{readable}-{unique:08x}", self.own_prefix())
    }

    /// The name under which this service's copies are kept on the target.
    pub(super) fn owner(&self) -> String {
        if self.identity.mark.is_empty() { String::new() } else { format!("{}/{}", self.identity.mark, self.user) }
    }

    pub(super) fn holder(&self, name: &str) -> Holder {
        let role = name.strip_prefix("topic-relay-").and_then(|rest| rest.get(9..));
        let housekeeping = role.is_some_and(|role| role.starts_with("sink-") || role.starts_with("watch-"));
        if housekeeping || (role.is_some() && name.starts_with(&self.own_prefix())) {
            Holder::Machinery
        } else {
            Holder::Subscriber
        }
    }

    fn own_prefix(&self) -> String {
        format!("topic-relay-{:08x}-", crc32fast::hash(self.identity.mark.as_bytes()))
    }
}
