//! GGUF, the engine's file format. A file that opens here is whole, so the engine never maps
//! tensors that are not there.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod read;
mod value;
mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::read::Part;
pub use self::value::{Metadata, Value};
pub use self::write::{Precision, TensorInfo, Writer};
use super::cache::Stat;

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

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
            !architecture.is_empty()
                && text("tokenizer.ggml.model").is_some()
                && parts.iter().any(|part| part.tensor_count > 0),
            "{} is a GGUF file but no language model, which has an architecture, a tokenizer and \
             weights; if it is an adapter or a projector, give --model-path the model itself",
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

/// All the files of the model that this one belongs to, going by its name.
pub fn part_names(name: &str) -> Vec<String> {
    match split_name(name) {
        Some((stem, _, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// The first file of each language model among these files.
pub fn models_among(names: &[String]) -> Vec<&str> {
    let is_model = |name: &&str| {
        name.ends_with(".gguf")
            && !name.contains("mmproj")
            && split_name(name).is_none_or(|(_, part, _)| part == 1)
    };
    names.iter().map(String::as_str).filter(is_model).collect()
}

fn split_name(name: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse().ok().filter(|&n| digits.len() == 5 && n > 0);
    Some((stem, number(part)?, number(count)?))
}
