//! How long to wait before starting a worker again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(30);
/// A worker that lived this long was not in a crash loop.
const STEADY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn after(&mut self, lifetime: Duration) -> Duration {
        self.0 = if lifetime >= STEADY { FIRST } else { (self.0 * 2).clamp(FIRST, LONGEST) };
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_loop_waits_ever_longer_and_a_steady_worker_resets_it() {
        let mut backoff = Backoff::default();
        let waits: Vec<u128> = (0..11).map(|_| backoff.after(Duration::ZERO).as_millis()).collect();
        assert_eq!(waits, [100, 200, 400, 800, 1600, 3200, 6400, 12800, 25600, 30000, 30000]);
        assert_eq!(backoff.after(STEADY), FIRST);
    }
}
