//! Configuration is resolved once, from a raw record that never changes.
//!
//! ```text
//! settings -> Raw -> View -> passes -> validate -> Resolved
//! (the table) (asked) (parsed) (derived) (all problems at once)
//! ```
//!
//! Only `Raw::gather` and the key readers touch a file; the rest is a function of its arguments.

mod file;
mod keys;
mod launch;
mod passes;
mod raw;
mod resolved;
mod restored;
pub mod settings;
mod sglang;
mod validate;
mod value;
mod view;

pub use keys::Keys;
pub use launch::Resolved;
pub use passes::Host;
pub use raw::Raw;
pub use resolved::*;
pub use restored::RestoredEnv;
pub use validate::is_loopback;
pub use value::{Kind, closest, parse_secret, parse_switch};
