//! Everything that the server and the worker say to each other.
//!
//! Messages cross a socket. State crosses in a slot's *lane* of shared memory, which belongs to the
//! worker from the start of a call on that slot until its last reply, and to the server otherwise.

mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod message;

pub use frame::{encode, read_frame, read_frame_async};
pub use message::*;
