//! A turn that was answered is never lost, and what was deleted is gone.

mod deleting;
mod outages;
mod replay;
mod room;
mod turns;

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn turn(conversation: &str, text: &str, history: &str) -> Value {
    json!({
        "conversation_id": conversation, "messages": [user(text)], "history": history,
        "max_tokens": 4, "temperature": 0, "ignore_eos": true,
    })
}

fn info(client: &Client, conversation: &str) -> Value {
    client.post("/get_snapshot_info", json!({"conversation_id": conversation})).ok()
}
