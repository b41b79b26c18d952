//! The snapshot operations that need no slot: they go to the store, off the async threads.

use crate::domain::{
    BranchName, ConversationId, Error, ErrorKind, RequestId, Result, Selector, Snapshot, StateId,
    Tenant, Tier, Token, Usage,
};
use crate::service::{Service, blocking};
use crate::store::{ConversationSummary, Deleted, Listing, PinnedState, TenantStore, Verified};

pub struct Stats {
    pub usage: Usage,
    pub resident_slots: u32,
    pub slots: u32,
}

/// One tenant's snapshots.
pub struct Snapshots {
    pub service: Service,
    pub tenant: Tenant,
}

pub fn unnamed() -> Error {
    ErrorKind::InvalidRequest.because("give a `conversation_id` or a `rid`")
}

impl Snapshots {
    pub(super) async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.service.builtin.store(&self.tenant)?;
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
        selector: Option<Selector>,
    ) -> Result<(Snapshot, PinnedState)> {
        self.in_store(move |store| store.snapshot(&conversation, selector.as_ref())).await
    }

    /// A record, and every token of its state.
    pub async fn info(
        &self,
        conversation: ConversationId,
        selector: Option<Selector>,
    ) -> Result<(Snapshot, Vec<Token>)> {
        let (mut snapshot, state) = self.pin(conversation, selector).await?;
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
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Listing<ConversationSummary>> {
        self.in_store(move |store| store.conversations(limit, cursor.as_deref())).await
    }

    pub async fn fork(
        &self,
        from: ConversationId,
        selector: Option<Selector>,
        to: ConversationId,
        branch: Option<BranchName>,
    ) -> Result<Snapshot> {
        let _whole = self.make_whole(&from, selector.clone()).await?;
        self.in_store(move |store| store.fork(&from, selector.as_ref(), &to, branch.as_ref())).await
    }

    pub async fn delete_snapshot(
        &self,
        conversation: ConversationId,
        selector: Selector,
        if_state: Option<StateId>,
    ) -> Result<()> {
        self.delete(move |store| store.delete_snapshot(&conversation, &selector, if_state)).await
    }

    pub async fn delete_conversation(&self, conversation: ConversationId) -> Result<Deleted> {
        self.service.registry.unstage(&self.tenant, &conversation);

        let anonymous = self.service.registry.take_anonymous(&self.tenant, &conversation);
        self.delete(move |store| {
            let is_cached = anonymous.is_some_and(|state| store.pin(state).is_ok());
            let deleted = store.delete_conversation(&conversation)?;
            anonymous.into_iter().try_for_each(|state| store.delete_state(state))?;
            Ok(Deleted { existed: deleted.existed || is_cached, ..deleted })
        })
        .await
    }

    /// Deletes from the store, and then from the slots whatever the store no longer has.
    async fn delete<T: Send + 'static>(
        &self,
        delete: impl FnOnce(&TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (worker, tenant) = (self.service.builtin.worker(), self.tenant.clone());
        self.in_store(move |store| {
            delete(&store).inspect(|_| worker.forget_deleted(&tenant, &store))
        })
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
