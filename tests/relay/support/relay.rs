//! The relay's binary, run as users run it.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Process, fetch, free_port, http, merged, until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_topic-relay");

pub fn shared(name: &str, server: Value) -> Value {
    json!({"sharedConfigName": name, "sharedConfigType": "DIFFUSION_SERVER", "config": {"application": {"diffusion": server}}})
}

/// A service that reads from the shared config `source`.
pub fn service(name: &str, source: &str, application: Value) -> Value {
    json!({"serviceName": name, "serviceType": "STREAM_FROM_REMOTE", "config": {"sharedConfigName": source, "application": application}})
}

/// A configuration with one service, `s`.
pub fn bridge(source: Value, target: Value, application: Value) -> Value {
    json!({"diffusion": target, "sharedConfigs": [shared("source", source)], "services": [service("s", "source", application)]})
}

pub fn on_demand(branch: &str) -> Value {
    json!({"onDemandPublication": {"triggerTopicBranch": branch, "releaseDelayMs": 100}})
}

pub fn always(selector: &str) -> Value {
    json!({"diffusionTopicSelector": selector})
}

/// Runs a command to its end. Returns its exit status, its output and its log.
pub async fn command(folder: &Path, arguments: &[&str]) -> (i32, String, String) {
    let output = tokio::process::Command::new(BINARY).args(arguments).current_dir(folder).kill_on_drop(true).output();
    let output = tokio::time::timeout(super::DEADLINE, output).await.expect("the command ends").unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&output.stdout).into(),
        String::from_utf8_lossy(&output.stderr).into(),
    )
}

pub struct Relay {
    process: Option<Process>,
    pub folder: TempDir,
    pub admin: u16,
    /// Shell commands to run first, such as a `ulimit` or an `export`.
    pub prelude: String,
}

impl Relay {
    /// Writes the configuration, and starts nothing.
    pub fn new(config: Value) -> Self {
        let relay =
            Self { process: None, folder: tempfile::tempdir().unwrap(), admin: free_port(), prelude: String::new() };
        relay.configure(config);
        relay
    }

    pub async fn start(config: Value) -> Self {
        let mut relay = Self::new(config);
        relay.launch().await;
        relay
    }

    pub async fn ready(config: Value) -> Self {
        let relay = Self::start(config).await;
        relay.is_ready().await;
        relay
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn configure(&self, config: Value) {
        let admin = json!({"global": {"application": {"admin": {"listen": format!("127.0.0.1:{}", self.admin)}}}});
        std::fs::write(self.path("services.json"), format!("{:#}", merged(admin, config))).unwrap();
    }

    pub async fn reload(&self, config: Value) {
        let count = || self.log().matches("reloaded").count();
        let before = count();
        self.configure(config);
        self.process().signal("HUP");
        until("the relay has reloaded", async || count(), |count| *count > before).await;
    }

    pub async fn launch(&mut self) {
        let script = format!("{}\nexec \"$0\" run", self.prelude);
        let mut command = Command::new("sh");
        command.args(["-c", &script, BINARY]).current_dir(self.folder.path()).env("TMPDIR", self.folder.path());
        let log = self.path("log");
        self.process.insert(Process::start(&mut command, &log)).listening(self.admin).await;
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub async fn stop(&mut self) {
        self.process.take().unwrap().terminate().await;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) {
        until(&format!("the log says {text:?}"), async || self.log(), |log| log.contains(text)).await;
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.admin)
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        fetch(http().get(self.url(path))).await
    }

    pub async fn is_ready(&self) {
        until("the relay is ready", async || self.get("/readyz").await, |(status, _)| *status == 200).await;
    }

    /// Waits until it is not ready, for a reason that holds `text`.
    pub async fn is_unready(&self, text: &str) {
        until(
            &format!("the relay is not ready: {text}"),
            async || self.get("/readyz").await,
            |(status, body)| *status == 503 && body.contains(text),
        )
        .await;
    }

    /// Every service's report. Each look also checks that every target's account adds up.
    pub async fn services(&self) -> Vec<Value> {
        let mut body: Value = serde_json::from_str(&self.get("/api/services").await.1).unwrap_or_default();
        let services: Vec<Value> = serde_json::from_value(body["services"].take()).unwrap_or_default();
        for target in services.iter().flat_map(|service| service["targets"].as_array().unwrap()) {
            let dropped = target["dropped"].as_object().unwrap().values();
            let accounted: u64 = [&target["delivered"], &target["filtered"], &target["pending"]]
                .into_iter()
                .chain(dropped)
                .map(|count| count.as_u64().unwrap())
                .sum();
            assert_eq!(target["received"], accounted, "{target}");
        }
        services
    }

    /// The first service's report, once it passes `test`.
    pub async fn reports(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        until(what, async || self.services().await.into_iter().next().unwrap_or_default(), test).await
    }

    /// The first service's first target, once that has delivered this many and holds no more.
    pub async fn delivers(&self, count: u64) -> Value {
        let is_done =
            |service: &Value| service["targets"][0]["delivered"] == count && service["targets"][0]["pending"] == 0;
        self.reports(&format!("{count} are delivered"), is_done).await["targets"][0].take()
    }

    /// Runs a command that asks this relay, and returns its output.
    pub async fn ask(&self, arguments: &[&str]) -> String {
        let admin = format!("127.0.0.1:{}", self.admin);
        let (status, output, log) = command(self.folder.path(), &[arguments, &["--admin", &admin]].concat()).await;
        assert_eq!(status, 0, "{log}");
        output
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("--- the relay's log ends:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(3000))..]);
        }
    }
}
