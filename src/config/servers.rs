//! A `diffusion` block as an endpoint, or as the embedded server's settings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::document::{Findings, Place};
use super::format::{self, Server, Urls};
use super::names::{branch, exchange, inbox_prefix, origin, separator};
use crate::connector::{Endpoint, Kind, Protocol, Watcher};
use crate::net::{Secret, TlsFiles};
use crate::server::{Settings, User};
use crate::topic::Filter;

/// The secret under `key`, or in the file under `keyFile`.
pub(super) fn secret(
    inline: Option<String>,
    file: Option<&str>,
    key: &str,
    place: &Place,
    findings: &mut Findings,
) -> Option<Secret> {
    let Some(file) = file else { return inline.map(Secret::Inline) };
    let at = place.at(&format!("{key}File"));
    if inline.is_some() {
        findings.error(&at, format!("give either `{key}` or `{key}File`, not both"));
    }
    let secret = Secret::File(place.resolve(file));
    findings.accept(&at, secret.reveal());
    Some(secret)
}

pub(super) fn tls(files: Option<&format::Tls>, place: &Place, findings: &mut Findings) -> TlsFiles {
    let Some(files) = files else { return TlsFiles::default() };
    let path = |file: &Option<String>| file.as_deref().map(|file| place.resolve(file));
    if files.cert_file.is_some() != files.key_file.is_some() {
        findings.error(&place.at("tls"), "give both `certFile` and `keyFile`, or neither");
    }
    let tls = TlsFiles { ca: path(&files.ca_file), identity: path(&files.cert_file).zip(path(&files.key_file)) };
    findings.accept(&place.at("tls"), tls.client());
    tls
}

/// Whether a HOST:PORT is on loopback.
pub(super) fn listens_on_loopback(address: &str) -> Result<bool, String> {
    match (address.parse::<SocketAddr>(), address.split_once(':')) {
        (Ok(address), _) => Ok(address.ip().is_loopback()),
        (_, Some((host, port))) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(host == "localhost"),
        _ => Err("write HOST:PORT, such as `127.0.0.1:8080`".into()),
    }
}

/// Reports a key that this kind of server does not take.
pub(super) fn require_kind(kind: Kind, key: &str, place: &Place, findings: &mut Findings) {
    if !kind.profile().keys.contains(&key) {
        let kinds = Kind::ALL.map(Kind::profile).into_iter().filter(|other| other.keys.contains(&key));
        let names: Vec<_> = kinds.map(|other| other.name).collect();
        findings.error(
            place,
            format!("`{key}` is for {}, and this server is {}; remove it", names.join(" or "), kind.profile().name),
        );
    }
}

fn refuse_keys(keys: &[(&str, bool)], why: &str, place: &Place, findings: &mut Findings) {
    for (key, _) in keys.iter().filter(|(_, present)| *present) {
        findings.error(&place.at(key), format!("`{key}` {why}; remove it"));
    }
}

/// The keys that apply however the server is reached.
fn common(server: &Server, mut endpoint: Endpoint, place: &Place, findings: &mut Findings) -> Endpoint {
    let signal = server.demand.clone().unwrap_or_default();
    let specific = [
        ("token", server.token.is_some()),
        ("credentialsFile", server.credentials_file.is_some()),
        ("inboxPrefix", server.inbox_prefix.is_some()),
        ("sessionExpiryMs", server.session_expiry_ms.is_some()),
        ("exchange", server.exchange.is_some()),
        ("separator", server.separator.is_some()),
        ("demand.leafUrl", signal.leaf_url.is_some()),
        ("demand.managementUrl", signal.management_url.is_some()),
        ("demand.pollIntervalMs", signal.poll_interval_ms.is_some()),
    ];
    for (key, _) in specific.into_iter().filter(|(_, present)| *present) {
        require_kind(endpoint.kind(), key.trim_start_matches("demand."), &place.at(key), findings);
    }
    let unused = [
        ("inputBufferSize", &server.input_buffer_size),
        ("outputBufferSize", &server.output_buffer_size),
        ("properties", &server.properties),
    ];
    findings.without_effect(place, &unused.map(|(key, value)| (key, value.is_some())));
    let time = |millis: Option<u64>, default| millis.map_or(default, Duration::from_millis);
    endpoint.heartbeat = time(server.heartbeat_ms, endpoint.heartbeat);
    endpoint.longest_pause = time(server.reconnect_interval_ms, endpoint.longest_pause);
    endpoint.max_message_bytes = server.maximum_message_size.unwrap_or(endpoint.max_message_bytes).min(512 << 20);
    endpoint.max_queue = server.maximum_queue_size.unwrap_or(endpoint.max_queue);
    endpoint.watcher.take_if(|_| signal.leases_only == Some(true));
    endpoint
}

pub(super) fn remote(server: &Server, place: &Place, findings: &mut Findings) -> Option<Arc<Endpoint>> {
    let hosting = [
        ("users", server.users.is_some()),
        ("allowAnonymous", server.allow_anonymous.is_some()),
        ("allowedOrigins", server.allowed_origins.is_some()),
    ];
    refuse_keys(&hosting, "goes with `listen`, for the embedded server", place, findings);
    refuse_keys(
        &[("listen", server.listen.is_some())],
        "is for the top-level `diffusion`, in place of `url`",
        place,
        findings,
    );
    let mut endpoint = Endpoint::embedded();
    let urls = server.url.as_ref().map_or(&[][..], Urls::list);
    let parsed = if urls.is_empty() {
        Err("`url` is missing; add it here".into())
    } else {
        urls.iter().try_for_each(|url| endpoint.add_url(url))
    };
    findings.accept(&place.at("url"), parsed)?;
    let mut endpoint = common(server, endpoint, place, findings);
    endpoint.principal = server.principal.clone().or(endpoint.principal);
    endpoint.password = secret(server.password.clone(), server.password_file.as_deref(), "password", place, findings)
        .or(endpoint.password);
    endpoint.tls = tls(server.tls.as_ref(), place, findings);
    read_protocol(&mut endpoint.protocol, server, place, findings)?;
    let signal = server.demand.clone().unwrap_or_default();
    let way_in =
        signal.leaf_url.map(|urls| ("leafUrl", urls)).or(signal.management_url.map(|urls| ("managementUrl", urls)));
    let way_in =
        way_in.and_then(|(key, urls)| findings.accept(&place.at("demand").at(key), second_way_in(&endpoint, &urls)));
    let uses_tls = endpoint.uses_tls() || way_in.as_ref().is_some_and(Endpoint::uses_tls);
    if endpoint.watcher.is_some() {
        let interval = signal.poll_interval_ms.map_or(Watcher::DEFAULT_INTERVAL, Duration::from_millis);
        endpoint.watcher = Some(Watcher::choose(endpoint.kind(), way_in.map(Arc::new), interval));
    }
    if server.tls.is_some() && !uses_tls {
        let secure =
            endpoint.kind().profile().schemes.iter().find(|scheme| scheme.tls).map_or("", |scheme| scheme.name);
        findings.error(
            &place.at("tls"),
            format!("the URL's scheme does not use TLS; write `{secure}://`, or remove `tls`"),
        );
    }
    Some(Arc::new(endpoint))
}

/// The keys that belong to the server's kind. Those of other kinds have been refused.
fn read_protocol(protocol: &mut Protocol, server: &Server, place: &Place, findings: &mut Findings) -> Option<()> {
    let expiry = |default| server.session_expiry_ms.map_or(default, Duration::from_millis);
    match protocol {
        Protocol::Relay => {}
        Protocol::Mqtt(mqtt) => mqtt.session_expiry = expiry(mqtt.session_expiry),
        Protocol::Nats(nats) => {
            nats.token = server.token.clone().map(Secret::Inline);
            nats.credentials_file = server.credentials_file.as_deref().map(|file| place.resolve(file));
            if let Some(text) = &server.inbox_prefix {
                nats.inbox_prefix = Some(findings.accept(&place.at("inboxPrefix"), inbox_prefix(text))?);
            }
            nats.session_expiry = expiry(nats.session_expiry);
        }
        Protocol::Redis(redis) => {
            if let Some(text) = &server.separator {
                redis.separator = findings.accept(&place.at("separator"), separator(text))?;
            }
        }
        Protocol::RabbitMq(rabbitmq) => {
            rabbitmq.session_expiry = expiry(rabbitmq.session_expiry);
            if let Some(name) = &server.exchange {
                rabbitmq.exchange = findings.accept(&place.at("exchange"), exchange(name))?;
            }
        }
    }
    Some(())
}

/// A leaf port or a management API. It has the server's login unless its URL holds another.
fn second_way_in(server: &Endpoint, urls: &Urls) -> Result<Endpoint, String> {
    let mut via = Endpoint { urls: Vec::new(), ..server.clone() };
    // On a kind that takes no such URL, the key itself has been refused.
    let [plain, secure, aliases @ ..] = Watcher::schemes(server.kind()) else { return Ok(via) };
    for text in urls.list() {
        let mut url = via.take_login(text)?;
        if aliases.contains(&url.scheme()) {
            let _ = url.set_scheme(plain);
        }
        if ![*plain, *secure].contains(&url.scheme()) {
            return Err(format!("write a URL that starts `{plain}://` or `{secure}://`"));
        }
        via.urls.push(url);
    }
    if via.urls.is_empty() { Err("write at least one URL".into()) } else { Ok(via) }
}

pub(super) fn embedded(server: &Server, place: &Place, findings: &mut Findings) -> (Arc<Endpoint>, Settings) {
    let endpoint = common(server, Endpoint::embedded(), place, findings);
    let login =
        [("principal", &server.principal), ("password", &server.password), ("passwordFile", &server.password_file)];
    for (key, _) in login.into_iter().filter(|(_, value)| value.is_some()) {
        findings.warn(&place.at(key), format!("`{key}` has no effect with `listen`; clients log in as one of `users`"));
    }
    if server.reconnect_interval_ms.is_some() {
        findings.warn(&place.at("reconnectIntervalMs"), "`reconnectIntervalMs` has no effect with `listen`");
    }
    let mut users: Vec<User> = Vec::new();
    for (i, user) in server.users.iter().flatten().enumerate() {
        let place = place.at("users").index(i);
        let branches = |list: &Option<Vec<String>>| list.iter().flatten().map(|text| Filter::branch(text)).collect();
        for (key, list) in [("read", &user.read), ("write", &user.write)] {
            for text in list.iter().flatten() {
                findings.accept(&place.at(key), branch(text));
            }
        }
        if users.iter().any(|earlier| earlier.principal == user.principal) {
            findings.error(&place.at("principal"), "this user is listed twice; remove one");
        }
        let password = secret(user.password.clone(), user.password_file.as_deref(), "password", &place, findings);
        let password =
            password.filter(|password| !password.is("")).ok_or("give this user a `password` or a `passwordFile`");
        let user = |password| User {
            principal: user.principal.clone(),
            password,
            read: branches(&user.read),
            write: branches(&user.write),
        };
        users.extend(findings.accept(&place, password).map(user));
    }
    let defaults = Settings::default();
    let settings = Settings {
        listen: server.listen.clone().unwrap_or(defaults.listen),
        allow_anonymous: server.allow_anonymous == Some(true),
        allowed_origins: (server.allowed_origins.iter().flatten().enumerate())
            .filter_map(|(i, text)| findings.accept(&place.at("allowedOrigins").index(i), origin(text)))
            .collect(),
        tls: server.tls.as_ref().map(|files| tls(Some(files), place, findings)),
        heartbeat: endpoint.heartbeat,
        max_frame_bytes: server.maximum_message_size.map_or(defaults.max_frame_bytes, |_| endpoint.max_message_bytes),
        max_queue: server.maximum_queue_size.unwrap_or(defaults.max_queue),
        users,
    };
    if settings.tls.as_ref().is_some_and(|tls| tls.identity.is_none()) {
        findings.error(&place.at("tls"), "a TLS listener needs `certFile` and `keyFile`");
    }
    let must_log_in = server.users.as_ref().is_some_and(|users| !users.is_empty());
    match findings.accept(&place.at("listen"), listens_on_loopback(&settings.listen)) {
        Some(false) if !must_log_in && !settings.allow_anonymous => {
            findings.error(&place.at("listen"), "off loopback, anyone could read and write every topic; add `users`, or allow that with `allowAnonymous`");
        }
        Some(true) if !must_log_in && server.allow_anonymous == Some(false) => {
            findings.error(&place.at("allowAnonymous"), "nobody could connect; add `users`");
        }
        _ => {}
    }
    (Arc::new(endpoint), settings)
}
