//! GGUF files. The one part is the file.

use std::fs;

use tempfile::TempDir;

use super::{Gguf, Metadata, Part, Precision, TensorInfo, Value, Writer};
use crate::model::fingerprint::Digests;

thread_local! {
    static FOLDER: TempDir = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
}

fn write(metadata: &Metadata, tensors: &[&TensorInfo]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut writer = Writer::start(&mut file, metadata, tensors).unwrap();
    for tensor in tensors {
        writer.data(&vec![1; tensor.bytes() as usize]).and_then(|()| writer.align()).unwrap();
    }
    file
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let entries: [(&str, Value); _] = [
        ("general.architecture", "llama".into()),
        ("general.alignment", 32u32.into()),
        ("llama.rope.freq_base", 1e4f32.into()),
        ("split.count", 1u32.into()),
        ("tokenizer.chat_template", "{{ messages }}".into()),
        ("tokenizer.ggml.add_bos_token", true.into()),
        ("tokenizer.ggml.model", "gpt2".into()),
        ("tokenizer.ggml.token_type", [1, 3].into_iter().collect()),
        ("tokenizer.ggml.tokens", ["a", "</s>"].into_iter().collect()),
    ];
    let metadata = entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    let matrix = TensorInfo { name: "a".into(), shape: vec![2, 8], precision: Precision::F16 };
    let vector = TensorInfo { name: "b".into(), shape: vec![8], precision: Precision::F32 };
    vec![vec![write(&metadata, &[&matrix, &vector])]]
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [file] = parts else { return false };
    let path = FOLDER.with(|folder| folder.path().join("model-00001-of-00002.gguf"));
    fs::write(&path, file).unwrap();
    let Ok(model) = Gguf::open(&path) else { return false };
    Digests::of(&model).unwrap();
    let Part { metadata, data_start, .. } = model.first();
    assert!(*data_start <= file.len() as u64, "its tensors lie past its end");

    fs::write(&path, &file[..*data_start as usize - 1]).unwrap();
    assert!(Gguf::open(&path).is_err(), "it opens without its tensors");

    fs::write(&path, write(metadata, &[])).unwrap();
    assert!(Part::read(&path).unwrap().metadata == *metadata, "its metadata does not come back");
    true
}
