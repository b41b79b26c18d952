//! The RAM tier. Loose pieces, which may be nowhere else, belong to the states that use them.
//! Copies of stored pieces share the rest of the budget, and the least recently used go first.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::WeakMap;
use crate::store::format::Key;

pub type Bytes = Arc<Vec<u8>>;

/// Who used a piece last.
#[derive(Clone, Copy)]
pub struct User {
    pub tenant: Key,
    pub conversation: Option<Key>,
}

pub struct Loose {
    pub bytes: Bytes,
    tenant: Key,
    total: Arc<AtomicU64>,
}

impl Drop for Loose {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len() as u64, Relaxed);
    }
}

pub struct Ram {
    budget: u64,
    max_groups: usize,
    loose: Mutex<WeakMap<Loose>>,
    loose_bytes: Arc<AtomicU64>,
    copies: Mutex<Copies>,
}

#[derive(Default)]
struct Copies {
    pieces: HashMap<Key, Copy>,
    order: BTreeMap<u64, Key>,
    /// How many pieces each conversation used last.
    groups: HashMap<Key, usize>,
    bytes: u64,
    clock: u64,
}

struct Copy {
    bytes: Bytes,
    user: User,
    tick: u64,
    used: Instant,
}

impl Copies {
    /// Gives the bytes back, so that they are freed outside the lock.
    fn remove(&mut self, key: Key) -> Option<Bytes> {
        let copy = self.pieces.remove(&key)?;
        self.order.remove(&copy.tick);
        self.bytes -= copy.bytes.len() as u64;
        if let Some(Entry::Occupied(mut count)) =
            copy.user.conversation.map(|group| self.groups.entry(group))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some(copy.bytes)
    }

    fn insert(&mut self, key: Key, bytes: Bytes, user: User) {
        self.remove(key);
        self.clock += 1;
        self.bytes += bytes.len() as u64;
        self.order.insert(self.clock, key);
        if let Some(group) = user.conversation {
            *self.groups.entry(group).or_default() += 1;
        }
        self.pieces.insert(key, Copy { bytes, user, tick: self.clock, used: Instant::now() });
    }

    fn oldest(&self, accept: impl Fn(&Copy) -> bool) -> Option<Key> {
        self.order.values().copied().find(|key| accept(&self.pieces[key]))
    }
}

impl Ram {
    pub fn new(budget: u64, max_groups: usize) -> Self {
        let (loose, loose_bytes, copies) = Default::default();
        Self { budget, max_groups, loose, loose_bytes, copies }
    }

    pub fn bytes(&self) -> u64 {
        self.copies.lock().bytes + self.loose_bytes()
    }

    pub fn loose_bytes(&self) -> u64 {
        self.loose_bytes.load(Relaxed)
    }

    pub fn loosen(&self, tenant: Key, key: Key, bytes: Vec<u8>) -> Arc<Loose> {
        self.loose.lock().get_or_insert(key, || {
            self.loose_bytes.fetch_add(bytes.len() as u64, Relaxed);
            Loose { bytes: Arc::new(bytes), tenant, total: self.loose_bytes.clone() }
        })
    }

    pub fn loose(&self, key: Key) -> Option<Arc<Loose>> {
        self.loose.lock().get(key)
    }

    /// Turns a loose piece that is on disk now into a copy, in one step for those who read.
    pub fn settle(&self, key: Key, loose: Arc<Loose>, user: User) {
        let bytes = loose.bytes.clone();
        self.trim_after(|copies| {
            self.loose.lock().remove(key);
            drop(loose);
            self.admit(copies, key, &bytes, user);
        });
    }

    pub fn get(&self, key: Key, user: User) -> Option<Bytes> {
        let mut copies = self.copies.lock();
        let Some(bytes) = copies.remove(key) else {
            return self.loose(key).map(|loose| loose.bytes.clone());
        };
        copies.insert(key, bytes.clone(), user);
        Some(bytes)
    }

    /// Does not count as a use.
    pub fn peek(&self, key: Key) -> Option<Bytes> {
        let copies = self.copies.lock();
        let copy = copies.pieces.get(&key).map(|copy| copy.bytes.clone());
        copy.or_else(|| Some(self.loose(key)?.bytes.clone()))
    }

    pub fn holds(&self, key: Key) -> bool {
        self.peek(key).is_some()
    }

    /// A tenant's bytes, and the loose ones among them.
    pub fn share_of(&self, tenant: Key) -> (u64, u64) {
        let loose = self.loose.lock().values().filter(|it| it.tenant == tenant).collect::<Vec<_>>();
        let loose: usize = loose.iter().map(|loose| loose.bytes.len()).sum();
        let copies = self.copies.lock();
        let own = copies.pieces.values().filter(|copy| copy.user.tenant == tenant);
        ((own.map(|copy| copy.bytes.len()).sum::<usize>() + loose) as u64, loose as u64)
    }

    /// Keeps a copy of a stored piece, if the budget allows.
    pub fn keep(&self, key: Key, bytes: Bytes, user: User) {
        self.trim_after(|copies| self.admit(copies, key, &bytes, user));
    }

    fn admit(&self, copies: &mut Copies, key: Key, bytes: &Bytes, user: User) {
        if bytes.len() as u64 + self.loose_bytes() <= self.budget {
            copies.insert(key, bytes.clone(), user);
        }
    }

    pub fn trim(&self) {
        self.trim_after(|_| {});
    }

    fn trim_after(&self, change: impl FnOnce(&mut Copies)) {
        let mut freed = Vec::new();
        let mut copies = self.copies.lock();
        change(&mut copies);
        while copies.bytes + self.loose_bytes() > self.budget
            && let Some(key) = copies.oldest(|_| true)
        {
            freed.push(copies.remove(key));
        }
        while copies.groups.len() > self.max_groups
            && let Some(key) = copies.oldest(|copy| copy.user.conversation.is_some())
        {
            freed.push(copies.remove(key));
        }
    }

    pub fn expire(&self, idle: Duration) {
        let mut freed = Vec::new();
        let mut copies = self.copies.lock();
        while let Some(key) = copies.oldest(|_| true)
            && copies.pieces[&key].used.elapsed() >= idle
        {
            freed.push(copies.remove(key));
        }
    }

    pub fn forget(&self, key: Key) {
        let _freed = self.copies.lock().remove(key);
    }

    pub fn clear(&self) {
        let _freed = std::mem::take(&mut *self.copies.lock());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_is_never_absent_while_it_settles() {
        const PIECES: u64 = 20_000;
        let key = |number: u64| Key(u128::from(number).to_le_bytes());
        let user = User { tenant: key(0), conversation: None };
        let (ram, settling) = (Ram::new(PIECES, 1), AtomicU64::new(0));
        let loose: Vec<_> = (0..PIECES).map(|n| ram.loosen(user.tenant, key(n), vec![0])).collect();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for (number, loose) in (0..).zip(loose) {
                    settling.store(number, Relaxed);
                    ram.settle(key(number), loose, user);
                }
            });
            while !writer.is_finished() {
                assert!(ram.holds(key(settling.load(Relaxed))));
            }
        });
        assert_eq!((ram.bytes(), ram.loose_bytes()), (PIECES, 0));
    }
}
