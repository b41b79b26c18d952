//! Taking states off the disk, the least recently used first. Those in use are spared.

use parking_lot::MutexGuard;

use super::Disk;
use super::budgets::Shortage;
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::eviction::{Rank, slack};
use crate::store::format::Key;
use crate::store::locks::lock;

/// The right to evict. Two at once would each find the other's victims taken, and give up.
pub struct Evictor<'a> {
    disk: &'a Disk,
    _alone: MutexGuard<'a, ()>,
}

#[derive(Default)]
struct Tally {
    garbage: i64,
    evicted: u32,
    spared: u32,
}

impl Disk {
    pub(super) fn evictor(&self) -> Result<Evictor<'_>> {
        Ok(Evictor { disk: self, _alone: lock(&self.evicting)? })
    }

    /// Evicts whatever has gone unused since `since`.
    pub fn evict_idle(&self, since: Timestamp) -> Result<()> {
        let (highest, mut tally) = (self.guarantee.evicts_up_to, Tally::default());
        loop {
            let idle = self.index.idle(since, highest, tally.spared)?;
            if idle.is_empty() {
                return Ok(());
            }
            self.evictor()?.evict(idle, highest, None, &mut tally)?;
        }
    }
}

impl Evictor<'_> {
    /// Evicts states of any rank up to `highest`, and says whether that freed anything.
    pub fn make_room(&self, shortage: &Shortage, highest: Rank) -> Result<bool> {
        let (goal, mut tally) =
            ((shortage.bytes + slack(shortage.budget)) as i64, Tally::default());
        self.disk.record_uses()?;
        while tally.garbage < goal {
            let victims = self.disk.index.victims(shortage.tenant, highest, tally.spared)?;
            if victims.is_empty() {
                break;
            }
            self.evict(victims, highest, Some(goal), &mut tally)?;
        }
        Ok(self.disk.collect_garbage()? || tally.evicted > 0)
    }

    /// Evicts states in order until `goal` bytes are garbage. Without one, all go.
    fn evict(
        &self,
        victims: Vec<Key>,
        highest: Rank,
        goal: Option<i64>,
        tally: &mut Tally,
    ) -> Result<()> {
        let (disk, in_use) = (self.disk, &self.disk.in_use);
        let claim = in_use.files().claim_idle(victims.clone());
        // The index may lack a save's name, and no file would be removed anyway.
        if disk.index_is_behind() {
            return Err(ErrorKind::Unavailable.because("the index is behind the disk; try again"));
        }
        // Pins are checked first, since an import declares its intent before it drops its pin.
        let may_go = |key| {
            claim.keys.contains(&key) && in_use.get(key).is_none() && !in_use.is_being_named(key)
        };
        disk.index.write(|change| {
            for key in victims {
                if goal.is_some_and(|goal| tally.garbage >= goal) {
                    break;
                }
                match change.state(key)? {
                    Some(row)
                        if row.is_evictable(disk.guarantee)
                            && row.rank() <= highest
                            && may_go(key) =>
                    {
                        tally.garbage += change.evict(&row)?;
                        tally.evicted += 1;
                    }
                    _ => tally.spared += 1,
                }
            }
            Ok(())
        })
    }
}
