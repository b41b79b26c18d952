//! The three APIs show the model the same pictures, and give them back.

use super::*;

fn call() -> Value {
    json!({"id": "c1", "type": "function", "function": {"name": "shoot", "arguments": "{}"}})
}

/// A user's picture, and then a tool's.
fn chat_messages() -> Value {
    json!([
        showing("Before", &png(1), "after"),
        {"role": "assistant", "content": null, "tool_calls": [call()]},
        {"role": "tool", "tool_call_id": "c1", "content": [text("Shot:"), picture(&png(2))]},
    ])
}

fn input_image(file: &[u8]) -> Value {
    json!({"type": "input_image", "image_url": data_url(file), "detail": "auto"})
}

fn input_text(text: &str) -> Value {
    json!({"type": "input_text", "text": text})
}

#[test]
fn each_api_makes_the_same_prompt_of_pictures_in_messages_and_tool_results() {
    let server = launch(QWEN).start();
    assert_eq!(
        server.get("/v1/models").ok()["data"][0]["input_modalities"],
        json!(["text", "image"])
    );
    let chat =
        server.chat(json!({"messages": chat_messages(), "max_tokens": 2, "conversation_id": "c"}));
    assert_eq!(
        (&chat["timings"]["encoded_n"], &chat["omitted_content"]),
        (&json!(2), &Value::Null)
    );
    let stored = server.post("/get_messages", json!({"conversation_id": "c"})).ok();
    assert_eq!(json!(stored["messages"].as_array().unwrap()[..3]), chat_messages());
    let tokens = &chat["usage"]["prompt_tokens"];
    assert_eq!(
        &server.post("/tokenize_chat", json!({"messages": chat_messages()})).ok()["token_count"],
        tokens
    );

    let content = json!([input_text("Before"), input_image(&png(1)), input_text("after")]);
    let output = json!([input_text("Shot:"), input_image(&png(2))]);
    let input = json!([
        {"role": "user", "content": content},
        {"type": "function_call", "call_id": "c1", "name": "shoot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": output},
    ]);
    let response =
        server.post("/v1/responses", json!({"input": input, "max_output_tokens": 16})).ok();
    assert_eq!(
        (&response["usage"]["input_tokens"], &response["reuse"]["computed_tokens"]),
        (tokens, &json!(1))
    );
    let path = format!("/v1/responses/{}/input_items?order=asc", response["id"].as_str().unwrap());
    let items = server.get(&path).ok();
    assert_eq!((&items["data"][0]["content"], &items["data"][2]["output"]), (&content, &output));

    let result = json!({"type": "tool_result", "tool_use_id": "c1", "content": [text("Shot:"), block(&png(2))]});
    let request = json!({"max_tokens": 2, "messages": [
        {"role": "user", "content": [text("Before"), block(&png(1)), text("after")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "shoot", "input": {}}]},
        {"role": "user", "content": [result]},
    ]});
    assert_eq!(
        &server.post("/v1/messages/count_tokens", request.clone()).ok()["input_tokens"],
        tokens
    );
    assert_eq!(server.post("/v1/messages", request).ok()["reuse"]["computed_tokens"], 1);
}

#[test]
fn histories_that_differ_only_in_a_picture_are_different_turns() {
    let server = launch(QWEN).start();
    let mut chat = Dialogue::named("c");
    chat.messages.push(showing("", &png(1), "What is this?"));
    let first = chat.send(&server, json!({}));
    chat.messages[0] = showing("", &png(2), "What is this?");
    chat.say(&server, "Go on.");
    let turns = server.post("/list_turns", json!({"conversation_id": "c"})).ok()["turns"].take();
    assert_eq!(
        (&turns[1]["parent"], &turns[1]["rewritten"]),
        (&first.reply["state_id"], &json!(true))
    );
}

#[test]
fn old_pictures_are_left_out_with_their_turns_when_a_chat_is_truncated() {
    let server = launch(QWEN).set("--context-length", "512").start();
    let turn =
        |seed| [showing("", &png(seed), "?"), json!({"role": "assistant", "content": "Yes"})];
    let mut messages = Vec::from_iter((0..6).flat_map(turn));
    messages.pop();
    let request = json!({"messages": messages, "max_tokens": 2});
    server.post("/v1/chat/completions", request.clone()).error(400, "context_length_exceeded");
    let reply = server.chat(with(request, json!({"truncation": "auto"})));
    let left_out = reply["truncated_messages"].as_u64().unwrap();
    assert_eq!(reply["timings"]["encoded_n"], 6 - left_out / 2, "{reply}");
}
