//! The bytes at rest. These types are a promise to users, so they are kept apart from the live
//! ones, and are the same on disk and in a bucket.
//!
//! A struct is stored as an array and a variant under its name. So the order of fields, and every
//! name and number given here, is frozen: `tests` spells them out. A change takes a new version.

pub mod archive;
mod codec;
mod collection;
mod envelope;
mod identity;
mod key;
mod ledger;
mod manifest;
mod preamble;
mod receipt;
#[cfg(test)]
mod tests;

pub use codec::{decode, decode_foreign, encode};
pub use collection::{Collection, Phase};
pub use envelope::{HEADER_BYTES, Header, Kind, Secret, Vault};
pub use identity::{Identity, read_keys};
pub use key::{Key, Scope};
pub use ledger::{
    Head, Ledger, Link, Pages, Record, StoredSelector, decode_page, hash_tokens, remember,
};
pub use manifest::Manifest;
pub use preamble::{Flaw, check_preamble, preamble, preamble_of};
pub use receipt::{Marker, Receipt};
