//! Eviction and deletion change only the index; the collector then removes the files that nothing
//! refers to and nobody pins, and only once the index has durably forgotten them.

use super::Area;
use super::Disk;
use crate::domain::Result;
use crate::store::format::Key;
use crate::store::locks::lock;

const BATCH: u32 = 512;

impl Disk {
    pub fn collect(&self) -> Result<()> {
        self.reconcile_index()?;
        self.collect_garbage().map(drop)
    }

    /// Says whether a file was removed.
    pub(super) fn collect_garbage(&self) -> Result<bool> {
        let _alone = lock(&self.collecting)?;
        if self.index.totals(None).garbage == 0 || self.index.has_newer_files()? {
            return Ok(false);
        }
        let (mut after, mut removed) = (Vec::new(), false);
        loop {
            let garbage = self.index.garbage_after(&after, BATCH)?;
            let Some(last) = garbage.last() else { break };
            after = last.0.to_vec();
            let claim = self.in_use.files().claim_idle(garbage);
            if claim.keys.is_empty() || self.index_is_behind() {
                continue;
            }
            // The bytes stay counted until the files are gone.
            let (forgotten, _counted): (Vec<_>, Vec<_>) = self.index.write(|change| {
                let mut forgotten = Vec::new();
                for &key in &claim.keys {
                    if let Some((tenant, bytes)) = change.forget_garbage(key)? {
                        forgotten.push((key, self.budgets.overdraw(tenant, bytes)));
                    }
                }
                Ok(forgotten.into_iter().unzip())
            })?;
            forgotten.iter().for_each(|&key| (self.on_remove)(key));
            removed |= !forgotten.is_empty();
            let remove = |key: &Key| self.folder.remove(&self.folder.path(Area::Objects, *key));
            let outcome = self.index.sync().and_then(|()| forgotten.iter().try_for_each(remove));
            outcome.inspect_err(|_| self.strays.note())?;
        }
        if removed {
            self.folder.sync(&[self.folder.area(Area::Objects)])?;
        }
        Ok(removed)
    }

    /// Deletes those of `states` that have no name, and gives the states that they were computed
    /// from. Their files go with the next collection.
    pub fn delete_unnamed(&self, states: &[Key]) -> Result<Vec<Key>> {
        self.reconcile_index()?;
        let mut parents = Vec::new();
        for batch in states.chunks(BATCH as usize) {
            let _claim = self.in_use.files().claim(batch.to_vec())?;
            self.index.write(|change| {
                for &key in batch {
                    let row = change.state(key)?;
                    let parent = match (&row, self.in_use.get(key)) {
                        (Some(row), _) => row.parent,
                        (None, pinned) => pinned.and_then(|it| Some(it.scope().state(it.parent?))),
                    };
                    if row.as_ref().is_none_or(|row| !row.names.any()) && self.in_use.delete(key) {
                        change.replace_state(row.as_ref(), None)?;
                        parents.extend(parent);
                    }
                }
                Ok(())
            })?;
        }
        Ok(parents)
    }
}
