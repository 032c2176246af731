//! Who may use the admin port.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::{Shared, failure};

fn text<'a>(request: &'a Request, name: &HeaderName) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Keeps other sites' pages out. Off loopback there is always a token, so any host name will do.
pub(super) async fn host_and_origin(State(on_loopback): State<bool>, request: Request, next: Next) -> Response {
    let host = text(&request, &header::HOST).unwrap_or_default();
    let is_local = |authority: Authority| {
        authority.host() == "localhost" || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    if on_loopback && !host.parse().is_ok_and(is_local) {
        return failure(StatusCode::FORBIDDEN, "the Host header must be `localhost` or an IP address");
    }
    if text(&request, &header::ORIGIN)
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, authority)| authority != host))
    {
        return failure(StatusCode::FORBIDDEN, "pages of other origins may not use this port");
    }
    next.run(request).await
}

pub(super) async fn token(State(admin): Shared, request: Request, next: Next) -> Response {
    let offered = text(&request, &header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    if admin.token.as_ref().is_some_and(|token| !offered.is_some_and(|offered| token.is(offered))) {
        let mut refusal = failure(
            StatusCode::UNAUTHORIZED,
            "the admin token is missing or wrong; send it as `Authorization: Bearer TOKEN`",
        );
        refusal.headers_mut().insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"));
        return refusal;
    }
    next.run(request).await
}
