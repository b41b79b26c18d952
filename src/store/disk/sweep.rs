//! Removes the files that a crash or a failed removal left about.

use super::{Area, Disk};
use crate::domain::Result;
use crate::store::format::{Flaw, Key};
use crate::store::locks::Signal;

impl Disk {
    /// In the background, until it is told to `stop`.
    pub fn sweep(&self, stop: &Signal) -> Result<()> {
        self.sweep_with(stop, |key| self.enter().and_then(|_open| self.sweep_file(key)))
    }

    /// For a delete, which cannot answer while its text may be in such a file.
    pub fn sweep_now(&self) -> Result<()> {
        self.sweep_with(&Signal::default(), |key| self.sweep_file(key))
    }

    fn sweep_with(&self, stop: &Signal, sweep_file: impl Fn(Key) -> Result<()>) -> Result<()> {
        let Some(pending) = self.strays.pending() else { return Ok(()) };
        for key in self.folder.keys(Area::Objects)? {
            if stop.is_raised() {
                return Ok(());
            }
            sweep_file(key?)?;
        }
        self.strays.cleared(pending);
        Ok(())
    }

    fn sweep_file(&self, key: Key) -> Result<()> {
        if self.index.bytes(key)?.is_some() {
            return Ok(());
        }
        self.reconcile_index()?;
        if let Some(tenant) = self.index.user_of(key)? {
            self.note_sound(tenant, key)?;
        }
        let _claim = self.in_use.files().claim(vec![key])?;
        if self.index_is_behind() {
            self.strays.note();
        } else if self.index.bytes(key)?.is_none() && !self.index.has_newer_files()? {
            match self.peek(key)? {
                Err(flaw @ Flaw::Version(_)) => self.note_flaw(key, flaw),
                _ => {
                    self.index.sync()?;
                    self.folder.remove(&self.folder.path(Area::Objects, key))?;
                }
            }
        }
        Ok(())
    }
}
