//! The RAM tier and the write queue, in front of the disk. A new state is found here from the
//! moment that it is put, and leaves the queue only once the disk's index has it.

mod deferred;
mod deleting;
mod holding;
mod queue;
mod ram;
mod reading;
mod resting;
mod writing;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::deferred::Deferred;
pub use self::deleting::{Ancestors, Whose};
pub use self::holding::HeldPieces;
use self::queue::WriteQueue;
use self::ram::Ram;
pub use self::ram::User;
pub use self::reading::{Deliver, Lacking};
use super::disk::{Disk, DiskSettings, Folder, Presence, Purpose};
use super::eviction::volatile_allowance;
use super::format::{Key, Scope, Vault};
use super::locks::Signal;
use super::state::{Life, PinnedState, Text};
use crate::config::StoreConfig;
use crate::domain::{Holding, OwnerKind, Piece, Result, StateId, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WritePolicy {
    /// Nobody finds it, and it goes with its last pin.
    Never,
    /// It stays in RAM while there is room.
    RamOnly,
    /// For a probe, which is not worth a write.
    IfNamed,
    /// Shortly after the reply.
    Behind,
}

pub struct Cache {
    disk: Disk,
    ram: Arc<Ram>,
    queue: WriteQueue,
    deferred: Arc<Deferred>,
    /// Locked while a state is written behind.
    writing: Mutex<()>,
    /// Pieces to bring from the disk into RAM.
    promotions: Mutex<VecDeque<(Vec<Key>, User)>>,
    has_promotions: Signal,
    has_writes: Signal,
}

impl Cache {
    pub fn open(
        config: &StoreConfig,
        folder: Folder,
        vault: Vault,
        settings: DiskSettings,
    ) -> Result<Self> {
        let ram = Arc::new(Ram::new(config.max_ram_bytes, config.max_warm_conversations));
        let deferred = Arc::new(Deferred::default());
        let (copies, spares) = (ram.clone(), deferred.clone());
        let disk = Disk::open(folder, vault, settings, move |key| {
            copies.forget(key);
            spares.remove(key);
        })?;
        let (queue, writing, promotions, has_promotions, has_writes) = Default::default();
        Ok(Self { disk, ram, queue, deferred, writing, promotions, has_promotions, has_writes })
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn has_promotions(&self) -> &Signal {
        &self.has_promotions
    }

    pub fn has_writes(&self) -> &Signal {
        &self.has_writes
    }

    /// Takes a state in. Its pieces that are not in `fresh` belong to a state that the caller pins.
    pub fn put(&self, pinned: PinnedState, fresh: Vec<Piece>, life: Life) -> PinnedState {
        let scope = pinned.scope();
        self.disk.in_use().note_made(&pinned);
        if life == Life::Deleted {
            pinned.set_life(life);
        }
        let mut fresh: HashMap<_, _> =
            fresh.into_iter().map(|it| (scope.piece(it.reference().id), it)).collect();
        let dirty = pinned.piece_keys().iter().filter_map(|&key| match fresh.remove(&key) {
            Some(piece) => Some((key, self.ram.add_dirty(scope.tenant, key, piece.into_bytes()))),
            None => Some((key, self.ram.dirty(key)?)),
        });
        *pinned.dirty() = dirty.collect();
        let _spares = Vec::from_iter(pinned.spare_keys().iter().filter_map(|&key| {
            Some(self.ram.add_dirty(scope.tenant, key, fresh.remove(&key)?.into_bytes()))
        }));
        if let Err(error) = self.gather_spares(&pinned) {
            tracing::debug!(%error, "a new state does without its earlier checkpoints");
        }
        // One that could not stay must not push the others out first.
        if life != Life::Volatile || pinned.unwritten_bytes() < self.volatile_allowance() {
            self.enqueue(&pinned, life);
        }
        pinned
    }

    pub fn volatile_allowance(&self) -> u64 {
        volatile_allowance(self.ram.budget())
    }

    /// Adds a piece that came from elsewhere to a state. `enqueue` then has it written.
    pub fn add_piece(&self, state: &PinnedState, key: Key, bytes: Vec<u8>) {
        let piece = self.ram.add_dirty(state.scope().tenant, key, bytes);
        state.dirty().insert(key, piece);
    }

    /// Makes a state findable. It waits for the disk only if RAM is full.
    pub fn enqueue(&self, state: &PinnedState, life: Life) {
        if !state.is_text_only() {
            self.disk.in_use().replace(state);
            self.queue.add(state, life);
            self.make_room();
        }
        if life == Life::Queued {
            self.has_writes.set(true);
        }
    }

    /// A state of which this replica has at least the text.
    pub fn pin(&self, scope: &Scope, id: StateId) -> Result<Option<PinnedState>> {
        let (disk, key) = (&self.disk, scope.state(id));
        disk.note_use(key);
        if let Some(pinned) = disk.in_use().get(key) {
            return Ok(Some(pinned));
        }
        // In this order: a delete or an eviction that the second look at the index misses
        // finds the state's life and its pins in place.
        let life = disk.in_use().life(key);
        if disk.index().state(key)?.is_none_or(|row| row.presence == Presence::Absent) {
            return Ok(None);
        }
        let from_disk = || Text::read(key, &|key| disk.read_text(key));
        let text = disk.in_use().text(key).map_or_else(from_disk, |made| Ok(Text::made(made)));
        let read =
            text.map(|text| PinnedState::new(*scope, text, life, Some(disk.in_use().files())));
        let Some(row) = disk.index().state(key)? else { return Ok(None) };
        Ok(Some(if row.is_whole() { self.share(read?)? } else { read?.text_only() }))
    }

    /// Gives the pin that others share already, or else lets them share this new one.
    pub fn share(&self, state: PinnedState) -> Result<PinnedState> {
        self.gather_spares(&state).map(|()| self.disk.in_use().share(state))
    }

    /// The states that were stored under a prefix, newest first.
    pub fn find(&self, scope: &Scope, prefix: Key, limit: usize) -> Result<Vec<StateId>> {
        let mut found = self.queue.find(prefix);
        let stored = self.disk.find(scope, prefix, limit)?;
        found.extend(Vec::from_iter(stored.into_iter().filter(|id| !found.contains(id))));
        found.truncate(limit);
        Ok(found)
    }

    /// The states that only RAM has, each with how long it has been there.
    pub fn unwritten(&self) -> Vec<(PinnedState, Duration)> {
        self.queue.all()
    }

    /// A state's pieces that are not in RAM. Nothing, if this replica does not have it to its end.
    pub fn pieces_outside_ram(&self, state: Key) -> Result<Option<Vec<Key>>> {
        let index = self.disk.index();
        let (mut pieces, spare_end) = match self.queue.get(state) {
            Some(queued) => (queued.piece_keys().to_vec(), queued.spare_end_key()),
            None => match index.files(state)? {
                Some((row, [_, pieces])) if row.is_whole() => (pieces, row.lacking_end),
                _ => return Ok(None),
            },
        };
        if let Some(end) = spare_end.filter(|&end| self.ram.peek(end).is_none()) {
            if index.bytes(end)?.is_none() {
                return Ok(None);
            }
            pieces.push(end);
        }
        pieces.retain(|&key| self.ram.peek(key).is_none());
        Ok(Some(pieces))
    }

    /// One tenant's, or the whole store's.
    pub fn usage(&self, tenant: Option<Key>) -> Usage {
        let whole = || (self.ram.bytes(), self.pending_bytes());
        let (ram_bytes, pending_bytes) = tenant.map_or_else(whole, |it| self.ram.share_of(it));
        // Spare checkpoints do not wait for the disk.
        let pending_bytes = pending_bytes.saturating_sub(self.deferred.bytes(tenant));
        Usage { ram_bytes, pending_bytes, ram_budget: self.ram.budget(), ..self.disk.usage(tenant) }
    }

    /// A tenant's states, by the kind of their owner.
    pub fn holdings(&self, tenant: Key) -> Result<HashMap<OwnerKind, Holding>> {
        let mut holdings = self.disk.index().holdings(tenant)?;
        for (state, _) in self.queue.all() {
            if state.scope().tenant == tenant && self.disk.index().state(state.key())?.is_none() {
                let holding = holdings.entry(state.owner.kind()).or_default();
                holding.states += 1;
                holding.size_bytes += state.size_bytes();
            }
        }
        Ok(holdings)
    }

    /// What these states take, with all that they share.
    pub fn usage_of(&self, tenant: Key, states: impl Iterator<Item = Key>) -> Result<Usage> {
        let mut objects = HashSet::new();
        let mut spares = HashSet::new();
        for key in states {
            objects.extend(self.queue.get(key).iter().flat_map(|it| it.piece_keys()).copied());
            objects.extend(self.disk.index().files(key)?.into_iter().flat_map(|it| it.1.concat()));
            spares.extend(self.deferred.get(key).into_iter().flat_map(|it| it.pieces.into_keys()));
        }
        objects.extend(&spares);
        let mut usage =
            Usage { disk_bytes: 0, ram_budget: self.ram.budget(), ..self.disk.usage(Some(tenant)) };
        for key in objects {
            let ram = self.ram.peek(key).map_or(0, |it| it.len() as u64);
            let disk = self.disk.index().bytes(key)?;
            usage.ram_bytes += ram;
            usage.pending_bytes += if disk.is_none() && !spares.contains(&key) { ram } else { 0 };
            usage.disk_bytes += disk.unwrap_or(0);
        }
        Ok(usage)
    }

    /// Empties RAM of all but the states that wait for the disk.
    pub fn clear(&self) {
        while self.queue.drop_oldest(Life::Probe)
            || self.queue.drop_oldest(Life::Stranded)
            || self.queue.drop_oldest(Life::Volatile)
        {}
        // A turn may have ended since the flush before this.
        for state in self.deferred.older_than(Duration::ZERO) {
            self.make_way(state, Purpose::Foreground);
        }
        self.promotions.lock().clear();
        self.ram.clear();
    }
}
