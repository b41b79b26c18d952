//! Stored responses, and the document that makes a conversation one of OpenAI's.

use super::TenantStore;
use crate::domain::{ConversationId, ErrorKind, Line, Owner, RequestId, Result};
use crate::store::conversations::Arrival;
use crate::store::disk::Purpose;
use crate::store::ledger::Ledger;
use crate::store::state::PinnedState;
use crate::store::tree::{Draft, TurnEnd};

pub type DocumentEdit<'a> = &'a dyn Fn(&mut Option<Vec<u8>>) -> Result<()>;

impl TenantStore {
    /// Stores a response as a tree of one turn, which goes with the owner of its request.
    pub fn store_response(
        &self,
        id: &RequestId,
        arrival: &Arrival,
        state: &PinnedState,
        document: &[u8],
    ) -> Result<()> {
        let response = self.handle(Owner::Response(id.clone()));
        let owner = &arrival.conversation;
        let draft = Draft::of(state, true);
        let mut store = |ledger: &mut Ledger, now| {
            ledger.document = Some(document.to_vec());
            ledger.origin = (owner.key != response.key).then(|| (owner.key, owner.owner.kind()));
            self.once(ledger, now, Some(state.id), |ledger| {
                ledger.tree.finish(&draft, &TurnEnd::default(), self.policy, now).map(|_| 0u32)
            })
            .map(drop)
        };
        let _open = self.disk().enter()?;
        if !arrival.is_void() {
            self.source.record_turn(&response, state, self.attempt.is_some(), &mut store)?;
        }
        // A delete that began meanwhile may not have seen it.
        if arrival.is_void() {
            self.source.erase_owner(&response)?;
            return Err(ErrorKind::NotFound
                .because("the response, or its conversation or session, was deleted as it ran"));
        }
        Ok(())
    }

    /// A response's state, which may be text only, and its document. Format version 1 has none.
    pub fn response(&self, id: &RequestId) -> Result<(PinnedState, Option<Vec<u8>>)> {
        let response = self.handle(Owner::Response(id.clone()));
        let _open = self.disk().enter()?;
        // This replica's copy serves while the source is away.
        let refreshed = self.source.use_response(&response);
        self.view_own(&response, |ledger| match ledger.tree.at(&Line::Head) {
            Some(turn) => Ok((self.pin_turn(turn)?.state, ledger.document)),
            None => refreshed.and(Err(ErrorKind::NotFound.because(format!(
                "no response {:?} is stored; it was deleted, expired or never stored",
                id.as_str()
            )))),
        })
    }

    /// With a document, a conversation exists although it has no turn.
    pub fn edit_document(&self, id: &ConversationId, edit: DocumentEdit) -> Result<()> {
        let set = |ledger: &mut Ledger, _| edit(&mut ledger.document);
        self.entered(|| self.change(&self.handle(id), None, Purpose::Turn, set)).map(drop)
    }
}
