//! The memory that a model's state takes. Pure.

use serde::{Deserialize, Serialize};

use super::Window;

/// Spans end on multiples of this, so that a shared beginning is the same pieces in every state.
pub const SPAN_TOKENS: u32 = 128;
/// Pieces leave a slot in batches, each of which ends with the piece that brings it to this size.
pub const BATCH_BYTES: u64 = 64 << 20;
/// A sliding window's cache gives back the rows behind it in steps of this many, and one step late.
pub const SLIDE_TOKENS: u32 = 128;
/// Beside the window itself, its cache holds the steps that are not given back yet, and a pass.
const BEYOND_WINDOW: u32 = 2 * SLIDE_TOKENS + 512;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    /// What each token adds to the attention cache.
    pub span_token: u64,
    pub window: Window,
    /// What each token adds to a state that is not understood, all of which is a checkpoint.
    pub checkpoint_token: u64,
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
        self.recurrent + self.checkpoint_token * u64::from(tokens)
    }

    /// How many buffers the server keeps ready for checkpoints. Small ones are not worth it.
    pub fn blanks(&self) -> u64 {
        let is_worth_it = self.checkpoint_token == 0 && self.recurrent >= 1 << 20;
        if is_worth_it { (2 * BATCH_BYTES / self.recurrent).min(4) } else { 0 }
    }

    /// What a state takes to keep one more checkpoint, far from the others.
    pub fn checkpoint_with_window(&self, tokens: u32) -> u64 {
        self.checkpoint(tokens) + self.window.row_bytes * u64::from(tokens.min(self.window.tokens))
    }

    /// Without the recurrent state, which every slot is taken to have.
    pub fn slot(&self, size: Size) -> u64 {
        // A recurrent state goes back to the end of its prompt, whose window stays meanwhile.
        let windows = if self.recurrent > 0 { 2 } else { 1 };
        let window_rows = size.tokens.min(self.window.tokens * windows + BEYOND_WINDOW);
        (self.span_token + self.checkpoint_token) * u64::from(size.tokens)
            + self.window.row_bytes * u64::from(window_rows)
            + self.checkpoint(size.tokens) * size.checkpoints as u64
    }

    /// The most that is on its way to the store at a time, of a job that began at `from` tokens.
    pub fn pieces(&self, from: u32, size: Size) -> u64 {
        let checkpoint = self.checkpoint(size.tokens);
        let new_tokens = u64::from(size.tokens.saturating_sub(from));
        let all = (self.span_token + self.window.row_bytes) * new_tokens
            + checkpoint * size.checkpoints as u64;
        let span = self.span_token.max(self.window.row_bytes) * u64::from(SPAN_TOKENS);
        all.min(BATCH_BYTES + checkpoint.max(span))
    }
}
