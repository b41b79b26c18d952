//! What a folder says of itself. It never changes its kind while it holds anything, since files of
//! one kind look like damage, or like deleted ones, to the other.

use super::folder::{Area, Folder};
use crate::domain::{ErrorKind, Result};
use crate::store::format::{Flaw, Header, Identity, preamble};

/// Two copies, because the secret of an encrypted store is nowhere else.
const NAMES: [&str; 2] = ["format", "format.copy"];

impl Folder {
    /// Nothing, for a folder that is still free to become any kind. `shared` is the kind wanted.
    pub fn identity(&self, shared: bool) -> Result<Option<Identity>> {
        let [first, second] = NAMES.map(|name| self.read_identity(name));
        Ok(match (first?.or(second?), self.holds_encrypted_files()?) {
            (Some(found), None) if found.secret_id.is_none() || found.shared != shared => None,
            (Some(found), _) => Some(found),
            (None, None) => None,
            (None, Some(false)) => Some(Identity::new(shared, None, &[])),
            (None, Some(true)) => {
                return Err(ErrorKind::Corrupt.because(
                    "the snapshot folder is encrypted, and both `format` and `format.copy` are \
                     lost; put one back from a backup, or use an empty folder",
                ));
            }
        })
    }

    /// It is written in this build's version before anything else is, so older builds refuse the folder.
    pub fn set_identity(&self, identity: &Identity) -> Result<()> {
        for name in NAMES {
            let file = self.read_to_vec(&self.root().join(name))?.unwrap_or_default();
            let is_like = Identity::from_bytes(&file).is_ok_and(|copy| copy.is_like(identity));
            if !is_like || !file.starts_with(&preamble()) {
                self.replace(name, &[&identity.to_bytes()])?;
            }
        }
        Ok(())
    }

    fn read_identity(&self, name: &str) -> Result<Option<Identity>> {
        let bytes = self.read_to_vec(&self.root().join(name))?.unwrap_or_default();
        match Identity::from_bytes(&bytes) {
            Err(flaw @ Flaw::Version(_)) => Err(flaw.about("the snapshot folder")),
            copy => Ok(copy.ok()),
        }
    }

    /// Judged by the first file that can be read. Nothing, if the folder holds none.
    fn holds_encrypted_files(&self) -> Result<Option<bool>> {
        let mut buffer = Vec::new();
        for area in [Area::Ledgers, Area::Objects] {
            for key in self.keys(area)? {
                let file = self.read(&self.path(area, key?), &mut buffer)?.unwrap_or_default();
                if Header::parse(file).is_ok() {
                    return Ok(Some(Header::is_encrypted(file)));
                }
            }
        }
        Ok(None)
    }
}
