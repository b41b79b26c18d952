//! A turn's text is durable before its reply, and its pieces some time after. A call that needs the
//! pieces of a turn which has lost them computes them again first.

use super::catalog::Snapshots;
use crate::domain::{Choice, ConversationId, ErrorKind, Result};
use crate::service::ReuseReport;
use crate::service::turn::{Request, Ticket, mint, start};
use crate::store::PinnedState;

impl Snapshots {
    /// Gives the state that has taken over the names of `lost`, and what it cost.
    pub(super) async fn repair(
        &self,
        conversation: &ConversationId,
        lost: PinnedState,
    ) -> Result<(PinnedState, ReuseReport)> {
        let ticket = Ticket::admit(&self.service, &self.tenant, mint(""))?;
        let lock = ticket.admitted.unless_aborted(ticket.lock(conversation)).await?;
        let (request, repaired) =
            (Request::Repair(conversation.clone(), lost), ticket.repaired.clone());
        let done = start(ticket, request, Some(lock)).await?.completion().await?;
        let cut =
            ErrorKind::Unavailable.because("the state was not computed to its end; try again");
        Ok((repaired.get().cloned().ok_or(cut)?, done.reuse))
    }

    /// Sees to it that a snapshot has its pieces, and pins them.
    pub(super) async fn make_whole(
        &self,
        conversation: &ConversationId,
        choice: Choice,
    ) -> Result<PinnedState> {
        let (_, state) = self.pin(conversation.clone(), choice).await?;
        if state.is_text_only() { Ok(self.repair(conversation, state).await?.0) } else { Ok(state) }
    }
}
