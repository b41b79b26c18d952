//! The order in which states leave a full disk, and how a budget is divided. Pure.

use std::time::Duration;

use crate::domain::Timestamp;

/// A stored response goes this long after its last use.
pub const RESPONSE_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);

pub const KEY_LIFE: Duration = Duration::from_secs(24 * 3600);

/// A state that nothing has gone on from for this long rests.
pub const REST_AFTER: Duration = Duration::from_secs(300);

/// How far spare checkpoints may exceed the RAM budget while they are being written, so that a
/// reply does not wait for them.
pub const SPARE_OVERDRAFT: u64 = 64 << 20;

/// What a disk must keep of the states that have a name.
#[derive(Clone, Copy, Debug)]
pub struct Guarantee {
    /// The highest rank that a full budget may evict.
    pub evicts_up_to: Rank,
    /// The highest that a full file system may. Its shortage may be another program's, and soon over.
    pub yields_up_to: Rank,
}

impl Guarantee {
    pub const ONLY_COPY: Self = Self { evicts_up_to: Rank::Line, yields_up_to: Rank::Turn };
    pub const SECOND_COPY: Self = Self { evicts_up_to: Rank::Saved, yields_up_to: Rank::Saved };

    /// Whether a save has all its files here for as long as it has its name.
    pub fn keeps_saves(self) -> bool {
        self.evicts_up_to < Rank::Saved
    }

    /// Whether an evicted state leaves its text. A cache keeps that of lines, to go on in an outage.
    pub fn keeps_text(self, names: Names) -> bool {
        if self.keeps_saves() { names.any() } else { names.lines > 0 }
    }
}

/// How strongly a state is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Cached = 0,
    Turn = 1,
    Line = 2,
    Saved = 3,
}

/// How many links of each kind point at a state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Names {
    pub saves: i64,
    pub turns: i64,
    pub lines: i64,
}

impl Names {
    pub fn any(self) -> bool {
        self != Self::default()
    }

    pub fn rank(self) -> Rank {
        match self {
            Self { saves: 1.., .. } => Rank::Saved,
            Self { lines: 1.., .. } => Rank::Line,
            Self { turns: 1.., .. } => Rank::Turn,
            _ => Rank::Cached,
        }
    }
}

/// The lowest score goes first, whatever its rank. A state that just one other has continued is
/// superseded, and counts as an hour older: its conversation has moved on.
pub fn score(used: Timestamp, rank: Rank, children: u32) -> i64 {
    let is_superseded = children == 1 && rank < Rank::Line;
    used.before(Duration::from_secs(if is_superseded { 3600 } else { 0 })).0
}

/// The part of the RAM budget that volatile states may fill, which leaves room to write behind.
pub fn volatile_allowance(budget: u64) -> u64 {
    budget / 4 * 3
}

/// The part of the RAM budget that spare checkpoints may fill. A stop may have to write them all.
pub fn spare_allowance(budget: u64) -> u64 {
    (budget / 2).min(2 << 30)
}

/// The part of a budget that only turns' text may take, so that pieces cannot crowd it out.
pub fn text_margin(budget: u64) -> u64 {
    (budget / 32).min(64 << 20)
}

/// The part of the disk budget that is set aside for the index's log and for deleting.
pub fn headroom(budget: u64) -> u64 {
    (budget / 16).clamp(256 << 10, 32 << 20)
}

/// How much more than it must an eviction frees, so that the next write need not evict again.
pub fn slack(budget: u64) -> u64 {
    (budget / 32).min(256 << 20)
}

/// The part of the RAM budget that probes may take from other states.
pub fn probe_allowance(budget: u64) -> u64 {
    (budget / 16).min(64 << 20)
}
