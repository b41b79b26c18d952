//! What coding agents need of the server: sessions, long prompts, and prompts that part.

mod long_prompts;
mod parting;
mod sessions;

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn system(text: impl Into<String>) -> Value {
    json!({"role": "system", "content": text.into()})
}

fn ask(messages: impl Into<Value>, extra: Value) -> Value {
    with(
        json!({"messages": messages.into(), "max_tokens": 3, "temperature": 0, "ignore_eos": true}),
        extra,
    )
}

fn count(reply: &Value, name: &str) -> u64 {
    reply["reuse"][name].as_u64().unwrap()
}
