//! A server whose own folder is the source of truth.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Ancestors, Deliver, Lacking};
use super::conversations::{Conversation, Conversations, Relative};
use super::disk::{Disk, Purpose};
use super::format::{Identity, Key, Scope};
use super::locks::PATIENCE;
use super::policy::eviction::{Guarantee, life_of};
use super::source::{Change, Job, Listed, Setup, Source};
use super::state::{Life, PinnedState};
use crate::domain::{ErrorKind, PieceRef, Result, StateId, Tier, Timestamp};
use crate::sys::random_bytes;

pub struct Standalone {
    conversations: Conversations,
    retention: Option<Duration>,
}

impl Standalone {
    pub fn open(setup: Setup) -> Result<Self> {
        let secret = match setup.folder.identity(false)? {
            Some(found) if found.shared => {
                return Err(ErrorKind::InvalidRequest.because(
                    "the snapshot folder is the cache of a bucket; give --snapshot-remote, or \
                     another --snapshot-dir",
                ));
            }
            Some(found) => found.unlock(&setup.keys, "the snapshot folder")?,
            None => (!setup.keys.is_empty()).then(random_bytes),
        };
        setup.folder.set_identity(&Identity::new(false, secret.as_ref(), &setup.keys))?;
        let retention = setup.config.conversation_retention;
        let cache = setup.open_cache(secret, Guarantee::ONLY_COPY)?;
        Ok(Self { conversations: Conversations::new(cache, Box::new(Disk::read_text)), retention })
    }

    /// Drops a ledger's expired names, and its automatic turns whose state was evicted.
    fn expire_ledger(&self, key: Key, now: Timestamp) -> Result<()> {
        let (disk, cache) = (self.disk(), self.cache());
        let Some(conversation) = self.conversations.find(key)? else {
            return disk.set_due(key, None);
        };
        let (scope, mut due) = (conversation.scope, None);
        let look = self
            .conversations
            .view(&conversation, |edit| Ok((edit.head(), edit.ledger.updated)))?;
        if let ((head, updated), Some(life)) = (look, life_of(&conversation.id)) {
            disk.record_uses()?;
            let row = head.map(|head| disk.index().state(scope.state(head))).transpose()?;
            let used = row.map_or(updated, |row| row.map_or(now, |row| row.used));
            let lapses = used.max(updated).after(life);
            if lapses <= now {
                let states = [self.erase(&conversation)?, cache.owned_by(key)?].concat();
                return cache.delete(states, Ancestors::Stay);
            }
            due = Some(lapses);
        }
        let mut expired = Vec::new();
        self.change(&conversation, None, Purpose::Delete, &mut |edit| {
            let listed = edit.ledger.count();
            expired = edit.expire(now)?;
            for record in edit.ledger.automatic(edit.pages)? {
                if self.is_evicted(scope.state(record.state))? {
                    edit.ledger.remove(&record.selector, edit.pages)?;
                }
            }
            // A changed ledger must stay due until its commit, which gives it its next date.
            if edit.ledger.count() == listed {
                disk.set_due(key, edit.ledger.next_expiry().or(due))?;
            }
            Ok(())
        })?;
        cache.delete(expired.into_iter().map(|id| scope.state(id)).collect(), Ancestors::Stay)
    }

    /// Deletes a conversation that has been idle since `since`, unless a call is using it.
    fn end_idle(&self, key: Key, since: Timestamp) -> Result<()> {
        let Some(conversation) = self.conversations.find(key)? else { return Ok(()) };
        let mut ended = false;
        self.change(&conversation, None, Purpose::Delete, &mut |edit| {
            if Arc::strong_count(&conversation) == 1 {
                edit.end_if_idle(since);
                ended = edit.ledger.is_empty();
            }
            Ok(())
        })?;
        let states = if ended { self.cache().owned_by(key)? } else { Vec::new() };
        self.cache().delete(states, Ancestors::Stay)
    }
}

impl Source for Standalone {
    fn conversations(&self) -> &Conversations {
        &self.conversations
    }

    fn check_reachable(&self) -> Result<()> {
        Ok(())
    }

    fn refresh(&self, _: &Arc<Conversation>) -> Result<()> {
        Ok(())
    }

    fn change(
        &self,
        conversation: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: Change,
    ) -> Result<u64> {
        self.conversations.change(conversation, state, purpose, change)
    }

    fn check_room(&self, tenant: Key) -> Result<()> {
        self.conversations.check_room(tenant)
    }

    fn record_turn(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        _: bool,
        change: Change,
    ) -> Result<()> {
        self.conversations.record_turn(conversation, state, change)
    }

    fn note_unrecorded(&self, conversation: &Arc<Conversation>, change: Change) -> Result<()> {
        self.conversations.amend(conversation, change)
    }

    fn lease_time(&self) -> Option<Duration> {
        None
    }

    fn relatives(
        &self,
        conversation: &Conversation,
        kind: Relative,
    ) -> Result<Vec<Arc<Conversation>>> {
        self.conversations.relatives(conversation.key, kind)
    }

    /// The index records the use of its state.
    fn use_response(&self, _: &Arc<Conversation>) -> Result<()> {
        Ok(())
    }

    fn erase(&self, conversation: &Arc<Conversation>) -> Result<Vec<Key>> {
        self.conversations.erase(conversation, || Ok(()))
    }

    fn list(&self, tenant: Key, after: &[u8], limit: usize) -> Result<Vec<Listed>> {
        let disk = self.disk();
        let read = |(key, position, copy)| {
            let stored = disk
                .open_ledger(key, copy)
                .map_or_else(|_| disk.read_ledger(key), |it| Ok(Some(it)));
            Ok(Listed { position, ledger: stored?.map(|it| it.ledger) })
        };
        disk.index().listing(tenant, after, limit)?.into_iter().map(read).collect()
    }

    fn named(&self, scope: Scope, id: StateId, _: bool) -> Result<PinnedState> {
        // The index may not know yet of a save that has answered.
        let caught_up = self.disk().reconcile_index();
        match self.cache().pin(&scope, id)? {
            Some(state) => Ok(state),
            None => {
                caught_up.map_err(|error| ErrorKind::Unavailable.because(error.message))?;
                Ok(self.conversations.read_state(scope, id)?.text_only())
            }
        }
    }

    fn tier(&self, state: Key) -> Result<Option<Tier>> {
        let on_disk = self.cache().pieces_outside_ram(state)?;
        Ok(on_disk.map(|pieces| if pieces.is_empty() { Tier::Ram } else { Tier::Disk }))
    }

    fn is_evicted(&self, state: Key) -> Result<bool> {
        let row = self.disk().index().state(state)?;
        Ok(row.is_some_and(|row| matches!(row.life, Life::Evicted | Life::Absent)))
    }

    fn fetch(
        &self,
        _: &PinnedState,
        _: &[PieceRef],
        lacking: Vec<Lacking>,
        _: Deliver,
    ) -> Result<()> {
        lacking.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    fn verify(&self, _: &PinnedState, _: &mut HashSet<Key>) -> Result<()> {
        Ok(())
    }

    fn expire(&self, now: Timestamp) -> Result<()> {
        let (disk, mut outcome) = (self.disk(), Ok(()));
        for key in disk.index().due(now)? {
            if let Err(error) = disk.with_ballast(|| self.expire_ledger(key, now)) {
                disk.set_due(key, Some(now.after(PATIENCE)))?;
                outcome = Err(error);
            }
        }
        if let Some(since) = self.retention.map(|retention| now.before(retention)) {
            for key in disk.index().unsaved(since)? {
                outcome = outcome.and(disk.with_ballast(|| self.end_idle(key, since)));
            }
        }
        outcome
    }

    fn jobs(self: Arc<Self>) -> Vec<Job> {
        Vec::new()
    }

    fn close(&self) -> Result<()> {
        self.conversations.flush()
    }
}
