//! States at rest, in RAM, on disk and in a bucket. A save that answered survives a crash or a
//! power cut, and no byte leaves without passing its check.
//!
//! Each owner calls only those to its right; `docs/architecture.md` says what each holds:
//!
//! ```text
//! TenantStore -> Source (Standalone or Replica) -> Conversations -> Cache -> Disk
//! ```
//!
//! Every call blocks. Locks nest in this order: the disk's gate, a conversation, claims on keys,
//! the evictor, the collector, and then leaves such as the index and the RAM tier.

mod cache;
mod conversations;
mod disk;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod locks;
mod open;
mod policy;
mod replica;
mod source;
mod standalone;
mod state;
mod tenant;
#[cfg(test)]
mod tests;
#[cfg(fuzzing)]
mod tests {
    pub mod support;
}
mod upkeep;

pub use cache::WritePolicy;
pub use format::read_keys;
pub use open::Store;
pub use policy::naming::{SaveAs, TurnEnd};
pub use state::PinnedState;
pub use tenant::{
    Attempt, Claim, ConversationSummary, Damaged, Deleted, Listing, Session, SessionState,
    SessionSummary, TenantStore, Turn, Verified, key_reused,
};
