//! A connection with its two buffers and its heartbeat. Protocols decode from `input` and encode into `output`.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BytesMut};
use tokio::io::AsyncWrite;
use tokio_util::io::poll_read_buf;

use super::{Dial, LinkError, Linked};
use crate::net::{KeepAlive, Stream};

/// No server here sends a larger frame.
pub(super) const MAX_FRAME_BYTES: usize = 513 << 20;
/// How much is read, or buffered for writing, before the rest of the service gets its turn.
pub(super) const TURN_BYTES: usize = 256 << 10;
const MIN_READ_BYTES: usize = 16 << 10;

pub(super) struct Wire {
    stream: Box<dyn Stream>,
    pub input: BytesMut,
    pub output: BytesMut,
    pub received_bytes: usize,
    pub keep_alive: KeepAlive,
    /// What to send at each heartbeat. Empty until the handshake is over.
    pub ping: Vec<u8>,
    /// The size of the next read buffer, which grows with the traffic.
    read_size: usize,
    /// How reading ended. It is reported only once what came before it has been decoded.
    ended: Option<LinkError>,
    write_failed: bool,
}

impl Wire {
    pub fn new(stream: Box<dyn Stream>, dial: &Dial) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            keep_alive: KeepAlive::new(dial.endpoint.heartbeat),
            ping: Vec::new(),
            read_size: 2 * MIN_READ_BYTES,
            ended: None,
            write_failed: false,
            received_bytes: 0,
        }
    }

    pub fn into_stream(self) -> Box<dyn Stream> {
        self.stream
    }

    pub fn put(&mut self, pieces: &[&[u8]]) {
        for piece in pieces {
            self.output.extend_from_slice(piece);
        }
    }

    pub fn has_room(&self) -> bool {
        self.output.len() < TURN_BYTES
    }

    /// Reads what has arrived. Returns whether to call again without waiting.
    pub fn fill(&mut self, cx: &mut Context<'_>) -> Linked<bool> {
        self.ended
            .take()
            .map_or(Ok(()), |error| Err(if self.received_bytes > 0 { error } else { error.at_greeting() }))?;
        if self.input.len() > MAX_FRAME_BYTES {
            return Err(LinkError::Down("the server sent an oversized frame".into()));
        }
        if self.input.capacity() - self.input.len() < MIN_READ_BYTES {
            self.input.reserve(self.read_size.max(self.input.len()));
        }
        let before = self.input.len();
        let more = loop {
            if self.input.len() == self.input.capacity() || self.input.len() - before >= TURN_BYTES {
                self.read_size = (self.read_size * 2).min(TURN_BYTES);
                break true;
            }
            self.ended = match poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input) {
                Poll::Pending => break false,
                Poll::Ready(Ok(0)) => Some(LinkError::Closed("the server closed the connection".into())),
                Poll::Ready(Ok(_)) => continue,
                Poll::Ready(Err(error)) => Some(error.into()),
            };
            break true;
        };
        self.keep_alive.received(self.input.len() - before);
        self.received_bytes = self.received_bytes.saturating_add(self.input.len() - before);
        Ok(more)
    }

    /// Buffers a ping if one is due, and says whether it did.
    pub fn heartbeat(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        let due = self.keep_alive.poll(cx, listening).map_err(LinkError::Down)? && !self.ping.is_empty();
        if due {
            self.output.extend_from_slice(&self.ping);
        }
        Ok(due)
    }

    /// Returns whether everything has been written.
    pub fn flush(&mut self, cx: &mut Context<'_>) -> Linked<bool> {
        while !self.output.is_empty() {
            let count = match Pin::new(&mut self.stream).poll_write(cx, &self.output) {
                Poll::Pending => return Ok(false),
                Poll::Ready(Ok(count)) => count,
                // The server's last words, which may say why it closed, are still to be read.
                Poll::Ready(Err(_)) if !std::mem::replace(&mut self.write_failed, true) => {
                    cx.waker().wake_by_ref();
                    return Ok(false);
                }
                Poll::Ready(Err(error)) => return Err(error.into()),
            };
            self.keep_alive.sent(count);
            if count == self.output.len() { self.output.clear() } else { self.output.advance(count) }
        }
        Ok(Pin::new(&mut self.stream).poll_flush(cx)?.is_ready())
    }

    /// Writes what is buffered and waits for one frame. Safe to cancel.
    pub async fn receive<T>(&mut self, mut decode: impl FnMut(&mut BytesMut) -> Linked<Option<T>>) -> Linked<T> {
        poll_fn(|cx| {
            let mut more = true;
            loop {
                if let Some(frame) = decode(&mut self.input)? {
                    self.keep_alive.answered();
                    return Poll::Ready(Ok(frame));
                }
                if !more {
                    return Poll::Pending;
                }
                self.heartbeat(cx, true)?;
                self.flush(cx)?;
                more = self.fill(cx)?;
            }
        })
        .await
    }
}
