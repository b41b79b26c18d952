//! Anthropic's Messages API.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod input;
mod output;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use self::input::InputBlock;
use self::input::{InputMessage, ToolChoiceParam};
use self::output::{MessageEvent, MessageObject, Omitted, Writer};
use crate::domain::{Chat, RequestId};
use crate::http::auth::Caller;
use crate::http::body::{Call, TextOrList, request};
use crate::http::error::{AnthropicFailure, ApiError, ApiResult};
use crate::http::sse;
use crate::http::wire::check::required;
use crate::http::wire::messages::template_arguments;
use crate::http::wire::parts::Intake;
use crate::http::wire::refused;
use crate::http::wire::sampling::{FormatKind, SamplingParams, TruncationField, stop_strings};
use crate::http::wire::turn::TurnFields;
use crate::service::{self, Event, GenerateRequest, Input, Service};
use crate::sys::random_bytes;

#[derive(Deserialize, ToSchema)]
struct MessageFields {
    /// If the last is an assistant's, the reply goes on from it.
    messages: Option<Vec<InputMessage>>,
    system: Option<TextOrList<InputBlock>>,
    /// Those without an `input_schema` run on Anthropic's servers, and are left out.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Map<String, Value>>>,
    tool_choice: Option<ToolChoiceParam>,
    stop_sequences: Option<Vec<String>>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<OutputSchema>,
    /// Further variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Answer with server-sent events.
    stream: Option<bool>,
    thread: Option<Thread>,
}

#[derive(Deserialize, ToSchema)]
struct Thread {
    /// `continue` is refused, since the earlier messages would be missing.
    r#type: String,
}

#[derive(Deserialize, ToSchema)]
struct Thinking {
    /// `enabled` and `disabled` set the template's `enable_thinking`. `adaptive` leaves it to the model.
    r#type: String,
    /// Passed to the template as `thinking_budget`, and not enforced.
    budget_tokens: Option<u32>,
}

#[derive(Default, Deserialize, ToSchema)]
struct OutputConfig {
    /// Passed to the template as `reasoning_effort`.
    effort: Option<String>,
    format: Option<OutputSchema>,
}

#[derive(Deserialize, ToSchema)]
struct OutputSchema {
    r#type: FormatKind,
    schema: Option<Value>,
}

request!(MessageRequest {
    own: MessageFields,
    sampling: SamplingParams,
    truncation: TruncationField,
    turn: TurnFields,
} refusing refused::GENERATION, refused::NO_SUFFIX, refused::NEW_REPLY, refused::ONE_CHOICE, refused::MESSAGES);

impl MessageRequest {
    fn read(self, caller: Caller, sees: bool) -> ApiResult<(GenerateRequest, Omitted)> {
        let own = self.own;
        if own.thread.is_some_and(|thread| thread.r#type != "create") {
            let way_out =
                "send the whole history, or a `conversation_id` with `history: \"append\"`";
            return Err(ApiError::refused("thread", way_out));
        }
        let mut output = self.sampling.output()?;
        let config = own.output_config.unwrap_or_default();
        let (tools, omitted_tools) = input::tools(own.tools.unwrap_or_default())?;
        let mut intake = Intake::new(sees);
        let mut chat = Chat {
            messages: input::messages(
                own.system,
                required("messages", own.messages)?,
                &mut intake,
            )?,
            tools,
            template_arguments: template_arguments(own.chat_template_kwargs, config.effort)?,
        };
        if let Some(Thinking { r#type, budget_tokens }) = own.thinking {
            let switch =
                (r#type != "adaptive").then(|| ("enable_thinking", (r#type != "disabled").into()));
            for (name, value) in
                switch.into_iter().chain(budget_tokens.map(|it| ("thinking_budget", it.into())))
            {
                chat.template_arguments.entry(name).or_insert(value);
            }
        }
        if let Some(choice) = own.tool_choice {
            choice.apply(&chat.tools, &mut output)?;
        }
        if let Some(format) = config.format.or(own.output_format) {
            output.format = format.r#type.with("output_config.format.schema", format.schema)?;
        }
        output.stop = stop_strings(
            "stop_sequences",
            [output.stop, own.stop_sequences.unwrap_or_default()].concat(),
        )?;
        output.truncate = self.truncation.is_auto();
        output.continues_reply = output.max_tokens != Some(0);
        Ok((
            self.turn.request(caller, Input::Chat(chat), output)?,
            Omitted { omitted_tools, omitted_content: intake.omitted },
        ))
    }
}

/// Create a message
///
/// Starts from the longest stored state that fits the prompt. `model` is not checked.
#[utoipa::path(
    post, path = "/v1/messages", tag = "Generation",
    request_body(content = MessageRequest, example = json!({
        "messages": [{"role": "user", "content": "My name is Ada."}], "max_tokens": 16
    })),
    responses((status = 200, description = "The message; with `stream`, the events that build it.", content(
        (MessageObject = "application/json"),
        (MessageEvent = "text/event-stream")
    )))
)]
pub async fn create(
    State(service): State<Service>,
    Call(caller, body): Call<MessageRequest>,
) -> ApiResult<Response> {
    let streamed = body.own.stream == Some(true);
    let (mut request, omitted) = body.read(caller, service.model().sees())?;
    request.rid.get_or_insert_with(|| RequestId::from_random("msg_", random_bytes()));
    let max_tokens = request.output.max_tokens;
    let mut generation = service::generate(&service, request).await?;
    let (mut writer, start) = Writer::new(service.model(), &generation, omitted, max_tokens);
    if streamed {
        let frames = |events: Vec<MessageEvent>| {
            events.iter().map(|it| sse::named_frame(it.into(), it)).collect()
        };
        return Ok(sse::events(generation, frames(vec![start]), move |event| match event {
            None => frames(vec![MessageEvent::Ping]),
            Some(Ok(event)) => frames(writer.push(event)),
            Some(Err(error)) => vec![sse::named_frame("error", &AnthropicFailure::from(error))],
        }));
    }
    loop {
        let event = generation.next().await?;
        let is_last = matches!(event, Event::Done(_));
        writer.push(event);
        if is_last {
            return Ok(Json(writer.message).into_response());
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

/// Count a message's input tokens
///
/// It takes the fields of a message, and generates and stores nothing.
#[utoipa::path(
    post, path = "/v1/messages/count_tokens", tag = "Generation",
    request_body(content = MessageRequest, example = json!({"messages": [{"role": "user", "content": "Hello"}]})),
    responses((status = 200, description = "The count.", body = TokenCount))
)]
pub async fn count_tokens(
    State(service): State<Service>,
    Call(caller, body): Call<MessageRequest>,
) -> ApiResult<Json<TokenCount>> {
    let input_tokens =
        service::count_tokens(&service, body.read(caller, service.model().sees())?.0).await?;
    Ok(Json(TokenCount { input_tokens }))
}
