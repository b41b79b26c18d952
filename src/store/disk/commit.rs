//! The one way in which anything reaches the disk:
//!
//! 1. write and sync the objects that the disk lacks, and a draft of the ledger;
//! 2. rename the draft into place, which is the commit point, and sync its folder;
//! 3. tell the index.
//!
//! A failure before the rename leaves nothing. After it, the index catches up from the ledger.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::index::{LedgerRow, StateRow};
use super::write::{NewFile, Purpose};
use super::{Area, Disk};
use crate::domain::{Error, Result};
use crate::store::format::{Flaw, Header, Key, Kind, Link, Scope, StoredLedger, decode_page};
use crate::store::locks::Claim;
use crate::store::state::{Bytes, PinnedState};

pub struct Commit {
    pub scope: Scope,
    pub purpose: Purpose,
    /// Of a text-only state, only the text is written.
    pub states: Vec<PinnedState>,
    /// The bytes of the states' pieces, and of pieces ahead of their states. The caller pins them.
    pub pieces: HashMap<Key, Bytes>,
    pub ledger: Option<LedgerChange>,
}

pub struct LedgerChange {
    pub key: Key,
    /// Nothing removes the file.
    pub contents: Option<StoredLedger>,
    /// Those of its pages that this disk lacks.
    pub pages: Vec<(Key, Vec<u8>)>,
}

impl Commit {
    pub fn new(scope: Scope, purpose: Purpose, states: Vec<PinnedState>) -> Self {
        Self { scope, purpose, states, pieces: HashMap::new(), ledger: None }
    }
}

#[derive(Default)]
pub struct Committed {
    pub bytes: u64,
    /// The states that lost their last name.
    pub unnamed: Vec<Key>,
    /// The index has the change. If not, it catches up later.
    pub is_indexed: bool,
}

pub struct Failure {
    pub error: Error,
    /// The ledger was replaced all the same.
    pub has_taken_effect: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, has_taken_effect: false }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// A commit in the terms of files and of the index.
#[derive(Default)]
struct WriteSet {
    /// Every object that it relies on, with its bytes where they are at hand.
    objects: HashMap<Key, (Kind, Option<Bytes>)>,
    states: Vec<StateRow>,
    /// What each new page points at.
    pages: HashMap<Key, Vec<(Key, Link)>>,
    /// Without a row, the ledger is removed.
    ledger: Option<(Key, Option<LedgerRow>)>,
}

impl Disk {
    pub fn commit(&self, commit: &Commit) -> Result<Committed, Failure> {
        let tenant = commit.scope.tenant;
        let set = self.write_set(commit)?;
        if set.objects.is_empty() && set.ledger.is_none() {
            return Ok(Committed::default());
        }
        let _pin = self.in_use.files().pin(set.objects.keys().copied().collect());
        let (_claim, missing) = self.claim_missing(&set, commit.purpose)?;
        commit.states.iter().try_for_each(PinnedState::check_alive)?;
        let files = self.new_files(&set, missing, tenant)?;

        let draft = set.ledger.as_ref().and_then(|(key, row)| Some((*key, row.as_ref()?)));
        let object_bytes: u64 = files.iter().map(|file| self.folder.cost(file.bytes.len())).sum();
        let bytes = object_bytes + draft.map_or(0, |(_, row)| row.bytes);
        let _room = if bytes == 0 || commit.purpose == Purpose::Delete {
            self.budgets.overdraw(tenant, bytes)
        } else {
            self.reserve(tenant, bytes, commit.purpose)?
        };

        let draft = draft.map(|(key, row)| (key, &row.copy[..]));
        let record = || self.record(&set, &files, tenant);
        let undo = |_: &Error| self.discard(&files, draft.map(|(key, _)| key));
        self.write_durably(&files, draft, commit.purpose).inspect_err(undo)?;
        let Some((ledger, row)) = &set.ledger else {
            record().inspect_err(undo)?;
            return Ok(Committed { bytes, unnamed: Vec::new(), is_indexed: true });
        };
        match row {
            Some(_) => self.put_draft_in_place(*ledger),
            None => self.remove_ledger(*ledger),
        }
        .inspect_err(undo)?;
        self.half_deleted.lock().remove(ledger);

        let too_late = |error| {
            if row.is_none() {
                self.half_deleted.lock().insert(*ledger);
            }
            self.suspect(*ledger);
            Failure { error, has_taken_effect: true }
        };
        self.folder.sync(&[self.folder.area(Area::Ledgers)]).map_err(too_late)?;
        // A change that has taken effect cannot be refused for want of room any more.
        match self.with_ballast(record).map_err(too_late) {
            Ok(unnamed) => Ok(Committed { bytes, unnamed, is_indexed: true }),
            // Only a delete needs the index at once, to find what must go.
            Err(failure) if commit.purpose == Purpose::Delete => Err(failure),
            Err(Failure { error, .. }) => {
                tracing::warn!(%error, "the index has not recorded a change that is on disk");
                Ok(Committed { bytes, ..Committed::default() })
            }
        }
    }

    /// Makes a state keep those of these spare checkpoints that the disk has. The caller pins them.
    pub fn attach(&self, state: Key, mut spares: Vec<Key>) -> Result<()> {
        let _claim = self.in_use.files().claim([&[state], &spares[..]].concat())?;
        let missing = self.index.missing(spares.iter().copied())?;
        spares.retain(|key| !missing.contains(key));
        self.index.write(|change| change.attach(state, spares))
    }

    fn write_set(&self, commit: &Commit) -> Result<WriteSet> {
        let scope = commit.scope;
        let now = self.use_time();
        let mut set = WriteSet::default();
        for state in &commit.states {
            let text = state.text_files();
            set.objects.insert(state.key(), (Kind::State, Some(text.manifest.clone())));
            for (key, bytes) in &text.chunks {
                set.objects.insert(*key, (Kind::Chunk, Some(bytes.clone())));
            }
            // Nobody is promised a write behind, so it does not look for each inherited piece.
            if commit.purpose != Purpose::Background {
                set.objects
                    .extend(state.piece_keys().iter().map(|&key| (key, (Kind::Piece, None))));
            }
            let pieces = (!state.is_text_only()).then(|| state.stored_keys());
            set.states.push(StateRow::of(&scope, state, text.chunk_keys(), pieces, now));
        }
        for (key, bytes) in &commit.pieces {
            set.objects.insert(*key, (Kind::Piece, Some(bytes.clone())));
        }
        if let Some(LedgerChange { key, contents, pages }) = &commit.ledger {
            for (key, bytes) in pages {
                let links = decode_page(bytes)?.iter().map(|turn| turn.link(&scope)).collect();
                set.pages.insert(*key, links);
                set.objects.insert(*key, (Kind::Page, Some(Arc::new(bytes.clone()))));
            }
            set.ledger = Some((*key, contents.as_ref().map(|it| self.ledger_row(&scope, it))));
        }
        Ok(set)
    }

    /// Claims the write set's states, its ledger and the objects that the disk lacks, and gives those.
    fn claim_missing(&self, set: &WriteSet, purpose: Purpose) -> Result<(Claim<'_>, HashSet<Key>)> {
        let objects = || set.objects.keys().copied();
        let mut claim = loop {
            self.reconcile_index()?;
            let ledger = set.ledger.iter().map(|(key, _)| *key);
            let claim = self.in_use.files().claim(objects().chain(ledger).collect())?;
            if !self.index_is_behind() {
                break claim;
            }
        };
        let mut missing = self.index.missing(objects())?;
        // A file may have been removed behind the index's back, and nobody is promised a write behind.
        for key in objects().filter(|_| purpose != Purpose::Background) {
            if !missing.contains(&key) && self.folder.length(Area::Objects, key)?.is_none() {
                self.note_flaw(key, Flaw::Missing);
                missing.insert(key);
            }
        }
        let is_shared =
            |key: &Key| set.objects.get(key).is_some_and(|(kind, _)| *kind != Kind::State);
        claim.release(|key| is_shared(key) && !missing.contains(key));
        Ok((claim, missing))
    }

    fn new_files(
        &self,
        set: &WriteSet,
        missing: HashSet<Key>,
        tenant: Key,
    ) -> Result<Vec<NewFile>> {
        let mut files = Vec::new();
        for key in missing {
            match set.objects[&key].clone() {
                (kind, Some(bytes)) => {
                    files.push(NewFile { header: Header { kind, tenant, key }, bytes })
                }
                // The bucket has it.
                (_, None) if !self.guarantee.keeps_saves() => {}
                (_, None) => return Err(Flaw::Missing.about("a piece of the state")),
            }
        }
        Ok(files)
    }

    /// Tells the index what was written, and gives the states that lost their last name.
    fn record(&self, set: &WriteSet, files: &[NewFile], tenant: Key) -> Result<Vec<Key>> {
        let unnamed = self.index.write(|change| {
            for NewFile { header, bytes } in files {
                change.set_bytes(tenant, header.key, self.folder.cost(bytes.len()));
                change.set_damaged(header.key, false)?;
            }
            set.states.iter().try_for_each(|row| change.add_state(row.clone()))?;
            let Some((key, row)) = &set.ledger else { return Ok(Vec::new()) };
            let unnamed = change.set_ledger((tenant, *key), row.as_ref(), &set.pages)?;
            // Text alone is kept only for a name.
            for row in set.states.iter().filter(|row| !row.is_whole()) {
                let nameless =
                    change.state(row.key)?.filter(|it| !it.is_whole() && !it.names.any());
                change.replace_state(nameless.as_ref(), None)?;
            }
            Ok(unnamed)
        })?;
        for row in &set.states {
            self.filter.add(&row.prefixes);
        }
        Ok(unnamed)
    }
}
