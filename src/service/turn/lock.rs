//! A conversation's turns run one at a time, in the order of their arrival.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Line, OwnedMutexGuard};
use weak_table::WeakValueHashMap;

use crate::domain::{ConversationId, Result, Tenant};
use crate::service::blocking;
use crate::store::{TenantStore, Turn};

#[derive(Default)]
pub struct ConversationLocks(Mutex<WeakValueHashMap<(Tenant, ConversationId), Weak<Line<()>>>>);

/// No other turn of the conversation starts until this is dropped.
pub struct ConversationLock {
    /// Absent when there is no store to record the turn.
    pub turn: Option<Turn>,
    _alone: OwnedMutexGuard<()>,
}

impl ConversationLocks {
    pub async fn lock(
        &self,
        tenant: &Tenant,
        conversation: &ConversationId,
        store: Option<TenantStore>,
    ) -> Result<ConversationLock> {
        let arrived = store.map(|store| (store.arrive(conversation), store));
        let name = (tenant.clone(), conversation.clone());
        let line = self.0.lock().entry(name).or_insert_with(Arc::default);
        let _alone = line.lock_owned().await;
        let turn = match arrived {
            Some((arrival, store)) => Some(blocking(move || store.begin_turn(arrival)).await?),
            None => None,
        };
        Ok(ConversationLock { turn, _alone })
    }
}
