//! A private RabbitMQ node. Tests share one, each in a virtual host of its own.

use std::path::PathBuf;
use std::process::Command;

use reqwest::Method;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::{CERTIFICATES, Process, fetch, free_port, http, until};

/// Runs the node until its input ends, which also happens when the tests' process does.
const SCRIPT: &str = r#"
# Debian's wrapper would switch to the system's user and data.
case $(command -v rabbitmq-server) in /usr/sbin/* | /sbin/* | "") PATH=/usr/lib/rabbitmq/bin:$PATH ;; esac
epmd -address 127.0.0.1 -port $ERL_EPMD_PORT & epmd=$!
rabbitmq-server & node=$!
read word
kill $node; wait $node; kill $epmd
[ -e keep ] || rm -rf "$HOME"
"#;

pub struct Node {
    pub port: u16,
    pub tls_port: u16,
    pub management: u16,
    home: PathBuf,
    process: Process,
}

impl Node {
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Node> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    pub async fn start() -> Self {
        Self::with("").await
    }

    pub async fn with(settings: &str) -> Self {
        let (home, [port, tls_port, management]) = (tempfile::tempdir().unwrap().keep(), [(); 3].map(|()| free_port()));
        CERTIFICATES.write(&home);
        let folder = home.display();
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\nlisteners.ssl.1 = 127.0.0.1:{tls_port}\nmanagement.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {management}\n\
             ssl_options.cacertfile = {folder}/ca.pem\nssl_options.certfile = {folder}/cert.pem\nssl_options.keyfile = {folder}/key.pem\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\nmax_message_size = 1500000\n{settings}\n"
        );
        for (name, text) in [
            ("rabbitmq.conf", &*config),
            ("env.conf", ""),
            ("plugins", "[rabbitmq_event_exchange,rabbitmq_management]."),
        ] {
            std::fs::write(home.join(name), text).unwrap();
        }
        let node = Self { process: Self::launch(&home, port), port, tls_port, management, home };
        node.ready().await;
        node
    }

    fn launch(home: &std::path::Path, port: u16) -> Process {
        let mut command = Command::new("sh");
        command
            .args(["-c", SCRIPT])
            .current_dir(home)
            .env("HOME", home)
            .env("RABBITMQ_NODENAME", format!("r{port}@localhost"));
        for (name, file) in [
            ("CONF_ENV_FILE", "env.conf"),
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "log"),
        ] {
            command.env(format!("RABBITMQ_{name}"), home.join(file));
        }
        command
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", free_port().to_string())
            .env("RABBITMQ_DIST_PORT", free_port().to_string());
        let arguments = "+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";
        Process::start(command.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", arguments), &home.join("output"))
    }

    async fn ready(&self) {
        let listens = || std::net::TcpStream::connect(("127.0.0.1", self.tls_port)).is_ok();
        // A node can take longer to boot than any other wait may.
        for _ in (0..900).take_while(|_| !listens()) {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        until(
            "RabbitMQ is up",
            async || (listens(), self.api(Method::GET, "vhosts", Value::Null).await.0, self.process.log()),
            |seen| seen.0 && seen.1 == 200,
        )
        .await;
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn cpu(&self) -> f64 {
        let id = std::fs::read_to_string(self.home.join(format!("data/r{}@localhost.pid", self.port))).unwrap();
        super::process::cpu(id.trim().parse().unwrap())
    }

    pub async fn restart(&mut self) {
        std::fs::write(self.home.join("keep"), "").unwrap();
        self.process.end_input().await;
        std::fs::remove_file(self.home.join("keep")).unwrap();
        self.process = Self::launch(&self.home, self.port);
        self.ready().await;
    }

    pub async fn stop(mut self) {
        self.process.end_input().await;
    }

    pub async fn api(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let request = http()
            .request(method, format!("http://127.0.0.1:{}/api/{path}", self.management))
            .basic_auth("guest", Some("guest"));
        let (status, text) = fetch(if body.is_null() {
            request
        } else {
            request.header("content-type", "application/json").body(body.to_string())
        })
        .await;
        (status, serde_json::from_str(&text).unwrap_or_default())
    }
}
