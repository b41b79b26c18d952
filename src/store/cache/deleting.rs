//! Deleting states from RAM and from the disk together.

use std::collections::HashSet;

use super::Cache;
use crate::domain::Result;
use crate::store::format::Key;
use crate::store::locks::lock;

/// Whether the anonymous states that a deleted one was computed from go with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ancestors {
    Stay,
    Go,
}

impl Cache {
    /// The states that a conversation's turns made.
    pub fn owned_by(&self, conversation: Key) -> Result<Vec<Key>> {
        // In this order, because a state leaves the first set only once it is in the second.
        let mut states = self.disk.in_use().owned_by(conversation);
        states.extend(self.disk.index().owned_by(conversation)?);
        Ok(states)
    }

    /// Deletes those of `states` that have no name. Their files go with the next collection.
    pub fn delete(&self, mut states: Vec<Key>, ancestors: Ancestors) -> Result<()> {
        let owner_of = |key: Key| -> Result<_> {
            let in_ram = || self.disk.in_use().get(key).map(|it| it.owner_key());
            Ok(self.disk.index().state(key)?.map(|row| row.owner).or_else(in_ram))
        };
        // Within a session, which has no ledger, earlier states are as good as anonymous.
        let (mut seen, mut anonymous) = (HashSet::new(), HashSet::from([None]));
        for &key in states.iter().filter(|_| ancestors == Ancestors::Go) {
            if let Some(Some(owner)) = owner_of(key)?
                && self.disk.index().ledger(owner)?.is_none()
            {
                anonymous.insert(Some(owner));
            }
        }
        while !states.is_empty() {
            states.retain(|&key| seen.insert(key));
            let parents = self.disk.with_ballast(|| self.disk.delete_unnamed(&states));
            states.drain(..).for_each(|key| self.queue.drop_if_deleted(key));
            for parent in parents?.into_iter().filter(|_| ancestors == Ancestors::Go) {
                states.extend(
                    owner_of(parent)?.is_some_and(|it| anonymous.contains(&it)).then_some(parent),
                );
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
            self.disk.sync_index()
        })?;
        self.disk.lay_ballast();
        Ok(())
    }
}
