//! The phase and the count of requests in flight. They are one value, so that no request slips in
//! between a change of phase and the wait for idleness.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::phase::{Change, Lifecycle, Phase};
use crate::domain::{Error, ErrorKind, Result};

/// An aborted request ends with the forward pass that it is in.
const ABORT_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Admission(watch::Sender<Shared>);

#[derive(Default)]
struct Shared {
    lifecycle: Lifecycle,
    in_flight: usize,
    abort: CancellationToken,
}

impl Admission {
    /// Lets a request in, unless the phase forbids it or `limit` are in flight.
    pub fn admit(&self, limit: usize) -> Result<Admitted> {
        let mut outcome = Err(queue_is_full(limit));
        self.0.send_if_modified(|shared| {
            match shared.lifecycle.admits() {
                Err(refusal) => outcome = Err(refusal),
                Ok(()) if shared.in_flight < limit => {
                    shared.in_flight += 1;
                    outcome = Ok(shared.abort.child_token());
                }
                Ok(()) => {}
            }
            false
        });
        outcome.map(|abort| Admitted { admission: self.clone(), abort })
    }

    pub(super) fn lifecycle(&self) -> Lifecycle {
        self.0.borrow().lifecycle.clone()
    }

    pub(super) fn change(&self, change: Change) {
        self.0.send_modify(|shared| shared.lifecycle = shared.lifecycle.clone().after(change));
    }

    pub(super) async fn reached(&self, phase: Phase) {
        self.0.subscribe().wait_for(|shared| shared.lifecycle.phase == phase).await.ok();
    }

    pub(super) fn in_flight(&self) -> usize {
        self.0.borrow().in_flight
    }

    pub(super) async fn idle_within(&self, deadline: Duration) -> bool {
        timeout(deadline, self.0.subscribe().wait_for(|shared| shared.in_flight == 0)).await.is_ok()
    }

    pub(super) async fn abort_all(&self) -> Result<()> {
        self.0.send_modify(|shared| std::mem::take(&mut shared.abort).cancel());
        let stuck = ErrorKind::Unavailable.because("requests did not stop when they were aborted");
        self.idle_within(ABORT_DEADLINE).await.then_some(()).ok_or(stuck)
    }
}

pub fn queue_is_full(limit: usize) -> Error {
    ErrorKind::Overloaded.because(format!(
        "{limit} requests are running or queued; retry, or raise --max-queued-requests"
    ))
}

/// A request's place among those in flight.
pub struct Admitted {
    admission: Admission,
    pub abort: CancellationToken,
}

impl Admitted {
    /// For the waits before the worker has the request.
    pub async fn unless_aborted<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        let aborted = "the request was aborted while it waited; send it again";
        let outcome = self.abort.run_until_cancelled(wait).await;
        outcome.unwrap_or_else(|| Err(ErrorKind::Unavailable.because(aborted)))
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.admission.0.send_modify(|shared| shared.in_flight -= 1);
    }
}
