//! The server's store, which stands above any worker.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::config::StoreConfig;
use crate::domain::{Result, Tenant, Usage};
use crate::service::{blocking, no_store};
use crate::store::{Store, TenantStore};

/// Empty until the site is bound, because a pod is captured without a store, and for good if
/// persistence is off.
#[derive(Clone, Default)]
pub struct Storage(Arc<RwLock<Option<Store>>>);

impl Storage {
    /// Gives what the store holds.
    pub async fn open(&self, config: StoreConfig, quotas: Vec<(Tenant, u64)>) -> Result<Usage> {
        let store = blocking(move || Store::open(&config, quotas)).await?;
        Ok(self.0.write().insert(store).gauges())
    }

    pub fn of(&self, tenant: &Tenant) -> Result<TenantStore> {
        Ok(self.0.read().as_ref().ok_or_else(no_store)?.tenant(tenant))
    }

    pub(super) fn usage(&self) -> Usage {
        self.0.read().as_ref().map(Store::gauges).unwrap_or_default()
    }

    pub(super) async fn empty_ram(&self) -> Result<()> {
        let store = self.0.read().clone();
        blocking(move || store.map_or(Ok(()), |store| store.empty_ram())).await
    }

    /// Fails if any conversation's head could not be written.
    pub(super) async fn close(&self) -> Result<()> {
        let store = self.0.write().take();
        blocking(move || store.map_or(Ok(()), |store| store.close())).await
    }
}
