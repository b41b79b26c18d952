//! What the server tells of its reuse: in replies, in the terminal and in the console.

mod browser;
mod lists;
mod misses;
mod terminal;

use crate::support::*;

/// A chat whose system prompt names a day before some 600 tokens that never change.
fn dated(day: &str, extra: Value) -> Value {
    let system =
        json!({"role": "system", "content": format!("Today is {day}. {}", filler(0, 600))});
    with(json!({"messages": [system, user("Hi")], "max_tokens": 2, "temperature": 0}), extra)
}
