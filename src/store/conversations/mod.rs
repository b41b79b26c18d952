//! This replica's copy of each ledger in use. A change is durable before anyone can see it.

mod conversation;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hashlink::LruCache;
use parking_lot::Mutex;
use weak_table::WeakValueHashMap;

pub use self::conversation::{Arrival, Conversation, Current, Delete};
use super::cache::Cache;
use super::disk::{Commit, Committed, Disk, LedgerChange, Purpose};
use super::format::{Key, Scope, StoredLedger, decode_page};
use super::ledger::{Filed, Ledger};
use super::state::{PinnedState, Text};
use super::tree::Turn;
use crate::domain::{ErrorKind, Owner, Result, StateId, Timestamp};

/// A manifest, a ledger and a few chunks.
const TURN_BYTES: u64 = 24 << 10;
/// About 12 MiB.
const CACHED_PAGES: usize = 1024;

/// Gives a manifest, a chunk or a page, from the disk or from wherever else it is kept.
pub type ReadText = Box<dyn Fn(&Disk, Key) -> Result<Vec<u8>> + Send + Sync>;

/// A change to a ledger, at one instant. It may run more than once, each time on a newer ledger.
pub type Change<'a> = &'a mut dyn FnMut(&mut Ledger, Timestamp) -> Result<()>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relative {
    /// A stored response or a receipt, which is deleted with its owner.
    Dependant,
    Fork,
}

pub struct Conversations {
    cache: Cache,
    read_text: ReadText,
    open: Mutex<WeakValueHashMap<Key, Weak<Conversation>>>,
    /// Those whose ledger the disk refused, though it must not be forgotten.
    unwritten: Mutex<HashMap<Key, Arc<Conversation>>>,
    pages: Mutex<LruCache<Key, Arc<Vec<Turn>>>>,
}

impl Conversations {
    pub fn new(cache: Cache, read_text: ReadText) -> Self {
        let pages = Mutex::new(LruCache::new(CACHED_PAGES));
        Self { cache, read_text, open: Mutex::default(), unwritten: Mutex::default(), pages }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn get(&self, scope: Scope, owner: &Owner) -> Arc<Conversation> {
        let new = || Arc::new(Conversation::new(scope, owner.clone()));
        self.open.lock().entry(scope.owner(owner)).or_insert_with(new)
    }

    pub fn in_use(&self) -> Vec<Arc<Conversation>> {
        self.open.lock().values().collect()
    }

    /// One that is in use or has a ledger on this disk.
    pub fn find(&self, key: Key) -> Result<Option<Arc<Conversation>>> {
        if let Some(open) = self.open.lock().get(&key) {
            return Ok(Some(open));
        }
        let disk = self.cache.disk();
        let found = disk.read_ledger(key)?;
        Ok(found.map(|it| self.get(disk.vault().scope_of(it.tenant), &it.ledger.owner.0)))
    }

    pub fn find_all(&self, keys: Vec<Key>) -> Result<Vec<Arc<Conversation>>> {
        keys.into_iter().filter_map(|key| self.find(key).transpose()).collect()
    }

    /// Those of an owner's relatives that this disk knows of.
    pub fn relatives(&self, owner: Key, kind: Relative) -> Result<Vec<Arc<Conversation>>> {
        self.find_all(match kind {
            Relative::Dependant => self.cache.disk().index().dependants(owner)?,
            Relative::Fork => self.cache.disk().index().forks(owner)?,
        })
    }

    pub fn read_text(&self, key: Key) -> Result<Vec<u8>> {
        (self.read_text)(self.cache.disk(), key)
    }

    /// A ledger with the turns of its pages.
    pub fn unfold(&self, stored: StoredLedger) -> Result<Ledger> {
        Ledger::load(stored, &|key| {
            if let Some(page) = self.pages.lock().get(&key) {
                return Ok(page.clone());
            }
            let turns = decode_page(&self.read_text(key)?)?;
            let page = Arc::new(Vec::from_iter(turns.into_iter().map(Turn::from)));
            self.pages.lock().insert(key, page.clone());
            Ok(page)
        })
    }

    /// They hold excerpts, which must not outlast a delete.
    pub fn forget_pages(&self) {
        self.pages.lock().clear();
    }

    /// Pins a state by reading its text, whatever this replica's index says of it.
    pub fn read_state(&self, scope: Scope, id: StateId) -> Result<PinnedState> {
        let text = Text::read(scope.state(id), &|key| self.read_text(key))?;
        Ok(self.cache.disk().in_use().pin(scope, text))
    }

    pub fn load(&self, conversation: &Arc<Conversation>, current: &mut Current) -> Result<Ledger> {
        if current.ledger.is_none()
            && let Some(found) = self.cache.disk().read_ledger(conversation.key)?
        {
            let ledger = self.unfold(found.ledger)?;
            match found.is_copy {
                // Written again, so that the index is not the only place that has it.
                true => self.write_or_hold(conversation, current, ledger),
                false => current.ledger = Some(ledger),
            }
        }
        Ok(current.ledger.get_or_insert_with(|| Ledger::new(conversation.owner.clone())).clone())
    }

    /// Edits a ledger, and says whether that changed it. A delete does not count as its use.
    pub fn apply(&self, ledger: &mut Ledger, purpose: Purpose, change: Change) -> Result<bool> {
        let old = ledger.clone();
        let now = self.cache.disk().now();
        ledger.expire(now);
        change(ledger, now)?;
        let is_changed = *ledger != old;
        if is_changed && purpose != Purpose::Delete {
            ledger.updated = now;
        }
        Ok(is_changed)
    }

    /// Looks at this replica's ledger, less what has expired. Nothing in it changes meanwhile.
    pub fn view<T>(
        &self,
        conversation: &Arc<Conversation>,
        look: impl FnOnce(Ledger) -> Result<T>,
    ) -> Result<T> {
        let mut current = conversation.lock()?;
        let mut ledger = self.load(conversation, &mut current)?;
        ledger.tree.expire(self.cache.disk().now());
        look(ledger)
    }

    /// Changes this disk's ledger durably, together with `state`. Gives the bytes written.
    pub fn change(
        &self,
        conversation: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: Change,
    ) -> Result<u64> {
        let mut current = conversation.lock()?;
        // A retry must not answer from a change that an earlier failure left unsynced.
        self.cache.disk().reconcile_index()?;
        let mut ledger = self.load(conversation, &mut current)?;
        self.apply(&mut ledger, purpose, change)?;
        Ok(self.replace(conversation, &mut current, ledger, state, purpose)?.bytes)
    }

    /// Makes a turn's text and its ledger durable, and has its pieces written behind.
    pub fn record_turn(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        change: Change,
    ) -> Result<()> {
        let text = state.text_only();
        self.cache.with_room(|| self.change(conversation, Some(&text), Purpose::Turn, change))?;
        self.cache.schedule(state.key());
        Ok(())
    }

    /// Fails if the disk has no room for an ordinary turn.
    pub fn check_room(&self, tenant: Key) -> Result<()> {
        self.cache
            .with_room(|| self.cache.disk().reserve(tenant, TURN_BYTES, Purpose::Turn).map(drop))
    }

    /// Makes a change that takes no room, and must hold even if the disk refuses it.
    pub fn amend(&self, conversation: &Arc<Conversation>, change: Change) -> Result<()> {
        let mut current = conversation.lock()?;
        let mut ledger = self.load(conversation, &mut current)?;
        if self.apply(&mut ledger, Purpose::Foreground, change)? {
            self.write_or_hold(conversation, &mut current, ledger);
        }
        Ok(())
    }

    /// Makes `ledger` the current one. If the disk refuses it, it stays in memory for a later try.
    pub fn write_or_hold(
        &self,
        conversation: &Arc<Conversation>,
        current: &mut Current,
        ledger: Ledger,
    ) {
        current.hold(ledger);
        self.unwritten.lock().insert(conversation.key, conversation.clone());
        if let Err(error) = self.write(conversation, current) {
            tracing::warn!(%error, conversation = %conversation.key, "a ledger waits in memory for the disk");
        }
    }

    fn write(&self, conversation: &Conversation, current: &mut Current) -> Result<()> {
        let Some(ledger) = current.ledger.clone() else { return Ok(()) };
        let write = || self.replace(conversation, current, ledger.clone(), None, Purpose::Delete);
        self.cache.disk().with_ballast(write).map(drop)
    }

    /// Tries again the ledgers that the disk refused.
    pub fn write_held(&self) -> Result<()> {
        let held: Vec<_> = self.unwritten.lock().values().cloned().collect();
        held.iter().try_for_each(|it| self.write(it, &mut *it.lock()?))
    }

    /// Writes `ledger` together with `state`, and makes it the current one. The caller has locked
    /// the conversation.
    pub fn replace(
        &self,
        conversation: &Conversation,
        current: &mut Current,
        mut ledger: Ledger,
        state: Option<&PinnedState>,
        purpose: Purpose,
    ) -> Result<Committed> {
        let mut commit = Commit::new(conversation.scope, purpose, Vec::from_iter(state.cloned()));
        if !current.is_unwritten && current.ledger.as_ref() == Some(&ledger) {
            return Ok(self.cache.commit(commit)?);
        }
        commit.ledger = Some(self.file(conversation, &mut ledger)?);
        let committed = self.cache.commit(commit);
        if committed.as_ref().map_or_else(|failure| failure.has_taken_effect, |_| true) {
            let ledger = Some(ledger).filter(|ledger| !ledger.is_empty());
            *current = Current { ledger, is_unwritten: false };
            self.unwritten.lock().remove(&conversation.key);
        }
        Ok(committed?)
    }

    fn file(&self, conversation: &Conversation, ledger: &mut Ledger) -> Result<LedgerChange> {
        let Filed { root, pages } = ledger.file(&conversation.scope);
        let keys = pages.iter().map(|(key, _)| *key);
        let unknown = self.cache.disk().index().unknown_pages(keys)?;
        let mut lacking = Vec::new();
        for (key, turns) in pages.into_iter().filter(|(key, _)| unknown.contains(key)) {
            lacking.push((key, Filed::page_bytes(&turns)));
            self.pages.lock().insert(key, turns);
        }
        let contents = (!ledger.is_empty()).then_some(root);
        Ok(LedgerChange { key: conversation.key, contents, pages: lacking })
    }

    /// Removes the ledger, even a damaged one, once `first` has succeeded. Gives the states that
    /// lost their last name.
    pub fn erase(
        &self,
        conversation: &Arc<Conversation>,
        first: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Key>> {
        let mut current = conversation.lock()?;
        let exists = match self.load(conversation, &mut current) {
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            loaded => current.is_unwritten || !loaded.is_ok_and(|ledger| ledger.is_empty()),
        };
        first()?;
        conversation.note(Delete::Here);
        if !exists && self.cache.disk().index().ledger(conversation.key)?.is_none() {
            return Ok(Vec::new());
        }
        let empty = Ledger::new(conversation.owner.clone());
        current.is_unwritten = true;
        Ok(self.replace(conversation, &mut current, empty, None, Purpose::Delete)?.unnamed)
    }

    /// Writes every state and ledger that waits. Fails if a conversation's could not be written.
    pub fn flush(&self) -> Result<()> {
        if let Err(error) = self.cache.disk().record_uses() {
            tracing::debug!(%error, "the latest uses of states are not recorded");
        }
        self.cache.flush().and(self.write_held())
    }
}
