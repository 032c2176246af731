//! Carries one session over a WebSocket.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::tungstenite::{Error, Message};
use tracing::warn;

use super::Session;
use super::protocol::{Event, Failure, Parsed, Request};
use super::state::STOPPING;
use crate::net::{KeepAlive, Stream, pace};

/// How long a client has to log in, and to read why it was closed.
const PATIENCE: Duration = Duration::from_secs(30);
/// Many client libraries answer pings only while the program reads, so clients get more time than servers do.
pub(super) const CLIENT_HEARTBEATS: u32 = 6;
/// How much is read before subscribers get their turn.
const TURN_BYTES: usize = 128 << 10;

/// The reason to give, unless the client has gone already.
type Ending = Option<(CloseCode, String)>;

struct Socket {
    stream: WebSocketStream<Box<dyn Stream>>,
    session: Session,
    keep_alive: KeepAlive,
    opened: Instant,
    requests: Vec<Parsed<Request>>,
    events: Vec<Event>,
    has_room: bool,
    ping_due: bool,
}

pub(super) async fn serve(stream: WebSocketStream<Box<dyn Stream>>, session: Session, keep_alive: KeepAlive) {
    let mut socket = Socket {
        stream,
        session,
        keep_alive,
        opened: Instant::now(),
        requests: Vec::new(),
        events: Vec::new(),
        has_room: true,
        ping_due: false,
    };
    let ending = loop {
        match poll_fn(|cx| socket.poll_turn(cx)).await {
            Ok(()) => tokio::task::yield_now().await,
            Err(ending) => break ending,
        }
    };
    let Socket { mut stream, session, .. } = socket;
    drop(session);
    if let Some((code, reason)) = ending {
        if code != CloseCode::Away {
            warn!("the embedded server closed a client: {reason}");
        }
        let goodbye = async {
            stream.close(Some(CloseFrame { code, reason: format!("{reason:.120}").into() })).await.ok()?;
            // Closing with input unread would reset the connection, and the client would never see the reason.
            stream.get_mut().shutdown().await.ok()?;
            tokio::io::copy(stream.get_mut(), &mut tokio::io::sink()).await.ok()
        };
        let _ = timeout(PATIENCE, goodbye).await;
    }
}

fn ending(error: Error) -> Ending {
    match error {
        Error::Capacity(error) => Some((CloseCode::Size, format!("the frame is too large: {error}"))),
        Error::Utf8(_) => Some((CloseCode::Invalid, "a text frame must be UTF-8".into())),
        _ => None,
    }
}

impl Socket {
    /// Ready when there is more to do at once.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Ending>> {
        let more_input = self.read(cx)?;
        let more_output = self.write(cx)?;
        if more_input || more_output { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn read(&mut self, cx: &mut Context<'_>) -> Result<bool, Ending> {
        let mut bytes = 0;
        while self.has_room
            && bytes < TURN_BYTES
            && let Poll::Ready(frame) = self.stream.poll_next_unpin(cx)
        {
            self.keep_alive.answered();
            match frame.ok_or(None)?.map_err(ending)? {
                Message::Text(text) => {
                    bytes += text.len();
                    Request::read_frame(&text, &mut self.requests);
                }
                Message::Binary(_) => {
                    bytes += 1024;
                    self.requests
                        .push(Parsed { id: None, body: Err(Failure::new("bad_request", "send JSON in text frames")) });
                }
                _ => {}
            }
        }
        if !self.requests.is_empty() {
            pace::record(self.requests.len(), bytes);
            self.has_room = self.session.handle(self.requests.drain(..));
            self.requests.shrink_to(4096);
        }
        Ok(bytes >= TURN_BYTES)
    }

    fn write(&mut self, cx: &mut Context<'_>) -> Result<bool, Ending> {
        if self.keep_alive.poll(cx, true).map_err(|silence| Some((CloseCode::Policy, silence)))? {
            if self.opened.elapsed() > PATIENCE && !self.session.state.lock().is_admitted(self.session.id) {
                return Err(Some((CloseCode::Policy, "log in first".into())));
            }
            self.ping_due = true;
        }
        let mut written = 0;
        while self.stream.poll_flush_unpin(cx).map_err(ending)?.is_ready() {
            if written >= TURN_BYTES {
                return Ok(true);
            }
            let frame = if std::mem::take(&mut self.ping_due) {
                Message::Ping(Bytes::new())
            } else if self
                .session
                .poll_events(cx, &mut self.events)
                .map_err(|reason| Some((if reason == STOPPING { CloseCode::Away } else { CloseCode::Policy }, reason)))?
                .is_ready()
            {
                self.encode()
            } else {
                break;
            };
            written += frame.len();
            self.keep_alive.sent(frame.len());
            self.stream.start_send_unpin(frame).map_err(ending)?;
        }
        let reopened = !self.has_room && self.session.handle([]);
        self.has_room |= reopened;
        Ok(reopened)
    }

    fn encode(&mut self) -> Message {
        let many = self.events.len() > 1;
        let mut text = Vec::with_capacity(self.events.iter().map(Event::weight).sum());
        text.extend(many.then_some(b'['));
        for event in self.events.drain(..) {
            event.write(&mut text);
            text.push(b',');
        }
        text.pop();
        text.extend(many.then_some(b']'));
        // A raw frame skips a second UTF-8 check of text that is known to be valid.
        Message::Frame(Frame::message(text, OpCode::Data(Data::Text), true))
    }
}
