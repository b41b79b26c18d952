//! An embedding is the model's own: of its tokenizer's tokens, and pooled as it asks.

use std::fs;

use super::{assert_says, edit_json, on_a_copy};
use crate::families::parrot;
use crate::support::{Launch, Model, Server, Value, files, filler, json, run_python};

/// The reference computes in F32, and the engine has F16 matrices and an F16 cache.
const LEAST_COSINE: f64 = 0.9999;

fn embed(server: &Server, text: &str) -> Value {
    server.post("/v1/embeddings", json!({"input": text})).ok()["data"][0]["embedding"].take()
}

fn cosine(ours: &Value, theirs: &Value) -> f64 {
    let [ours, theirs] =
        [ours, theirs].map(|it| it.as_array().unwrap().iter().map(|x| x.as_f64().unwrap()));
    ours.zip(theirs).map(|(x, y)| x * y).sum()
}

#[test]
fn a_text_gets_the_tokens_that_its_tokenizer_adds() {
    let (launch, folder) = on_a_copy(Model::Qwen3);
    // As in Qwen3-Embedding, the token that ends a text is not the one that ends a turn.
    edit_json(&folder.join("tokenizer.json"), |tokenizer| {
        let added = tokenizer["added_tokens"].as_array().unwrap();
        let id = &added.iter().find(|token| token["content"] == "<think>").unwrap()["id"];
        let special = json!({"SpecialToken": {"id": "end", "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing", "single": [text, special, special], "pair": [text],
            "special_tokens": {"end": {"id": "end", "ids": [id], "tokens": ["<think>"]}},
        });
    });
    let server = launch.start();

    let expected = run_python("reference_vectors.py", &json!({"model": folder, "text": "One two"}));

    assert_eq!(
        server.post("/tokenize", json!({"prompt": "One two"})).ok()["tokens"],
        expected["token_ids"]
    );
    assert!(cosine(&embed(&server, "One two"), &expected["last"]) > LEAST_COSINE);
}

fn pooled_by(config: Value) -> Launch {
    let (launch, folder) = on_a_copy(Model::Llama);
    fs::create_dir(folder.join("1_Pooling")).unwrap();
    fs::write(folder.join("1_Pooling/config.json"), config.to_string()).unwrap();
    launch
}

#[test]
fn an_embedding_is_pooled_as_the_models_files_say_whatever_is_stored() {
    let text = filler(0, 100);
    let (_kept, folder) = on_a_copy(Model::Llama);
    let expected = run_python("reference_vectors.py", &json!({"model": folder, "text": text}));
    for (config, pooling) in [
        (json!({"pooling_mode_mean_tokens": true, "pooling_mode_lasttoken": false}), "mean"),
        (json!({"pooling_mode_cls_token": true}), "first"),
        (json!({"pooling_mode": "lasttoken"}), "last"),
    ] {
        let server = pooled_by(config).start();

        let cold = embed(&server, &text);

        assert!(cosine(&cold, &expected[pooling]) > LEAST_COSINE, "{pooling}");
        assert_eq!(embed(&server, &text), cold);
    }
}

#[test]
fn a_model_that_pools_in_another_way_generates_but_gives_no_embeddings() {
    let server = pooled_by(json!({"pooling_mode_max_tokens": true})).start();

    server.post("/v1/completions", json!({"prompt": "Hi"})).ok();
    let refusal = server.post("/v1/embeddings", json!({"input": "Hi"})).error(501, "unsupported");

    assert_says(&refusal, &["1_Pooling/config.json", "mean"]);
}

#[test]
fn a_gguf_file_says_how_it_is_pooled() {
    let vector = |pooling: Value, text| {
        let launch = parrot(json!({"reply": "Hi<|im_end|>", "pooling": pooling}));
        embed(&launch.start(), text)
    };
    let first = vector(json!("CLS"), "ab");

    assert_eq!(first, vector(Value::Null, "a"));
    let mean = vector(json!("MEAN"), "a<|im_end|>");
    assert!((0.1..0.99).contains(&cosine(&mean, &vector(Value::Null, "a<|im_end|>"))));
}

#[test]
fn an_anonymous_embedding_is_written_only_if_it_is_saved() {
    let mut server = Server::start(Model::Llama);
    let pieces = |server: &Server| files(&server.launch.store().join("objects")).len();
    server.post("/v1/embeddings", json!({"input": filler(0, 300)})).ok();
    server.terminate();
    assert_eq!(pieces(&server), 0);

    server.restart();
    server.post("/v1/embeddings", json!({"input": filler(1, 300), "rid": "kept"})).ok();
    server.post("/save_snapshot", json!({"rid": "kept"})).ok();
    server.kill9();
    server.restart();

    let again = server.post("/v1/embeddings", json!({"input": filler(1, 300)})).ok();
    assert!(again["reuse"]["computed_tokens"] == 1 && pieces(&server) > 0, "{}", again["reuse"]);
}

#[test]
fn an_encoder_is_refused_for_what_it_is_in_either_format() {
    let (safetensors, folder) = on_a_copy(Model::Llama);
    edit_json(&folder.join("config.json"), |config| config["model_type"] = "bert".into());
    let (gguf, file) = on_a_copy(Model::SlidingWindow);
    let mut bytes = fs::read(&file).unwrap();
    let at = bytes.windows(6).position(|name| name == b"gemma3").unwrap();
    bytes[at..at + 6].copy_from_slice(b"albert");
    fs::write(&file, bytes).unwrap();

    for message in [safetensors.fails(), gguf.fails()] {
        assert_says(&message, &["bert", "does not generate token by token", "decoder-only"]);
        assert!(!message.contains("GGUF build"), "{message}");
    }
}
