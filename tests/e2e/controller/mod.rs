//! What a controller needs of a conversation: to read it, select in it, branch it, retry, and go on.

mod branches;
mod choices;
mod fields;
mod histories;
mod items;
pub mod model;
mod retries;
mod selecting;
mod truncation;

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn turn(text: &str, extra: Value) -> Value {
    let request = json!({
        "conversation_id": "c", "messages": [user(text)], "history": "append",
        "max_tokens": 3, "temperature": 0, "ignore_eos": true,
    });
    with(request, extra)
}

/// The conversation `c` with turns that say these texts. Gives their states.
fn begin<const N: usize>(client: &Client, texts: [&str; N]) -> [Value; N] {
    std::array::from_fn(|at| {
        let history = if at == 0 { "full" } else { "append" };
        client.chat(turn(texts[at], json!({"history": history})))["state_id"].clone()
    })
}

fn about(extra: Value) -> Value {
    with(json!({"conversation_id": "c"}), extra)
}

/// What the user said in a snapshot of `c`, joined by spaces.
#[track_caller]
fn asked(client: &Client, choice: Value) -> String {
    let read = client.post("/get_messages", about(choice)).ok();
    let messages = read["messages"].as_array().unwrap().iter().filter(|it| it["role"] == "user");
    messages.map(|it| it["content"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn head(client: &Client) -> String {
    asked(client, json!({"head": true}))
}
