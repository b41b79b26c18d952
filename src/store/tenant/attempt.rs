//! One try at a call that has an idempotency key, and the marker that it leaves where it took effect.

use std::sync::OnceLock;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::TenantStore;
use crate::domain::{Digest, Error, ErrorKind, KeyId, Owner, Result, StateId, Timestamp};
use crate::store::eviction::KEY_LIFE;
use crate::store::format::{Marker, decode, encode};
use crate::store::ledger::Ledger;
use crate::sys::random_bytes;

pub struct Attempt {
    pub key: KeyId,
    pub(super) request: Digest,
    pub(super) id: u64,
    /// The owner with which its receipt goes.
    pub(super) target: OnceLock<Owner>,
}

impl Attempt {
    pub fn new(key: KeyId, request: Digest) -> Self {
        Self { key, request, id: u64::from_le_bytes(random_bytes()), target: OnceLock::new() }
    }

    /// Left by whichever attempt with this key changed the ledger.
    pub(super) fn marker(&self, ledger: &Ledger, now: Timestamp) -> Option<Marker> {
        let is_ours = |marker: &&Marker| marker.key == self.key && marker.at.after(KEY_LIFE) > now;
        ledger.markers.iter().find(is_ours).cloned()
    }
}

pub fn outcome_of<T: DeserializeOwned>(marker: &Marker) -> Result<T> {
    if marker.outcome.is_empty() {
        return Err(made_and_deleted());
    }
    decode(&marker.outcome)
        .map_err(|flaw| flaw.about("the outcome of the first call with this key"))
}

pub fn made_and_deleted() -> Error {
    ErrorKind::Conflict.because(
        "the call with this `Idempotency-Key` took effect, and what it made has been deleted",
    )
}

impl TenantStore {
    pub(super) fn note_target(&self, owner: &Owner) {
        if let Some(attempt) = &self.attempt {
            attempt.target.get_or_init(|| owner.clone());
        }
    }

    /// Makes a change, unless an attempt with this view's key has. Then it gives what that gave.
    /// The outcome is forgotten when `turn` is erased.
    pub(super) fn once<T: Serialize + DeserializeOwned>(
        &self,
        ledger: &mut Ledger,
        now: Timestamp,
        turn: Option<StateId>,
        change: impl FnOnce(&mut Ledger) -> Result<T>,
    ) -> Result<T> {
        let Some(attempt) = &self.attempt else { return change(ledger) };
        if let Some(marker) = attempt.marker(ledger, now) {
            return outcome_of(&marker);
        }
        let outcome = change(ledger)?;
        ledger.markers.retain(|marker| marker.at.after(KEY_LIFE) > now);
        ledger.markers.push(Marker {
            key: attempt.key,
            attempt: attempt.id,
            at: now,
            turn,
            outcome: encode(&outcome).into(),
        });
        Ok(outcome)
    }

    /// The marker that an attempt with this view's key has left in a ledger.
    pub(super) fn earlier_marker(&self, owner: Owner) -> Result<Option<Marker>> {
        let Some(attempt) = &self.attempt else { return Ok(None) };
        self.view(owner, |ledger| Ok(attempt.marker(&ledger, self.disk().now())))
    }
}
