//! A ledger's mark is durable before the ledger changes, and stays until the index's record of
//! the change is durable too. So start-up looks only at marked ledgers, never at the whole store.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use super::Area;
use crate::domain::Result;
use crate::store::core::Core;
use crate::store::format::Key;

#[derive(Default)]
pub struct Marks {
    /// How many changes each durable mark has covered.
    placed: Mutex<HashMap<Key, u64>>,
    /// Ledgers that may differ from the index. While there is one, no object is written or removed.
    doubts: Mutex<HashSet<Key>>,
}

impl Marks {
    pub fn is_placed(&self, ledger: Key) -> bool {
        self.placed.lock().contains_key(&ledger)
    }

    /// Called under the ledger's claim, once the index has the change or the ledger is in doubt.
    pub fn place(&self, ledger: Key) {
        *self.placed.lock().entry(ledger).or_default() += 1;
    }

    pub fn count(&self) -> usize {
        self.placed.lock().len()
    }

    pub fn doubt(&self, ledger: Key) {
        self.doubts.lock().insert(ledger);
    }

    pub fn any_doubt(&self) -> Option<Key> {
        self.doubts.lock().iter().next().copied()
    }
}

impl Core {
    pub fn resolve_doubts(&self) -> Result<()> {
        while let Some(ledger) = self.marks.any_doubt() {
            let _claim = self.locks.claim(vec![ledger])?;
            if self.marks.doubts.lock().contains(&ledger) {
                self.folder.sync(&[self.folder.area(Area::Ledgers)])?;
                self.reconcile(ledger)?;
                self.marks.place(ledger);
                self.marks.doubts.lock().remove(&ledger);
            }
        }
        Ok(())
    }

    /// Syncs the index, and removes the marks that this makes needless.
    pub fn settle(&self) -> Result<()> {
        let covered = self.marks.placed.lock().clone();
        self.index.sync()?;
        for (ledger, changes) in covered {
            let claim = self.locks.claim_idle(vec![ledger]);
            let unchanged = self.marks.placed.lock().get(&ledger) == Some(&changes);
            if !claim.keys.is_empty() && unchanged && self.marks.any_doubt().is_none() {
                self.marks.placed.lock().remove(&ledger);
                self.folder.remove(&self.folder.path(Area::Pending, ledger))?;
            }
        }
        Ok(())
    }
}
