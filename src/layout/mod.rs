//! How the engine lays out a slot's state in bytes: which are headers, and which are payload.

mod blob;
mod discover;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod shape;

pub use blob::{Blob, Extent};
pub use discover::Sample;
pub use shape::Layout;
