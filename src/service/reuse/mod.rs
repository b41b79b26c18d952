//! Reuse of computed state: finding the best for a prompt, reading it, and cutting a new one.

mod capture;
mod keys;
mod matching;
mod resume;
mod search;

pub use capture::{Capture, Cut};
pub use keys::keys;
pub use matching::shared_length;
#[cfg(test)]
pub use matching::tests::state as test_state;
pub use resume::{Base, Resumer, Resumption};
pub use search::{Candidate, Search};
