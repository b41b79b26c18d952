//! Models from a hub, kept in the layout that the hub's own clients share.
//!
//! A model that is complete in the cache is used without asking the hub. A restart therefore
//! needs no network, and never swaps the weights under stored conversations.

mod client;
mod download;
mod id;
mod retry;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::client::{Client, Listing};
pub use self::id::ModelId;
use self::id::{Choice, is_plain_path};
use super::cache::{self, Cache};
use super::{convert, gguf};
use crate::config::HubConfig;

pub struct Fetched {
    /// A GGUF file, or a folder of safetensors.
    pub model: PathBuf,
    /// That of a GGUF file, if it is wanted and the repository has one.
    pub projector: Option<PathBuf>,
}

pub fn fetch(
    id: &ModelId,
    wants_projector: bool,
    hub: &HubConfig,
    cache: &Cache,
) -> Result<Fetched> {
    let folder = format!("models--{}", id.repository.replace('/', "--"));
    let repository = Repository {
        id,
        wants_projector,
        dir: hub.cache_dir.join(&folder),
        locks: hub.cache_dir.join(".locks").join(&folder),
    };
    let note = |commit: &str| format!("files {} {commit}", id.repository);

    // Another client may have fetched only some of the files, so it takes the hub's own list to
    // know that nothing is missing.
    let commit = repository.cached_commit();
    let known = commit.as_ref().and_then(|commit| {
        Some(Listing { commit: commit.clone(), files: cache.recall(&note(commit))? })
    });
    if let Some(listing) = known
        && let Ok(model) = repository.assemble(&listing, None)
    {
        return Ok(repository.with_projector(model, &listing, hub));
    }
    let cached = commit.clone().context("it has not been downloaded").and_then(|commit| {
        let files = cache.recall(&note(&commit));
        let files = files.unwrap_or_else(|| files_below(&repository.snapshot(&commit)));
        let listing = Listing { commit, files };
        Ok((repository.assemble(&listing, None)?, listing))
    });
    if hub.offline {
        return cached.map(|(model, listing)| repository.with_projector(model, &listing, hub)).with_context(|| {
            format!(
                "cannot load {} from {} while offline; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE \
                 to download it",
                id.repository,
                hub.cache_dir.display()
            )
        });
    }

    let client = Client::new(hub, id)?;
    // A start that has a model to fall back on does not wait for the hub to recover.
    let listing = match client.list(if cached.is_ok() { 0 } else { retry::RETRIES }) {
        Ok(listing) => listing,
        Err(error) => {
            let Ok((model, listing)) = cached else { return Err(error) };
            tracing::warn!("using the cached model: {error:#}");
            return Ok(repository.with_projector(model, &listing, hub));
        }
    };
    let model = repository.assemble(&listing, Some(&client))?;
    cache.note(&note(&listing.commit), &listing.files);
    if commit.as_ref() != Some(&listing.commit) {
        cache::replace(&repository.reference(), listing.commit.as_bytes())
            .with_context(|| format!("cannot write to {}", repository.dir.display()))?;
    }
    Ok(repository.with_projector(model, &listing, hub))
}

/// One repository's folder in the cache.
struct Repository<'a> {
    id: &'a ModelId,
    wants_projector: bool,
    dir: PathBuf,
    locks: PathBuf,
}

impl Repository<'_> {
    fn reference(&self) -> PathBuf {
        self.dir.join("refs").join(&self.id.revision)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    fn cached_commit(&self) -> Option<String> {
        let named = fs::read_to_string(self.reference()).unwrap_or(self.id.revision.clone());
        Some(named.trim().to_owned()).filter(|commit| client::is_hex(commit, 40))
    }

    /// Makes sure of every file that the model needs. Without a client they must be there already.
    fn assemble(&self, listing: &Listing, client: Option<&Client>) -> Result<PathBuf> {
        let snapshot = self.snapshot(&listing.commit);
        let need = |names: &[String]| {
            names.iter().filter(|name| !snapshot.join(name).is_file()).try_for_each(|name| {
                let client = client.with_context(|| format!("{name} has not been downloaded"))?;
                self.download(client, &listing.commit, name)
                    .with_context(|| format!("cannot download {name} of {}", self.id.repository))
            })
        };
        match self.id.choose(&listing.files)? {
            Choice::Gguf(parts) => {
                need(&parts)?;
                Ok(snapshot.join(&parts[0]))
            }
            Choice::Safetensors(side_files) => {
                need(&side_files)?;
                // Before the weights, so that nobody waits for gigabytes only to be refused.
                let weights = convert::check_folder(&snapshot)
                    .with_context(|| format!("cannot use the model {}", self.id.repository))?;
                need(&weights)?;
                Ok(snapshot)
            }
        }
    }

    /// A model whose projector cannot be had is served without it.
    fn with_projector(&self, model: PathBuf, listing: &Listing, hub: &HubConfig) -> Fetched {
        let name = model.to_str().filter(|_| self.wants_projector && model.is_file());
        let name = name.and_then(|model| gguf::projector_among(&listing.files, model));
        let projector = name.and_then(|name| {
            let path = self.snapshot(&listing.commit).join(name);
            let download = || {
                ensure!(!hub.offline, "the hub is not asked while offline");
                self.download(&Client::new(hub, self.id)?, &listing.commit, name)
            };
            if !path.is_file()
                && let Err(error) = download()
            {
                tracing::warn!(
                    "the model is served without pictures: cannot download {name}: {error:#}"
                );
                return None;
            }
            Some(path)
        });
        Fetched { model, projector }
    }

    fn download(&self, client: &Client, commit: &str, name: &str) -> Result<()> {
        ensure!(is_plain_path(name), "its name is not a plain file name");
        let remote = client.describe(commit, name)?;
        let _lock = cache::lock(&self.locks.join(format!("{}.lock", remote.checksum)))?;
        let blob = self.dir.join("blobs").join(&remote.checksum);
        if !blob.is_file() {
            download::to(&blob, client, &remote)?;
        }
        let link = self.snapshot(commit).join(name);
        cache::make_parent(&link)?;
        let up = "../".repeat(2 + name.matches('/').count());
        if link.is_symlink() && !link.exists() {
            fs::remove_file(&link)?;
        }
        match std::os::unix::fs::symlink(format!("{up}blobs/{}", remote.checksum), &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            linked => linked.with_context(|| format!("cannot create {}", link.display())),
        }
    }
}

fn files_below(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_below(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files.sort();
    files
}
