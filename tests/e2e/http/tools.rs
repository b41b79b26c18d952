//! JSON-schema output, tool calls and reasoning. The models are random, so form comes from the
//! constraint alone.

use super::{CHAT, hello, joined, list, with};
use crate::support::{Launch, Model, Server, Value, json, user};

pub fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Oslo"]}, "celsius": {"type": "boolean"}},
        "required": ["city", "celsius"],
        "additionalProperties": false,
    })
}

#[track_caller]
pub fn assert_fits(text: &Value) {
    let value: Value =
        serde_json::from_str(text.as_str().unwrap()).unwrap_or_else(|_| panic!("not JSON: {text}"));
    assert!(value["city"] == "Paris" || value["city"] == "Oslo", "{value}");
    assert!(value["celsius"].is_boolean() && value.as_object().unwrap().len() == 2, "{value}");
}

fn sampled(fields: Value) -> Value {
    with(&hello(json!({"max_tokens": 400, "temperature": 1, "seed": 1, "reuse": "off"})), fields)
}

fn tools() -> Value {
    let tool =
        |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    json!([tool("weather"), tool("clock")])
}

#[test]
fn a_reply_fits_its_schema_on_every_route() {
    let server = Server::start(Model::Llama);
    let format = json!({"type": "json_schema", "json_schema": {"name": "w", "schema": schema()}});

    for seed in 0..3 {
        let reply = server.chat(sampled(json!({"response_format": format, "seed": seed})));
        assert_fits(&reply["choices"][0]["message"]["content"]);
        assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    }
    let completion = json!({"prompt": "Hi", "max_tokens": 400, "response_format": format});
    assert_fits(&server.post("/v1/completions", completion).ok()["choices"][0]["text"]);
    let generate = json!({"text": "Hi", "sampling_params": {"max_new_tokens": 400, "json_schema": schema().to_string()}});
    assert_fits(&server.post("/generate", generate).ok()["text"]);
    let response = json!({"input": "Hi", "text": {"format": {"type": "json_schema", "name": "w", "schema": schema()}}});
    assert_fits(&server.post("/v1/responses", response).ok()["output"][0]["content"][0]["text"]);

    let object =
        server.chat(sampled(json!({"response_format": {"type": "json_object"}, "max_tokens": 8})));
    assert!(object["choices"][0]["message"]["content"].as_str().unwrap().starts_with('{'));
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_before_a_stream_starts() {
    let server = Server::start(Model::Llama);
    let format =
        json!({"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/absent"}}});

    let message = server
        .post(CHAT, hello(json!({"response_format": format, "stream": true})))
        .error(400, "invalid_request");

    assert!(message.contains("schema"), "{message}");
    server.chat(hello(json!({})));
}

#[test]
fn a_forced_call_is_the_same_whole_and_streamed() {
    let server = Server::start(Model::Qwen3);
    let request = sampled(
        json!({"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "clock"}}}),
    );

    let choice = server.chat(request.clone())["choices"][0].take();
    let chunks: Vec<_> = server.stream(CHAT, request).collect();

    let [call] = list(&choice["message"]["tool_calls"]) else { panic!("{choice}") };
    assert_eq!(
        (&choice["finish_reason"], &choice["message"]["content"]),
        (&json!("tool_calls"), &Value::Null)
    );
    assert_eq!((&call["type"], &call["function"]["name"]), (&json!("function"), &json!("clock")));
    assert_fits(&call["function"]["arguments"]);

    let streamed = |field: &str| joined(&chunks, &format!("/choices/0/delta/tool_calls/0/{field}"));
    assert_eq!(
        (streamed("type").as_str(), streamed("function/name").as_str()),
        ("function", "clock")
    );
    assert_eq!(streamed("function/arguments"), call["function"]["arguments"]);
    assert!(!streamed("id").is_empty() && joined(&chunks, "/choices/0/delta/content").is_empty());
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "tool_calls");
}

#[test]
fn reasoning_is_kept_apart_and_template_arguments_reach_the_template() {
    let launch = Launch::new(Model::Qwen3);
    let template = launch.path("thinking.jinja");
    let source = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
        {% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}";
    std::fs::write(&template, source).unwrap();
    let server = launch.set("--chat-template", template).start();
    let thinking = json!({"chat_template_kwargs": {"enable_thinking": true}, "max_tokens": 5, "ignore_eos": true});
    let request = sampled(with(&thinking, json!({"messages": [user("Why?")]})));

    let message = server.chat(request.clone())["choices"][0]["message"].take();
    let chunks: Vec<_> = server.stream(CHAT, request).collect();
    let response =
        server.post("/v1/responses", sampled(with(&thinking, json!({"input": "Why?"})))).ok();

    assert_eq!(message["content"], "");
    assert_eq!(joined(&chunks, "/choices/0/delta/reasoning_content"), message["reasoning_content"]);
    assert_eq!(response["output"][0]["type"], "reasoning");
    assert_eq!(response["output"][0]["content"][0]["text"], message["reasoning_content"]);
    assert!(response["usage"]["output_tokens_details"]["reasoning_tokens"].as_u64().unwrap() > 0);
    assert!(
        server.chat(sampled(json!({"max_tokens": 5})))["choices"][0]["message"]
            .get("reasoning_content")
            .is_none()
    );
}
