//! Tells a slow thread from a stuck one, for the server's watchdog.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const WAITING: u8 = 0;
const MOVED: u8 = 1;
const STILL: u8 = 2;

/// One thread's sign of life. It starts out waiting.
pub struct Pulse(AtomicU8);

impl Pulse {
    pub const fn new() -> Self {
        Self(AtomicU8::new(WAITING))
    }

    pub fn beat(&self) {
        self.0.store(MOVED, Relaxed);
    }

    /// Runs what may take any time without being stuck. It counts as a beat.
    pub fn wait<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.0.store(WAITING, Relaxed);
        let outcome = wait();
        self.beat();
        outcome
    }
}

/// Whether each thread waits, or has moved since this last said yes.
pub fn all_alive(pulses: &[&Pulse]) -> bool {
    let alive = pulses.iter().all(|pulse| pulse.0.load(Relaxed) != STILL);
    for pulse in pulses.iter().filter(|_| alive) {
        pulse.0.compare_exchange(MOVED, STILL, Relaxed, Relaxed).ok();
    }
    alive
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stuck_thread_shows_and_slow_ones_need_not_move_together() {
        let (a, b) = (Pulse::new(), Pulse::new());
        let alive = || all_alive(&[&a, &b]);
        a.beat();
        b.beat();
        assert!(alive());
        a.beat();
        assert!(!alive() && !alive());
        b.beat();
        assert!(alive());
        a.wait(|| b.wait(|| assert!(alive() && alive())));
    }
}
