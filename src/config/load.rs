//! Reads the files and merges their parts into one plan.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::document::{self, Findings, Place};
use super::format::{self, Mode, Server, Service, SharedConfig, Whole};
use super::service::{self, Servers};
use super::{Admin, Cluster, Diagnostic, Plan, cycles, servers, shape};

const MAX_FILE_BYTES: u64 = 32 << 20;

pub struct Source {
    pub name: PathBuf,
    pub bytes: io::Result<Vec<u8>>,
}

/// A value that only one file may set, with where it was set.
type Single<T> = Option<(T, Place)>;

#[derive(Default)]
struct Parts {
    findings: Findings,
    id: Single<String>,
    local: Single<Server>,
    threads: Single<usize>,
    mode: Single<Mode>,
    data_directory: Single<String>,
    admin: Single<format::Admin>,
    cluster: Single<format::Cluster>,
    /// A shared config with errors keeps its name, so that its users get no error of their own.
    shared: BTreeMap<String, (Option<SharedConfig>, Place)>,
    services: Vec<(Service, Place)>,
}

/// Each path is a file, or a folder of `*.json`.
pub fn load(paths: &[PathBuf]) -> Result<Plan, Vec<Diagnostic>> {
    let mut sources = Vec::new();
    for path in paths {
        match files(path) {
            Ok(files) => sources.extend(files.into_iter().map(|name| Source { bytes: read(&name), name })),
            Err(error) => sources.push(Source { name: path.clone(), bytes: Err(error) }),
        }
    }
    let first = paths.first().and_then(|path| std::path::absolute(path).ok()).unwrap_or_default();
    let origin = first.file_name().unwrap_or_default().display().to_string();
    load_sources(sources, first.parent().unwrap_or(&first)).map(|plan| Plan { origin, ..plan })
}

fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.path())).collect::<io::Result<Vec<_>>>()?;
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    files.retain(|file| name(file).ends_with(".json") && !name(file).starts_with('.') && !file.is_dir());
    files.sort();
    if files.is_empty() { Err(io::Error::other("this folder has no `*.json` file")) } else { Ok(files) }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

/// `home` is where the data directory goes unless the configuration says otherwise.
pub fn load_sources(sources: Vec<Source>, home: &Path) -> Result<Plan, Vec<Diagnostic>> {
    let mut parts = Parts::default();
    let mut all_read = true;
    for Source { name, bytes } in sources {
        let bytes =
            parts.findings.accept(&Place::of_file(&name), bytes.map_err(|error| format!("cannot read it: {error}")));
        match bytes.and_then(|bytes| document::parse(&name, &bytes, &mut parts.findings)) {
            Some((Value::Array(items), place)) => {
                for (i, item) in items.into_iter().enumerate() {
                    parts.add(item, place.index(i));
                }
            }
            Some((value, place)) => parts.add(value, place),
            None => all_read = false,
        }
    }
    let (mut plan, Findings { mut errors, warnings, faults }) = parts.into_plan(home);
    // A shared config may well be in the file that could not be read.
    errors.retain(|error| all_read || !error.message.starts_with("no shared config"));
    // One mistake is reported once: the first error at a place is its cause.
    let mut places = foldhash::HashSet::default();
    errors.retain(|error| {
        places.insert((
            error.file.clone(),
            error.path.clone(),
            error.message.contains("is missing; add it here").then(|| error.message.clone()),
        ))
    });
    errors.sort();
    [plan.warnings, plan.faults] = [warnings, faults]
        .map(|list| list.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect());
    if errors.is_empty() { Ok(plan) } else { Err(errors) }
}

fn set<T: PartialEq>(slot: &mut Single<T>, value: Option<T>, place: Place, findings: &mut Findings) {
    match (&slot, value) {
        (Some((earlier, first)), Some(value)) if *earlier != value => {
            findings.error(&place, format!("this is set differently at {first}; keep one"))
        }
        (None, Some(value)) => *slot = Some((value, place)),
        _ => {}
    }
}

impl Parts {
    fn add(&mut self, mut value: Value, place: Place) {
        let has = |keys: &[&str]| keys.iter().any(|key| value.get(key).is_some());
        if has(&["serviceName", "serviceType"]) {
            return self.add_service(value, place);
        }
        if has(&["sharedConfigName", "sharedConfigType"]) {
            return self.add_shared(value, place);
        }
        // Each of these is read on its own, so that an error in one hides none in the others.
        for (key, add) in
            [("sharedConfigs", Self::add_shared as fn(&mut Self, Value, Place)), ("services", Self::add_service)]
        {
            let items = value.get_mut(key).and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
            for (i, item) in items.into_iter().enumerate() {
                add(self, item, place.at(key).index(i));
            }
        }
        let Some(whole) = shape::read::<Whole>(value, &place, &mut self.findings) else { return };
        let findings = &mut self.findings;
        let global = whole.global.unwrap_or_default();
        let (framework, application) = (global.framework.unwrap_or_default(), global.application.unwrap_or_default());
        findings.without_effect(&place.at("global.framework"), &[("metrics", framework.metrics.is_some())]);
        set(&mut self.id, whole.id, place.at("id"), findings);
        set(&mut self.local, whole.diffusion, place.at("diffusion"), findings);
        set(&mut self.threads, framework.thread_pool_size, place.at("global.framework.threadPoolSize"), findings);
        set(&mut self.mode, framework.mode, place.at("global.framework.mode"), findings);
        set(
            &mut self.data_directory,
            application.data_directory,
            place.at("global.application.dataDirectory"),
            findings,
        );
        set(&mut self.admin, application.admin, place.at("global.application.admin"), findings);
        set(&mut self.cluster, application.cluster, place.at("global.application.cluster"), findings);
    }

    fn add_service(&mut self, value: Value, place: Place) {
        self.services.extend(shape::read(value, &place, &mut self.findings).map(|service| (service, place)));
    }

    fn add_shared(&mut self, value: Value, place: Place) {
        let name = value["sharedConfigName"].as_str().map(String::from);
        let config = shape::read(value, &place, &mut self.findings);
        if let Some((_, first)) = name.and_then(|name| self.shared.insert(name, (config, place.clone()))) {
            self.findings.error(
                &place.at("sharedConfigName"),
                format!("the shared config at {first} has this name too; rename one"),
            );
        }
    }

    fn into_plan(self, home: &Path) -> (Plan, Findings) {
        let Self { mut findings, id, local, threads, mode, data_directory, admin, cluster, shared, services } = self;
        let (server, place) = local.unwrap_or_else(|| (Server::default(), Place::of_file(home)));
        let (local, embedded) = match server.url {
            Some(_) => (servers::remote(&server, &place, &mut findings), None),
            None => Some(servers::embedded(&server, &place, &mut findings)).unzip(),
        };
        let remote = |(name, (config, place)): (String, (Option<SharedConfig>, Place))| {
            let place = place.at("config.application.diffusion");
            (
                name,
                config.and_then(|shared| servers::remote(&shared.config.application.diffusion, &place, &mut findings)),
            )
        };
        let known = Servers { local, shared: shared.into_iter().map(remote).collect() };
        let (mut names, mut plans) = (BTreeMap::new(), Vec::new());
        for (service, place) in &services {
            if let Some(first) = names.insert(&service.service_name, place) {
                findings
                    .error(&place.at("serviceName"), format!("the service at {first} has this name too; rename one"));
            }
            plans.extend(service::read(service, place, &known, &mut findings).map(|plan| (plan, place.clone())));
        }
        cycles::check(&plans, &mut findings);
        if let Some((_, place)) = id.as_ref().filter(|(id, _)| !(1..=200).contains(&id.len())) {
            findings.error(place, "write an id of 1 to 200 bytes");
        }
        if let Some((_, place)) = cluster.as_ref().filter(|_| plans.iter().any(|(plan, _)| plan.uses_embedded())) {
            findings.warn(place, "a service runs on one relay at a time, so clients of the others' embedded servers get nothing from it; give `diffusion` a `url`");
        }
        let is_taken =
            |listen: &String| !listen.ends_with(":0") && embedded.iter().any(|settings| settings.listen == *listen);
        if let Some((_, place)) = admin.as_ref().filter(|(admin, _)| admin.listen.as_ref().is_some_and(is_taken)) {
            findings.error(&place.at("listen"), "the embedded server listens on this address too; choose another");
        }
        let plan = Plan {
            origin: String::new(),
            cluster: cluster.and_then(|(cluster, place)| read_cluster(cluster, id.is_some(), &place, &mut findings)),
            id: id.map(|(id, _)| id),
            embedded,
            services: plans.into_iter().map(|(plan, _)| Arc::new(plan)).collect(),
            data_directory: data_directory
                .map_or_else(|| home.join("topic-relay-data"), |(path, place)| place.resolve(&path)),
            admin: admin.map(|(admin, place)| read_admin(admin, &place, &mut findings)),
            threads: threads.map(|(threads, _)| threads),
            is_static: mode.is_some_and(|(mode, _)| mode == Mode::Static),
            warnings: Vec::new(),
            faults: Vec::new(),
        };
        (plan, findings)
    }
}

fn read_admin(written: format::Admin, place: &Place, findings: &mut Findings) -> Admin {
    let token = servers::secret(written.token, written.token_file.as_deref(), "token", place, findings);
    let listen = written.listen.unwrap_or(Admin::default().listen);
    if token.as_ref().is_some_and(|token| token.is("")) {
        findings.error(&place.at("token"), "the token is empty; set one, or remove the key");
    }
    if findings.accept(&place.at("listen"), servers::listens_on_loopback(&listen)) == Some(false) && token.is_none() {
        findings.error(&place.at("listen"), "off loopback, anyone could pause services; add `token`");
    }
    Admin { listen, token }
}

fn read_cluster(written: format::Cluster, has_id: bool, place: &Place, findings: &mut Findings) -> Option<Cluster> {
    if !has_id {
        findings.error(place, "relays find each other by `id`; add one at the top level");
    }
    let format::Cluster {
        url,
        lease_ms,
        acknowledge_from_disk,
        principal,
        password,
        password_file,
        token,
        credentials_file,
        inbox_prefix,
        tls,
    } = written;
    let lease_ms = lease_ms.unwrap_or(3000);
    // A dead link must be given up, and another made, well inside a lease.
    let (heartbeat_ms, reconnect_interval_ms) = (Some(lease_ms / 6), Some(lease_ms / 12));
    let server = Server {
        url: Some(url),
        principal,
        password,
        password_file,
        token,
        credentials_file,
        inbox_prefix,
        tls,
        heartbeat_ms,
        reconnect_interval_ms,
        ..Server::default()
    };
    let endpoint = servers::remote(&server, place, findings)?;
    servers::require_kind(endpoint.kind(), "cluster", &place.at("url"), findings);
    Some(Cluster {
        endpoint,
        lease: Duration::from_millis(lease_ms),
        acknowledge_from_disk: acknowledge_from_disk == Some(true),
    })
}
