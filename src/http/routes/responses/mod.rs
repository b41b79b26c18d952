//! OpenAI's Responses API.

mod assembler;
mod input;
mod output;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use self::assembler::Assembler;
use self::input::InputItem;
use self::output::{Echo, ResponseObject, StreamEvent};
use super::SnapshotCall;
use crate::domain::Chat;
use crate::http::auth::Caller;
use crate::http::body::{Call, TextOrList, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::sse::{self, Frame};
use crate::http::wire::check::{ensure, json_at_most, name, required};
use crate::http::wire::messages::template_arguments;
use crate::http::wire::sampling::{FormatKind, SamplingParams};
use crate::http::wire::tools::{self, ToolChoiceFields};
use crate::http::wire::turn::TurnFields;
use crate::http::wire::{logprobs, refused};
use crate::service::{self, Event, GenerateRequest, Input, ResponseOptions, Service};

#[derive(Deserialize, ToSchema)]
struct ResponseFields {
    /// A user's message, or a list of messages, function calls and their outputs.
    input: Option<TextOrList<InputItem>>,
    /// This response's system prompt. It does not carry over to the next.
    instructions: Option<String>,
    /// The input follows this stored response. Using one twice forks it.
    previous_response_id: Option<String>,
    /// Function tools.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Map<String, Value>>>,
    max_output_tokens: Option<u32>,
    #[schema(inline)]
    text: Option<TextOptions>,
    #[schema(inline)]
    reasoning: Option<ReasoningOptions>,
    /// `message.output_text.logprobs` adds log-probabilities.
    include: Option<Vec<String>>,
    top_logprobs: Option<u32>,
    /// Further variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Echoed, and not stored.
    #[schema(value_type = Option<Object>)]
    metadata: Option<Map<String, Value>>,
    /// Answer with server-sent events.
    stream: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct TextOptions {
    #[schema(inline)]
    format: Option<TextFormat>,
}

#[derive(Deserialize, ToSchema)]
struct TextFormat {
    r#type: FormatKind,
    schema: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ReasoningOptions {
    /// Passed to the chat template as `reasoning_effort`.
    effort: Option<String>,
}

request!(ResponseRequest {
    own: ResponseFields,
    tools: ToolChoiceFields,
    sampling: SamplingParams,
    turn: TurnFields,
} refusing refused::GENERATION, refused::RESPONSES);

impl ResponseRequest {
    fn read(self, caller: Caller) -> ApiResult<(GenerateRequest, Echo)> {
        let own = self.own;
        let previous = name("previous_response_id", own.previous_response_id)?;
        let messages = own.input.map(input::messages).transpose()?.unwrap_or_default();
        let given = !messages.is_empty() || previous.is_some();
        ensure(given, "input", "this field, or `previous_response_id`, is required")?;
        let chat = Chat {
            messages,
            tools: tools::definitions(own.tools.unwrap_or_default())?,
            template_arguments: template_arguments(
                own.chat_template_kwargs,
                own.reasoning.and_then(|r| r.effort),
            )?,
        };

        let mut output = self.sampling.output()?;
        output.max_tokens = own.max_output_tokens.or(output.max_tokens);
        output.tool_choice = self.tools.choice(&chat.tools)?;
        let included =
            own.include.iter().flatten().any(|part| part == "message.output_text.logprobs");
        output.logprobs =
            logprobs::wanted(included.then_some(true), "top_logprobs", own.top_logprobs)?;
        if let Some(format) = own.text.and_then(|text| text.format) {
            output.format = format.r#type.with("text.format.schema", format.schema)?;
        }

        let options = ResponseOptions { previous, instructions: own.instructions };
        json_at_most("metadata", &own.metadata, limits::FREE_FORM_BYTES)?;
        let echo = Echo::new(&options, &chat, &output, own.metadata.unwrap_or_default());
        let mut request = self.turn.request(caller, Input::Chat(chat), output)?;
        if request.rid.is_some() {
            return Err(ApiError::refused(
                "rid",
                "a response's id opens its history, so the server mints it",
            ));
        }
        request.turn.response = Some(options);
        Ok((request, echo))
    }
}

/// Create a response
///
/// It is stored unless `store` is false, and can be continued after a restart.
#[utoipa::path(
    post, path = "/v1/responses", tag = "Generation",
    request_body(content = ResponseRequest, example = json!({"input": "My name is Ada.", "max_output_tokens": 16})),
    responses((status = 200, description = "The response; with `stream`, the events that build it.", content(
        (ResponseObject = "application/json"), (StreamEvent = "text/event-stream")
    )))
)]
pub async fn create(
    State(service): State<Service>,
    Call(caller, body): Call<ResponseRequest>,
) -> ApiResult<Response> {
    let streamed = body.own.stream == Some(true);
    let (request, echo) = body.read(caller)?;
    let mut generation = service::generate(&service, request).await?;
    let response = ResponseObject::new(&generation.rid, &service.model().served_name, echo);
    let mut assembler = Assembler::new(response, service.model().vocabulary.clone());
    if streamed {
        let opening = frames(assembler.take_events());
        return Ok(sse::events(generation, opening, move |event| {
            match event {
                Ok(event) => assembler.push(event),
                Err(error) => assembler.fail(error),
            }
            frames(assembler.take_events())
        }));
    }
    // The same assembler as a stream's, so that the two cannot differ.
    loop {
        let event = generation.next().await?;
        let done = matches!(event, Event::Done(_));
        assembler.push(event);
        assembler.take_events();
        if done {
            return Ok(Json(assembler.into_response()).into_response());
        }
    }
}

fn frames(events: Vec<StreamEvent>) -> Vec<Frame> {
    events.iter().map(|event| sse::named_frame(event.r#type, event)).collect()
}

#[derive(Serialize, ToSchema)]
pub struct ResponseDeleted {
    id: String,
    object: &'static str,
    deleted: bool,
}

/// Delete a stored response
#[utoipa::path(
    delete, path = "/v1/responses/{id}", tag = "Generation",
    params(("id" = String, Path, example = "resp_0123456789abcdef0123456789abcdef")),
    responses((status = 200, description = "Gone.", body = ResponseDeleted))
)]
pub async fn delete(
    id: Result<Path<String>, PathRejection>,
    SnapshotCall(snapshots, _): SnapshotCall<IgnoredAny>,
) -> ApiResult<Json<ResponseDeleted>> {
    let Path(id) = id.map_err(|error| ApiError::invalid("id", error))?;
    snapshots.delete_response(&required("id", name("id", Some(id.clone()))?)?).await?;
    Ok(Json(ResponseDeleted { id, object: "response", deleted: true }))
}
