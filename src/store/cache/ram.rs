//! The RAM tier. Dirty pieces, which may be nowhere else, belong to the states that use them.
//! Copies of stored pieces share the rest of the budget, and the least recently used go first.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use weak_table::WeakValueHashMap;

use crate::domain::OwnerKind;
use crate::store::format::Key;
use crate::store::state::{Bytes, DirtyPiece, PinnedState};

/// Whom a piece counts towards: the one who used it last.
#[derive(Clone, Copy)]
pub struct User {
    pub tenant: Key,
    pub conversation: Option<Key>,
}

impl User {
    pub fn new(tenant: Key, owner: Option<(Key, OwnerKind)>) -> Self {
        let counted = owner.filter(|(_, kind)| *kind != OwnerKind::Request);
        Self { tenant, conversation: counted.map(|(key, _)| key) }
    }

    pub fn of(state: &PinnedState) -> Self {
        Self::new(state.scope().tenant, Some((state.owner_key(), state.owner.kind())))
    }
}

pub struct Ram {
    budget: u64,
    max_conversations: usize,
    dirty: Mutex<WeakValueHashMap<Key, Weak<DirtyPiece>>>,
    dirty_bytes: Arc<AtomicU64>,
    copies: Mutex<Copies>,
}

#[derive(Default)]
struct Copies {
    /// The least recently used first.
    pieces: LinkedHashMap<Key, Copy>,
    /// How many pieces each conversation used last.
    conversations: HashMap<Key, usize>,
    bytes: u64,
}

struct Copy {
    bytes: Bytes,
    user: User,
    used: Instant,
}

impl Copies {
    /// Gives the bytes back, so that they are freed outside the lock.
    fn remove(&mut self, key: Key) -> Option<Bytes> {
        let copy = self.pieces.remove(&key)?;

        self.bytes -= copy.bytes.len() as u64;
        if let Some(Entry::Occupied(mut count)) =
            copy.user.conversation.map(|conversation| self.conversations.entry(conversation))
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

        self.bytes += bytes.len() as u64;

        if let Some(conversation) = user.conversation {
            *self.conversations.entry(conversation).or_default() += 1;
        }
        self.pieces.insert(key, Copy { bytes, user, used: Instant::now() });
    }

    fn oldest(&self, accept: impl Fn(&Copy) -> bool) -> Option<Key> {
        self.pieces.iter().find(|(_, copy)| accept(copy)).map(|(key, _)| *key)
    }
}

impl Ram {
    pub fn new(budget: u64, max_conversations: usize) -> Self {
        let (dirty, dirty_bytes, copies) = Default::default();
        Self { budget, max_conversations, dirty, dirty_bytes, copies }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn bytes(&self) -> u64 {
        self.copies.lock().bytes + self.dirty_bytes()
    }

    pub fn dirty_bytes(&self) -> u64 {
        self.dirty_bytes.load(Relaxed)
    }

    pub fn add_dirty(&self, tenant: Key, key: Key, bytes: Vec<u8>) -> Arc<DirtyPiece> {
        let new = || Arc::new(DirtyPiece::new(bytes, tenant, &self.dirty_bytes));
        self.dirty.lock().entry(key).or_insert_with(new)
    }

    pub fn dirty(&self, key: Key) -> Option<Arc<DirtyPiece>> {
        self.dirty.lock().get(&key)
    }

    /// Turns a dirty piece that is on disk now into a copy, in one step for those who read.
    pub fn mark_clean(&self, key: Key, dirty: Arc<DirtyPiece>, user: User) {
        let bytes = dirty.bytes.clone();
        self.trim_after(|copies| {
            self.dirty.lock().remove(&key);
            drop(dirty);
            self.admit(copies, key, &bytes, user);
        });
    }

    pub fn get(&self, key: Key, user: User) -> Option<Bytes> {
        let mut copies = self.copies.lock();
        let Some(bytes) = copies.remove(key) else {
            return self.dirty(key).map(|dirty| dirty.bytes.clone());
        };
        copies.insert(key, bytes.clone(), user);
        Some(bytes)
    }

    /// Does not count as a use.
    pub fn peek(&self, key: Key) -> Option<Bytes> {
        let copies = self.copies.lock();
        let copy = copies.pieces.get(&key).map(|copy| copy.bytes.clone());
        copy.or_else(|| Some(self.dirty(key)?.bytes.clone()))
    }

    /// A tenant's bytes, and the dirty ones among them.
    pub fn share_of(&self, tenant: Key) -> (u64, u64) {
        let dirty = self.dirty.lock().values().filter(|it| it.tenant == tenant).collect::<Vec<_>>();
        let dirty: usize = dirty.iter().map(|dirty| dirty.bytes.len()).sum();
        let copies = self.copies.lock();
        let own = copies.pieces.values().filter(|copy| copy.user.tenant == tenant);
        ((own.map(|copy| copy.bytes.len()).sum::<usize>() + dirty) as u64, dirty as u64)
    }

    /// Keeps a copy of a stored piece, if the budget allows.
    pub fn add_copy(&self, key: Key, bytes: Bytes, user: User) {
        self.trim_after(|copies| self.admit(copies, key, &bytes, user));
    }

    fn admit(&self, copies: &mut Copies, key: Key, bytes: &Bytes, user: User) {
        if bytes.len() as u64 + self.dirty_bytes() <= self.budget {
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
        while copies.bytes + self.dirty_bytes() > self.budget
            && let Some(key) = copies.oldest(|_| true)
        {
            freed.push(copies.remove(key));
        }
        while copies.conversations.len() > self.max_conversations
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
    fn a_piece_is_never_absent_while_it_is_marked_clean() {
        const PIECES: u64 = 20_000;
        let key = |number: u64| Key(u128::from(number).to_le_bytes());
        let user = User { tenant: key(0), conversation: None };
        let (ram, cleaning) = (Ram::new(PIECES, 1), AtomicU64::new(0));
        let dirty: Vec<_> =
            (0..PIECES).map(|n| ram.add_dirty(user.tenant, key(n), vec![0])).collect();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for (number, dirty) in (0..).zip(dirty) {
                    cleaning.store(number, Relaxed);
                    ram.mark_clean(key(number), dirty, user);
                }
            });
            while !writer.is_finished() {
                assert!(ram.peek(key(cleaning.load(Relaxed))).is_some());
            }
        });
        assert_eq!((ram.bytes(), ram.dirty_bytes()), (PIECES, 0));
    }
}
