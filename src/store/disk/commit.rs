//! The one way in which anything reaches the disk. It costs two rounds of syncs: all new files
//! together, then the folder that the ledger was renamed into. That rename is the commit point.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Area, failed};
use crate::domain::{Result, Timestamp};
use crate::store::core::Core;
use crate::store::format::{
    Flaw, Header, Key, Kind, Ledger, Manifest, Record, Role, Scope, decode, encode,
};
use crate::store::held::PinnedState;
use crate::store::index::{LedgerRow, StateRow};
use crate::store::locks::Claim;
use crate::store::memory::Bytes;
use crate::store::policy::eviction::RESPONSE_LIFE;
use crate::sys::gently;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A caller waits.
    Now,
    /// Nobody waits, so it yields the CPU.
    Behind,
    /// It frees space, so it may use the budget's headroom.
    Delete,
}

pub struct Commit<'a> {
    pub scope: Scope,
    pub purpose: Purpose,
    /// Of a hollow state, only the text is written.
    pub states: Vec<PinnedState>,
    /// Pieces ahead of the states that will use them. The caller pins them.
    pub pieces: Vec<(Key, Bytes)>,
    /// It is left as it was written. An empty one removes the file.
    pub ledger: Option<&'a mut Ledger>,
    /// The ledger was replaced, even if the commit then failed.
    pub published: bool,
}

impl Commit<'_> {
    pub fn new(scope: Scope, purpose: Purpose, states: Vec<PinnedState>) -> Self {
        Self { scope, purpose, states, pieces: Vec::new(), ledger: None, published: false }
    }
}

/// Every object that a commit relies on, with its bytes where they are at hand.
#[derive(Default)]
struct Plan {
    objects: HashMap<Key, (Kind, Option<Bytes>)>,
    rows: Vec<StateRow>,
    pages: HashMap<Key, Vec<(Key, Role)>>,
    ledger: Option<(Key, Option<LedgerRow>)>,
}

impl Core {
    /// Gives the bytes written, and the states that lost their last name.
    pub fn commit(&self, commit: &mut Commit) -> Result<(u64, Vec<Key>)> {
        let plan = self.plan(commit)?;
        if plan.objects.is_empty() && plan.ledger.is_none() {
            return Ok((0, Vec::new()));
        }
        let _pin = self.locks.pin(plan.objects.keys().copied().collect());
        let (_claim, missing) = self.claim_missing(&plan)?;
        commit.states.iter().try_for_each(PinnedState::check_alive)?;

        let mut writes = Vec::new();
        for key in missing {
            let (kind, bytes) = &plan.objects[&key];
            match bytes {
                Some(bytes) => {
                    writes.push((Header { kind: *kind, tenant: commit.scope.tenant, key }, bytes))
                }
                // The disk of a replica need not have every piece.
                None if self.remote.is_some() => {}
                None => return Err(Flaw::Missing.about("a piece of the state")),
            }
        }
        let draft = plan.ledger.as_ref().and_then(|(_, row)| row.as_ref());
        let bytes = writes.iter().map(|(_, bytes)| self.folder.cost(bytes.len())).sum::<u64>()
            + draft.map_or(0, |row| row.bytes);
        let _room = if bytes == 0 || commit.purpose == Purpose::Delete {
            self.hold_back((commit.scope.tenant, bytes))
        } else {
            let texts: Vec<_> = plan.rows.iter().filter(|it| !it.whole).map(|it| it.key).collect();
            self.reserve(commit.scope.tenant, bytes, &texts)?
        };

        let written = self.write_files(&plan, &writes, commit);
        let is_durable = written.is_ok() && commit.published;
        let record = || self.record(&plan, &writes, commit.scope.tenant);
        // A change that has taken effect cannot be refused for want of room any more.
        let outcome =
            written.and_then(|()| if is_durable { self.with_ballast(record) } else { record() });
        match (&outcome, plan.ledger.as_ref().filter(|_| commit.published)) {
            (Ok(_), _) => self.after_commit(&plan, commit),
            (Err(_), Some((key, _))) => self.marks.doubt(*key),
            (Err(_), None) => {
                let objects = writes.iter().map(|(it, _)| self.folder.path(Area::Objects, it.key));
                for path in objects.chain(plan.ledger.iter().map(|(key, _)| self.draft(*key))) {
                    if self.folder.remove(&path).is_err() {
                        self.unswept.store(true, Relaxed);
                    }
                }
            }
        }
        match outcome {
            // The index will catch up. Only a delete needs it at once, to find what must go.
            Err(error) if is_durable && commit.purpose != Purpose::Delete => {
                tracing::warn!(%error, "the index has not recorded a change that is on disk");
                Ok((bytes, Vec::new()))
            }
            outcome => outcome.map(|unnamed| (bytes, unnamed)),
        }
    }

    /// Tells the index what was written, and gives the states that lost their last name.
    fn record(&self, plan: &Plan, writes: &[(Header, &Bytes)], tenant: Key) -> Result<Vec<Key>> {
        self.index.write(|change| {
            for (header, bytes) in writes {
                change.set_bytes(tenant, header.key, self.folder.cost(bytes.len()));
                change.set_damaged(header.key, false)?;
            }
            plan.rows.iter().try_for_each(|row| change.add_state(row.clone()))?;
            let Some((key, row)) = &plan.ledger else { return Ok(Vec::new()) };
            let unnamed = change.set_ledger((tenant, *key), row.as_ref(), &plan.pages)?;
            for row in plan.rows.iter().filter(|row| !row.whole) {
                match change.state(row.key)?.filter(|row| !row.whole) {
                    // Text alone is kept only for a name, and policy may have dropped that already.
                    Some(row) if !row.names.any() => change.replace_state(Some(&row), None)?,
                    // A turn that lost its pieces before its ledger was written leaves the listing.
                    Some(row) if row.names.listed > 0 && self.waiting.get(row.key).is_none() => {
                        change.set_due(*key, Some(Timestamp(0)))?
                    }
                    _ => {}
                }
            }
            Ok(unnamed)
        })
    }

    fn plan(&self, commit: &mut Commit) -> Result<Plan> {
        let (scope, now) = (commit.scope, Timestamp::now());
        let mut plan = Plan::default();
        for held in &commit.states {
            let text = Manifest::chunked(held, &scope);
            let chunks = text.chunks.iter().map(|(key, _)| *key).collect();
            let row =
                StateRow { whole: !held.is_text_only(), ..StateRow::of(&scope, held, chunks, now) };
            plan.objects.insert(row.key, (Kind::State, Some(Arc::new(text.manifest))));
            for (key, bytes) in text.chunks {
                plan.objects.insert(key, (Kind::Chunk, Some(Arc::new(bytes))));
            }
            let (loose, user) = (held.0.loose.lock().clone(), held.user());
            for &key in row.pieces.iter().filter(|_| row.whole) {
                let bytes = loose.get(&key).map(|loose| loose.bytes.clone());
                plan.objects.insert(key, (Kind::Piece, bytes.or_else(|| self.ram.get(key, user))));
            }
            plan.rows.push(row);
        }
        for (key, bytes) in &commit.pieces {
            plan.objects.insert(*key, (Kind::Piece, Some(bytes.clone())));
        }
        if let Some(ledger) = commit.ledger.as_deref_mut() {
            let mut pages = Vec::new();
            for key in ledger.stored_pages().filter(|_| self.remote.is_some()) {
                if !self.index.has_page(key)? {
                    pages.push((key, self.text_anywhere(key)?));
                }
            }
            for (key, bytes) in pages.into_iter().chain(ledger.page_out(&scope)) {
                let records: Vec<Record> =
                    decode(&bytes).map_err(|flaw| flaw.about("a page of names"))?;
                plan.pages.insert(key, records.iter().map(|record| record.link(&scope)).collect());
                plan.objects.insert(key, (Kind::Page, Some(Arc::new(bytes))));
            }
            let row = (!ledger.is_empty()).then(|| self.ledger_row(&scope, ledger));
            plan.ledger = Some((scope.conversation(&ledger.conversation), row));
        }
        Ok(plan)
    }

    pub(super) fn ledger_row(&self, scope: &Scope, ledger: &Ledger) -> LedgerRow {
        let (name, payload) = (&ledger.conversation, encode(ledger));
        let header =
            Header { kind: Kind::Ledger, tenant: scope.tenant, key: scope.conversation(name) };
        let lapses = name.is_response().then(|| ledger.updated.after(RESPONSE_LIFE));
        let position = if self.vault.encrypts() { &header.key.0 } else { name.as_str().as_bytes() };
        LedgerRow {
            position: (!name.is_response()).then(|| position.to_vec()),
            origin: ledger.origin,
            updated: ledger.updated,
            due: ledger.next_expiry().into_iter().chain(lapses).min(),
            bytes: self.folder.cost(payload.len()),
            snapshots: ledger.count(),
            copy: self.vault.seal(header, &payload).parts().concat(),
            links: ledger.links(scope),
        }
    }

    /// Claims the plan's states, its ledger and the objects that the disk lacks, and gives those.
    fn claim_missing(&self, plan: &Plan) -> Result<(Claim<'_>, HashSet<Key>)> {
        loop {
            self.resolve_doubts()?;
            let ledger = plan.ledger.iter().map(|(key, _)| *key);
            let mut claim =
                self.locks.claim(plan.objects.keys().copied().chain(ledger).collect())?;
            if self.marks.any_doubt().is_none() {
                let mut missing = self.index.missing(plan.objects.keys().copied())?;
                // A save must not answer for a file that was removed behind the index's back.
                for &key in plan.objects.keys() {
                    if !missing.contains(&key) && self.folder.length(Area::Objects, key)?.is_none()
                    {
                        self.note_flaw(key, Flaw::Missing);
                        missing.insert(key);
                    }
                }
                let shared =
                    |key: &Key| plan.objects.get(key).is_some_and(|it| it.0 != Kind::State);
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
        plan: &Plan,
        writes: &[(Header, &Bytes)],
        commit: &mut Commit,
    ) -> Result<()> {
        let mut unsynced: Vec<PathBuf> =
            writes.iter().map(|(header, _)| self.folder.path(Area::Objects, header.key)).collect();
        let next = AtomicUsize::new(0);
        let write_until = |stop: &dyn Fn() -> bool| -> Result<()> {
            while !stop()
                && let Some((header, bytes)) = writes.get(next.load(Relaxed))
            {
                let path = &unsynced[next.fetch_add(1, Relaxed)];
                self.folder.write(path, &self.vault.seal(*header, bytes).parts())?;
            }
            Ok(())
        };
        if commit.purpose == Purpose::Behind && !writes.is_empty() {
            gently(|| write_until(&|| self.locks.someone_waits()))?;
        }
        write_until(&|| false)?;
        if !writes.is_empty() {
            unsynced.push(self.folder.area(Area::Objects));
        }
        let Some((key, row)) = &plan.ledger else { return self.folder.sync(&unsynced) };

        if let Some(row) = row {
            self.folder.write(&self.draft(*key), &[&row.copy])?;
            unsynced.push(self.draft(*key));
        }
        if !self.marks.is_placed(*key) {
            self.folder.write(&self.folder.path(Area::Pending, *key), &[])?;
            unsynced.push(self.folder.area(Area::Pending));
        }
        self.folder.sync(&unsynced)?;
        self.marks.place(*key);
        let path = self.folder.path(Area::Ledgers, *key);
        match row {
            Some(_) => self.folder.files.rename(&self.draft(*key), &path).map_err(failed)?,
            None => self.folder.remove(&path)?,
        }
        commit.published = true;
        self.folder.sync(&[self.folder.area(Area::Ledgers)])
    }

    fn after_commit(&self, plan: &Plan, commit: &Commit) {
        if let Some((key, _)) = &plan.ledger {
            self.marks.place(*key);
        }
        plan.rows.iter().for_each(|row| self.filter.add(&row.prefixes));
        for held in commit.states.iter().filter(|held| !held.is_text_only()) {
            // Pieces that came from the bucket after the plan was made stay loose.
            let is_written = |key: &Key| plan.objects.get(key).is_some_and(|it| it.1.is_some());
            let written: Vec<_> =
                held.0.loose.lock().extract_if(|key, _| is_written(key)).collect();
            self.waiting.written(held);
            written.into_iter().for_each(|(key, loose)| self.ram.settle(key, loose, held.user()));
        }
    }
}
