//! An admitted request. It counts as in flight until every copy of its ticket is dropped.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::keyed::KeyedCall;
use super::lock::ConversationLock;
use crate::domain::{Error, Line, Owner, RequestId, Result, SessionId, Tenant, Timestamp};
use crate::service::lifecycle::Admitted;
use crate::service::{PromptSize, Service, blocking};
use crate::store::{Arrival, PinnedState, TenantStore};

#[derive(Clone)]
pub struct Ticket {
    pub service: Service,
    pub tenant: Tenant,
    pub rid: RequestId,
    /// Whose its states, its response and its receipt are.
    pub owner: Owner,
    /// Absent when there is no store.
    pub arrival: Option<Arrival>,
    pub arrived: Instant,
    pub created: Timestamp,
    pub keyed: Option<Arc<KeyedCall>>,
    pub session: Option<SessionId>,
    pub prompt: PromptSize,
    pub admitted: Arc<Admitted>,
    /// The state that a repair made, so that it is not evicted before its caller has it.
    pub repaired: Arc<OnceLock<PinnedState>>,
}

impl Ticket {
    pub fn admit(service: &Service, tenant: &Tenant, rid: RequestId, owner: Owner) -> Result<Self> {
        Ok(Self {
            admitted: Arc::new(service.control.admit(usize::MAX)?),
            service: service.clone(),
            tenant: tenant.clone(),
            rid,
            arrival: service.store(tenant).ok().map(|store| store.arrive(owner.clone())),
            owner,
            arrived: Instant::now(),
            created: Timestamp::now(),
            keyed: None,
            session: None,
            prompt: PromptSize::default(),
            repaired: Arc::default(),
        })
    }

    pub fn store(&self) -> Result<TenantStore> {
        self.service.store(&self.tenant)
    }

    pub fn report_unrecorded(&self, error: &Error) {
        tracing::warn!(%error, "the store refuses a turn");
        self.service.control.metrics.failed("turn", error.kind);
    }

    /// Waits for the turns that are ahead in its conversation, and then reads where `line` is.
    pub async fn lock(&self, line: Line) -> Result<ConversationLock> {
        let Self { service, tenant, owner, .. } = self;
        let lock = async {
            let mut lock = service.locks.lock(tenant, owner, service.room.capacity).await?;
            if let (Ok(store), Some(arrival)) = (self.store(), self.arrival.clone()) {
                lock.turn = Some(blocking(move || store.begin_turn(&arrival, line)).await?);
            }
            Ok(lock)
        };
        self.admitted.unless_aborted(lock).await
    }
}
