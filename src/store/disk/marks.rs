//! A mark is an empty file that says "the index may not know this ledger". It is durable before the
//! ledger changes, and stays until the index's record of the change is durable too. So start-up
//! looks only at marked ledgers, never at the whole store.

use std::collections::{HashMap, HashSet};

use parking_lot::{Mutex, MutexGuard};

use crate::store::format::Key;

#[derive(Default)]
pub struct Marks {
    placed: Mutex<HashMap<Key, u64>>,
    needs_reconcile: Mutex<HashSet<Key>>,
}

impl Marks {
    /// The durable marks, and how many changes each has covered.
    pub fn placed(&self) -> MutexGuard<'_, HashMap<Key, u64>> {
        self.placed.lock()
    }

    /// Called under the ledger's claim, once the index has the change or must be reconciled.
    pub fn place(&self, ledger: Key) {
        *self.placed().entry(ledger).or_default() += 1;
    }

    /// Ledgers that may differ from the index. While there is one, no object is written or removed.
    pub fn needs_reconcile(&self) -> MutexGuard<'_, HashSet<Key>> {
        self.needs_reconcile.lock()
    }

    pub fn index_is_behind(&self) -> bool {
        !self.needs_reconcile().is_empty()
    }
}
