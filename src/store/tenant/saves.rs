//! Saves and forks. Each is durable, with its last checkpoint, before it answers.

use super::attempt::{made_and_deleted, outcome_of};
use super::{TenantStore, Tip, evicted};
use crate::domain::{
    BranchName, ConversationId, ErrorKind, Owner, OwnerKind, Result, Selector, Snapshot, StateId,
    Timestamp,
};
use crate::store::disk::Purpose;
use crate::store::format::StoredSelector;
use crate::store::ledger::Ledger;
use crate::store::state::PinnedState;
use crate::store::tree::{Displaced, Draft, SaveAs};

/// A name, and the turn that has it. A keyed call's marker stores this.
type Named = (StoredSelector, StateId);

pub struct ToSave {
    pub tip: Tip,
    /// It was found in the conversation, so it must not be added if it has been deleted since.
    pub is_turn: bool,
    /// The anonymous request that it comes from, if that has more to delete than this state.
    pub request: Option<Owner>,
}

#[derive(Debug)]
pub struct Saved {
    pub snapshot: Snapshot,
    pub written_bytes: u64,
    pub displaced: Option<Displaced>,
}

pub struct ForkTo {
    pub conversation: ConversationId,
    /// Without one, the fork keeps its source's selector.
    pub branch: Option<BranchName>,
    /// The conversation must not exist yet.
    pub if_new: bool,
}

impl TenantStore {
    pub fn save(
        &self,
        conversation: &ConversationId,
        what: &ToSave,
        how: &SaveAs,
    ) -> Result<Saved> {
        let mut displaced = None;
        let (snapshot, written_bytes) = self.name(conversation, what, |ledger, draft, now| {
            let selector;
            (selector, displaced) = ledger.tree.save(draft, how, now)?;
            Ok(selector)
        })?;
        Ok(Saved { snapshot, written_bytes, displaced })
    }

    /// Gives the turn of `source`, which `state` holds, another name.
    pub fn fork(&self, source: &Snapshot, state: PinnedState, to: &ForkTo) -> Result<Snapshot> {
        let is_turn = source.conversation == to.conversation;
        let what = ToSave { tip: Tip { turn: source.turn, state }, is_turn, request: None };
        let selector = to.branch.clone().map_or(source.selector.clone(), Selector::Branch);
        let origin = self.scope.owner(&(&source.conversation).into());
        let fork = |ledger: &mut Ledger, draft: &Draft, now| {
            if ledger.is_empty() {
                ledger.origin = Some((origin, OwnerKind::Conversation));
            }
            ledger.tree.fork(draft, source, &selector, to.if_new, now)?;
            Ok(selector.clone())
        };
        Ok(self.name(&to.conversation, &what, fork)?.0)
    }

    /// Gives the snapshot whose name `change` returns, and the bytes written.
    fn name(
        &self,
        conversation: &ConversationId,
        ToSave { tip, is_turn, request }: &ToSave,
        mut change: impl FnMut(&mut Ledger, &Draft, Timestamp) -> Result<Selector>,
    ) -> Result<(Snapshot, u64)> {
        // An SGLang may have given it no pieces to lose.
        if !tip.state.is_complete() && !tip.state.lacks_pieces() {
            return Err(evicted());
        }
        tip.state.need_end();
        let mut draft = Draft::of(&tip.state, true);
        draft.id = tip.turn;
        draft.request = request.clone();
        let name_once = |ledger: &mut Ledger, now| {
            let named = self.once(ledger, now, Some(tip.turn), |ledger| {
                if *is_turn && ledger.tree.get(tip.turn).is_none() {
                    return Err(ErrorKind::NotFound.because("that turn was deleted meanwhile"));
                }
                Ok((StoredSelector::from(&change(ledger, &draft, now)?), tip.turn))
            })?;
            Ok((named, ledger.clone()))
        };
        self.entered(|| {
            let target = self.handle(conversation);
            let ((named, ledger), bytes) =
                self.change(&target, Some(&tip.state), Purpose::Foreground, name_once)?;
            Ok((self.describe_named(conversation, &ledger, named)?, bytes))
        })
    }

    fn describe_named(
        &self,
        conversation: &ConversationId,
        ledger: &Ledger,
        (selector, turn): Named,
    ) -> Result<Snapshot> {
        let mut turn = ledger.tree.get(turn).ok_or_else(made_and_deleted)?.clone();
        // A bucket has a snapshot's pieces by now.
        turn.content.is_whole_in_bucket |= turn.content.size_bytes > 0;
        Ok(self.describe(conversation, &ledger.tree, &[((&selector).into(), &turn)])?.remove(0))
    }

    /// The snapshot that an earlier attempt with this view's key saved or forked.
    pub fn named_before(&self, conversation: &ConversationId) -> Result<Option<Snapshot>> {
        self.entered(|| {
            let Some(marker) = self.earlier_marker(conversation.into())? else { return Ok(None) };
            self.note_target(&conversation.into());
            let ledger = self.view_own(&self.handle(conversation), Ok)?;
            self.describe_named(conversation, &ledger, outcome_of(&marker)?).map(Some)
        })
    }

    /// The latest turn that was answered. That is the head, unless it could not be recorded.
    pub fn latest_turn(&self, conversation: &ConversationId) -> Result<Option<ToSave>> {
        let (head, unrecorded) = self.entered(|| {
            self.view(conversation, |Ledger { tree, .. }| {
                let head = tree.head.and_then(|head| tree.get(head));
                Ok((head.map(|turn| self.pin_turn(turn)).transpose()?, tree.unrecorded))
            })
        })?;
        let Some(turn) = unrecorded else {
            return Ok(head.map(|tip| ToSave { tip, is_turn: true, request: None }));
        };
        let state = self.pin(turn).map_err(|_| super::turns::unrecorded(conversation))?;
        Ok(Some(ToSave { tip: Tip { turn, state }, is_turn: false, request: None }))
    }
}
