//! One tenant's view of the store. Nothing that another tenant stored can be seen through it.

mod attempt;
mod deletes;
mod export;
mod import;
mod import_checks;
mod import_states;
mod inspect;
mod reading;
mod receipts;
mod redaction;
mod responses;
mod saves;
mod sessions;
mod staging;
mod states;
mod turns;
mod verify;

use std::sync::Arc;

pub use attempt::Attempt;
pub use deletes::{Deleted, DeletedTurn};
pub use export::Contents;
pub use import::Imported;
pub use inspect::{ConversationSummary, ListOrder, NameFilter};
pub use reading::{Fork, Tip};
pub use receipts::{Claim, key_reused};
pub use redaction::Redaction;
pub use saves::{ForkTo, Saved, ToSave};
pub use sessions::{SessionState, SessionSummary};
pub use states::Shield;
pub use turns::{NewTurn, PendingTurn};
pub use verify::{Damaged, Verified};

use super::conversations::Conversation;
use super::disk::{Disk, Purpose};
use super::format::Scope;
use super::ledger::Ledger;
use super::source::Source;
use super::state::PinnedState;
use super::tree::ListingPolicy;
use crate::domain::{Error, ErrorKind, Owner, Result, Tenant, Timestamp};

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

    /// Runs `work` while the store cannot close. Calls of it must not nest.
    fn entered<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _open = self.disk().enter()?;
        work()
    }

    fn handle(&self, owner: impl Into<Owner>) -> Arc<Conversation> {
        self.source.conversations().get(self.scope, &owner.into())
    }

    /// Looks at a ledger as this replica last saw it.
    fn view_own<T>(
        &self,
        target: &Arc<Conversation>,
        look: impl FnOnce(Ledger) -> Result<T>,
    ) -> Result<T> {
        self.source.conversations().view(target, look)
    }

    /// Looks at a ledger as every replica sees it.
    fn view<T>(
        &self,
        owner: impl Into<Owner>,
        look: impl FnOnce(Ledger) -> Result<T>,
    ) -> Result<T> {
        let target = self.handle(owner);
        self.source.refresh(&target)?;
        self.view_own(&target, look)
    }

    /// Changes a ledger durably, together with `state`. Gives what `change` gave, and the bytes written.
    fn change<T>(
        &self,
        target: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        mut change: impl FnMut(&mut Ledger, Timestamp) -> Result<T>,
    ) -> Result<(T, u64)> {
        self.note_target(&target.owner);
        let mut outcome = None;
        let mut keep_outcome = |ledger: &mut Ledger, now| {
            outcome = Some(change(ledger, now)?);
            Ok(())
        };
        let write = || self.source.change(target, state, purpose, &mut keep_outcome);
        let bytes = match purpose {
            Purpose::Delete => self.disk().with_ballast(write)?,
            _ => self.source.cache().with_room(write)?,
        };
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
