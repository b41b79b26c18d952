//! Turns that were answered while the bucket was away. Each is durable on this disk, and joins the
//! bucket's tree later. A delete removes those that came before it, and none that came after.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Replica;
use super::client::CONNECTIONS;
use crate::domain::{ErrorKind, Line, Result, StateId, Timestamp};
use crate::store::conversations::{Change, Conversation};
use crate::store::format::Key;
use crate::store::ledger::Ledger;
use crate::store::source::Source;
use crate::store::tree::{Content, Draft, Tree, Turn, Unsent};
use crate::sys::in_parallel;

/// Applies a change that the bucket has not seen, and notes the turn that it adds.
pub fn change_ahead(ledger: &mut Ledger, now: Timestamp, change: Change) -> Result<()> {
    let before = ledger.clone();
    change(ledger, now)?;
    ledger.sharing.is_ahead |= *ledger != before;
    let latest = ledger.tree.turns.iter().next_back();
    if let Some(turn) = latest.filter(|turn| before.tree.get(turn.id).is_none()) {
        let line = turn.branches().next().cloned().map_or(Line::Head, Line::Branch);
        let from = before.tree.at(&line).map(|turn| turn.id);
        ledger.sharing.unsent.push(Unsent { turn: turn.id, line, from });
    }
    Ok(())
}

impl Replica {
    /// Sends every unsent turn, unless the bucket fails.
    pub(super) fn send_unsent(&self) -> Result<()> {
        let keys = self.disk().index().unsent()?;
        let outcome = Mutex::new(Ok(()));
        in_parallel(CONNECTIONS, keys.len(), |at| {
            let found = self.conversations.find(keys[at]);
            match found.and_then(|found| found.map_or(Ok(()), |it| self.refresh(&it))) {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) => *outcome.lock() = Err(error),
                Ok(()) => {}
            }
            Ok(())
        })?;
        outcome.into_inner()
    }

    /// The bucket's ledger with our unsent turns added.
    pub(super) fn merge(
        &self,
        conversation: &Conversation,
        ours: &Ledger,
        theirs: &Ledger,
    ) -> Result<Ledger> {
        let unsent = ours.sharing.unsent.iter();
        let turns = Vec::from_iter(unsent.filter_map(|it| Some((it, ours.tree.get(it.turn)?))));
        let erased_at = match turns.iter().map(|(_, turn)| turn.created).min() {
            Some(earliest) => self.last_erased(&owners_of(conversation, ours), earliest)?,
            None => None,
        };
        let is_rivalled = ours.sharing.stamps.last() != theirs.sharing.stamps.last();
        if !is_rivalled && erased_at.is_none() {
            return Ok(ours.clone());
        }
        // A response never changes, so it has landed or was deleted.
        if conversation.owner.conversation().is_none() {
            return Ok(theirs.clone());
        }

        let mut merged = theirs.clone();
        let mut lost: HashMap<StateId, Timestamp> = theirs.sharing.erased.iter().copied().collect();
        let mut void = Vec::new();
        for (unsent, turn) in turns {
            // A write may have landed although its answer was lost.
            if merged.tree.get(turn.id).is_some() || lost.contains_key(&turn.id) {
                continue;
            }
            let text = Content { is_whole_in_bucket: false, ..turn.content.clone() };
            let state = match self.named(conversation.scope, &text) {
                Err(error) if error.kind == ErrorKind::Corrupt => continue,
                state => state?,
            };
            let draft = Draft::of(&state, true);
            let parent_lost_at = turn.parent.and_then(|parent| lost.get(&parent).copied());
            let erased_at = erased_at.filter(|_| !continues(&merged.tree, turn, &draft));
            if let Some(at) = parent_lost_at.max(erased_at).filter(|&at| turn.created <= at) {
                lost.insert(turn.id, at);
                void.push(turn.clone());
            } else if !merged.tree.merge(turn, unsent, &draft, (&self.config).into()) {
                tracing::warn!(turn = %turn.id, "a turn from the bucket's outage has a rival, and becomes a branch");
            }
        }
        if merged.tree.head == ours.tree.head && ours.tree.unrecorded.is_some() {
            merged.tree.unrecorded = ours.tree.unrecorded;
        }
        if !merged.is_empty() {
            merged.note_erased(&void, self.disk().now());
        }
        if merged != *theirs {
            merged.updated = self.disk().now();
        }
        Ok(merged)
    }
}

/// The owners with which a ledger is deleted. A fork outlives its origin.
fn owners_of(conversation: &Conversation, ledger: &Ledger) -> Vec<Key> {
    let origin = ledger.origin.filter(|_| conversation.owner.conversation().is_none());
    origin.map(|(key, _)| key).into_iter().chain([conversation.key]).collect()
}

/// Whether it follows a turn that the tree has, and so one that no delete has taken.
fn continues(tree: &Tree, turn: &Turn, draft: &Draft) -> bool {
    turn.parent.is_some_and(|parent| tree.get(parent).is_some())
        || draft.parent_in(tree, None).is_some()
}
