//! The one way in which anything reaches the disk. It costs two rounds of syncs: all new files
//! together, then the folder that the ledger was renamed into. That rename is the commit point.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::index::{LedgerRow, StateRow};
use super::{Area, Disk};
use crate::domain::Result;
use crate::store::format::{
    Flaw, HEADER_BYTES, Header, Key, Kind, Ledger, Link, Manifest, Scope, decode_page,
};
use crate::store::locks::Claim;
use crate::store::policy::eviction::life_of;
use crate::store::state::{Bytes, PinnedState};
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

pub struct Commit<'a> {
    pub scope: Scope,
    pub purpose: Purpose,
    /// Of a text-only state, only the text is written.
    pub states: Vec<PinnedState>,
    /// The bytes of the states' pieces, and of pieces ahead of their states. The caller pins them.
    pub pieces: HashMap<Key, Bytes>,
    /// The ledger's pages that this disk may lack.
    pub pages: Vec<(Key, Vec<u8>)>,
    /// It is left as it was written. An empty one removes the file.
    pub ledger: Option<&'a mut Ledger>,
    /// The ledger was replaced, even if the commit then failed.
    pub published: bool,
}

impl Commit<'_> {
    pub fn new(scope: Scope, purpose: Purpose, states: Vec<PinnedState>) -> Self {
        let (pieces, pages) = Default::default();
        Self { scope, purpose, states, pieces, pages, ledger: None, published: false }
    }
}

#[derive(Default)]
pub struct Committed {
    pub bytes: u64,
    /// The states that lost their last name.
    pub unnamed: Vec<Key>,
    /// The index has the change. If not, it catches up later.
    pub indexed: bool,
}

/// Every object that a commit relies on, with its bytes where they are at hand.
#[derive(Default)]
struct WriteSet {
    objects: HashMap<Key, (Kind, Option<Bytes>)>,
    rows: Vec<StateRow>,
    pages: HashMap<Key, Vec<(Key, Link)>>,
    ledger: Option<(Key, Option<LedgerRow>)>,
}

impl Disk {
    pub fn commit(&self, commit: &mut Commit) -> Result<Committed> {
        let set = self.write_set(commit)?;
        if set.objects.is_empty() && set.ledger.is_none() {
            return Ok(Committed::default());
        }
        let _pin = self.in_use.files().pin(set.objects.keys().copied().collect());
        let (_claim, missing) = self.claim_missing(&set)?;
        commit.states.iter().try_for_each(PinnedState::check_alive)?;

        let mut writes = Vec::new();
        for key in missing {
            let (kind, bytes) = &set.objects[&key];
            match bytes {
                Some(bytes) => {
                    writes.push((Header { kind: *kind, tenant: commit.scope.tenant, key }, bytes))
                }
                None if !self.guarantee.keeps_saves() => {}
                None => return Err(Flaw::Missing.about("a piece of the state")),
            }
        }
        let draft = set.ledger.as_ref().and_then(|(_, row)| row.as_ref());
        let bytes = writes.iter().map(|(_, bytes)| self.folder.cost(bytes.len())).sum::<u64>()
            + draft.map_or(0, |row| row.bytes);
        let _room = if bytes == 0 || commit.purpose == Purpose::Delete {
            self.budgets.overdraw(commit.scope.tenant, bytes)
        } else {
            self.reserve(commit.scope.tenant, bytes, commit.purpose)?
        };

        let written = self.write_files(&set, &writes, commit);
        let is_durable = written.is_ok() && commit.published;
        let record = || self.record(&set, &writes, commit.scope.tenant);
        // A change that has taken effect cannot be refused for want of room any more.
        let outcome =
            written.and_then(|()| if is_durable { self.with_ballast(record) } else { record() });
        match (&outcome, set.ledger.as_ref().filter(|_| commit.published)) {
            (Ok(_), _) => {
                set.ledger.iter().for_each(|(key, _)| self.marks.place(*key));
                set.rows.iter().for_each(|row| self.filter.add(&row.prefixes));
            }
            (Err(_), Some((key, _))) => self.suspect(*key),
            (Err(_), None) => {
                let objects = writes.iter().map(|(it, _)| self.folder.path(Area::Objects, it.key));
                for path in objects.chain(set.ledger.iter().map(|(key, _)| self.draft(*key))) {
                    if self.folder.remove(&path).is_err() {
                        self.needs_sweep.store(true, Relaxed);
                    }
                }
            }
        }
        match outcome {
            // The index will catch up. Only a delete needs it at once, to find what must go.
            Err(error) if is_durable && commit.purpose != Purpose::Delete => {
                tracing::warn!(%error, "the index has not recorded a change that is on disk");
                Ok(Committed { bytes, ..Committed::default() })
            }
            outcome => outcome.map(|unnamed| Committed { bytes, unnamed, indexed: true }),
        }
    }

    /// Tells the index what was written, and gives the states that lost their last name.
    fn record(&self, set: &WriteSet, writes: &[(Header, &Bytes)], tenant: Key) -> Result<Vec<Key>> {
        self.index.write(|change| {
            for (header, bytes) in writes {
                change.set_bytes(tenant, header.key, self.folder.cost(bytes.len()));
                change.set_damaged(header.key, false)?;
            }
            set.rows.iter().try_for_each(|row| change.add_state(row.clone()))?;
            let Some((key, row)) = &set.ledger else { return Ok(Vec::new()) };
            let unnamed = change.set_ledger((tenant, *key), row.as_ref(), &set.pages)?;
            for row in set.rows.iter().filter(|row| !row.is_whole()) {
                // Text alone is kept only for a name.
                let nameless =
                    change.state(row.key)?.filter(|it| !it.is_whole() && !it.names.any());
                change.replace_state(nameless.as_ref(), None)?;
            }
            Ok(unnamed)
        })
    }

    fn write_set(&self, commit: &mut Commit) -> Result<WriteSet> {
        let (scope, now) = (commit.scope, self.use_time());
        let mut set = WriteSet::default();
        for pinned in &commit.states {
            let text = Manifest::chunked(pinned, &scope);
            let chunks = text.chunks.iter().map(|(key, _)| *key).collect();
            let pieces = (!pinned.is_text_only()).then(|| pinned.piece_keys().to_vec());
            let row = StateRow::of(&scope, pinned, chunks, pieces, now);
            set.objects.insert(row.key, (Kind::State, Some(Arc::new(text.manifest))));
            for (key, bytes) in text.chunks {
                set.objects.insert(key, (Kind::Chunk, Some(Arc::new(bytes))));
            }
            // Nobody is promised a write behind, so it does not look for each inherited piece.
            let promised =
                pinned.piece_keys().iter().filter(|_| commit.purpose != Purpose::Background);
            set.objects.extend(promised.map(|&key| (key, (Kind::Piece, None))));
            set.rows.push(row);
        }
        for (key, bytes) in &commit.pieces {
            set.objects.insert(*key, (Kind::Piece, Some(bytes.clone())));
        }
        if let Some(ledger) = commit.ledger.as_deref_mut() {
            for (key, bytes) in commit.pages.drain(..).chain(ledger.page_out(&scope)) {
                let records = decode_page(&bytes)?;
                set.pages.insert(key, records.iter().map(|record| record.link(&scope)).collect());
                set.objects.insert(key, (Kind::Page, Some(Arc::new(bytes))));
            }
            let row = (!ledger.is_empty()).then(|| self.ledger_row(&scope, ledger));
            set.ledger = Some((scope.conversation(&ledger.conversation), row));
        }
        Ok(set)
    }

    pub(super) fn ledger_row(&self, scope: &Scope, ledger: &Ledger) -> LedgerRow {
        let (name, copy) = (&ledger.conversation, self.vault.seal_ledger(scope, ledger));
        let (key, head) = (scope.conversation(name), ledger.head.as_ref());
        let lapses = life_of(name).map(|life| ledger.updated.after(life));
        let position = if self.vault.encrypts() { &key.0 } else { name.as_str().as_bytes() };
        LedgerRow {
            position: (!name.is_hidden()).then(|| position.to_vec()),
            origin: ledger.origin,
            response: head.filter(|_| name.is_hidden()).map(|head| scope.state(head.state)),
            has_saves: ledger.has_saves(),
            ahead: ledger.sharing.ahead,
            updated: ledger.updated,
            due: ledger.next_expiry().into_iter().chain(lapses).min(),
            bytes: self.folder.cost(copy.len() - HEADER_BYTES),
            snapshots: ledger.count(),
            copy,
            links: ledger.links(scope),
        }
    }

    /// Claims the write set's states, its ledger and the objects that the disk lacks, and gives those.
    fn claim_missing(&self, set: &WriteSet) -> Result<(Claim<'_>, HashSet<Key>)> {
        loop {
            self.reconcile_index()?;
            let ledger = set.ledger.iter().map(|(key, _)| *key);
            let mut claim =
                self.in_use.files().claim(set.objects.keys().copied().chain(ledger).collect())?;
            if !self.marks.index_is_behind() {
                let mut missing = self.index.missing(set.objects.keys().copied())?;
                // A save must not answer for a file that was removed behind the index's back.
                for &key in set.objects.keys() {
                    if !missing.contains(&key) && self.folder.length(Area::Objects, key)?.is_none()
                    {
                        self.note_flaw(key, Flaw::Missing);
                        missing.insert(key);
                    }
                }
                let shared = |key: &Key| set.objects.get(key).is_some_and(|it| it.0 != Kind::State);
                claim.release(|key| shared(key) && !missing.contains(key));
                return Ok((claim, missing));
            }
        }
    }

    fn draft(&self, ledger: Key) -> PathBuf {
        self.folder.path(Area::Pending, ledger).with_extension("new")
    }

    fn write_files(
        &self,
        set: &WriteSet,
        writes: &[(Header, &Bytes)],
        commit: &mut Commit,
    ) -> Result<()> {
        let path = |at: usize| self.folder.path(Area::Objects, writes[at].0.key);
        let write = |at: usize| {
            self.folder.write(&path(at), &self.vault.seal(writes[at].0, writes[at].1).parts())
        };
        let next = AtomicUsize::new(0);
        if commit.purpose == Purpose::Background && !writes.is_empty() {
            gently(|| {
                while next.load(Relaxed) < writes.len() && !self.in_use.files().someone_waits() {
                    write(next.fetch_add(1, Relaxed))?;
                }
                Ok(())
            })?;
        }
        // A large file is synced as soon as it is written, while another is still being copied.
        let (large, small): (Vec<_>, Vec<_>) =
            (next.load(Relaxed)..writes.len()).partition(|&at| writes[at].1.len() >= LARGE_BYTES);
        small.iter().try_for_each(|&at| write(at))?;
        in_parallel(LARGE_WRITERS, large.len(), |at| {
            write(large[at]).and_then(|()| self.folder.sync(&[path(large[at])]))
        })?;
        let mut unsynced: Vec<_> = (0..next.into_inner()).chain(small).map(path).collect();
        if !writes.is_empty() {
            unsynced.push(self.folder.area(Area::Objects));
        }
        let Some((key, row)) = &set.ledger else { return self.folder.sync(&unsynced) };

        if let Some(row) = row {
            self.folder.write(&self.draft(*key), &[&row.copy])?;
            unsynced.push(self.draft(*key));
        }
        if !self.marks.placed().contains_key(key) {
            self.folder.write(&self.folder.path(Area::Pending, *key), &[])?;
            unsynced.push(self.folder.area(Area::Pending));
        }
        self.folder.sync(&unsynced)?;
        self.marks.place(*key);
        let path = self.folder.path(Area::Ledgers, *key);
        match row {
            Some(_) => self.folder.rename(&self.draft(*key), &path)?,
            // Until the index forgets it too, its copy there stands in, so that must be the latest.
            None => self.index.sync().and_then(|()| self.folder.remove(&path))?,
        }
        commit.published = true;
        self.folder.sync(&[self.folder.area(Area::Ledgers)])
    }
}
