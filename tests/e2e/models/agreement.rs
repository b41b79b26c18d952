//! A converted model is the model that transformers runs. `--nocapture` shows the gaps.

use crate::support::{Client, Launch, Model, Server, Value, json, run_python, user};

pub const STEPS: usize = 4;
/// In nats. The reference computes in F32, and the engine has F16 matrices and an F16 cache.
const TOLERANCE: f64 = 0.05;

fn varied_chats() -> Vec<Value> {
    let system = json!({"role": "system", "content": "Answer in one line.\nDon't guess."});
    let reply = json!({"role": "assistant", "content": "It's 3,141.59 km, I'd say."});
    vec![
        json!([user("What is the capital of France?")]),
        json!([system, user("請用中文回答：東京はどこですか？ 한국어도 괜찮아요.")]),
        json!([user("Explain 👩‍👩‍👧 🇯🇵 😀😀 and naïve café, Привет, مرحبا")]),
        json!([system, user("How far?"), reply, user("  if x:\n\treturn {\"a\": [12345]}\r\n\n")]),
    ]
}

/// The shared cache may hold the work of an earlier converter.
fn converted_afresh(model: Model) -> Server {
    let launch = Launch::new(model);
    let cache = launch.path("model-cache");
    launch.set("--model-cache-dir", cache).start()
}

fn reference(models: &[Model], chats: &[Value]) -> Value {
    let models: Vec<_> = models.iter().map(|model| model.path()).collect();
    run_python("reference.py", &json!({"models": models, "chats": chats, "steps": STEPS}))
}

fn token_ids(server: &Client, chat: &Value) -> Value {
    server.post("/tokenize_chat", json!({"messages": chat})).ok()["token_ids"].take()
}

/// The widest gap between the five top logprobs and the reference's for the same tokens, over
/// the prompt's last position and the decoding steps that follow it.
pub fn widest_gap(server: &Client, chat: &Value, expected: &Value) -> f64 {
    let reply = server.chat(json!({
        "messages": chat, "max_tokens": STEPS, "temperature": 0, "ignore_eos": true,
        "logprobs": true, "top_logprobs": 5,
    }));
    let steps = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(steps.len(), STEPS);
    let logprob = |entry: &Value| entry["logprob"].as_f64().unwrap();
    let mut widest = 0f64;
    for (step, expected) in steps.iter().zip(expected["steps"].as_array().unwrap()) {
        let top = step["top_logprobs"].as_array().unwrap();
        assert_eq!(top.len(), 5);
        for entry in top {
            let same =
                expected.as_array().unwrap().iter().filter(|e| spelling(e) == spelling(entry));
            let gaps = same.map(|theirs| (logprob(theirs) - logprob(entry)).abs());
            widest = widest.max(gaps.fold(f64::INFINITY, f64::min));
        }
        // After a near tie the two go different ways.
        if spelling(step) != spelling(&expected[0]) {
            break;
        }
    }
    widest
}

/// Special tokens and parts of characters have no spelling that both sides share.
fn spelling(entry: &Value) -> &str {
    let text = entry["token"].as_str().unwrap();
    if text.starts_with("<|") || text.contains('\u{fffd}') { "" } else { text }
}

#[test]
fn smollm2_has_the_token_ids_and_logprobs_of_transformers() {
    let server = converted_afresh(Model::SmolLm2);
    let mut chats = varied_chats();
    // transformers 5's AutoTokenizer forgets that this model's tokenizer.json isolates digits,
    // which shows only where several blanks precede one.
    let plain = chats.len();
    chats.push(json!([user("Count:\n\n1  22   333")]));

    let expected = &reference(&[Model::SmolLm2], &chats)[0];
    for (index, chat) in chats.iter().enumerate() {
        let (ids, expected) = (token_ids(&server, chat), &expected[index]);
        assert_eq!(ids, expected["token_ids"], "{chat}");
        assert!(index >= plain || ids == expected["auto_token_ids"], "{chat}");
        let gap = widest_gap(&server, chat, expected);
        println!("SmolLM2, chat {index}: {gap:.4}");
        assert!(gap < TOLERANCE, "{gap} on {chat}");
    }
    assert!(widest_gap(&server, &chats[0], &expected[1]) > 10.0 * TOLERANCE);
}

#[test]
fn every_converted_architecture_has_the_token_ids_and_logprobs_of_transformers() {
    let mut models = vec![Model::Llama, Model::Qwen2, Model::Qwen3, Model::Mamba2, Model::Hybrid];
    let variants =
        ["llama2", "llama3", "mistral", "qwen2-yarn", "hybrid-experts", "granite-attention"];
    models.extend(variants.map(Model::Generated));
    let mut chats = varied_chats();
    // Far enough for scaled rotary positions to matter.
    chats.push(json!([user("The keeper wrote 4711 in the log, and the lamp turned. ".repeat(25))]));

    let expected = reference(&models, &chats);
    for (model, expected) in models.iter().zip(expected.as_array().unwrap()) {
        let server = converted_afresh(*model);
        let mut widest = 0f64;
        for (index, chat) in chats.iter().enumerate() {
            assert_eq!(token_ids(&server, chat), expected[index]["token_ids"], "{model:?}: {chat}");
            widest = widest.max(widest_gap(&server, chat, &expected[index]));
        }
        println!("{model:?}: {widest:.4}");
        assert!(widest < TOLERANCE, "{model:?}: {widest}");
        // The control: the answer to another chat does not pass.
        assert!(widest_gap(&server, &chats[0], &expected[1]) > 2.0 * TOLERANCE, "{model:?}");
    }
    let other_weights = converted_afresh(Model::LlamaTwin);
    assert!(widest_gap(&other_weights, &chats[0], &expected[0][0]) > 10.0 * TOLERANCE);
}

#[test]
fn a_turn_ends_on_a_token_that_only_the_generation_config_names() {
    let server = converted_afresh(Model::Llama);
    let finish = |token: &str| {
        let request =
            json!({"messages": [user("Hi")], "max_tokens": 3, "logit_bias": {token: 100}});
        server.chat(request)["choices"][0]["finish_reason"].take()
    };
    let (stop, start_of_turn) = ("3", "1");
    assert_eq!(finish(stop), "stop");
    assert_eq!(finish(start_of_turn), "length");
}

#[test]
fn a_converted_sliding_window_model_is_served_only_within_its_window() {
    let server = converted_afresh(Model::Generated("mistral"));
    assert_eq!(server.post("/tokenize", json!({"prompt": "Hi"})).ok()["max_model_len"], 1024);
}
