//! OpenAI's Responses API.

mod assembler;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod input;
mod items;
pub mod open;
mod output;
pub mod stored;
mod toolset;

use axum::Json;

use axum::extract::State;
use axum::response::{IntoResponse, Response};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use self::assembler::Assembler;
use self::input::InputItem;
use self::output::{ConversationRef, Echo, ReasoningOptions, ResponseObject, StreamEvent};

use self::toolset::Toolset;
use crate::domain::{Chat, ConversationId, ErrorKind, Message, RequestId, Role, Timestamp};
use crate::http::auth::Caller;
use crate::http::body::{Call, TextOrList, TextOrObject, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::sse::{self, Frame};
use crate::http::wire::check::{ensure, json_at_most, name};
use crate::http::wire::messages::template_arguments;
use crate::http::wire::parts::Intake;
use crate::http::wire::sampling::{FormatKind, SamplingParams, TruncationField};
use crate::http::wire::tools::ToolChoiceFields;
use crate::http::wire::turn::TurnFields;
use crate::http::wire::{logprobs, refused};
use crate::service::{self, GenerateRequest, History, Input, ResponseOptions, Service, Snapshots};
use crate::sys::random_bytes;

#[derive(Deserialize, ToSchema)]
struct ResponseFields {
    /// A user's message, or a list of messages, function calls and their outputs.
    input: Option<TextOrList<InputItem>>,
    /// This response's system prompt. It does not carry over to the next.
    instructions: Option<String>,
    /// The input follows this stored response. Using one twice forks it.
    previous_response_id: Option<String>,
    /// The input follows this conversation, and is added to it with the output.
    conversation: Option<TextOrObject<ConversationRef>>,
    /// Of the types `function`, `custom` and `namespace`. Hosted tools are left out.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Map<String, Value>>>,
    max_output_tokens: Option<u32>,
    text: Option<TextOptions>,
    reasoning: Option<ReasoningOptions>,
    /// `message.output_text.logprobs` adds log-probabilities.
    include: Option<Vec<String>>,
    top_logprobs: Option<u32>,
    /// Further variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Echoed, and stored with the response.
    #[schema(value_type = Option<Object>)]
    metadata: Option<Map<String, Value>>,
    /// Answer with server-sent events.
    stream: Option<bool>,
    prompt_cache_options: Option<CacheOptions>,
}

#[derive(Deserialize, ToSchema)]
struct CacheOptions {
    /// Compute and keep the prompt's state, and generate nothing.
    prewarm: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct TextOptions {
    format: Option<TextFormat>,
}

#[derive(Deserialize, ToSchema)]
struct TextFormat {
    r#type: FormatKind,
    schema: Option<Value>,
    /// This and the next two are only echoed. A schema is always enforced.
    name: Option<String>,
    description: Option<String>,
    strict: Option<bool>,
}

request!(ResponseRequest {
    own: ResponseFields,
    tools: ToolChoiceFields,
    sampling: SamplingParams, truncation: TruncationField, turn: TurnFields,
} refusing refused::GENERATION, refused::NO_SUFFIX, refused::NEW_REPLY, refused::ONE_CHOICE, refused::RESPONSES);

impl ResponseRequest {
    async fn read(self, service: &Service, caller: Caller) -> ApiResult<(GenerateRequest, Echo)> {
        let mut own = self.own;
        let mut tools = own.tools.unwrap_or_default();
        if let Some(TextOrList::List(items)) = &mut own.input {
            for item in items {
                tools.extend(item.take_tools()?);
            }
        }
        let toolset = Toolset::read(tools)?;
        let previous = name("previous_response_id", own.previous_response_id)?;
        let conversation = own.conversation.map(|it| match it {
            TextOrObject::Text(id) | TextOrObject::Object(ConversationRef { id }) => id,
        });
        let conversation: Option<ConversationId> = name("conversation", conversation)?;
        let mut intake = Intake::new(service.model().sees());
        let messages = match own.input {
            None => Vec::new(),
            Some(TextOrList::Text(text)) => vec![Message::new(Role::User, text)],
            Some(TextOrList::List(given)) => {
                let snapshots = Snapshots::new(service, caller.tenant.clone());
                let context = match (
                    given.iter().any(|it| it.reference().is_some()),
                    &conversation,
                    &previous,
                ) {
                    (true, Some(id), _) => {
                        items::of_conversation(&snapshots.conversation(id.clone()).await?)
                    }
                    (true, _, Some(id)) => items::before_response(&snapshots, id).await?,
                    _ => Vec::new(),
                };
                items::read(&snapshots, &context, "input", given, &toolset, &mut intake).await?
            }
        };
        let given = !messages.is_empty() || previous.is_some() || conversation.is_some();
        ensure(
            given,
            "input",
            "this field, or `previous_response_id` or `conversation`, is required",
        )?;
        let reasoning = own.reasoning.unwrap_or_default();
        json_at_most("reasoning", &reasoning, limits::LABEL_BYTES)?;
        let chat = Chat {
            messages,
            tools: toolset.functions,
            template_arguments: template_arguments(
                own.chat_template_kwargs,
                reasoning.effort.clone(),
            )?,
        };

        let mut output = self.sampling.output()?;
        output.max_tokens = own.max_output_tokens.or(output.max_tokens);
        let is_prewarm =
            own.prompt_cache_options.is_some_and(|options| options.prewarm == Some(true));
        if is_prewarm {
            output.max_tokens = Some(0);
        }
        output.truncate = self.truncation.is_auto();
        output.one_call = self.tools.one_call();
        output.tool_choice = self.tools.choice(&chat.tools)?;
        let included =
            own.include.iter().flatten().any(|part| part == "message.output_text.logprobs");
        output.logprobs =
            logprobs::wanted(included.then_some(true), "top_logprobs", own.top_logprobs)?;
        let mut format_label = Map::new();
        if let Some(format) = own.text.and_then(|text| text.format) {
            format_label.extend(format.name.map(|name| ("name".to_owned(), name.into())));
            format_label
                .extend(format.description.map(|text| ("description".to_owned(), text.into())));
            format_label.extend(format.strict.map(|strict| ("strict".to_owned(), strict.into())));
            json_at_most("text.format", &format_label, limits::SCHEMA_BYTES)?;
            output.format = format.r#type.with("text.format.schema", format.schema)?;
        }

        let mut options =
            ResponseOptions { previous, instructions: own.instructions, ..Default::default() };
        json_at_most("metadata", &own.metadata, limits::FREE_FORM_BYTES)?;
        let defaults = service.model().generation.sampling;
        let mut echo = Echo::new(&options, &output, defaults, own.metadata.unwrap_or_default());
        echo.label_format(format_label);
        echo.tools = toolset.offered;
        echo.omitted_tools = toolset.omitted;
        echo.omitted_content = intake.omitted;
        echo.reasoning = reasoning;
        echo.prewarm = is_prewarm;
        let mut request = self.turn.request(caller, Input::Chat(chat), output)?;
        if request.rid.is_some() {
            return Err(ApiError::refused(
                "rid",
                "a response's id opens its history, so the server mints it",
            ));
        }
        if let Some(id) = conversation {
            let is_alone = options.previous.is_none()
                && request.turn.conversation.is_none()
                && request.turn.history != Some(History::Full);
            ensure(
                is_alone,
                "conversation",
                "it goes with no `previous_response_id`, `conversation_id` or whole history",
            )?;
            (echo.conversation, options.opens_conversation) =
                (Some(ConversationRef { id: id.to_string() }), true);
            (request.turn.conversation, request.turn.history) = (Some(id), Some(History::Append));
        }
        echo.store = !request.caching.store_nothing;
        options.echo = serde_json::to_string(&echo).expect("it is plain data");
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
    let (streamed, is_codex) = (body.own.stream == Some(true), caller.is_codex);
    let (request, echo) = body.read(&service, caller).await?;
    let generation = match service::generate(&service, request).await {
        // Codex knows an overflow only as a response that failed.
        Err(error) if streamed && is_codex && error.kind == ErrorKind::ContextLengthExceeded => {
            let id = RequestId::from_random("resp_", random_bytes());
            let mut assembler = Assembler::new(service.model(), &id, Timestamp::now(), echo);
            assembler.fail(error.into());
            return Ok(sse::all(frames(assembler.take_events())));
        }
        generation => generation?,
    };
    let mut assembler = Assembler::new(service.model(), &generation.rid, generation.created, echo);
    // A router learns from this which replica has the response's state.
    let header = [("x-response-id", generation.rid.to_string())];
    if streamed {
        let opening = frames(assembler.take_events());
        let events = sse::events(generation, opening, move |event| {
            match event {
                None => assembler.keep_alive(),
                Some(Ok(event)) => assembler.push(event),
                Some(Err(error)) => assembler.fail(error),
            }
            frames(assembler.take_events())
        });
        return Ok((header, events).into_response());
    }
    Ok((header, Json(assembler.collect(generation).await?)).into_response())
}

fn frames(events: Vec<StreamEvent>) -> Vec<Frame> {
    events.iter().map(|event| sse::named_frame(event.r#type, event)).collect()
}

#[derive(Serialize, ToSchema)]
pub struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

/// Count a response's input tokens
///
/// It takes the fields of a response, and generates and stores nothing.
#[utoipa::path(
    post, path = "/v1/responses/input_tokens", tag = "Generation",
    request_body(content = ResponseRequest, example = json!({"input": "My name is Ada."})),
    responses((status = 200, description = "The count.", body = InputTokens))
)]
pub async fn input_tokens(
    State(service): State<Service>,
    Call(caller, body): Call<ResponseRequest>,
) -> ApiResult<Json<InputTokens>> {
    let input_tokens =
        service::count_tokens(&service, body.read(&service, caller).await?.0).await?;
    Ok(Json(InputTokens { object: "response.input_tokens", input_tokens }))
}
