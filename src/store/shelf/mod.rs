//! One tenant's view of the store. Nothing that another tenant stored can be seen through it.

mod archive;
mod inspect;
mod snapshots;
mod states;
mod turns;

use std::sync::Arc;

pub use archive::Export;
pub use inspect::{ConversationSummary, Damaged, Verified};
pub use snapshots::Deleted;
pub use turns::Turn;

use super::conversation::Conversation;
use super::core::Core;
use super::format::Scope;
use crate::domain::{ConversationId, Error, ErrorKind, Tenant};

#[derive(Clone)]
pub struct Shelf {
    core: Arc<Core>,
    scope: Scope,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

impl Shelf {
    pub(super) fn new(core: Arc<Core>, tenant: &Tenant) -> Self {
        Self { scope: core.vault.scope(tenant), core }
    }

    fn conversation(&self, id: &ConversationId) -> Arc<Conversation> {
        self.core.conversations.get(self.scope, id)
    }
}

fn bad_cursor() -> Error {
    ErrorKind::InvalidRequest
        .because("`cursor` is not one that this listing gave; send its `next_cursor`, or none")
}
