//! Reuse of computed state: finding the best for a prompt, reading it, and cutting a new one.

mod capture;
mod copying;
mod keys;
mod matching;
mod resume;
mod search;
mod shortlist;
pub mod spacing;

pub use capture::{Capture, Cut, EarlyCut};
pub use copying::Destination;
pub use keys::{encoding_key, keys};
#[cfg(test)]
pub use matching::tests::state as test_state;
pub use matching::{Fit, fit, shared_length};
pub use resume::{Filled, Resumer};
pub use search::{Candidate, Search};
pub use shortlist::{Base, Resumption, Shortlist};
