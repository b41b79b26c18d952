//! Naming states, and keeping them: through crashes, damage, full disks and tight budgets.

mod budgets;
mod damage;
mod format;
mod full_disk;
mod naming;
mod restoring;
mod transfer;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::support::files;

/// What `du` says, less the folders.
fn disk_use(folder: &Path) -> u64 {
    files(folder)
        .iter()
        .filter_map(|file| file.metadata().ok())
        .map(|file| file.blocks() * 512)
        .sum()
}

pub fn holds(folder: &Path, marker: &str) -> bool {
    let has =
        |bytes: Vec<u8>| bytes.windows(marker.len()).any(|window| window == marker.as_bytes());
    files(folder).iter().any(|file| std::fs::read(file).is_ok_and(has))
}
