//! A map that finds what others keep alive.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crate::store::format::Key;

pub struct WeakMap<T> {
    entries: HashMap<Key, Weak<T>>,
    prune_at: usize,
}

impl<T> Default for WeakMap<T> {
    fn default() -> Self {
        Self { entries: HashMap::new(), prune_at: 0 }
    }
}

impl<T> WeakMap<T> {
    pub fn get(&self, key: Key) -> Option<Arc<T>> {
        self.entries.get(&key)?.upgrade()
    }

    pub fn insert(&mut self, key: Key, value: &Arc<T>) {
        if self.entries.len() >= self.prune_at {
            self.entries.retain(|_, value| value.strong_count() > 0);
            self.prune_at = 2 * self.entries.len() + 64;
        }
        self.entries.insert(key, Arc::downgrade(value));
    }

    pub fn get_or_insert(&mut self, key: Key, make: impl FnOnce() -> T) -> Arc<T> {
        self.get(key).unwrap_or_else(|| {
            let value = Arc::new(make());
            self.insert(key, &value);
            value
        })
    }

    pub fn remove(&mut self, key: Key) -> Option<Arc<T>> {
        self.entries.remove(&key)?.upgrade()
    }

    pub fn values(&self) -> impl Iterator<Item = Arc<T>> {
        self.entries.values().filter_map(Weak::upgrade)
    }
}
