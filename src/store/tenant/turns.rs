//! Turns and heads. A turn changes its conversation only when it finishes, and not at all if the
//! conversation was deleted while it ran.

use std::sync::Arc;

use super::TenantStore;
use crate::domain::{ConversationId, Error, ErrorKind, Result, StateId};
use crate::store::cache::Ancestors;
use crate::store::conversations::{Arrival, Conversation, Current, Epoch};
use crate::store::policy::naming::{Edit, TurnEnd, head_of};
use crate::store::state::PinnedState;

pub struct Turn {
    conversation: Arc<Conversation>,
    epoch: Epoch,
    head_id: Option<StateId>,
    head: Option<PinnedState>,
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
        source.conversations().view(conversation, |edit, current| {
            let (conversation, epoch) = (arrival.redeem()?.clone(), conversation.epoch());
            let head = match self.head_of(edit, current) {
                Err(error) if error.is_damage_or_outage() => {
                    unconfirmed.get_or_insert(error);
                    None
                }
                other => other?,
            };
            Ok(Turn { conversation, epoch, head_id: edit.head(), head, unconfirmed })
        })
    }

    /// Moves the head and applies the listing policy. Gives the turn's number, listed or not.
    pub fn finish_turn(&self, turn: Turn, state: &PinnedState, end: TurnEnd) -> Result<u32> {
        let (open, mut number) = (self.disk().enter()?, 0);
        let change = &mut |edit: &mut Edit| {
            if turn.outlived_a_delete() {
                return Err(ErrorKind::NotFound
                    .because("the conversation was deleted during this turn; send it again"));
            }
            if end.builds_on_head && edit.head() != turn.head_id {
                return Err(ErrorKind::Conflict.because(
                    "the conversation's head moved during this turn; read it, then send the turn again",
                ));
            }
            edit.finish_turn(state, &end, self.policy).map(|it| number = it)
        };
        let recorded =
            self.source.record_turn(&turn.conversation, state, end.builds_on_head, change);
        drop(open);
        recorded.map(|()| number).inspect_err(|_| self.abandon_turn(turn, state))
    }

    /// Ends a turn that did not finish. Its state stays cached, unless its conversation is deleted.
    pub fn abandon_turn(&self, turn: Turn, state: &PinnedState) {
        let delete = |_open| self.source.cache().delete(vec![state.key()], Ancestors::Stay);
        if turn.outlived_a_delete()
            && let Err(error) = self.disk().enter().and_then(delete)
        {
            tracing::warn!(%error, "cannot discard the state of a deleted conversation's turn");
        }
    }

    pub fn set_head(&self, conversation: &ConversationId, state: &PinnedState) -> Result<()> {
        let _open = self.disk().enter()?;
        self.source.record_turn(&self.conversation(conversation), state, false, &mut |edit| {
            edit.ledger.head = Some(head_of(state));
            Ok(())
        })
    }

    pub fn head(&self, id: &ConversationId) -> Result<Option<PinnedState>> {
        let (_open, conversation) = (self.disk().enter()?, self.conversation(id));
        let conversations = self.source.conversations();
        let look =
            || conversations.view(&conversation, |edit, current| self.head_of(edit, current));
        if !id.is_response() {
            return self.source.refresh(&conversation).and_then(|()| look());
        }
        // A response never changes, so this replica's copy serves while the source is away.
        let refreshed = self.source.use_response(&conversation);
        look()?.map_or(refreshed.map(|()| None), |head| Ok(Some(head)))
    }

    pub(super) fn head_of(&self, edit: &Edit, current: &Current) -> Result<Option<PinnedState>> {
        let head = edit.ledger.head.as_ref();
        head.map(|it| self.source.named(self.scope, it.state, it.text_only, current)).transpose()
    }
}
