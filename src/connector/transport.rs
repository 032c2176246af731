//! Opens the byte stream to a server: TCP, then TLS, then WebSocket, as the URL asks.

use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures::{SinkExt, StreamExt};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite::client::ClientRequestBuilder;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use super::wire::MAX_FRAME_BYTES;
use super::{Dial, LinkError, Linked};
use crate::net::Stream;

pub(super) type WebSocket = WebSocketStream<Box<dyn Stream>>;

/// Bounds one step of connecting, since a server can accept a connection and then say nothing.
pub(super) async fn in_time<T>(dial: &Dial, step: impl Future<Output = T>) -> Linked<T> {
    let limit = dial.endpoint.heartbeat * 2;
    tokio::time::timeout(limit, step).await.map_err(|_| LinkError::Down(format!("no answer within {limit:?}")))
}

fn host(dial: &Dial) -> &str {
    dial.url().host_str().unwrap_or_default().trim_matches(['[', ']'])
}

pub(super) async fn tcp(dial: &Dial) -> Linked<(Box<dyn Stream>, SocketAddr)> {
    let stream = in_time(dial, TcpStream::connect((host(dial), dial.port()))).await??;
    stream.set_nodelay(true)?;
    let peer = stream.peer_addr()?;
    Ok((Box::new(stream), peer))
}

/// Adds TLS if the URL asks for it.
pub(super) async fn secure(dial: &Dial, stream: Box<dyn Stream>) -> Linked<Box<dyn Stream>> {
    if !dial.uses_tls() {
        return Ok(stream);
    }
    let config = dial.endpoint.tls.client().map_err(LinkError::Refused)?;
    let name = ServerName::try_from(host(dial).to_owned()).map_err(|error| LinkError::Refused(error.to_string()))?;
    let secured = in_time(dial, TlsConnector::from(Arc::new(config)).connect(name, stream)).await;
    Ok(Box::new(secured.and_then(|stream| Ok(stream?)).map_err(LinkError::at_greeting)?))
}

pub(super) async fn open(dial: &Dial) -> Linked<(Box<dyn Stream>, SocketAddr)> {
    let (stream, peer) = tcp(dial).await?;
    Ok((secure(dial, stream).await?, peer))
}

pub(super) async fn websocket(
    dial: &Dial,
    stream: Box<dyn Stream>,
    subprotocol: &str,
    authorization: Option<String>,
) -> Linked<Result<WebSocket, Error>> {
    let url = dial.url();
    let path = if url.path().is_empty() { "/" } else { url.path() };
    let uri = format!("ws://{}:{}{path}", url.host_str().unwrap_or_default(), dial.port());
    let uri = uri.parse().map_err(|_| LinkError::Refused("the URL cannot be used for a WebSocket".into()))?;
    let request = ClientRequestBuilder::new(uri).with_sub_protocol(subprotocol);
    let request = authorization.into_iter().fold(request, |request, value| request.with_header("Authorization", value));
    let limit = Some(MAX_FRAME_BYTES);
    let config = WebSocketConfig::default()
        .max_message_size(limit)
        .max_frame_size(limit)
        .read_buffer_size(32 << 10)
        .write_buffer_size(0);
    Ok(in_time(dial, client_async_with_config(request, stream, Some(config))).await?.map(|(socket, _)| socket))
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(tls) => {
                Self::Refused(format!("TLS failed: {tls}; check the URL's scheme and host name, and the `tls` files"))
            }
            None if matches!(error.kind(), ConnectionReset | BrokenPipe | UnexpectedEof) => {
                Self::Closed(error.to_string())
            }
            None => Self::Down(error.to_string()),
        }
    }
}

impl From<Error> for LinkError {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error.into(),
            other => Self::Down(other.to_string()),
        }
    }
}

/// A byte stream carried in binary WebSocket frames.
pub(super) struct Tunnel {
    socket: WebSocket,
    unread: Bytes,
}

impl Tunnel {
    pub fn new(socket: WebSocket) -> Self {
        Self { socket, unread: Bytes::new() }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.socket.poll_next_unpin(cx))
                .transpose()
                .map_err(|error| io::Error::new(ConnectionReset, error))?
            {
                Some(Message::Binary(data)) => self.unread = data,
                Some(_) => {}
                None => break,
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        self.socket.start_send_unpin(Message::Binary(Bytes::copy_from_slice(data))).map_err(io::Error::other)?;
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(cx).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_close_unpin(cx).map_err(io::Error::other)
    }
}
