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

/// Where a state's bytes are, fastest first. A state is in the tier of its slowest piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
