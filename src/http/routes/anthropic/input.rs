//! Anthropic's messages and tools as a chat. The blocks that one reply was split into become one
//! message again, so that an echoed reply renders as it was written.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::domain::{Message, Role, Segment, ToolCall};
use crate::http::body::TextOrList;
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::check::{at_most, ensure, required};
use crate::http::wire::messages::ChatRole;
use crate::http::wire::parts::{Intake, Site, arguments};
use crate::http::wire::pictures::Source;
use crate::http::wire::tools::definitions;
use crate::prompt::ToolChoice;
use crate::service::Output;

/// Claude Code begins its system prompt with such a line. It differs between sessions, and would
/// keep them from sharing anything.
const BILLING: &str = "x-anthropic-billing-header:";
/// Opens the result of a call that failed.
const FAILED: &str = "Error: ";

#[derive(Deserialize, ToSchema)]
pub struct InputMessage {
    /// A `system` message stays where it is.
    role: ChatRole,
    content: TextOrList<InputBlock>,
}

#[derive(Deserialize, ToSchema)]
pub struct InputBlock {
    /// `text`, `thinking`, `tool_use`, `tool_result`, `search_result`, `compaction`, a `document`
    /// of text, or an `image` if the model sees. Others are left out.
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    /// Text, or blocks.
    content: Option<Value>,
    is_error: Option<bool>,
    /// A document's contents, a picture's `base64` data, or where a search result is from.
    source: Option<Value>,
    title: Option<String>,
    context: Option<String>,
}

impl InputBlock {
    /// What the model reads of it, if it is a picture or of a kind that consists of text.
    fn into_segments(self, site: Site<'_>, intake: &mut Intake) -> ApiResult<Option<Vec<Segment>>> {
        let mut source = self.source.unwrap_or_default();
        let (origin, body) = match (self.r#type.as_str(), source["type"].as_str()) {
            ("image", _) if site.role != Role::Assistant => {
                return Ok(Some(vec![intake.picture(site, "image", picture_source(source))?]));
            }
            ("search_result", _) => (source.as_str().map(str::to_owned), self.content),
            ("compaction", _) => (None, self.content),
            ("document", Some("text")) => (None, source.get_mut("data").map(Value::take)),
            ("document", Some("content")) => (None, source.get_mut("content").map(Value::take)),
            _ => return Ok(self.text.map(|text| vec![Segment::Text(text)])),
        };
        let Some(body) = body.and_then(|body| TextOrList::deserialize(body).ok()) else {
            return Ok(None);
        };
        let heading = [self.title, origin, self.context].into_iter().flatten().map(Segment::Text);
        Ok(Some(heading.chain(segments(body, site.field, site.role, intake)?).collect()))
    }
}

fn picture_source(mut source: Value) -> Source {
    let mut text = |key| serde_json::from_value(source.get_mut(key)?.take()).ok();
    text("data").map_or_else(|| Source::of_url(text("url")), Source::Base64)
}

/// Those of the blocks within another block, or of the system prompt.
fn segments(
    content: TextOrList<InputBlock>,
    place: &str,
    role: Role,
    intake: &mut Intake,
) -> ApiResult<Vec<Segment>> {
    let blocks = match content {
        TextOrList::Text(text) => return Ok(vec![Segment::Text(text)]),
        TextOrList::List(blocks) => blocks,
    };
    let mut segments = Vec::new();
    for (at, block) in blocks.into_iter().enumerate() {
        let site = Site { field: &format!("{place}[{at}]"), role, can_be_mended: false };
        let kind = block.r#type.clone();
        match block.into_segments(site, intake)? {
            Some(read) => segments.extend(read),
            None => segments.push(intake.unreadable(site, &kind)?),
        }
    }
    Ok(segments)
}

pub fn messages(
    system: Option<TextOrList<InputBlock>>,
    given: Vec<InputMessage>,
    intake: &mut Intake,
) -> ApiResult<Vec<Message>> {
    ensure(!given.is_empty(), "messages", "the list is empty; send at least one message")?;
    let without_billing = |text: String| match text.strip_prefix(BILLING) {
        Some(rest) => rest.split_once('\n').map(|(_, rest)| rest.trim_start().to_owned()),
        None => Some(text),
    };
    let system: Vec<_> = system
        .map_or(Ok(Vec::new()), |system| segments(system, "system", Role::System, intake))?
        .into_iter()
        .filter_map(Segment::into_text)
        .filter_map(without_billing)
        .filter(|it| !it.is_empty())
        .collect();
    let mut messages =
        Vec::from_iter((!system.is_empty()).then(|| Message::new(Role::System, system.join("\n"))));
    let last = given.len() - 1;
    for (at, InputMessage { role, content }) in given.into_iter().enumerate() {
        match content {
            TextOrList::Text(text) => messages.push(Message::new(role.into(), text)),
            TextOrList::List(blocks) => add(
                &mut messages,
                &format!("messages[{at}].content"),
                role.into(),
                blocks,
                at == last,
                intake,
            )?,
        }
    }
    at_most("messages", messages.len(), limits::MESSAGES, "messages and results")?;
    Ok(messages)
}

/// Each result is a message of its own. What cannot be read is refused only where a person has just
/// sent it, since an agent would send it again with every turn.
fn add(
    messages: &mut Vec<Message>,
    place: &str,
    role: Role,
    blocks: Vec<InputBlock>,
    is_last: bool,
    intake: &mut Intake,
) -> ApiResult<()> {
    let can_be_mended =
        is_last && role == Role::User && blocks.iter().all(|it| it.r#type != "tool_result");
    let before = messages.len();
    let mut own = Message::new(role, "");
    let mut parts = Vec::new();
    for (at, block) in blocks.into_iter().enumerate() {
        let field = |name: &str| format!("{place}[{at}].{name}");
        let kind = block.r#type.clone();
        match (kind.as_str(), role) {
            ("text", _) => parts.push(Segment::Text(required(&field("text"), block.text)?)),
            ("thinking", Role::Assistant) => {
                if let Some(text) = block.thinking.filter(|it| !it.is_empty()) {
                    own.reasoning.get_or_insert_default().push_str(&text);
                }
            }
            ("tool_use", Role::Assistant) => own.tool_calls.push(ToolCall {
                id: required(&field("id"), block.id)?,
                name: required(&field("name"), block.name)?,
                arguments: arguments(&block.input.unwrap_or_else(|| Map::new().into())),
            }),
            ("tool_result", Role::User) => {
                let content = block.content.map(serde_json::from_value).transpose();
                let content =
                    content.map_err(|error| ApiError::invalid(&field("content"), error))?;
                let content = content.unwrap_or(TextOrList::List(Vec::new()));
                let mut said = segments(content, &field("content"), Role::Tool, intake)?;
                if block.is_error == Some(true) {
                    match said.first_mut() {
                        Some(Segment::Text(text)) => text.insert_str(0, FAILED),
                        _ => said.insert(0, Segment::Text(FAILED.to_owned())),
                    }
                }
                let tool_call_id = Some(required(&field("tool_use_id"), block.tool_use_id)?);
                messages.push(Message { tool_call_id, ..Message::of_segments(Role::Tool, said) });
            }
            _ => {
                let can_be_mended = can_be_mended && ["image", "document"].contains(&kind.as_str());
                let at_fault = if kind == "image" && intake.sees { "source" } else { "type" };
                let site = Site { field: &field(at_fault), role, can_be_mended };
                match block.into_segments(site, intake)? {
                    Some(read) if role == Role::Assistant => {
                        parts.push(Segment::Text(Message::of_segments(role, read).content + "\n\n"))
                    }
                    Some(read) => parts.extend(read),
                    // Another server's hidden reasoning, or the work of its own tools.
                    None if role == Role::Assistant => intake.omitted.note(&kind),
                    None => parts.push(intake.unreadable(site, &kind)?),
                }
            }
        }
    }
    if !parts.is_empty() || messages.len() == before {
        messages.push(match role {
            Role::Assistant => Message {
                content: parts.into_iter().filter_map(Segment::into_text).collect(),
                ..own
            },
            _ => Message::of_segments(role, parts),
        });
    }
    Ok(())
}

/// The tools in the chat API's shape, and the types of those that were left out.
pub fn tools(given: Vec<Map<String, Value>>) -> ApiResult<(Vec<Value>, Vec<String>)> {
    at_most("tools", given.len(), limits::TOOLS, "tools")?;
    let (mut functions, mut omitted) = (Vec::new(), Vec::new());
    for mut tool in given {
        match tool.get("type").and_then(Value::as_str) {
            Some(kind) if kind != "custom" && !tool.contains_key("input_schema") => {
                omitted.push(format!("{kind:.64}"))
            }
            _ => {
                let names = [
                    ("name", "name"),
                    ("description", "description"),
                    ("parameters", "input_schema"),
                    ("strict", "strict"),
                ];
                let fields = names
                    .into_iter()
                    .filter_map(|(ours, theirs)| Some((ours.to_owned(), tool.remove(theirs)?)));
                functions.push(fields.collect());
            }
        }
    }
    Ok((definitions(functions)?, omitted))
}

#[derive(Deserialize, ToSchema)]
pub struct ToolChoiceParam {
    /// `auto`, `none`, `any` or `tool`. The last two give one call that fits its schema.
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

impl ToolChoiceParam {
    pub fn apply(self, tools: &[Value], output: &mut Output) -> ApiResult<()> {
        let has = |name: &String| tools.iter().any(|tool| tool["function"]["name"] == *name);
        output.one_call = self.disable_parallel_tool_use == Some(true);
        output.tool_choice = match (self.r#type.as_str(), self.name) {
            ("auto", _) => ToolChoice::Auto,
            ("none", _) => ToolChoice::None,
            ("any", _) if !tools.is_empty() => ToolChoice::Required,
            ("tool", Some(name)) if has(&name) => ToolChoice::Named(name),
            ("any" | "tool", _) => {
                return Err(ApiError::invalid(
                    "tool_choice",
                    "`tools` has no such tool with an `input_schema`",
                ));
            }
            _ => {
                return Err(ApiError::invalid(
                    "tool_choice.type",
                    "expected `auto`, `none`, `any` or `tool`",
                ));
            }
        };
        Ok(())
    }
}
