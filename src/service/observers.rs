//! One demand watcher for each server, however many services publish there.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;

use dashmap::DashMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::JoinHandle;

use super::Link;
use crate::connector::{Board, Dial, Endpoint, Linked};

type Watching = BoxFuture<'static, Linked<Infallible>>;

/// By server and, where demand depends on who asks, by target and branch.
#[derive(Default)]
pub(super) struct Observers(DashMap<(Arc<Endpoint>, String, String), Weak<Observer>>);

/// Watches for as long as somebody holds it.
pub(super) struct Observer {
    pub board: Arc<Board>,
    task: JoinHandle<()>,
}

impl Observers {
    pub fn observe(&self, mut dial: Dial, mut branch: String) -> Arc<Observer> {
        if !dial.endpoint.kind.capabilities().topic_properties {
            (dial.user, branch) = ("demand".into(), String::new());
        }
        self.0.retain(|_, observer| observer.strong_count() > 0);
        let mut slot = self.0.entry((dial.endpoint.clone(), dial.user.clone(), branch.clone())).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let board = Arc::new(Board::new(branch));
            let observer = Arc::new(Observer { task: tokio::spawn(watch(dial, board.clone())), board });
            *slot = Arc::downgrade(&observer);
            observer
        })
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A watcher counts as connected from its first report.
fn connect(dial: Dial, board: Arc<Board>) -> BoxFuture<'static, Linked<Watching>> {
    let watched = board.clone();
    let mut watching = async move { dial.endpoint.kind.connector().watch(dial, &watched).await }.boxed();
    async move {
        poll_fn(|cx| match watching.poll_unpin(cx) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
            Poll::Pending if board.is_working() => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        Ok(watching)
    }
    .boxed()
}

async fn watch(dial: Dial, board: Arc<Board>) {
    let mut link = Link::new(dial, "demand watcher on");
    poll_fn(|cx| {
        if let Poll::Ready(Err(error)) = link.poll(cx, |dial| connect(dial, board.clone())) {
            board.fail(error);
        }
        if let Some(Poll::Ready(Err(error))) = link.get_mut().map(|watching| watching.poll_unpin(cx)) {
            board.fail(error.clone());
            link.fail(cx, error);
        }
        Poll::<()>::Pending
    })
    .await;
}
