//! Deletes. Each goes to the store, and then to the slots and the recent requests.

use super::catalog::Snapshots;
use crate::domain::{
    Choice, ConversationId, ErrorKind, Owner, RequestId, Result, SessionId, StateId,
};
use crate::store::{Deleted, DeletedTurn, TenantStore};

impl Snapshots {
    pub async fn delete_turn(
        &self,
        conversation: ConversationId,
        choice: Choice,
        if_state: Option<StateId>,
        recursive: bool,
    ) -> Result<DeletedTurn> {
        self.delete(None, move |store| {
            store.delete_turn(&conversation, &choice, if_state, recursive)
        })
        .await
    }

    pub async fn delete_conversation(&self, conversation: ConversationId) -> Result<Deleted> {
        self.service.registry.unstage(&self.tenant, &conversation);
        // The request of that name may be a session's, and then only this knows its state.
        let anonymous = self.service.registry.take_anonymous(&self.tenant, &conversation);
        self.delete(Some((&conversation).into()), move |store| {
            let is_cached = anonymous.is_some_and(|state| store.pin(state).is_ok());
            let deleted = store.delete_conversation(&conversation)?;
            anonymous.into_iter().try_for_each(|state| store.delete_state(state))?;
            Ok(Deleted { existed: deleted.existed || is_cached, ..deleted })
        })
        .await
    }

    /// Says whether it had any state.
    pub async fn delete_session(&self, id: SessionId) -> Result<bool> {
        self.delete(Some(Owner::Session(id.clone())), move |store| store.delete_session(&id)).await
    }

    /// One that is running, or whose stream was abandoned, is not stored but may have a state.
    pub async fn delete_response(&self, id: RequestId) -> Result<()> {
        let owner = Owner::Response(id.clone());
        let finished = self.service.registry.finished(&self.tenant, &id);
        self.delete(Some(owner.clone()), move |store| {
            let stored = store.response(&id).map(drop);
            let abandoned =
                finished.map(|it| it.state).filter(|&state| stored.is_err() && store.has(state));
            store.delete_owner(owner)?;
            abandoned.into_iter().try_for_each(|state| store.delete_state(state))?;
            match stored {
                Err(error) if error.kind == ErrorKind::NotFound && abandoned.is_none() => {
                    Err(error)
                }
                _ => Ok(()),
            }
        })
        .await
    }

    /// Gives how many states this replica had.
    pub async fn delete_cached_states(&self) -> Result<usize> {
        self.service.registry.forget_probes(&self.tenant);
        self.delete(None, TenantStore::delete_cached_states).await
    }

    /// `owner` goes as a whole. Even a delete that fails may have taken something.
    pub(super) async fn delete<T: Send + 'static>(
        &self,
        owner: Option<Owner>,
        delete: impl FnOnce(&TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { service, tenant, .. } = self.clone();
        self.in_store(move |store| {
            let deleted = delete(&store);
            service.worker.forget_deleted(&tenant, &store);
            service.recent.forget(&tenant, &store, owner.as_ref());
            deleted
        })
        .await
    }
}
