//! States that the index does not know yet, and the states that are held right now.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::WeakMap;
use crate::domain::StateId;
use crate::store::format::Key;
use crate::store::held::{Live, PinnedState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Never written by itself.
    Probe = 0,
    /// To be written.
    Due = 1,
    /// Its write failed, so it lasts only while RAM has room.
    Stranded = 2,
}

#[derive(Default)]
pub struct Waiting(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: HashMap<Key, Entry>,
    /// For each status, its states in order of arrival.
    queues: [BTreeMap<u64, Key>; 3],
    prefixes: HashMap<Key, Vec<StateId>>,
    probe_bytes: u64,
    clock: u64,
    live: WeakMap<Live>,
    deleted: WeakMap<AtomicBool>,
}

struct Entry {
    held: PinnedState,
    status: Status,
    tick: u64,
    since: Instant,
    probe_bytes: u64,
    prefixes: Vec<Key>,
}

impl Table {
    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.queues[entry.status as usize].remove(&entry.tick);
        self.probe_bytes -= entry.probe_bytes;
        for prefix in &entry.prefixes {
            let states = self.prefixes.entry(*prefix).or_default();
            states.retain(|&id| id != entry.held.id);
            if states.is_empty() {
                self.prefixes.remove(prefix);
            }
        }
        Some(entry)
    }

    fn insert(&mut self, held: &PinnedState, status: Status, prefixes: Vec<Key>) {
        let key = held.0.key;
        self.clock += 1;
        let loose = held.0.loose.lock().values().map(|loose| loose.bytes.len() as u64).sum();
        let probe_bytes = if status == Status::Probe { loose } else { 0 };
        self.probe_bytes += probe_bytes;
        self.queues[status as usize].insert(self.clock, key);
        prefixes.iter().for_each(|&prefix| self.prefixes.entry(prefix).or_default().push(held.id));
        let (held, tick, since) = (held.clone(), self.clock, Instant::now());
        self.entries.insert(key, Entry { held, status, tick, since, probe_bytes, prefixes });
    }

    fn oldest(&self, status: Status) -> Option<&Entry> {
        self.queues[status as usize].values().next().map(|key| &self.entries[key])
    }
}

impl Waiting {
    /// The flag that a delete of this state will raise.
    pub fn deletion_flag(&self, key: Key) -> Arc<AtomicBool> {
        self.0.lock().deleted.get_or_insert(key, AtomicBool::default)
    }

    pub fn live(&self, key: Key) -> Option<PinnedState> {
        self.0.lock().live.get(key).map(PinnedState)
    }

    /// Lets other holders share it, or gives the one that they share already.
    pub fn share(&self, held: PinnedState) -> PinnedState {
        let mut table = self.0.lock();
        table.live.get(held.0.key).map(PinnedState).unwrap_or_else(|| {
            if held.check_alive().is_ok() {
                table.live.insert(held.0.key, &held.0);
            }
            held
        })
    }

    pub fn add(&self, held: &PinnedState, status: Status, prefixes: Vec<Key>) {
        let mut table = self.0.lock();
        if held.check_alive().is_ok() {
            let due = table.remove(held.0.key).is_some_and(|old| old.status != Status::Probe);
            table.live.insert(held.0.key, &held.0);
            table.insert(held, if due { Status::Due } else { status }, prefixes);
        }
    }

    pub fn set_status(&self, key: Key, status: Status) {
        let mut table = self.0.lock();
        if let Some(old) = table.remove(key) {
            table.insert(&old.held, status, old.prefixes);
        }
    }

    pub fn get(&self, key: Key) -> Option<PinnedState> {
        self.0.lock().entries.get(&key).map(|entry| entry.held.clone())
    }

    /// It is on disk now. A later `put` of the same state may have brought other bytes, and stays.
    pub fn written(&self, held: &PinnedState) {
        let mut table = self.0.lock();
        let same =
            table.entries.get(&held.0.key).is_some_and(|it| Arc::ptr_eq(&it.held.0, &held.0));
        if same && held.0.loose.lock().is_empty() {
            table.remove(held.0.key);
        }
    }

    pub fn count(&self, status: Status) -> usize {
        self.0.lock().queues[status as usize].len()
    }

    pub fn keys(&self, status: Status) -> Vec<Key> {
        self.0.lock().queues[status as usize].values().copied().collect()
    }

    pub fn probe_bytes(&self) -> u64 {
        self.0.lock().probe_bytes
    }

    /// The first due state, and how long it has waited.
    pub fn next_due(&self) -> Option<(Key, Duration)> {
        self.0.lock().oldest(Status::Due).map(|entry| (entry.held.0.key, entry.since.elapsed()))
    }

    pub fn drop_oldest(&self, status: Status) -> bool {
        let mut table = self.0.lock();
        table
            .oldest(status)
            .map(|entry| entry.held.0.key)
            .and_then(|key| table.remove(key))
            .is_some()
    }

    pub fn drop_undue(&self) {
        while self.drop_oldest(Status::Probe) || self.drop_oldest(Status::Stranded) {}
    }

    /// Newest first.
    pub fn find(&self, prefix: Key) -> Vec<StateId> {
        self.0.lock().prefixes.get(&prefix).into_iter().flatten().rev().copied().collect()
    }

    pub fn prefixes(&self) -> Vec<Key> {
        self.0.lock().prefixes.keys().copied().collect()
    }

    pub fn owned_by(&self, conversation: Key) -> Vec<Key> {
        let table = self.0.lock();
        let owned = table
            .live
            .values()
            .map(PinnedState)
            .filter(|held| held.user().conversation == Some(conversation));
        owned.map(|held| held.0.key).collect()
    }

    /// Runs `work` while no state can be condemned.
    pub fn steady<T>(&self, work: impl FnOnce() -> T) -> T {
        let _table = self.0.lock();
        work()
    }

    /// Marks a state as deleted for all who hold it, unless `spare` objects.
    pub fn condemn(&self, key: Key, spare: impl FnOnce() -> bool) -> bool {
        let mut table = self.0.lock();
        if spare() {
            return false;
        }
        if let Some(deleted) = table.deleted.remove(key) {
            deleted.store(true, SeqCst);
        }
        table.live.remove(key);
        table.remove(key);
        true
    }
}
