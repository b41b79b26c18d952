//! One try at a call that has an idempotency key, and the marker that it leaves where it took effect.

use std::sync::OnceLock;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::domain::{ConversationId, Digest, ErrorKind, KeyId, Result, StateId};
use crate::store::format::{Marker, decode, encode};
use crate::store::policy::eviction::KEY_LIFE;
use crate::store::policy::naming::Edit;
use crate::sys::random_bytes;

pub struct Attempt {
    pub key: KeyId,
    pub(super) request: Digest,
    pub(super) id: u64,
    /// The conversation that it changes, with which its receipt goes.
    pub(super) target: OnceLock<ConversationId>,
}

impl Attempt {
    pub fn new(key: KeyId, request: Digest) -> Self {
        Self { key, request, id: u64::from_le_bytes(random_bytes()), target: OnceLock::new() }
    }

    pub fn note_target(&self, conversation: &ConversationId) {
        self.target.get_or_init(|| conversation.clone());
    }

    /// Left by whichever attempt with this key changed the ledger.
    pub(super) fn marker(&self, edit: &Edit) -> Option<Marker> {
        let is_ours = |it: &&Marker| it.key == self.key && it.at.after(KEY_LIFE) > edit.now;
        edit.ledger.extra.markers.iter().find(is_ours).cloned()
    }
}

pub fn outcome_of<T: DeserializeOwned>(marker: &Marker) -> Result<T> {
    if marker.outcome.is_empty() {
        return Err(ErrorKind::Conflict.because(
            "the call with this `Idempotency-Key` took effect, and what it made has been deleted",
        ));
    }
    decode(&marker.outcome)
        .map_err(|flaw| flaw.about("the outcome of the first call with this key"))
}

/// Makes a change, unless an attempt with the same key has. Then it gives what that gave.
pub fn once<T: Serialize + DeserializeOwned>(
    attempt: Option<&Attempt>,
    edit: &mut Edit,
    state: Option<StateId>,
    change: impl FnOnce(&mut Edit) -> Result<T>,
) -> Result<T> {
    let Some(attempt) = attempt else { return change(edit) };
    attempt.note_target(&edit.ledger.conversation);
    if let Some(marker) = attempt.marker(edit) {
        return outcome_of(&marker);
    }
    let (outcome, at, markers) = (change(edit)?, edit.now, &mut edit.ledger.extra.markers);
    markers.retain(|it| it.at.after(KEY_LIFE) > at);
    markers.push(Marker {
        key: attempt.key,
        attempt: attempt.id,
        at,
        state,
        outcome: encode(&outcome).into(),
    });
    Ok(outcome)
}
