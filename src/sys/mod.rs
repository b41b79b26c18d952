//! Safe wrappers around the operating system.

mod random;

pub use random::random_bytes;
