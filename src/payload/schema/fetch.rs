//! Fetches one table's schema from a ServiceNow instance.

use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::RETRY_AFTER;
use url::Url;

use super::{MAX_SCHEMA_BYTES, Table, TableId};
use crate::net::{Secret, TlsFiles, http};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Repeated bad logins lock a ServiceNow account.
const PAUSE_AFTER_BAD_LOGIN: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub url: Url,
    pub user: String,
    pub password: Secret,
    pub tls: TlsFiles,
    pub query: &'static str,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot fetch {url}: {cause}")]
pub struct FetchError {
    url: Url,
    cause: String,
    /// How long the whole instance must be left alone, if it said so.
    pub pause: Option<Duration>,
}

impl Instance {
    pub fn named<'a>(instances: &'a std::collections::BTreeMap<String, Self>, name: &str) -> Result<&'a Self, String> {
        instances.get(name).ok_or_else(|| format!("the instance `{name}` is not in `schema.instances`"))
    }

    /// The parsed schema, and its bytes for the cache.
    pub async fn fetch(&self, id: &TableId) -> Result<(Table, Vec<u8>), Box<FetchError>> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{}.do", self.url.path().trim_end_matches('/'), id.table()));
        url.set_query(Some(self.query));
        let mut pause = None;
        let attempt = async {
            let request = http::client(&url, &self.tls, TIMEOUT)?.get(url.clone());
            let response =
                request.basic_auth(&self.user, Some(self.password.reveal()?)).send().await.map_err(http::failure)?;
            match response.status() {
                StatusCode::OK => {}
                StatusCode::UNAUTHORIZED => {
                    pause = Some(PAUSE_AFTER_BAD_LOGIN);
                    return Err("the login was refused (401); correct `user` and `password`".into());
                }
                StatusCode::TOO_MANY_REQUESTS => {
                    let seconds =
                        response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                    pause = Some(Duration::from_secs(seconds.unwrap_or(60).min(24 * 3600)));
                    return Err("the instance is limiting requests (429)".into());
                }
                status if status.is_redirection() => {
                    return Err(format!("it redirects ({status}), perhaps to a login page"));
                }
                status => return Err(format!("the instance answered {status}")),
            }
            let bytes = http::body(response, MAX_SCHEMA_BYTES).await?;
            Ok((id.parse(&bytes)?, bytes))
        };
        let result = attempt.await;
        result.map_err(|cause| Box::new(FetchError { url, cause, pause }))
    }
}
