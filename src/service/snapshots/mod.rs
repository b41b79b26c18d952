//! The calls that name, load, list, move and delete stored states.

mod catalog;
mod deletes;
mod open;
mod read;
mod repair;
mod restore;
mod save;
mod transfer;

pub use catalog::Snapshots;
pub use open::{OpenConversation, Skips};
pub use read::StoredResponse;
pub use restore::RestoreRequest;
pub use save::SaveRequest;
