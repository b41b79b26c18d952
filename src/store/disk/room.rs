//! Making room, within the budgets and on the disk itself.

use std::io;

use super::folder::Space;
use super::{Purpose, failed};
use crate::domain::{Error, ErrorKind, Result, Timestamp};
use crate::store::core::Core;
use crate::store::format::Key;
use crate::store::policy::eviction::{Rank, headroom, slack};

/// What a write leaves free on the file system, for the index to record it.
const INDEX_MARGIN: u64 = 256 << 10;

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
        let needs_room = bytes > 0 && purpose != Purpose::Delete;
        if needs_room {
            self.find_space(bytes)?;
        }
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
            let Some(excess) = passed.next().filter(|_| needs_room) else {
                *reserved.entry(tenant).or_default() += bytes;
                return Ok(Reservation { core: self, tenant, bytes });
            };
            drop(reserved);
            if excess.hopeless || exhausted {
                return Err(excess.refusal());
            }
            exhausted = !self.collect_garbage()? && !self.make_room(&excess, self.evictable())?;
        }
    }

    /// Refuses a write that the file system could take only with no room left for the index.
    fn find_space(&self, bytes: u64) -> Result<()> {
        let is_short = |margin| self.folder.space().filter(|space| space.free < bytes + margin);
        let promised: u64 = self.reserved.lock().values().sum();
        let Some(space) = is_short(promised + headroom(self.config.max_disk_bytes)) else {
            return Ok(());
        };
        if let Err(error) = self.yield_cache(bytes + promised, space) {
            tracing::debug!(%error, "cached states could not make way on a full disk");
        }
        is_short(INDEX_MARGIN).map_or(Ok(()), |_| Err(failed(io::ErrorKind::StorageFull.into())))
    }

    /// A budget can be larger than what its disk has left. Cached states then make way, but
    /// nothing that is listed, since the shortage may be another program's and soon over.
    fn yield_cache(&self, bytes: u64, space: Space) -> Result<()> {
        let (budget, totals) =
            (space.size.min(self.config.max_disk_bytes), self.index.totals(None));
        let (up_to, most) = match self.remote {
            Some(_) => (Rank::Kept, totals.bytes),
            None => (Rank::Owned, totals.bytes - totals.kept),
        };
        let excess = Excess {
            tenant: None,
            budget,
            bytes: (bytes + headroom(budget)).saturating_sub(space.free),
            hopeless: bytes > space.free + most as u64,
        };
        if excess.bytes > 0 && !excess.hopeless {
            self.with_ballast(|| self.make_room(&excess, up_to))?;
        }
        Ok(())
    }

    /// Says whether anything was freed.
    fn make_room(&self, excess: &Excess, highest: Rank) -> Result<bool> {
        let mut wanted = (excess.bytes + slack(excess.budget)) as i64;
        let (mut skipped, mut evicted) = (0, false);
        while wanted > 0 {
            // What is freed beyond the need must be cheap: heads go only when they must.
            let needed = wanted > slack(excess.budget) as i64;
            let up_to = if needed { highest } else { Rank::Owned };
            let victims = self.index.victims(excess.tenant, up_to, skipped)?;
            if victims.is_empty() {
                break;
            }
            let goal = if needed { wanted - slack(excess.budget) as i64 } else { wanted };
            let (freed, spared, count) = self.evict(victims, up_to, goal)?;
            (wanted, skipped, evicted) = (wanted - freed, skipped + spared, evicted || count > 0);
        }
        Ok(self.collect_garbage()? || evicted)
    }

    /// Evicts states in order until `goal` bytes are garbage. Gives those bytes, and how many
    /// states were spared and evicted.
    fn evict(&self, victims: Vec<Key>, up_to: Rank, goal: i64) -> Result<(i64, u32, u32)> {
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
                    Some(row) if idle && row.names.rank(true) <= up_to => {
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
            skipped += self.evict(idle, self.evictable(), i64::MAX)?.1;
        }
    }

    pub(super) fn hold_back(&self, (tenant, bytes): (Key, u64)) -> Reservation<'_> {
        *self.reserved.lock().entry(tenant).or_default() += bytes;
        Reservation { core: self, tenant, bytes }
    }
}
