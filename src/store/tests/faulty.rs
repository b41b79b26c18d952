//! A file system that fails on cue, and knows what a power cut would leave of its files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::support::{files_under, scratch};
use crate::store::disk::{Files, RealFiles};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The Nth operation from now fails, as on a full disk.
    Once(usize),
    /// The Nth and all later ones fail, as when the process dies there.
    From(usize),
    /// Nothing fails, but the Nth takes a copy of what `kill -9` would leave just before it. Unlike
    /// a failure, that gives the caller no chance to put the index right.
    Image(usize),
}

/// What survives the end of the process.
#[derive(Clone, Copy, Debug)]
pub enum Cut {
    /// `kill -9`: all that was written.
    Kill,
    /// A power cut: only what was synced, and the index as of its last sync.
    Power,
    /// A power cut after which the unsynced entries of one folder, and the index's log, are there.
    PowerSparing(&'static str),
}

pub const CUTS: [Cut; 4] =
    [Cut::Kill, Cut::Power, Cut::PowerSparing("conversations"), Cut::PowerSparing("objects")];

#[derive(Default)]
pub struct Faulty(Mutex<Disk>);

#[derive(Default)]
struct Disk {
    fault: Option<Fault>,
    operations: usize,
    struck: bool,
    image: Option<TempDir>,
    /// Each file's synced contents.
    inodes: Vec<Vec<u8>>,
    entries: BTreeMap<PathBuf, usize>,
    synced_entries: BTreeMap<PathBuf, usize>,
}

impl Disk {
    fn step(&mut self, path: &Path) -> io::Result<()> {
        self.operations += 1;
        let (fails, kind) = match self.fault {
            Some(Fault::Once(n)) => (self.operations == n + 1, io::ErrorKind::StorageFull),
            Some(Fault::From(n)) => (self.operations > n, io::ErrorKind::Other),
            Some(Fault::Image(n)) if self.operations == n + 1 => {
                let root = path.ancestors().find(|it| it.ends_with("store")).unwrap();
                self.image = Some(self.image(root.parent().unwrap(), Cut::Kill));
                return Ok(());
            }
            Some(Fault::Image(_)) | None => return Ok(()),
        };
        self.struck |= fails;
        if fails { Err(kind.into()) } else { Ok(()) }
    }

    fn image(&self, root: &Path, cut: Cut) -> TempDir {
        let image = scratch();
        let mut files: BTreeMap<PathBuf, Vec<u8>> = BTreeMap::new();
        for path in files_under(root) {
            let survives = match (cut, path.file_name().unwrap().to_str().unwrap()) {
                (_, "index.sqlite-shm") => false,
                (Cut::Kill, _) | (_, "index.sqlite") => true,
                (Cut::PowerSparing(_), "index.sqlite-wal") => true,
                _ => false,
            };
            files.extend(survives.then(|| (path.clone(), fs::read(path).unwrap())));
        }
        let paths: BTreeSet<_> = self.entries.keys().chain(self.synced_entries.keys()).collect();
        for path in paths {
            let entries = match cut {
                Cut::Kill => continue,
                Cut::PowerSparing(area) if path.parent().unwrap().ends_with(area) => &self.entries,
                _ => &self.synced_entries,
            };
            files
                .extend(entries.get(path).map(|&inode| (path.clone(), self.inodes[inode].clone())));
        }
        for (path, bytes) in files {
            let copy = image.path().join(path.strip_prefix(root).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(copy, bytes).unwrap();
        }
        image
    }
}

impl Faulty {
    pub fn arm(&self, fault: Fault) {
        let mut disk = self.0.lock();
        (disk.fault, disk.operations, disk.struck) = (Some(fault), 0, false);
    }

    /// Says whether the fault struck.
    pub fn disarm(&self) -> bool {
        let mut disk = self.0.lock();
        disk.fault = None;
        disk.struck
    }

    /// A copy of `root` as the next start would find it.
    pub fn image(&self, root: &Path, cut: Cut) -> TempDir {
        self.0.lock().image(root, cut)
    }

    pub fn take_image(&self) -> Option<TempDir> {
        self.0.lock().image.take()
    }
}

impl Files for Faulty {
    fn write(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()> {
        let mut disk = self.0.lock();
        let outcome = disk.step(path);
        let bytes = parts.concat();
        RealFiles.write(path, &[&bytes[..bytes.len() / if outcome.is_ok() { 1 } else { 2 }]])?;
        let fresh = disk.inodes.len();
        disk.inodes.push(Vec::new());
        let inode = *disk.entries.entry(path.to_owned()).or_insert(fresh);
        disk.inodes[inode].clear();
        outcome
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        let disk = &mut *self.0.lock();
        disk.step(path)?;
        if let Some(&inode) = disk.entries.get(path) {
            disk.inodes[inode] = fs::read(path)?;
            return Ok(());
        }
        disk.synced_entries.retain(|entry, _| entry.parent() != Some(path));
        let inside = disk.entries.iter().filter(|(entry, _)| entry.parent() == Some(path));
        disk.synced_entries.extend(inside.map(|(entry, &inode)| (entry.clone(), inode)));
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.step(from)?;
        let inode = disk.entries.remove(from).unwrap();
        disk.entries.insert(to.to_owned(), inode);
        RealFiles.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.step(path)?;
        disk.entries.remove(path);
        RealFiles.remove(path)
    }

    fn read<'a>(&self, path: &Path, buffer: &'a mut Vec<u8>) -> io::Result<&'a mut [u8]> {
        self.0.lock().step(path)?;
        RealFiles.read(path, buffer)
    }
}
