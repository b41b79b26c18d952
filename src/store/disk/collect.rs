//! Making room. Eviction and deletion change only the index; the collector then removes the files
//! that nothing refers to and nobody pins, and only once the index has durably forgotten them.

use std::collections::HashSet;

use super::{Area, Purpose};
use crate::domain::{Error, ErrorKind, Result, Timestamp};
use crate::store::core::Core;
use crate::store::format::Key;
use crate::store::locks::{PATIENCE, stalled};
use crate::store::policy::eviction::{Rank, headroom, slack};

const BATCH: u32 = 512;

/// Room that is promised to one write.
pub struct Reservation<'a> {
    core: &'a Core,
    tenant: Key,
    bytes: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        *self.core.reserved.lock().entry(self.tenant).or_default() -= self.bytes;
    }
}

/// A budget that a write would pass.
struct Excess {
    /// Absent for the whole store's.
    tenant: Option<Key>,
    budget: u64,
    bytes: u64,
    /// No eviction could make it fit.
    hopeless: bool,
}

impl Excess {
    fn refusal(&self) -> Error {
        let whose = self.tenant.map_or("--max-disk-gb", |_| "this tenant's `max_disk_gb`");
        ErrorKind::StorageFull.because(format!(
            "saved snapshots and conversations fill the disk budget of {} bytes; \
             delete some, or raise {whose}",
            self.budget
        ))
    }
}

impl Core {
    /// The highest rank that may leave this disk.
    fn evictable(&self) -> Rank {
        if self.remote.is_some() { Rank::Kept } else { Rank::Head }
    }

    /// Evicts until `bytes` more fit the budgets. If they never could, nothing is evicted.
    pub fn reserve(&self, tenant: Key, bytes: u64, purpose: Purpose) -> Result<Reservation<'_>> {
        let mut exhausted = false;
        loop {
            let mut reserved = self.reserved.lock();
            let whole = self.config.max_disk_bytes;
            let fixed = headroom(whole) + self.index.file_bytes() + self.folder.overhead();
            let own = reserved.get(&tenant).copied().unwrap_or(0);
            let quota = self.quotas.get(&tenant).map(|&quota| (Some(tenant), quota, 0, own));
            let budgets = quota.into_iter().chain([(None, whole, fixed, reserved.values().sum())]);
            let mut passed = budgets.filter_map(|(tenant, budget, fixed, promised)| {
                let totals = self.index.totals(tenant);
                let kept = if self.evictable() == Rank::Kept { 0 } else { totals.kept as u64 };
                let wanted = totals.bytes as u64 + fixed + promised + bytes;
                let hopeless = kept + fixed + bytes > budget;
                (wanted > budget).then(|| Excess {
                    tenant,
                    budget,
                    bytes: wanted - budget,
                    hopeless,
                })
            });
            let Some(excess) = passed.next().filter(|_| bytes > 0 && purpose != Purpose::Delete)
            else {
                *reserved.entry(tenant).or_default() += bytes;
                return Ok(Reservation { core: self, tenant, bytes });
            };
            drop(reserved);
            if excess.hopeless || exhausted {
                return Err(excess.refusal());
            }
            exhausted = !self.make_room(&excess)?;
        }
    }

    /// Says whether anything was freed.
    fn make_room(&self, excess: &Excess) -> Result<bool> {
        let freed = self.collect_garbage()?;
        if freed {
            return Ok(true);
        }
        let mut wanted = (excess.bytes + slack(excess.budget)) as i64;
        let (mut skipped, mut evicted) = (0, false);
        while wanted > 0 {
            // What is freed beyond the need must be cheap: heads go only when they must.
            let needed = wanted > slack(excess.budget) as i64;
            let up_to = if needed { self.evictable() } else { Rank::Owned };
            let victims = self.index.victims(excess.tenant, up_to, skipped)?;
            if victims.is_empty() {
                break;
            }
            let goal = if needed { wanted - slack(excess.budget) as i64 } else { wanted };
            let (freed, spared, count) = self.evict(victims, goal)?;
            (wanted, skipped, evicted) = (wanted - freed, skipped + spared, evicted || count > 0);
        }
        Ok(self.collect_garbage()? || evicted)
    }

    /// Evicts states in order until `goal` bytes are garbage. Gives those bytes, and how many
    /// states were spared and evicted.
    fn evict(&self, victims: Vec<Key>, goal: i64) -> Result<(i64, u32, u32)> {
        let claim = self.locks.claim_free(victims.clone());
        self.index.write(|change| {
            let (mut freed, mut spared, mut evicted) = (0, 0, 0);
            for key in victims {
                if freed >= goal {
                    break;
                }
                let in_use = self.waiting.live(key).is_some() || self.intents.is_pinned(key);
                let idle = claim.keys.contains(&key) && !in_use;
                match change.state(key)? {
                    Some(row) if idle && row.names.rank(true) <= self.evictable() => {
                        change.evict(&row, self.remote.is_some())?;
                        freed += change.settle_objects()?;
                        evicted += 1;
                    }
                    _ => spared += 1,
                }
            }
            Ok((freed, spared, evicted))
        })
    }

    /// Evicts whatever has gone unused since `since`.
    pub fn evict_idle(&self, since: Timestamp) -> Result<()> {
        let mut skipped = 0;
        loop {
            let idle = self.index.idle(since, self.evictable(), skipped)?;
            if idle.is_empty() {
                return Ok(());
            }
            skipped += self.evict(idle, i64::MAX)?.1;
        }
    }

    pub fn collect(&self) -> Result<()> {
        self.resolve_doubts()?;
        self.collect_garbage().map(drop)
    }

    /// Says whether a file was removed.
    fn collect_garbage(&self) -> Result<bool> {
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
            let mut held_back = Vec::new();
            let doomed = self.index.write(|change| {
                let mut doomed = Vec::new();
                for &key in &claim.keys {
                    if let Some((tenant, bytes)) = change.forget_garbage(key)? {
                        doomed.push(key);
                        held_back.push((tenant, bytes));
                    }
                }
                Ok((doomed, held_back.iter().map(|&it| self.hold_back(it)).collect::<Vec<_>>()))
            });
            let (doomed, _held_back) = doomed?;
            doomed.iter().for_each(|&key| self.ram.forget(key));
            removed |= !doomed.is_empty();
            let remove = |key: &Key| self.folder.remove(&self.folder.path(Area::Objects, *key));
            self.index.sync().and_then(|()| doomed.iter().try_for_each(remove)).inspect_err(
                |_| {
                    self.unswept.store(true, std::sync::atomic::Ordering::Relaxed);
                },
            )?;
        }
        if removed {
            self.folder.sync(&[self.folder.area(Area::Objects)])?;
        }
        Ok(removed)
    }

    fn hold_back(&self, (tenant, bytes): (Key, u64)) -> Reservation<'_> {
        *self.reserved.lock().entry(tenant).or_default() += bytes;
        Reservation { core: self, tenant, bytes }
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
                    if self.waiting.condemn(key, || named || self.intents.is_pinned(key)) {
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
