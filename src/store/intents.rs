//! Names that the index does not know yet: those of a ledger in memory, and of a running import.

use std::sync::Arc;

use super::format::Key;
use super::locks::{Locks, Pin};

#[derive(Default)]
pub struct Intents {
    named: Arc<Locks>,
    kept: Arc<Locks>,
}

/// Lasts until the index has the name, or the name is given up.
pub struct Intent {
    _named: Pin,
    kept: Option<Pin>,
}

impl Intent {
    /// For a state whose kept name has moved on to another.
    pub fn allow_eviction(&mut self) {
        self.kept = None;
    }
}

impl Intents {
    /// A `kept` name, such as a save or a branch, also forbids eviction.
    pub fn declare(&self, state: Key, kept: bool) -> Intent {
        Intent {
            kept: kept.then(|| self.kept.pin(vec![state])),
            _named: self.named.pin(vec![state]),
        }
    }

    pub fn names(&self, state: Key) -> bool {
        self.named.is_pinned(state)
    }

    pub fn keeps(&self, state: Key) -> bool {
        self.kept.is_pinned(state)
    }
}
