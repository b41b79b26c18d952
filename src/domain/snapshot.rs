//! A snapshot is a name for a state, within a conversation.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BranchName, ConversationId, StateId, Timestamp};

/// Ordered as they are listed: turns ascending, then branches.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Selector {
    Turn(u32),
    Branch(BranchName),
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Turn(number) => write!(f, "turn {number}"),
            Self::Branch(name) => write!(f, "branch {:?}", name.as_str()),
        }
    }
}

/// Which snapshot a caller means. It must fit all that is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub selector: Option<Selector>,
    pub snapshot_id: Option<String>,
    pub state: Option<StateId>,
    pub head: bool,
}

impl Choice {
    pub const HEAD: Self = Self { selector: None, snapshot_id: None, state: None, head: true };

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl From<Selector> for Choice {
    fn from(selector: Selector) -> Self {
        Self { selector: Some(selector), ..Self::default() }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.selector.as_ref().map(Selector::to_string),
            self.snapshot_id.as_ref().map(|id| format!("snapshot {id:?}")),
            self.state.map(|id| format!("state {id}")),
            self.head.then(|| "head".to_owned()),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        f.write_str(&if parts.is_empty() {
            "listed snapshot".into()
        } else {
            parts.join(" that is ")
        })
    }
}

/// Where a state's bytes are, fastest first. A state is in the tier of its slowest piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Tier {
    Resident,
    Ram,
    Disk,
    Remote,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Resident => "resident",
            Self::Ram => "ram",
            Self::Disk => "disk",
            Self::Remote => "remote",
        }
    }
}

/// A save's metadata is in its ledger, which each turn writes again.
pub const MAX_METADATA_BYTES: usize = 4096;

/// One listed record.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub conversation: ConversationId,
    pub selector: Selector,
    /// The caller's label, or else one made of the conversation and the selector.
    pub snapshot_id: String,
    /// The `snapshot_id` of the snapshot that this one continues or was forked from.
    pub parent_snapshot: Option<String>,
    pub state: StateId,
    /// A caller's save, which policy never replaces or removes.
    pub saved: bool,
    /// Its state is the conversation's head.
    pub head: bool,
    /// A JSON object that came with its save.
    pub metadata: Option<String>,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    pub token_count: u32,
    pub size_bytes: u64,
    pub model_name: String,
    /// The fingerprint's `layout`.
    pub layout: String,
    /// Absent when only its messages and tokens are left, from which it is computed again.
    pub tier: Option<Tier>,
}
