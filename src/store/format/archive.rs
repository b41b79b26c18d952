//! The exported file: a preamble and a run of checked frames. Each turn comes after its state, and
//! a state after its new chunks and before its new pieces.
//!
//! A frame is a 32-bit length, a MessagePack body and its BLAKE3 hash. The first has the
//! conversation's name, and the last its head.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Manifest, Scope, StoredTurn, Vault, decode_foreign, encode, former};
use crate::domain::{ConversationId, Error, ErrorKind, Result, StateId, Tenant};

const MAX_FRAME_BYTES: u32 = 64 << 20;
/// How much is allocated on the file's word alone.
const TRUSTED_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
pub enum Frame {
    #[serde(rename = "begin")]
    Begin(ConversationId),
    /// What makes it one of OpenAI's conversations.
    #[serde(rename = "document")]
    Document(ByteBuf),
    #[serde(rename = "chunk")]
    Chunk(ByteBuf),
    /// With whether its pieces follow.
    #[serde(rename = "state")]
    State(Box<Manifest>, bool),
    #[serde(rename = "turn")]
    Turn(Box<StoredTurn>),
    /// Versions 1 and 2 have these in place of turns, after all the states.
    #[serde(rename = "name", skip_serializing)]
    Name(former::Name),
    /// With how many turns, or names, there were.
    #[serde(rename = "end")]
    End { head: Option<StateId>, count: u64 },
}

/// Gives the keys of an export's chunks, which are the same from any store.
pub fn scope() -> Scope {
    Vault::new(None).scope(&Tenant::default())
}

pub fn write_frame(to: &mut dyn Write, frame: &Frame) -> Result<()> {
    let bytes = encode(frame);
    let length = u32::try_from(bytes.len()).ok().filter(|&length| length <= MAX_FRAME_BYTES);
    let length = length.ok_or_else(Error::internal)?;
    let parts: [&[u8]; 3] =
        [&length.to_le_bytes(), &bytes, &<[u8; 32]>::from(blake3::hash(&bytes))];
    parts.into_iter().try_for_each(|part| to.write_all(part)).map_err(unwritable)
}

pub fn read_frame(from: &mut dyn Read) -> Result<Frame> {
    let mut length = [0; 4];
    from.read_exact(&mut length).map_err(unreadable)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_FRAME_BYTES {
        return Err(invalid("a frame is too large"));
    }
    let bytes = read_bytes(from, length.into())?;
    if blake3::hash(&bytes) != read_bytes(from, 32)?[..] {
        return Err(invalid("a frame does not match its hash"));
    }
    decode_foreign(&bytes).map_err(|_| invalid("a frame does not parse"))
}

/// Memory grows with the bytes that arrive, not with the length that the file claims.
pub fn read_bytes(from: &mut dyn Read, length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length.min(TRUSTED_BYTES) as usize);
    if (from.take(length).read_to_end(&mut bytes).map_err(unreadable)? as u64) < length {
        return Err(unreadable(io::ErrorKind::UnexpectedEof.into()));
    }
    Ok(bytes)
}

pub fn invalid(problem: &str) -> Error {
    ErrorKind::InvalidRequest
        .because(format!("the imported file is not a sound export: {problem}; export it again"))
}

pub fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid("it is cut short"),
        _ => invalid(&format!("it could not be read ({error})")),
    }
}

pub fn unwritable(error: io::Error) -> Error {
    ErrorKind::Unavailable.because(format!("the export could not be sent: {error}; ask again"))
}
