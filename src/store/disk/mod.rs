//! The disk tier. Objects are synced before the ledger that names them is renamed into place, and
//! the index follows; so after any crash the ledgers tell the truth and the index can catch up.

mod ballast;
mod budgets;
mod buffers;
mod collect;
mod commit;
mod evict;
mod files;
mod filter;
mod folder;
mod identity;
mod index;
mod read;
mod recover;
mod room;
mod search;
mod strays;
mod sweep;
mod write;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

pub use commit::{Commit, Committed, Failure, LedgerChange};
pub use files::{Files, RealFiles};
pub use folder::{Area, Folder, failed};
pub use index::Presence;
pub use read::FoundLedger;
pub use write::Purpose;

use self::ballast::Ballast;
use self::budgets::Budgets;
use self::buffers::Buffers;
use self::filter::Filter;
use self::index::Index;
use self::strays::Strays;
use super::eviction::{Guarantee, headroom};
use super::format::{Key, Vault};
use super::locks::{PATIENCE, closed, stalled};
use super::state::InUse;
use crate::domain::{Clock, Result, Tenant, Timestamp, Usage};

pub struct Disk {
    folder: Folder,
    vault: Vault,
    index: Index,
    /// Ledgers that may differ from the index. While there is one, no object is written or removed.
    suspects: Mutex<HashSet<Key>>,
    /// Ledgers whose file a failed delete took. The index's copy stands in, and nothing is damaged.
    half_deleted: Mutex<HashSet<Key>>,
    filter: Filter,
    buffers: Buffers,
    budgets: Budgets,
    ballast: Ballast,
    guarantee: Guarantee,
    relies_on_page_cache: bool,
    in_use: InUse,
    clock: Clock,
    /// Told of each object that is removed, so that nothing in RAM outlives its file.
    on_remove: Box<dyn Fn(Key) + Send + Sync>,
    /// The latest uses of states, which the index has yet to record.
    uses: Mutex<HashMap<Key, Timestamp>>,
    latest_use: AtomicI64,
    evicting: Mutex<()>,
    collecting: Mutex<()>,
    damage_found: AtomicU64,
    strays: Strays,
    /// Whether the store is open. Calls share it; a rebuild and the close take it alone.
    gate: RwLock<bool>,
}

pub struct DiskSettings {
    pub budget: u64,
    /// Bounds on single tenants' use, within the budget of the whole.
    pub quotas: Vec<(Tenant, u64)>,
    pub guarantee: Guarantee,
    /// No RAM tier keeps a copy of what is written.
    pub relies_on_page_cache: bool,
    pub clock: Clock,
}

impl Disk {
    /// Recovers from whatever ended the folder's last use.
    pub fn open(
        folder: Folder,
        vault: Vault,
        DiskSettings { budget, quotas, guarantee, relies_on_page_cache, clock }: DiskSettings,
        on_remove: impl Fn(Key) + Send + Sync + 'static,
    ) -> Result<Self> {
        let quotas = quotas.iter().map(|(name, bytes)| (vault.scope(name).tenant, *bytes));
        let disk = Self {
            budgets: Budgets::new(budget, quotas.collect()),
            ballast: Ballast::new(headroom(budget) / 4),
            index: Index::open(folder.root(), headroom(budget) / 4, guarantee),
            folder,
            vault,
            suspects: Mutex::default(),
            half_deleted: Mutex::default(),
            filter: Filter::default(),
            buffers: Buffers::default(),
            guarantee,
            relies_on_page_cache,
            in_use: InUse::default(),
            clock,
            on_remove: Box::new(on_remove),
            uses: Mutex::default(),
            latest_use: AtomicI64::new(0),
            evicting: Mutex::default(),
            collecting: Mutex::default(),
            damage_found: AtomicU64::new(0),
            strays: Strays::possible(),
            gate: RwLock::new(true),
        };
        disk.recover().map(|()| disk)
    }

    /// Starts a call, which must not start another. A damaged index is rebuilt first.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, bool>> {
        if self.index.is_broken() {
            let open = self.gate.try_write_for(PATIENCE).ok_or_else(stalled)?;
            if *open && self.index.is_broken() {
                self.rebuild()?;
            }
        }
        let open = self.gate.try_read().or_else(|| self.gate.try_read_for(PATIENCE));
        Some(open.ok_or_else(stalled)?).filter(|open| **open).ok_or_else(closed)
    }

    /// Waits for the calls in progress, runs `flush` alone, and frees the folder.
    pub fn close(&self, flush: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut open = self.gate.try_write_for(PATIENCE).ok_or_else(stalled)?;
        if !std::mem::take(&mut *open) {
            return Ok(());
        }
        if self.index.is_broken()
            && let Err(error) = self.rebuild()
        {
            tracing::warn!(%error, "the next start will rebuild the index");
        }
        let flushed = flush();
        if let Err(error) = self.collect().and_then(|()| self.leave_tidy()) {
            tracing::warn!(%error, "the next start will tidy the snapshot folder");
        }
        self.release();
        flushed
    }

    /// Lets go of the folder, and writes nothing more.
    pub fn release(&self) {
        self.index.close();
        self.folder.unlock();
    }

    /// For questions. Only the disk changes its index.
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn vault(&self) -> &Vault {
        &self.vault
    }

    pub fn guarantee(&self) -> Guarantee {
        self.guarantee
    }

    pub fn in_use(&self) -> &InUse {
        &self.in_use
    }

    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// The disk's part of one tenant's usage, or of the whole store's.
    pub fn usage(&self, tenant: Option<Key>) -> Usage {
        let totals = self.index.totals(tenant);
        Usage {
            disk_bytes: totals.bytes as u64 + tenant.map_or(self.index.file_bytes(), |_| 0),
            disk_budget: self.budgets.limit(tenant),
            snapshots: totals.snapshots as u64,
            conversations: totals.conversations as u64,
            damage_found: self.damage_found.load(Relaxed),
            ..Usage::default()
        }
    }
}
