//! What every part of the store shares, and its life from open to close.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::conversation::Conversations;
use super::disk::{Files, Folder, Marks};
use super::format::{Key, Vault};
use super::index::Index;
use super::intents::Intents;
use super::locks::{Locks, PATIENCE, stalled};
use super::memory::{Buffers, Filter, Ram, Waiting};
use super::policy::eviction::headroom;
use super::remote::Remote;
use super::upkeep::Chores;
use crate::config::StoreConfig;
use crate::domain::{ErrorKind, Result, Tenant, Usage};

pub struct Core {
    pub config: StoreConfig,
    pub quotas: HashMap<Key, u64>,
    pub vault: Vault,
    pub folder: Folder,
    pub index: Index,
    pub remote: Option<Remote>,
    pub marks: Marks,
    pub locks: Arc<Locks>,
    pub intents: Intents,
    pub conversations: Conversations,
    pub waiting: Waiting,
    pub ram: Ram,
    pub filter: Filter,
    pub buffers: Buffers,
    pub chores: Chores,
    /// Bytes promised to writes in progress, by tenant.
    pub reserved: Mutex<HashMap<Key, u64>>,
    pub evicting: Mutex<()>,
    pub collecting: Mutex<()>,
    /// Calls that are using the ballast's room.
    pub ballast_borrowers: AtomicUsize,
    pub damage_found: AtomicU64,
    /// Files that the index does not know may be about, as after a crash.
    pub unswept: AtomicBool,
    /// Whether the store is open. Calls share it; a rebuild and the close take it alone.
    gate: RwLock<bool>,
}

impl Core {
    pub fn open(
        config: &StoreConfig,
        quotas: Vec<(Tenant, u64)>,
        files: Arc<dyn Files>,
        remote: Option<Remote>,
    ) -> Result<Arc<Self>> {
        let folder = Folder::open(&config.dir, files)?;
        folder.make_room_to_start()?;
        let vault = super::disk::open_vault(config, &folder, remote.as_ref())?;
        let core = Self {
            config: config.clone(),
            quotas: quotas.iter().map(|(name, bytes)| (vault.scope(name).tenant, *bytes)).collect(),
            index: Index::open(folder.root(), headroom(config.max_disk_bytes) / 4),
            vault,
            folder,
            remote,
            marks: Marks::default(),
            locks: Arc::default(),
            intents: Intents::default(),
            conversations: Conversations::default(),
            waiting: Waiting::default(),
            ram: Ram::new(config.max_ram_bytes, config.max_warm_conversations),
            filter: Filter::default(),
            buffers: Buffers::default(),
            chores: Chores::default(),
            reserved: Mutex::default(),
            evicting: Mutex::default(),
            collecting: Mutex::default(),
            ballast_borrowers: AtomicUsize::new(0),
            damage_found: AtomicU64::new(0),
            unswept: AtomicBool::new(true),
            gate: RwLock::new(true),
        };
        core.recover()?;
        Ok(Arc::new(core))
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
        Some(open.ok_or_else(stalled)?)
            .filter(|open| **open)
            .ok_or_else(|| ErrorKind::Unavailable.because("the store is closed; try again"))
    }

    pub fn close(&self) -> Result<()> {
        let mut open = self.gate.try_write_for(PATIENCE).ok_or_else(stalled)?;
        if !std::mem::take(&mut *open) {
            return Ok(());
        }
        let repaired = if self.index.is_broken() { self.rebuild() } else { Ok(()) };
        let sent = self.remote.iter().try_for_each(|remote| self.send_unsent(remote));
        let flushed = repaired.and_then(|()| self.flush());
        // With a bucket, the disk is only a cache.
        let flushed = if self.remote.is_some() { sent } else { flushed };
        self.waiting.drop_undue();
        self.conversations.drop_dirty(0);
        self.ram.clear();
        if let Err(error) = self.collect().and_then(|()| self.leave_tidy()) {
            tracing::warn!(%error, "the next start will tidy the snapshot folder");
        }
        self.index.close();
        self.remote.iter().for_each(Remote::close);
        self.folder.unlock();
        flushed.map_err(|error| error.kind.because(format!("a head was not written: {error}")))
    }

    pub fn usage(&self) -> Usage {
        let totals = self.index.totals(None);
        Usage {
            ram_bytes: self.ram.bytes(),
            ram_budget: self.config.max_ram_bytes,
            disk_bytes: totals.bytes as u64 + self.index.file_bytes(),
            disk_budget: self.config.max_disk_bytes,
            pending_bytes: self.ram.loose_bytes(),
            snapshots: totals.snapshots as u64,
            conversations: totals.conversations as u64,
            damage_found: self.damage_found.load(Relaxed),
        }
    }
}
