//! A request that names no sampling gets the model's own.

use std::fs;
use std::path::Path;

use super::{assert_says, edit_json, on_a_copy};
use crate::support::{Client, Launch, Model, Value, json, user, with};

/// The tokens of a seeded reply.
fn sample(server: &Client, settings: Value) -> Value {
    let defaults = json!({"max_new_tokens": 48, "seed": 7, "ignore_eos": true});
    let request = json!({
        "text": "Once upon a time", "reuse": "off", "sampling_params": with(defaults, settings),
    });
    server.post("/generate", request).ok()["output_ids"].clone()
}

fn recommended() -> Value {
    json!({"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.3})
}

fn openai() -> Value {
    json!({"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1})
}

fn set_generation_config(folder: &Path, settings: Value) {
    edit_json(&folder.join("generation_config.json"), |file| *file = with(file.take(), settings));
}

/// Adds `(key, type, payload)` entries to a GGUF file's header.
fn add_metadata(path: &Path, entries: &[(&str, u32, &[u8])]) {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let entry = |&(key, kind, payload): &(&str, u32, &[u8])| {
        [&text(key)[..], &kind.to_le_bytes(), payload].concat()
    };
    let mut added: Vec<_> = entries.iter().flat_map(entry).collect();
    // One more entry keeps the tensors aligned.
    let padding = |length| entry(&("general.description", 8, &text(&" ".repeat(length))));
    added.extend(padding(32 - (added.len() + padding(0).len()) % 32));

    let mut bytes = fs::read(path).unwrap();
    bytes[16] += entries.len() as u8 + 1;
    bytes.splice(24..24, added);
    fs::write(path, bytes).unwrap();
}

/// `recommend` gives the model the settings of `recommended`, and suppresses a token.
fn the_models_sampling_is_the_default(launch: Launch, recommend: impl FnOnce(u32)) {
    let mut server = launch.start();
    let (plain, greedy) = (sample(&server, json!({})), sample(&server, json!({"temperature": 0})));
    let likeliest = greedy[0].as_u64().unwrap() as u32;
    let banned = json!({"logit_bias": {likeliest.to_string(): -100}});
    let expected = sample(&server, with(recommended(), banned));
    assert_ne!(expected, plain);
    server.chat(json!({"messages": [user("Hello")], "max_tokens": 2, "conversation_id": "c"}));
    server.post("/save_snapshot", json!({"conversation_id": "c"})).ok();
    let restore = |server: &Client| {
        let request = json!({
            "conversation_id": "c", "create_new_request": true, "max_new_tokens": 32,
            "sampling_params": {
                "seed": 7, "ignore_eos": true, "logit_bias": {likeliest.to_string(): 0},
            },
        });
        server.post("/restore_snapshot", request).ok()["output_ids"].clone()
    };
    let restored = restore(&server);

    server.terminate();
    recommend(likeliest);
    server.restart();
    let shown = "temperature 0.7, top_p 0.9, top_k 5, min_p 0.1, repetition_penalty 1.3";
    assert_says(&server.log(), &[shown]);
    assert_eq!(sample(&server, json!({})), expected);
    assert_ne!(sample(&server, json!({"temperature": 0}))[0], likeliest);
    let allowed = json!({"logit_bias": {likeliest.to_string(): 0}});
    assert_eq!(sample(&server, with(openai(), allowed)), plain, "a request's own values win");
    assert_eq!(restore(&server), restored, "the snapshot still fits, and keeps its sampling");

    let response = json!({"input": "Hello", "max_output_tokens": 1, "top_p": 0.5});
    let response = server.post("/v1/responses", response).ok();
    let stored = server.get(&format!("/v1/responses/{}", response["id"].as_str().unwrap())).ok();
    for echo in [response, stored] {
        assert_eq!([&echo["temperature"], &echo["top_p"]], [0.7, 0.5]);
    }

    server.launch = launch.set("--sampling-defaults", "openai");
    server.restart();
    assert_eq!(sample(&server, json!({})), plain);
    assert_eq!(sample(&server, json!({"temperature": 0})), greedy);
}

#[test]
fn generation_config_json_gives_the_defaults() {
    let (launch, folder) = on_a_copy(Model::Llama);
    the_models_sampling_is_the_default(launch, |token| {
        let beyond_the_vocabulary = 1_000_000;
        let suppressed = json!({"suppress_tokens": [token, beyond_the_vocabulary]});
        set_generation_config(&folder, with(recommended(), suppressed));
    });
}

#[test]
fn a_gguf_files_metadata_gives_the_defaults() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    the_models_sampling_is_the_default(launch, |token| {
        let (int, float, array) = (5u32, 6, 9);
        let list = [&int.to_le_bytes()[..], &1u64.to_le_bytes(), &token.to_le_bytes()].concat();
        let entries: [(_, _, &[u8]); _] = [
            ("general.sampling.temp", float, &0.7f32.to_le_bytes()),
            ("general.sampling.top_p", float, &0.9f32.to_le_bytes()),
            ("general.sampling.top_k", int, &5i32.to_le_bytes()),
            ("general.sampling.min_p", float, &0.1f32.to_le_bytes()),
            ("general.sampling.penalty_repeat", float, &1.3f32.to_le_bytes()),
            ("tokenizer.ggml.suppress_tokens", array, &list),
        ];
        add_metadata(&file, &entries);
    });
}

#[test]
fn a_model_that_does_not_sample_is_greedy_and_bad_values_are_named_and_left_out() {
    let (launch, folder) = on_a_copy(Model::Llama);
    let settings = json!({
        "do_sample": false, "temperature": 0.6, "top_k": -1, "min_p": null,
        "top_p": 95, "repetition_penalty": "high", "suppress_tokens": vec![1; 4097],
    });
    set_generation_config(&folder, settings);
    let server = launch.start();
    assert_eq!(sample(&server, json!({})), sample(&server, json!({"temperature": 0})));
    assert_eq!(sample(&server, json!({"temperature": 1})), sample(&server, openai()));
    let log = server.log();
    assert_says(&log, &["top_p: it is no number from 0 to 1", "up to 4096 token ids"]);
    assert_eq!(log.matches("ignoring the model's").count(), 3);
}
