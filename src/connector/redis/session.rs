//! One RESP2 connection. Replies are read without copying, and arrays within arrays are flattened.

use std::net::SocketAddr;
use std::ops::Range;

use bytes::{Bytes, BytesMut};

use crate::connector::transport;
use crate::connector::wire::{MAX_FRAME_BYTES, Wire};
use crate::connector::{Dial, LinkError, Linked};

pub(super) const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";

pub(super) enum Reply {
    /// A status, a number or a string.
    One(Bytes),
    Many(Vec<Bytes>),
    Error(String),
}

/// What a node is, as it answers [`Session::ask_role`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Primary,
    /// What is published on it reaches neither its primary nor the other replicas.
    Replica,
    /// Any node passes a message on to all the others.
    ClusterNode,
}

impl Role {
    /// `None` if the server will not say.
    pub fn of(reply: &Reply) -> Option<Self> {
        let Reply::Many(words) = reply else { return None };
        let says = |key: &str, value: &str| words.windows(2).any(|pair| pair[0] == key && pair[1] == value);
        Some(if says("mode", "cluster") {
            Self::ClusterNode
        } else if says("role", "replica") || words.first().is_some_and(|role| role == "slave") {
            Self::Replica
        } else {
            Self::Primary
        })
    }

    pub fn require_primary(role: Option<Self>) -> Linked<()> {
        let remedy = "it is a replica, whose messages do not reach its primary; list the primary in `url`";
        if role == Some(Self::Replica) { Err(LinkError::Down(remedy.into())) } else { Ok(()) }
    }
}

pub(super) struct Session {
    pub wire: Wire,
    pub peer: SocketAddr,
}

impl Session {
    pub async fn open(dial: &Dial) -> Linked<Self> {
        let (stream, peer) = transport::open(dial).await?;
        let mut session = Self { wire: Wire::new(stream, dial), peer };
        let password = dial.password()?;
        let login: Vec<&str> = dial.endpoint.principal.iter().chain(&password).map(String::as_str).collect();
        let greeting = if password.is_some() { [&["AUTH"], &login[..]].concat() } else { vec!["PING"] };
        // The server's text is left out, since it can quote the command's arguments.
        if let Reply::Error(text) = session.call(&greeting).await?
            && (password.is_some() || text.starts_with("NOAUTH"))
        {
            return Err(LinkError::bad_login());
        }
        Ok(session)
    }

    /// The node's role, with the command that gives it. Every user may say `HELLO`, which came with Redis 6.
    pub async fn ask_role(&mut self) -> Linked<(Option<Role>, &'static [&'static str])> {
        for command in [&["HELLO", "2"][..], &["ROLE"]] {
            if let Some(role) = Role::of(&self.call(command).await?) {
                return Ok((Some(role), command));
            }
        }
        Ok((None, &["PING"]))
    }

    pub fn send(&mut self, command: &[impl AsRef<[u8]>]) {
        let mut digits = itoa::Buffer::new();
        self.wire.put(&[b"*", digits.format(command.len()).as_bytes(), b"\r\n"]);
        for word in command.iter().map(AsRef::as_ref) {
            self.wire.put(&[b"$", digits.format(word.len()).as_bytes(), b"\r\n", word, b"\r\n"]);
        }
    }

    pub async fn call(&mut self, command: &[impl AsRef<[u8]>]) -> Linked<Reply> {
        self.send(command);
        self.wire.receive(decode).await
    }
}

fn malformed() -> LinkError {
    LinkError::Down("the server's reply is not RESP; is this a Redis port?".into())
}

/// The first line of the value at `at`: its type, the range of the rest, and where the next line starts.
fn line(input: &[u8], at: usize) -> Option<(u8, Range<usize>, usize)> {
    let end = at + 2 + memchr::memchr(b'\n', input.get(at + 2..)?)?;
    Some((input[at], at + 1..end - 1, end + 1))
}

fn length(digits: &[u8]) -> Linked<Option<usize>> {
    let length = std::str::from_utf8(digits).ok().and_then(|digits| digits.parse::<i64>().ok());
    length
        .filter(|length| *length <= MAX_FRAME_BYTES as i64)
        .map(|length| usize::try_from(length).ok())
        .ok_or_else(malformed)
}

/// The range of the scalar at `at`, and where it ends.
fn scalar(input: &[u8], at: usize) -> Linked<Option<(Range<usize>, usize)>> {
    let Some((kind, text, next)) = line(input, at) else { return Ok(None) };
    Ok(match kind {
        b'+' | b':' | b'-' => Some((text, next)),
        b'$' => match length(&input[text])? {
            Some(length) => (input.len() >= next + length + 2).then_some((next..next + length, next + length + 2)),
            None => Some((0..0, next)),
        },
        _ => return Err(malformed()),
    })
}

pub(super) fn decode(input: &mut BytesMut) -> Linked<Option<Reply>> {
    let Some((kind, text, mut end)) = line(input, 0) else { return Ok(None) };
    if kind != b'*' {
        let Some((range, end)) = scalar(input, 0)? else { return Ok(None) };
        let value = input.split_to(end).freeze().slice(range);
        return Ok(Some(if kind == b'-' {
            Reply::Error(String::from_utf8_lossy(&value).into())
        } else {
            Reply::One(value)
        }));
    }
    let mut ranges = Vec::new();
    let mut left = length(&input[text])?.unwrap_or(0);
    while left > 0 {
        left -= 1;
        if input.get(end) == Some(&b'*') {
            let Some((_, count, next)) = line(input, end) else { return Ok(None) };
            left = left.saturating_add(length(&input[count])?.unwrap_or(0));
            end = next;
        } else {
            let Some((range, next)) = scalar(input, end)? else { return Ok(None) };
            ranges.push(range);
            end = next;
        }
    }
    let whole = input.split_to(end).freeze();
    Ok(Some(Reply::Many(ranges.into_iter().map(|range| whole.slice(range)).collect())))
}

pub fn fuzz_replies(data: &[u8]) {
    let mut input = BytesMut::from(data);
    while let Ok(Some(_)) = decode(&mut input) {}
}
