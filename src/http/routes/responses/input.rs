//! A response's input items as chat messages. The reasoning, text and calls that one reply was split
//! into become one message again, so that an echoed reply renders as it was written.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::toolset::{INPUT, Toolset};
use crate::domain::{Message, Role, ToolCall};
use crate::http::body::TextOrList;
use crate::http::error::{ApiError, ApiResult};

use crate::http::wire::check::required;
use crate::http::wire::messages::{
    ChatRole, ContentPart, arguments_text, text, text_with_stand_ins,
};
use crate::http::wire::parts::{arguments, stand_in};

#[derive(Deserialize, ToSchema)]
pub struct InputItem {
    /// `message` (the default), `reasoning`, `function_call`, `custom_tool_call`, either's `_output`,
    /// `additional_tools` or `item_reference`.
    r#type: Option<String>,
    /// For a reference, the stored item that it stands for.
    id: Option<String>,
    role: Option<ChatRole>,
    content: Option<TextOrList<ContentPart>>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<Value>,
    /// What a custom tool was called with.
    input: Option<String>,
    /// Text, or parts. A stand-in takes the place of a part that is not text.
    output: Option<Value>,
    /// Additional tools are offered with the request's own.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Map<String, Value>>>,
}

impl InputItem {
    /// Codex sends its tools in an item for the newest models that it knows.
    pub fn take_tools(&mut self) -> Vec<Map<String, Value>> {
        let is_additional = self.r#type.as_deref() == Some("additional_tools");
        self.tools.take_if(|_| is_additional).unwrap_or_default()
    }

    pub fn reference(&self) -> Option<&str> {
        let is_reference =
            self.r#type.as_deref().map_or(self.role.is_none(), |it| it == "item_reference");
        self.id.as_deref().filter(|_| is_reference)
    }
}

/// `name` is the field that holds the items, in which no reference is left.
pub fn messages(name: &str, items: Vec<InputItem>, tools: &Toolset) -> ApiResult<Vec<Message>> {
    let (mut messages, count) = (Vec::new(), items.len());
    for (at, item) in items.into_iter().enumerate() {
        add(&mut messages, &format!("{name}[{at}]"), item, tools, at + 1 == count)?;
    }
    Ok(messages)
}

/// A client can mend its last item, but would send an image in any other with every turn.
fn add(
    messages: &mut Vec<Message>,
    place: &str,
    item: InputItem,
    tools: &Toolset,
    is_last: bool,
) -> ApiResult<()> {
    let field = |name: &str| format!("{place}.{name}");
    let text_of = |name: &str, content| {
        let content = required(&field(name), content)?;
        if is_last { text(&field(name), content) } else { Ok(text_with_stand_ins(content)) }
    };
    match item.r#type.as_deref().unwrap_or("message") {
        "message" => {
            match (required(&field("role"), item.role)?.into(), text_of("content", item.content)?) {
                (Role::Assistant, content) => {
                    reply(messages, |open| open.content.is_empty()).content = content
                }
                (role, content) => messages.push(Message::new(role, content)),
            }
        }
        // Another server's reasoning is only a summary or ciphertext, which no template can use.
        "reasoning" if item.content.is_none() => {}
        "reasoning" => {
            reply(messages, |_| false).reasoning = Some(text_of("content", item.content)?)
        }
        kind @ ("function_call" | "custom_tool_call") => {
            reply(messages, |_| true).tool_calls.push(ToolCall {
                id: required(&field("call_id"), item.call_id)?,
                name: tools.shown_name(item.namespace, required(&field("name"), item.name)?),
                arguments: match kind {
                    "function_call" => arguments_text(item.arguments),
                    _ => arguments(&json!({INPUT: required(&field("input"), item.input)?})),
                },
            })
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(Message {
            tool_call_id: Some(required(&field("call_id"), item.call_id)?),
            ..Message::new(Role::Tool, result_text(required(&field("output"), item.output)?))
        }),
        // What another server's hosted tools did is in the messages that follow.
        "web_search_call"
        | "file_search_call"
        | "code_interpreter_call"
        | "image_generation_call"
        | "mcp_call"
        | "mcp_list_tools"
        | "tool_search_call"
        | "tool_search_output" => {}
        "additional_tools" if item.tools.is_none() => {}
        "item_reference" => return Err(ApiError::invalid(&field("id"), "this field is required")),
        kind => {
            let way_out =
                format_args!("send messages, function calls and their outputs, not `{kind:.40}`");
            return Err(ApiError::refused(&field("type"), way_out));
        }
    }
    Ok(())
}

fn result_text(output: Value) -> String {
    let part = |part: &Value| {
        part["text"]
            .as_str()
            .map_or_else(|| stand_in(part["type"].as_str().unwrap_or("part")), str::to_owned)
    };
    match output {
        Value::String(text) => text,
        Value::Array(parts) => Vec::from_iter(parts.iter().map(part)).join("\n"),
        other => other.to_string(),
    }
}

/// The assistant's message that the list ends with if it `has_room`, or else a new one.
fn reply(messages: &mut Vec<Message>, has_room: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("one was there or was just added")
}
