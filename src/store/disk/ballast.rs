//! Freeing space takes some: a ledger, and the index's log. So a file holds that much in reserve.

use std::sync::atomic::Ordering::SeqCst;

use super::Folder;
use crate::domain::{ErrorKind, Result};
use crate::store::core::Core;
use crate::store::policy::eviction::headroom;

const NAME: &str = "ballast";
const MAX_BYTES: u64 = 1 << 20;

impl Folder {
    /// The index cannot be opened without a little room. Recovery lays the ballast again.
    pub fn make_room_to_start(&self) -> Result<()> {
        match self.space() {
            Some(space) if space.free < MAX_BYTES => self.remove(&self.root().join(NAME)),
            _ => Ok(()),
        }
    }
}

impl Core {
    /// As much of it as the disk takes.
    pub fn lay_ballast(&self) {
        let path = self.folder.root().join(NAME);
        let bytes = (headroom(self.config.max_disk_bytes) / 4).min(MAX_BYTES);
        if self.ballast_borrowers.load(SeqCst) > 0
            || path.metadata().is_ok_and(|about| about.len() == bytes)
        {
            return;
        }
        // Not zeros, which a compressing file system would not store.
        let mut noise = vec![0; bytes as usize];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        if let Err(error) = self.folder.write(&path, &[&noise]) {
            tracing::warn!(%error, "cannot set disk space aside for deleting");
        }
    }

    /// Runs work that frees space, and once more with the ballast's room if the disk is full.
    pub fn with_ballast<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        match work() {
            Err(error) if error.kind == ErrorKind::StorageFull => {
                self.ballast_borrowers.fetch_add(1, SeqCst);
                let outcome =
                    self.folder.remove(&self.folder.root().join(NAME)).and_then(|()| work());
                self.ballast_borrowers.fetch_sub(1, SeqCst);
                // At once, or a write that frees nothing would take the room.
                self.lay_ballast();
                outcome
            }
            outcome => outcome,
        }
    }
}
