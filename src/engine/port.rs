//! What the engine and a connection say to each other. Every call only buffers, and the driver does the I/O.

use std::sync::Arc;

use bytes::Bytes;

use crate::demand::{Step, Tag};
use crate::topic::{Address, Digest, Filter, Message};

/// How a source gives its current values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Replay {
    /// It has none.
    #[default]
    None,
    /// Only in answer to [`Step::Fetch`]: all of them, before the answer.
    OnRequest,
    /// To a subscription too.
    Complete,
    /// Around the time of the answer, or late, or in part, or only to an exact topic. As on MQTT.
    Lossy(Queue),
}

/// What a server keeps for a client that is behind. Past that it drops messages and answers without a word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queue {
    /// Its length at default settings. The relay's own requests fill well under that.
    pub length: usize,
    /// The setting that lengthens it, in words.
    pub setting: &'static str,
}

impl Queue {
    /// Whether so many messages may have filled it, since other packets take room there too.
    pub(super) fn may_overflow_at(self, messages: usize) -> bool {
        messages * 10 >= self.length * 7
    }
}

/// What the `number` of a source's messages means.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Numbering {
    #[default]
    None,
    /// MQTT's packet identifier, with which some brokers count every message that is meant for the client.
    Packets,
    /// The message's place in a stream, which is the same through whichever subscription it comes.
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SourceCapabilities {
    pub replay: Replay,
    pub numbering: Numbering,
    /// The server still had this service's subscriptions from an earlier connection.
    pub resumed: bool,
    /// How many requests may be unanswered.
    pub max_requests: usize,
}

impl Default for SourceCapabilities {
    fn default() -> Self {
        Self { replay: Replay::None, numbering: Numbering::None, resumed: false, max_requests: 20_000 }
    }
}

pub enum SourceEvent {
    /// A `number` of 0 is none. A source that can tell its replay from news marks it as a restatement.
    Message {
        name: Bytes,
        tag: Tag,
        number: u64,
        message: Message,
    },
    Answered {
        request: u64,
        refusal: Option<String>,
    },
    Probed(u64),
    /// Answers [`SourcePort::witness`]. It is acknowledged as a message is, and has a packet identifier.
    Witness(u64),
}

pub trait SourcePort {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities::default()
    }

    /// Buffers a request, to be answered by a [`SourceEvent::Answered`]. Returns a subscription's tag.
    fn request(&mut self, number: u64, step: &Step) -> Tag;

    /// On a [`Replay::Lossy`] source, asks for a [`SourceEvent::Probed`] that queues behind the messages.
    fn probe(&mut self, _number: u64) {}

    /// Whether any message read so far awaits [`Self::acknowledge`].
    fn awaits_acknowledgement(&self) -> bool {
        false
    }

    /// Acknowledges the first `count` messages of this connection.
    fn acknowledge(&mut self, _count: u64) {}

    /// Asks for a [`SourceEvent::Witness`], whose identifier shows whether the last packets were dropped.
    fn witness(&mut self) {}

    /// Has everything unacknowledged sent again, in order, and keeps the subscriptions. Messages count on from `count`.
    fn rewind(&mut self, _count: u64) {}

    /// Until this ends it takes no requests. Answers, and messages that are not acknowledged, may be lost meanwhile.
    fn is_rewinding(&self) -> bool {
        false
    }

    /// Gives up `count` packets from `first` on, which never came and which the broker may hold against its window.
    fn abandon(&mut self, _first: u16, _count: u16) {}

    /// The subscription, perhaps an earlier run's, that delivered a message on `path` with this tag.
    fn identify(&self, _tag: Tag, _path: &str) -> Option<Filter> {
        None
    }

    /// Every wanted subscription is confirmed, so an earlier run's can go. With `idle`, nothing is wanted or
    /// unacknowledged. Returns whether the link must be closed, forgetting, and made anew to achieve that.
    fn discard_inherited(&mut self, _idle: bool) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SinkCapabilities {
    /// False on a broker that has retained messages switched off.
    pub allows_retain: bool,
    /// False on a broker that takes only messages which it does not confirm.
    pub confirms: bool,
    pub marks_stale: bool,
    /// Set where looking means subscribing.
    pub queue: Option<Queue>,
}

impl Default for SinkCapabilities {
    fn default() -> Self {
        Self { allows_retain: true, confirms: true, marks_stale: false, queue: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    InvalidName,
    TooLarge {
        limit: usize,
    },
    /// Sending it again cannot help.
    Permanent(String),
    /// It may pass, and may be about this message. It uses up a retry.
    Temporary(String),
    /// There is no room for it yet, or for any other.
    Full(String),
    /// The server has discarded it, since nothing there keeps such messages.
    Unrouted,
    /// The part of the server that should take it is away, which says nothing about the message.
    Unavailable(String),
}

/// Why the link to a target has ended.
#[derive(Clone, Copy, Debug)]
pub enum LinkEnd<'a> {
    /// It fell silent or could not be made, or the server gave a reason that is not about a message.
    Outage,
    /// The other end closed it, as some servers do over a message that they will not take.
    HungUp(&'a str),
    /// The server closed it over one of the messages in flight, without saying which.
    Poisoned(&'a str),
}

/// What a target holds on one path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sighting {
    /// This service's copy. A server may not know its digest.
    Ours {
        digest: Option<Digest>,
        stands_in: bool,
    },
    Foreign,
}

/// A request to a target that keeps values. It takes effect in order with the writes.
#[derive(Clone, Debug, PartialEq)]
pub enum Query {
    /// Subscribes, to get a [`SinkEvent::Seen`] for each retained value.
    Look(Filter),
    EndLook(Filter),
    /// Asks for a [`SinkEvent::Probed`], which queues behind what was looked at.
    Probe(u64),
    /// Lists all of this service's topics, unless their [`Digest::checksum`] is this one.
    List {
        checksum: u64,
    },
    /// Says whether the source may have replaced a value unseen. Without a path, that goes for all of them.
    Mark {
        path: Option<Arc<str>>,
        is_stale: bool,
    },
}

/// `Confirmed` and `Refused` account for the written messages, in order.
pub enum SinkEvent {
    Confirmed(u64),
    Refused(Refusal),
    /// The oldest unconfirmed message of this name is refused, though a `Confirmed` will cover it.
    Denied {
        name: Bytes,
        reason: String,
    },
    /// The last message confirmed had no subscriber.
    Unheard,
    Seen(Arc<str>, Sighting),
    Probed(u64),
    /// Ends the answer to [`Query::List`].
    Listed {
        is_unchanged: bool,
    },
}

pub trait SinkPort {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities::default()
    }

    fn has_room(&self) -> bool;

    /// Buffers a message, marked as having crossed this relay.
    fn write(&mut self, address: &Address, message: &Message) -> Result<(), Refusal>;

    /// Asks for word of the written messages that get none by themselves.
    fn fence(&mut self) {}

    fn query(&mut self, _query: Query) {}

    /// Why the server has said that it is not reading.
    fn blocked(&self) -> Option<&str> {
        None
    }
}
