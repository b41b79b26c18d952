//! The bytes at rest. These types are a promise to users, so they are kept apart from the live
//! ones, and are the same on disk and in a bucket.

mod envelope;
mod identity;
mod key;
mod ledger;
mod manifest;

pub use envelope::{Flaw, HEADER_BYTES, Header, Kind, Vault, check_preamble, preamble};
pub use identity::{Identity, read_keys};
pub use key::{Key, Scope};
pub use ledger::{Head, Ledger, Pages, Record, Role, Slot, remember};
pub use manifest::Manifest;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("stored types are plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Flaw> {
    rmp_serde::from_slice(bytes).map_err(|_| Flaw::Damaged("its contents do not parse"))
}
