//! Ids of fixed length, one type for each thing that they name. All but one are BLAKE3 hashes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, Result};

macro_rules! digest {
    ($(#[$doc:meta])* $name:ident, $bytes:literal, $field:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(#[serde(with = "serde_bytes")] pub [u8; $bytes]);

        impl From<blake3::Hash> for $name {
            fn from(hash: blake3::Hash) -> Self {
                Self(std::array::from_fn(|i| hash.as_bytes()[i]))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let mut bytes = [0; $bytes];
                hex::decode_to_slice(text, &mut bytes).map_err(|_| {
                    let message = format!("{} must be {} hex digits", $field, 2 * $bytes);
                    ErrorKind::InvalidRequest.because(message)
                })?;
                Ok(Self(bytes))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

digest!(
    /// The hash of anything that has no type of its own: weights, a tokenizer, a salt.
    Digest, 32, "a digest"
);
digest!(
    /// The hash of a piece's bytes. The same tokens computed in another batch shape may differ.
    PieceId, 32, "a piece id"
);
digest!(
    /// Drawn at random for each new state. A turn keeps that of the state which it began with.
    StateId, 16, "a state id"
);
digest!(
    /// The hash of a prompt's first bytes, under one model and salt. A hit is only a hint.
    PrefixKey, 16, "a prefix key"
);
digest!(
    /// The hash of a caller's idempotency key.
    KeyId, 16, "a key id"
);
