//! How callers point at a conversation's turns, and what they are told of them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BranchName, ConversationId, ErrorKind, Result, StateId, Timestamp};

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

/// A name for one turn, which moves as turns are added to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Line {
    #[default]
    Head,
    Branch(BranchName),
}

impl Line {
    /// The line of a turn or a save that was given this selector.
    pub fn of(selector: Option<&Selector>) -> Self {
        match selector {
            Some(Selector::Branch(name)) => Self::Branch(name.clone()),
            Some(Selector::Turn(_)) | None => Self::Head,
        }
    }

    /// Fails if the caller `expected` this line at another turn than it `actually` is.
    pub fn guard(&self, expected: Option<StateId>, actually: Option<StateId>) -> Result<()> {
        let Some(expected) = expected.filter(|&id| Some(id) != actually) else { return Ok(()) };
        let actually = actually.map_or("absent".to_owned(), |id| id.to_string());
        Err(ErrorKind::Conflict.because(format!(
            "`if_state` is {expected}, but {self} is {actually}; read the conversation again, then decide"
        )))
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head => f.write_str("the head"),
            Self::Branch(name) => write!(f, "the branch {:?}", name.as_str()),
        }
    }
}

/// Which turn a caller means. It must fit all that is given.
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

impl From<StateId> for Choice {
    fn from(turn: StateId) -> Self {
        Self { state: Some(turn), ..Self::default() }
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
        f.write_str(&if parts.is_empty() { "snapshot".into() } else { parts.join(" that is ") })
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

/// A save's metadata is in its ledger, which later turns write again.
pub const MAX_METADATA_BYTES: usize = 4096;

/// A turn, under one of its names.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub conversation: ConversationId,
    pub selector: Selector,
    /// The caller's label, or else one made of the conversation and the selector.
    pub snapshot_id: String,
    /// The `snapshot_id` of the snapshot that this one continues or was forked from.
    pub parent_snapshot: Option<String>,
    /// Its `state_id`.
    pub turn: StateId,
    /// The state that holds it now.
    pub state: StateId,
    /// A caller's save, which policy never replaces or removes.
    pub saved: bool,
    /// The head is at its turn, and this is the first of that turn's names.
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

/// A turn's place in its tree.
#[derive(Clone, Debug, PartialEq)]
pub struct TurnSummary {
    pub id: StateId,
    pub parent: Option<StateId>,
    pub number: u32,
    pub lines: Vec<Line>,
    pub created: Timestamp,
    pub is_snapshot: bool,
    pub is_saved: bool,
    /// It does not begin with what its parent holds.
    pub is_rewritten: bool,
    pub token_count: u32,
    pub excerpt: String,
}
