//! Turns and heads. A turn changes its conversation only when it finishes, and not at all if the
//! conversation was deleted while it ran.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::Shelf;
use crate::domain::{ConversationId, ErrorKind, Result, StateId};
use crate::store::conversation::{Conversation, Current};
use crate::store::format::Flaw;
use crate::store::held::Held;
use crate::store::policy::naming::{Edit, TurnEnd, head_of};

pub struct Turn {
    conversation: Arc<Conversation>,
    head: Option<Held>,
    seen: Option<StateId>,
    void: Arc<AtomicBool>,
}

impl Turn {
    /// The head when the turn began.
    pub fn head(&self) -> Option<&Held> {
        self.head.as_ref()
    }
}

impl Shelf {
    pub fn begin_turn(&self, conversation: &ConversationId) -> Result<Turn> {
        let _open = self.core.enter()?;
        let conversation = self.conversation(conversation);
        let (head, seen, void) = self.core.view(&conversation, |edit, current| {
            let head = match self.head_of(edit, current) {
                // A turn that brings its whole history can still replace a damaged head.
                Err(error) if error.kind == ErrorKind::Corrupt => None,
                other => other?,
            };
            Ok((head, edit.head(), conversation.start_turn()))
        })?;
        Ok(Turn { conversation, head, seen, void })
    }

    /// Moves the head and applies the listing policy, without waiting for the disk. Gives the
    /// turn's number, listed or not.
    pub fn finish_turn(&self, turn: Turn, state: &Held, end: TurnEnd) -> Result<Option<u32>> {
        let _open = self.core.enter()?;
        let finished = self.core.change_behind(&turn.conversation, state, |edit| {
            if turn.void.load(SeqCst) {
                return Err(ErrorKind::NotFound
                    .because("the conversation was deleted during this turn; send it again"));
            }
            if end.builds_on_head && edit.head() != turn.seen {
                return Err(ErrorKind::Conflict.because(
                    "the conversation's head moved during this turn; read it, then send the turn again",
                ));
            }
            edit.finish_turn(state, &end, (&self.core.config).into())
        });
        if finished.is_err() {
            self.discard_if_void(turn, state);
        }
        finished.map(Some)
    }

    /// Ends a turn that did not finish. Its state stays cached.
    pub fn abandon_turn(&self, turn: Turn, state: &Held) {
        if let Ok(_open) = self.core.enter() {
            self.discard_if_void(turn, state);
        }
    }

    fn discard_if_void(&self, turn: Turn, state: &Held) {
        if turn.void.load(SeqCst)
            && let Err(error) = self.core.purge(vec![state.0.key], false)
        {
            tracing::warn!(%error, "cannot discard the state of a deleted conversation's turn");
        }
    }

    pub fn set_head(&self, conversation: &ConversationId, state: &Held) -> Result<()> {
        let _open = self.core.enter()?;
        let conversation = self.conversation(conversation);
        if self.core.view(&conversation, |edit, _| Ok(edit.head()))? == Some(state.id) {
            return Ok(());
        }
        self.core.change_behind(&conversation, state, |edit| {
            edit.ledger.head = Some(head_of(state));
            Ok(())
        })
    }

    pub fn head(&self, conversation: &ConversationId) -> Result<Option<Held>> {
        let _open = self.core.enter()?;
        self.core
            .view(&self.conversation(conversation), |edit, current| self.head_of(edit, current))
    }

    pub(super) fn head_of(&self, edit: &Edit, current: &Current) -> Result<Option<Held>> {
        edit.head().map(|id| self.named(id, current)).transpose()
    }

    /// A state that the conversation names.
    pub(super) fn named(&self, id: StateId, current: &Current) -> Result<Held> {
        let held = self.load(id)?.or_else(|| current.pending(self.scope.state(id)));
        held.ok_or_else(|| Flaw::Missing.about("a state's manifest"))
    }
}
