//! A JetStream stream as a source: all of it through the service's own consumer, its current values, or both.

use std::task::Context;

use super::frames::{Delivery, Frame};
use super::session::{Session, fatal};
use super::source::event;
use super::stream::{Consumer, Position, spare_work_queue, stream_info, unreadable};
use super::values::ValueStream;
use crate::connector::endpoint::Purpose;
use crate::connector::transport::in_time;
use crate::connector::{Dial, Link, LinkError, Linked, Reading, Source};
use crate::demand::{Step, Tag};
use crate::engine::{Numbering, Replay, SourceCapabilities, SourceEvent, SourcePort};

/// Each is a consumer for the server to set up.
const MAX_REQUESTS: usize = 64;

struct StreamSource {
    session: Session,
    /// `None` on demand.
    consumer: Option<Consumer>,
    values: Option<ValueStream>,
    /// The stream's last message when the connection began, or 0 if it had none.
    last_message: u64,
    /// Requests that need nothing of the server.
    answers: Vec<u64>,
    /// For each message passed on and not yet acknowledged: whether it is the consumer's.
    passed_on: std::collections::VecDeque<bool>,
    acknowledged: u64,
}

pub(super) async fn open(dial: Dial, reading: Reading) -> Linked<Box<dyn Source>> {
    let (name, stream) = (dial.name(Purpose::Source), reading.stream().unwrap_or_default());
    let mut session = Session::open_for_requests(&dial, &name).await?;
    let info = match in_time(&dial, stream_info(&mut session, stream)).await? {
        // A user who may read the stream but not ask about it gets its messages as events.
        Err(LinkError::Refused(cause)) if matches!(reading, Reading::Stream(_, None)) => {
            tracing::warn!(
                "stream `{stream}` is read as events, since it may not be asked whether it holds values: {cause}"
            );
            serde_json::Value::Null
        }
        info => info?,
    };
    let values = ValueStream::new(&dial, stream, &info);
    let consumer = match &reading {
        Reading::Stream(_, selector) => {
            selector.iter().try_for_each(|selector| spare_work_queue(&info, stream, selector))?;
            Some(Consumer::open(&dial, &mut session, stream, &name).await?)
        }
        _ if values.is_some() => None,
        _ => {
            let cause = "only a bucket, or a stream with `max_msgs_per_subject`, can be read on demand; remove `onDemandPublication`";
            return Err(unreadable(stream, cause));
        }
    };
    let state = &info["state"];
    let last_message = state["last_seq"].as_u64().filter(|_| state["messages"] != 0).unwrap_or(0);
    let (answers, passed_on) = Default::default();
    Ok(Box::new(StreamSource { session, consumer, values, last_message, answers, passed_on, acknowledged: 0 }))
}

impl StreamSource {
    fn accept(&mut self, delivery: Delivery, events: &mut Vec<SourceEvent>) -> Linked<()> {
        let Self { session, consumer, values, passed_on, .. } = self;
        let (before, passed) = (events.len(), consumer.as_ref().map_or(u64::MAX, |consumer| consumer.passed));
        if let Some(values) = values
            && values.accept(session, &delivery, passed, events)?
        {
            let messages = events[before..].iter().filter(|event| matches!(event, SourceEvent::Message { .. }));
            passed_on.extend(messages.filter(|_| consumer.is_some()).map(|_| false));
            return Ok(());
        }
        let Some(consumer) = consumer else { return Ok(()) };
        let mut is_caught_up =
            delivery.reply.is_empty() && delivery.status().is_some_and(|status| status.starts_with("408"));
        consumer.accept(session, delivery, |delivery| {
            passed_on.push_back(true);
            events.push(match values.as_ref().and_then(|values| Some((values, Position::of(&delivery)?))) {
                Some((values, position)) => {
                    is_caught_up = position.pending == 0 && position.message >= self.last_message;
                    let message = values.message(&delivery, &position);
                    SourceEvent::Message { name: delivery.subject.clone(), tag: 0, number: position.message, message }
                }
                None => event(delivery),
            });
        })?;
        if let Some(values) = values {
            values.answer_deferred(if is_caught_up { u64::MAX } else { consumer.passed }, events);
        }
        Ok(())
    }
}

impl Link for StreamSource {
    fn flush(&mut self, cx: &mut Context<'_>, listening: bool) -> Linked<bool> {
        if self.session.wire.heartbeat(cx, listening)? && listening {
            if let Some(consumer) = &mut self.consumer {
                consumer.renew(&mut self.session);
            }
            if let Some(values) = &mut self.values {
                values.check(&mut self.session, self.consumer.is_some())?;
            }
        }
        if listening && !self.answers.is_empty() {
            cx.waker().wake_by_ref();
        }
        self.session.wire.flush(cx)
    }

    fn close(&mut self, forget: bool) {
        if let Some(values) = &mut self.values {
            values.close(&mut self.session);
        }
        if let Some(consumer) = self.consumer.as_ref().filter(|_| forget) {
            consumer.delete(&mut self.session);
        }
    }
}

impl Source for StreamSource {
    fn read(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent>) -> Linked<bool> {
        events.extend(self.answers.drain(..).map(|request| SourceEvent::Answered { request, refusal: None }));
        let more = self.session.wire.fill(cx)?;
        while let Some(frame) = self.session.buffered()? {
            match frame {
                Frame::Message(delivery) => self.accept(delivery, events)?,
                Frame::Error(text) => return Err(fatal(&text)),
                _ => {}
            }
        }
        if let Some((values, consumer)) = self.values.as_mut().zip(self.consumer.as_ref()) {
            values.answer_deferred(consumer.passed, events);
        }
        Ok(more)
    }
}

impl SourcePort for StreamSource {
    fn capabilities(&self) -> SourceCapabilities {
        let (replay, numbering) = match (&self.values, &self.consumer) {
            (None, _) => (Replay::None, Numbering::None),
            (Some(_), Some(_)) => (Replay::OnRequest, Numbering::Stream),
            (Some(_), None) => (Replay::Complete, Numbering::Stream),
        };
        let max_requests =
            self.values.as_ref().map_or(MAX_REQUESTS, |values| MAX_REQUESTS.min(values.window() as usize));
        SourceCapabilities { replay, numbering, resumed: false, max_requests }
    }

    /// Beside the service's own consumer, a subscription is only the service's filter.
    fn request(&mut self, number: u64, step: &Step) -> Tag {
        let brings_all = |consumer: &Consumer| consumer.is_from_start && consumer.passed < self.last_message;
        let is_under_way = match (step, &mut self.values) {
            (Step::Fetch(_), Some(values))
                if step.replays_wildcard() && self.consumer.as_ref().is_some_and(brings_all) =>
            {
                values.defer(number, self.last_message);
                true
            }
            (Step::Fetch(pattern), Some(values)) => values.watch(&mut self.session, number, pattern, false),
            (Step::Subscribe(pattern), Some(values)) if self.consumer.is_none() => {
                values.watch(&mut self.session, number, pattern, true)
            }
            (Step::Unsubscribe(pattern), Some(values)) => {
                values.unwatch(&mut self.session, pattern);
                false
            }
            _ => false,
        };
        self.answers.extend((!is_under_way).then_some(number));
        0
    }

    fn awaits_acknowledgement(&self) -> bool {
        !self.passed_on.is_empty()
    }

    fn acknowledge(&mut self, count: u64) {
        let Some(consumer) = &mut self.consumer else { return };
        let newly = (count.saturating_sub(self.acknowledged) as usize).min(self.passed_on.len());
        self.acknowledged += newly as u64;
        consumer.acknowledge(&mut self.session, self.passed_on.drain(..newly).filter(|is_its_own| *is_its_own).count());
    }
}
