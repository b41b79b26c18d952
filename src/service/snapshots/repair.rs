//! A turn's computed state is a cache. A call that needs one which is lost computes it again first.

use super::catalog::Snapshots;
use crate::domain::{ConversationId, ErrorKind, Line, Result};
use crate::service::ReuseReport;
use crate::service::turn::{Request, Ticket, mint, start};
use crate::store::Tip;

impl Snapshots {
    /// Gives the turn with its new state, and what that cost.
    pub(super) async fn repair(
        &self,
        conversation: &ConversationId,
        tip: Tip,
        rebuild: Option<bool>,
    ) -> Result<(Tip, ReuseReport)> {
        let ticket = Ticket::admit(&self.service, &self.tenant, mint(""), conversation.into())?;
        let lock = ticket.lock(Line::Head).await?;
        // A call that was ahead in the queue may have computed it.
        let (id, turn) = (conversation.clone(), tip.turn);
        let tip = self.in_store(move |store| store.tip(&id, &turn.into())).await?;
        let repaired = ticket.repaired.clone();
        let generation = start(ticket, Request::Repair { tip, rebuild }, Some(lock)).await?;
        let done = generation.completion().await?;
        let cut =
            ErrorKind::Unavailable.because("the state was not computed to its end; try again");
        Ok((Tip { turn, state: repaired.get().cloned().ok_or(cut)? }, done.reuse))
    }

    /// Sees to it that a turn has its pieces, to its last token.
    pub(super) async fn make_whole(&self, conversation: &ConversationId, tip: Tip) -> Result<Tip> {
        let is_in_vain = !self.service.worker.keeps_state() && tip.state.lacks_pieces();
        match tip.state.is_complete() || is_in_vain {
            true => Ok(tip),
            false => Ok(self.repair(conversation, tip, None).await?.0),
        }
    }
}
