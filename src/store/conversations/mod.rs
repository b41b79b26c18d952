//! This replica's copy of each conversation in use. A change is durable before anyone can see it.

mod conversation;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weak_table::WeakValueHashMap;

pub use self::conversation::{Arrival, Conversation, Current, Epoch};
use super::cache::Cache;
use super::disk::{Commit, Committed, Disk, Purpose};
use super::format::{Key, Ledger, Manifest, Record, Scope, decode_page};
use super::policy::naming::Edit;
use super::state::PinnedState;
use crate::domain::{ConversationId, ErrorKind, Result, StateId};

/// A manifest, a ledger and a few chunks.
const TURN_BYTES: u64 = 24 << 10;

/// Gives a manifest, a chunk or a page, from the disk or from wherever else it is kept.
pub type ReadText = Box<dyn Fn(&Disk, Key) -> Result<Vec<u8>> + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relative {
    /// A stored response or a receipt, which is deleted with the conversation.
    Dependant,
    Fork,
}

pub struct Conversations {
    cache: Cache,
    read_text: ReadText,
    open: Mutex<WeakValueHashMap<Key, Weak<Conversation>>>,
    /// Those whose ledger the disk refused, though it must not be forgotten.
    unwritten: Mutex<HashMap<Key, Arc<Conversation>>>,
}

impl Conversations {
    pub fn new(cache: Cache, read_text: ReadText) -> Self {
        Self { cache, read_text, open: Mutex::default(), unwritten: Mutex::default() }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn get(&self, scope: Scope, id: &ConversationId) -> Arc<Conversation> {
        let new = || Arc::new(Conversation::new(scope, id.clone()));
        self.open.lock().entry(scope.conversation(id)).or_insert_with(new)
    }

    /// One that is in use or has a ledger on this disk.
    pub fn find(&self, key: Key) -> Result<Option<Arc<Conversation>>> {
        if let Some(open) = self.open.lock().get(&key) {
            return Ok(Some(open));
        }
        let (disk, vault) = (self.cache.disk(), self.cache.disk().vault());
        Ok(disk
            .read_ledger(key)?
            .map(|it| self.get(vault.scope_of(it.tenant), &it.ledger.conversation)))
    }

    /// Those of a conversation's relatives that this disk knows of.
    pub fn relatives(&self, conversation: Key, kind: Relative) -> Result<Vec<Arc<Conversation>>> {
        let keys = match kind {
            Relative::Dependant => self.cache.disk().index().dependants(conversation)?,
            Relative::Fork => self.cache.disk().index().forks(conversation)?,
        };
        keys.into_iter().filter_map(|key| self.find(key).transpose()).collect()
    }

    pub fn page(&self, key: Key) -> Result<Vec<Record>> {
        decode_page(&(self.read_text)(self.cache.disk(), key)?)
    }

    /// Pins a state by reading its text, whatever this replica's index says of it.
    pub fn read_state(&self, scope: Scope, id: StateId) -> Result<PinnedState> {
        let disk = self.cache.disk();
        let (state, _) = Manifest::read(scope.state(id), &|key| (self.read_text)(disk, key))?;
        Ok(disk.in_use().pin(scope, state.into()))
    }

    pub fn load(&self, conversation: &Arc<Conversation>, current: &mut Current) -> Result<Ledger> {
        if current.ledger.is_none()
            && let Some(stored) = self.cache.disk().read_ledger(conversation.key)?
        {
            match stored.is_copy {
                // Written again, so that the index is not the only place that has it.
                true => self.write_or_hold(conversation, current, stored.ledger),
                false => current.ledger = Some(stored.ledger),
            }
        }
        Ok(current.ledger.get_or_insert_with(|| Ledger::new(conversation.id.clone())).clone())
    }

    pub fn edit<T>(
        &self,
        ledger: &mut Ledger,
        work: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        work(&mut Edit { ledger, pages: &|key| self.page(key), now: self.cache.disk().now() })
    }

    /// Edits a ledger, and says whether that changed it. A delete does not count as its use.
    pub fn apply(
        &self,
        ledger: &mut Ledger,
        purpose: Purpose,
        change: impl FnOnce(&mut Edit) -> Result<()>,
    ) -> Result<bool> {
        let old = ledger.clone();
        self.edit(ledger, change)?;
        let changed = *ledger != old;
        if changed && purpose != Purpose::Delete {
            ledger.updated = self.cache.disk().now();
        }
        Ok(changed)
    }

    /// Looks at this replica's ledger. Nothing in the conversation changes meanwhile.
    pub fn view<T>(
        &self,
        conversation: &Arc<Conversation>,
        look: impl FnOnce(&Edit) -> Result<T>,
    ) -> Result<T> {
        let mut current = conversation.lock()?;
        self.edit(&mut self.load(conversation, &mut current)?, |edit| look(edit))
    }

    /// Changes this disk's ledger durably, together with `state`. Gives the bytes written.
    pub fn change(
        &self,
        conversation: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: impl FnOnce(&mut Edit) -> Result<()>,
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
        mut change: impl FnMut(&mut Edit) -> Result<()>,
    ) -> Result<()> {
        let (text, mut current) = (state.text_only(), conversation.lock()?);
        self.cache.disk().reconcile_index()?;
        let mut ledger = self.load(conversation, &mut current)?;
        self.apply(&mut ledger, Purpose::Turn, &mut change)?;
        self.cache.with_room(|| {
            self.replace(conversation, &mut current, ledger.clone(), Some(&text), Purpose::Turn)
        })?;
        self.cache.schedule(state.key());
        Ok(())
    }

    /// Fails if the disk has no room for an ordinary turn.
    pub fn check_room(&self, tenant: Key) -> Result<()> {
        self.cache
            .with_room(|| self.cache.disk().reserve(tenant, TURN_BYTES, Purpose::Turn).map(drop))
    }

    /// Makes a change that takes no room, and must hold even if the disk refuses it.
    pub fn amend(
        &self,
        conversation: &Arc<Conversation>,
        change: impl FnOnce(&mut Edit) -> Result<()>,
    ) -> Result<()> {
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
        let mut commit =
            Commit::new(conversation.scope, purpose, state.cloned().into_iter().collect());
        if current.is_unwritten || current.ledger.as_ref() != Some(&ledger) {
            self.attach(&mut commit, &mut ledger)?;
        }
        let committed = self.cache.commit(&mut commit);
        if commit.published {
            *current =
                Current { ledger: Some(ledger).filter(|it| !it.is_empty()), is_unwritten: false };
            self.unwritten.lock().remove(&conversation.key);
        }
        committed
    }

    /// Removes the ledger, even a damaged one, once `first` has succeeded. Gives the states that
    /// lost their last name.
    pub fn erase(
        &self,
        conversation: &Arc<Conversation>,
        first: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Key>> {
        let mut current = conversation.lock()?;
        match self.load(conversation, &mut current) {
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => first()?,
        }
        conversation.note_erased();
        let empty = Ledger::new(conversation.id.clone());
        current.is_unwritten = true;
        Ok(self.replace(conversation, &mut current, empty, None, Purpose::Delete)?.unnamed)
    }

    fn attach<'a>(&self, commit: &mut Commit<'a>, ledger: &'a mut Ledger) -> Result<()> {
        for key in ledger.stored_pages() {
            if !self.cache.disk().index().has_page(key)? {
                match (self.read_text)(self.cache.disk(), key) {
                    Err(error) if error.kind == ErrorKind::Corrupt => {}
                    page => commit.pages.push((key, page?)),
                }
            }
        }
        commit.ledger = Some(ledger);
        Ok(())
    }

    /// Writes every state and ledger that waits. Fails if a conversation's could not be written.
    pub fn flush(&self) -> Result<()> {
        if let Err(error) = self.cache.disk().record_uses() {
            tracing::debug!(%error, "the latest uses of states are not recorded");
        }
        self.cache.flush().and(self.write_held())
    }
}
