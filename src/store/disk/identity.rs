//! The file that says what a folder holds.

use super::Folder;
use crate::domain::Result;
use crate::store::format::{Flaw, Vault, check_preamble, preamble};

const NAME: &str = "format";

pub fn open_vault(folder: &Folder) -> Result<Vault> {
    let mut bytes = Vec::new();
    folder.read(&folder.root().join(NAME), &mut bytes)?;
    match check_preamble(&bytes) {
        Ok(()) => {}
        Err(flaw @ Flaw::Version(_)) => return Err(flaw.about("the snapshot folder")),
        Err(_) => folder.replace(NAME, &[&preamble()])?,
    }
    Ok(Vault::plain())
}
