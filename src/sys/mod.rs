//! Safe wrappers around the operating system.

mod heap;
mod process;
mod random;
mod shared_memory;
mod text;
mod threads;

pub use heap::{gather, map_large_buffers};
pub use process::{exit_now, trim_heap};
pub use random::random_bytes;
pub use shared_memory::{SharedMemory, Window};
pub use text::{decode_text, read_text};
pub use threads::{gently, in_parallel};
