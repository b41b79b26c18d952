//! States at rest, in RAM, on disk and in a bucket. A save that answered survives a crash or a power cut, and
//! no byte leaves without passing its check. `docs/storage.md` gives the format and the reasons.
//!
//! Every call blocks. Locks nest in this order: the gate, a conversation, claims on keys, the
//! evictor, the collector, and then leaves such as the index and the RAM tier.

mod conversation;
mod core;
mod disk;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod held;
mod holding;
mod index;
mod intents;
mod locks;
mod memory;
mod policy;
mod remote;
mod shelf;
#[cfg(test)]
mod tests;
#[cfg(fuzzing)]
mod tests {
    pub mod support;
}
mod upkeep;

use std::sync::Arc;

pub use format::read_keys;
pub use held::{PinnedState, WritePolicy};
pub use policy::naming::{SaveAs, TurnEnd};
pub use shelf::{ConversationSummary, Damaged, Deleted, Page, TenantStore, Turn, Verified};

use self::core::Core;
use self::disk::RealFiles;
use self::remote::{Remote, S3, Timing};
use self::upkeep::Upkeep;
use crate::config::StoreConfig;
use crate::domain::{Result, Tenant, Usage};

#[derive(Clone)]
pub struct Store {
    core: Arc<Core>,
    upkeep: Arc<Upkeep>,
}

impl Store {
    /// `quotas` bound single tenants' disk use, within the budget of the whole.
    pub fn open(config: &StoreConfig, quotas: Vec<(Tenant, u64)>) -> Result<Self> {
        let bucket = config.remote.as_deref().map(S3::open).transpose()?;
        let remote = bucket.map(|bucket| Remote::new(Arc::new(bucket), Timing::default()));
        let core = Core::open(config, quotas, Arc::new(RealFiles), remote)?;
        Ok(Self { upkeep: Arc::new(Upkeep::start(&core)?), core })
    }

    pub fn tenant(&self, tenant: &Tenant) -> TenantStore {
        TenantStore::new(self.core.clone(), tenant)
    }

    /// Writes what is not on disk yet, then drops the RAM tier.
    pub fn empty_ram(&self) -> Result<()> {
        let _open = self.core.enter()?;
        if let Err(error) = self.core.flush() {
            tracing::warn!(%error, "state that the disk has no room for is dropped from RAM");
        }
        self.core.waiting.drop_undue();
        self.core.chores.cancel_promotions();
        self.core.ram.clear();
        Ok(())
    }

    /// Writes every head and cached state, and frees the folder. Fails if a head is left behind.
    pub fn close(&self) -> Result<()> {
        self.upkeep.stop();
        self.core.close()
    }

    pub fn gauges(&self) -> Usage {
        self.core.usage()
    }
}
