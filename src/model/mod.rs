//! From `--model-path` to a GGUF file that the engine can load, and that file's identity.
//!
//! A model is known by its contents alone: no path, name or time enters a digest or a converted
//! file. Every cache entry appears whole or not at all, so servers may share the caches.

mod cache;
mod convert;
mod fingerprint;
#[cfg(any(test, fuzzing))]
pub mod fuzz {
    pub use super::convert::fuzz as safetensors;
    pub use super::gguf::fuzz as gguf;
}
mod generation;
mod gguf;
mod hub;
mod note;
mod pooling;
mod progress;
mod projector;
mod source;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::cache::{Cache, Stat};
use self::fingerprint::Digests;
pub use self::generation::GenerationConfig;
use self::gguf::Gguf;
use self::hub::Fetched;
pub use self::note::Note;
use self::projector::ProjectorFile;
use self::source::Source;
use crate::config::{ModelConfig, ProjectorChoice, SamplingDefaults};
use crate::domain::{self, Digest, Pooling, Token};

/// What a tokenizer puts around a text that is no chat.
#[derive(Clone, Debug)]
pub struct AddedTokens {
    pub before: Vec<Token>,
    pub after: Vec<Token>,
}

#[derive(Clone, Debug)]
pub struct ModelFile {
    /// A GGUF file, or the first part of a split one.
    pub path: PathBuf,
    /// Covers the tensors and the settings that give them meaning.
    pub weights: Digest,
    /// Covers what decides token ids.
    pub tokenizer: Digest,
    pub projector: Option<ProjectorFile>,
    pub model_type: String,
    pub architectures: Vec<String>,
    /// The defaults in force, which `--sampling-defaults` chooses.
    pub generation: GenerationConfig,
    /// Absent where the GGUF file says it.
    pub added_tokens: Option<AddedTokens>,
    /// An error for a model whose embeddings cannot be made here.
    pub pooling: domain::Result<Pooling>,
    /// Each part, as it was when it was hashed.
    parts: Vec<(PathBuf, Stat)>,
}

/// Downloads, converts and hashes the model, each only if no earlier start has.
pub async fn prepare(config: &ModelConfig) -> Result<ModelFile> {
    // A thread of its own, because a runtime that shuts down waits for its blocking pool, and a
    // signal must be able to end a long download.
    let config = config.clone();
    let (done, outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new()
        .name("model".into())
        .spawn(move || drop(done.send(prepare_blocking(&config))))?;
    let outcome = outcome.await;
    let _ = thread.join();
    outcome.context("preparing the model stopped unexpectedly")?
}

fn prepare_blocking(config: &ModelConfig) -> Result<ModelFile> {
    let cache = Cache::new(&config.cache_dir);
    let (local, from_hub) = match Source::locate(&config.path)? {
        Source::Local(path) => (path, None),
        Source::Hub(id) => {
            let wants_projector = config.projector == ProjectorChoice::Find;
            let Fetched { model, projector } =
                hub::fetch(&id, wants_projector, &config.hub, &cache)?;
            (model, Some(projector))
        }
    };
    let converted = local.is_dir().then(|| convert::cached(&local, &cache)).transpose();
    let converted = converted.with_context(|| format!("cannot use the model {}", config.path))?;
    let model =
        Gguf::open(&std::path::absolute(converted.as_ref().map_or(&local, |it| &it.path))?)?;
    let generation = match (config.sampling_defaults, &converted) {
        (SamplingDefaults::Openai, _) => GenerationConfig::default(),
        (SamplingDefaults::Model, Some(_)) => convert::generation_config(&local)?,
        (SamplingDefaults::Model, None) => GenerationConfig::from_gguf(&model.first().metadata),
    };
    let added_tokens =
        converted.as_ref().map(|_| convert::added_tokens(&local)).transpose()?.flatten();
    let pooling = match converted {
        Some(_) => pooling::of_folder(&local),
        None => pooling::of_gguf(&model),
    };
    let projector = match &config.projector {
        ProjectorChoice::Without => None,
        ProjectorChoice::File(path) => {
            Some(ProjectorFile::open(path, &cache).context("cannot use --mmproj")?)
        }
        ProjectorChoice::Find => {
            let found = match &converted {
                Some(converted) => converted.projector.clone(),
                None => from_hub.unwrap_or_else(|| projector::beside(&model)),
            };
            let warn =
                |error: &_| tracing::warn!("the model is served without pictures: {error:#}");
            found.and_then(|path| ProjectorFile::open(&path, &cache).inspect_err(warn).ok())
        }
    };
    let (model_type, architectures) = match converted {
        Some(converted) => (converted.model_type, converted.architectures),
        None => (model.architecture.clone(), vec![model.architecture.clone()]),
    };
    let parts = model.stats();
    let Digests { weights, tokenizer } =
        cache.remembered("gguf", &parts, || Digests::of(&model))?;
    let path = model.first().path.clone();
    tracing::info!(file = ?path, "using the model");
    generation.log();
    Ok(ModelFile {
        path,
        weights,
        tokenizer,
        projector,
        model_type,
        architectures,
        generation,
        added_tokens,
        pooling,
        parts,
    })
}

impl ModelFile {
    /// Fails if loading the file again would give another model than the one that was hashed.
    pub fn check_unchanged(&self) -> Result<()> {
        self.projector.iter().try_for_each(ProjectorFile::check_unchanged)?;
        if self.parts.iter().all(|(path, stat)| Stat::of(path).is_ok_and(|now| now == *stat)) {
            return Ok(());
        }
        let now = Digests::of(&Gguf::open(&self.path)?)?;
        ensure!(
            (now.weights, now.tokenizer) == (self.weights, self.tokenizer),
            "the model file {} has changed since the server started; put the original back, or \
             restart the server to use the new one",
            self.path.display()
        );
        Ok(())
    }
}
