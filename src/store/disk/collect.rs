//! Eviction and deletion change only the index; the collector then removes the files that nothing
//! refers to and nobody pins, and only once the index has durably forgotten them.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use super::Area;
use crate::domain::Result;
use crate::store::core::Core;
use crate::store::format::Key;
use crate::store::locks::{PATIENCE, stalled};

const BATCH: u32 = 512;

impl Core {
    pub fn collect(&self) -> Result<()> {
        self.resolve_doubts()?;
        self.collect_garbage().map(drop)
    }

    /// Says whether a file was removed.
    pub(super) fn collect_garbage(&self) -> Result<bool> {
        let _alone = self.collecting.try_lock_for(PATIENCE).ok_or_else(stalled)?;
        if self.index.totals(None).garbage == 0 || self.index.has_newer_files()? {
            return Ok(false);
        }
        let (mut after, mut removed) = (Vec::new(), false);
        loop {
            let garbage = self.index.garbage_after(&after, BATCH)?;
            let Some(last) = garbage.last() else { break };
            after = last.0.to_vec();
            let claim = self.locks.claim_idle(garbage);
            if claim.keys.is_empty() || self.marks.any_doubt().is_some() {
                continue;
            }
            // The bytes stay counted until the files are gone.
            let (doomed, _held_back): (Vec<_>, Vec<_>) = self.index.write(|change| {
                let mut doomed = Vec::new();
                for &key in &claim.keys {
                    doomed.extend(change.forget_garbage(key)?.map(|it| (key, self.hold_back(it))));
                }
                Ok(doomed.into_iter().unzip())
            })?;
            doomed.iter().for_each(|&key| self.ram.forget(key));
            removed |= !doomed.is_empty();
            let remove = |key: &Key| self.folder.remove(&self.folder.path(Area::Objects, *key));
            let outcome = self.index.sync().and_then(|()| doomed.iter().try_for_each(remove));
            outcome.inspect_err(|_| self.unswept.store(true, Relaxed))?;
        }
        if removed {
            self.folder.sync(&[self.folder.area(Area::Objects)])?;
        }
        Ok(removed)
    }

    /// Deletes those of `states` that have no name. With `ancestors`, the anonymous states that
    /// they were computed from go too. Their files go with the next collection.
    pub fn purge(&self, mut states: Vec<Key>, ancestors: bool) -> Result<()> {
        self.resolve_doubts()?;
        let mut seen: HashSet<Key> = HashSet::new();
        while !states.is_empty() {
            let mut batch = states.split_off(states.len().saturating_sub(BATCH as usize));
            batch.retain(|&key| seen.insert(key));
            let claim = self.locks.claim(batch)?;
            let parents = self.index.write(|change| {
                let mut parents = Vec::new();
                for &key in &claim.keys {
                    let row = change.state(key)?;
                    let parent = match (&row, self.waiting.live(key)) {
                        (Some(row), _) => row.parent,
                        (None, live) => live.and_then(|it| Some(it.0.scope.state(it.parent?))),
                    };
                    let named = row.as_ref().is_some_and(|row| row.names.any());
                    if self.waiting.condemn(key, || named || self.intents.names(key)) {
                        change.replace_state(row.as_ref(), None)?;
                        parents.extend(parent.filter(|_| ancestors));
                    }
                }
                Ok(parents)
            })?;
            for parent in parents {
                let anonymous = match self.index.state(parent)? {
                    Some(row) => row.owner.is_none(),
                    None => self.waiting.live(parent).is_some_and(|live| live.owner.is_none()),
                };
                states.extend(Some(parent).filter(|_| anonymous));
            }
        }
        Ok(())
    }

    /// Purges states, and leaves no trace of them in any file or in the index's log.
    pub fn wipe(&self, states: Vec<Key>, ancestors: bool) -> Result<()> {
        self.with_ballast(|| {
            self.purge(states.clone(), ancestors)?;
            self.chores.wait_for_write()?;
            self.collect()?;
            self.settle()
        })?;
        self.lay_ballast();
        Ok(())
    }
}
