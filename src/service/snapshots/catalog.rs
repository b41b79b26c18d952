//! The snapshot operations that need no slot: they go to the store, off the async threads.

use std::collections::HashMap;
use std::sync::Arc;

use crate::domain::{
    Choice, ConversationId, Error, ErrorKind, Holding, OwnerKind, Result, SessionId, Snapshot,
    Tenant, Tier, Token, TurnSummary, Usage,
};
use crate::service::recent::{RecentRequest, Totals};
use crate::service::turn::{KeyedCall, Ticket, mint};
use crate::service::{IdempotencyKey, Service, blocking};
use crate::store::{
    Claim, ConversationSummary, Fork, ListOrder, Listing, NameFilter, PinnedState, SessionState,
    SessionSummary, TenantStore, Verified,
};

pub struct Stats {
    pub usage: Usage,
    /// Absent for one conversation.
    pub holdings: Option<HashMap<OwnerKind, Holding>>,
    pub resident_slots: u32,
    pub slots: u32,
}

/// One tenant's snapshots.
#[derive(Clone)]
pub struct Snapshots {
    pub service: Service,
    pub tenant: Tenant,
    /// The idempotency key of the call that is in progress.
    pub(super) keyed: Option<Arc<KeyedCall>>,
}

pub fn unnamed() -> Error {
    ErrorKind::InvalidRequest.because("give a `conversation_id` or a `rid`")
}

impl Snapshots {
    pub fn new(service: &Service, tenant: Tenant) -> Self {
        Self { service: service.clone(), tenant, keyed: None }
    }

    /// With a key, the call's change applies once. Gives the first call's reply too, if that was kept.
    pub async fn claim(
        service: &Service,
        tenant: Tenant,
        key: Option<IdempotencyKey>,
    ) -> Result<(Self, Option<Vec<u8>>)> {
        let Some(key) = key else { return Ok((Self::new(service, tenant), None)) };
        let keyed = KeyedCall::begin(service, &tenant, key).await?;
        let first =
            if let Claim::Answered(reply) = &keyed.claim { Some(reply.clone()) } else { None };
        Ok((Self { keyed: Some(keyed), ..Self::new(service, tenant) }, first))
    }

    pub fn is_keyed(&self) -> bool {
        self.keyed.is_some()
    }

    /// Keeps the reply for repeats of this call. The change stands even if that fails, and its
    /// marker then keeps a repeat from making it again.
    pub async fn keep_answer(&self, reply: Vec<u8>) {
        let Some(keyed) = self.keyed.clone() else { return };
        if let Err(error) =
            self.in_store(move |store| store.keep_answer(&keyed.attempt, &reply)).await
        {
            tracing::warn!(%error, "the reply to a call with an idempotency key is not kept");
        }
    }

    /// Admits the part of this call that needs a slot.
    pub(super) fn admit(&self, conversation: &ConversationId) -> Result<Ticket> {
        Ok(Ticket {
            keyed: self.keyed.clone(),
            ..Ticket::admit(&self.service, &self.tenant, mint(""), conversation.into())?
        })
    }

    pub(super) async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.service.store(&self.tenant)?;
        let store = self.keyed.as_ref().map_or(store.clone(), |it| store.keyed(&it.attempt));
        let permit = self.service.store_calls.clone().acquire_owned().await;
        blocking(move || (work(store), permit).0).await
    }

    /// Corrects the tier of snapshots that a slot holds, which the store cannot know.
    fn locate(&self, snapshots: &mut [Snapshot]) {
        let residents = self.service.worker.residents(&self.tenant);
        for snapshot in snapshots {
            if residents.iter().any(|state| state.id == snapshot.state) {
                snapshot.tier = snapshot.tier.and(Some(Tier::Resident));
            }
        }
    }

    pub(super) async fn pin(
        &self,
        conversation: ConversationId,
        choice: Choice,
    ) -> Result<(Snapshot, PinnedState)> {
        self.in_store(move |store| store.snapshot(&conversation, &choice)).await
    }

    /// A record, and every token of its state.
    pub async fn info(
        &self,
        conversation: ConversationId,
        choice: Choice,
    ) -> Result<(Snapshot, Vec<Token>)> {
        let (mut snapshot, state) = self.pin(conversation, choice).await?;
        self.locate(std::slice::from_mut(&mut snapshot));
        Ok((snapshot, state.transcript.tokens.clone()))
    }

    pub async fn list(
        &self,
        conversation: ConversationId,
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Listing<Snapshot>> {
        let mut page = self
            .in_store(move |store| store.snapshots(&conversation, limit, cursor.as_deref()))
            .await?;
        self.locate(&mut page.items);
        Ok(page)
    }

    pub async fn conversations(
        &self,
        filter: NameFilter,
        order: ListOrder,
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Listing<ConversationSummary>> {
        self.in_store(move |store| {
            store.find_conversations(&filter, order, limit, cursor.as_deref())
        })
        .await
    }

    pub async fn turns(
        &self,
        conversation: ConversationId,
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Listing<TurnSummary>> {
        self.in_store(move |store| store.turns(&conversation, limit, cursor.as_deref())).await
    }

    pub async fn forks(&self, of: ConversationId) -> Result<Vec<Fork>> {
        self.in_store(move |store| store.forks(&of)).await
    }

    /// Newest first. A server without a store has them too.
    pub async fn recent_requests(&self) -> Result<(Vec<RecentRequest>, Totals)> {
        let (service, tenant) = (self.service.clone(), self.tenant.clone());
        let store = service.store(&tenant).ok();
        blocking(move || Ok(service.recent.read(&tenant, store.as_ref()))).await
    }

    pub async fn sessions(&self, filter: NameFilter, limit: usize) -> Result<Vec<SessionSummary>> {
        self.in_store(move |store| store.sessions(&filter, limit)).await
    }

    pub async fn session_states(&self, id: SessionId, limit: usize) -> Result<Vec<SessionState>> {
        self.in_store(move |store| store.session_states(&id, limit)).await
    }

    pub async fn verify(&self, conversation: Option<ConversationId>) -> Result<Verified> {
        self.in_store(move |store| store.verify(conversation.as_ref())).await
    }

    pub async fn stats(&self, conversation: Option<ConversationId>) -> Result<Stats> {
        let mut residents = self.service.worker.residents(&self.tenant);
        if let Some(conversation) = &conversation {
            residents.retain(|state| state.owner.conversation() == Some(conversation));
        }
        let read = move |store: TenantStore| {
            let holdings = conversation.is_none().then(|| store.holdings()).transpose()?;
            Ok((store.usage(conversation.as_ref())?, holdings))
        };
        let (usage, holdings) = self.in_store(read).await?;
        let slots = self.service.slots;
        Ok(Stats { usage, holdings, resident_slots: residents.len() as u32, slots })
    }
}
