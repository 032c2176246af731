//! Child processes that end with their guard, and ports for them.

use std::fs::File;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::net::TcpSocket;

use super::until;

/// Ports lie below the range of outgoing connections, so that one stays free while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..20_000)));
    let candidates = std::iter::repeat_with(|| 10_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16);
    // A child that is being spawned holds the probe for a moment. One that never listened is in nobody's way.
    let is_free = |port: &u16| {
        let probe = TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).and_then(|()| probe.bind(([127, 0, 0, 1], *port).into())).is_ok()
    };
    candidates.take(20_000).find(is_free).expect("a port is free")
}

/// The CPU seconds of all the threads of a process so far.
pub(super) fn cpu(id: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{id}/task")).unwrap();
    let times = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    times.filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e9
}

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Its output is appended to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        let path = format!("{}:/usr/sbin:/usr/local/sbin", std::env::var("PATH").unwrap_or_default());
        let started =
            command.env("PATH", path).stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self {
            child: started.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}; tests/run installs it")),
            log: log.into(),
        }
    }

    pub async fn listening(&mut self, port: u16) {
        let look = async || {
            assert!(self.child.try_wait().unwrap().is_none(), "the server has exited:\n{}", self.log());
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        };
        until("the server listens", look, |up| *up).await;
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into()
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }

    pub async fn exited(&mut self) -> ExitStatus {
        until("the process exits", async || self.child.try_wait().unwrap(), Option::is_some).await.unwrap()
    }

    /// A clean stop, which must succeed.
    pub async fn terminate(mut self) {
        self.signal("TERM");
        assert!(self.exited().await.success());
    }

    /// A line of `/proc/PID/status`, such as `VmRSS` or `VmHWM`, in MiB.
    pub fn memory(&self, key: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(key)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn cpu(&self) -> f64 {
        cpu(self.child.id())
    }

    /// For a script that cleans up when its input ends.
    pub async fn end_input(&mut self) {
        self.child.stdin.take();
        self.exited().await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
