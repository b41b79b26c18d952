//! Opening and closing the store. This is the one place that chooses its source of truth.

use std::sync::Arc;

use super::disk::{Files, Folder, RealFiles};
use super::format::read_keys;
use super::replica::{Replica, S3, Timing};
use super::source::{Setup, Source};
use super::standalone::Standalone;
use super::tenant::TenantStore;
use super::upkeep::Upkeep;
use crate::config::StoreConfig;
use crate::domain::{Result, Tenant, Timestamp, Usage};

#[derive(Clone)]
pub struct Store {
    source: Arc<dyn Source>,
    upkeep: Arc<Upkeep>,
}

/// Locks the folder.
pub(super) fn set_up(config: &StoreConfig, files: Arc<dyn Files>) -> Result<Setup> {
    Ok(Setup {
        folder: Folder::open(&config.dir, files)?,
        keys: config.encryption_key_file.as_deref().map_or(Ok(Vec::new()), read_keys)?,
        config: config.clone(),
        quotas: Vec::new(),
        clock: Arc::new(Timestamp::now),
    })
}

impl Store {
    /// `quotas` bound single tenants' disk use, within the budget of the whole.
    pub fn open(config: &StoreConfig, quotas: Vec<(Tenant, u64)>) -> Result<Self> {
        let bucket = config.remote.as_deref().map(S3::open).transpose()?;
        let setup = Setup { quotas, ..set_up(config, Arc::new(RealFiles))? };
        let source: Arc<dyn Source> = match bucket {
            Some(bucket) => Arc::new(Replica::open(setup, Arc::new(bucket), Timing::default())?),
            None => Arc::new(Standalone::open(setup)?),
        };
        let store = Self::on(source, config);
        store.upkeep.start().map(|()| store)
    }

    /// Without background threads.
    pub(super) fn on(source: Arc<dyn Source>, config: &StoreConfig) -> Self {
        Self { upkeep: Arc::new(Upkeep::new(source.clone(), config.clone())), source }
    }

    pub fn tenant(&self, tenant: &Tenant) -> TenantStore {
        TenantStore::new(self.source.clone(), tenant, self.upkeep.config().into())
    }

    /// Writes what is not on disk yet, then drops the RAM tier.
    pub fn empty_ram(&self) -> Result<()> {
        let _open = self.source.disk().enter()?;
        if let Err(error) = self.source.conversations().flush() {
            tracing::warn!(%error, "state that the disk has no room for is dropped from RAM");
        }
        self.source.cache().clear();
        Ok(())
    }

    /// Writes every head and cached state, and frees the folder. Fails if a head is left behind.
    pub fn close(&self) -> Result<()> {
        self.upkeep.stop();
        self.source.disk().close(|| {
            let flushed = self.source.close();
            self.source.cache().clear();
            flushed.map_err(|error| error.kind.because(format!("a head was not written: {error}")))
        })
    }

    pub fn gauges(&self) -> Usage {
        self.source.cache().usage(None)
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn source(&self) -> &dyn Source {
        &*self.source
    }
}
