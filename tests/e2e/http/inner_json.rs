//! JSON that travels inside a JSON string, where the limits on the body do not see it.

use reqwest::Method;

use super::{CHAT, hello};
use crate::support::{Model, Reply, Server, Value, json, user};

const RESERVED: &str = "$serde_json::private::RawValue";

fn after_a_call(arguments: &str) -> Value {
    let call = json!({"id": "1", "function": {"name": "f", "arguments": arguments}});
    let messages = json!([user("Hi"), {"role": "assistant", "tool_calls": [call]}, user("So?")]);
    json!({"messages": messages, "max_tokens": 1})
}

#[test]
fn the_key_under_which_the_json_library_would_parse_text_is_refused() {
    let server = Server::start(Model::Llama);
    for key in [RESERVED.to_owned(), RESERVED.replace('$', r"\u0024")] {
        let object = format!(r#"{{"{key}" : "{{}}"}}"#);
        let body = format!(r#"{{"text": "\"", "unknown": [{object}]}}"#);
        let in_body = Reply::of(server.request(Method::POST, "/generate").body(body));
        let in_schema = server.post(CHAT, hello(json!({"json_schema": object})));
        for refusal in [in_body, in_schema] {
            assert!(refusal.error(400, "invalid_request").contains("is reserved"));
        }
    }
    let as_text = [user(RESERVED), user(format!(r#""{RESERVED}": 1"#))];
    server.chat(hello(json!({"messages": as_text})));
}

#[test]
fn crowded_tool_arguments_are_refused_before_they_are_parsed() {
    let server = Server::start(Model::Qwen3);
    let crowded = after_a_call(&format!("{{\"a\": [{}0]}}", "0,".repeat(500_000)));
    assert!(server.post(CHAT, crowded).error(413, "too_large").contains("`arguments`"));
    server.chat(after_a_call("{\"a\": [0, 0]}"));
}
