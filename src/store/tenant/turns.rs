//! A turn from its arrival to its record. It changes its conversation only when it finishes, and
//! not at all if the conversation was deleted while it ran.

use super::{TenantStore, Tip};
use crate::domain::{ConversationId, Error, ErrorKind, Line, Owner, RequestId, Result, StateId};
use crate::store::cache::Ancestors;
use crate::store::conversations::Arrival;
use crate::store::disk::Purpose;
use crate::store::ledger::Ledger;
use crate::store::state::PinnedState;
use crate::store::tree::{Draft, Tree, TurnEnd};

/// A conversation as a turn found it when it began.
pub struct PendingTurn {
    pub arrival: Arrival,
    /// What its line had, as far as this replica can tell.
    pub tip: Option<Tip>,
    /// The conversation was made through OpenAI's route.
    pub has_document: bool,
    conversation: ConversationId,
    line: Line,
    tree: Tree,
    /// Why `tip` may not be the true one.
    unconfirmed: Option<Error>,
    /// The turn fails if its line moves.
    holds_line: bool,
}

pub struct NewTurn {
    pub end: TurnEnd,
    /// Its last message or stretch of tokens was generated.
    pub has_reply: bool,
    /// The stored response that it is.
    pub response: Option<RequestId>,
}

impl PendingTurn {
    /// Fails if the tip is damaged, or if the source of truth could not confirm it.
    pub fn confirm_tip(&self) -> Result<()> {
        self.unconfirmed.clone().map_or(Ok(()), Err)
    }

    /// Fails if a later turn than the tip was answered, so that an append would leave it out.
    pub fn confirm_latest(&self) -> Result<()> {
        let follows_head = self.line == Line::Head || self.tree.at(&self.line).is_none();
        match self.tree.unrecorded.filter(|_| follows_head) {
            Some(_) => Err(unrecorded(&self.conversation)),
            None => Ok(()),
        }
    }

    /// Fails unless the line is at the `expected` turn, if any. From now on nothing else may move it.
    pub fn hold_line(&mut self, expected: Option<StateId>) -> Result<()> {
        self.confirm_tip()?;
        self.holds_line = true;
        self.tree.guard(&self.line, expected)
    }

    /// A plain restore put the head where it is, and this turn follows the head.
    pub fn follows_a_restore(&self) -> bool {
        self.tree.is_restored && self.tip.as_ref().map(|tip| tip.turn) == self.tree.head
    }

    fn check_current(&self, tree: &Tree) -> Result<()> {
        if self.arrival.is_void() {
            return Err(deleted_meanwhile());
        }
        let tip = |tree: &Tree| tree.tip(&self.line).map(|turn| turn.id);
        if self.holds_line && tip(tree) != tip(&self.tree) {
            return Err(ErrorKind::Conflict.because(format!(
                "{} moved during this turn; read the conversation, then send the turn again",
                self.line
            )));
        }
        Ok(())
    }

    /// Fails if a message was erased from the turn that this one was appended to.
    fn check_parent(&self, tree: &Tree, parent: Option<StateId>) -> Result<()> {
        let messages = |tree: &Tree| tree.get(parent?)?.content.messages;
        match messages(&self.tree).zip(messages(tree)) {
            Some((before, now)) if before != now => Err(ErrorKind::Conflict
                .because("an item was deleted during this turn; send the turn again")),
            _ => Ok(()),
        }
    }
}

impl TenantStore {
    /// To be taken when a request arrives, before it waits for anything. This does not block.
    pub fn arrive(&self, owner: Owner) -> Arrival {
        Arrival::new(self.handle(owner), self.disk().now())
    }

    /// Whether a plain restore has left this conversation's head where it is, going by this replica's copy.
    pub fn is_restored(&self, conversation: &ConversationId) -> bool {
        let look = || self.view_own(&self.handle(conversation), |it| Ok(it.tree.is_restored));
        self.entered(look).unwrap_or(false)
    }

    pub fn begin_turn(&self, arrival: &Arrival, line: Line) -> Result<PendingTurn> {
        let target = &arrival.conversation;
        let conversation = target.owner.conversation().ok_or_else(Error::internal)?.clone();
        let _open = self.disk().enter()?;
        let mut unconfirmed =
            self.source.check_reachable().and_then(|()| self.source.refresh(target)).err();
        self.view_own(target, |Ledger { tree, document, .. }| {
            if arrival.was_deleted_here() {
                return Err(deleted_meanwhile());
            }
            let tip = match tree.tip(&line).map(|turn| self.pin_turn(turn)).transpose() {
                Err(error) if error.is_damage_or_outage() => {
                    unconfirmed.get_or_insert(error);
                    None
                }
                tip => tip?,
            };
            Ok(PendingTurn {
                // News of a delete on another replica may be older than this request.
                arrival: Arrival::new(target.clone(), self.disk().now()),
                tip,
                has_document: document.is_some(),
                conversation,
                line,
                tree,
                unconfirmed,
                holds_line: false,
            })
        })
    }

    /// Fails if it is known already that a turn or a response could not be recorded.
    pub fn check_room(&self) -> Result<()> {
        self.entered(|| self.source.check_room(self.scope.tenant))
    }

    /// Durably adds a turn and moves its line. Gives its number.
    pub fn finish_turn(
        &self,
        turn: &PendingTurn,
        state: &PinnedState,
        new: &NewTurn,
    ) -> Result<u32> {
        let mut draft = Draft::of(state, new.has_reply);
        draft.request = new.response.clone().map(Owner::Response);
        let mut number = 0;
        let mut finish = |ledger: &mut Ledger, now| {
            // A repeat that got this far has generated a reply of its own, which is not the turn's.
            if let Some(attempt) = &self.attempt
                && attempt.marker(ledger, now).is_some_and(|marker| marker.attempt != attempt.id)
            {
                return Err(ErrorKind::Conflict
                    .because("another call with this `Idempotency-Key` has taken effect"));
            }
            number = self.once(ledger, now, Some(state.id), |Ledger { tree, .. }| {
                if tree.get(state.id).is_none() {
                    turn.check_current(tree)?;
                    turn.check_parent(tree, new.end.follows)?;
                }
                tree.finish(&draft, &new.end, self.policy, now)
            })?;
            Ok(())
        };
        let needs_latest = turn.holds_line || self.attempt.is_some();
        let target = &turn.arrival.conversation;
        self.entered(|| self.source.record_turn(target, state, needs_latest, &mut finish))?;
        Ok(number)
    }

    /// A plain restore: durably moves the head to `tip`.
    pub fn restore(&self, turn: &PendingTurn, tip: &Tip) -> Result<()> {
        let target = &turn.arrival.conversation;
        self.note_target(&target.owner);
        let mut restore = |ledger: &mut Ledger, now| {
            let once = self.once(ledger, now, None, |Ledger { tree, .. }| {
                if !(tree.is_restored && tree.head == Some(tip.turn)) {
                    turn.check_current(tree)?;
                }
                tree.restore(tip.turn, self.policy).map(|()| 0u32)
            });
            once.map(drop)
        };
        self.entered(|| self.source.record_turn(target, &tip.state, true, &mut restore))?;
        self.source.cache().defer(&tip.state);
        Ok(())
    }

    /// Notes that a turn is answered although it is not recorded, so that no append skips it.
    pub fn note_unrecorded(&self, turn: &PendingTurn, state: StateId) -> Result<()> {
        // Not through the disk's gate, which fails while the index cannot be rebuilt.
        self.source.note_unrecorded(&turn.arrival.conversation, &mut |ledger, _| {
            if ledger.tree.head.is_some() && !turn.arrival.is_void() {
                ledger.tree.unrecorded = Some(state);
            }
            Ok(())
        })
    }

    /// Gives a turn the same text, computed again.
    pub fn replace_state(
        &self,
        turn: &PendingTurn,
        old: &Tip<StateId>,
        new: &PinnedState,
    ) -> Result<()> {
        let target = &turn.arrival.conversation;
        let content = Draft::of(new, true).content;
        let mut replace =
            |ledger: &mut Ledger, _| ledger.tree.replace(old.turn, old.state, &content);
        let _open = self.disk().enter()?;
        let is_saved = turn.tree.get(old.turn).is_some_and(|turn| turn.is_saved());
        new.need_end();
        match self.change(target, Some(new), Purpose::Foreground, &mut replace) {
            // Only a save's state must be kept.
            Err(error) if error.kind == ErrorKind::StorageFull && !is_saved => {
                self.source.record_turn(target, new, true, &mut replace)?;
            }
            written => written.map(drop)?,
        }
        // It may have another owner, and then a later delete of the turn would miss it.
        self.source.cache().delete(vec![self.scope.state(old.state)], Ancestors::Stay)
    }

    /// Whether an earlier attempt with this view's key has changed the conversation.
    pub fn was_changed(&self, conversation: &ConversationId) -> Result<bool> {
        self.note_target(&conversation.into());
        self.entered(|| self.earlier_marker(conversation.into())).map(|marker| marker.is_some())
    }
}

fn deleted_meanwhile() -> Error {
    ErrorKind::NotFound.because("the conversation was deleted during this turn; send it again")
}

pub fn unrecorded(conversation: &ConversationId) -> Error {
    ErrorKind::Conflict.because(format!(
        "the latest turn of {:?} was answered but could not be stored; send the whole history, \
         or restore a snapshot",
        conversation.as_str()
    ))
}
