//! Parts of a history that reach us in another form than the model read or wrote them.

use serde_json::Value;

use crate::domain::{Chat, parse_json};
use crate::prompt::dumps;

/// Takes the place of what is not text.
pub fn stand_in(kind: &str) -> String {
    format!("[{kind:.40} left out]")
}

/// A call's arguments that came back parsed, spaced as models write them.
pub fn arguments(parsed: &Value) -> String {
    dumps(parsed).unwrap_or_else(|_| parsed.to_string())
}

/// Spaces every call's arguments so, for a client that has written them anew.
pub fn respace_arguments(chat: &mut Chat) {
    for call in chat.messages.iter_mut().flat_map(|message| &mut message.tool_calls) {
        if let Ok(parsed) = parse_json(&call.arguments) {
            call.arguments = arguments(&parsed);
        }
    }
}
