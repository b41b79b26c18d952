//! The disk tier. Objects are synced before the ledger that names them is renamed into place, and
//! the index follows; so after any crash the ledgers tell the truth and the index can catch up.

mod ballast;
mod collect;
mod commit;
mod evict;
mod files;
mod folder;
mod identity;
mod marks;
mod read;
mod recover;
mod room;

pub use commit::{Commit, Purpose};
pub use files::{Files, RealFiles, private};
pub use folder::{Area, Folder, failed};
pub use identity::open_vault;
pub use marks::Marks;
