//! Publishes in a pipeline. Each command has one reply, in order.
//!
//! A primary can become a replica without a word, so a message is confirmed only once the node has since given its role.

use std::collections::VecDeque;
use std::task::Context;

use super::session::{Reply, Role, Session, decode};
use crate::connector::{Dial, Link, LinkError, Linked, Sink};
use crate::engine::{Refusal, SinkEvent, SinkPort};
use crate::topic::{Address, Message};

/// A Sentinel takes whatever comes on this for another Sentinel's word, and may make its primary a replica.
const SENTINEL_CHANNEL: &str = "__sentinel__:hello";

struct RedisSink {
    session: Session,
    role_command: &'static [&'static str],
    sent: u64,
    answered: u64,
    /// The positions of the questions about the role among the commands.
    fences: VecDeque<u64>,
    is_fenced: bool,
    /// The answers since the last of those.
    answers: Vec<SinkEvent>,
}

pub(super) async fn open(dial: Dial) -> Linked<Box<dyn Sink>> {
    let mut session = Session::open(&dial).await?;
    let (role, role_command) = session.ask_role().await?;
    Role::require_primary(role)?;
    session.send(role_command);
    session.wire.ping = session.wire.output.split().into();
    let (fences, answers) = Default::default();
    Ok(Box::new(RedisSink { session, role_command, sent: 0, answered: 0, fences, is_fenced: true, answers }))
}

impl RedisSink {
    fn sent_fence(&mut self) {
        self.fences.push_back(self.sent);
        self.sent += 1;
        self.is_fenced = true;
    }

    fn take_answer(&mut self, reply: Reply) -> Linked<()> {
        let answer = match (reply, self.answers.last_mut()) {
            (Reply::Error(text), _) if text.starts_with("NOPERM") => SinkEvent::Refused(Refusal::Permanent(text)),
            (Reply::Error(text), _) if text.contains("Protocol error") => return Err(LinkError::Poisoned(text)),
            // `LOADING`, `CLUSTERDOWN` and their like are outages, which use up no retries.
            (Reply::Error(text), _) if !text.starts_with("ERR") => return Err(LinkError::Down(text)),
            (Reply::Error(text), _) => SinkEvent::Refused(Refusal::Temporary(text)),
            (_, Some(SinkEvent::Confirmed(count))) => {
                *count += 1;
                return Ok(());
            }
            _ => SinkEvent::Confirmed(1),
        };
        self.answers.push(answer);
        Ok(())
    }
}

impl Link for RedisSink {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if self.session.wire.heartbeat(cx, listening)? {
            self.sent_fence();
        }
        self.session.wire.flush(cx)
    }
}

impl Sink for RedisSink {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let more = self.session.wire.fill(cx)?;
        while let Some(reply) = decode(&mut self.session.wire.input)? {
            self.session.wire.keep_alive.answered();
            self.answered += 1;
            if self.fences.pop_front_if(|position| *position < self.answered).is_some() {
                Role::require_primary(Role::of(&reply))?;
                events.append(&mut self.answers);
            } else {
                self.take_answer(reply)?;
            }
        }
        Ok(more)
    }
}

impl SinkPort for RedisSink {
    fn has_room(&self) -> bool {
        self.session.wire.has_room()
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        if address.name == SENTINEL_CHANNEL {
            return Err(Refusal::Permanent("Sentinel would obey it; map it to another channel".into()));
        }
        self.session.send(&[b"PUBLISH", &address.name[..], &message.payload]);
        self.sent += 1;
        self.is_fenced = false;
        Ok(())
    }

    fn fence(&mut self) {
        if !self.is_fenced {
            self.session.send(self.role_command);
            self.sent_fence();
        }
    }
}
