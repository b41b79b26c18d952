//! Names a finished request's state durably, as its plan's `Commit` says. The slot is free by now,
//! so nobody waits for a sync or an upload but the caller. Every call blocks.

use super::acquire::{Acquired, Ticket, report_unrecorded};
use super::lock::ConversationLock;
use super::plan::Commit;
use crate::domain::{ConversationId, Error, ErrorKind, Result, Selector};
use crate::service::TurnReport;
use crate::store::{PinnedState, TenantStore, Turn, TurnEnd};

/// A request that has given up its slot.
pub struct Recorder {
    store: TenantStore,
    commit: Commit,
    lock: Option<ConversationLock>,
    ticket: Ticket,
}

impl Recorder {
    pub fn new(Acquired { commit, lock, ticket, .. }: Acquired, store: TenantStore) -> Self {
        Self { store, commit, lock, ticket }
    }

    /// A reply that was cut short is no part of its conversation.
    pub fn abandon(self, state: &PinnedState) {
        self.turn().into_iter().for_each(|turn| self.store.abandon_turn(turn, state));
        self.forget_deleted();
    }

    /// Gives nothing if there is no conversation, or if its turn may be answered unrecorded.
    pub fn record(self, state: &PinnedState, tool_call: bool) -> Result<Option<TurnReport>> {
        let is_response = matches!(self.commit, Commit::Response(_));
        let response = is_response.then(|| ConversationId::of_response(&self.ticket.rid));
        let stored = response.iter().try_for_each(|id| self.store.set_head(id, state));
        stored.inspect_err(|error| self.report(error))?;
        let outcome = self.finish_turn(state, tool_call).or_else(|error| self.excuse(error, state));
        if let (Err(_), Some(response)) = (&outcome, &response) {
            self.store.delete_conversation(response)?;
        }
        outcome
    }

    fn turn(&self) -> Option<&Turn> {
        self.lock.as_ref()?.turn.as_ref()
    }

    /// A loaded state becomes the head as a turn does, so that this fails after a delete.
    pub fn load(self, state: &PinnedState) -> Result<()> {
        // An unlisted turn needs no free number.
        let end = TurnEnd { selector: Some(Selector::Turn(0)), ..TurnEnd::default() };
        let turn = self.turn().expect("the snapshot came from a store");
        self.store.finish_turn(turn, state, end).map(drop).inspect_err(|error| {
            self.ticket.service.builtin.worker().forget(|it| it.state.id == state.id);
            self.report(error);
        })
    }

    fn finish_turn(&self, state: &PinnedState, tool_call: bool) -> Result<Option<TurnReport>> {
        let Some((turn, conversation)) = self.turn().zip(self.commit.conversation().cloned())
        else {
            return Ok(None);
        };
        let end = match &self.commit {
            Commit::Replace(_, old) => {
                self.store.replace_state(turn, *old, state)?;
                self.ticket.repaired.get_or_init(|| state.clone());
                return Ok(None);
            }
            Commit::Turn(next) | Commit::Response(Some(next)) => {
                let (selector, builds_on_head) = (next.selector.clone(), next.builds_on_head);
                TurnEnd { selector, tool_call, listed: !state.lacks_pieces(), builds_on_head }
            }
            _ => TurnEnd::default(),
        };
        let turn_number = self.store.finish_turn(turn, state, end)?;
        self.ticket.service.registry.head_moved(&self.ticket.tenant, &conversation);
        Ok(Some(TurnReport { conversation, state_id: state.id, turn_number }))
    }

    /// The reply stands without a `state_id` if the caller can make it again from what it has, or
    /// has deleted the conversation.
    fn excuse(&self, error: Error, state: &PinnedState) -> Result<Option<TurnReport>> {
        self.report(&error);
        let is_excused = match (&self.commit, error.kind) {
            (Commit::Turn(_) | Commit::Head(_), ErrorKind::NotFound) => true,
            (_, ErrorKind::NotFound | ErrorKind::Conflict) => false,
            (Commit::Head(_), _) => true,
            (Commit::Turn(next) | Commit::Response(Some(next)), _) => !next.builds_on_head,
            _ => false,
        };
        let turn = self.turn().filter(|_| is_excused).ok_or(error)?;
        match self.store.note_unrecorded(turn, state.id) {
            // A ledger that cannot be read takes no append either.
            Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
            _ => Ok(None),
        }
    }

    fn report(&self, error: &Error) {
        report_unrecorded(&self.ticket.service.control.metrics, error);
        self.forget_deleted();
    }

    /// A delete empties idle slots only, and this request's was busy.
    fn forget_deleted(&self) {
        self.ticket.service.builtin.worker().forget_deleted(&self.ticket.tenant, &self.store);
    }
}
