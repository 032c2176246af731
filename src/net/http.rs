//! An HTTP client that follows no redirect, so credentials reach only the configured host, and reads bounded replies.

use std::time::Duration;

use reqwest::{Client, Response, redirect};
use url::Url;

use super::{TlsFiles, describe, is_loopback};

pub fn client(url: &Url, tls: &TlsFiles, timeout: Duration) -> Result<Client, String> {
    let builder =
        Client::builder().redirect(redirect::Policy::none()).timeout(timeout).use_preconfigured_tls(tls.client()?);
    let builder = if is_loopback(url) { builder.no_proxy() } else { builder };
    builder.user_agent(concat!("topic-relay/", env!("CARGO_PKG_VERSION"))).build().map_err(failure)
}

pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failure)? {
        if body.len() + chunk.len() > limit {
            return Err(format!("the reply is larger than the limit of {} MiB", limit >> 20));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub fn failure(error: reqwest::Error) -> String {
    describe(&error.without_url())
}
