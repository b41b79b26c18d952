//! Safetensors to GGUF, once. The result depends only on the contents of the folder's files, and
//! whatever the engine would compute differently from transformers is refused.

mod architecture;
mod attention;
mod checkpoint;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod mamba;
mod plan;
mod settings;
mod splitting;
mod tokenizer;
mod vision;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::architecture::Family;
use self::checkpoint::Checkpoint;
use self::plan::Plan;
use self::settings::Settings;
pub use self::settings::read_optional;
pub use self::tokenizer::added_tokens;
use super::cache::{self, Cache, Stat};
use super::fingerprint;
use super::generation::GenerationConfig;
use super::gguf::Part;

/// Part of the cache key. Raise it whenever the same folder would convert to other bytes.
const VERSION: u32 = 1;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// All that a conversion reads besides the weights.
pub const SIDE_FILES: [&str; 9] = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    INDEX,
    PROCESSOR_TEMPLATE,
    PREPROCESSOR_CONFIG,
];

/// Ends every refusal of a model that is sound but beyond this converter.
const USE_GGUF: &str = "use a GGUF build of the model instead (--model-path FILE.gguf, or \
                        OWNER/NAME-GGUF:Q8_0 from the hub), or make one with llama.cpp's \
                        convert_hf_to_gguf.py";

pub struct Converted {
    pub path: PathBuf,
    pub projector: Option<PathBuf>,
    pub model_type: String,
    pub architectures: Vec<String>,
}

/// Refuses an unsupported model without its weights, and names the files that hold them.
pub fn check_folder(folder: &Path) -> Result<Vec<String>> {
    let config = Settings::required(folder, CONFIG)?;
    Family::of(&vision::text_config(&config)?.unwrap_or(config))?;
    tokenizer::check_present(folder)?;
    checkpoint::shard_names(folder)
}

pub fn cached(folder: &Path, cache: &Cache) -> Result<Converted> {
    let shards = check_folder(folder)?;
    let mut checkpoint = Checkpoint::open(folder, &shards)?;

    let side_files = SIDE_FILES.into_iter().filter(|name| folder.join(name).exists());
    let mut key = blake3::Hasher::new();
    key.update(&VERSION.to_le_bytes());
    let mut inputs = Vec::new();
    for name in side_files.chain(shards.iter().map(String::as_str)) {
        let path = folder.join(name);
        let input = [(path.clone(), Stat::of(&path)?)];
        let digest = cache.remembered("file", &input, || fingerprint::file_from(&path, 0))?;
        key.update(blake3::hash(name.as_bytes()).as_bytes()).update(&digest.0);
        inputs.extend(input);
    }

    let config = Settings::required(folder, CONFIG)?;
    let path = cache.converted(key.finalize());
    let text_config = vision::text_config(&config)?;
    let projector = text_config.is_some().then(|| path.with_extension("mmproj.gguf"));
    if let Some(path) = &projector {
        let checkpoint = vision::split(&mut checkpoint);
        if Part::read(path).is_err() {
            publish(&vision::plan(folder, &config, &checkpoint)?, &inputs, path)?;
        }
    }
    if Part::read(&path).is_err() {
        let config = text_config.as_ref().unwrap_or(&config);
        publish(&plan(folder, config, &checkpoint)?, &inputs, &path)?;
    }
    Ok(Converted {
        path,
        projector,
        model_type: config.need("model_type")?,
        architectures: config.get("architectures")?.unwrap_or_default(),
    })
}

/// It is read at each start, so that a converted file does not depend on what is made of it.
pub fn generation_config(folder: &Path) -> Result<GenerationConfig> {
    Ok(GenerationConfig::from_json(&Settings::optional(folder, GENERATION_CONFIG)?.values))
}

fn plan<'a>(folder: &Path, config: &Settings, checkpoint: &'a Checkpoint) -> Result<Plan<'a>> {
    let mut plan = Plan::new(checkpoint);
    Family::of(config)?.describe(config, &mut plan)?;
    tokenizer::describe(folder, config, &mut plan.metadata)?;
    Ok(plan)
}

fn publish(plan: &Plan, inputs: &[(PathBuf, Stat)], path: &Path) -> Result<()> {
    let _lock = cache::lock(&path.with_extension("lock"))?;
    if Part::read(path).is_ok() {
        return Ok(());
    }
    tracing::info!(to = ?path, "converting the model to GGUF");
    // One fixed name, so that the next attempt overwrites what a killed one left.
    let partial = path.with_extension("partial");
    let write = || {
        let file = File::create(&partial)?;
        plan.write(&file)?;
        file.sync_all()?;
        cache::ensure_unchanged(inputs)?;
        anyhow::Ok(fs::rename(&partial, path)?)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&partial)))
        .with_context(|| format!("cannot convert it into {}", path.display()))
}
