//! The files of a commit: writing them durably, and taking them back.

use std::path::PathBuf;

use super::files::DIRECT_WRITE_BYTES;
use super::{Area, Disk};
use crate::domain::Result;
use crate::store::format::{Header, Key};
use crate::store::state::Bytes;
use crate::sys::{gently, in_parallel};

const LARGE_BYTES: usize = 4 << 20;
const LARGE_WRITERS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A caller waits.
    Foreground,
    /// A caller waits for the text of a turn, which may use the room that is set aside for it.
    Turn,
    /// Nobody waits, so it yields the CPU.
    Background,
    /// It frees space, so it may use the budget's headroom.
    Delete,
}

pub struct NewFile {
    pub header: Header,
    pub bytes: Bytes,
}

impl Disk {
    /// Writes objects and a ledger's draft, and syncs them together.
    pub(super) fn write_durably(
        &self,
        files: &[NewFile],
        draft: Option<(Key, &[u8])>,
        purpose: Purpose,
    ) -> Result<()> {
        let written = if purpose == Purpose::Background { self.write_gently(files)? } else { 0 };
        let (gentle, urgent) = files.split_at(written);
        let (large, small): (Vec<_>, Vec<_>) =
            urgent.iter().partition(|file| file.bytes.len() >= LARGE_BYTES);
        small.iter().try_for_each(|file| self.write(file))?;
        // A large file is synced as soon as it is written, while another is still being copied.
        in_parallel(LARGE_WRITERS, large.len(), |at| {
            self.write_large(large[at])?;
            self.folder.sync(&[self.path_of(large[at])])
        })?;

        let mut unsynced = Vec::from_iter(gentle.iter().chain(small).map(|it| self.path_of(it)));
        if !files.is_empty() {
            unsynced.push(self.folder.area(Area::Objects));
        }
        if let Some((ledger, bytes)) = draft {
            self.folder.write(&self.draft(ledger), &[bytes])?;
            unsynced.push(self.draft(ledger));
        }
        self.folder.sync(&unsynced)
    }

    /// Writes at a low priority until somebody waits, and says how many files that were.
    fn write_gently(&self, files: &[NewFile]) -> Result<usize> {
        if files.is_empty() {
            return Ok(0);
        }
        gently(|| {
            let unhurried = files.iter().take_while(|_| !self.in_use.files().someone_waits());
            unhurried.map(|file| self.write(file).map(|()| 1)).sum()
        })
    }

    fn write(&self, file: &NewFile) -> Result<()> {
        self.folder.write(&self.path_of(file), &self.vault.seal(file.header, &file.bytes).parts())
    }

    fn write_large(&self, file: &NewFile) -> Result<()> {
        if self.relies_on_page_cache {
            return self.write(file);
        }
        let sealed = self.vault.seal(file.header, &file.bytes);
        let path = self.path_of(file);
        self.buffers.with(DIRECT_WRITE_BYTES, |buffer| {
            self.folder.write_directly(&path, &sealed.parts(), buffer)
        })
    }

    pub(super) fn put_draft_in_place(&self, ledger: Key) -> Result<()> {
        self.folder.rename(&self.draft(ledger), &self.folder.path(Area::Ledgers, ledger))
    }

    pub(super) fn remove_ledger(&self, ledger: Key) -> Result<()> {
        // Until the index forgets it too, its copy there stands in, so that must be the latest.
        self.index.sync()?;
        self.folder.remove(&self.folder.path(Area::Ledgers, ledger))
    }

    pub(super) fn discard(&self, files: &[NewFile], draft: Option<Key>) {
        let objects = files.iter().map(|file| self.path_of(file));
        for path in objects.chain(draft.map(|ledger| self.draft(ledger))) {
            if self.folder.remove(&path).is_err() {
                self.strays.note();
            }
        }
    }

    fn path_of(&self, file: &NewFile) -> PathBuf {
        self.folder.path(Area::Objects, file.header.key)
    }

    fn draft(&self, ledger: Key) -> PathBuf {
        self.folder.path(Area::Pending, ledger).with_extension("new")
    }
}
