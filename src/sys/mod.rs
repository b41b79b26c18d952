//! Safe wrappers around the operating system.

mod heap;
mod io_uring;
mod printable;
mod process;
mod random;
mod shared_memory;
mod text;
mod threads;

pub use heap::{copy_uncached, gather, map_large_buffers, scratch, touched, trim_heap};
pub use io_uring::hide_io_uring;
pub use printable::printable;
pub use process::exit_now;
pub use random::random_bytes;
pub use shared_memory::{SharedMemory, View};
pub use text::{decode_text, line_at, pasted_character, read_text};
#[cfg(target_arch = "x86_64")]
pub use threads::{CORES, leave_cpu};
pub use threads::{gently, in_parallel, on_cores};
