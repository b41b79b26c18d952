//! Finding stored states by prefix, and remembering when each was last used.

use std::sync::atomic::Ordering::Relaxed;

use super::Disk;
use crate::domain::{Result, StateId, Timestamp};
use crate::store::format::{Key, Scope};

const MAX_UNRECORDED_USES: usize = 16 << 10;

impl Disk {
    /// The states that were stored under a prefix, newest first. A miss seldom asks the index.
    pub fn find(&self, scope: &Scope, prefix: Key, limit: usize) -> Result<Vec<StateId>> {
        if !self.filter.may_hold(prefix) {
            return Ok(Vec::new());
        }
        let rows = self.enter().and_then(|_open| self.index.find(prefix, limit))?;
        Ok(rows.iter().map(|row| StateId(scope.mask(row.key, row.masked_id))).collect())
    }

    pub fn refill_filter(&self) -> Result<()> {
        self.filter.refill_if_stale(|| {
            let mut after = Vec::new();
            loop {
                let keys =
                    self.enter().and_then(|_open| self.index.prefixes_after(&after, 1024))?;
                let Some(last) = keys.last() else { return Ok(()) };
                after = last.0.to_vec();
                self.filter.add(&keys);
            }
        })
    }

    /// The time, but never before an earlier use, so that a clock's step back evicts nothing new.
    pub(super) fn use_time(&self) -> Timestamp {
        let later = |last: i64| self.now().0.max(last + 1);
        Timestamp(later(self.latest_use.update(Relaxed, Relaxed, later)))
    }

    pub fn note_use(&self, state: Key) {
        let mut uses = self.uses.lock();
        if uses.len() < MAX_UNRECORDED_USES {
            uses.insert(state, self.use_time());
        }
    }

    pub fn record_uses(&self) -> Result<()> {
        let uses = std::mem::take(&mut *self.uses.lock());
        if uses.is_empty() {
            return Ok(());
        }
        let recorded = self
            .index
            .write(|change| uses.iter().try_for_each(|(&key, &at)| change.touch(key, at)));
        // Kept for the next try, or a full disk would make what is in use look idle.
        recorded.inspect_err(|_| uses.into_keys().for_each(|key| self.note_use(key)))
    }
}
