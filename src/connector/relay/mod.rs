//! A topic-relay server, over `ws://` or in this process.

mod channel;
mod sink;
mod source;

use std::convert::Infallible;

use foldhash::HashSet;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::{
    Board, Capabilities, Connector, Dial, Endpoint, LinkError, Linked, Reading, Scheme, Signal, Sink, Source, Writing,
};
use crate::demand::Knowledge;
use crate::server::Properties;
use crate::server::protocol::{Notice, Request};
use crate::topic::{Naming, Pattern, Selector};
use channel::Channel;

pub(super) struct Relay;

impl Connector for Relay {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
            name: "topic-relay",
            schemes: &[Scheme { name: "ws", port: 80, tls: false }, Scheme { name: "wss", port: 443, tls: true }],
            keys: &[],
            headers: true,
            retains: true,
            topic_properties: true,
            redelivers: None,
            confirms: "the server has applied it",
        }
    }

    fn naming(&self, _: &Endpoint) -> Naming {
        Naming::PLAIN
    }

    fn narrowest(&self, pattern: &Pattern) -> Vec<Pattern> {
        vec![pattern.clone()]
    }

    fn signal(&self, _: &Endpoint) -> Signal {
        Signal { how: "pushed by the server's `watch`".into(), blind_spots: "none" }
    }

    fn source(&self, dial: Dial, _: Reading) -> BoxFuture<'static, Linked<Box<dyn Source>>> {
        source::open(dial).boxed()
    }

    fn sink(&self, dial: Dial, writing: Writing) -> BoxFuture<'static, Linked<Box<dyn Sink>>> {
        sink::open(dial, writing).boxed()
    }

    fn watch<'a>(&self, dial: Dial, board: &'a Board) -> BoxFuture<'a, Linked<Infallible>> {
        watch(dial, board).boxed()
    }
}

async fn watch(dial: Dial, board: &Board) -> Linked<Infallible> {
    let mut channel = Channel::open(&dial, dial.owner(), Properties::default()).await?;
    channel.send(None, Request::Watch(board.branch().into()));
    let mut snapshot = Some(HashSet::default());
    loop {
        for notice in channel.notices().await? {
            let (selector, held) = match notice {
                Notice::Wanted { selector, .. } => (selector, true),
                Notice::Unwanted { selector, .. } => (selector, false),
                Notice::Synced { .. } => {
                    board.replace(snapshot.take().unwrap_or_default());
                    board.know(Knowledge::Complete);
                    continue;
                }
                Notice::Error { failure, .. } => {
                    return Err(LinkError::Refused(format!("cannot watch `{}`: {}", board.branch(), failure.message)));
                }
                _ => continue,
            };
            for pattern in selector.parse::<Selector>().map_err(LinkError::Refused)?.patterns() {
                match &mut snapshot {
                    Some(snapshot) => drop(snapshot.insert(pattern.clone())),
                    None => board.set(pattern, held),
                }
            }
        }
    }
}
