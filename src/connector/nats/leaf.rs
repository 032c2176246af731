//! Demand on NATS, pushed over a leaf link.

use std::convert::Infallible;

use bytes::Bytes;

use super::frames::Frame;
use super::read_filter;
use super::session::{Session, fatal};
use crate::connector::endpoint::{Holder, Purpose};
use crate::connector::subscription_counts::SubscriptionCounts;
use crate::connector::{Dial, InterestSet, Linked};

/// Joins as a leaf node that subscribes to nothing. The reply to the first ping ends the server's snapshot.
pub async fn watch(dial: Dial, interest: &InterestSet) -> Linked<Infallible> {
    let mut session = Session::greet(&dial, &dial.name(Purpose::Watch), true).await?;
    let mut counts = SubscriptionCounts::<(Bytes, Bytes)>::new(interest);
    loop {
        match session.next().await? {
            Frame::Interest { subject, queue, held: false } => counts.remove(&(subject, queue)),
            Frame::Interest { subject, queue, .. }
                if dial.holder(&String::from_utf8_lossy(&queue)) == Holder::Subscriber =>
            {
                counts.insert((subject, queue), |(subject, _)| read_filter(&String::from_utf8_lossy(subject)));
            }
            Frame::Pong => counts.conclude(None),
            Frame::Error(text) => return Err(fatal(&text)),
            _ => {}
        }
    }
}
