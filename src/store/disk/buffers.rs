//! Read buffers that are used again, because filling fresh pages costs several times the copy.

use parking_lot::Mutex;

const KEPT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Buffers(Mutex<Vec<Vec<u8>>>);

impl Buffers {
    pub fn with<T>(&self, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut buffer = self.0.lock().pop().unwrap_or_default();
        let outcome = work(&mut buffer);
        let mut idle = self.0.lock();
        if idle.iter().chain([&buffer]).map(Vec::capacity).sum::<usize>() <= KEPT_BYTES {
            idle.push(buffer);
        }
        outcome
    }
}
