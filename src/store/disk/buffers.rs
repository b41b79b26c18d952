//! Buffers that are used again, because filling fresh pages costs several times the copy.

use parking_lot::Mutex;

const KEPT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Buffers(Mutex<Vec<Vec<u8>>>);

impl Buffers {
    /// Lends the one whose length is nearest to `bytes`, so that a checkpoint finds its own again.
    pub fn with<T>(&self, bytes: usize, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut idle = self.0.lock();
        let nearest = (0..idle.len()).min_by_key(|&at| idle[at].len().abs_diff(bytes));
        let mut buffer = nearest.map(|at| idle.swap_remove(at)).unwrap_or_default();
        drop(idle);
        let outcome = work(&mut buffer);
        let mut idle = self.0.lock();
        if idle.iter().chain([&buffer]).map(Vec::capacity).sum::<usize>() <= KEPT_BYTES {
            idle.push(buffer);
        }
        outcome
    }
}
