//! Shares the slots' memory among jobs, by the banker's algorithm: a job gets more only if all could
//! still finish, one after another. So a job may wait, but none loses its state half way. Pure.

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub held: u64,
    /// The most that it may come to hold.
    pub most: u64,
}

impl Claim {
    pub fn need(&self) -> u64 {
        self.most.saturating_sub(self.held)
    }

    /// A job that is alone never waits.
    pub fn within(self, total: u64) -> Self {
        Self { held: self.held.min(total), most: self.most.min(total) }
    }
}

/// A parked job may get a slot only after the running ones have finished, and need not be the first
/// of the parked. So no other job counts on its memory.
pub fn all_can_finish(total: u64, mut running: Vec<Claim>, parked: &[Claim]) -> bool {
    let held = running.iter().chain(parked).map(|claim| claim.held).sum();
    let Some(mut free) = total.checked_sub(held) else { return false };
    running.sort_by_key(Claim::need);
    for claim in running {
        if claim.need() > free {
            return false;
        }
        free += claim.held;
    }
    parked.iter().all(|claim| claim.need() <= free)
}
