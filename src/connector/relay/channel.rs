//! Requests out and events in: as JSON over a WebSocket, or as they are for the embedded server.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::http::StatusCode;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::{Error, Message as WsMessage};

use crate::connector::transport::{self, WebSocket};
use crate::connector::wire::TURN_BYTES;
use crate::connector::{Dial, LOGIN_KEYS, LinkError, Linked};
use crate::engine::Refusal;
use crate::net::KeepAlive;
use crate::payload::sniff;
use crate::server::protocol::{Event, Notice, Parsed, Request};
use crate::server::{Properties, SUBPROTOCOL, Session};
use crate::topic::{Address, Message, Meta};

pub(super) struct Channel {
    /// The server can be told that a value is stale.
    pub marks_stale: bool,
    way: Way,
    mark: String,
    /// The meta of a message that had none.
    marked: Option<std::sync::Arc<Meta>>,
    max_frame_bytes: usize,
    buffered: usize,
}

enum Way {
    Embedded {
        session: Session,
        requests: Vec<Parsed<Request>>,
    },
    /// Each frame is an array that still lacks its closing bracket.
    Remote {
        socket: Box<WebSocket>,
        keep_alive: KeepAlive,
        frames: VecDeque<Vec<u8>>,
        ping_due: bool,
    },
}

fn not_a_relay(sign: &str) -> LinkError {
    LinkError::Refused(format!(
        "this is not a topic-relay server ({sign}). For a Diffusion server, use its MQTT 5 listener: mqtt+ws://HOST:8080/diffusion"
    ))
}

impl Channel {
    pub async fn open(dial: &Dial, owner: String, properties: Properties, lingers: Option<bool>) -> Linked<Self> {
        let way = match dial.embedded.as_ref().filter(|_| dial.endpoint.is_embedded()) {
            Some(server) => Way::Embedded { session: server.session(), requests: Vec::new() },
            None => {
                let keep_alive = KeepAlive::new(dial.endpoint.heartbeat);
                let socket = Box::new(connect(dial, &keep_alive).await?);
                Way::Remote { socket, keep_alive, frames: VecDeque::new(), ping_due: false }
            }
        };
        let mark = dial.identity.mark.clone();
        let marked = Meta { via: mark.clone(), ..Meta::default() }.shared();
        let mut channel =
            Self { marks_stale: false, way, mark: mark.clone(), marked, max_frame_bytes: usize::MAX, buffered: 0 };
        channel.send(None, Request::Hello { relay: mark, owner, properties, lingers });
        match transport::in_time(dial, channel.notices()).await??.pop() {
            Some(Notice::Hello { max_frame_bytes, marks }) => {
                channel.max_frame_bytes = max_frame_bytes;
                channel.marks_stale = marks;
            }
            Some(Notice::Error { failure, .. }) if failure.code == "unauthorized" => {
                return Err(LinkError::Refused(format!("the server needs a login; set {LOGIN_KEYS}")));
            }
            _ => return Err(not_a_relay("it did not answer `hello`")),
        }
        Ok(channel)
    }

    pub fn has_room(&self) -> bool {
        self.buffered < TURN_BYTES
    }

    pub fn send(&mut self, id: Option<u64>, request: Request) {
        match &mut self.way {
            Way::Embedded { requests, .. } => requests.push(Parsed { id: id.map(Into::into), body: Ok(request) }),
            Way::Remote { frames, .. } => {
                self.buffered += append(frames, self.max_frame_bytes, usize::MAX, |out| request.write(id, out))
            }
        }
    }

    pub fn publish(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        let limit = self.max_frame_bytes;
        let size = match &mut self.way {
            Way::Embedded { .. } if message.payload.len() > limit => 0,
            Way::Embedded { requests, .. } => {
                let mut message = message.detached();
                message.topic_type = message.topic_type.or_else(|| Some(sniff(&message.payload)));
                let marked =
                    |meta: &Meta| Meta { via: meta.via_after(&self.mark), native: None, ..meta.clone() }.shared();
                message.meta = message.meta.as_deref().map_or_else(|| self.marked.clone(), marked);
                let size = 64 + message.weight();
                requests.push(Parsed {
                    id: None,
                    body: Ok(Request::Publish { path: address.path.clone(), message, properties: None }),
                });
                size
            }
            Way::Remote { frames, .. } => {
                append(frames, limit, limit, |out| Request::write_publish(&address.path, message, &self.mark, out))
            }
        };
        self.buffered += size;
        if size == 0 { Err(Refusal::TooLarge { limit }) } else { Ok(()) }
    }

    /// Returns whether more may be ready at once.
    pub fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<Event>) -> Linked<bool> {
        let closed = |reason: &str| LinkError::Down(format!("the server closed the connection: {reason}"));
        let (socket, keep_alive) = match &mut self.way {
            Way::Embedded { session, .. } => {
                return Ok(session.poll_events(cx, events).map_err(|reason| closed(&reason))?.is_ready());
            }
            Way::Remote { socket, keep_alive, .. } => (socket, keep_alive),
        };
        // One frame at a time, so that an error never hides the events before it.
        let Poll::Ready(frame) = socket.poll_next_unpin(cx) else { return Ok(false) };
        match frame.transpose()? {
            Some(WsMessage::Text(text)) => {
                Event::read_frame(&text, events).map_err(|cause| not_a_relay(&cause))?;
            }
            Some(WsMessage::Binary(_)) => return Err(not_a_relay("it sends binary frames")),
            Some(WsMessage::Pong(_)) => keep_alive.answered(),
            Some(WsMessage::Close(Some(close))) => return Err(closed(&close.reason)),
            Some(WsMessage::Close(None)) | None => return Err(closed("no reason given")),
            Some(_) => {}
        }
        Ok(true)
    }

    pub fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        match &mut self.way {
            Way::Embedded { requests, .. } if requests.is_empty() => {}
            Way::Embedded { session, requests } => drop(session.handle(requests.drain(..))),
            Way::Remote { socket, keep_alive, frames, ping_due } => {
                *ping_due |= keep_alive.poll(cx, listening).map_err(LinkError::Down)?;
                loop {
                    if socket.poll_flush_unpin(cx)?.is_pending() {
                        return Ok(false);
                    }
                    if std::mem::take(ping_due) {
                        socket.start_send_unpin(WsMessage::Ping(Bytes::new()))?;
                        continue;
                    }
                    let Some(mut frame) = frames.pop_front() else { break };
                    frame.push(b']');
                    keep_alive.sent(frame.len());
                    socket.start_send_unpin(WsMessage::Frame(Frame::message(frame, OpCode::Data(Data::Text), true)))?;
                }
            }
        }
        self.buffered = 0;
        Ok(true)
    }

    /// Waits for at least one notice.
    pub async fn notices(&mut self) -> Linked<Vec<Notice>> {
        let mut events = Vec::new();
        poll_fn(|cx| {
            self.flush(cx, true)?;
            while events.is_empty() && self.read(cx, &mut events)? {}
            if events.is_empty() { Poll::Pending } else { Poll::Ready(Linked::Ok(())) }
        })
        .await?;
        Ok(events
            .into_iter()
            .filter_map(|event| if let Event::Notice(notice) = event { Some(*notice) } else { None })
            .collect())
    }
}

/// Adds an object to the last frame, or to a new one if that would pass `frame_limit`. Returns its size, or 0 if it
/// is left out because a frame of its own would pass `object_limit`.
fn append(
    frames: &mut VecDeque<Vec<u8>>,
    frame_limit: usize,
    object_limit: usize,
    write: impl FnOnce(&mut Vec<u8>),
) -> usize {
    let mut frame = frames.pop_back().unwrap_or_default();
    let start = frame.len();
    frame.push(if start == 0 { b'[' } else { b',' });
    write(&mut frame);
    let mut size = frame.len() - start;
    if size >= object_limit {
        frame.truncate(start);
        size = 0;
    } else if start > 0 && frame.len() >= frame_limit.min(TURN_BYTES) {
        let overflow = frame.split_off(start);
        frames.push_back(std::mem::replace(&mut frame, overflow));
        frame[0] = b'[';
    }
    frames.extend((!frame.is_empty()).then_some(frame));
    size
}

async fn connect(dial: &Dial, keep_alive: &KeepAlive) -> Linked<WebSocket> {
    let password = dial.password()?.unwrap_or_default();
    let login = dial
        .endpoint
        .principal
        .as_ref()
        .map(|name| format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))));
    let (stream, _) = transport::open(dial).await?;
    transport::websocket(dial, keep_alive.listen(stream), SUBPROTOCOL, login).await?.map_err(|error| match error {
        Error::Http(response) => match response.status() {
            StatusCode::UNAUTHORIZED => LinkError::bad_login(),
            status if status.is_server_error() => LinkError::Down(format!("it answered {status}")),
            status => not_a_relay(&format!("it answered {status}")),
        },
        Error::Io(_) | Error::Protocol(ProtocolError::HandshakeIncomplete) => error.into(),
        Error::Protocol(ProtocolError::HttparseError(_)) if !dial.uses_tls() => {
            not_a_relay("it does not speak plain HTTP; if it uses TLS, write `wss://`")
        }
        other => not_a_relay(&other.to_string()),
    })
}
