//! A model that cannot be served is refused at launch, with the cause and the way out.

use std::fs;

use super::{assert_says, edit_json, files_in, on_a_copy, signature};
use crate::support::{Launch, Model, Server, json};

#[test]
fn a_missing_path_is_not_looked_up_on_the_hub() {
    for path in ["/no/such/model", "./llama", "models/llama.gguf"] {
        let message = Launch::model_path(path).env("HF_HUB_OFFLINE", "1").fails();
        assert_says(&message, &[path, "does not exist", ".gguf file"]);
    }
}

#[test]
fn a_file_that_is_not_gguf_is_named_for_what_it_is() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    for (contents, advice) in [
        ("", "it is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("<html>Not found</html>", "a folder of safetensors"),
        ("GGUF\x07\0\0\0", "version 2 or 3"),
    ] {
        fs::write(&file, contents).unwrap();
        assert_says(&launch.fails(), &["model.gguf", advice]);
    }
    let weights = format!("{}/model.safetensors", Model::Llama.path());
    assert_says(&Launch::model_path(weights).fails(), &["the folder that holds it"]);
}

#[test]
fn a_gguf_file_cut_anywhere_is_called_truncated() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    let whole = fs::read(&file).unwrap();
    for length in [10, 100, 5_000, whole.len() / 2, whole.len() - 1] {
        fs::write(&file, &whole[..length]).unwrap();
        assert_says(&launch.fails(), &["model.gguf", "truncated", "download"]);
    }
}

#[test]
fn a_gguf_header_with_absurd_counts_is_refused() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    let whole = fs::read(&file).unwrap();
    // The number of tensors, the number of keys, and the first key's length.
    for offset in [8, 16, 24] {
        let mut damaged = whole.clone();
        damaged[offset..offset + 8].fill(0xff);
        fs::write(&file, damaged).unwrap();
        assert_says(&launch.fails(), &["not a usable GGUF file"]);
    }
}

#[test]
fn a_gguf_architecture_that_the_engine_lacks_or_that_only_drafts_is_named() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    let mut bytes = fs::read(&file).unwrap();
    let at = bytes.windows(6).position(|name| name == b"gemma3").unwrap();
    for (architecture, cause) in [("novel9", "architecture"), ("eagle3", "is a draft head")] {
        bytes[at..at + 6].copy_from_slice(architecture.as_bytes());
        fs::write(&file, &bytes).unwrap();
        assert_says(&launch.fails(), &[cause, architecture]);
    }
}

#[test]
fn a_folder_means_its_one_model_whatever_lies_beside_it() {
    let (launch, folder) = on_a_copy(Model::Generated("split"));
    for name in ["mtp-model.gguf", "imatrix.gguf", "._model.gguf", "adapter_model.safetensors"] {
        fs::write(folder.join(name), "no model").unwrap();
    }
    assert_eq!(signature(&launch.start()), signature(&Server::start(Model::SlidingWindow)));
}

#[test]
fn a_split_gguf_model_loads_from_any_part_and_needs_them_all() {
    let (launch, folder) = on_a_copy(Model::Generated("split"));
    let parts = files_in(&folder);
    let whole = signature(&Server::start(Model::SlidingWindow));
    for path in [&folder, &parts[1]] {
        assert_eq!(signature(&launch.clone().set("--model-path", path).start()), whole);
    }
    fs::remove_file(&parts[1]).unwrap();
    assert_says(&launch.fails(), &["all 2 parts", "model-00002-of-00002.gguf"]);
}

#[test]
fn a_model_beyond_the_converter_is_pointed_to_gguf() {
    let dynamic = json!({"rope_type": "dynamic", "factor": 2.0});
    for (model, file, key, value, cause) in [
        (Model::Llama, "config.json", "model_type", json!("gpt2"), "model type is gpt2"),
        (Model::Llama, "config.json", "quantization_config", json!({"bits": 4}), "quantised"),
        (Model::Llama, "config.json", "hidden_act", json!("gelu"), "hidden_act"),
        (Model::Llama, "config.json", "rope_parameters", dynamic, "dynamic"),
        (Model::Llama, "config.json", "num_hidden_layers", json!(1), "model.layers.1."),
        (Model::Llama, "config.json", "num_hidden_layers", json!(3), "model.layers.2."),
        (Model::Llama, "config.json", "head_dim", json!(1 << 24), "head_dim"),
        (Model::Mamba2, "config.json", "time_step_limit", json!([0.0, 0.1]), "time_step_limit"),
        (Model::Llama, "tokenizer.json", "normalizer", json!({"type": "Lowercase"}), "Lowercase"),
    ] {
        let (launch, folder) = on_a_copy(model);
        edit_json(&folder.join(file), |settings| settings[key] = value);
        assert_says(&launch.fails(), &[cause, "GGUF build"]);
    }
}

#[test]
fn files_from_two_different_models_are_refused() {
    let (launch, folder) = on_a_copy(Model::Llama);
    edit_json(&folder.join("config.json"), |config| config["num_key_value_heads"] = 2.into());
    assert_says(&launch.fails(), &["k_proj", "not from the same model"]);
}

#[test]
fn a_folder_with_a_missing_or_damaged_file_names_that_file() {
    let (launch, folder) = on_a_copy(Model::Generated("llama3"));
    for name in ["config.json", "tokenizer.json", "model-00002-of-00003.safetensors"] {
        let (file, whole) = (folder.join(name), fs::read(folder.join(name)).unwrap());
        fs::remove_file(&file).unwrap();
        assert_says(&launch.fails(), &[name]);
        for length in [3, 100, whole.len() - 3] {
            fs::write(&file, &whole[..length]).unwrap();
            assert_says(&launch.fails(), &[name]);
        }
        fs::write(&file, whole).unwrap();
    }
    signature(&launch.start());
}

#[test]
fn a_safetensors_header_is_not_taken_to_be_longer_than_its_file() {
    let (launch, folder) = on_a_copy(Model::Llama);
    fs::write(folder.join("model.safetensors"), 99_000_000u64.to_le_bytes()).unwrap();
    assert_says(&launch.fails(), &["model.safetensors", "ends inside its header"]);
}

#[test]
fn a_weight_that_f16_cannot_hold_fails_the_conversion_and_leaves_no_file() {
    let (launch, folder) = on_a_copy(Model::Llama);
    let file = folder.join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let first = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    bytes[first..first + 4].copy_from_slice(&1e6f32.to_le_bytes());
    fs::write(&file, bytes).unwrap();

    assert_says(&launch.fails(), &["output.weight", "too large for F16"]);
    let left = files_in(&launch.path("model-cache/converted"));
    assert!(left.iter().all(|file| file.extension().unwrap() == "lock"), "{left:?}");
}
