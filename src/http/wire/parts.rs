//! Parts of a history that reach us in another form than the model read or wrote them.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::domain::{Chat, parse_json};
use crate::http::limits;
use crate::prompt::dumps;

/// The types of the items, blocks and parts in the request that the model was not shown.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct OmittedContent(Vec<String>);

impl OmittedContent {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn note(&mut self, kind: &str) {
        let kind = format!("{kind:.40}");
        if self.0.len() < limits::OMITTED_KINDS && !self.0.contains(&kind) {
            self.0.push(kind);
        }
    }

    /// Notes it, and gives the words that take its place in the prompt.
    pub fn stand_in(&mut self, kind: &str) -> String {
        self.note(kind);
        format!("[{kind:.40} left out]")
    }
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
