//! The store for what a relay remembers of the servers: copies, sessions and streams. It is opened on first need.

use std::path::PathBuf;

use tokio::sync::OnceCell;
use tracing::warn;

use crate::store::Store;

pub(super) struct RecordStore {
    directory: PathBuf,
    store: OnceCell<Option<Store>>,
}

impl RecordStore {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, store: OnceCell::new() }
    }

    pub async fn get(&self) -> Option<&Store> {
        let directory = self.directory.clone();
        let open = async || {
            let opened = tokio::task::spawn_blocking(move || Store::open_disposable(&directory)).await.ok()?;
            opened.inspect_err(|cause| warn!("no record of copies or sessions is kept: {cause}")).ok()
        };
        self.store.get_or_init(open).await.as_ref()
    }

    pub async fn close(&self) {
        if let Some(Some(store)) = self.store.get() {
            store.close().await;
        }
    }
}
