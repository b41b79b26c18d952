//! Deleting states from RAM and from the disk together.

use std::collections::HashSet;

use super::Cache;
use crate::domain::{OwnerKind, Result, Timestamp};
use crate::store::format::Key;
use crate::store::locks::lock;
use crate::store::state::PinnedState;

/// Whether the cached states that a deleted one was computed from go with it: those of anonymous
/// requests, and those of its own session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ancestors {
    Stay,
    Go,
}

#[derive(Clone, Copy)]
pub enum Whose {
    Owner(Key),
    /// A tenant's states that belong to no conversation.
    Cache(Key),
}

impl Cache {
    /// The states that are `whose`, and whose requests had arrived by then.
    pub fn states_of(&self, whose: Whose, until: Timestamp) -> Result<Vec<Key>> {
        let is_wanted = |state: &&PinnedState| match whose {
            _ if state.created > until => false,
            Whose::Owner(owner) => state.owner_key() == owner,
            Whose::Cache(tenant) => {
                state.scope().tenant == tenant && state.owner.conversation().is_none()
            }
        };
        // In this order, because a state leaves the first set only once it is in the second.
        let in_use = self.disk.in_use().all();
        let mut states = Vec::from_iter(in_use.iter().filter(is_wanted).map(PinnedState::key));
        states.extend(match whose {
            Whose::Owner(owner) => self.disk.index().cached_by(owner, until)?,
            Whose::Cache(tenant) => self.disk.index().outside_conversations(tenant, until)?,
        });
        Ok(states)
    }

    pub fn owned_by(&self, owner: Key) -> Result<Vec<Key>> {
        self.states_of(Whose::Owner(owner), Timestamp(i64::MAX))
    }

    /// Deletes those of `states` that have no name. Their files go with the next collection.
    pub fn delete(&self, mut states: Vec<Key>, ancestors: Ancestors) -> Result<()> {
        let owner_of = |key: Key| -> Result<_> {
            let in_ram = self.disk.in_use().get(key).map(|it| (it.owner_key(), it.owner.kind()));
            Ok(in_ram.or(self.disk.index().state(key)?.and_then(|row| row.owner)))
        };
        let mut sessions = HashSet::new();
        for &key in states.iter().filter(|_| ancestors == Ancestors::Go) {
            sessions.extend(owner_of(key)?.filter(|(_, kind)| *kind == OwnerKind::Session));
        }
        let mut seen = HashSet::new();
        while !states.is_empty() {
            states.retain(|&key| seen.insert(key));
            let parents = self.disk.with_ballast(|| self.disk.delete_unnamed(&states));
            for key in states.drain(..) {
                self.queue.drop_if_deleted(key);
            }
            for parent in parents?.into_iter().filter(|_| ancestors == Ancestors::Go) {
                let follows = |owner: (Key, OwnerKind)| {
                    owner.1 == OwnerKind::Request || sessions.contains(&owner)
                };
                states.extend(owner_of(parent)?.is_some_and(follows).then_some(parent));
            }
        }
        Ok(())
    }

    /// Deletes states, and leaves no trace of them in any file or in the index's log.
    pub fn scrub(&self, states: Vec<Key>, ancestors: Ancestors) -> Result<()> {
        self.disk.with_ballast(|| {
            self.delete(states.clone(), ancestors)?;
            // A write in progress pins its state's files.
            drop(lock(&self.writing)?);
            self.disk.collect()?;
            self.disk.sweep_now()?;
            self.disk.sync_index()
        })?;
        self.disk.lay_ballast();
        Ok(())
    }
}
