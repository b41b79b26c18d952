//! The memory that a model's state takes. Pure.

use serde::{Deserialize, Serialize};

/// A sliding window's cache gives back the rows behind it in steps of this many.
pub const SLIDE_TOKENS: u32 = 256;
/// Beside the window itself, its cache holds the step that is not given back yet, and a pass.
const BEYOND_WINDOW: u32 = 3 * SLIDE_TOKENS;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    /// What each token adds to the attention cache.
    pub span_token: u64,
    /// What each token adds to a checkpoint, up to `window` tokens.
    pub checkpoint_token: u64,
    pub window: u32,
    /// The rest of a checkpoint.
    pub recurrent: u64,
}

/// How much of a slot is in use: rows of its cache, and checkpoints in its lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub tokens: u32,
    pub checkpoints: usize,
}

impl Size {
    pub fn max(self, other: Self) -> Self {
        let checkpoints = self.checkpoints.max(other.checkpoints);
        Self { tokens: self.tokens.max(other.tokens), checkpoints }
    }
}

impl Footprint {
    pub fn checkpoint(&self, tokens: u32) -> u64 {
        self.recurrent + self.checkpoint_token * u64::from(tokens.min(self.window))
    }

    /// Without the recurrent state, which every slot is taken to have.
    pub fn slot(&self, size: Size) -> u64 {
        let window = size.tokens.min(self.window.saturating_add(BEYOND_WINDOW));
        self.checkpoint_token * u64::from(window) + self.pieces(0, size)
    }

    /// What is copied out for the store, of a job that began at `from` tokens.
    pub fn pieces(&self, from: u32, size: Size) -> u64 {
        self.span_token * u64::from(size.tokens.saturating_sub(from))
            + self.checkpoint(size.tokens) * size.checkpoints as u64
    }
}
