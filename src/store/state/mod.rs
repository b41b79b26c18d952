//! A state while the program works with it: where it is in its life, and who is using it.

mod in_use;
mod life;
mod pinned;

pub use in_use::InUse;
pub use life::Life;
pub use pinned::{Bytes, DirtyPiece, PinnedState, Text};
