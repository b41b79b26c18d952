//! The states that eviction and deletion must take care with: those that a request pins, and those
//! that are about to get a name which the index does not know yet.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weak_table::WeakValueHashMap;

use super::Life;
use super::pinned::{Pinned, PinnedState, Text};
use crate::domain::{Result, State};
use crate::store::format::{Key, Scope};
use crate::store::locks::{Locks, Pin};

#[derive(Default)]
pub struct InUse {
    files: Arc<Locks>,
    named: Arc<Locks>,

    states: Mutex<States>,
}

#[derive(Default)]
struct States {
    pinned: WeakValueHashMap<Key, Weak<Pinned>>,
    lives: WeakValueHashMap<Key, Weak<Mutex<Life>>>,
    texts: WeakValueHashMap<Key, Weak<State>>,
}

impl InUse {
    /// The pins and claims on the store's files.
    pub fn files(&self) -> &Arc<Locks> {
        &self.files
    }

    /// The cell that all users of a state share. A state that comes back after a delete gets a new one.
    pub fn life(&self, key: Key) -> Arc<Mutex<Life>> {
        self.states.lock().lives.entry(key).or_insert_with(|| Arc::new(Mutex::new(Life::Stored)))
    }

    /// A pin of its own, which nobody else finds until it is shared.
    pub fn pin(&self, scope: Scope, text: Text) -> PinnedState {
        let life = self.life(scope.state(text.id()));
        PinnedState::new(scope, text, life, Some(&self.files))
    }

    pub fn get(&self, key: Key) -> Option<PinnedState> {
        self.states.lock().pinned.get(&key).map(PinnedState)
    }

    /// Makes this the pin that `get` gives.
    pub fn replace(&self, state: &PinnedState) {
        let mut states = self.states.lock();
        if !state.is_deleted() && !state.is_text_only() {
            states.pinned.insert(state.key(), state.0.clone());
        }
    }

    /// Gives the pin that others share already, or else lets them share this one.
    pub fn share(&self, state: PinnedState) -> PinnedState {
        let mut states = self.states.lock();
        if state.is_deleted() || state.is_text_only() {
            return state;
        }
        PinnedState(states.pinned.entry(state.key()).or_insert(state.0))
    }

    pub fn all(&self) -> Vec<PinnedState> {
        self.states.lock().pinned.values().map(PinnedState).collect()
    }

    /// Shields a state from eviction, and from deletes under other names, until it has its own.
    pub fn intend(&self, state: &PinnedState) -> Result<Pin> {
        let _no_delete = self.states.lock();
        state.check_alive().map(|()| self.named.pin(vec![state.key()]))
    }

    pub fn note_made(&self, state: &PinnedState) {
        self.states.lock().texts.insert(state.key(), state.state());
    }

    /// A state that this process made, if anyone still has it in memory, as a slot does.
    pub fn text(&self, key: Key) -> Option<Arc<State>> {
        self.states.lock().texts.get(&key)
    }

    pub fn is_being_named(&self, state: Key) -> bool {
        self.named.is_pinned(state)
    }

    /// Marks a state as deleted for all who use it, unless it is being named. Says whether it did.
    pub fn delete(&self, key: Key) -> bool {
        let mut states = self.states.lock();
        if self.is_being_named(key) {
            return false;
        }
        if let Some(life) = states.lives.remove(&key) {
            *life.lock() = Life::Deleted;
        }
        states.pinned.remove(&key);
        true
    }
}
