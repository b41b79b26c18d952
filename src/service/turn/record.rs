//! Names a finished request's state durably, as its plan's `Commit` says. The slot is free by now,
//! so nobody waits for a sync or an upload but the caller. Every call blocks.

use super::acquire::{Acquired, Ticket, report_unrecorded};
use super::lock::ConversationLock;
use super::plan::{Commit, NextTurn};
use crate::domain::{ConversationId, Error, ErrorKind, Result};
use crate::service::TurnReport;
use crate::service::reply::Recording;
use crate::store::{PinnedState, TenantStore, Turn, TurnEnd};

/// A request that has given up its slot.
pub struct Recorder {
    store: TenantStore,
    /// For the one change that the request's key stands for.
    keyed: TenantStore,
    commit: Commit,
    lock: Option<ConversationLock>,
    ticket: Ticket,
}

impl Recorder {
    pub fn new(Acquired { commit, lock, ticket, .. }: Acquired, store: TenantStore) -> Self {
        let keyed = ticket.keyed.as_ref().map_or(store.clone(), |it| store.keyed(&it.attempt));
        Self { store, keyed, commit, lock, ticket }
    }

    /// For a state that is no part of its conversation: a reply that was cut short, or another choice.
    pub fn abandon(&self, state: &PinnedState) {
        self.turn().into_iter().for_each(|turn| self.store.abandon_turn(turn, state));
        self.forget_deleted();
    }

    /// Gives nothing if there is no conversation, or if its turn may be answered unrecorded.
    pub fn record(
        self,
        state: &PinnedState,
        recording: &mut Recording,
    ) -> Result<Option<TurnReport>> {
        let is_response = matches!(self.commit, Commit::Response(..));
        let response = is_response.then(|| ConversationId::of_response(&self.ticket.rid));
        self.keep_reply(state, response.as_ref(), recording)
            .inspect_err(|error| self.report(error))?;
        let tool_call = !recording.completion.message.tool_calls.is_empty();
        let outcome = self.finish_turn(state, tool_call).or_else(|error| self.excuse(error, state));
        if let (Err(error), Some(response)) = (&outcome, &response)
            && !self.may_be_replayed(error)
        {
            self.store.delete_conversation(response)?;
        }
        outcome
    }

    /// A write whose answer was lost may have landed, and a repeat then gets this reply.
    fn may_be_replayed(&self, error: &Error) -> bool {
        self.ticket.keyed.is_some() && error.kind == ErrorKind::Unavailable
    }

    /// Stores the reply under the request's key and as a response, so that both are there once the
    /// turn is.
    fn keep_reply(
        &self,
        state: &PinnedState,
        response: Option<&ConversationId>,
        recording: &mut Recording,
    ) -> Result<()> {
        let conversation = self.commit.conversation();
        let document = match &self.commit {
            Commit::Response(_, echo) => Some(recording.encode_with(echo)),
            _ => None,
        };
        if let Some(keyed) = &self.ticket.keyed {
            let target = conversation.or(response);
            keyed.attempt.note_target(target.unwrap_or(&(&self.ticket.rid).into()));
            let turn = |it: &ConversationId| TurnReport {
                conversation: it.clone(),
                state_id: state.id,
                turn_number: 0,
            };
            recording.completion.turn = conversation.map(turn);
            self.store.keep_generated(&keyed.attempt, target, &recording.encode())?;
        }
        let store = if conversation.is_some() { &self.store } else { &self.keyed };
        response.map_or(Ok(()), |id| store.set_head(id, state, document.as_deref()))
    }

    fn turn(&self) -> Option<&Turn> {
        self.lock.as_ref()?.turn.as_ref()
    }

    /// A loaded state becomes the head as a turn does, so that this fails after a delete.
    pub fn load(self, state: &PinnedState) -> Result<()> {
        let end = TurnEnd { restores: true, ..TurnEnd::default() };
        let (turn, conversation) =
            self.turn().zip(self.commit.conversation()).expect("the snapshot came from a store");
        if self.keyed.was_changed(conversation)? {
            return Ok(());
        }
        self.keyed.finish_turn(turn, state, end).map(drop).inspect_err(|error| {
            self.ticket.service.builtin.worker().slots.forget(|it| it.state.id == state.id);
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
            Commit::Turn(next) | Commit::Response(Some(next), _) => {
                let NextTurn { ref selector, builds_on_head, advances_from, .. } = *next;
                TurnEnd {
                    selector: selector.clone(),
                    tool_call,
                    listed: !state.lacks_pieces(),
                    restores: false,
                    builds_on_head,
                    advances_from,
                }
            }
            _ => TurnEnd::default(),
        };
        let turn_number = self.keyed.finish_turn(turn, state, end)?;
        self.ticket.service.registry.head_moved(&self.ticket.tenant, &conversation);
        Ok(Some(TurnReport { conversation, state_id: state.id, turn_number }))
    }

    /// The reply stands without a `state_id` if the caller can make it again from what it has, or
    /// has deleted the conversation.
    fn excuse(&self, error: Error, state: &PinnedState) -> Result<Option<TurnReport>> {
        self.report(&error);
        if let Some(keyed) =
            self.ticket.keyed.as_ref().filter(|_| error.kind == ErrorKind::NotFound)
        {
            self.store.delete_conversation(&ConversationId::of_key(keyed.attempt.key))?;
        }
        let is_excused = match (&self.commit, error.kind) {
            (Commit::Turn(_) | Commit::Head(_), ErrorKind::NotFound) => true,
            (_, ErrorKind::NotFound | ErrorKind::Conflict) => false,
            _ if self.ticket.keyed.is_some() => false,
            (Commit::Head(_), _) => true,
            (Commit::Turn(next) | Commit::Response(Some(next), _), _) => !next.builds_on_head,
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
