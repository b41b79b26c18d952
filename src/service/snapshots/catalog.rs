//! The snapshot operations that need no slot: they go to the store, off the async threads.

use std::sync::Arc;

use crate::domain::{
    BranchName, Choice, ConversationId, Error, ErrorKind, RequestId, Result, Selector, SessionId,
    Snapshot, StateId, Tenant, Tier, Token, Usage,
};
use crate::service::recent::{RecentRequest, Totals};
use crate::service::turn::{KeyedCall, Ticket, mint};
use crate::service::{IdempotencyKey, Service, blocking};
use crate::store::{
    Claim, ConversationSummary, Deleted, Listing, PinnedState, SessionState, SessionSummary,
    TenantStore, Verified,
};

pub struct Stats {
    pub usage: Usage,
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
    pub(super) fn admit(&self) -> Result<Ticket> {
        Ok(Ticket {
            keyed: self.keyed.clone(),
            ..Ticket::admit(&self.service, &self.tenant, mint(""))?
        })
    }

    pub(super) async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.service.builtin.store(&self.tenant)?;
        let store = self.keyed.as_ref().map_or(store.clone(), |it| store.keyed(&it.attempt));
        let permit = self.service.store_calls.clone().acquire_owned().await;
        blocking(move || (work(store), permit).0).await
    }

    /// Corrects the tier of snapshots that a slot holds, which the store cannot know.
    fn locate(&self, snapshots: &mut [Snapshot]) {
        let residents = self.service.builtin.worker().slots.residents(&self.tenant);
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
        prefix: String,
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Listing<ConversationSummary>> {
        self.in_store(move |store| store.conversations(&prefix, limit, cursor.as_deref())).await
    }

    pub async fn forks(&self, of: ConversationId) -> Result<Vec<(ConversationId, Option<String>)>> {
        self.in_store(move |store| store.forks(&of)).await
    }

    pub async fn fork(
        &self,
        from: ConversationId,
        choice: Choice,
        if_state: Option<StateId>,
        to: ConversationId,
        branch: Option<BranchName>,
    ) -> Result<Snapshot> {
        let whole = self.make_whole(&from, choice.clone()).await?;
        let guarded = Choice { state: if_state, ..choice.clone() };
        if let Some(expected) = if_state
            && self.pin(from.clone(), guarded).await.ok().is_none_or(|it| it.1.id != whole.id)
        {
            return Err(ErrorKind::Conflict.because(format!(
                "`if_state` is {expected}, but the snapshot's state is {}",
                whole.id
            )));
        }
        self.in_store(move |store| store.fork(&from, &choice, &to, branch.as_ref())).await
    }

    pub async fn delete_snapshot(
        &self,
        conversation: ConversationId,
        choice: Choice,
        if_state: Option<StateId>,
    ) -> Result<Selector> {
        self.delete(None, move |store| store.delete_snapshot(&conversation, &choice, if_state))
            .await
    }

    pub async fn delete_conversation(&self, conversation: ConversationId) -> Result<Deleted> {
        self.service.registry.unstage(&self.tenant, &conversation);

        let anonymous = self.service.registry.take_anonymous(&self.tenant, &conversation);
        self.delete(Some(conversation.clone()), move |store| {
            let is_cached = anonymous.is_some_and(|state| store.pin(state).is_ok());
            let deleted = store.delete_conversation(&conversation)?;
            anonymous.into_iter().try_for_each(|state| store.delete_state(state))?;
            Ok(Deleted { existed: deleted.existed || is_cached, ..deleted })
        })
        .await
    }

    /// Deletes from the store, and then from the slots and the recent requests whatever the store no
    /// longer has. `owner` is the conversation or session that goes as a whole.
    async fn delete<T: Send + 'static>(
        &self,
        owner: Option<ConversationId>,
        delete: impl FnOnce(&TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (service, tenant) = (self.service.clone(), self.tenant.clone());
        self.in_store(move |store| {
            let deleted = delete(&store)?;
            service.builtin.worker().forget_deleted(&tenant, &store);
            service.recent.forget(&tenant, &store, owner.as_ref());
            Ok(deleted)
        })
        .await
    }

    /// Newest first. A server without a store has them too.
    pub async fn recent_requests(&self) -> Result<(Vec<RecentRequest>, Totals)> {
        let (service, tenant) = (self.service.clone(), self.tenant.clone());
        let store = service.builtin.store(&tenant).ok();
        blocking(move || Ok(service.recent.read(&tenant, store.as_ref()))).await
    }

    pub async fn sessions(&self, limit: usize) -> Result<Vec<SessionSummary>> {
        self.in_store(move |store| store.sessions(limit)).await
    }

    pub async fn session_states(&self, id: SessionId, limit: usize) -> Result<Vec<SessionState>> {
        self.in_store(move |store| store.session_states(&id, limit)).await
    }

    /// Says whether it had any state.
    pub async fn delete_session(&self, id: SessionId) -> Result<bool> {
        self.delete(Some(ConversationId::of_session(&id)), move |store| store.delete_session(&id))
            .await
    }

    pub async fn delete_response(&self, id: &RequestId) -> Result<()> {
        self.service.builtin.response(&self.tenant, id).await?;
        self.delete_conversation(ConversationId::of_response(id)).await.map(drop)
    }

    pub async fn verify(&self, conversation: Option<ConversationId>) -> Result<Verified> {
        self.in_store(move |store| store.verify(conversation.as_ref())).await
    }

    pub async fn stats(&self, conversation: Option<ConversationId>) -> Result<Stats> {
        let mut residents = self.service.builtin.worker().slots.residents(&self.tenant);
        residents.retain(|state| conversation.is_none() || state.owner == conversation);
        let usage = self.in_store(move |store| store.usage(conversation.as_ref())).await?;
        let slots = self.service.builtin.launch.engine.slots;
        Ok(Stats { usage, resident_slots: residents.len() as u32, slots })
    }
}
