//! One key of a JetStream key-value bucket, changed only by compare-and-set.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::frames::Delivery;
use super::session::{NO_METADATA_LEADER, Session, api_error};
use crate::connector::endpoint::Purpose;
use crate::connector::transport::in_time;
use crate::connector::{Dial, LinkError, Linked};

const STREAM_NOT_FOUND: u64 = 10059;
const NO_MESSAGE: u64 = 10037;
const WRONG_REVISION: u64 = 10071;
const NOT_CLUSTERED: u64 = 10074;

pub struct KeyValue {
    session: Session,
    bucket: String,
    subject: String,
}

fn checked(reply: Value) -> Linked<Value> {
    match api_error(&reply) {
        Some((_, description)) => Err(LinkError::Down(format!("JetStream said: {description}"))),
        None => Ok(reply),
    }
}

fn code(reply: &Value) -> Option<u64> {
    api_error(reply).map(|(code, _)| code)
}

impl KeyValue {
    pub async fn open(dial: &Dial, bucket: &str, key: &str) -> Linked<Self> {
        let session = Session::open_for_requests(dial, &dial.name(Purpose::Watch)).await?;
        let mut store = Self { session, bucket: bucket.into(), subject: format!("$KV.{bucket}.{key}") };
        in_time(dial, store.require_bucket(dial.endpoint.heartbeat / 2)).await??;
        Ok(store)
    }

    /// Makes the bucket if it is missing. nats-server 2.9 can crash if a stream is read, or made again, while it is
    /// being made. So relays that start together go at different moments, and each waits for the bucket's own answer.
    async fn require_bucket(&mut self, patience: Duration) -> Linked<()> {
        loop {
            let moment = Instant::now() + patience.mul_f64(0.2 + fastrand::f64());
            if let Ok(reply) = timeout_at(moment, self.ask_replica()).await
                && reply?.status().is_none_or(|status| !status.starts_with("503"))
            {
                return Ok(());
            }
            sleep_until(moment).await;
            match self.call("INFO", &json!({})).await? {
                reply if code(&reply) == Some(STREAM_NOT_FOUND) => self.create().await?,
                reply => drop(checked(reply)?),
            }
        }
    }

    /// The value and its revision, which is 0 if there is none.
    pub async fn get(&mut self) -> Linked<(Vec<u8>, u64)> {
        let reply = self.call("MSG.GET", &json!({"last_by_subj": self.subject})).await?;
        match code(&reply) {
            Some(NO_MESSAGE) => Ok((Vec::new(), 0)),
            Some(NO_METADATA_LEADER) => self.get_from_replica().await,

            _ => {
                let message = &checked(reply)?["message"];
                let value = BASE64_STANDARD.decode(message["data"].as_str().unwrap_or_default()).unwrap_or_default();
                Ok((value, message["seq"].as_u64().unwrap_or(0)))
            }
        }
    }

    /// The bucket can be at work while the rest of JetStream is not. The value may be old, which `replace` then shows.
    async fn get_from_replica(&mut self) -> Linked<(Vec<u8>, u64)> {
        let reply = self.ask_replica().await?;
        let revision = reply.meta().headers.into_iter().find(|(name, _)| name == "Nats-Sequence");
        let revision = revision.and_then(|(_, revision)| revision.parse().ok());
        Ok((reply.payload.into(), revision.ok_or(LinkError::Down("JetStream has no leader".into()))?))
    }

    async fn ask_replica(&mut self) -> Linked<Delivery> {
        self.session.exchange(&format!("$JS.API.DIRECT.GET.KV_{}.{}", self.bucket, self.subject), b"", b"").await
    }

    /// False if somebody else has written since `revision`.
    pub async fn replace(&mut self, revision: u64, value: &[u8]) -> Linked<bool> {
        // The bucket holds this one key. A cluster checks the stream's sequence as it applies a write, and so exactly.
        let condition =
            if revision == 0 { "Nats-Expected-Last-Subject-Sequence" } else { "Nats-Expected-Last-Sequence" };
        let reply = self
            .session
            .request(&self.subject, format!("NATS/1.0\r\n{condition}: {revision}\r\n\r\n").as_bytes(), value)
            .await?;
        if code(&reply) == Some(WRONG_REVISION) { Ok(false) } else { checked(reply).map(|_| true) }
    }

    /// The node that leads the bucket, if it has replicas on others.
    pub async fn leader(&mut self) -> Linked<Option<String>> {
        let cluster = &checked(self.call("INFO", &json!({})).await?)?["cluster"];
        Ok(cluster["leader"].as_str().filter(|_| cluster["replicas"].get(0).is_some()).map(String::from))
    }

    pub async fn step_down(&mut self) -> Linked<()> {
        checked(self.call("LEADER.STEPDOWN", &json!({})).await?).map(drop)
    }

    async fn create(&mut self) -> Linked<()> {
        let mut config = json!({
            "name": format!("KV_{}", self.bucket),
            "subjects": [self.subject],
            "max_msgs_per_subject": 1,
            "discard": "new",
            "allow_rollup_hdrs": true,
            "deny_delete": true,
            "allow_direct": true,
            "num_replicas": 3,
        });
        let mut reply = self.call("CREATE", &config).await?;
        if code(&reply) == Some(NOT_CLUSTERED) {
            config["num_replicas"] = 1.into();
            reply = self.call("CREATE", &config).await?;
        }
        checked(reply).map(drop)
    }

    async fn call(&mut self, operation: &str, request: &Value) -> Linked<Value> {
        self.session
            .request(&format!("$JS.API.STREAM.{operation}.KV_{}", self.bucket), b"", request.to_string().as_bytes())
            .await
    }
}
