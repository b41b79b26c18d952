//! A response's input items as chat messages. The reasoning, text and calls that one reply was split
//! into become one message again, so that an echoed reply renders as it was written.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::toolset::{INPUT, Toolset};
use crate::domain::{Message, Role, Segment, ToolCall};
use crate::http::body::TextOrList;
use crate::http::error::{ApiError, ApiResult};

use crate::http::wire::check::required;
use crate::http::wire::messages::{
    ChatRole, ContentPart, PICTURE_KINDS, arguments_text, message, picture_source,
};
use crate::http::wire::parts::{Intake, Site, arguments};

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
    /// Text, or parts. A stand-in takes the place of a part that the model cannot read.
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
    intake: &mut Intake,
) -> ApiResult<Vec<Message>> {
    let count = items.len();
    let mut messages = Vec::new();
    for (at, item) in items.into_iter().enumerate() {
        add(&mut messages, &format!("{name}[{at}]"), item, tools, at + 1 == count, intake)?;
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
    intake: &mut Intake,
) -> ApiResult<()> {
    let field = |name: &str| format!("{place}.{name}");
    let mut read = |role, content: Option<_>, can_be_mended: bool| match content {
        None if !can_be_mended => Ok(Message::new(role, "")),
        content => {
            let field = &field("content");
            message(Site { field, role, can_be_mended }, required(field, content)?, intake)
        }
    };
    let mut call = |name: String, arguments: String| {
        let id = item.call_id.clone().or(item.id.clone()).unwrap_or_default();
        let name = tools.shown_name(item.namespace.clone(), name);
        reply(messages, |_| true).tool_calls.push(ToolCall { id, name, arguments });
    };
    match item.r#type.as_deref().unwrap_or("message") {
        "message" => {
            let role = required(&field("role"), item.role)?.into();
            let said = read(role, item.content, is_last)?;
            match role {
                Role::Assistant => {
                    reply(messages, |open| open.content.is_empty()).content = said.content
                }
                _ => messages.push(said),
            }
        }
        "agent_message" => {
            let heading = item.author.map(|author| format!("Message from {author}:\n"));
            let mut whole = Message::new(Role::User, heading.unwrap_or_default());
            whole.extend(read(Role::User, item.content, false)?);
            messages.push(whole);
        }
        "reasoning" => match read(Role::Assistant, item.content, false)?.content {
            // Another server's reasoning is only a summary or ciphertext, which no template can use.
            none if none.is_empty() => intake.omitted.note("reasoning"),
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
            ..result(&field("output"), item.output.unwrap_or_default(), intake)?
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
        kind => intake.omitted.note(kind),
    }
    Ok(())
}

fn result(place: &str, output: Value, intake: &mut Intake) -> ApiResult<Message> {
    let parts = match output {
        Value::Null => Vec::new(),
        Value::String(text) => return Ok(Message::new(Role::Tool, text)),
        Value::Array(parts) => parts,
        other => return Ok(Message::new(Role::Tool, other.to_string())),
    };
    let read = |(at, mut part): (usize, Value)| {
        let site =
            Site { field: &format!("{place}[{at}]"), role: Role::Tool, can_be_mended: false };
        match (part["text"].as_str(), part["type"].as_str().map(str::to_owned)) {
            (Some(text), _) => Ok(Segment::Text(text.to_owned())),
            (None, Some(kind)) if PICTURE_KINDS.contains(&kind.as_str()) => {
                intake.picture(site, &kind, picture_source(part["image_url"].take()))
            }
            (None, Some(kind)) => intake.unreadable(site, &kind),
            (None, None) => Ok(Segment::Text(part.to_string())),
        }
    };
    let segments = parts.into_iter().enumerate().map(read).collect::<ApiResult<Vec<_>>>()?;
    Ok(Message::of_segments(Role::Tool, segments))
}

/// The assistant's message that the list ends with if it `has_room`, or else a new one.
fn reply(messages: &mut Vec<Message>, has_room: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("one was there or was just added")
}
