//! Turns and heads. A turn changes its conversation only when it finishes, and not at all if the
//! conversation was deleted while it ran.

use std::sync::Arc;

use super::TenantStore;
use super::attempt::once;
use crate::domain::{ConversationId, Error, ErrorKind, Result, StateId};
use crate::store::cache::Ancestors;
use crate::store::conversations::{Arrival, Conversation, Epoch};
use crate::store::policy::naming::{Edit, TurnEnd};
use crate::store::state::PinnedState;

pub struct Turn {
    conversation: Arc<Conversation>,
    epoch: Epoch,
    head_id: Option<StateId>,
    head: Option<PinnedState>,
    follows_unrecorded: bool,
    /// The turn fails if the head moves elsewhere, whatever it builds on.
    holds_head: bool,
    /// States that were computed again, each with its id now.
    former_ids: Vec<(StateId, StateId)>,
    /// Why `head` may not be the true one.
    unconfirmed: Option<Error>,
}

impl Turn {
    /// The head when the turn began, as far as this replica can tell.
    pub fn head(&self) -> Option<&PinnedState> {
        self.head.as_ref()
    }

    /// Fails if the head is damaged, or if the source of truth could not confirm it.
    pub fn confirm_head(&self) -> Result<()> {
        self.unconfirmed.clone().map_or(Ok(()), Err)
    }

    /// Fails unless the head is the `expected` one, if any. From then on no other change may move it.
    pub fn hold_head(&mut self, expected: Option<StateId>) -> Result<()> {
        self.confirm_head()?;
        if let Some(expected) = expected.filter(|&id| Some(self.resolve(id)) != self.head_id) {
            return Err(ErrorKind::Conflict
                .because(format!("`if_state` is {expected}, which is not the head")));
        }
        self.holds_head = true;
        Ok(())
    }

    /// Fails if the conversation has gone, or has moved on although the turn `needs_head`.
    fn check_current(&self, edit: &Edit, needs_head: bool) -> Result<()> {
        if self.outlived_a_delete() {
            return Err(ErrorKind::NotFound
                .because("the conversation was deleted during this turn; send it again"));
        }
        if (needs_head || self.holds_head) && edit.head() != self.head_id {
            return Err(ErrorKind::Conflict.because(
                "the conversation's head moved during this turn; read it, then send the turn again",
            ));
        }
        Ok(())
    }

    /// The id now of a state that a caller knows as `id`.
    pub fn resolve(&self, id: StateId) -> StateId {
        self.former_ids.iter().find(|it| it.0 == id).map_or(id, |it| it.1)
    }

    /// Fails if a later turn than the head was answered, so that an append would leave it out.
    pub fn confirm_latest(&self) -> Result<()> {
        if self.follows_unrecorded { Err(unrecorded(&self.conversation.id)) } else { Ok(()) }
    }

    pub(super) fn outlived_a_delete(&self) -> bool {
        self.conversation.epoch() != self.epoch
    }
}

impl TenantStore {
    /// To be taken when a turn arrives, before it waits for anything. This does not block.
    pub fn arrive(&self, conversation: &ConversationId) -> Arrival {
        Arrival::new(self.conversation(conversation))
    }

    pub fn begin_turn(&self, arrival: Arrival) -> Result<Turn> {
        let (_open, source) = (self.disk().enter()?, &self.source);
        let conversation = arrival.redeem()?;
        let mut unconfirmed =
            source.check_reachable().and_then(|()| source.refresh(conversation)).err();
        source.conversations().view(conversation, |edit| {
            let (conversation, epoch) = (arrival.redeem()?.clone(), conversation.epoch());
            let head = match self.head_of(edit) {
                Err(error) if error.is_damage_or_outage() => {
                    unconfirmed.get_or_insert(error);
                    None
                }
                other => other?,
            };
            let follows_unrecorded = edit.ledger.extra.unrecorded.is_some();
            let former = edit.ledger.extra.replaced.iter().map(|it| it.0);
            let former_ids = former.map(|id| (id, edit.ledger.resolve(id))).collect();
            Ok(Turn {
                conversation,
                epoch,
                head_id: edit.head(),
                head,
                follows_unrecorded,
                holds_head: false,
                former_ids,
                unconfirmed,
            })
        })
    }

    /// Fails if it is known already that a turn or a response could not be recorded.
    pub fn check_room(&self) -> Result<()> {
        self.disk().enter().and_then(|_open| self.source.check_room(self.scope.tenant))
    }

    /// Durably moves the head and applies the listing policy. Gives the turn's number, listed or not.
    pub fn finish_turn(&self, turn: &Turn, state: &PinnedState, end: TurnEnd) -> Result<u32> {
        let (open, mut number) = (self.disk().enter()?, 0);
        let finish = |edit: &mut Edit| {
            turn.check_current(edit, end.builds_on_head && end.advances_from.is_none())?;
            edit.finish_turn(state, &end, self.policy)
        };
        let change = &mut |edit: &mut Edit| {
            self.turn_once(edit, Some(state.id).filter(|_| !end.restores), finish)
                .map(|it| number = it)
        };
        let needs_latest = end.builds_on_head || turn.holds_head || self.attempt.is_some();
        let recorded = self.source.record_turn(&turn.conversation, state, needs_latest, change);
        drop(open);
        recorded.map(|()| number).inspect_err(|_| self.abandon_turn(turn, state))
    }

    /// Leaves the conversation without a head. Its snapshots stay.
    pub fn clear_head(&self, turn: &Turn) -> Result<()> {
        let _open = self.disk().enter()?;
        let clear =
            |edit: &mut Edit| turn.check_current(edit, true).map(|()| edit.ledger.head = None);
        self.change(&turn.conversation.id, None, |edit| {
            once(self.attempt.as_deref(), edit, None, clear)
        })
        .map(drop)
    }

    /// Notes that a turn is answered although it is not recorded, so that no append skips it.
    pub fn note_unrecorded(&self, turn: &Turn, state: StateId) -> Result<()> {
        // Not through the disk's gate, which fails while the index cannot be rebuilt.
        self.source.note_unrecorded(&turn.conversation, &mut |edit| {
            if edit.head().is_some() && !turn.outlived_a_delete() {
                edit.ledger.extra.unrecorded = Some(state);
            }
            Ok(())
        })
    }

    /// Gives the names of `old`, which lost its pieces, to the same tokens computed again.
    pub fn replace_state(&self, turn: &Turn, old: StateId, new: &PinnedState) -> Result<()> {
        let _open = self.disk().enter()?;
        self.change(&turn.conversation.id, Some(new), |edit| edit.replace_state(old, new)).map(drop)
    }

    /// Ends a turn that did not finish. Its state stays cached, unless its conversation is deleted.
    pub fn abandon_turn(&self, turn: &Turn, state: &PinnedState) {
        let delete = |_open| self.source.cache().delete(vec![state.key()], Ancestors::Stay);
        if turn.outlived_a_delete()
            && let Err(error) = self.disk().enter().and_then(delete)
        {
            tracing::warn!(%error, "cannot discard the state of a deleted conversation's turn");
        }
    }

    /// Stores a response: its state as the head of a hidden conversation, and its `document`.
    pub fn set_head(
        &self,
        conversation: &ConversationId,
        state: &PinnedState,
        document: Option<&[u8]>,
    ) -> Result<()> {
        let (_open, conversation) = (self.disk().enter()?, self.conversation(conversation));
        self.source.record_turn(&conversation, state, self.attempt.is_some(), &mut |edit| {
            edit.ledger.extra.document = document.map(|it| it.to_vec().into());
            edit.move_head(state);
            self.turn_once(edit, Some(state.id), |_| Ok(0)).map(drop)
        })
    }

    /// A repeat that got this far has generated a reply of its own, which is not the turn's.
    fn turn_once(
        &self,
        edit: &mut Edit,
        state: Option<StateId>,
        finish: impl FnOnce(&mut Edit) -> Result<u32>,
    ) -> Result<u32> {
        let attempt = self.attempt.as_deref();
        if attempt.is_some_and(|it| it.marker(edit).is_some_and(|marker| marker.attempt != it.id)) {
            return Err(ErrorKind::Conflict
                .because("another call with this `Idempotency-Key` has taken effect"));
        }
        once(attempt, edit, state, finish)
    }

    /// Whether an earlier attempt with this view's key has changed the conversation.
    pub fn was_changed(&self, conversation: &ConversationId) -> Result<bool> {
        let (_open, Some(attempt)) = (self.disk().enter()?, &self.attempt) else {
            return Ok(false);
        };
        attempt.note_target(conversation);
        Ok(self.marker(attempt, conversation)?.is_some())
    }

    pub fn head(&self, id: &ConversationId) -> Result<Option<PinnedState>> {
        let (_open, conversation) = (self.disk().enter()?, self.conversation(id));
        let conversations = self.source.conversations();
        let look = || conversations.view(&conversation, |edit| self.head_of(edit));
        if !id.is_hidden() {
            return self.source.refresh(&conversation).and_then(|()| look());
        }
        // A response never changes, so this replica's copy serves while the source is away.
        let refreshed = self.source.use_response(&conversation);
        look()?.map_or(refreshed.map(|()| None), |head| Ok(Some(head)))
    }

    /// The state of the latest turn that was answered. That is the head, unless it was not recorded.
    pub fn latest_turn(&self, id: &ConversationId) -> Result<Option<PinnedState>> {
        let (conversation, head) = (self.conversation(id), self.head(id)?);
        let look = |_open| {
            self.source.conversations().view(&conversation, |edit| Ok(edit.ledger.extra.unrecorded))
        };
        match self.disk().enter().and_then(look)? {
            Some(state) => self.pin(state).map(Some).map_err(|_| unrecorded(id)),
            None => Ok(head),
        }
    }

    pub(super) fn head_of(&self, edit: &Edit) -> Result<Option<PinnedState>> {
        let head = edit.ledger.head.as_ref();
        head.map(|it| self.source.named(self.scope, it.state, it.text_only)).transpose()
    }
}

fn unrecorded(conversation: &ConversationId) -> Error {
    ErrorKind::Conflict.because(format!(
        "the latest turn of {:?} was answered but could not be stored; send the whole history, \
         or restore a snapshot",
        conversation.as_str()
    ))
}
