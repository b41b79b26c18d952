//! Calls with an idempotency key. A repeat waits for the call that has the key, and then gets its
//! reply, or runs if that failed.
//!
//! A marker alone makes a change apply once. The key is leased too, so that a repeat on another replica
//! waits for the first reply, where it would otherwise generate a second one and be refused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::lock::ConversationLock;
use crate::domain::{Owner, Result, Tenant};
use crate::service::{IdempotencyKey, Service, blocking};
use crate::store::{Attempt, Claim, TenantStore};

const LOOK_EVERY: Duration = Duration::from_millis(200);

/// A key that this call has to itself, until it is dropped.
pub struct KeyedCall {
    pub attempt: Arc<Attempt>,
    /// Anything but `Busy`.
    pub claim: Claim,
    _lease: Option<DropGuard>,
    _alone: ConversationLock,
}

impl KeyedCall {
    pub async fn begin(
        service: &Service,
        tenant: &Tenant,
        key: IdempotencyKey,
    ) -> Result<Arc<Self>> {
        let (store, attempt) =
            (service.store(tenant)?, Arc::new(Attempt::new(key.key, key.request)));
        let _alone =
            service.locks.lock(tenant, &Owner::Receipt(key.key), service.room.capacity).await?;
        // Another replica's lease has lapsed once it has not changed for long, by our own clock.
        let (mut lease, mut since) = (None, Instant::now());
        let claim = loop {
            let lapsed =
                lease.filter(|_| store.lease_time().is_none_or(|time| since.elapsed() > time));
            let (store, attempt) = (store.clone(), attempt.clone());
            match blocking(move || store.claim(&attempt, lapsed)).await? {
                Claim::Busy(seen) if seen != lease => (lease, since) = (seen, Instant::now()),
                Claim::Busy(_) => sleep(LOOK_EVERY).await,
                claim => break claim,
            }
        };
        let time = store.lease_time().filter(|_| matches!(claim, Claim::Ours));
        let _lease = time.map(|time| hold_lease(store, attempt.clone(), time / 3));
        Ok(Arc::new(Self { attempt, claim, _lease, _alone }))
    }
}

/// A renewal that fails lets a repeat run beside this call, and still only one takes effect.
fn hold_lease(store: TenantStore, attempt: Arc<Attempt>, every: Duration) -> DropGuard {
    let ended = CancellationToken::new();
    let guard = ended.clone().drop_guard();
    tokio::spawn(async move {
        let mut is_running = true;
        while is_running {
            is_running = ended.run_until_cancelled(sleep(every)).await.is_some();
            let (store, attempt) = (store.clone(), attempt.clone());
            if let Err(error) = blocking(move || store.renew(&attempt, is_running)).await {
                tracing::debug!(%error, "a key's lease is not renewed");
            }
        }
    });
    guard
}
