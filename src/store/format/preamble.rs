//! How every file starts, and what can be wrong with one.

use crate::domain::{Error, ErrorKind};

const MAGIC: &[u8; 8] = b"SNAPSERV";
/// The only one that this build writes. It reads the earlier ones too.
pub const VERSION: u16 = 3;

/// Why stored bytes cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Missing,
    Damaged(&'static str),
    Version(u16),
}

impl Flaw {
    pub fn about(self, what: &str) -> Error {
        let way_out = "send `rebuild: true` to recompute the state, or delete it";
        match self {
            Self::Missing => ErrorKind::Corrupt.because(format!("{what} is missing; {way_out}")),
            Self::Damaged(how) => {
                ErrorKind::Corrupt.because(format!("{what} is damaged ({how}); {way_out}"))
            }
            Self::Version(found) => ErrorKind::Incompatible.because(format!(
                "{what} has `format_version` {found} and this build reads up to {VERSION}; \
                 use the newer snapserve that wrote it"
            )),
        }
    }
}

/// The version is repeated, inverted, to tell damage from a newer format.
pub fn preamble() -> [u8; 12] {
    let mut bytes = [0; 12];
    bytes[..8].copy_from_slice(MAGIC);
    bytes[8..10].copy_from_slice(&VERSION.to_le_bytes());
    bytes[10..].copy_from_slice(&(!VERSION).to_le_bytes());
    bytes
}

/// Gives the version.
pub fn check_preamble(file: &[u8]) -> Result<u16, Flaw> {
    let Some(&[a, b, c, d]) = file.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk()) else {
        return Err(Flaw::Damaged("it does not start with snapserve's magic number"));
    };
    match u16::from_le_bytes([a, b]) {
        version if version != !u16::from_le_bytes([c, d]) => Err(Flaw::Damaged("bad version")),
        version @ 1..=VERSION => Ok(version),
        version => Err(Flaw::Version(version)),
    }
}
