//! A conversation's turns run one at a time, in the order of their arrival.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::domain::{ConversationId, ErrorKind, Result, Tenant};
use crate::service::blocking;
use crate::store::{TenantStore, Turn};

#[derive(Default)]
pub struct ConversationLocks(Mutex<HashMap<(Tenant, ConversationId), Weak<Line>>>);

/// The turns of one conversation that run or wait.
#[derive(Default)]
struct Line {
    alone: Arc<tokio::sync::Mutex<()>>,
    deletes: AtomicU64,
}

/// No other turn of the conversation starts until this is dropped.
pub struct ConversationLock {
    /// Absent when there is no store to record the turn.
    pub turn: Option<Turn>,
    _alone: OwnedMutexGuard<()>,
    _line: Arc<Line>,
}

impl ConversationLocks {
    pub async fn lock(
        &self,
        tenant: &Tenant,
        conversation: &ConversationId,
        store: Option<TenantStore>,
    ) -> Result<ConversationLock> {
        let (deletes_on_arrival, line) = {
            let (mut lines, name) = (self.0.lock(), (tenant.clone(), conversation.clone()));
            lines.retain(|_, line| line.strong_count() > 0);
            let line = lines.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            lines.insert(name, Arc::downgrade(&line));
            (line.deletes.load(SeqCst), line)
        };
        let _alone = line.alone.clone().lock_owned().await;
        let turn = match (store, conversation.clone()) {
            (Some(store), id) => Some(blocking(move || store.begin_turn(&id)).await?),
            (None, _) => None,
        };
        // A request that was sent before a delete may hold the whole of what was deleted.
        if line.deletes.load(SeqCst) != deletes_on_arrival {
            return Err(ErrorKind::NotFound.because(format!(
                "conversation {:?} was deleted while this request waited for its turn; \
                 send the whole history to start it anew",
                conversation.as_str()
            )));
        }
        Ok(ConversationLock { turn, _alone, _line: line })
    }

    /// Called before the store deletes, so a turn is either seen waiting here or running there.
    pub fn deleting(&self, tenant: &Tenant, conversation: &ConversationId) {
        let name = (tenant.clone(), conversation.clone());
        if let Some(line) = self.0.lock().get(&name).and_then(Weak::upgrade) {
            line.deletes.fetch_add(1, SeqCst);
        }
    }
}
