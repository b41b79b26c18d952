//! Whether files that the index does not know may be about, as after a crash.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// It counts, so that a sweep answers only for what was left before it began.
pub struct Strays {
    noted: AtomicU64,
    swept: AtomicU64,
}

impl Strays {
    pub fn possible() -> Self {
        Self { noted: 1.into(), swept: 0.into() }
    }

    pub fn note(&self) {
        self.noted.fetch_add(1, SeqCst);
    }

    /// What to give `cleared` after a sweep. Nothing, if none is needed.
    pub fn pending(&self) -> Option<u64> {
        Some(self.noted.load(SeqCst)).filter(|&noted| noted > self.swept.load(SeqCst))
    }

    pub fn cleared(&self, pending: u64) {
        self.swept.fetch_max(pending, SeqCst);
    }
}
