//! GGUF, the engine's file format. A file that opens here is whole, so the engine never maps
//! tensors that are not there.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod names;
mod read;
mod value;
mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::names::{models_among, part_names, projector_among, tagged};
pub use self::read::Part;
pub use self::value::{Metadata, Value};
pub use self::write::{Precision, TensorInfo, Writer};
use super::cache::Stat;

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
/// These predict tokens from another model's hidden states, and cannot run without it.
const DRAFT_ARCHITECTURES: [&str; 3] = ["dflash", "eagle3", "gemma4-assistant"];

/// Why a model that reads its whole input at once is refused, in any format.
pub const NOT_A_DECODER: &str = "does not generate token by token, so it has no state to keep; \
    encoders such as BERT and diffusion models cannot be served, as GGUF either; use a decoder-only \
    model, which can also embed";

/// By an architecture's name, in GGUF or in transformers.
pub fn is_encoder(name: &str) -> bool {
    name.contains("bert")
        || ["mpnet", "electra", "t5", "mt5", "t5encoder", "gemma-embedding"].contains(&name)
}

/// A model in one file or several.
pub struct Gguf {
    pub architecture: String,
    /// In order, and never empty. The first holds the metadata.
    pub parts: Vec<Part>,
}

impl Gguf {
    /// Opens the whole model, given any of its parts.
    pub fn open(path: &Path) -> Result<Self> {
        let named = Part::read(path)?;
        let parts = match named.metadata.get("split.count").and_then(Value::as_unsigned) {
            Some(count @ 2..) => Self::siblings(path, count)?,
            _ => vec![named],
        };
        let text = |key: &str| parts[0].metadata.get(key).and_then(Value::as_text);
        let architecture = text("general.architecture").unwrap_or_default().to_owned();
        ensure!(
            !DRAFT_ARCHITECTURES.contains(&architecture.as_str()),
            "{} is a draft head for speculative decoding ({architecture}); give --model-path the \
             model that it drafts for",
            path.display()
        );
        let causal = parts[0].metadata.get(&format!("{architecture}.attention.causal"));
        ensure!(
            !is_encoder(&architecture) && causal.is_none_or(|it| it.as_switch() != Some(false)),
            "{} ({architecture}) {NOT_A_DECODER}",
            path.display()
        );
        ensure!(
            !architecture.is_empty()
                && text("tokenizer.ggml.model").is_some()
                && parts.iter().any(|part| part.tensor_count > 0),
            "{} is a GGUF file but no language model, which has an architecture, a tokenizer and \
             weights; if it is an adapter, a projector or an importance matrix, give --model-path \
             the model itself",
            path.display()
        );
        Ok(Self { architecture, parts })
    }

    fn siblings(path: &Path, count: u64) -> Result<Vec<Part>> {
        let names = path.file_name().and_then(|name| name.to_str()).map(part_names);
        let names = names.filter(|names| names.len() as u64 == count).with_context(|| {
            format!(
                "{} is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf \
                 and so on",
                path.display()
            )
        })?;
        let parts = names.iter().map(|name| Part::read(&path.with_file_name(name)));
        parts.collect::<Result<_>>().with_context(|| format!("the model needs all {count} parts"))
    }

    pub fn first(&self) -> &Part {
        &self.parts[0]
    }

    pub fn stats(&self) -> Vec<(PathBuf, Stat)> {
        self.parts.iter().map(|part| (part.path.clone(), part.stat)).collect()
    }
}
