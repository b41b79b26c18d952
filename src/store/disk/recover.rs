//! Bringing the index back in line with the files: the ledgers that differ from it after a crash,
//! or everything when it is lost.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::time::UNIX_EPOCH;

use super::Disk;
use super::FoundLedger;
use super::index::{LedgerRow, StateRow};
use super::{Area, failed};
use crate::domain::{ErrorKind, Owner, PieceRef, Result, Timestamp};
use crate::store::eviction::KEY_LIFE;
use crate::store::format::{
    Flaw, HEADER_BYTES, Header, Key, Kind, Link, Manifest, Scope, StoredLedger, decode_page,
};
use crate::sys::in_parallel;

/// Present only while no server runs and no stray file is about.
const TIDY: &str = "tidy";
const BATCH: usize = 512;
const READERS: usize = 4;

/// Files and states that the index is about to learn.
#[derive(Default)]
struct Found {
    /// Each with its tenant and size.
    files: HashMap<Key, (Key, u64)>,
    states: HashMap<Key, StateRow>,
}

impl Disk {
    pub(super) fn recover(&self) -> Result<()> {
        let root = self.folder.root();
        if root.join(TIDY).exists() {
            self.folder.remove(&root.join(TIDY))?;
            self.folder.sync(&[root.to_owned()])?;
            self.strays.cleared(1);
        }
        for entry in std::fs::read_dir(self.folder.area(Area::Pending)).map_err(failed)? {
            let path = entry.map_err(failed)?.path();
            if !path.is_dir() {
                self.folder.remove(&path)?;
            }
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

    /// Finds the ledgers that differ from the index, as after a crash or when either was put back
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
        self.suspects.lock().insert(ledger);
    }

    pub(super) fn index_is_behind(&self) -> bool {
        !self.suspects.lock().is_empty()
    }

    /// Brings the index up to date with each ledger that a crash or a failed write left ahead of it.
    pub fn reconcile_index(&self) -> Result<()> {
        let next = || self.suspects.lock().iter().next().copied();
        while let Some(ledger) = next() {
            let _claim = self.in_use.files().claim(vec![ledger])?;
            if self.suspects.lock().contains(&ledger) {
                self.folder.sync(&[self.folder.area(Area::Ledgers)])?;
                self.reconcile(ledger)?;
                self.suspects.lock().remove(&ledger);
            }
        }
        Ok(())
    }

    /// Makes the index durable, and scrubs deleted rows from its log.
    pub fn sync_index(&self) -> Result<()> {
        self.index.sync()
    }

    pub(super) fn leave_tidy(&self) -> Result<()> {
        self.sync_index()?;
        if self.strays.pending().is_some() {
            return Ok(());
        }
        self.folder.write(&self.folder.root().join(TIDY), &[])
    }

    pub(super) fn ledger_row(&self, scope: &Scope, ledger: &StoredLedger) -> LedgerRow {
        let owner = &ledger.owner.0;
        let key = scope.owner(owner);
        let copy = self.vault.seal_ledger(scope, ledger);
        let position = owner.conversation().map(|name| match self.vault.encrypts() {
            true => key.0.to_vec(),
            false => name.as_str().into(),
        });
        let head = ledger.summary.head.as_ref().map(|head| scope.state(head.state));
        let lapses = matches!(owner, Owner::Receipt(_)).then(|| ledger.updated.after(KEY_LIFE));
        let at_once = (!ledger.leftovers.is_empty()).then_some(Timestamp(0));
        LedgerRow {
            position,
            origin: ledger.origin,
            response: head.filter(|_| matches!(owner, Owner::Response(_))),
            has_names: ledger.summary.has_names,
            is_ahead: ledger.sharing.is_ahead,
            updated: ledger.updated,
            due: [ledger.summary.next_expiry, lapses, at_once].into_iter().flatten().min(),
            bytes: self.folder.cost(copy.len() - HEADER_BYTES),
            snapshots: ledger.summary.snapshots,
            copy,
            links: ledger.links(scope),
        }
    }

    /// Makes the index agree with one ledger's file. Files that the index did not know are checked
    /// and synced first, since a crash may have cut them short.
    fn reconcile(&self, key: Key) -> Result<()> {
        let (tenant, ledger) = match (self.read_ledger(key), self.index.ledger(key)?) {
            (Ok(Some(FoundLedger { tenant, ledger, .. })), _) => (tenant, Some(ledger)),
            (Ok(None), Some((tenant, _))) => (tenant, None),
            (Err(error), _) if error.kind == ErrorKind::Unavailable => return Err(error),
            (Ok(None) | Err(_), _) => return Ok(()),
        };
        let scope = self.vault.scope_of(tenant);
        let mut row = ledger.as_ref().map(|ledger| self.ledger_row(&scope, ledger));
        let response = row.as_ref().and_then(|row| row.response);
        let file = self.ledger_file(key)?.unwrap_or_default();
        // The file's own bytes, since sealing it again takes another nonce.
        if let Some(row) = row.as_mut().filter(|_| self.vault.open(key, &mut file.clone()).is_ok())
        {
            row.copy = file;
        }
        let (mut found, mut pages) = (Found::default(), HashMap::new());
        let mut links = row.as_ref().map(|row| row.links.clone()).unwrap_or_default();
        let former_pages =
            ledger.iter().flat_map(|ledger| &ledger.former_pages).collect::<Vec<_>>();
        let mut states: HashMap<Key, Vec<Link>> = HashMap::new();
        while let Some((key, link)) = links.pop() {
            if link != Link::Page {
                states.entry(key).or_default().push(link);
            } else if !self.index.unknown_pages([key])?.is_empty()
                && self.adopt_file(tenant, key, &mut found)?
                && !former_pages.contains(&&key)
            {
                let page = self.read_text(key).and_then(|bytes| decode_page(&bytes));
                let Some(turns) = unless_flawed(page)? else { continue };
                let inside: Vec<_> = turns.iter().map(|turn| turn.link(&scope)).collect();
                links.extend(&inside);
                pages.insert(key, inside);
            }
        }
        for (key, links) in states {
            // The change that named it may have brought its last checkpoint.
            let is_named = links.iter().any(|&link| link != Link::Turn);
            let is_known =
                |row: StateRow| row.is_whole() && !(is_named && row.lacking_end.is_some());
            if !self.index.state(key)?.is_some_and(is_known) {
                self.adopt_state(&scope, key, links.contains(&Link::Saved), &mut found)?;
            }
        }
        let files = found.files.keys().map(|key| self.folder.path(Area::Objects, *key));
        let mut unsynced: Vec<_> = files.collect();
        if !unsynced.is_empty() {
            unsynced.push(self.folder.area(Area::Objects));
            self.folder.sync(&unsynced)?;
        }
        self.index.write(|change| {
            for (&key, &(tenant, bytes)) in &found.files {
                change.set_bytes(tenant, key, bytes);
            }
            found.states.values().try_for_each(|row| change.add_state(row.clone()))?;
            // Only the index knew when a response was last used, and a guess must not end it early.
            response.into_iter().try_for_each(|head| change.touch(head, self.now()))?;
            change.set_ledger((tenant, key), row.as_ref(), &pages).map(drop)
        })?;
        found.states.values().for_each(|row| self.filter.add(&row.prefixes));
        Ok(())
    }

    /// Says whether the file is there.
    fn adopt_file(&self, tenant: Key, key: Key, found: &mut Found) -> Result<bool> {
        if self.index.bytes(key)?.is_some() || found.files.contains_key(&key) {
            return Ok(true);
        }
        let bytes = self.try_read(key, |payload| self.folder.cost(payload.len()))?;
        found.files.extend(bytes.ok().map(|bytes| (key, (tenant, bytes))));
        Ok(bytes.is_ok())
    }

    fn adopt_state(
        &self,
        scope: &Scope,
        key: Key,
        is_saved: bool,
        found: &mut Found,
    ) -> Result<()> {
        let Some((state, text)) = unless_flawed(Manifest::read(key, &|key| self.read_text(key)))?
        else {
            return Ok(());
        };
        let key_of = |piece: PieceRef| scope.piece(piece.id);
        let mut pieces = Vec::from_iter(state.essential_pieces().map(key_of));
        let chunks = text.chunk_keys();
        let mut complete = true;
        for &key in chunks.iter().chain([&key]).chain(&pieces) {
            complete &= self.adopt_file(scope.tenant, key, found)?;
        }
        for spare in state.spare_pieces() {
            if self.adopt_file(scope.tenant, key_of(spare), found)? {
                pieces.push(key_of(spare));
            }
        }
        // A caller's save keeps its other pieces, in case the lost one heals.
        let pieces = ((complete || is_saved) && !state.lacks_pieces()).then_some(pieces);
        let row = StateRow::of(scope, &state, chunks, pieces, self.now());
        found.states.insert(key, row);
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
            states.values().for_each(|row| self.filter.add(&row.prefixes));
            self.index.write(|change| {
                for (key, (tenant, bytes)) in files {
                    change.set_bytes(tenant, key, bytes);
                }
                states.into_values().try_for_each(|row| change.add_state(row))
            })
        };
        for key in self.folder.keys(Area::Objects)? {
            let key = key?;
            match self.peek(key)? {
                Ok((header, bytes, _)) if header.kind != Kind::State => {
                    found.files.insert(key, (header.tenant, bytes));
                }
                Ok((header, bytes, written)) => {
                    found.files.insert(key, (header.tenant, bytes));
                    let Some((state, text)) =
                        unless_flawed(Manifest::read(key, &|key| self.read_text(key)))?
                    else {
                        continue;
                    };
                    let scope = self.vault.scope_of(header.tenant);
                    let mut pieces = self.with_files(&scope, state.essential_pieces())?;
                    if !state.lacks_pieces() && pieces.len() == state.essential_pieces().count() {
                        pieces.extend(self.with_files(&scope, state.spare_pieces())?);
                        let row =
                            StateRow::of(&scope, &state, text.chunk_keys(), Some(pieces), written);
                        found.states.insert(key, row);
                    }
                }
                Err(Flaw::Version(_)) => newer.push(key),
                Err(_) => self.strays.note(),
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

    /// The keys of those of `pieces` that have a file of the right length.
    fn with_files(
        &self,
        scope: &Scope,
        pieces: impl Iterator<Item = PieceRef>,
    ) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for piece in pieces {
            let key = scope.piece(piece.id);
            if self.folder.length(Area::Objects, key)? == Some(HEADER_BYTES as u64 + piece.bytes) {
                keys.push(key);
            }
        }
        Ok(keys)
    }

    /// An object's header, size on disk and age, without its body.
    pub(super) fn peek(&self, key: Key) -> Result<Result<(Header, u64, Timestamp), Flaw>> {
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
