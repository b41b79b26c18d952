//! What is kept of a call with an idempotency key. The *receipt* is the document of a ledger
//! of the key's own. Whether the call took effect is told by a marker in the ledger that it changed,
//! since only that is written together with the change.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::StoredOwner;
use crate::domain::{Digest, KeyId, StateId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// The hash of the request.
    pub request: Digest,
    /// The attempt that is running, and how often it has said so.
    pub lease: Option<(u64, u32)>,
    /// What each attempt generated, from before it was recorded in that ledger, if any.
    pub generated: Vec<(u64, Option<StoredOwner>, ByteBuf)>,
    /// The whole reply of a call that is no plain generation.
    pub answer: Option<ByteBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub key: KeyId,
    pub attempt: u64,
    pub at: Timestamp,
    /// The turn that the call made or named. Its outcome and its receipt go when that is erased.
    pub turn: Option<StateId>,
    /// What the change gave: a selector and its turn, or a turn's number.
    pub outcome: ByteBuf,
}
