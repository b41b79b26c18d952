//! Who may touch which key. A pin keeps the collector away; a claim is the sole right to write or
//! remove a file. Whoever pins a key, then waits out its claim, can trust the index about it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::format::Key;
use crate::domain::{Error, ErrorKind, Result};

/// The longest wait for another call's disk work.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn stalled() -> Error {
    ErrorKind::Unavailable.because("the store has waited a minute for another write; try again")
}

pub fn closed() -> Error {
    ErrorKind::Unavailable.because("the store is closed; try again")
}

/// For a lock that is held across I/O, so that no wait is without a deadline.
pub fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.try_lock_for(PATIENCE).ok_or_else(stalled)
}

/// A flag that threads can wait for.
#[derive(Default)]
pub struct Signal(Mutex<bool>, Condvar);

impl Signal {
    pub fn set(&self, raised: bool) {
        *self.0.lock() = raised;
        self.1.notify_all();
    }

    pub fn is_raised(&self) -> bool {
        *self.0.lock()
    }

    pub fn wait(&self, limit: Duration) {
        self.1.wait_while_for(&mut self.0.lock(), |raised| !*raised, limit);
    }
}

#[derive(Default)]
pub struct Locks {
    table: Mutex<Table>,
    released: Condvar,
    waiting: AtomicUsize,
}

#[derive(Default)]
struct Table {
    /// A long state has thousands of keys, which are keyed hashes already, so a quick hasher does.
    pins: HashMap<Key, u32, hashlink::DefaultHashBuilder>,
    claims: HashSet<Key>,
}

pub struct Pin {
    locks: Arc<Locks>,
    keys: Vec<Key>,
}

pub struct Claim<'a> {
    locks: &'a Locks,
    pub keys: Vec<Key>,
}

impl Locks {
    pub fn pin(self: &Arc<Self>, keys: Vec<Key>) -> Pin {
        let mut table = self.table.lock();
        keys.iter().for_each(|&key| *table.pins.entry(key).or_default() += 1);
        Pin { locks: self.clone(), keys }
    }

    pub fn is_pinned(&self, key: Key) -> bool {
        self.table.lock().pins.contains_key(&key)
    }

    /// Claims all of `keys` at once, so that two claimants cannot deadlock.
    pub fn claim(&self, keys: Vec<Key>) -> Result<Claim<'_>> {
        let deadline = Instant::now() + PATIENCE;
        let mut table = self.table.lock();
        while keys.iter().any(|key| table.claims.contains(key)) {
            self.waiting.fetch_add(1, Relaxed);
            let waited = self.released.wait_until(&mut table, deadline);
            self.waiting.fetch_sub(1, Relaxed);
            if waited.timed_out() {
                return Err(stalled());
            }
        }
        table.claims.extend(&keys);
        Ok(Claim { locks: self, keys })
    }

    /// Claims those of `keys` that nobody pins or claims.
    pub fn claim_idle(&self, mut keys: Vec<Key>) -> Claim<'_> {
        let mut table = self.table.lock();
        keys.retain(|&key| !table.pins.contains_key(&key) && table.claims.insert(key));
        Claim { locks: self, keys }
    }

    /// Counts as a waiter meanwhile, so that a write at low priority hurries.
    pub fn sleep_as_waiter(&self, time: Duration) {
        self.waiting.fetch_add(1, Relaxed);
        std::thread::sleep(time);
        self.waiting.fetch_sub(1, Relaxed);
    }

    pub fn someone_waits(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }
}

impl Pin {
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut table = self.locks.table.lock();
        for &key in &self.keys {
            if let Entry::Occupied(mut count) = table.pins.entry(key) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }
}

impl Claim<'_> {
    pub fn release(&mut self, done: impl Fn(&Key) -> bool) {
        let mut table = self.locks.table.lock();
        for key in self.keys.extract_if(.., |key| done(key)) {
            table.claims.remove(&key);
        }
        self.locks.released.notify_all();
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.release(|_| true);
    }
}
