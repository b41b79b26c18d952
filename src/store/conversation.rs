//! A conversation in use. Its ledger in memory is this replica's newest: turns change it at once
//! and are written behind, while a caller's change is durable before anyone can see it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::core::Core;
use super::disk::{Commit, Purpose};
use super::format::{Key, Ledger, Role, Scope};
use super::held::PinnedState;
use super::intents::Intent;
use super::locks::{PATIENCE, stalled};
use super::memory::{Status, WeakMap};
use super::policy::naming::Edit;
use crate::domain::{ConversationId, Error, ErrorKind, Result, Timestamp};

/// Conversations whose turns wait for the disk. Beyond this a turn writes its ledger itself.
const CROWDED: usize = 256;
/// Reached only while writes fail. Beyond this the oldest are given up.
const MAX_DIRTY: usize = 1024;
/// Unwritten states of one conversation, beyond which those that lost their name are let go.
const MAX_PENDING: usize = 32;

#[derive(Default)]
pub struct Conversations {
    open: Mutex<WeakMap<Conversation>>,
    dirty: Mutex<HashMap<Key, Dirty>>,
}

/// A conversation whose ledger waits for the disk.
struct Dirty {
    conversation: Arc<Conversation>,
    since: Instant,
    failed: Option<(Instant, Error)>,
}

pub struct Conversation {
    pub id: ConversationId,
    pub scope: Scope,
    pub key: Key,
    /// Held for the whole of a write, and taken before `current`.
    writing: Mutex<()>,
    current: Mutex<Current>,
    /// One flag for each running turn, which a delete raises.
    turns: Mutex<Vec<Weak<AtomicBool>>>,
}

#[derive(Default)]
pub struct Current {
    /// Absent until it is read.
    ledger: Option<Ledger>,
    /// The text of the states that only the ledger in memory names.
    pending: Vec<(PinnedState, Intent)>,
    /// How many changes the disk has not seen.
    unwritten: u64,
}

pub struct Written<T> {
    pub outcome: T,
    pub bytes: u64,
}

impl Conversations {
    pub fn get(&self, scope: Scope, id: &ConversationId) -> Arc<Conversation> {
        let key = scope.conversation(id);
        self.open.lock().get_or_insert(key, || {
            let (writing, current, turns) = Default::default();
            Conversation { id: id.clone(), scope, key, writing, current, turns }
        })
    }

    pub fn find(&self, key: Key) -> Option<Arc<Conversation>> {
        self.open.lock().get(key)
    }

    /// Whether the conversation was deleted under every turn that runs in it.
    pub fn is_voided(&self, key: Key) -> bool {
        let turns = self.find(key).map_or(Vec::new(), |conversation| conversation.running());
        !turns.is_empty() && turns.iter().all(|void| void.load(SeqCst))
    }

    /// Those that have waited at least `age` for the disk, the oldest first.
    pub fn dirty(&self, age: Duration) -> Vec<Arc<Conversation>> {
        let dirty = self.dirty.lock();
        let mut waited: Vec<_> = dirty.values().filter(|it| it.since.elapsed() >= age).collect();
        waited.sort_by_key(|it| it.since);
        waited.iter().map(|it| it.conversation.clone()).collect()
    }

    /// Repeats the error of a ledger's write, until `rest` has passed.
    pub fn check_rested(&self, key: Key, rest: Duration) -> Result<()> {
        match self.dirty.lock().get(&key).and_then(|it| it.failed.as_ref()) {
            Some((at, error)) if at.elapsed() < rest => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn note_failure(&self, key: Key, error: &Error) {
        let failed = Some((Instant::now(), error.clone()));
        self.dirty.lock().entry(key).and_modify(|it| it.failed = failed);
    }

    /// Gives up the oldest unwritten ledgers, down to `keep`.
    pub fn drop_dirty(&self, keep: usize) {
        let mut dirty = self.dirty.lock();
        while dirty.len() > keep
            && let Some((&key, _)) = dirty.iter().min_by_key(|(_, it)| it.since)
        {
            tracing::warn!(conversation = %key, "turns that the disk did not take are forgotten");
            dirty.remove(&key);
        }
    }
}

impl Conversation {
    pub fn start_turn(&self) -> Arc<AtomicBool> {
        let void = Arc::default();
        let mut turns = self.turns.lock();
        turns.retain(|turn| turn.strong_count() > 0);
        turns.push(Arc::downgrade(&void));
        void
    }

    fn running(&self) -> Vec<Arc<AtomicBool>> {
        self.turns.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn void_turns(&self) {
        self.running().iter().for_each(|void| void.store(true, SeqCst));
    }

    fn lock_for_writing(&self) -> Result<(MutexGuard<'_, ()>, MutexGuard<'_, Current>)> {
        Ok((lock(&self.writing)?, lock(&self.current)?))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.try_lock_for(PATIENCE).ok_or_else(stalled)
}

impl Current {
    /// The text of a state that is named here but is not on disk yet.
    pub fn pending(&self, key: Key) -> Option<PinnedState> {
        self.pending.iter().find(|(held, _)| held.0.key == key).map(|(held, _)| held.clone())
    }

    fn texts(&self) -> Vec<PinnedState> {
        self.pending.iter().map(|(held, _)| held.clone()).collect()
    }
}

impl Core {
    pub fn load(&self, conversation: &Conversation, current: &mut Current) -> Result<Ledger> {
        if current.ledger.is_none() {
            match self.read_ledger_or_copy(conversation.key)? {
                // Written again, so that the index is not the only place that has it.
                Some(((_, copy), true)) => {
                    let shared = self.conversations.get(conversation.scope, &conversation.id);
                    self.stage(&shared, current, copy, None)?;
                }
                found => current.ledger = found.map(|((_, ledger), _)| ledger),
            }
        }
        Ok(current.ledger.get_or_insert_with(|| Ledger::new(conversation.id.clone())).clone())
    }

    pub fn edit<T>(
        &self,
        ledger: &mut Ledger,
        work: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        work(&mut Edit { ledger, pages: &|key| self.page(key), now: Timestamp::now() })
    }

    /// Catches up with the bucket, if there is one.
    pub fn refresh(&self, conversation: &Arc<Conversation>) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let (_writing, mut current) = conversation.lock_for_writing()?;
        self.sync(remote, conversation, &mut current).map(drop)
    }

    /// Looks at this replica's ledger. Nothing in the conversation changes meanwhile.
    pub fn view<T>(
        &self,
        conversation: &Conversation,
        look: impl FnOnce(&Edit, &Current) -> Result<T>,
    ) -> Result<T> {
        let mut current = lock(&conversation.current)?;
        self.edit(&mut self.load(conversation, &mut current)?, |edit| look(edit, &current))
    }

    /// Changes the ledger in memory to name `state`, and has it written behind if the disk keeps up.
    pub fn change_behind<T>(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        change: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        let mut current = lock(&conversation.current)?;
        let old = self.load(conversation, &mut current)?;
        let mut ledger = old.clone();
        let outcome = self.edit(&mut ledger, change)?;
        if ledger == old {
            return Ok(outcome);
        }
        ledger.updated = Timestamp::now();
        ledger.sharing.ahead = self.remote.is_some();
        self.stage(conversation, &mut current, ledger, Some(state))?;
        self.remote.iter().for_each(|remote| remote.send_later(conversation));
        drop(current);
        let is_crowded = self.conversations.dirty.lock().len() > CROWDED;
        if is_crowded && let Err(error) = self.write_ledger(conversation) {
            tracing::debug!(%error, "a turn waits in memory for the disk");
        }
        Ok(outcome)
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
            let key = state.0.key;
            let links = ledger.links(&conversation.scope);
            // With a bucket, the disk keeps nothing for good.
            let keeps = |key| self.remote.is_none() && links.contains(&(key, Role::Kept));
            let intend = || state.check_alive().map(|()| self.intents.declare(key, keeps(key)));
            let intent = self.waiting.steady(intend)?;
            if current.pending.len() >= MAX_PENDING {
                let named = ledger.recent(&|key| self.page(key))?;
                current.pending.retain(|(held, _)| named.iter().any(|it| it.state == held.id));
            }
            current.pending.retain(|(held, _)| held.0.key != key);
            let replaced = current.pending.iter_mut().filter(|(held, _)| !keeps(held.0.key));
            replaced.for_each(|(_, intent)| intent.allow_eviction());
            current.pending.push((state.text_only(&self.locks), intent));
            self.waiting.set_status(key, Status::Due);
        }
        current.ledger = Some(ledger);
        current.unwritten += 1;
        let entry =
            Dirty { conversation: conversation.clone(), since: Instant::now(), failed: None };
        self.conversations.dirty.lock().entry(conversation.key).or_insert(entry);
        self.conversations.drop_dirty(MAX_DIRTY);
        self.chores.wake();
        Ok(())
    }

    /// Changes the ledger durably, together with `state`, or not at all. With a bucket, `change`
    /// runs again whenever another replica has come first.
    pub fn change<T>(
        &self,
        conversation: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        mut change: impl FnMut(&mut Edit) -> Result<T>,
    ) -> Result<Written<T>> {
        let (_writing, mut current) = conversation.lock_for_writing()?;
        if let Some(remote) = &self.remote {
            return self.change_shared(
                remote,
                (conversation, &mut current),
                state,
                purpose,
                &mut change,
            );
        }
        // A retry must not answer from a change that an earlier failure left unsynced.
        self.resolve_doubts()?;
        let old = self.load(conversation, &mut current)?;
        let mut ledger = old.clone();
        let outcome = self.edit(&mut ledger, change)?;
        let unchanged = ledger == old && current.unwritten == 0;
        if !unchanged && purpose != Purpose::Delete {
            ledger.updated = Timestamp::now();
        }
        let mut states = current.texts();
        states.retain(|text| state.is_none_or(|state| state.id != text.id));
        states.extend(state.cloned());
        let mut commit = Commit::new(conversation.scope, purpose, states);
        commit.ledger = Some(&mut ledger).filter(|_| !unchanged);
        let committed = self.commit(&mut commit);
        if commit.published {
            self.settle_on(conversation, &mut current, ledger);
        }
        Ok(Written { outcome, bytes: committed?.0 })
    }

    /// Removes the ledger, even a damaged one, and gives the states that lost their last name.
    pub fn erase(&self, conversation: &Conversation) -> Result<Vec<Key>> {
        let (_writing, mut current) = conversation.lock_for_writing()?;
        match self.load(conversation, &mut current) {
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => {
                self.remote.iter().try_for_each(|remote| self.erase_shared(remote, conversation))?
            }
        }
        conversation.void_turns();
        self.overwrite(conversation, &mut current, Ledger::new(conversation.id.clone()))
    }

    /// Drops this disk's copy of a bucket's ledger, if that has not changed since `since`.
    pub fn forget_if_idle(&self, key: Key, since: Timestamp) -> Result<()> {
        let Some((tenant, ledger)) = self.read_ledger(key)? else { return Ok(()) };
        let conversation =
            self.conversations.get(self.vault.scope_of(tenant), &ledger.conversation);
        let (_writing, mut current) = conversation.lock_for_writing()?;
        let ledger = self.load(&conversation, &mut current)?;
        if ledger.updated < since && !ledger.sharing.ahead && conversation.running().is_empty() {
            self.overwrite(&conversation, &mut current, Ledger::new(ledger.conversation))?;
        }
        Ok(())
    }

    /// Writes a ledger from which something was deleted, and gives the states that may have lost
    /// their last name. The caller holds the conversation for writing.
    pub fn overwrite(
        &self,
        conversation: &Conversation,
        current: &mut Current,
        mut ledger: Ledger,
    ) -> Result<Vec<Key>> {
        let texts = if ledger.is_empty() { Vec::new() } else { current.texts() };
        let mut unnamed: Vec<_> = current.pending.iter().map(|(held, _)| held.0.key).collect();
        let mut commit = Commit::new(conversation.scope, Purpose::Delete, texts);
        commit.ledger = Some(&mut ledger);
        let committed = self.commit(&mut commit);
        if commit.published {
            self.settle_on(conversation, current, ledger);
        }
        unnamed.extend(committed?.1);
        Ok(unnamed)
    }

    /// Takes a ledger that is on disk as the current one.
    fn settle_on(&self, conversation: &Conversation, current: &mut Current, ledger: Ledger) {
        let ledger = Some(ledger).filter(|ledger| !ledger.is_empty());
        *current = Current { ledger, pending: Vec::new(), unwritten: 0 };
        self.conversations.dirty.lock().remove(&conversation.key);
    }

    /// Writes the changes that are only in memory. Further turns do not wait for it.
    pub fn write_ledger(&self, conversation: &Conversation) -> Result<()> {
        let (_writing, current) = conversation.lock_for_writing()?;
        let (states, unwritten) = (current.texts(), current.unwritten);
        let Some(mut ledger) = current.ledger.clone().filter(|_| unwritten > 0) else {
            return Ok(());
        };
        drop(current);
        let mut commit = Commit::new(conversation.scope, Purpose::Now, states);
        commit.ledger = Some(&mut ledger);
        self.commit(&mut commit)
            .inspect_err(|error| self.conversations.note_failure(conversation.key, error))?;
        let mut current = lock(&conversation.current)?;
        if current.unwritten == unwritten {
            self.settle_on(conversation, &mut current, ledger);
        }
        Ok(())
    }
}
