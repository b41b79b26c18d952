//! One tenant's view of the store. Nothing that another tenant stored can be seen through it.

mod export;
mod import;
mod inspect;
mod snapshots;
mod states;
mod turns;
mod verify;

use std::sync::Arc;

pub use inspect::ConversationSummary;
pub use snapshots::Deleted;
pub use turns::Turn;
pub use verify::{Damaged, Verified};

use super::conversation::Conversation;
use super::core::Core;
use super::format::Scope;
use crate::domain::{ConversationId, Error, ErrorKind, Result, Tenant};

#[derive(Clone)]
pub struct TenantStore {
    core: Arc<Core>,
    scope: Scope,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

impl TenantStore {
    pub(super) fn new(core: Arc<Core>, tenant: &Tenant) -> Self {
        Self { scope: core.vault.scope(tenant), core }
    }

    fn conversation(&self, id: &ConversationId) -> Arc<Conversation> {
        self.core.conversations.get(self.scope, id)
    }

    /// The conversation as every replica sees it.
    fn latest(&self, id: &ConversationId) -> Result<Arc<Conversation>> {
        let conversation = self.conversation(id);
        self.core.refresh(&conversation).map(|()| conversation)
    }
}

fn bad_cursor() -> Error {
    ErrorKind::InvalidRequest
        .because("`cursor` is not one that this listing gave; send its `next_cursor`, or none")
}
