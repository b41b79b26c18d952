//! Configuration is resolved once, from a raw record that never changes.
//!
//! ```text
//! Raw    ->   Settings -> passes  ->  validate       ->      Resolved
//! (as text)   (typed)     (derived)   (all problems at once)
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
mod setting;
pub mod settings;
mod sglang;
mod validate;
mod value;

pub use keys::Keys;
pub use launch::Resolved;
pub use passes::Host;
pub use raw::Raw;
pub use resolved::*;
pub use restored::RestoredEnv;
pub use validate::is_loopback;
pub use value::{Kind, closest, parse_secret, parse_switch};
