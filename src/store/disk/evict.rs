//! Taking states off the disk, in the order of their ranks.

use parking_lot::MutexGuard;

use super::Disk;
use super::budgets::Shortage;
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::format::Key;
use crate::store::locks::lock;
use crate::store::policy::eviction::{Rank, slack};

/// Which states may go. Those that a request pins never do.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    /// Not the latest turns, whose rank the index does not know until their ledger is written.
    UpTo(Rank),
    /// The latest turns too, or they could fill the disk and leave no room for their own ledgers.
    /// The caller has claimed `texts`, and needs none of their pieces.
    LastResort { texts: &'a [Key] },
}

/// The right to evict. Two at once would each find the other's victims taken, and give up.
pub struct Evictor<'a> {
    disk: &'a Disk,
    _alone: MutexGuard<'a, ()>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freed {
    #[default]
    Nothing,
    /// A state could go, but another write has claimed it for now.
    NotYet,
    Something,
}

#[derive(Default)]
struct Tally {
    garbage: i64,
    spared: u32,
    freed: Freed,
}

impl Disk {
    pub(super) fn evictor(&self) -> Result<Evictor<'_>> {
        Ok(Evictor { disk: self, _alone: lock(&self.evicting)? })
    }

    /// Evicts whatever has gone unused since `since`.
    pub fn evict_idle(&self, since: Timestamp) -> Result<()> {
        let (highest, mut skipped) = (self.guarantee.evicts_up_to, 0);
        loop {
            let idle = self.index.idle(since, highest, skipped)?;
            if idle.is_empty() {
                return Ok(());
            }
            skipped += self.evictor()?.evict(idle, Reach::UpTo(highest), i64::MAX)?.spared;
        }
    }
}

impl Evictor<'_> {
    /// Takes the first of the ways to make room that frees anything.
    pub fn free(&self, shortage: &Shortage, texts: &[Key]) -> Result<Freed> {
        let freed = self.disk.collect_garbage()?
            || self.make_room(shortage, Reach::UpTo(self.disk.guarantee.evicts_up_to))?
                == Freed::Something;
        if freed {
            Ok(Freed::Something)
        } else {
            self.make_room(shortage, Reach::LastResort { texts })
        }
    }

    pub fn make_room(&self, shortage: &Shortage, reach: Reach) -> Result<Freed> {
        let slack = slack(shortage.budget) as i64;
        let (mut wanted, mut skipped, mut freed) =
            (shortage.bytes as i64 + slack, 0, Freed::Nothing);
        while wanted > 0 {
            // What is freed beyond the need must be cheap: heads go only when they must.
            let (reach, goal) = match wanted > slack {
                true => (reach, wanted - slack),
                false => (Reach::UpTo(Rank::Owned), wanted),
            };
            let victims = self.disk.index.victims(shortage.tenant, self.highest(reach), skipped)?;
            if victims.is_empty() {
                break;
            }
            let tally = self.evict(victims, reach, goal)?;
            wanted -= tally.garbage;
            skipped += tally.spared;
            freed = freed.max(tally.freed);
        }
        Ok(if self.disk.collect_garbage()? { Freed::Something } else { freed })
    }

    fn highest(&self, reach: Reach) -> Rank {
        match reach {
            Reach::UpTo(rank) => rank,
            Reach::LastResort { .. } => self.disk.guarantee.evicts_up_to,
        }
    }

    /// Evicts states in order until `goal` bytes are garbage.
    fn evict(&self, victims: Vec<Key>, reach: Reach, goal: i64) -> Result<Tally> {
        let disk = self.disk;
        let claim = disk.in_use.files().claim_free(victims.clone());
        // The index may lack a save's name, and no file would be removed anyway.
        if disk.marks.index_is_behind() {
            return Err(ErrorKind::Unavailable.because("the index is behind the disk; try again"));
        }
        // Pins are checked first, since a turn declares its intent before it drops its pin.
        let may_go = |key: Key| {
            disk.in_use.get(key).is_none()
                && match reach {
                    Reach::UpTo(_) => !disk.in_use.is_being_named(key),
                    Reach::LastResort { .. } => !disk.in_use.is_being_kept(key),
                }
        };
        let is_ours = |key: &Key| {
            claim.keys.contains(key)
                || matches!(reach, Reach::LastResort { texts } if texts.contains(key))
        };
        disk.index.write(|change| {
            let mut tally = Tally::default();
            for key in victims {
                if tally.garbage >= goal {
                    break;
                }
                let row = change.state(key)?;
                match row.filter(|row| row.names.rank(true) <= self.highest(reach) && may_go(key)) {
                    Some(row) if is_ours(&key) => {
                        change.evict(&row, disk.guarantee)?;
                        tally.garbage += change.apply_object_changes()?;
                        tally.freed = Freed::Something;
                    }
                    Some(_) => {
                        tally.spared += 1;
                        tally.freed = tally.freed.max(Freed::NotYet);
                    }
                    None => tally.spared += 1,
                }
            }
            Ok(tally)
        })
    }
}
