//! `--model-path`: conversion, downloads, identity, sampling defaults and bad files.

pub mod agreement;
mod architectures;
mod bad_files;
mod cache;
mod download;
mod invariance;
mod mixed;
pub mod mock_hub;
mod perplexity;
pub mod quantised;
mod sampling;
mod vectors;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Client, Launch, Model, Value, json, user};

/// A launch on a private copy of the model, with an empty model cache.
fn on_a_copy(model: Model) -> (Launch, PathBuf) {
    let (launch, original) = (Launch::new(model), PathBuf::from(model.path()));
    let copy = launch.path("model").with_extension(original.extension().unwrap_or_default());
    copy_model(&original, &copy);
    let cache = launch.path("model-cache");
    (launch.set("--model-path", &copy).set("--model-cache-dir", cache), copy)
}

fn copy_model(from: &Path, to: &Path) {
    if from.is_file() {
        fs::copy(from, to).unwrap();
        return;
    }
    fs::create_dir(to).unwrap();
    for file in files_in(from) {
        fs::copy(&file, to.join(file.file_name().unwrap())).unwrap();
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// Equal only for the same weights.
fn signature(server: &Client) -> Value {
    let reply = server.chat(json!({
        "messages": [user("Tell me a story")], "max_tokens": 4, "temperature": 0,
        "logprobs": true, "ignore_eos": true, "reuse": "off",
    }));
    let logprobs = &reply["choices"][0]["logprobs"]["content"];
    assert_eq!(logprobs.as_array().unwrap().len(), 4);
    logprobs.clone()
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "expected {part:?} in: {message}");
    }
}
