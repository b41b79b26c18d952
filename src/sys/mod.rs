//! Safe wrappers around the operating system.

mod random;
mod text;

pub use random::random_bytes;
pub use text::{decode_text, read_text};
