//! The calls that name, load, list, move and delete stored states.

mod catalog;
mod restore;
mod save;

pub use catalog::Snapshots;
pub use restore::RestoreRequest;
pub use save::SaveRequest;
