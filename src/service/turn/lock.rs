//! A conversation's turns run one at a time, in the order of their arrival.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard};
use weak_table::WeakValueHashMap;

use crate::domain::{ErrorKind, Owner, Result, Tenant};
use crate::store::PendingTurn;

type Name = (Tenant, Owner);

#[derive(Default)]
pub struct ConversationLocks(Mutex<WeakValueHashMap<Name, Weak<Queue<()>>>>);

/// No other turn of the conversation starts until this is dropped.
pub struct ConversationLock {
    /// Absent when there is no store to record the turn.
    pub turn: Option<PendingTurn>,
    pub has_waited: bool,
    _alone: OwnedMutexGuard<()>,
}

impl ConversationLocks {
    /// Up to `limit` turns of a conversation may run or wait. Those that wait take no other room.
    pub async fn lock(
        &self,
        tenant: &Tenant,
        owner: &Owner,
        limit: usize,
    ) -> Result<ConversationLock> {
        let name = (tenant.clone(), owner.clone());
        let queue = self.0.lock().entry(name).or_insert_with(Arc::default);
        let ahead = Arc::strong_count(&queue) - 1;
        if ahead >= limit {
            return Err(ErrorKind::Overloaded.because(format!(
                "{limit} turns of this conversation are running or waiting; retry, or raise --max-queued-requests"
            )));
        }
        let _alone = queue.lock_owned().await;
        Ok(ConversationLock { turn: None, has_waited: ahead > 0, _alone })
    }
}
