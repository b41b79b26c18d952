//! The calls that name, load, list, move and delete stored states.

mod catalog;
mod repair;
mod restore;
mod save;
mod transfer;

pub use catalog::Snapshots;
pub use restore::RestoreRequest;
pub use save::SaveRequest;
