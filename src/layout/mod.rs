//! How the engine lays out a slot's state in bytes: which are headers, and which are payload.

mod blob;
mod discover;
mod element;
mod footprint;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod planes;
mod shape;

pub use blob::Extent;
pub use discover::Sample;
pub use element::Element;
pub use footprint::{Footprint, SLIDE_TOKENS, Size};
pub use planes::{Planes, Rows};
pub use shape::Layout;
