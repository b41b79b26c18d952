//! OpenAI's chat completions.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::complete;
use crate::domain::Chat;
use crate::http::body::{Call, TextOrList, request};
use crate::http::error::ApiResult;
use crate::http::wire::check::{at_most, ensure};
use crate::http::wire::envelope::{Envelope, Heading};
use crate::http::wire::logprobs::{ChatLogprobs, LogprobFields};
use crate::http::wire::messages::{self, AssistantMessage, ChatFields, ContentPart};
use crate::http::wire::parts::{Intake, OmittedContent};
use crate::http::wire::refused;
use crate::http::wire::report::finish_reason;
use crate::http::wire::sampling::{ChoicesField, SamplingParams, StreamFields, TruncationField};
use crate::http::wire::tools::ToolChoiceFields;
use crate::http::wire::turn::TurnFields;
use crate::http::{limits, sse};
use crate::prompt::{Fragment, OutputFormat, ToolChoice};
use crate::service::{self, Completion, Event, Generation, Input, Output, Service};

#[derive(Deserialize, ToSchema)]
struct EndingFields {
    /// Go on from the last message, an assistant's. It is the default for a chat that ends so,
    /// unless the reply is constrained or `max_tokens` is 0.
    continue_final_message: Option<bool>,
    /// True starts a new reply. False goes only with a reply that is continued.
    add_generation_prompt: Option<bool>,
}

impl EndingFields {
    fn continues(&self, chat: &Chat, output: &Output) -> ApiResult<bool> {
        let is_open = chat.open_reply().is_some();
        let is_free = output.format == OutputFormat::Text
            && matches!(output.tool_choice, ToolChoice::Auto | ToolChoice::None);
        let by_default =
            is_open && chat.messages.len() > 1 && is_free && output.max_tokens != Some(0);
        let continues = (self.continue_final_message)
            .unwrap_or(by_default && self.add_generation_prompt != Some(true));
        ensure(
            is_open || !continues,
            "continue_final_message",
            "the last message must be an assistant's, without tool calls",
        )?;
        ensure(
            self.add_generation_prompt != Some(continues),
            "add_generation_prompt",
            "it must be the opposite of `continue_final_message`",
        )?;
        Ok(continues)
    }
}

#[derive(Deserialize, ToSchema)]
struct PredictionField {
    /// A text that the reply is expected to resemble, such as the file that it edits. Where it is
    /// right the reply is faster, and it never changes the reply.
    prediction: Option<Prediction>,
}

#[derive(Deserialize, ToSchema)]
struct Prediction {
    /// `content`.
    r#type: Option<String>,
    content: TextOrList<ContentPart>,
}

impl PredictionField {
    fn text(self) -> ApiResult<Option<Arc<str>>> {
        let Some(Prediction { r#type, content }) = self.prediction else { return Ok(None) };
        let is_content = r#type.is_none_or(|kind| kind == "content");
        ensure(is_content, "prediction.type", "the only type is `content`")?;
        let text = messages::text("prediction.content", content)?;
        at_most("prediction.content", text.len(), limits::PREDICTION_BYTES, "bytes")?;
        Ok(Some(text.into()))
    }
}

request!(ChatRequest {
    chat: ChatFields,
    tools: ToolChoiceFields,
    ending: EndingFields,
    prediction: PredictionField,
    sampling: SamplingParams,
    logprobs: LogprobFields,
    stream: StreamFields, choices: ChoicesField, truncation: TruncationField,
    turn: TurnFields,
} refusing refused::GENERATION, refused::NO_SUFFIX);

/// Reply to a chat
///
/// Starts from the longest stored state that fits the prompt. `model` is not checked.
#[utoipa::path(
    post, path = "/v1/chat/completions", tag = "Generation",
    request_body(content = ChatRequest, example = json!({
        "messages": [{"role": "user", "content": "My name is Ada."}], "max_tokens": 16, "conversation_id": "demo"
    })),
    responses((status = 200, description = "The reply; with `stream`, its chunks and then `[DONE]`.", content(
        (Envelope<ChatChoice> = "application/json"), (Envelope<ChatChunkChoice> = "text/event-stream")
    )))
)]
pub async fn create(
    State(service): State<Service>,
    Call(caller, body): Call<ChatRequest>,
) -> ApiResult<Response> {
    let mut intake = Intake::new(service.model().sees());
    let chat = body.chat.read(&mut intake)?;
    let omitted = intake.omitted;
    let logprobs = body.logprobs.wanted()?;
    let other_choices = body.choices.others()?;
    let mut output = Output {
        logprobs,
        other_choices,
        truncate: body.truncation.is_auto(),
        one_call: body.tools.one_call(),
        tool_choice: body.tools.choice(&chat.tools)?,
        prediction: body.prediction.text()?,
        ..body.sampling.output()?
    };
    output.continues_reply = body.ending.continues(&chat, &output)?;
    let request = body.turn.request(caller, Input::Chat(chat), output)?;
    if body.stream.stream == Some(true) {
        let generation = service::generate(&service, request).await?;
        return Ok(stream(
            &service,
            generation,
            omitted,
            other_choices,
            body.stream.include_usage(),
        ));
    }
    let completion = complete(&service, request).await?;
    let choice = |(index, completion): (u32, &Completion)| ChatChoice {
        index,
        message: completion.message.clone().into(),
        logprobs: logprobs
            .map(|_| ChatLogprobs::new(&service.model().vocabulary, &completion.logprobs)),
        finish_reason: finish_reason(completion),
    };
    let choices = (0..).zip(completion.choices()).map(choice).collect();
    let heading = Heading::new(&service, "chat.completion", &completion.rid, completion.created);
    Ok(Json(heading.omitting(omitted).whole(choices, &[completion])).into_response())
}

fn stream(
    service: &Service,
    generation: Generation,
    omitted: OmittedContent,
    others: u32,
    include_usage: bool,
) -> Response {
    let heading =
        Heading::new(service, "chat.completion.chunk", &generation.rid, generation.created)
            .omitting(omitted);
    let vocabulary = service.model().vocabulary.clone();
    let role = || ChatDelta {
        role: Some("assistant"),
        content: Some(String::new()),
        ..ChatDelta::default()
    };
    let opening = |index| {
        heading.chunk(ChatChunkChoice { index, delta: role(), ..ChatChunkChoice::default() })
    };
    sse::chunks(generation, (0..=others).map(opening).collect(), move |event| match event {
        Event::Delta(step) if step.fragments.is_empty() && step.logprob.is_none() => Vec::new(),
        Event::Delta(step) => vec![heading.chunk(ChatChunkChoice {
            index: step.choice,
            delta: step.fragments.into_iter().fold(ChatDelta::default(), ChatDelta::with),
            logprobs: step.logprob.map(|logprob| ChatLogprobs::new(&vocabulary, &[logprob])),
            ..ChatChunkChoice::default()
        })],
        Event::Done(completion) => {
            let choice = |index, it: &Completion| ChatChunkChoice {
                index,
                finish_reason: Some(finish_reason(it)),
                ..ChatChunkChoice::default()
            };
            heading.closing(choice, &completion, include_usage)
        }
    })
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: u32,
    message: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    /// `stop`, `length`, `tool_calls`, or `abort` after a pause or an abort.
    finish_reason: &'static str,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatChunkChoice {
    index: u32,
    delta: ChatDelta,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<CallDelta>,
}

#[derive(Default, Serialize, ToSchema)]
struct CallDelta {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionDelta,
}

#[derive(Default, Serialize, ToSchema)]
struct FunctionDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ChatDelta {
    fn with(mut self, fragment: Fragment) -> Self {
        match fragment {
            Fragment::Content(text) => self.content.get_or_insert_default().push_str(&text),
            Fragment::Reasoning(text) => {
                self.reasoning_content.get_or_insert_default().push_str(&text)
            }
            Fragment::ToolCall { index, id, name } => {
                let call = self.call(index);
                (call.id, call.r#type, call.function.name) =
                    (Some(id), Some("function"), Some(name));
            }
            Fragment::ToolArguments { index, text } => {
                self.call(index).function.arguments.push_str(&text)
            }
        }
        self
    }

    /// Clients take two entries of one chunk for two calls, even with the same index.
    fn call(&mut self, index: usize) -> &mut CallDelta {
        let at = self.tool_calls.iter().position(|call| call.index == index).unwrap_or_else(|| {
            self.tool_calls.push(CallDelta { index, ..CallDelta::default() });
            self.tool_calls.len() - 1
        });
        &mut self.tool_calls[at]
    }
}
