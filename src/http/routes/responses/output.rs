//! The shapes of a response and of its stream's events.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::domain::{RequestId, Sampling, Timestamp};
use crate::http::body::TextOrList;
use crate::http::wire::envelope::unix_seconds;
use crate::http::wire::logprobs::Logprob;
use crate::http::wire::parts::OmittedContent;
use crate::http::wire::report::Report;
use crate::http::wire::sampling::Truncation;
use crate::prompt::{OutputFormat, ToolChoice};
use crate::service::{Completion, Output, ResponseOptions};

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseObject {
    pub id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    pub status: Status,
    pub output: Vec<OutputItem>,
    pub error: Option<ResponseError>,
    pub incomplete_details: Option<IncompleteDetails>,
    pub usage: Option<ResponseUsage>,
    #[serde(flatten)]
    pub echo: Echo,
    #[serde(flatten)]
    pub report: Option<Report>,
}

impl ResponseObject {
    pub fn new(id: &RequestId, created: Timestamp, model: &str, echo: Echo) -> Self {
        Self {
            id: id.to_string(),
            object: "response",
            created_at: unix_seconds(created),
            model: model.to_owned(),
            status: Status::InProgress,
            output: Vec::new(),
            error: None,
            incomplete_details: None,
            usage: None,
            echo,
            report: None,
        }
    }
}

/// The settings that a response repeats. They are stored with it.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Echo {
    instructions: Option<String>,
    previous_response_id: Option<String>,
    max_output_tokens: Option<u32>,
    temperature: f32,
    top_p: f32,
    pub tools: Vec<Value>,
    /// The types of the hosted tools, which the model was not offered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub omitted_tools: Vec<String>,
    #[serde(default, skip_serializing_if = "OmittedContent::is_empty")]
    #[schema(required = false)]
    pub omitted_content: OmittedContent,
    #[serde(default)]
    pub reasoning: ReasoningOptions,
    /// The request only computed its prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub prewarm: bool,
    tool_choice: Value,
    parallel_tool_calls: bool,
    text: Value,
    #[schema(value_type = Object)]
    metadata: Map<String, Value>,
    pub truncation: Truncation,
    pub store: bool,
    pub conversation: Option<ConversationRef>,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ReasoningOptions {
    /// Passed to the chat template as `reasoning_effort`.
    pub effort: Option<String>,
    /// Only echoed. The reasoning is returned whole.
    summary: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct ConversationRef {
    pub id: String,
}

impl Default for Echo {
    fn default() -> Self {
        Self::new(&ResponseOptions::default(), &Output::default(), Sampling::default(), Map::new())
    }
}

impl Echo {
    pub fn new(
        options: &ResponseOptions,
        output: &Output,
        defaults: Sampling,
        metadata: Map<String, Value>,
    ) -> Self {
        let sampling = output.sampling.over(defaults);
        let format = match &output.format {
            OutputFormat::Text => json!({"type": "text"}),
            OutputFormat::JsonObject => json!({"type": "json_object"}),
            OutputFormat::JsonSchema(schema) => {
                json!({"type": "json_schema", "name": "output", "schema": schema})
            }
        };
        Self {
            instructions: options.instructions.clone(),
            previous_response_id: options.previous.as_ref().map(ToString::to_string),
            max_output_tokens: output.max_tokens,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            tools: Vec::new(),
            omitted_tools: Vec::new(),
            omitted_content: OmittedContent::default(),
            reasoning: ReasoningOptions::default(),
            prewarm: false,
            tool_choice: match &output.tool_choice {
                ToolChoice::Auto => "auto".into(),
                ToolChoice::None => "none".into(),
                ToolChoice::Required => "required".into(),
                ToolChoice::Named(name) => json!({"type": "function", "name": name}),
            },
            parallel_tool_calls: output.tool_choice == ToolChoice::Auto && !output.one_call,
            text: json!({"format": format}),
            metadata,
            truncation: if output.truncate { Truncation::Auto } else { Truncation::Disabled },
            store: true,
            conversation: None,
        }
    }

    /// Adds what the request said of its schema.
    pub fn label_format(&mut self, label: Map<String, Value>) {
        if let Some(format) =
            self.text["format"].as_object_mut().filter(|it| it.contains_key("schema"))
        {
            format.extend(label);
        }
    }
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseError {
    pub code: &'static str,
    pub message: String,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct IncompleteDetails {
    /// `max_output_tokens`, or null after a pause or an abort.
    pub reason: Option<&'static str>,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseUsage {
    input_tokens: u32,
    input_tokens_details: InputDetails,
    output_tokens: u32,
    output_tokens_details: ReasoningTokens,
    total_tokens: u32,
}

#[derive(Clone, Serialize, ToSchema)]
struct InputDetails {
    cached_tokens: u32,
    /// Those that were computed, and kept for later requests.
    cache_write_tokens: u32,
}

#[derive(Clone, Serialize, ToSchema)]
struct ReasoningTokens {
    reasoning_tokens: u32,
}

impl ResponseUsage {
    pub fn new(completion: &Completion, reasoning_tokens: u32, is_stored: bool) -> Self {
        let output_tokens = completion.output_ids.len() as u32;
        Self {
            input_tokens: completion.prompt_tokens,
            input_tokens_details: InputDetails {
                cached_tokens: completion.reuse.reused_tokens,
                cache_write_tokens: if is_stored { completion.reuse.computed_tokens } else { 0 },
            },
            output_tokens,
            output_tokens_details: ReasoningTokens { reasoning_tokens },
            total_tokens: completion.prompt_tokens + output_tokens,
        }
    }
}

#[derive(Clone, Serialize, ToSchema)]
pub struct OutputItem {
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    pub body: ItemBody,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody {
    Reasoning {
        summary: Vec<Value>,
        content: Vec<OutputPart>,
    },
    Message {
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        call_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        name: String,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        name: String,
        input: String,
    },
    FunctionCallOutput {
        call_id: String,
        /// A list if it has pictures.
        output: TextOrList<OutputPart>,
    },
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    OutputText { text: String, annotations: Vec<Value>, logprobs: Vec<Logprob> },
    ReasoningText { text: String },
    InputText { text: String },
    InputImage { image_url: String, detail: &'static str },
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    /// Also the event's name, such as `response.output_text.delta`.
    pub r#type: &'static str,
    pub sequence_number: u64,
    #[serde(flatten)]
    pub fields: EventFields,
}

/// Each type of event has some of these.
#[derive(Default, Serialize, ToSchema)]
pub struct EventFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<ResponseObject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item: Option<OutputItem>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<OutputPart>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delta: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<Logprob>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<String>,
}
