//! The exported file: a preamble and a run of checked frames. Each state comes once, followed by
//! those of its pieces that have not come before; then come the names.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use super::{Manifest, StoredSelector, decode_foreign, encode};
use crate::domain::{ConversationId, Error, ErrorKind, Result, StateId, Timestamp};

const MAX_FRAME_BYTES: u32 = 64 << 20;
/// How much is allocated on the file's word alone.
const TRUSTED_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
pub enum Frame {
    #[serde(rename = "begin")]
    Begin(ConversationId),
    /// With whether its pieces follow: a head may have only its text.
    #[serde(rename = "state")]
    State(Box<Manifest>, bool),
    #[serde(rename = "name")]
    Name(Name),
    #[serde(rename = "end")]
    End { head: Option<StateId>, names: u64 },
}

/// The part of a record that its state does not imply.
#[derive(Serialize, Deserialize)]
pub struct Name {
    pub selector: StoredSelector,
    pub state: StateId,
    pub label: Option<String>,
    pub parent: Option<String>,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    /// From version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<String>,
}

pub fn write_frame(to: &mut dyn Write, frame: &Frame) -> Result<()> {
    let bytes = encode(frame);
    let length = u32::try_from(bytes.len()).ok().filter(|&length| length <= MAX_FRAME_BYTES);
    let length = length.ok_or_else(|| {
        ErrorKind::TooLarge.because("a state's text is over 64 MiB, which an export cannot carry")
    })?;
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
