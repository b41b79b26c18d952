//! Everything that the server and the worker say to each other.
//!
//! Messages cross a socket. State crosses in a slot's *lane* of shared memory, which belongs to the
//! worker from the start of a call on that slot until its last reply, and to the server otherwise.

mod blob;
mod discover;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod layout;
mod message;

pub use blob::{Blob, Extent};
pub use discover::Sample;
pub use frame::{encode, read_frame, read_frame_async};
pub use layout::Layout;
pub use message::*;
