//! How the engine lays out a slot's state in bytes: which are headers, and which are payload.

mod blob;
mod discover;
mod element;
mod footprint;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod planes;
mod shape;
mod window;

pub use blob::{Blob, Extent};
pub use discover::Sample;
pub use element::Element;
pub use footprint::{BATCH_BYTES, Footprint, SLIDE_TOKENS, SPAN_TOKENS, Size};
pub use planes::{Planes, Rows};
pub use shape::Layout;
pub use window::Window;
