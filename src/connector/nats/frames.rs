//! What a NATS server sends to a client or a leaf, and the header block of a message.

use bytes::{Buf, Bytes, BytesMut};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::headers::{ID_HEADER, STORED_HEADER};
use super::stream::Position;
use crate::connector::wire::MAX_FRAME_BYTES;
use crate::connector::{LinkError, Linked};
use crate::topic::{Meta, VIA_HEADER};

const MAX_LINE_BYTES: usize = 1 << 20;
const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b' ').add(b':');

pub(super) enum Frame {
    Message(Delivery),
    Ping,
    Pong,
    Error(String),
    Info(Bytes),
    /// A leaf link's `LS+` or `LS-`.
    Interest {
        subject: Bytes,
        queue: Bytes,
        held: bool,
    },
    Other,
}

pub(super) struct Delivery {
    pub subject: Bytes,
    pub reply: Bytes,
    pub headers: Bytes,
    pub payload: Bytes,
}

fn malformed(what: &str) -> LinkError {
    LinkError::Down(format!("the server sent {what}; is this a NATS port?"))
}

fn number(digits: &[u8]) -> Option<usize> {
    let digit = |sum: usize, byte: &u8| byte.is_ascii_digit().then(|| sum * 10 + usize::from(byte - b'0'));
    (1..=9).contains(&digits.len()).then(|| digits.iter().try_fold(0, digit))?
}

pub(super) fn decode(input: &mut BytesMut) -> Linked<Option<Frame>> {
    let Some(newline) = memchr::memchr(b'\n', input) else {
        return if input.len() > MAX_LINE_BYTES { Err(malformed("an endless line")) } else { Ok(None) };
    };
    let (line, body) = (input[..newline].strip_suffix(b"\r").unwrap_or(&input[..newline]), newline + 1);
    let (mut spans, mut count, mut start) = ([(0, 0); 6], 0, 0);
    for word in line.split(|byte| *byte == b' ') {
        if !word.is_empty() && count < spans.len() {
            spans[count] = (start, start + word.len());
            count += 1;
        }
        start += word.len() + 1;
    }
    let word = |i: usize| &line[spans[i].0..spans[i].1];
    let copy = |i: usize| Bytes::copy_from_slice(word(i));
    let frame = match word(0) {
        op @ (b"MSG" | b"HMSG") => {
            // After the subject and the subscription come an optional reply subject, then one size or two.
            let sizes = op.len() - 2;
            let read = || {
                let has_reply = count.checked_sub(3 + sizes).filter(|extra| *extra <= 1)? == 1;
                let (total, headers) =
                    (number(word(count - 1))?, if sizes == 2 { number(word(count - 2))? } else { 0 });
                (headers <= total && total <= MAX_FRAME_BYTES).then_some((has_reply, total, headers))
            };
            let (has_reply, total, headers) = read().ok_or_else(|| malformed("a malformed message"))?;
            if input.len() < body + total + 2 {
                return Ok(None);
            }
            let mut frame = input.split_to(body + total + 2).freeze();
            let slice = |(start, end): (usize, usize)| frame.slice(start..end);
            let (subject, reply) = (slice(spans[1]), if has_reply { slice(spans[3]) } else { Bytes::new() });
            let header_block = if headers > 0 { slice((body, body + headers)) } else { Bytes::new() };
            frame.truncate(body + total);
            frame.advance(body + headers);
            return Ok(Some(Frame::Message(Delivery { subject, reply, headers: header_block, payload: frame })));
        }
        b"PING" => Frame::Ping,
        b"PONG" => Frame::Pong,
        b"-ERR" => Frame::Error(String::from_utf8_lossy(&line[spans[0].1..]).trim().trim_matches('\'').into()),
        b"INFO" => Frame::Info(Bytes::copy_from_slice(&line[spans[0].1..])),
        op @ (b"LS+" | b"LS-") if count > 1 => {
            Frame::Interest { subject: copy(1), queue: copy(2), held: op == b"LS+" && word(3) != b"0" }
        }
        b"+OK" | b"" => Frame::Other,
        _ => return Err(malformed("an unknown operation")),
    };
    input.advance(body);
    Ok(Some(frame))
}

impl Delivery {
    /// The server's own word in place of a reply, such as `503` when nobody listens for a request.
    pub fn status(&self) -> Option<String> {
        let first = self.headers.strip_prefix(b"NATS/1.0 ")?.split(|byte| *byte == b'\r').next()?;
        Some(String::from_utf8_lossy(first).into())
    }

    pub fn meta(&self) -> Meta {
        let block = String::from_utf8_lossy(&self.headers);
        let headers = block.lines().skip(1).filter_map(|line| line.split_once(':'));
        // A publisher's conditions on its own stream would only make another stream refuse the copy.
        let headers = headers.filter(|(name, _)| !name.starts_with("Nats-Expected-"));
        let mut meta =
            Meta::from_headers(headers.map(|(name, value)| (name.into(), value.trim_start_matches(' ').into())));
        if meta.headers.iter().any(|(name, _)| name == ID_HEADER)
            && let Some(position) = Position::of(self)
        {
            meta.headers.retain(|(name, _)| name != STORED_HEADER);
            meta.headers.push((STORED_HEADER.into(), position.stored_at_nanos.to_string()));
        }
        meta
    }

    /// As the server counts it against a pull's limit.
    pub fn size(&self) -> u64 {
        (self.subject.len() + self.reply.len() + self.headers.len() + self.payload.len()) as u64
    }
}

/// Empty if there is nothing to carry. Characters that would end a name or a line are percent-encoded.
pub(super) fn header_block(meta: &Meta, mark: &str) -> Vec<u8> {
    let via = Some((VIA_HEADER.to_owned(), meta.via_after(mark))).filter(|(_, marks)| !marks.is_empty());
    let mut block = String::new();
    for (name, value) in meta.to_headers().into_iter().chain(via).filter(|(name, _)| !name.is_empty()) {
        block.extend(percent_encode(name.as_bytes(), NOT_IN_NAMES));
        block.extend([": ", &value.replace('\r', "%0D").replace('\n', "%0A"), "\r\n"]);
    }
    if block.is_empty() { Vec::new() } else { format!("NATS/1.0\r\n{block}\r\n").into() }
}

pub fn fuzz_frames(data: &[u8]) {
    let mut input = BytesMut::from(data);
    while let Ok(Some(frame)) = decode(&mut input) {
        match frame {
            Frame::Message(delivery) => drop((delivery.status(), header_block(&delivery.meta(), "m"))),
            Frame::Interest { subject, .. } => drop(super::read_filter(&String::from_utf8_lossy(&subject))),
            _ => {}
        }
    }
}
