//! Replicas that share a real S3-compatible bucket; tenants; encryption.

mod credentials;
mod mock_bucket;
mod privacy;
mod replicas;
mod router;
mod seaweed;
mod start_up;
mod transfers;

pub use seaweed::Seaweed;

use crate::support::{Client, Value, json, user};

const CHAT: &str = "/v1/chat/completions";

/// A greedy turn, with the log-probabilities that show whether two replies are the same.
fn turn(conversation: &str, text: &str, history: &str) -> Value {
    json!({
        "conversation_id": conversation, "messages": [user(text)], "history": history,
        "max_tokens": 6, "temperature": 0, "logprobs": true, "ignore_eos": true,
    })
}

fn listed(client: &Client, conversation: &str) -> usize {
    let listing = client.post("/list_snapshots", json!({"conversation_id": conversation})).ok();
    listing["snapshots"].as_array().unwrap().len()
}
