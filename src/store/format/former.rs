//! What only versions 1 and 2 wrote: a conversation as a list of names. `ledger::migration` makes
//! a tree of it.

use serde::Deserialize;
use serde_bytes::ByteBuf;

use super::{Key, Marker, StoredOwner, StoredSelector};
use crate::domain::{StateId, Timestamp};

#[derive(Deserialize)]
pub struct Ledger {
    pub owner: StoredOwner,
    pub head: Option<Head>,
    /// The number of the latest turn, listed or not.
    pub turns: u32,
    /// The latest turns that were not listed, with their numbers.
    pub unlisted: Vec<(StateId, u32)>,
    pub last_listed: Option<Timestamp>,
    pub updated: Timestamp,
    pub origin: Option<Key>,
    pub sharing: Sharing,
    /// Each is its first selector, two counts, its next expiry, and its records.
    pub pages: Vec<(StoredSelector, u32, u32, Option<Timestamp>, Records)>,
    #[serde(default)]
    pub extra: Extra,
}

#[derive(Deserialize)]
pub struct Head {
    pub state: StateId,
    pub token_count: u32,
    pub tokens_hash: u64,
    pub text_only: bool,
}

#[derive(Deserialize)]
pub struct Sharing {
    pub birth: Option<u64>,
    pub stamps: Vec<u64>,
    pub ahead: bool,
    pub deletions: u64,
    pub deleted: Vec<StateId>,
}

#[derive(Deserialize)]
pub enum Records {
    #[serde(rename = "i")]
    Inline(Vec<Record>),
    #[serde(rename = "k")]
    Stored(Key),
}

#[derive(PartialEq, Deserialize)]
pub struct Record {
    pub selector: StoredSelector,
    pub state: StateId,
    pub label: Option<String>,
    /// A `snapshot_id`.
    pub parent: Option<String>,
    pub saved: bool,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    pub token_count: u32,
    pub tokens_hash: u64,
    pub size_bytes: u64,
    pub model_name: String,
    pub layout: String,
    #[serde(default)]
    pub metadata: Option<String>,
}

/// What version 2 added.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Extra {
    pub unrecorded: Option<StateId>,
    /// The states of records whose pieces never reached the bucket.
    pub text_only: Vec<StateId>,
    pub unsent: Vec<StateId>,
    /// The bucket's head before the first unsent turn.
    pub unsent_after: Option<StateId>,
    _replaced: Vec<(StateId, StateId)>,
    _has_metadata: bool,
    pub markers: Vec<Marker>,
    pub document: Option<ByteBuf>,
}

/// In an export, the part of a record that its state does not imply.
#[derive(Deserialize)]
pub struct Name {
    pub selector: StoredSelector,
    pub state: StateId,
    pub label: Option<String>,
    pub parent: Option<String>,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    #[serde(default)]
    pub metadata: Option<String>,
}
