//! What a folder or a bucket says of itself. An encrypted store has one random secret, from which
//! its names and file keys derive; the operator's keys only wrap it, so rotating them rewrites
//! nothing else.

use std::path::Path;

use aws_lc_rs::aead::{Aad, Nonce};
use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::envelope::{Secret, cipher};
use super::{Flaw, Key, check_preamble, decode, encode, preamble};
use crate::domain::{Error, ErrorKind, Result};
use crate::sys::{decode_text, random_bytes};

/// Not the preamble, which changes with the version while the secret stays.
const WRAP_LABEL: &str = "snapserve 1 wrapped secret";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// It is a bucket, or a folder that caches one.
    pub shared: bool,
    /// Tells two stores' secrets apart. Absent without encryption.
    pub secret_id: Option<Key>,
    wraps: Vec<Wrap>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wrap {
    key_id: Key,
    nonce: [u8; 12],
    secret: ByteBuf,
}

fn id_of(secret: &Secret) -> Key {
    Key::derive(secret, &[b"snapserve key id"])
}

fn refusal(message: String) -> Error {
    ErrorKind::InvalidRequest.because(message)
}

/// One key a line, in hex or base64; or a single key as 32 raw bytes.
pub fn read_keys(path: &Path) -> Result<Vec<Secret>> {
    let bad = |problem: &dyn std::fmt::Display| {
        refusal(format!(
            "--encryption-key-file {}: {problem}; make a key with `openssl rand -hex 32`",
            path.display()
        ))
    };
    let bytes = std::fs::read(path).map_err(|error| bad(&error))?;
    if let (Ok(key), false) = (Secret::try_from(&bytes[..]), bytes.is_ascii()) {
        return Ok(vec![key]);
    }
    let mut keys = Vec::new();
    for (at, line) in decode_text(&bytes).map_err(|error| bad(&error))?.lines().enumerate() {
        let line = line.trim();
        if !line.is_empty() && !line.starts_with('#') {
            let base64 = || base64::engine::general_purpose::STANDARD.decode(line).ok();
            let key = hex::decode(line).ok().or_else(base64).and_then(|key| key.try_into().ok());
            keys.push(key.ok_or_else(|| {
                bad(&format_args!("line {} is not 32 bytes in hex or base64", at + 1))
            })?);
        }
    }
    if keys.is_empty() { Err(bad(&"it holds no key")) } else { Ok(keys) }
}

impl Identity {
    pub fn new(shared: bool, secret: Option<&Secret>, keys: &[Secret]) -> Self {
        let wrap = |key: &Secret| {
            let (nonce, mut sealed) = (random_bytes(), secret?.to_vec());
            let unique = Nonce::assume_unique_for_key(nonce);
            cipher(key)
                .seal_in_place_append_tag(unique, Aad::from(WRAP_LABEL), &mut sealed)
                .ok()?;
            Some(Wrap { key_id: id_of(key), nonce, secret: sealed.into() })
        };
        Self { shared, secret_id: secret.map(id_of), wraps: keys.iter().filter_map(wrap).collect() }
    }

    /// The secret of an encrypted store, or nothing for a plain one.
    pub fn unlock(&self, keys: &[Secret], place: &str) -> Result<Option<Secret>> {
        let unwrap = |key: &Secret| {
            let wrap = self.wraps.iter().find(|wrap| wrap.key_id == id_of(key))?;
            let (nonce, mut bytes) =
                (Nonce::assume_unique_for_key(wrap.nonce), wrap.secret.to_vec());
            let secret =
                cipher(key).open_in_place(nonce, Aad::from(WRAP_LABEL), &mut bytes).ok()?;
            Secret::try_from(&*secret).ok()
        };
        match (self.secret_id, keys) {
            (None, []) => Ok(None),
            (None, _) => Err(refusal(format!(
                "{place} was made without encryption; drop --encryption-key-file, or start an \
                 empty store with it and import the snapshots there"
            ))),
            (Some(_), []) => Err(refusal(format!(
                "{place} is encrypted; give its key with --encryption-key-file"
            ))),
            (Some(_), _) => keys.iter().find_map(unwrap).map(Some).ok_or_else(|| {
                refusal(format!(
                    "no key in --encryption-key-file opens {place}; add the key that it was last \
                     opened with, on a line of its own"
                ))
            }),
        }
    }

    /// Whether the same keys open both.
    pub fn is_like(&self, other: &Self) -> bool {
        let outline = |it: &Self| {
            (it.shared, it.secret_id, it.wraps.iter().map(|wrap| wrap.key_id).collect::<Vec<_>>())
        };
        outline(self) == outline(other)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = encode(self);
        [&preamble()[..], blake3::hash(&body).as_bytes(), &body].concat()
    }

    pub fn from_bytes(file: &[u8]) -> Result<Self, Flaw> {
        check_preamble(file)?;
        match file[preamble().len()..].split_first_chunk::<32>() {
            Some((hash, body)) if blake3::hash(body) == *hash => decode(body),
            _ => Err(Flaw::Damaged("its checksum does not match")),
        }
    }
}
