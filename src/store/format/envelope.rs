//! The frame around every stored file. Its check covers the header too, so a file that was cut,
//! changed or put under another name never opens.
//!
//! ```text
//! 0-7    SNAPSERV
//! 8-11   the version, then its complement, which tells damage from a newer format
//! 12-19  the kind; 1 if encrypted; zeros
//! 20-51  the tenant's key, then the file's key
//! 52-59  the file's length, little-endian
//! 60-71  nonce
//! 72-87  XXH3-128 of the payload, seeded by the header; or the AES-GCM tag over both
//! ```
//!
//! The payload of a piece or a chunk is raw bytes, and any other is MessagePack.

use std::borrow::Cow;
use std::ops::Range;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use twox_hash::{XxHash3_64, XxHash3_128};

use super::preamble::{Flaw, check_preamble, preamble};
use super::{Key, Scope, StoredLedger, encode};
use crate::domain::Tenant;
use crate::sys::random_bytes;

pub type Secret = [u8; 32];

pub const HEADER_BYTES: usize = 88;
const KIND: usize = 12;
const ENCRYPTED: usize = 13;
const TENANT: Range<usize> = 20..36;
const KEY: Range<usize> = 36..52;
const LENGTH: Range<usize> = 52..60;
const NONCE: Range<usize> = 60..72;
/// XXH3-128 of all else, or the AES-GCM tag.
const CHECK: Range<usize> = 72..88;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Piece = 1,
    Chunk = 2,
    State = 3,
    Page = 4,
    Ledger = 5,
    Collection = 6,
}

/// What a file says of itself, before any check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub tenant: Key,
    pub key: Key,
}

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self, Flaw> {
        check_preamble(file)?;
        let header = file.get(..HEADER_BYTES).ok_or(Flaw::Damaged("it is cut short"))?;
        let kinds =
            [Kind::Piece, Kind::Chunk, Kind::State, Kind::Page, Kind::Ledger, Kind::Collection];
        let kind = kinds.into_iter().find(|&kind| kind as u8 == header[KIND]);
        let key = |at: Range<usize>| Key(std::array::from_fn(|i| header[at.start + i]));
        Ok(Self {
            kind: kind.ok_or(Flaw::Damaged("bad kind"))?,
            tenant: key(TENANT),
            key: key(KEY),
        })
    }

    pub fn is_encrypted(header: &[u8]) -> bool {
        header[ENCRYPTED] != 0
    }

    /// The length that a file with this header, which has parsed, ought to have.
    pub fn file_bytes(header: &[u8]) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| header[LENGTH.start + i]))
    }
}

/// A file's bytes, in two parts so that a large body is not copied.
pub struct Sealed<'a> {
    pub header: [u8; HEADER_BYTES],
    pub body: Cow<'a, [u8]>,
}

impl Sealed<'_> {
    pub fn parts(&self) -> [&[u8]; 2] {
        [&self.header, &self.body]
    }
}

/// Names things and seals them.
pub struct Vault {
    naming: Secret,
    sealing: Option<Secret>,
}

pub(super) fn cipher(key: &Secret) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has 32 bytes"))
}

impl Vault {
    /// Without a secret, files are checked but not encrypted.
    pub fn new(secret: Option<Secret>) -> Self {
        let derive = |purpose| secret.map(|secret| blake3::derive_key(purpose, &secret));
        Self {
            naming: derive("snapserve 1 file names").unwrap_or_default(),
            sealing: derive("snapserve 1 file keys"),
        }
    }

    pub fn encrypts(&self) -> bool {
        self.sealing.is_some()
    }

    /// Each name has a key of its own, so random nonces stay far from their limit.
    fn cipher(&self, key: Key) -> Option<LessSafeKey> {
        self.sealing.map(|secret| cipher(blake3::keyed_hash(&secret, &key.0).as_bytes()))
    }

    pub fn scope(&self, tenant: &Tenant) -> Scope {
        self.scope_of(Key::derive(&self.naming, &[b"T", tenant.as_str().as_bytes()]))
    }

    pub fn scope_of(&self, tenant: Key) -> Scope {
        Scope { tenant, secret: self.naming }
    }

    pub fn seal_ledger(&self, scope: &Scope, ledger: &StoredLedger) -> Vec<u8> {
        let key = scope.owner(&ledger.owner.0);
        let header = Header { kind: Kind::Ledger, tenant: scope.tenant, key };
        self.seal(header, &encode(ledger)).parts().concat()
    }

    pub fn seal<'a>(&self, about: Header, payload: &'a [u8]) -> Sealed<'a> {
        let mut header = [0; HEADER_BYTES];
        header[..KIND].copy_from_slice(&preamble());
        header[KIND] = about.kind as u8;
        header[TENANT].copy_from_slice(&about.tenant.0);
        header[KEY].copy_from_slice(&about.key.0);
        header[LENGTH].copy_from_slice(&((HEADER_BYTES + payload.len()) as u64).to_le_bytes());
        let Some(cipher) = self.cipher(about.key) else {
            let check = checksum(&header, payload);
            header[CHECK].copy_from_slice(&check);
            return Sealed { header, body: Cow::Borrowed(payload) };
        };
        header[ENCRYPTED] = 1;
        header[NONCE].copy_from_slice(&random_bytes::<12>());
        let (mut body, covered) = (payload.to_vec(), Aad::from(&header[..CHECK.start]));
        let tag = cipher.seal_in_place_separate_tag(nonce(&header), covered, &mut body);
        header[CHECK].copy_from_slice(tag.expect("a file is within AES-GCM's limit").as_ref());
        Sealed { header, body: Cow::Owned(body) }
    }

    /// The header and payload of the file that was stored as `key`. It is decrypted in place.
    pub fn open<'a>(&self, key: Key, file: &'a mut [u8]) -> Result<(Header, &'a [u8]), Flaw> {
        let about = Header::parse(file)?;
        let (header, body) = file.split_at_mut(HEADER_BYTES);
        if about.key != key {
            return Err(Flaw::Damaged("it holds another file's contents"));
        }
        let sound = match self.cipher(key) {
            None => checksum(header, body) == header[CHECK],
            Some(cipher) => {
                let covered = Aad::from(&header[..CHECK.start]);
                cipher
                    .open_in_place_separate_tag(nonce(header), covered, &header[CHECK], body)
                    .is_ok()
            }
        };
        if !sound {
            return Err(Flaw::Damaged("its checksum does not match"));
        }
        Ok((about, body))
    }
}

fn nonce(header: &[u8]) -> Nonce {
    Nonce::assume_unique_for_key(std::array::from_fn(|i| header[NONCE.start + i]))
}

fn checksum(header: &[u8], body: &[u8]) -> [u8; 16] {
    XxHash3_128::oneshot_with_seed(XxHash3_64::oneshot(&header[..CHECK.start]), body).to_le_bytes()
}
