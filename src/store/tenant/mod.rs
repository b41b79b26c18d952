//! One tenant's view of the store. Nothing that another tenant stored can be seen through it.

mod attempt;
mod documents;
mod export;
mod import;
mod inspect;
mod receipts;
mod select;
mod sessions;
mod snapshots;
mod states;
mod turns;
mod verify;

use std::sync::Arc;

pub use self::attempt::Attempt;
pub use inspect::ConversationSummary;
pub use receipts::{Claim, key_reused};
pub use sessions::{Session, SessionState, SessionSummary};
pub use snapshots::Deleted;
pub use turns::Turn;
pub use verify::{Damaged, Verified};

use super::conversations::Conversation;
use super::disk::{Disk, Purpose};
use super::format::Scope;
use super::policy::naming::{Edit, ListingPolicy};
use super::source::Source;
use super::state::PinnedState;
use crate::domain::{ConversationId, Error, ErrorKind, Result, Tenant};

#[derive(Clone)]
pub struct TenantStore {
    source: Arc<dyn Source>,
    scope: Scope,
    policy: ListingPolicy,
    /// Makes each change through this view apply at most once.
    attempt: Option<Arc<Attempt>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listing<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

impl TenantStore {
    pub(super) fn new(source: Arc<dyn Source>, tenant: &Tenant, policy: ListingPolicy) -> Self {
        Self { scope: source.disk().vault().scope(tenant), source, policy, attempt: None }
    }

    fn disk(&self) -> &Disk {
        self.source.disk()
    }

    fn conversation(&self, id: &ConversationId) -> Arc<Conversation> {
        self.source.conversations().get(self.scope, id)
    }

    /// The conversation as every replica sees it.
    fn latest(&self, id: &ConversationId) -> Result<Arc<Conversation>> {
        let conversation = self.conversation(id);
        self.source.refresh(&conversation).map(|()| conversation)
    }

    /// Names `state` durably, and gives what `change` gave and the bytes written.
    fn change<T>(
        &self,
        conversation: &ConversationId,
        state: Option<&PinnedState>,
        mut change: impl FnMut(&mut Edit) -> Result<T>,
    ) -> Result<(T, u64)> {
        self.attempt.iter().for_each(|it| it.note_target(conversation));
        let (conversation, mut outcome) = (self.conversation(conversation), None);
        let change = &mut |edit: &mut Edit| change(edit).map(|it| outcome = Some(it));
        let write = || self.source.change(&conversation, state, Purpose::Foreground, change);
        let bytes = self.source.cache().with_room(write)?;
        Ok((outcome.expect("a change that succeeds has run"), bytes))
    }
}

fn evicted() -> Error {
    ErrorKind::NotFound.because("that state was evicted or deleted; send the whole history again")
}

fn bad_cursor() -> Error {
    ErrorKind::InvalidRequest
        .because("`cursor` is not one that this listing gave; send its `next_cursor`, or none")
}
