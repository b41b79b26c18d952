//! Freeing space takes some: a ledger, and the index's log. So a file holds that much in reserve.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::folder::{BALLAST, Folder, MAX_BALLAST_BYTES};
use crate::domain::{ErrorKind, Result};

pub struct Ballast {
    bytes: u64,
    /// Calls that are using its room.
    borrowers: AtomicUsize,
}

impl Ballast {
    pub fn new(bytes: u64) -> Self {
        Self { bytes: bytes.min(MAX_BALLAST_BYTES), borrowers: AtomicUsize::new(0) }
    }

    /// Writes as much of the file as the disk takes.
    pub fn lay(&self, folder: &Folder) {
        let path = folder.root().join(BALLAST);
        let is_laid = path.metadata().is_ok_and(|about| about.len() == self.bytes);
        if is_laid || self.borrowers.load(SeqCst) > 0 {
            return;
        }
        // Not zeros, which a compressing file system would not store.
        let mut noise = vec![0; self.bytes as usize];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        if let Err(error) = folder.write(&path, &[&noise]) {
            tracing::warn!(%error, "cannot set disk space aside for deleting");
        }
    }

    /// Runs `work`, and once more with the file's room if the disk is full.
    pub fn lend<T>(&self, folder: &Folder, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        match work() {
            Err(error) if error.kind == ErrorKind::StorageFull => {
                self.borrowers.fetch_add(1, SeqCst);
                let outcome = folder.remove(&folder.root().join(BALLAST)).and_then(|()| work());
                self.borrowers.fetch_sub(1, SeqCst);
                // At once, or a write that frees nothing would take the room.
                self.lay(folder);
                outcome
            }
            outcome => outcome,
        }
    }
}
