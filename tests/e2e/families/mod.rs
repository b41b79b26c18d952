//! Chat templates, and the formats in which models reason and call tools.

mod continuing;

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn assistant(content: &str) -> Value {
    json!({"role": "assistant", "content": content})
}
