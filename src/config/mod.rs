//! Configuration is resolved once, from a raw record that never changes.

mod resolved;

pub use resolved::*;
