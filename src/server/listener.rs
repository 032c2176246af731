//! Accepts WebSocket clients: TLS, the origin check, HTTP Basic and the subprotocol.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::handshake::server::{ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::http::{HeaderValue, StatusCode, header};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{WebSocketStream, accept_hdr_async_with_config};
use tracing::{debug, warn};
use url::Url;

use super::access::Rights;
use super::{SUBPROTOCOL, Server, Settings, socket};
use crate::net::{KeepAlive, Stream, is_loopback};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(200);
/// How long clients get, at a stop, to read what is waiting for them.
const STOP_DRAIN: Duration = Duration::from_secs(2);

/// Serves until `stop`. Clients then get what is waiting for them, and are closed.
pub async fn listen(server: Server, listener: TcpListener, stop: impl Future) {
    let mut clients = JoinSet::new();
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((tcp, peer)) => {
                    while clients.try_join_next().is_some() {}
                    let server = server.clone();
                    clients.spawn(async move {
                        let keep_alive = KeepAlive::new(server.settings().heartbeat * socket::CLIENT_HEARTBEATS);
                        match timeout(HANDSHAKE_TIMEOUT, handshake(tcp, &server.settings(), &keep_alive)).await {
                            Ok(Ok((stream, rights))) => {
                                socket::serve(stream, server.open(rights, server.settings().max_queue), keep_alive)
                                    .await
                            }
                            Ok(Err(cause)) => debug!("client {peer} was turned away: {cause}"),
                            Err(_) => debug!("client {peer} did not finish its handshake"),
                        }
                    });
                }
                Err(error) => {
                    warn!("the embedded server cannot accept a client: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    let maintaining = async {
        let (mut ticks, mut stop) = (interval(MAINTENANCE_INTERVAL), pin!(stop));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A save is never cancelled halfway, since it has taken the list of what is unsaved.
        loop {
            tokio::select! {
                _ = ticks.tick() => server.maintain().await,
                _ = &mut stop => break,
            }
        }
    };
    tokio::select! {
        () = accepting => {}
        () = maintaining => {}
    }
    drop(listener);
    server.state.lock().stop();
    server.maintain().await;
    let _ = timeout(STOP_DRAIN, async { while clients.join_next().await.is_some() {} }).await;
    clients.shutdown().await;
    // A departed owner's topic may have given way to a `FULL` one.
    server.maintain().await;
}

async fn handshake(
    tcp: TcpStream,
    settings: &Settings,
    keep_alive: &KeepAlive,
) -> Result<(WebSocketStream<Box<dyn Stream>>, Rights), String> {
    tcp.set_nodelay(true).map_err(|error| error.to_string())?;
    let stream: Box<dyn Stream> = match &settings.tls {
        None => Box::new(tcp),
        Some(tls) => {
            let config = tls.server().inspect_err(|cause| warn!("the embedded server cannot use TLS: {cause}"))?;
            Box::new(TlsAcceptor::from(Arc::new(config)).accept(tcp).await.map_err(|error| error.to_string())?)
        }
    };
    let mut rights = Rights::default();
    let callback = |request: &Request, mut response: Response| {
        rights = admit(request, settings).map_err(|(status, reason)| {
            let mut refusal = ErrorResponse::new(Some(reason.into()));
            *refusal.status_mut() = status;
            refusal
        })?;
        let offered =
            request.headers().get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|value| value.to_str().ok());
        if offered.flat_map(|list| list.split(',')).any(|protocol| protocol.trim() == SUBPROTOCOL) {
            response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOL));
        }
        Ok(response)
    };
    let limit = Some(settings.max_frame_bytes);
    let config = WebSocketConfig::default()
        .max_message_size(limit)
        .max_frame_size(limit)
        .read_buffer_size(16 << 10)
        .write_buffer_size(0);
    let stream = accept_hdr_async_with_config(keep_alive.listen(stream), callback, Some(config))
        .await
        .map_err(|error| error.to_string())?;
    Ok((stream, rights))
}

fn admit(request: &Request, settings: &Settings) -> Result<Rights, (StatusCode, &'static str)> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    if request.uri().path() != "/" {
        return Err((StatusCode::NOT_FOUND, "the topic-relay WebSocket is at /"));
    }
    if let Some(origin) = header(header::ORIGIN) {
        // Some client libraries give the server itself as their origin. A page can do that only through a DNS name.
        let is_this_server = Url::parse(origin).is_ok_and(|url| {
            origin.split_once("://").map(|(_, authority)| authority) == header(header::HOST)
                && (is_loopback(&url) || url.domain().is_none())
        });
        if !is_this_server && !settings.allowed_origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(origin)) {
            warn!("a page from {origin:?} was refused; list it in `allowedOrigins` to let it connect");
            return Err((StatusCode::FORBIDDEN, "this origin is not in `allowedOrigins`"));
        }
    }
    let Some(authorization) = header(header::AUTHORIZATION) else { return Ok(Rights::anonymous(settings)) };
    let login = || {
        let (_, encoded) = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
        let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        let (principal, password) = decoded.split_once(':')?;
        Rights::login(settings, principal, password)
    };
    login().ok_or((StatusCode::UNAUTHORIZED, "the principal or the password is wrong"))
}
