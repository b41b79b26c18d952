//! A conversation in use. Its ledger in memory is the newest one: turns change it at once and are
//! written behind, while a caller's change is written before anyone can see it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::core::Core;
use super::disk::{Commit, Purpose};
use super::format::{Key, Ledger, Scope};
use super::held::Held;
use super::locks::{PATIENCE, Pin, stalled};
use super::memory::{Status, WeakMap};
use super::policy::naming::Edit;
use crate::domain::{ConversationId, ErrorKind, Result, Timestamp};

/// Conversations whose turns wait for the disk. Beyond this the oldest are given up.
const MAX_DIRTY: usize = 1024;
/// Unwritten states of one conversation, beyond which those that lost their name are let go.
const MAX_PENDING: usize = 32;

#[derive(Default)]
pub struct Conversations {
    open: Mutex<WeakMap<Conversation>>,
    dirty: Mutex<HashMap<Key, (Instant, Arc<Conversation>)>>,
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
    /// The text of the states that only the ledger in memory names. Empty if that is on disk.
    pending: Vec<(Held, Pin)>,
    version: u64,
}

/// What a written change left behind.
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

    /// Whether the conversation was deleted under every turn that runs in it.
    pub fn is_voided(&self, key: Key) -> bool {
        let Some(conversation) = self.open.lock().get(key) else { return false };
        let turns: Vec<_> = conversation.turns.lock().iter().filter_map(Weak::upgrade).collect();
        !turns.is_empty() && turns.iter().all(|void| void.load(SeqCst))
    }

    /// Those that have waited at least `age` for the disk.
    pub fn dirty(&self, age: Duration) -> Vec<Arc<Conversation>> {
        let dirty = self.dirty.lock();
        dirty.values().filter(|(since, _)| since.elapsed() >= age).map(|it| it.1.clone()).collect()
    }

    /// Gives up the oldest unwritten ledgers, down to `keep`.
    pub fn drop_dirty(&self, keep: usize) {
        let mut dirty = self.dirty.lock();
        while dirty.len() > keep
            && let Some((&key, _)) = dirty.iter().min_by_key(|(_, (since, _))| *since)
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

    pub fn void_turns(&self) {
        self.turns
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|void| void.store(true, SeqCst));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.try_lock_for(PATIENCE).ok_or_else(stalled)
}

impl Current {
    /// The text of a state that is named here but is not on disk yet.
    pub fn pending(&self, key: Key) -> Option<Held> {
        self.pending.iter().find(|(held, _)| held.0.key == key).map(|(held, _)| held.clone())
    }

    fn texts(&self) -> Vec<Held> {
        self.pending.iter().map(|(held, _)| held.clone()).collect()
    }
}

impl Core {
    fn load(&self, conversation: &Conversation, current: &mut Current) -> Result<Ledger> {
        if current.ledger.is_none() {
            current.ledger = self.read_ledger(conversation.key)?.map(|(_, ledger)| ledger);
        }
        Ok(current.ledger.get_or_insert_with(|| Ledger::new(conversation.id.clone())).clone())
    }

    fn edit<T>(&self, ledger: &mut Ledger, work: impl FnOnce(&mut Edit) -> Result<T>) -> Result<T> {
        work(&mut Edit { ledger, pages: &|key| self.read_page(key), now: Timestamp::now() })
    }

    /// Looks at the ledger. Nothing in the conversation changes or is deleted meanwhile.
    pub fn view<T>(
        &self,
        conversation: &Conversation,
        look: impl FnOnce(&Edit, &Current) -> Result<T>,
    ) -> Result<T> {
        let mut current = lock(&conversation.current)?;
        self.edit(&mut self.load(conversation, &mut current)?, |edit| look(edit, &current))
    }

    /// Changes the ledger in memory to name `state`, and has it written behind.
    pub fn change_behind<T>(
        &self,
        conversation: &Arc<Conversation>,
        state: &Held,
        change: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        let mut current = lock(&conversation.current)?;
        let mut ledger = self.load(conversation, &mut current)?;
        let outcome = self.edit(&mut ledger, change)?;
        let key = state.0.key;
        let intent =
            self.waiting.steady(|| state.check_alive().map(|()| self.intents.pin(vec![key])))?;
        if current.pending.len() >= MAX_PENDING {
            let named = ledger.recent(&|key| self.read_page(key))?;
            current.pending.retain(|(held, _)| named.iter().any(|record| record.state == held.id));
        }
        current.pending.retain(|(held, _)| held.0.key != key);
        current.pending.push((state.text_only(&self.locks), intent));
        ledger.updated = Timestamp::now();
        current.ledger = Some(ledger);
        current.version += 1;
        self.waiting.set_status(key, Status::Due);
        let entry = (Instant::now(), conversation.clone());
        self.conversations.dirty.lock().entry(conversation.key).or_insert(entry);
        self.conversations.drop_dirty(MAX_DIRTY);
        self.chores.wake();
        Ok(outcome)
    }

    /// Changes the ledger durably, together with `state`, or not at all.
    pub fn change<T>(
        &self,
        conversation: &Conversation,
        state: Option<&Held>,
        purpose: Purpose,
        change: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<Written<T>> {
        let _writing = lock(&conversation.writing)?;
        let mut current = lock(&conversation.current)?;
        // A retry must not answer from a change that an earlier failure left unsynced.
        self.resolve_doubts()?;
        let old = self.load(conversation, &mut current)?;
        let mut ledger = old.clone();
        let outcome = self.edit(&mut ledger, change)?;
        if ledger == old && state.is_none() && current.pending.is_empty() {
            return Ok(Written { outcome, bytes: 0 });
        }
        let unchanged = ledger == old && current.pending.is_empty();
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
            self.replace(conversation, &mut current, ledger);
        }
        Ok(Written { outcome, bytes: committed?.0 })
    }

    /// Removes the ledger, even a damaged one, and gives the states that lost their last name.
    pub fn erase(&self, conversation: &Conversation) -> Result<Vec<Key>> {
        let _writing = lock(&conversation.writing)?;
        let mut current = lock(&conversation.current)?;
        match self.load(conversation, &mut current) {
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => conversation.void_turns(),
        }
        let mut ledger = Ledger::new(conversation.id.clone());
        let mut commit = Commit::new(conversation.scope, Purpose::Delete, Vec::new());
        commit.ledger = Some(&mut ledger);
        let committed = self.commit(&mut commit);
        let mut unnamed = Vec::new();
        if commit.published {
            unnamed = self.replace(conversation, &mut current, ledger);
        }
        unnamed.extend(committed?.1);
        Ok(unnamed)
    }

    /// Takes a ledger that is on disk as the current one, and gives the states that were pending.
    fn replace(&self, conversation: &Conversation, current: &mut Current, new: Ledger) -> Vec<Key> {
        current.ledger = Some(new).filter(|ledger| !ledger.is_empty());
        current.version += 1;
        self.conversations.dirty.lock().remove(&conversation.key);
        current.pending.drain(..).map(|(held, _)| held.0.key).collect()
    }

    /// Writes the turns that are only in memory. Further turns do not wait for it.
    pub fn write_ledger(&self, conversation: &Conversation, purpose: Purpose) -> Result<()> {
        let _writing = lock(&conversation.writing)?;
        let current = lock(&conversation.current)?;
        let (states, version) = (current.texts(), current.version);
        let Some(mut ledger) = current.ledger.clone().filter(|_| !states.is_empty()) else {
            return Ok(());
        };
        drop(current);
        let mut commit = Commit::new(conversation.scope, purpose, states);
        commit.ledger = Some(&mut ledger);
        self.commit(&mut commit)?;
        let mut current = lock(&conversation.current)?;
        if current.version == version {
            self.replace(conversation, &mut current, ledger);
        }
        Ok(())
    }
}
