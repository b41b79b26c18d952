//! Opening a store with the right key. A folder never changes its kind while it holds anything,
//! since files of one kind look like damage, or like deleted ones, to the other.

use super::{Area, Folder};
use crate::config::StoreConfig;
use crate::domain::{ErrorKind, Result};
use crate::store::format::{Flaw, Header, Identity, Vault, read_keys};
use crate::store::remote::Remote;
use crate::sys::random_bytes;

/// Two copies, because the secret of an encrypted store is nowhere else.
const NAMES: [&str; 2] = ["format", "format.copy"];
const FOLDER: &str = "the snapshot folder";

pub fn open_vault(config: &StoreConfig, folder: &Folder, remote: Option<&Remote>) -> Result<Vault> {
    let keys = config.encryption_key_file.as_deref().map(read_keys).transpose()?;
    let (keys, shared) = (keys.unwrap_or_default(), remote.is_some());
    let mut copies = Vec::new();
    for name in NAMES {
        let mut bytes = Vec::new();
        folder.read(&folder.root().join(name), &mut bytes)?;
        copies.push(match Identity::from_bytes(&bytes) {
            Err(flaw @ Flaw::Version(_)) => return Err(flaw.about(FOLDER)),
            copy => copy.ok(),
        });
    }
    let local = match (copies.iter().flatten().next().cloned(), holds_encrypted_files(folder)?) {
        (Some(local), None) if local.secret_id.is_none() || local.shared != shared => None,
        (Some(local), _) => Some(local),
        (None, None) => None,
        (None, Some(false)) => Some(Identity::new(shared, None, &[])),
        (None, Some(true)) => {
            return Err(ErrorKind::Corrupt.because(
                "the snapshot folder is encrypted, and both `format` and `format.copy` are lost; \
                 put one back from a backup, or use an empty folder",
            ));
        }
    };
    if local.as_ref().is_some_and(|local| local.shared != shared) {
        return Err(ErrorKind::InvalidRequest.because(match shared {
            true => {
                "the snapshot folder holds snapshots that are in no bucket; export them, give \
                     --snapshot-remote an empty --snapshot-dir, and import them there"
            }
            false => {
                "the snapshot folder is the cache of a bucket; give --snapshot-remote, \
                      or another --snapshot-dir"
            }
        }));
    }

    let fresh = Some(random_bytes()).filter(|_| !keys.is_empty());
    let secret = match (&local, remote) {
        (None, None) => fresh,
        (None, Some(_)) if keys.is_empty() => None,
        (None, Some(remote)) => remote
            .identity(&Identity::new(true, fresh.as_ref(), &keys))?
            .0
            .unlock(&keys, "the bucket")?,
        (Some(local), None) => local.unlock(&keys, FOLDER)?,
        // The keys may have been rotated while this replica was away.
        (Some(local), Some(remote)) => local.unlock(&keys, FOLDER).or_else(|error| {
            let there = remote.identity(local).ok().filter(|it| it.0.secret_id == local.secret_id);
            there.and_then(|(there, _)| there.unlock(&keys, "the bucket").ok()).ok_or(error)
        })?,
    };
    let identity = Identity::new(shared, secret.as_ref(), &keys);
    if let Some(remote) = remote {
        remote.join(identity.clone())?;
    }
    for (name, copy) in NAMES.into_iter().zip(copies) {
        if copy.is_none_or(|copy| !copy.is_like(&identity)) {
            folder.replace(name, &[&identity.to_bytes()])?;
        }
    }
    Ok(Vault::new(secret))
}

/// Judged by the first file that can be read. Nothing, if the folder holds none.
fn holds_encrypted_files(folder: &Folder) -> Result<Option<bool>> {
    let mut file = Vec::new();
    for area in [Area::Ledgers, Area::Objects] {
        for key in folder.keys(area)? {
            let length = folder.read(&folder.path(area, key?), &mut file)?.unwrap_or(0);
            if Header::parse(&file[..length]).is_ok() {
                return Ok(Some(Header::is_encrypted(&file)));
            }
        }
    }
    Ok(None)
}
