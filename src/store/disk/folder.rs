//! The store's folder, which one process owns at a time.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::files::{Files, private};
use crate::domain::{Error, ErrorKind, Result};
use crate::store::format::{HEADER_BYTES, Key};
use crate::sys::in_parallel;

/// Flushes that wait together share one commit of the file system's journal.
const SYNC_THREADS: usize = 8;
pub const BALLAST: &str = "ballast";
pub const MAX_BALLAST_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// Immutable files: pieces, chunks, states' manifests and pages.
    Objects,
    /// One for each conversation, stored response and receipt.
    Ledgers,
    /// Files being written, before they are renamed into place.
    Pending,
}

const AREAS: [Area; 3] = [Area::Objects, Area::Ledgers, Area::Pending];

pub struct Folder {
    files: Arc<dyn Files>,
    root: PathBuf,
    block: u64,
    lock: Mutex<Option<File>>,
    /// For each area, how many syncs of it have begun, and the latest that succeeded.
    syncs: [(AtomicU64, Mutex<u64>); 3],
}

/// The file system's bytes.
pub struct Space {
    pub size: u64,
    pub free: u64,
}

pub fn failed(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::StorageFull
            .because("the disk that holds --snapshot-dir is full; free space or delete snapshots"),
        _ => ErrorKind::Unavailable
            .because(format!("the disk that holds --snapshot-dir failed: {error}; try again")),
    }
}

impl Folder {
    pub fn open(root: &Path, files: Arc<dyn Files>) -> Result<Self> {
        let unusable = |error: io::Error| {
            ErrorKind::Unavailable.because(format!(
                "cannot use {} for snapshots: {error}; give --snapshot-dir a writable folder",
                root.display()
            ))
        };
        let make = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        make(root).map_err(unusable)?;
        let lock = private().open(root.join("lock")).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => ErrorKind::Conflict.because(format!(
                "another snapserve is using {}; stop it, or give this one its own --snapshot-dir",
                root.display()
            )),
            TryLockError::Error(error) => unusable(error),
        })?;
        // Network file systems report their transfer size here.
        let block = lock.metadata().map_err(unusable)?.blksize().clamp(512, 4096);
        let (lock, syncs) = (Mutex::new(Some(lock)), Default::default());
        let folder = Self { files, root: root.to_owned(), block, lock, syncs };
        AREAS.iter().try_for_each(|&area| make(&folder.area(area))).map_err(unusable)?;
        // The index cannot be opened without a little room. Recovery lays the ballast again.
        if folder.space().is_some_and(|space| space.free < MAX_BALLAST_BYTES) {
            folder.remove(&root.join(BALLAST))?;
        }
        Ok(folder)
    }

    pub fn unlock(&self) {
        // Explicit, because a child that is being spawned shares the descriptor for a moment.
        if let Some(Err(error)) = self.lock.lock().take().map(|file| file.unlock()) {
            tracing::warn!(%error, "cannot unlock the snapshot folder");
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn area(&self, area: Area) -> PathBuf {
        self.root.join(match area {
            Area::Objects => "objects",
            Area::Ledgers => "conversations",
            Area::Pending => "pending",
        })
    }

    pub fn path(&self, area: Area, key: Key) -> PathBuf {
        self.area(area).join(key.to_string())
    }

    /// What a file with this payload takes on disk.
    pub fn cost(&self, payload: usize) -> u64 {
        ((HEADER_BYTES + payload) as u64).next_multiple_of(self.block)
    }

    pub fn length(&self, area: Area, key: Key) -> Result<Option<u64>> {
        match fs::metadata(self.path(area, key)) {
            Ok(about) => Ok(Some(about.len())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    /// What the folders themselves take.
    pub fn overhead(&self) -> u64 {
        let size = |&area| fs::metadata(self.area(area)).map_or(0, |about| about.blocks() * 512);
        AREAS.iter().map(size).sum::<u64>() + 2 * self.block
    }

    /// Nothing, where the file system does not say.
    pub fn space(&self) -> Option<Space> {
        let about = rustix::fs::statvfs(&self.root).ok().filter(|about| about.f_blocks > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(about.f_frsize).min(i64::MAX as u64);
        Some(Space { size: bytes(about.f_blocks), free: bytes(about.f_bavail) })
    }

    /// The keys in an area, read as they are asked for.
    pub fn keys(&self, area: Area) -> Result<impl Iterator<Item = Result<Key>> + use<>> {
        Ok(fs::read_dir(self.area(area)).map_err(failed)?.filter_map(|entry| match entry {
            Ok(entry) if entry.file_type().is_ok_and(|it| it.is_dir()) => None,
            Ok(entry) => entry.file_name().to_str().and_then(Key::parse).map(Ok),
            Err(error) => Some(Err(failed(error))),
        }))
    }

    /// The file's bytes, or nothing if it is absent.
    pub fn read<'a>(&self, path: &Path, buffer: &'a mut Vec<u8>) -> Result<Option<&'a mut [u8]>> {
        match self.files.read(path, buffer) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    pub fn read_to_vec(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.read(path, &mut Vec::new())?.map(|bytes| bytes.to_vec()))
    }

    pub fn write(&self, path: &Path, parts: &[&[u8]]) -> Result<()> {
        self.files.write(path, parts).map_err(failed)
    }

    pub fn write_directly(&self, path: &Path, parts: &[&[u8]], buffer: &mut Vec<u8>) -> Result<()> {
        self.files.write_directly(path, parts, buffer).map_err(failed)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.files.rename(from, to).map_err(failed)
    }

    pub fn remove(&self, path: &Path) -> Result<()> {
        self.files.remove(path).map_err(failed)
    }

    pub fn sync(&self, paths: &[PathBuf]) -> Result<()> {
        in_parallel(SYNC_THREADS, paths.len(), |at| self.sync_one(&paths[at]).map_err(failed))
    }

    /// Callers that wait for an area at the same time share one sync of it.
    fn sync_one(&self, path: &Path) -> io::Result<()> {
        let Some(area) = AREAS.into_iter().find(|&area| self.area(area) == path) else {
            return self.files.sync(path);
        };
        let (begun, done) = &self.syncs[area as usize];
        let (before, mut done) = (begun.load(SeqCst), done.lock());
        if *done <= before {
            let number = begun.fetch_add(1, SeqCst) + 1;
            self.files.sync(path)?;
            *done = number;
        }
        Ok(())
    }

    /// Replaces a small file beside the areas, durably.
    pub fn replace(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        let draft = self.area(Area::Pending).join(name).with_extension("new");
        self.write(&draft, parts)?;
        self.files.sync(&draft).map_err(failed)?;
        self.rename(&draft, &self.root.join(name))?;
        self.files.sync(&self.root).map_err(failed)
    }
}
