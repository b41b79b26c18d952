//! An owner's ledger. It is the only file that ever changes, so one rename, or one conditional
//! write, makes any change to a conversation whole. All but the latest turns lie in immutable pages.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Key, Marker, Scope, StoredOwner, StoredSelector, decode};
use crate::domain::{BranchName, Result, StateId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredLedger {
    pub owner: StoredOwner,
    pub updated: Timestamp,
    /// A key, and the number of that owner's kind.
    pub origin: Option<(Key, u8)>,
    pub summary: Summary,
    pub pages: Vec<Key>,
    /// The turns after those of the pages.
    pub latest: Vec<StoredTurn>,
    pub automatic: Vec<StateId>,
    pub last_picked: Option<Timestamp>,
    pub last_number: u32,
    pub is_restored: bool,
    pub unrecorded: Option<StateId>,
    pub document: Option<ByteBuf>,
    pub markers: Vec<Marker>,
    pub leftovers: Vec<StoredOwner>,
    pub sharing: StoredSharing,
    /// The pages of an older version's file that this was read from. They stay while that does.
    #[serde(skip)]
    pub former_pages: Vec<Key>,
}

/// What listings and the index need, so that they open no page.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub head: Option<Head>,
    pub snapshots: u64,
    pub has_names: bool,
    pub next_expiry: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub turn: StateId,
    pub state: StateId,
    pub token_count: u32,
    pub excerpt: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTurn {
    pub id: StateId,
    pub parent: Option<StateId>,
    pub number: u32,
    pub created: Timestamp,
    pub is_rewritten: bool,
    pub is_picked: bool,
    pub names: Vec<StoredName>,
    pub source: Option<String>,
    pub request: Option<StoredOwner>,
    pub state: StateId,
    pub is_whole_in_bucket: bool,
    /// A count and a hash, as `tokens` is.
    pub messages: Option<(u32, u64)>,
    pub tokens: (u32, u64),
    pub token_count: u32,
    pub size_bytes: u64,
    pub model_name: String,
    pub layout: String,
    pub excerpt: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredName {
    pub selector: StoredSelector,
    pub created: Timestamp,
    /// A label, metadata and an expiry.
    pub save: Option<(Option<String>, Option<String>, Option<Timestamp>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredSharing {
    pub birth: Option<u64>,
    pub stamps: Vec<u64>,
    pub is_ahead: bool,
    pub deletions: u64,
    pub erased: Vec<(StateId, Timestamp)>,
    pub unsent: Vec<StoredUnsent>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredUnsent {
    pub turn: StateId,
    pub state: StateId,
    pub branch: Option<BranchName>,
    pub from: Option<StateId>,
}

/// Why a ledger points at something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    Saved = 0,
    Turn = 1,
    Line = 2,
    Page = 3,
}

pub fn decode_page(bytes: &[u8]) -> Result<Vec<StoredTurn>> {
    decode(bytes).map_err(|flaw| flaw.about("a page of the conversation's turns"))
}

impl StoredTurn {
    pub fn link(&self, scope: &Scope) -> (Key, Link) {
        let link = match &self.names[..] {
            names if names.iter().any(|name| name.save.is_some()) => Link::Saved,
            [] => Link::Turn,
            _ => Link::Line,
        };
        (scope.state(self.state), link)
    }
}

impl StoredLedger {
    /// What it points at directly.
    pub fn links(&self, scope: &Scope) -> Vec<(Key, Link)> {
        // An unsent turn's text is the only copy, and is kept as a line's is.
        let head = self.summary.head.iter().map(|head| head.state);
        let lines = head.chain(self.sharing.unsent.iter().map(|unsent| unsent.state));
        let pages = self.pages.iter().chain(&self.former_pages);
        (lines.map(|state| (scope.state(state), Link::Line)))
            .chain(pages.map(|&key| (key, Link::Page)))
            .chain(self.latest.iter().map(|turn| turn.link(scope)))
            .collect()
    }
}
