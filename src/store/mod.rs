//! States at rest, in RAM, on disk and in a bucket. A save that answered survives a crash or a
//! power cut, and no byte leaves without passing its check.
//!
//! Each part calls only those to its right:
//!
//! ```text
//! TenantStore -> Source (Standalone or Replica) -> Conversations -> Cache -> Disk
//! ```
//!
//! Every call blocks. Locks nest in this order: the disk's gate, a conversation, claims on keys,
//! the evictor, the collector, and then leaves such as the index and the RAM tier.

mod cache;
mod conversations;
mod deleting;
mod disk;
mod eviction;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod ledger;
mod locks;
mod open;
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
mod tree;
mod upkeep;

pub use cache::{HeldPieces, WritePolicy};
pub use conversations::Arrival;
pub use format::read_keys;
pub use open::Store;
pub use state::PinnedState;
pub use tenant::{
    Attempt, Claim, Contents, ConversationSummary, Damaged, Deleted, DeletedTurn, Fork, ForkTo,
    Imported, ListOrder, Listing, NameFilter, NewTurn, PendingTurn, Redaction, Saved, SessionState,
    SessionSummary, Shield, TenantStore, Tip, ToSave, Verified, key_reused,
};
pub use tree::{Advance, SaveAs, TurnEnd};
