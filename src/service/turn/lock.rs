//! A conversation's turns run one at a time, in the order of their arrival.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Line, OwnedMutexGuard};
use weak_table::WeakValueHashMap;

use crate::domain::{ConversationId, ErrorKind, Result, Tenant};
use crate::service::blocking;
use crate::store::{TenantStore, Turn};

type Name = (Tenant, ConversationId);

#[derive(Default)]
pub struct ConversationLocks(Mutex<WeakValueHashMap<Name, Weak<Line<()>>>>);

/// No other turn of the conversation starts until this is dropped.
pub struct ConversationLock {
    /// Absent when there is no store to record the turn.
    pub turn: Option<Turn>,
    pub has_waited: bool,
    _alone: OwnedMutexGuard<()>,
}

impl ConversationLocks {
    /// Up to `limit` turns of a conversation may run or wait. Those that wait take no other room.
    pub async fn lock(
        &self,
        tenant: &Tenant,
        conversation: &ConversationId,
        store: Option<TenantStore>,
        limit: usize,
    ) -> Result<ConversationLock> {
        let arrived = store.map(|store| (store.arrive(conversation), store));
        let name = (tenant.clone(), conversation.clone());
        let line = self.0.lock().entry(name).or_insert_with(Arc::default);
        let ahead = Arc::strong_count(&line) - 1;
        if ahead >= limit {
            return Err(ErrorKind::Overloaded.because(format!(
                "{limit} turns of this conversation are running or waiting; retry, or raise --max-queued-requests"
            )));
        }
        let _alone = line.lock_owned().await;
        let turn = match arrived {
            Some((arrival, store)) => Some(blocking(move || store.begin_turn(arrival)).await?),
            None => None,
        };
        Ok(ConversationLock { turn, has_waited: ahead > 0, _alone })
    }
}
