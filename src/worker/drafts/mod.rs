//! Guesses a reply's next tokens, so that one pass can check several. A guess decides only which
//! logits are computed early: every token is still sampled from its own, by the reply's own writer.
//!
//! `drafter` says what may come and how likely it is, and `pace` how much of that is worth a pass.

mod corpus;
mod drafter;
mod pace;
#[cfg(test)]
mod tests;

pub use drafter::{Draft, Drafter};
pub use pace::{Load, Pace};
