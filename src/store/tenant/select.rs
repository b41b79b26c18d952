//! Finds the snapshot that a caller means.

use super::TenantStore;
use crate::domain::{Choice, ConversationId, Error, ErrorKind, Result, StateId, Timestamp};
use crate::store::format::{Record, StoredSelector};
use crate::store::policy::naming::{Edit, record_of};
use crate::store::state::PinnedState;

pub fn unknown(conversation: &ConversationId, choice: &Choice) -> Error {
    ErrorKind::NotFound.because(format!(
        "the conversation {:?} has no {choice}; /list_snapshots shows what it has",
        conversation.as_str()
    ))
}

impl TenantStore {
    pub(super) fn select_and_pin(
        &self,
        conversation: &ConversationId,
        choice: &Choice,
    ) -> Result<(Record, PinnedState)> {
        self.source.conversations().view(&self.latest(conversation)?, |edit| {
            // Of several names for what was asked, the latest turn.
            let found = self.matches(edit, choice)?.into_iter();
            let best =
                found.max_by_key(|it| (matches!(it.selector, StoredSelector::Turn(_)), it.created));
            match best {
                Some(record) => self.named(edit, record.state).map(|state| (record, state)),
                None => self.unlisted(edit, choice),
            }
        })
    }

    pub(super) fn named(&self, edit: &Edit, id: StateId) -> Result<PinnedState> {
        self.source.named(self.scope, id, edit.ledger.extra.text_only.contains(&id))
    }

    /// The listed records that fit. If nothing is asked, the highest turn, or else the newest branch.
    pub(super) fn matches(&self, edit: &Edit, choice: &Choice) -> Result<Vec<Record>> {
        let listed = |record: &Record| self.is_listed(record, edit.now);
        let fits = |record: &Record| {
            let is_named = choice.snapshot_id.as_ref().is_none_or(|id| *id == edit.id(record));
            Ok(is_named && fits_state(edit, choice, record.state) && listed(record)?)
        };
        let mut found = Vec::new();
        let mut consider = |record: &Record| {
            found.extend(fits(record)?.then(|| record.clone()));
            Ok(true)
        };
        if let Some(selector) = &choice.selector {
            edit.get(&selector.into())?.iter().try_for_each(|it| consider(it).map(drop))?;
        } else if !choice.is_empty() {
            edit.ledger.scan(None, edit.pages, consider)?;
        } else if let Some(turn) = edit.ledger.last_turn(edit.pages, listed)? {
            found.push(turn);
        } else {
            let recent = edit.ledger.recent(edit.pages)?.into_iter();
            let branches = recent.filter(|it| !it.is_automatic() && !it.is_expired(edit.now));
            found.extend(branches.max_by_key(|it| (Some(it.state) == edit.head(), it.created)));
        }
        Ok(found)
    }

    /// The head, or another turn that is still cached, under the number that a save would give it.
    /// Its `snapshot_id` is its state's id.
    pub(super) fn unlisted(&self, edit: &Edit, choice: &Choice) -> Result<(Record, PinnedState)> {
        let (conversation, label) = (&edit.ledger.conversation, choice.snapshot_id.as_ref());
        let asked = choice.state.or_else(|| label?.parse().ok()).map(|id| edit.ledger.resolve(id));
        let id = asked.or(edit.head().filter(|_| choice.head)).filter(|&id| {
            choice.selector.is_none()
                && fits_state(edit, choice, id)
                && label.is_none_or(|it| *it == id.to_string())
        });
        let state = match id {
            Some(id) if Some(id) == edit.head() => self.head_of(edit)?,
            Some(id) => self
                .source
                .cache()
                .pin(&self.scope, id)?
                .filter(|it| it.owner.as_ref() == Some(conversation)),
            None => None,
        };
        let state = state.ok_or_else(|| unknown(conversation, choice))?;
        let record = record_of(
            StoredSelector::Turn(edit.number_for(state.id)?),
            &state,
            edit.ledger.updated,
        );
        Ok((Record { label: Some(state.id.to_string()), ..record }, state))
    }

    /// Expired names and evicted automatic turns vanish at once; upkeep drops them later.
    pub(super) fn is_listed(&self, record: &Record, now: Timestamp) -> Result<bool> {
        let evicted =
            record.is_automatic() && self.source.is_evicted(self.scope.state(record.state))?;
        Ok(!evicted && !record.is_expired(now))
    }
}

fn fits_state(edit: &Edit, choice: &Choice, state: StateId) -> bool {
    choice.state.is_none_or(|id| id == state || edit.ledger.resolve(id) == state)
        && (!choice.head || edit.head() == Some(state))
}
