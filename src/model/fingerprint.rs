//! A model's identity. Descriptions, such as its name, licence or chat template, are no part of it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};
use blake3::Hasher;
use serde::{Deserialize, Serialize};

use super::gguf::Gguf;
use super::progress;
use crate::domain::Digest;

#[derive(Serialize, Deserialize)]
pub struct Digests {
    pub weights: Digest,
    pub tokenizer: Digest,
}

impl Digests {
    pub fn of(model: &Gguf) -> Result<Self> {
        let (mut weights, mut tokenizer) = (Hasher::new(), Hasher::new());
        for (key, value) in &model.first().metadata {
            let hasher = match key.split_once('.') {
                Some(("tokenizer", rest)) if decides_token_ids(rest) => &mut tokenizer,
                Some(("general", "architecture")) => &mut weights,
                Some(("tokenizer" | "general" | "quantize" | "split", _)) => continue,
                _ => &mut weights,
            };
            hasher.update(blake3::hash(key.as_bytes()).as_bytes());
            hasher.update(blake3::hash(value.encoded()).as_bytes());
        }
        for part in &model.parts {
            weights.update(part.tensor_table.as_bytes());
            weights.update(&file_from(&part.path, part.data_start)?.0);
        }
        Ok(Self { weights: weights.finalize().into(), tokenizer: tokenizer.finalize().into() })
    }
}

/// Keys that a later engine adds count, because a false miss is safer than a false hit.
fn decides_token_ids(key: &str) -> bool {
    const ONLY_FOR_OUTPUT: [&str; 5] = ["padding_", "eot_", "eom_", "fim_", "suppress_"];
    key.strip_prefix("ggml.")
        .is_some_and(|name| !ONLY_FOR_OUTPUT.iter().any(|prefix| name.starts_with(prefix)))
}

/// The hash of a file from `start` to its end.
pub fn file_from(path: &Path, start: u64) -> Result<Digest> {
    let hash = || -> std::io::Result<Digest> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(start))?;
        let bar = progress::bytes("hashing", file.metadata()?.len().saturating_sub(start));
        Ok(Hasher::new().update_reader(bar.wrap_read(file))?.finalize().into())
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}
