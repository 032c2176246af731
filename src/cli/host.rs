//! Everything that a running relay consists of: the store, the embedded server, the services and the admin port.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tracing::{info, warn};

use super::{Outcome, logging};
use crate::admin::{self, Admin, Demo};
use crate::cluster::Membership;
use crate::config::Plan;
use crate::server::{self, Server};
use crate::service::Relay;
use crate::store::Store;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Host {
    pub relay: Arc<Relay>,
    pub server: Option<Server>,
    store: Store,
    tasks: JoinSet<()>,
    listening: Option<Stoppable>,
    membership: Option<Stoppable>,
}

/// A task that has work to finish when it is told to stop.
struct Stoppable(oneshot::Sender<()>, JoinHandle<()>);

impl Stoppable {
    fn spawn<F: Future<Output = ()> + Send + 'static>(task: impl FnOnce(oneshot::Receiver<()>) -> F) -> Self {
        let (stop, asked) = oneshot::channel();
        Self(stop, tokio::spawn(task(asked)))
    }

    async fn stop(self) {
        let _ = (self.0.send(()), self.1.await);
    }
}

pub(super) async fn bind(address: &str, what: &str, key: &str) -> Outcome<TcpListener> {
    TcpListener::bind(address)
        .await
        .map_err(|error| format!("{what} cannot listen on {address}: {error}; choose another address with {key}"))
}

impl Host {
    pub async fn start(
        plan: &Plan,
        topics: Option<TcpListener>,
        admin: Option<TcpListener>,
        demo: Option<Demo>,
    ) -> Outcome<Self> {
        let store = Store::open(&plan.data_directory)?;
        let (mut tasks, mut listening) = (JoinSet::new(), None);
        let server = futures::future::OptionFuture::from(
            plan.embedded.clone().map(|settings| Server::new(settings, store.clone())),
        )
        .await;
        if let Some((server, listener)) = server.clone().zip(topics) {
            let scheme =
                if plan.embedded.as_ref().is_some_and(|settings| settings.tls.is_some()) { "wss" } else { "ws" };
            info!(
                "the embedded server is listening on {scheme}://{}",
                listener.local_addr().map_err(|error| error.to_string())?
            );
            listening = Some(Stoppable::spawn(|asked| server::listen(server, listener, asked)));
        }
        let relay = Relay::start(plan, server.clone(), store.clone()).await?;
        if let Some(listener) = admin {
            info!("the status page is at http://{}", listener.local_addr().map_err(|error| error.to_string())?);
            let admin = Admin {
                relay: relay.clone(),
                id: plan.id.clone(),
                token: plan.admin.clone().and_then(|admin| admin.token),
                demo,
            };
            tasks.spawn(async {
                admin::serve(admin, listener).await.unwrap_or_else(|error| warn!("the admin port has failed: {error}"))
            });
        }
        let maintained = relay.clone();
        tasks.spawn(async move {
            loop {
                tokio::time::sleep(MAINTENANCE_INTERVAL).await;
                maintained.maintain().await;
                logging::turn_window();
            }
        });
        let membership = plan.cluster.as_ref().zip(plan.id.as_ref()).map(|(cluster, id)| {
            let mut membership = Membership::new(relay.clone(), cluster, id);
            Stoppable::spawn(|asked| async move {
                tokio::select! {
                    () = membership.run() => {}
                    _ = asked => membership.leave().await,
                }
            })
        });
        Ok(Self { relay, server, store, tasks, listening, membership })
    }

    pub async fn stop(mut self) {
        self.relay.shut_down().await;
        for task in [self.membership, self.listening].into_iter().flatten() {
            task.stop().await;
        }
        self.tasks.shutdown().await;
        self.store.close().await;
    }
}
