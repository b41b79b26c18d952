//! Every stored thing is known by a keyed hash that includes its tenant. So no caller's name
//! becomes a path, and two tenants never meet in any tier, even with equal bytes.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::owner::spell;
use crate::domain::{Owner, PieceId, PrefixKey, StateId};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Key(#[serde(with = "serde_bytes")] pub [u8; 16]);

impl Key {
    pub(super) fn derive(secret: &[u8; 32], parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(secret);
        for part in parts {
            hasher.update(part);
        }
        let hash = hasher.finalize();
        Self(std::array::from_fn(|i| hash.as_bytes()[i]))
    }

    pub fn parse(name: &str) -> Option<Self> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(name, &mut bytes).ok().map(|()| Self(bytes))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One tenant's way from ids to keys.
#[derive(Clone, Copy)]
pub struct Scope {
    pub tenant: Key,
    pub(super) secret: [u8; 32],
}

impl Scope {
    fn key(&self, purpose: u8, id: &[u8]) -> Key {
        Key::derive(&self.secret, &[&[purpose], &self.tenant.0, id])
    }

    pub fn piece(&self, id: PieceId) -> Key {
        self.key(b'p', &id.0)
    }

    pub fn state(&self, id: StateId) -> Key {
        self.key(b's', &id.0)
    }

    pub fn chunk(&self, bytes: &[u8]) -> Key {
        self.key(b't', bytes)
    }

    pub fn prefix(&self, prefix: PrefixKey) -> Key {
        self.key(b'k', &prefix.0)
    }

    pub fn owner(&self, owner: &Owner) -> Key {
        self.key(b'c', spell(owner).as_bytes())
    }

    /// A page belongs to one conversation, even if another has the same turns.
    pub fn page(&self, conversation: Key, bytes: &[u8]) -> Key {
        Key::derive(&self.secret, &[b"g", &conversation.0, bytes])
    }

    /// Hides a state's id in the index, and shows it again: the operation is its own inverse.
    pub fn mask(&self, state: Key, id: [u8; 16]) -> [u8; 16] {
        let pad = self.key(b'm', &state.0);
        std::array::from_fn(|i| id[i] ^ pad.0[i])
    }
}
