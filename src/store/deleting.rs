//! What follows a delete. Everything stored has one owner, so each of these is one walk.

use std::sync::Arc;

use super::cache::Ancestors;
use super::conversations::{Conversation, Delete, Relative};
use super::disk::Purpose;
use super::format::Key;
use super::ledger::Ledger;
use super::source::Source;
use crate::domain::{ErrorKind, Owner, Result};

impl dyn Source + '_ {
    /// Erases an owner's ledger, even a damaged one, with its responses, receipts and cached states.
    pub fn erase_owner(&self, target: &Arc<Conversation>) -> Result<()> {
        let mut states = Vec::new();
        self.unlink(target, &mut states)?;
        self.scrub(states, Ancestors::Go)
    }

    /// Removes ledgers, and adds the states that must go with them to `states`.
    fn unlink(&self, target: &Arc<Conversation>, states: &mut Vec<Key>) -> Result<()> {
        // These come first, since only the ledger knows of them.
        let read = self.refresh(target).and_then(|()| self.conversations().view(target, Ok));
        let known = match read {
            Err(error) if error.kind == ErrorKind::Corrupt => Vec::new(),
            ledger => belongings(&ledger?),
        };
        let mut theirs = Vec::new();
        for owner in known {
            self.unlink(&self.conversations().get(target.scope, &owner), &mut theirs)?;
        }
        self.cache().delete(theirs, Ancestors::Stay)?;
        states.extend(self.disk().with_ballast(|| self.erase(target))?);
        states.extend(self.cache().owned_by(target.key)?);
        self.unlink_dependants(target, states)
    }

    fn unlink_dependants(&self, target: &Conversation, states: &mut Vec<Key>) -> Result<()> {
        if let Owner::Receipt(_) = target.owner {
            return Ok(());
        }
        for dependant in self.relatives(target, Relative::Dependant)? {
            if dependant.key != target.key {
                states.extend(self.disk().with_ballast(|| self.erase(&dependant))?);
            }
        }
        Ok(())
    }

    /// Erases what a delete within this ledger has left, and these `states` unless they have a name.
    pub fn clear_leftovers(&self, target: &Arc<Conversation>, mut states: Vec<Key>) -> Result<()> {
        let ledger = self.conversations().view(target, Ok)?;
        if ledger.leftovers.is_empty() {
            return Ok(());
        }
        target.note(Delete::Partial);
        for owner in ledger.leftovers.iter().filter(|&owner| *owner != target.owner) {
            self.unlink(&self.conversations().get(target.scope, owner), &mut states)?;
        }
        // Its receipts stay only while it has the markers that go with them.
        if ledger.holds_nothing() {
            self.unlink_dependants(target, &mut states)?;
        }
        states.extend(self.cache().owned_by(target.key)?);
        self.scrub(states, Ancestors::Stay)?;

        let mut done = |current: &mut Ledger, _| {
            if current.sharing.deletions == ledger.sharing.deletions {
                current.leftovers.clear();
            }
            Ok(())
        };
        self.disk().with_ballast(|| self.change(target, None, Purpose::Delete, &mut done))?;
        self.disk().sync_index()
    }

    pub fn scrub(&self, states: Vec<Key>, ancestors: Ancestors) -> Result<()> {
        self.conversations().forget_pages();
        self.cache().scrub(states, ancestors)
    }
}

/// What goes with a ledger although it has another owner: a response's receipt, and the anonymous
/// requests that were saved into a conversation.
fn belongings(ledger: &Ledger) -> Vec<Owner> {
    if let Owner::Response(_) = ledger.owner {
        return ledger.markers.iter().map(|marker| Owner::Receipt(marker.key)).collect();
    }
    let requests = ledger.tree.turns.iter().filter_map(|turn| turn.request.as_ref());
    let all = requests.chain(&ledger.leftovers);
    all.filter(|owner| matches!(owner, Owner::Request(_))).cloned().collect()
}
