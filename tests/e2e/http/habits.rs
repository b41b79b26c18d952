//! What clients have learnt from other servers, and what the official packages expect.

use super::{CHAT, hello, list};
use crate::support::{Launch, Model, Server, Value, json, user};

#[test]
fn a_seed_of_minus_one_is_random() {
    let server = Server::start(Model::Llama);
    let sample = |seed: i64| {
        let request =
            hello(json!({"seed": seed, "temperature": 5, "max_tokens": 24, "ignore_eos": true}));
        server.chat(request)["choices"][0]["message"].take()
    };

    assert_ne!(sample(-1), sample(-1));
    assert_eq!(sample(-2), sample(-2));
}

#[test]
fn a_limit_of_minus_one_is_none_and_a_full_context_is_told_from_a_limit() {
    let server = Launch::new(Model::Llama).set("--context-length", "256").start();
    let endless =
        |limit: i64| hello(json!({"prompt": "Hi", "max_tokens": limit, "ignore_eos": true}));

    for path in [CHAT, "/v1/completions"] {
        assert_eq!(server.post(path, endless(-1)).ok()["usage"]["total_tokens"], 256);
        assert!(
            server.post(path, endless(-2)).error(400, "invalid_request").contains("max_tokens")
        );
    }
    let stop_reason =
        |limit| server.post("/v1/messages", endless(limit)).ok()["stop_reason"].take();
    assert_eq!(stop_reason(3), "max_tokens");
    assert_eq!(stop_reason(999), "model_context_window_exceeded");
}

#[test]
fn a_response_repeats_its_settings_and_can_only_warm_the_cache() {
    let server = Server::start(Model::Qwen3);
    let format =
        json!({"type": "json_schema", "name": "n", "schema": {"const": 1}, "strict": true});
    let request = json!({
        "input": "Hello there", "text": {"format": format}, "tools": [{"type": "function", "name": "f"}],
        "reasoning": {"effort": "low", "summary": "auto"}, "prompt_cache_options": {"prewarm": true},
    });

    let response = server.post("/v1/responses", request.clone()).ok();
    let again = server.get(&format!("/v1/responses/{}", response["id"].as_str().unwrap())).ok();

    for response in [response, again] {
        assert_eq!((&response["status"], &response["output"]), (&json!("completed"), &json!([])));
        assert_eq!(response["usage"]["output_tokens"], 0);
        assert_eq!(
            (&response["text"], &response["reasoning"]),
            (&request["text"], &request["reasoning"])
        );
        assert_eq!(response["tools"][0]["strict"], false);
    }
    assert_eq!(server.post("/v1/responses", request).ok()["reuse"]["computed_tokens"], 0);
}

#[test]
fn items_can_be_paged_from_the_id_that_a_response_gave_one() {
    let server = Server::start(Model::Llama);
    let id = server.post("/v1/conversations", json!({})).ok()["id"].take();
    let ask = |text: &str| {
        let request =
            json!({"conversation": id, "input": text, "max_output_tokens": 2, "ignore_eos": true});
        server.post("/v1/responses", request).ok()["output"][0]["id"].take()
    };
    let first = ask("One");
    ask("Two");
    let page = |order: &str| {
        let [id, first] = [&id, &first].map(|id| id.as_str().unwrap());
        let page =
            server.get(&format!("/v1/conversations/{id}/items?order={order}&after={first}")).ok();
        Vec::from_iter(list(&page["data"]).iter().map(|item| item["content"][0]["text"].clone()))
    };

    assert_eq!((page("asc").len(), &page("asc")[0]), (2, &json!("Two")));
    assert_eq!(page("desc"), ["One"]);
}

#[test]
fn anthropics_clients_get_a_request_id_where_they_look_for_it() {
    let server = Server::start(Model::Llama);
    for body in [json!({"messages": [user("Hi")], "max_tokens": 1}), json!({})] {
        let reply = server.post("/v1/messages", body);
        assert_eq!(reply.headers["request-id"], reply.headers["x-request-id"]);
    }
}

#[test]
fn another_models_name_gets_neither_its_card_nor_vectors() {
    let server = Launch::new(Model::Llama).set("--served-model-name", "org/tiny").start();
    let embed =
        |model: Value| server.post("/v1/embeddings", json!({"input": "Hi", "model": model}));

    for name in ["org/tiny", "tiny", "default"] {
        embed(name.into()).ok();
        assert_eq!(server.get(&format!("/v1/models/{name}")).ok()["id"], "org/tiny");
    }
    embed(Value::Null).ok();
    assert!(embed("all-MiniLM-L6-v2".into()).error(404, "not_found").contains("org/tiny"));
    server.get("/v1/models/other").error(404, "not_found");
}
