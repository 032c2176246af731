//! Real servers, ordinary clients, a proxy that injects faults, and the relay's own binary.

mod broker;
mod certificates;
mod client;
mod crowd;
mod odd_broker;
mod process;
mod proxy;
mod rabbit;
mod relay;

pub use broker::{Broker, JETSTREAM};
pub use certificates::{CERTIFICATES, Certificates};
pub use client::{Client, Got, Ws};
#[allow(unused_imports, reason = "for the benchmarks")]
pub use crowd::allow_many_files;
pub use odd_broker::{Habit, OddBroker};
pub use process::{Process, free_port};
pub use proxy::{Fault, Proxy};
pub use rabbit::Node;
pub use relay::{BINARY, Relay, always, bridge, command, on_demand, service, shared};
pub use topic_relay::connector::Kind;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub const DEADLINE: Duration = Duration::from_secs(30);

/// Waits until what `look` sees passes `test`, and returns that.
pub async fn until<T: Debug>(what: &str, mut look: impl AsyncFnMut() -> T, test: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look().await;
        if test(&seen) {
            return seen;
        }
        assert!(began.elapsed() < DEADLINE, "gave up waiting until {what}; last seen: {:.3000}", format!("{seen:?}"));
        tokio::time::sleep((began.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200))).await;
    }
}

/// `base` with the members of `extra` merged in, at any depth.
pub fn merged(mut base: serde_json::Value, extra: serde_json::Value) -> serde_json::Value {
    let (Some(members), serde_json::Value::Object(additions)) = (base.as_object_mut(), extra.clone()) else {
        return extra;
    };
    for (key, value) in additions {
        let slot = members.entry(key).or_insert(serde_json::Value::Null);
        *slot = merged(slot.take(), value);
    }
    base
}

pub fn http() -> reqwest::Client {
    topic_relay::net::http::client(&"http://127.0.0.1".parse().unwrap(), &Default::default(), DEADLINE).unwrap()
}

/// The status and the body, or status 0 if nothing answers.
pub async fn fetch(request: reqwest::RequestBuilder) -> (u16, String) {
    match request.send().await {
        Ok(response) => (response.status().as_u16(), response.text().await.unwrap_or_default()),
        Err(error) => (0, error.to_string()),
    }
}
