//! The snapshot agent's control directory. No file in it stays open, so that a clone may find
//! another directory mounted in its place.

mod context;
mod control;

pub use context::stand_by_if_asked;
pub use control::{ControlDir, Verdict};
