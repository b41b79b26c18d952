//! The file with which a model sees, and that file's identity.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::cache::{Cache, Stat};
use super::gguf::{Gguf, Part, Value, projector_among};
use super::{fingerprint, source};
use crate::domain::Digest;

#[derive(Clone, Debug)]
pub struct ProjectorFile {
    pub path: PathBuf,
    /// Covers the whole file, and so its limits too.
    pub digest: Digest,
    /// As it was when it was hashed.
    stat: Stat,
}

impl ProjectorFile {
    pub(super) fn open(path: &Path, cache: &Cache) -> Result<Self> {
        let Part { path, stat, metadata, .. } = Part::read(&std::path::absolute(path)?)?;
        let sees = metadata.get("clip.has_vision_encoder").and_then(Value::as_switch);
        ensure!(sees == Some(true), "{} is no projector for pictures", path.display());
        let file = [(path.clone(), stat)];
        let digest = cache.remembered("file", &file, || fingerprint::file_from(&path, 0))?;
        Ok(Self { path, digest, stat })
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        ensure!(
            Stat::of(&self.path)? == self.stat
                || fingerprint::file_from(&self.path, 0)? == self.digest,
            "the projector {} has changed since the server started; put the original back, or \
             restart the server to use the new one",
            self.path.display()
        );
        Ok(())
    }
}

/// The projector in the model's folder that is named for it.
pub fn beside(model: &Gguf) -> Option<PathBuf> {
    let path = &model.first().path;
    let names = source::names_in(path.parent()?).ok()?;
    projector_among(&names, path.file_name()?.to_str()?).map(|name| path.with_file_name(name))
}
