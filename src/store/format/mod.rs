//! The bytes at rest. These types are a promise to users, so they are kept apart from the live
//! ones, and are the same on disk and in a bucket.
//!
//! A struct is stored as an array and a variant under its name. So the order of fields, and every
//! name and number given here, is frozen: `tests` spells them out. A change takes a new version.

pub mod archive;
mod codec;
mod collection;
mod envelope;
pub mod former;
mod identity;
mod key;
mod ledger;
mod manifest;
mod owner;
mod pictures;
mod preamble;
mod receipt;
mod stream;
#[cfg(test)]
mod tests;

pub use codec::{decode, decode_foreign, encode};
pub use collection::{Collection, Phase};
pub use envelope::{HEADER_BYTES, Header, Kind, Secret, Vault};
pub use identity::{Identity, read_keys};
pub use key::{Key, Scope};
pub use ledger::{
    Head, Link, StoredLedger, StoredName, StoredSharing, StoredTurn, StoredUnsent, Summary,
    decode_page,
};
pub use manifest::{Manifest, TextFiles};
pub use owner::{StoredOwner, StoredSelector};
pub use preamble::{Flaw, VERSION, check_preamble, preamble};
pub use receipt::{Marker, Receipt};
pub use stream::ReadText;
