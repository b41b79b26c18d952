//! Remembers what was measured of a running model, until anything that could change it has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ModelFile;
use super::cache::Cache;
use crate::config::EngineConfig;

/// The engine reads variables that start so.
const ENGINE_VARIABLES: [&str; 2] = ["GGML_", "LLAMA_"];

pub struct Note {
    cache: Cache,
    key: String,
}

impl Note {
    /// A note for these weights, this build, these devices and the settings that choose kernels.
    pub fn about_running(
        file: &ModelFile,
        topic: &str,
        engine: &EngineConfig,
        cache_dir: &Path,
    ) -> Self {
        let EngineConfig { threads, offload, cache_type, memory_saver, .. } = engine;
        let placement = offload.as_ref().map(|it| (&it.gpus, it.layers, &it.moved));
        let settings = (threads, placement, cache_type, memory_saver);
        let binary = fs::metadata("/proc/self/exe").map(|file| (file.size(), file.mtime())).ok();
        let build = (env!("CARGO_PKG_VERSION"), binary);
        let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let features =
            cpu.lines().find(|line| line.starts_with("flags") || line.starts_with("Features"));
        let mut variables = Vec::from_iter(std::env::vars_os().filter(|(name, _)| {
            ENGINE_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        }));
        variables.sort();
        let key =
            format!("{topic} {} {build:?} {features:?} {settings:?} {variables:?}", file.weights);
        Self { cache: Cache::new(cache_dir), key }
    }

    pub fn recall<T: DeserializeOwned>(&self) -> Option<T> {
        self.cache.recall(&self.key)
    }

    pub fn keep(&self, value: &impl Serialize) {
        self.cache.note(&self.key, value)
    }
}
