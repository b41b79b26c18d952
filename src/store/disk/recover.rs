//! Bringing the index back in line with the files: the ledgers that differ from it after a crash,
//! or everything when it is lost.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use super::Disk;
use super::StoredLedger;
use super::index::StateRow;
use super::{Area, failed};
use crate::domain::{ErrorKind, Result, StateId, Timestamp};
use crate::store::format::{
    Flaw, HEADER_BYTES, Header, Key, Kind, Link, Manifest, Scope, decode_page,
};
use crate::store::locks::Signal;
use crate::sys::in_parallel;

/// Present only while no server runs and no stray file is about.
const TIDY: &str = "tidy";
const BATCH: usize = 512;
const READERS: usize = 4;

/// Files and states that the index is about to learn.
#[derive(Default)]
struct Found {
    files: Vec<(Key, Key, u64)>,
    states: Vec<StateRow>,
}

impl Disk {
    pub(super) fn recover(&self) -> Result<()> {
        let root = self.folder.root();
        if root.join(TIDY).exists() {
            self.folder.remove(&root.join(TIDY))?;
            self.folder.sync(&[root.to_owned()])?;
            self.needs_sweep.store(false, Relaxed);
        }
        for entry in std::fs::read_dir(self.folder.area(Area::Pending)).map_err(failed)? {
            let path = entry.map_err(failed)?.path();
            match path.file_name().and_then(|name| Key::parse(name.to_str()?)) {
                _ if path.is_dir() => {}
                Some(ledger) => self.suspect(ledger),
                None => self.folder.remove(&path)?,
            }
        }
        if self.marks.index_is_behind() {
            self.folder.sync(&[self.folder.area(Area::Pending)])?;
        }
        if !self.index.is_broken() {
            match self.compare_ledgers().and_then(|()| self.with_ballast(|| self.reconcile_index()))
            {
                Err(error) if !self.index.is_broken() => return Err(error),
                _ => {}
            }
        }
        if self.index.is_broken() {
            self.rebuild()?;
            self.reconcile_index()?;
        }
        self.lay_ballast();
        Ok(())
    }

    /// Finds the ledgers that differ from the index without a mark, as when either was put back
    /// from a backup. Trusting the index about them could remove files that they use.
    fn compare_ledgers(&self) -> Result<()> {
        let mut keys = self.index.ledger_keys()?;
        keys.extend(self.folder.keys(Area::Ledgers)?.collect::<Result<Vec<_>>>()?);
        keys.sort_unstable();
        keys.dedup();
        in_parallel(READERS, keys.len(), |at| {
            let file = self.ledger_file(keys[at])?.unwrap_or_default();
            if self.index.ledger(keys[at])?.is_none_or(|(_, copy)| copy != file) {
                self.suspect(keys[at]);
            }
            Ok(())
        })
    }

    /// Notes that the index may not know a ledger as it is on disk.
    pub fn suspect(&self, ledger: Key) {
        self.marks.needs_reconcile().insert(ledger);
    }

    /// Brings the index up to date with each ledger that a crash or a failed write left ahead of it.
    pub fn reconcile_index(&self) -> Result<()> {
        let next = || self.marks.needs_reconcile().iter().next().copied();
        while let Some(ledger) = next() {
            let _claim = self.in_use.files().claim(vec![ledger])?;
            if self.marks.needs_reconcile().contains(&ledger) {
                self.folder.sync(&[self.folder.area(Area::Ledgers)])?;
                self.reconcile(ledger)?;
                self.marks.place(ledger);
                self.marks.needs_reconcile().remove(&ledger);
            }
        }
        Ok(())
    }

    /// Makes the index durable, and removes the marks that this makes needless.
    pub fn sync_index(&self) -> Result<()> {
        let covered = self.marks.placed().clone();
        self.index.sync()?;
        for (ledger, changes) in covered {
            let claim = self.in_use.files().claim_idle(vec![ledger]);
            let unchanged = self.marks.placed().get(&ledger) == Some(&changes);
            if !claim.keys.is_empty() && unchanged && !self.marks.index_is_behind() {
                self.marks.placed().remove(&ledger);
                self.folder.remove(&self.folder.path(Area::Pending, ledger))?;
            }
        }
        Ok(())
    }

    /// The frequent upkeep: collects garbage, and shortens the next recovery.
    pub fn tidy(&self) -> Result<()> {
        self.with_ballast(|| self.collect())?;
        let has_marks = !self.marks.placed().is_empty();
        if has_marks { self.sync_index() } else { Ok(()) }
    }

    pub(super) fn leave_tidy(&self) -> Result<()> {
        self.sync_index()?;
        if self.needs_sweep.load(Relaxed) {
            return Ok(());
        }
        self.folder.write(&self.folder.root().join(TIDY), &[])
    }

    /// Makes the index agree with one ledger's file. Files that the index did not know are checked
    /// and synced first, since a crash may have cut them short.
    fn reconcile(&self, key: Key) -> Result<()> {
        let (tenant, ledger) = match (self.read_ledger(key), self.index.ledger(key)?) {
            (Ok(Some(StoredLedger { tenant, ledger, .. })), _) => (tenant, Some(ledger)),
            (Ok(None), Some((tenant, _))) => (tenant, None),
            (Err(error), _) if error.kind == ErrorKind::Unavailable => return Err(error),
            (Ok(None) | Err(_), _) => return Ok(()),
        };
        let scope = self.vault.scope_of(tenant);
        let mut row = ledger.as_ref().map(|ledger| self.ledger_row(&scope, ledger));
        let is_saved = |id| {
            let records = ledger
                .as_ref()
                .map(|it| it.naming(&[id], &|key| decode_page(&self.read_text(key)?)));
            records.is_some_and(|records| records.map_or(true, |all| all.iter().any(|it| it.saved)))
        };
        let response = row.as_ref().and_then(|row| row.response);
        let file = self.ledger_file(key)?.unwrap_or_default();
        // The file's own bytes, since sealing it again takes another nonce.
        if let Some(row) = row.as_mut().filter(|_| self.open_ledger(key, file.clone()).is_ok()) {
            row.copy = file;
        }
        let (mut found, mut pages) = (Found::default(), HashMap::new());
        let mut links = row.as_ref().map(|row| row.links.clone()).unwrap_or_default();
        while let Some((key, link)) = links.pop() {
            if link != Link::Page {
                let known = self.index.state(key)?.is_some_and(|row| row.is_whole());
                if !known && found.states.iter().all(|row| row.key != key) {
                    self.adopt_state(&scope, key, is_saved, &mut found)?;
                }
            } else if !self.index.has_page(key)? && self.adopt_file(tenant, key, &mut found)? {
                let page = self.read_text(key).and_then(|bytes| decode_page(&bytes));
                let Some(records) = unless_flawed(page)? else { continue };
                let inside: Vec<_> = records.iter().map(|record| record.link(&scope)).collect();
                links.extend(&inside);
                pages.insert(key, inside);
            }
        }
        let files = found.files.iter().map(|(_, key, _)| self.folder.path(Area::Objects, *key));
        let mut unsynced: Vec<_> = files.collect();
        if !unsynced.is_empty() {
            unsynced.push(self.folder.area(Area::Objects));
            self.folder.sync(&unsynced)?;
        }
        self.index.write(|change| {
            found
                .files
                .iter()
                .for_each(|&(tenant, key, bytes)| change.set_bytes(tenant, key, bytes));
            found.states.iter().try_for_each(|row| change.add_state(row.clone()))?;
            // Only the index knew when a response was last used, and a guess must not end it early.
            response.into_iter().try_for_each(|head| change.touch(head, self.now()))?;
            change.set_ledger((tenant, key), row.as_ref(), &pages).map(drop)
        })?;
        found.states.iter().for_each(|row| self.filter.add(&row.prefixes));
        Ok(())
    }

    /// Says whether the file is there.
    fn adopt_file(&self, tenant: Key, key: Key, found: &mut Found) -> Result<bool> {
        if self.index.bytes(key)?.is_some() || found.files.iter().any(|file| file.1 == key) {
            return Ok(true);
        }
        let bytes = self.try_read(key, |payload| self.folder.cost(payload.len()))?;
        found.files.extend(bytes.ok().map(|bytes| (tenant, key, bytes)));
        Ok(bytes.is_ok())
    }

    fn adopt_state(
        &self,
        scope: &Scope,
        key: Key,
        is_saved: impl Fn(StateId) -> bool,
        found: &mut Found,
    ) -> Result<()> {
        let Some((state, chunks)) = unless_flawed(Manifest::read(key, &|key| self.read_text(key)))?
        else {
            return Ok(());
        };
        let pieces: Vec<_> = state.pieces().map(|piece| scope.piece(piece.id)).collect();
        let mut complete = !state.lacks_pieces();
        for &key in chunks.iter().chain([&key]).chain(&pieces) {
            complete &= self.adopt_file(scope.tenant, key, found)?;
        }
        // A caller's save keeps its other pieces, in case the lost one heals.
        let pieces = (complete || is_saved(state.id)).then_some(pieces);
        let row = StateRow::of(scope, &state, chunks, pieces, self.now());
        found.states.push(row);
        Ok(())
    }

    /// Builds the index from every file. The caller has the store to itself.
    pub(super) fn rebuild(&self) -> Result<()> {
        if self.folder.keys(Area::Objects)?.next().is_some() {
            tracing::warn!(
                "the index is missing, damaged or of another release; rebuilding it from the manifests"
            );
            // What a killed process wrote may still be only in the page cache.
            let root = File::open(self.folder.root()).map_err(failed)?;
            rustix::fs::syncfs(root).map_err(|error| failed(error.into()))?;
        }
        self.index.start_rebuild()?;
        let (mut found, mut newer) = (Found::default(), Vec::new());
        let learn = |found: &mut Found| {
            let Found { files, states } = std::mem::take(found);
            states.iter().for_each(|row| self.filter.add(&row.prefixes));
            self.index.write(|change| {
                files
                    .into_iter()
                    .for_each(|(tenant, key, bytes)| change.set_bytes(tenant, key, bytes));
                states.into_iter().try_for_each(|row| change.add_state(row))
            })
        };
        for key in self.folder.keys(Area::Objects)? {
            let key = key?;
            match self.peek(key)? {
                Ok((header, bytes, _)) if header.kind != Kind::State => {
                    found.files.push((header.tenant, key, bytes));
                }
                Ok((header, bytes, written)) => {
                    found.files.push((header.tenant, key, bytes));
                    let Some((state, chunks)) =
                        unless_flawed(Manifest::read(key, &|key| self.read_text(key)))?
                    else {
                        continue;
                    };
                    let scope = self.vault.scope_of(header.tenant);
                    let pieces: Vec<_> =
                        state.pieces().map(|piece| scope.piece(piece.id)).collect();
                    let mut complete = !state.lacks_pieces();
                    for (piece, &key) in state.pieces().zip(&pieces) {
                        let length = self.folder.length(Area::Objects, key)?;
                        complete &= length == Some(HEADER_BYTES as u64 + piece.bytes);
                    }
                    found.states.extend(
                        complete
                            .then(|| StateRow::of(&scope, &state, chunks, Some(pieces), written)),
                    );
                }
                Err(Flaw::Version(_)) => newer.push(key),
                Err(_) => self.needs_sweep.store(true, Relaxed),
            }
            if found.files.len() >= BATCH {
                learn(&mut found)?;
            }
        }
        learn(&mut found)?;
        self.index.write(|change| newer.into_iter().try_for_each(|key| change.set_newer(key)))?;
        self.folder.keys(Area::Ledgers)?.try_for_each(|key| self.reconcile(key?))?;
        self.index.finish_rebuild()
    }

    /// An object's header, size on disk and age, without its body.
    fn peek(&self, key: Key) -> Result<Result<(Header, u64, Timestamp), Flaw>> {
        let read = || -> std::io::Result<_> {
            let file = File::open(self.folder.path(Area::Objects, key))?;
            let mut start = Vec::with_capacity(HEADER_BYTES);
            (&file).take(HEADER_BYTES as u64).read_to_end(&mut start)?;
            let about = file.metadata()?;
            Ok((
                start,
                about.len(),
                about.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default(),
            ))
        };
        let (start, length, age) = match read() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Ok(Err(Flaw::Missing));
            }
            other => other.map_err(failed)?,
        };
        Ok(Header::parse(&start).and_then(|header| {
            if header.key != key || Header::file_bytes(&start) != length {
                return Err(Flaw::Damaged("its header does not fit it"));
            }
            Ok((header, self.folder.cost(length as usize - HEADER_BYTES), Timestamp(0).after(age)))
        }))
    }

    /// Removes the files that a crash or a failed removal left about, unless it is told to `stop`.
    pub fn sweep(&self, stop: &Signal) -> Result<()> {
        if !self.needs_sweep.swap(false, Relaxed) {
            return Ok(());
        }
        let swept = self.folder.keys(Area::Objects).and_then(|keys| {
            let mut keys = keys.take_while(|_| !stop.is_raised());
            keys.try_for_each(|key| self.enter().and_then(|_open| self.sweep_file(key?)))
        });
        self.needs_sweep.fetch_or(swept.is_err() || stop.is_raised(), Relaxed);
        swept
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
        if self.marks.index_is_behind() {
            self.needs_sweep.store(true, Relaxed);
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

/// Tells a file that cannot be used from a disk that cannot be read.
fn unless_flawed<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Incompatible) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
