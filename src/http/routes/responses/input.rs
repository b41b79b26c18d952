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
use crate::http::wire::parts::{OmittedContent, arguments};

#[derive(Deserialize, ToSchema)]
pub struct InputItem {
    /// `message` (the default), `agent_message`, `reasoning`, a call that the client runs or its
    /// `_output`, `additional_tools` or `item_reference`. Others are left out.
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
    /// Who sent an `agent_message`.
    author: Option<String>,
    /// The arguments of a call to a shell.
    action: Option<Value>,
    /// The arguments of a call to apply a patch.
    operation: Option<Value>,
    /// Additional tools are offered with the request's own.
    tools: Option<Value>,
}

impl InputItem {
    /// Codex sends its tools in an item for the newest models that it knows.
    pub fn take_tools(&mut self) -> ApiResult<Vec<Map<String, Value>>> {
        let is_additional = self.r#type.as_deref() == Some("additional_tools");
        let tools = self.tools.take_if(|_| is_additional).map(serde_json::from_value).transpose();
        tools
            .map(Option::unwrap_or_default)
            .map_err(|error| ApiError::invalid("input[].tools", error))
    }

    pub fn reference(&self) -> Option<&str> {
        let is_reference =
            self.r#type.as_deref().map_or(self.role.is_none(), |it| it == "item_reference");
        self.id.as_deref().filter(|_| is_reference)
    }
}

/// `name` is the field that holds the items, in which no reference is left.
pub fn messages(
    name: &str,
    items: Vec<InputItem>,
    tools: &Toolset,
    omitted: &mut OmittedContent,
) -> ApiResult<Vec<Message>> {
    let count = items.len();
    let mut messages = Vec::new();
    for (at, item) in items.into_iter().enumerate() {
        add(&mut messages, &format!("{name}[{at}]"), item, tools, at + 1 == count, omitted)?;
    }
    Ok(messages)
}

/// A client can mend its last item, but would send a flaw in any other with every turn.
fn add(
    messages: &mut Vec<Message>,
    place: &str,
    item: InputItem,
    tools: &Toolset,
    is_last: bool,
    omitted: &mut OmittedContent,
) -> ApiResult<()> {
    let field = |name: &str| format!("{place}.{name}");
    let mut text_of =
        |content: Option<_>| content.map(|it| text_with_stand_ins(it, omitted)).unwrap_or_default();
    let mut call = |name: String, arguments: String| {
        let id = item.call_id.clone().or(item.id.clone()).unwrap_or_default();
        let name = tools.shown_name(item.namespace.clone(), name);
        reply(messages, |_| true).tool_calls.push(ToolCall { id, name, arguments });
    };
    match item.r#type.as_deref().unwrap_or("message") {
        "message" => {
            let role = required(&field("role"), item.role)?.into();
            let content = match is_last {
                true => text(&field("content"), required(&field("content"), item.content)?)?,
                false => text_of(item.content),
            };
            match role {
                Role::Assistant => {
                    reply(messages, |open| open.content.is_empty()).content = content
                }
                role => messages.push(Message::new(role, content)),
            }
        }
        "agent_message" => {
            let heading = item.author.map(|author| format!("Message from {author}:\n"));
            messages.push(Message::new(
                Role::User,
                heading.unwrap_or_default() + &text_of(item.content),
            ));
        }
        "reasoning" => match text_of(item.content) {
            // Another server's reasoning is only a summary or ciphertext, which no template can use.
            none if none.is_empty() => omitted.note("reasoning"),
            thought => reply(messages, |_| false).reasoning = Some(thought),
        },
        "function_call" => {
            call(required(&field("name"), item.name)?, arguments_text(item.arguments))
        }
        "custom_tool_call" => {
            let input = json!({INPUT: item.input.unwrap_or_default()});
            call(required(&field("name"), item.name)?, arguments(&input))
        }
        kind @ ("local_shell_call" | "shell_call" | "apply_patch_call") => {
            let given = item.action.or(item.operation).unwrap_or(json!({}));
            call(kind.trim_end_matches("_call").to_owned(), arguments(&given))
        }
        "function_call_output"
        | "custom_tool_call_output"
        | "local_shell_call_output"
        | "shell_call_output"
        | "apply_patch_call_output" => messages.push(Message {
            tool_call_id: item.call_id.or(item.id),
            ..Message::new(Role::Tool, result_text(item.output.unwrap_or_default(), omitted))
        }),
        "additional_tools" if item.tools.is_none() => {}
        "item_reference" => return Err(ApiError::invalid(&field("id"), "this field is required")),
        "compaction_trigger" if is_last => {
            return Err(ApiError::refused(
                &field("type"),
                "ask the model for a summary in a message",
            ));
        }
        // Another server's own state, or the work of its tools, which is in the messages that follow.
        kind => omitted.note(kind),
    }
    Ok(())
}

fn result_text(output: Value, omitted: &mut OmittedContent) -> String {
    let part = |part: Value| match (part["text"].as_str(), part["type"].as_str()) {
        (Some(text), _) => text.to_owned(),
        (None, Some(kind)) => omitted.stand_in(kind),
        (None, None) => part.to_string(),
    };
    match output {
        Value::Null => String::new(),
        Value::String(text) => text,
        Value::Array(parts) => Vec::from_iter(parts.into_iter().map(part)).join("\n"),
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
