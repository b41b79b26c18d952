//! Chat messages in OpenAI's shape, both ways.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::check::{at_most, ensure, json_at_most, required};
use super::parts::{Intake, Site};
use super::pictures::{Source, data_url};
use super::tools;
use crate::domain::{Chat, Message, Role, Segment, ToolCall};
use crate::http::body::TextOrList;
use crate::http::error::ApiResult;
use crate::http::limits;

#[derive(Deserialize, ToSchema)]
pub struct ChatFields {
    pub messages: Option<Vec<ChatMessage>>,
    /// Function tools.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Map<String, Value>>>,
    /// Further variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Passed to the chat template. `none` also turns `enable_thinking` off.
    reasoning_effort: Option<String>,
}

impl ChatFields {
    pub fn read(self, intake: &mut Intake) -> ApiResult<Chat> {
        let messages = required("messages", self.messages)?;
        ensure(!messages.is_empty(), "messages", "the list is empty; send at least one message")?;
        at_most("messages", messages.len(), limits::MESSAGES, "messages")?;
        let last = messages.len() - 1;
        Ok(Chat {
            messages: messages
                .into_iter()
                .enumerate()
                .map(|(at, message)| message.read(at, at == last, intake))
                .collect::<ApiResult<_>>()?,
            tools: tools::definitions(self.tools.unwrap_or_default())?,
            template_arguments: template_arguments(
                self.chat_template_kwargs,
                self.reasoning_effort,
            )?,
        })
    }
}

pub fn template_arguments(
    given: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
) -> ApiResult<Map<String, Value>> {
    let mut arguments = given.unwrap_or_default();
    json_at_most("chat_template_kwargs", &arguments, limits::FREE_FORM_BYTES)?;
    arguments.retain(|_, value| !value.is_null());
    if let Some(effort) = reasoning_effort {
        if effort == "none" {
            arguments.entry("enable_thinking").or_insert(false.into());
        }
        arguments.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(arguments)
}

#[derive(Deserialize, ToSchema)]
pub struct ChatMessage {
    role: ChatRole,
    content: Option<TextOrList<ContentPart>>,
    name: Option<String>,
    reasoning_content: Option<String>,
    /// Another name for `reasoning_content`.
    reasoning: Option<String>,
    tool_calls: Option<Vec<EchoedCall>>,
    tool_call_id: Option<String>,
    /// The older form of one tool call.
    function_call: Option<EchoedFunction>,
    /// Stands for the content of a reply that has none.
    refusal: Option<String>,
    /// Another server's spoken reply, which is left out.
    audio: Option<Value>,
}

impl ChatMessage {
    /// A client can mend its newest message, but would send a flaw in any other with every turn.
    fn read(self, at: usize, is_last: bool, intake: &mut Intake) -> ApiResult<Message> {
        let field = format!("messages[{at}].content");
        let role = self.role.into();
        let can_be_mended = is_last && matches!(role, Role::System | Role::User);
        let said = match self.content {
            None if !can_be_mended => Message::new(role, self.refusal.unwrap_or_default()),
            content => {
                let site = Site { field: &field, role, can_be_mended };
                message(site, required(&field, content)?, intake)?
            }
        };
        if self.audio.is_some() {
            intake.omitted.note("audio");
        }
        let call = |EchoedCall { id, function, custom }| {
            let EchoedFunction { name, arguments, input } = function.or(custom).unwrap_or_default();
            let arguments = arguments.or(input.map(|input| json!({"input": input})));
            ToolCall {
                id: id.unwrap_or_default(),
                name: name.unwrap_or_default(),
                arguments: arguments_text(arguments),
            }
        };
        let older =
            self.function_call.map(|it| EchoedCall { id: None, function: Some(it), custom: None });
        Ok(Message {
            name: self.name,
            reasoning: self.reasoning_content.or(self.reasoning).filter(|text| !text.is_empty()),
            tool_calls: self.tool_calls.into_iter().flatten().chain(older).map(call).collect(),
            tool_call_id: self.tool_call_id,
            ..said
        })
    }
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChatRole {
    System,
    Developer,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

impl From<ChatRole> for Role {
    fn from(role: ChatRole) -> Self {
        match role {
            ChatRole::System | ChatRole::Developer => Self::System,
            ChatRole::User => Self::User,
            ChatRole::Assistant => Self::Assistant,
            ChatRole::Tool => Self::Tool,
        }
    }
}

/// Text, or a picture if the model sees.
#[derive(Deserialize, ToSchema)]
pub struct ContentPart {
    r#type: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    /// For `image_url` and `input_image`: a `data:` URL, alone or as the `url` of an object.
    image_url: Option<Value>,
}

/// The kinds of part that are pictures, in chat completions and in responses.
pub const PICTURE_KINDS: [&str; 2] = ["image_url", "input_image"];

pub fn picture_source(image_url: Value) -> Source {
    let url = match image_url {
        Value::Object(mut fields) => fields.remove("url").unwrap_or_default(),
        url => url,
    };
    Source::of_url(serde_json::from_value(url).ok())
}

/// Parts are joined with newlines.
pub fn text(field: &str, content: TextOrList<ContentPart>) -> ApiResult<String> {
    let site = Site { field, role: Role::User, can_be_mended: true };
    message(site, content, &mut Intake::new(false)).map(|message| message.content)
}

/// Unless it can be mended, a few words take the place of each part that the model cannot read, and
/// reasoning is left out.
pub fn message(
    site: Site<'_>,
    content: TextOrList<ContentPart>,
    intake: &mut Intake,
) -> ApiResult<Message> {
    let parts = match content {
        TextOrList::Text(text) => return Ok(Message::new(site.role, text)),
        TextOrList::List(parts) => parts,
    };
    let mut segments = Vec::new();
    for (at, part) in parts.into_iter().enumerate() {
        let field = &format!("{}[{at}]", site.field);
        let site = Site { field, ..site };
        match part.r#type.as_deref() {
            None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "refusal") => {
                match part.text.or(part.refusal) {
                    None if !site.can_be_mended => {}
                    text => segments.push(Segment::Text(required(&format!("{field}.text"), text)?)),
                }
            }
            Some(kind @ ("thinking" | "redacted_thinking" | "reasoning"))
                if !site.can_be_mended =>
            {
                intake.omitted.note(kind)
            }
            Some(kind) if PICTURE_KINDS.contains(&kind) => {
                let source = picture_source(part.image_url.unwrap_or_default());
                segments.push(intake.picture(site, kind, source)?);
            }
            Some(kind) => segments.push(intake.unreadable(site, kind)?),
        }
    }
    Ok(Message::of_segments(site.role, segments))
}

#[derive(Deserialize, ToSchema)]
struct EchoedCall {
    id: Option<String>,
    function: Option<EchoedFunction>,
    /// A call to a tool that takes free text.
    custom: Option<EchoedFunction>,
}

#[derive(Default, Deserialize, ToSchema)]
struct EchoedFunction {
    name: Option<String>,
    /// JSON text, or the object itself.
    arguments: Option<Value>,
    input: Option<String>,
}

pub fn arguments_text(arguments: Option<Value>) -> String {
    match arguments {
        None => "{}".to_owned(),
        Some(Value::String(text)) => text,
        Some(parsed) => parsed.to_string(),
    }
}

/// A message as it can be sent again.
#[derive(Serialize, ToSchema)]
pub struct StoredMessage {
    role: &'static str,
    /// A list if it has pictures. Null when a reply is only tool calls.
    content: Option<TextOrList<StoredPart>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<AssistantCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StoredPart {
    Text { text: String },
    ImageUrl { image_url: StoredPicture },
}

#[derive(Serialize, ToSchema)]
pub struct StoredPicture {
    /// The file that was sent, as a `data:` URL.
    url: String,
}

impl From<Segment> for StoredPart {
    fn from(segment: Segment) -> Self {
        match segment {
            Segment::Text(text) => Self::Text { text },
            Segment::Picture(picture) => {
                Self::ImageUrl { image_url: StoredPicture { url: data_url(&picture) } }
            }
        }
    }
}

impl From<Message> for StoredMessage {
    fn from(mut message: Message) -> Self {
        let segments = (!message.pictures.is_empty()).then(|| message.segments());
        let parts = segments.map(|all| TextOrList::List(all.into_iter().map(Into::into).collect()));
        let name = message.name.take();
        let tool_call_id = message.tool_call_id.take();
        let AssistantMessage { role, content, reasoning_content, tool_calls } = message.into();
        let content = parts.or(content.map(TextOrList::Text));
        Self { role, content, reasoning_content, tool_calls, name, tool_call_id }
    }
}

#[derive(Serialize, ToSchema)]
pub struct AssistantMessage {
    role: &'static str,
    /// Null when the reply is only tool calls.
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<AssistantCall>,
}

#[derive(Serialize, ToSchema)]
struct AssistantCall {
    id: String,
    r#type: &'static str,
    function: CalledFunction,
}

#[derive(Serialize, ToSchema)]
struct CalledFunction {
    name: String,
    /// JSON text, as the model wrote it.
    arguments: String,
}

impl From<Message> for AssistantMessage {
    fn from(message: Message) -> Self {
        let call = |ToolCall { id, name, arguments }| AssistantCall {
            id,
            r#type: "function",
            function: CalledFunction { name, arguments },
        };
        Self {
            role: message.role.into(),
            content: (!message.content.is_empty() || message.tool_calls.is_empty())
                .then_some(message.content),
            reasoning_content: message.reasoning,
            tool_calls: message.tool_calls.into_iter().map(call).collect(),
        }
    }
}
