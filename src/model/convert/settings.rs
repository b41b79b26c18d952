//! A model's JSON files, read so that every error names the file and the key.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::USE_GGUF;

/// Above any real dimension, and small enough that products of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;

pub struct Settings {
    file: &'static str,
    pub values: Map<String, Value>,
}

impl Settings {
    pub fn required(folder: &Path, file: &'static str) -> Result<Self> {
        ensure!(
            folder.join(file).exists(),
            "it has no {file}; give --model-path the folder that transformers' save_pretrained \
             wrote, a .gguf file or a hub id"
        );
        Self::optional(folder, file)
    }

    pub fn optional(folder: &Path, file: &'static str) -> Result<Self> {
        let text = read_optional(folder, file)?.unwrap_or("{}".into());
        let values = serde_json::from_str(&without_non_finite(&text))
            .with_context(|| format!("{file} is not a JSON object"))?;
        Ok(Self { file, values })
    }

    /// A null is as good as an absent key.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).filter(|value| !value.is_null());
        let parsed = value.map(|value| T::deserialize(value)).transpose();
        parsed.with_context(|| format!("{} has a bad {key}", self.file))
    }

    pub fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("{} lacks {key}", self.file))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, self.need(key)?)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        let size = self.get(key)?.unwrap_or(default);
        ensure!((1..=MAX_SIZE).contains(&size), "{} has a bad {key}: {size}", self.file);
        Ok(size)
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.map(|values| Self { file: self.file, values }))
    }

    /// Refuses the model unless the key is absent or has the one value that the engine implements.
    pub fn only<T: DeserializeOwned + PartialEq>(&self, key: &str, supported: T) -> Result<()> {
        match self.get::<T>(key)? {
            Some(value) if value != supported => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str) -> anyhow::Error {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        anyhow!("{key} = {value} in {} cannot be converted; {USE_GGUF}", self.file)
    }
}

pub fn read_optional(folder: &Path, file: &str) -> Result<Option<String>> {
    match crate::sys::read_text(folder.join(file)) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {file}")),
    }
}

/// Python writes `Infinity` and `NaN`, which JSON lacks. They become null.
fn without_non_finite(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let mut in_string = false;
    for piece in text.split_inclusive('"') {
        if in_string {
            let backslashes = piece.bytes().rev().skip(1).take_while(|&b| b == b'\\').count();
            in_string = backslashes % 2 == 1;
            json += piece;
        } else {
            in_string = true;
            let words = ["-Infinity", "Infinity", "NaN"];
            json += &words.iter().fold(piece.to_owned(), |piece, word| piece.replace(word, "null"));
        }
    }
    json
}

#[cfg(test)]
mod tests {
    #[test]
    fn pythons_infinity_is_read_and_strings_are_left_alone() {
        let python = r#"{"a\" NaN\\": [-Infinity, Infinity], "NaN": NaN}"#;
        assert_eq!(
            super::without_non_finite(python),
            r#"{"a\" NaN\\": [null, null], "NaN": null}"#
        );
    }
}
