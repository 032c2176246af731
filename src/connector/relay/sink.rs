//! Publishes with `set` and `remove`. A `ping` confirms what went before it; a failure names its path.

use std::task::Context;

use super::channel::Channel;
use crate::connector::receipts::Receipts;
use crate::connector::{Dial, Link, LinkError, Linked, Refusal, Sink, SinkEvent, Writing};
use crate::server::protocol::{Event, Notice, Request};
use crate::topic::{Address, Message};

const FENCE: u64 = 0;
const LEFTOVERS: u64 = 1;

struct RelaySink {
    channel: Channel,
    receipts: Receipts,
    events: Vec<Event>,
}

pub(super) async fn open(dial: Dial, writing: Writing) -> Linked<Box<dyn Sink>> {
    let mut channel = Channel::open(&dial, dial.owner(), writing.properties).await?;
    if writing.lists_leftovers {
        channel.send(Some(LEFTOVERS), Request::Owned);
    }
    Ok(Box::new(RelaySink { channel, receipts: Receipts::default(), events: Vec::new() }))
}

impl Link for RelaySink {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        self.channel.flush(cx, listening)
    }
}

impl Sink for RelaySink {
    fn has_room(&self) -> bool {
        self.channel.has_room()
    }

    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal> {
        self.channel.publish(address, message).map(|()| self.receipts.wrote_plain())
    }

    fn fence(&mut self) {
        if self.receipts.needs_fence() {
            self.channel.send(Some(FENCE), Request::Ping);
            self.receipts.sent_fence();
        }
    }

    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SinkEvent>) -> Linked<bool> {
        let more = self.channel.read(cx, &mut self.events)?;
        for event in self.events.drain(..) {
            let Event::Notice(notice) = event else { continue };
            match *notice {
                Notice::Ok { id } if id == LEFTOVERS => events.push(SinkEvent::LeftoversListed),
                Notice::Ok { .. } => {
                    self.receipts.fence_answered();
                    self.receipts.report(events);
                }
                Notice::Owned { path, stand_in } => events.push(SinkEvent::Leftover { path, stands_in: stand_in }),
                Notice::Error { failure, .. } => match failure.path {
                    Some(path) => {
                        events.push(SinkEvent::Denied { name: path.to_string().into(), reason: failure.message })
                    }
                    None => return Err(LinkError::Poisoned(failure.message)),
                },
                _ => {}
            }
        }
        Ok(more)
    }
}
