//! Deletes. When one answers, its text is in no file of this replica, unless something else holds it.

use std::sync::Arc;

use super::TenantStore;
use crate::domain::{
    Choice, ConversationId, ErrorKind, Line, Owner, Result, Selector, StateId, Timestamp,
};
use crate::store::cache::{Ancestors, Whose};
use crate::store::conversations::{Conversation, Delete, Relative};
use crate::store::disk::Purpose;
use crate::store::format::StoredSelector;
use crate::store::ledger::Ledger;
use crate::store::tree::{Deletion, Turn};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deleted {
    /// It had a turn or a document, or a request of its name had a state.
    pub existed: bool,
    pub snapshots: u64,
    /// Conversations that were forked from it, and still hold what they share with it.
    pub forks: Vec<ConversationId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeletedTurn {
    pub selector: Selector,
    pub erased_turns: u32,
    /// The turns that stay although they continue the deleted one, and so hold its text.
    pub later_turns: u32,
}

impl TenantStore {
    /// Deletes a turn or a branch. With `recursive`, the turns that continue a turn go too.
    pub fn delete_turn(
        &self,
        conversation: &ConversationId,
        choice: &Choice,
        if_state: Option<StateId>,
        recursive: bool,
    ) -> Result<DeletedTurn> {
        let mut deletion = Deletion::default();
        let mut earlier: Option<(StoredSelector, StateId)> = None;
        let mut delete = |ledger: &mut Ledger, now| {
            let found = ledger.tree.find_only(conversation, choice);
            // A try that has landed must not go on to the turn that `choice` means now.
            if let Some(done) = earlier.clone()
                && (found.is_err() || ledger.tree.get(done.1).is_none())
            {
                return Ok(done);
            }
            let found = found?;
            ledger.tree.guard(&Line::Head, if_state)?;
            deletion = ledger.tree.delete(&found, recursive);
            ledger.note_erased(&deletion.erased, now);
            ledger.note_deletion();
            ledger.void_markers(found.turn.id);
            Ok(earlier.insert(((&found.selector).into(), found.turn.id)).clone())
        };
        let target = self.handle(conversation);
        let _open = self.disk().enter()?;
        let ((selector, _), _) = self.change(&target, None, Purpose::Delete, |ledger, now| {
            self.once(ledger, now, None, |ledger| delete(ledger, now))
        })?;
        let Deletion { erased, later_turns } = deletion;
        self.erase_migrated_responses(&target, &erased)?;
        let states = erased.iter().map(|turn| self.scope.state(turn.content.state)).collect();
        self.source.clear_leftovers(&target, states)?;
        let erased_turns = erased.len() as u32;
        Ok(DeletedTurn { selector: (&selector).into(), erased_turns, later_turns })
    }

    /// Before format version 3, a turn did not say which response it was.
    fn erase_migrated_responses(&self, target: &Conversation, erased: &[Turn]) -> Result<()> {
        if erased.iter().all(|turn| turn.content.excerpt.is_some()) {
            return Ok(());
        }
        for response in self.responses_of(target)? {
            let head = self.view(response.owner.clone(), |ledger| Ok(ledger.tree.head))?;
            if erased.iter().any(|turn| Some(turn.id) == head) {
                self.source.erase_owner(&response)?;
            }
        }
        Ok(())
    }

    pub(super) fn responses_of(&self, target: &Conversation) -> Result<Vec<Arc<Conversation>>> {
        let mut dependants = self.source.relatives(target, Relative::Dependant)?;
        dependants.retain(|dependant| matches!(dependant.owner, Owner::Response(_)));
        Ok(dependants)
    }

    /// Deletes all that a conversation owns, and an anonymous request of the same name.
    pub fn delete_conversation(&self, conversation: &ConversationId) -> Result<Deleted> {
        let target = self.handle(conversation);
        let request = self.handle(Owner::Request(conversation.into()));
        let _open = self.disk().enter()?;
        let count = |ledger: Ledger| Ok((!ledger.holds_nothing(), ledger.tree.snapshot_count()));
        let (had_turns, snapshots) = match self.view(conversation, count) {
            Err(error) if error.kind == ErrorKind::Corrupt => (true, 0),
            counted => counted?,
        };
        let cached = self.source.cache().owned_by(request.key)?;
        self.source.erase_owner(&target)?;
        self.source.erase_owner(&request)?;
        let was_cached = self.source.cache().owned_by(request.key)?.len() < cached.len();
        let forks = self.source.relatives(&target, Relative::Fork)?;
        let forks = forks.iter().filter_map(|fork| fork.owner.conversation().cloned()).collect();
        Ok(Deleted { existed: had_turns || was_cached, snapshots: snapshots as u64, forks })
    }

    /// Deletes all that a session, a response or a key owns.
    pub fn delete_owner(&self, owner: Owner) -> Result<()> {
        self.entered(|| self.source.erase_owner(&self.handle(owner)))
    }

    /// Deletes a state that has no name, with the anonymous states that it was computed from.
    pub fn delete_state(&self, id: StateId) -> Result<()> {
        self.entered(|| self.source.scrub(vec![self.scope.state(id)], Ancestors::Go))
    }

    /// Deletes the states that belong to no conversation and are no stored response, with the
    /// replies that are kept for their keys. Gives how many this replica had.
    pub fn delete_cached_states(&self) -> Result<usize> {
        let tenant = self.scope.tenant;
        let conversations = self.source.conversations();
        let _open = self.disk().enter()?;
        self.source.announce_cache_deleted(tenant)?;
        for running in conversations.in_use() {
            if running.scope.tenant == tenant && running.owner.conversation().is_none() {
                running.note(Delete::Partial);
            }
        }
        let receipts = self.disk().index().receipts_outside_conversations(tenant)?;
        for receipt in conversations.find_all(receipts)? {
            self.disk().with_ballast(|| self.source.erase(&receipt))?;
        }
        let cached = || {
            let states = self.source.cache().states_of(Whose::Cache(tenant), Timestamp(i64::MAX));
            states.map(std::collections::HashSet::<_>::from_iter)
        };
        let before = cached()?;
        self.source.scrub(Vec::from_iter(before.iter().copied()), Ancestors::Stay)?;
        Ok(before.difference(&cached()?).count())
    }
}
