//! This replica's copy of each conversation in use. Turns change its ledger in memory and are
//! written behind, while a caller's change is durable before anyone can see it.

mod conversation;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use weak_table::WeakValueHashMap;

pub use self::conversation::{Arrival, Conversation, Current, Epoch};
use super::cache::Cache;
use super::disk::{Commit, Committed, Disk, Purpose};
use super::format::{Key, Ledger, Link, Manifest, Record, Scope, decode_page};
use super::policy::naming::Edit;
use super::state::PinnedState;
use crate::domain::{ConversationId, Error, ErrorKind, Result, StateId};

/// Conversations whose turns wait for the disk. Beyond this a turn writes its ledger itself.
const CROWDED: usize = 256;
/// Reached only while writes fail. Beyond this the oldest are given up.
const MAX_DIRTY: usize = 1024;
/// Unwritten states of one conversation, beyond which those that lost their name are let go.
const MAX_PENDING: usize = 32;

/// Gives a manifest, a chunk or a page, from the disk or from wherever else it is kept.
pub type ReadText = Box<dyn Fn(&Disk, Key) -> Result<Vec<u8>> + Send + Sync>;

pub struct Conversations {
    cache: Cache,
    read_text: ReadText,
    open: Mutex<WeakValueHashMap<Key, Weak<Conversation>>>,
    /// The oldest first.
    dirty: Mutex<LinkedHashMap<Key, Dirty>>,
}

/// A conversation whose ledger waits for the disk.
struct Dirty {
    conversation: Arc<Conversation>,
    since: Instant,
    failed: Option<(Instant, Error)>,
}

impl Conversations {
    pub fn new(cache: Cache, read_text: ReadText) -> Self {
        Self { cache, read_text, open: Mutex::default(), dirty: Mutex::default() }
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
                true => self.stage(conversation, current, stored.ledger, None)?,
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
        look: impl FnOnce(&Edit, &Current) -> Result<T>,
    ) -> Result<T> {
        let mut current = conversation.lock()?;
        self.edit(&mut self.load(conversation, &mut current)?, |edit| look(edit, &current))
    }

    /// Changes the ledger in memory to name `state`, and has it written behind if the disk keeps up.
    pub fn change_behind(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        change: impl FnOnce(&mut Edit) -> Result<()>,
    ) -> Result<()> {
        let mut current = conversation.lock()?;
        let mut ledger = self.load(conversation, &mut current)?;
        if !self.apply(&mut ledger, Purpose::Foreground, change)? {
            return Ok(());
        }
        self.stage(conversation, &mut current, ledger, Some(state))?;
        drop(current);
        let is_crowded = self.dirty.lock().len() > CROWDED;
        if is_crowded && let Err(error) = self.write(conversation) {
            tracing::debug!(%error, "a turn waits in memory for the disk");
        }
        Ok(())
    }

    /// Takes a ledger that is not on this disk as the current one.
    pub fn stage(
        &self,
        conversation: &Arc<Conversation>,
        current: &mut Current,
        ledger: Ledger,
        state: Option<&PinnedState>,
    ) -> Result<()> {
        if let Some(state) = state {
            let (disk, links) = (self.cache.disk(), ledger.links(&conversation.scope));
            let keeps = |key| disk.guarantee().keeps_saves() && links.contains(&(key, Link::Kept));
            let intent = disk.in_use().intend(state, keeps(state.key()))?;
            if current.pending.len() >= MAX_PENDING {
                let named = ledger.recent(&|key| self.page(key))?;
                current.pending.retain(|(text, _)| named.iter().any(|it| it.state == text.id));
            }
            current.pending.retain(|(text, _)| text.id != state.id);
            let replaced = current.pending.iter_mut().filter(|(text, _)| !keeps(text.key()));
            replaced.for_each(|(_, intent)| intent.allow_eviction());
            current.pending.push((state.text_only(), intent));
            self.cache.schedule(state.key());
        }
        current.ledger = Some(ledger);
        current.unwritten += 1;
        let mut dirty = self.dirty.lock();
        if !dirty.contains_key(&conversation.key) {
            let (conversation, since) = (conversation.clone(), Instant::now());
            dirty.insert(conversation.key, Dirty { conversation, since, failed: None });
        }
        if dirty.len() > MAX_DIRTY
            && let Some((key, _)) = dirty.pop_front()
        {
            tracing::warn!(conversation = %key, "turns that the disk did not take are forgotten");
        }
        self.cache.has_writes().set(true);
        Ok(())
    }

    /// Writes `ledger` together with `state`, and makes it the current one. The caller has locked
    /// the conversation for writing.
    pub fn replace(
        &self,
        conversation: &Conversation,
        current: &mut Current,
        mut ledger: Ledger,
        state: Option<&PinnedState>,
        purpose: Purpose,
    ) -> Result<Committed> {
        let mut states = current.texts();
        let pending: Vec<_> = states.iter().map(PinnedState::key).collect();
        states.retain(|text| !ledger.is_empty() && state.is_none_or(|state| state.id != text.id));
        states.extend(state.cloned());
        let mut commit = Commit::new(conversation.scope, purpose, states);
        if current.unwritten > 0 || current.ledger.as_ref() != Some(&ledger) {
            self.attach(&mut commit, &mut ledger)?;
        }
        let committed = self.cache.commit(&mut commit);
        if commit.published {
            self.set_written(conversation, current, ledger);
        }
        committed.map(|it| Committed { unnamed: [it.unnamed, pending].concat(), ..it })
    }

    /// Removes the ledger, even a damaged one, once `first` has succeeded. Gives the states that
    /// lost their last name.
    pub fn erase(
        &self,
        conversation: &Arc<Conversation>,
        first: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Key>> {
        let (_writing, mut current) = conversation.lock_for_writing()?;
        match self.load(conversation, &mut current) {
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => first()?,
        }
        conversation.note_erased();
        let empty = Ledger::new(conversation.id.clone());
        current.unwritten += 1;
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

    fn set_written(&self, conversation: &Conversation, current: &mut Current, ledger: Ledger) {
        *current =
            Current { ledger: Some(ledger).filter(|it| !it.is_empty()), ..Current::default() };
        self.dirty.lock().remove(&conversation.key);
    }

    /// Writes the changes that are only in memory. Further turns do not wait for it.
    fn write(&self, conversation: &Conversation) -> Result<()> {
        let (_writing, current) = conversation.lock_for_writing()?;
        let (states, unwritten) = (current.texts(), current.unwritten);
        let Some(mut ledger) = current.ledger.clone().filter(|_| unwritten > 0) else {
            return Ok(());
        };
        drop(current);
        let mut commit = Commit::new(conversation.scope, Purpose::Foreground, states);
        let written =
            self.attach(&mut commit, &mut ledger).and_then(|()| self.cache.commit(&mut commit));
        if let (Err(error), Some(dirty)) = (&written, self.dirty.lock().get_mut(&conversation.key))
        {
            dirty.failed = Some((Instant::now(), error.clone()));
        }
        written?;
        let mut current = conversation.lock()?;
        if current.unwritten == unwritten {
            self.set_written(conversation, &mut current, ledger);
        }
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.dirty.lock().is_empty()
    }

    /// Writes what has waited at least `age`: states first, so that their ledgers find them whole.
    /// A ledger whose write has failed waits for `rest`, or every turn would retry them all.
    pub fn write_behind(&self, age: Duration, rest: Duration) -> Result<()> {
        let waited = |it: &Dirty| (it.conversation.clone(), it.failed.clone());
        let dirty: Vec<_> =
            self.dirty.lock().values().filter(|it| it.since.elapsed() >= age).map(waited).collect();
        let mut outcome = self.cache.write_behind(age);
        for (conversation, failed) in dirty {
            outcome = outcome.and(match failed {
                Some((at, error)) if at.elapsed() < rest => Err(error),
                _ => self.write(&conversation),
            });
        }
        outcome
    }

    /// Lets the index see the turns that finished a moment ago. A full disk must not stop a look.
    pub fn catch_up(&self, tenant: Key) {
        if let Err(error) = self.write_dirty(Some(tenant)) {
            tracing::debug!(%error, "a conversation's latest turns are not in this listing");
        }
    }

    fn write_dirty(&self, tenant: Option<Key>) -> Result<()> {
        let mut dirty: Vec<_> =
            self.dirty.lock().values().map(|it| it.conversation.clone()).collect();
        dirty.retain(|it| tenant.is_none_or(|tenant| it.scope.tenant == tenant));
        dirty.iter().map(|it| self.write(it)).fold(Ok(()), Result::and)
    }

    /// Writes every state and ledger that waits. Fails if a head could not be written.
    pub fn flush(&self) -> Result<()> {
        let (failures, disk) = (self.cache.flush(), self.cache.disk());
        if let Err(error) = disk.record_uses() {
            tracing::debug!(%error, "the latest uses of states are not recorded");
        }
        self.write_dirty(None)?;
        for (key, error) in failures {
            if disk.index().state(key)?.is_some_and(|row| row.names.heads > 0 && !row.is_whole()) {
                return Err(error);
            }
        }
        Ok(())
    }
}
