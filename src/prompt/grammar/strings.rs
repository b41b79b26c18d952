//! Strings that are written as they are, with no escapes.

use serde_json::Value;

use super::{Lark, literal, one_of, regex};
use crate::domain::Result;
use crate::prompt::schema::{Schema, Types, list, pattern};

pub const ANY_TEXT: &str = "/(?s:.*)/";

impl Lark {
    /// A terminal for the strings that fit `part`, if any do. It is `ANY_TEXT` if all do.
    pub(super) fn text(&mut self, schema: &Schema, part: &Value) -> Result<Option<String>> {
        if !schema.typing().of(part).has(Types::STRING) {
            return Ok(None);
        }
        let mut conditions = Vec::new();
        if let Some(values) = part["enum"].as_array() {
            conditions.push(one_of(&Vec::from_iter(
                values.iter().filter_map(Value::as_str).map(literal),
            )));
        }
        conditions.extend(part["pattern"].as_str().map(|exact| regex(pattern::unanchored(exact))));
        if part.get("minLength").or(part.get("maxLength")).is_some() {
            let least = part["minLength"].as_u64().unwrap_or(0);
            let most = part["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
            conditions.push(format!("/(?s:.{{{least},{most}}})/"));
        }
        for condition in schema.target(part).into_iter().chain(list(part, "allOf")) {
            conditions.extend(self.text(schema, condition)?);
        }
        let mut choices = Vec::new();
        for choice in list(part, "anyOf") {
            choices.extend(self.text(schema, choice)?);
        }
        if !choices.is_empty() && !choices.iter().any(|choice| choice == ANY_TEXT) {
            conditions.push(one_of(&choices));
        }
        conditions.retain(|condition| condition != ANY_TEXT);
        if conditions.is_empty() {
            return Ok(Some(ANY_TEXT.into()));
        }
        self.terminal(conditions.join(" & ")).map(Some)
    }

    /// `text`, and then the markup that ends it, which it therefore cannot hold.
    pub(super) fn closed(&mut self, text: &str, close: &str) -> Result<String> {
        // A line break before the markup matters only if the text must not end with one.
        let close = if text == ANY_TEXT { close.trim_start() } else { close };
        let markup = if close.trim().is_empty() { close } else { close.trim() };
        self.terminal(format!(
            "({text} & ~({ANY_TEXT} {} {ANY_TEXT})) {}",
            literal(markup),
            literal(close)
        ))
    }
}
