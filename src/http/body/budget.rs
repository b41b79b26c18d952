//! The memory that all open requests' bodies may take together. Each is charged for what has
//! arrived, not for what it declares, so a client that only promises a large body holds nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::domain::{ErrorKind, Result};
use crate::http::limits;

/// The bytes that are charged now.
#[derive(Clone, Default)]
pub struct Budget(Arc<AtomicUsize>);

/// One request's part of the budget, given back when it is dropped.
pub struct Share {
    budget: Budget,
    bytes: AtomicUsize,
}

impl Budget {
    pub fn share(&self) -> Arc<Share> {
        Arc::new(Share { budget: self.clone(), bytes: 0.into() })
    }
}

impl Share {
    pub fn grow(&self, more: usize) -> Result<()> {
        let held = self.bytes.load(Relaxed);
        let charge = charged(held + more) - charged(held);
        let fits = |total| Some(total + charge).filter(|&total| total <= limits::BODIES_BYTES);
        self.budget.0.try_update(Relaxed, Relaxed, fits).map_err(|_| {
            ErrorKind::Overloaded.because(format!(
                "the bodies of open requests are at their limit of {} MiB together; retry shortly",
                limits::BODIES_BYTES >> 20
            ))
        })?;
        self.bytes.store(held + more, Relaxed);
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(charged(*self.bytes.get_mut()), Relaxed);
    }
}

fn charged(bytes: usize) -> usize {
    bytes.saturating_sub(limits::SMALL_BODY_BYTES)
}
