//! A server whose own folder is the source of truth.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Deliver, Lacking};
use super::conversations::{Change, Conversation, Conversations, Relative};
use super::disk::{Disk, Purpose};
use super::eviction::{Guarantee, KEY_LIFE, RESPONSE_LIFE};
use super::format::{Identity, Key, Scope};
use super::locks::PATIENCE;
use super::source::{Job, Listed, Recency, Setup, Source};
use super::state::PinnedState;
use super::tree::Content;
use crate::domain::{ErrorKind, Owner, PieceRef, Result, Tier, Timestamp};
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

    /// Ends a receipt, or a conversation's expired saves, and finishes a delete that was cut short.
    fn expire_ledger(&self, key: Key, now: Timestamp) -> Result<()> {
        let Some(conversation) = self.conversations.find(key)? else {
            return self.disk().set_due(key, None);
        };
        self.change(&conversation, None, Purpose::Delete, &mut |ledger, _| {
            ledger.expire(now);
            if matches!(ledger.owner, Owner::Receipt(_)) && ledger.updated.after(KEY_LIFE) <= now {
                ledger.document = None;
            }
            Ok(())
        })?;
        <dyn Source>::clear_leftovers(self, &conversation, Vec::new())
    }

    /// Deletes a conversation that has been idle since `since`, unless a call is using it.
    fn end_idle(&self, key: Key, since: Timestamp) -> Result<()> {
        let Some(conversation) = self.conversations.find(key)? else { return Ok(()) };
        self.change(&conversation, None, Purpose::Delete, &mut |ledger, now| {
            if Arc::strong_count(&conversation) == 1 {
                ledger.end_if_idle(since, now);
            }
            Ok(())
        })?;
        <dyn Source>::clear_leftovers(self, &conversation, Vec::new())
    }

    fn end_responses(&self, since: Timestamp, with_turns: bool) -> Result<()> {
        let idle = self.disk().index().idle_responses(since, with_turns)?;
        let responses = self.conversations.find_all(idle)?;
        responses.iter().try_for_each(|response| <dyn Source>::erase_owner(self, response))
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
        let rows = self.disk().index().listing(tenant, after, limit)?;
        let read = |(key, position, copy)| read_listed(self.disk(), key, position, copy);
        rows.into_iter().map(read).collect()
    }

    fn list_latest(&self, tenant: Key, before: Recency, limit: usize) -> Result<Vec<Listed>> {
        let rows = self.disk().index().latest(tenant, (before.written, before.key), limit)?;
        let read = |(key, written, copy)| {
            read_listed(self.disk(), key, Recency { written, key }.position(), copy)
        };
        rows.into_iter().map(read).collect()
    }

    fn announce_cache_deleted(&self, _: Key) -> Result<()> {
        Ok(())
    }

    fn named(&self, scope: Scope, content: &Content) -> Result<PinnedState> {
        // The index may not know yet of a save that has answered.
        let caught_up = self.disk().reconcile_index();
        match self.cache().pin(&scope, content.state)? {
            Some(state) => Ok(state),
            None => {
                caught_up.map_err(|error| ErrorKind::Unavailable.because(error.message))?;
                Ok(self.conversations.read_state(scope, content.state)?.text_only())
            }
        }
    }

    fn tier(&self, scope: Scope, content: &Content) -> Result<Option<Tier>> {
        let on_disk = self.cache().pieces_outside_ram(scope.state(content.state))?;
        Ok(on_disk.map(|pieces| if pieces.is_empty() { Tier::Ram } else { Tier::Disk }))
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
            outcome = outcome.and(self.end_responses(since, false));
        }
        outcome.and(self.end_responses(now.before(RESPONSE_LIFE), true))
    }

    fn jobs(self: Arc<Self>) -> Vec<Job> {
        Vec::new()
    }

    fn close(&self) -> Result<()> {
        self.conversations.flush()
    }
}

/// Reads the index's copy of a ledger, or the file if that copy is unsound.
fn read_listed(disk: &Disk, key: Key, position: Vec<u8>, copy: Vec<u8>) -> Result<Listed> {
    let found = match disk.open_ledger(key, copy) {
        Ok(Ok(found)) => Some(found),
        _ => disk.read_ledger(key)?,
    };
    Ok(Listed { position, ledger: found.map(|it| it.ledger) })
}
