//! The management API's word on the topic exchange: its type and its bindings.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::RabbitMq;
use super::session::{login, virtual_host};
use crate::connector::{Dial, LinkError, Linked, Watcher};
use crate::net::http;

const MAX_ANSWER_BYTES: usize = 512 << 20;

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct Binding {
    pub destination: String,
    pub routing_key: String,
}

pub(super) struct Management {
    client: Linked<reqwest::Client>,
    exchange_url: String,
    dial: Dial,
}

impl Management {
    /// `None` without `demand.managementUrl`.
    pub fn of(broker: &Dial) -> Option<Self> {
        let Some(Watcher::RabbitBindings { management: Some(endpoint), .. }) = &broker.endpoint.watcher else {
            return None;
        };
        let dial = broker.through(endpoint.clone());
        let timeout = (dial.endpoint.heartbeat * 2).max(Duration::from_secs(10));
        let client = http::client(dial.url(), &dial.endpoint.tls, timeout).map_err(LinkError::Refused);
        let [host, exchange] = [&virtual_host(broker), &RabbitMq::of(&broker.endpoint).exchange]
            .map(|name| utf8_percent_encode(name, NON_ALPHANUMERIC).to_string());
        let exchange_url = format!("{}/api/exchanges/{host}/{exchange}", dial.url().as_str().trim_end_matches('/'));
        Some(Self { client, exchange_url, dial })
    }

    pub async fn exchange_type(&self) -> Linked<String> {
        #[derive(Deserialize)]
        struct Exchange {
            r#type: String,
        }
        Ok(self.get::<Exchange>("?columns=type&disable_stats=true").await?.0.r#type)
    }

    /// With the size of the answer.
    pub async fn bindings(&self) -> Linked<(Vec<Binding>, usize)> {
        self.get("/bindings/source?columns=destination,routing_key").await
    }

    async fn get<T: DeserializeOwned>(&self, rest: &str) -> Linked<(T, usize)> {
        let failed =
            |cause: String| format!("the management API at {} cannot list bindings: {cause}", self.dial.endpoint);
        let (user, password) = login(&self.dial)?;
        let request = self.client.clone()?.get(format!("{}{rest}", self.exchange_url));
        let response = request.basic_auth(user, Some(password)).send().await;
        let response = response.map_err(|error| LinkError::Down(failed(http::failure(error))))?;
        match response.status() {
            status if status.is_success() => {}
            status if status.is_server_error() => return Err(LinkError::Down(failed(status.to_string()))),
            status => {
                let remedy = match status {
                    reqwest::StatusCode::NOT_FOUND => {
                        "write `managementUrl` without `/api`, and check the virtual host and `exchange`"
                    }
                    _ => "check the login, and that the user has the tag `management` and this virtual host",
                };
                return Err(LinkError::Refused(failed(format!("{status}; {remedy}"))));
            }
        }
        let body = http::body(response, MAX_ANSWER_BYTES).await.map_err(|cause| LinkError::Down(failed(cause)))?;
        let answer = serde_json::from_str(&String::from_utf8_lossy(&body));
        Ok((answer.map_err(|error| LinkError::Refused(failed(error.to_string())))?, body.len()))
    }
}
