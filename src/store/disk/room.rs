//! Promising room to writes, within the budgets and on the disk itself.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use super::evict::{Excess, Freed, Reach};
use super::failed;
use super::folder::Space;
use crate::domain::{Error, ErrorKind, Result};
use crate::store::core::Core;
use crate::store::format::Key;
use crate::store::locks::{PATIENCE, stalled};
use crate::store::policy::eviction::{Rank, headroom};

/// What a write leaves free on the file system, for the index to record it.
const INDEX_MARGIN: u64 = 256 << 10;
/// How often a write looks whether the one in its way has ended.
const LOOK_EVERY: Duration = Duration::from_millis(5);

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

/// Why a write does not fit yet.
struct Shortage {
    excess: Excess,
    /// No eviction could make it fit.
    hopeless: bool,
    /// It would fit but for writes in progress, which can be evicted once they end.
    temporary: bool,
}

impl Shortage {
    fn refusal(&self) -> Error {
        let whose = self.excess.tenant.map_or("--max-disk-gb", |_| "this tenant's `max_disk_gb`");
        ErrorKind::StorageFull.because(format!(
            "saved snapshots and conversations fill the disk budget of {} bytes; \
             delete some, or raise {whose}",
            self.excess.budget
        ))
    }
}

impl Core {
    /// Evicts until `bytes` more fit the budgets. If they never could, nothing is evicted. It waits
    /// for other writes that are in its way. `texts` are the states that the caller has claimed
    /// only to write their text.
    pub fn reserve(&self, tenant: Key, bytes: u64, texts: &[Key]) -> Result<Reservation<'_>> {
        self.find_space(bytes)?;
        let deadline = Instant::now() + PATIENCE;
        let (mut evictor, mut exhausted) = (None, false);
        loop {
            let mut reserved = self.reserved.lock();
            let Some(shortage) = self.shortage(&reserved, tenant, bytes) else {
                *reserved.entry(tenant).or_default() += bytes;
                return Ok(Reservation { core: self, tenant, bytes });
            };
            drop(reserved);
            if shortage.hopeless || exhausted {
                return Err(shortage.refusal());
            }
            // Whoever evicted meanwhile may have made the room, so look again first.
            let Some(alone) = &evictor else {
                evictor = Some(self.evictor()?);
                continue;
            };
            match alone.free(&shortage.excess, texts)? {
                Freed::Something => {}
                Freed::Nothing if !shortage.temporary => exhausted = true,
                _ if Instant::now() > deadline => return Err(stalled()),
                _ => {
                    // The write in the way may be waiting to evict.
                    evictor = None;
                    self.locks.stand_by(LOOK_EVERY);
                }
            }
        }
    }

    /// Counts bytes against the budgets, whether or not they fit.
    pub(super) fn hold_back(&self, (tenant, bytes): (Key, u64)) -> Reservation<'_> {
        *self.reserved.lock().entry(tenant).or_default() += bytes;
        Reservation { core: self, tenant, bytes }
    }

    /// The first budget that `bytes` more would pass: the tenant's, then the store's.
    fn shortage(&self, reserved: &HashMap<Key, u64>, tenant: Key, bytes: u64) -> Option<Shortage> {
        let whole = self.config.max_disk_bytes;
        let fixed = headroom(whole) + self.index.file_bytes() + self.folder.overhead();
        let own = reserved.get(&tenant).copied().unwrap_or(0);
        let quota = self.quotas.get(&tenant).map(|&quota| (Some(tenant), quota, 0, own));
        let mut budgets = quota.into_iter().chain([(None, whole, fixed, reserved.values().sum())]);
        budgets.find_map(|(tenant, budget, fixed, promised)| {
            let totals = self.index.totals(tenant);
            let kept = if self.evictable() == Rank::Kept { 0 } else { totals.kept as u64 };
            let wanted = totals.bytes as u64 + fixed + promised + bytes;
            (wanted > budget).then(|| Shortage {
                excess: Excess { tenant, budget, bytes: wanted - budget },
                hopeless: kept + fixed + bytes > budget,
                temporary: wanted - promised <= budget,
            })
        })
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
        let lacking = (bytes + headroom(budget)).saturating_sub(space.free);
        if lacking > 0 && bytes <= space.free + most as u64 {
            let excess = Excess { tenant: None, budget, bytes: lacking };
            let evictor = self.evictor()?;
            self.with_ballast(|| evictor.make_room(&excess, Reach::UpTo(up_to)))?;
        }
        Ok(())
    }
}
