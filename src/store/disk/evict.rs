//! Taking states off the disk, in the order of their ranks.

use parking_lot::MutexGuard;

use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::core::Core;
use crate::store::format::Key;
use crate::store::locks::{PATIENCE, stalled};
use crate::store::policy::eviction::{Rank, slack};

/// A budget that a write would pass.
pub struct Excess {
    /// Absent for the whole store's.
    pub tenant: Option<Key>,
    pub budget: u64,
    pub bytes: u64,
}

/// Which states may go. Those that a request holds never do.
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
    core: &'a Core,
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

impl Core {
    /// The highest rank that may leave this disk.
    pub(super) fn evictable(&self) -> Rank {
        if self.remote.is_some() { Rank::Kept } else { Rank::Head }
    }

    pub(super) fn evictor(&self) -> Result<Evictor<'_>> {
        Ok(Evictor {
            core: self,
            _alone: self.evicting.try_lock_for(PATIENCE).ok_or_else(stalled)?,
        })
    }

    /// Evicts whatever has gone unused since `since`.
    pub fn evict_idle(&self, since: Timestamp) -> Result<()> {
        let (highest, mut skipped) = (self.evictable(), 0);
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
    pub fn free(&self, excess: &Excess, texts: &[Key]) -> Result<Freed> {
        let freed = self.core.collect_garbage()?
            || self.make_room(excess, Reach::UpTo(self.core.evictable()))? == Freed::Something;
        if freed {
            Ok(Freed::Something)
        } else {
            self.make_room(excess, Reach::LastResort { texts })
        }
    }

    pub fn make_room(&self, excess: &Excess, reach: Reach) -> Result<Freed> {
        let slack = slack(excess.budget) as i64;
        let (mut wanted, mut skipped, mut freed) = (excess.bytes as i64 + slack, 0, Freed::Nothing);
        while wanted > 0 {
            // What is freed beyond the need must be cheap: heads go only when they must.
            let (reach, goal) = match wanted > slack {
                true => (reach, wanted - slack),
                false => (Reach::UpTo(Rank::Owned), wanted),
            };
            let victims = self.core.index.victims(excess.tenant, self.highest(reach), skipped)?;
            if victims.is_empty() {
                break;
            }
            let tally = self.evict(victims, reach, goal)?;
            wanted -= tally.garbage;
            skipped += tally.spared;
            freed = freed.max(tally.freed);
        }
        Ok(if self.core.collect_garbage()? { Freed::Something } else { freed })
    }

    fn highest(&self, reach: Reach) -> Rank {
        match reach {
            Reach::UpTo(rank) => rank,
            Reach::LastResort { .. } => self.core.evictable(),
        }
    }

    /// Evicts states in order until `goal` bytes are garbage.
    fn evict(&self, victims: Vec<Key>, reach: Reach, goal: i64) -> Result<Tally> {
        let core = self.core;
        let claim = core.locks.claim_free(victims.clone());
        // The index may lack a save's name, and no file would be removed anyway.
        if core.marks.any_doubt().is_some() {
            return Err(ErrorKind::Unavailable.because("the index is behind the disk; try again"));
        }
        // Holders come first: a turn declares its intent before it lets go of its state.
        let may_go = |key: Key| {
            core.waiting.live(key).is_none()
                && match reach {
                    Reach::UpTo(_) => !core.intents.names(key),
                    Reach::LastResort { .. } => !core.intents.keeps(key),
                }
        };
        let is_ours = |key: &Key| {
            claim.keys.contains(key)
                || matches!(reach, Reach::LastResort { texts } if texts.contains(key))
        };
        core.index.write(|change| {
            let mut tally = Tally::default();
            for key in victims {
                if tally.garbage >= goal {
                    break;
                }
                let row = change.state(key)?;
                match row.filter(|row| row.names.rank(true) <= self.highest(reach) && may_go(key)) {
                    Some(row) if is_ours(&key) => {
                        change.evict(&row, core.remote.is_some())?;
                        tally.garbage += change.settle_objects()?;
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
