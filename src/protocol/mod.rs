//! Everything that the server and the worker say to each other.
//!
//! Messages cross a socket. State lies in shared memory: a slot's attention rows, and its *lane* for
//! checkpoints. Both belong to the worker while a job runs in that slot, and to the server otherwise.

mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod message;

pub use frame::{encode, read_frame, read_frame_async};
pub use message::*;
