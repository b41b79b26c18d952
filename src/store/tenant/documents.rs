//! The bytes that a caller keeps beside a conversation's head.

use super::TenantStore;
use crate::domain::{ConversationId, ErrorKind, Result};
use crate::store::disk::Purpose;
use crate::store::policy::naming::Edit;

impl TenantStore {
    /// As this replica last saw it, so it follows a look at the head.
    pub fn document(&self, id: &ConversationId) -> Result<Option<Vec<u8>>> {
        let (_open, conversation) = (self.disk().enter()?, self.conversation(id));
        self.source.conversations().view(&conversation, |edit| {
            Ok(edit.ledger.extra.document.clone().map(|it| it.into_vec()))
        })
    }

    /// With a document, a conversation exists although it has no turn.
    pub fn set_document(&self, id: &ConversationId, document: &[u8], is_new: bool) -> Result<()> {
        let _open = self.disk().enter()?;
        self.attempt.iter().for_each(|it| it.note_target(id));
        let change = &mut |edit: &mut Edit| {
            if !is_new && edit.ledger.extra.document.is_none() {
                return Err(ErrorKind::NotFound.because("the conversation has been deleted"));
            }
            edit.ledger.extra.document = Some(document.to_vec().into());
            Ok(())
        };
        self.source.change(&self.conversation(id), None, Purpose::Turn, change).map(drop)
    }
}
