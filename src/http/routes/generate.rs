//! SGLang's native generation.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{complete, plain_text};
use crate::domain::{FinishReason, Vocabulary};
use crate::http::body::{Call, request};
use crate::http::error::ApiResult;
use crate::http::sse::{self, frame};
use crate::http::wire::logprobs::{SglangLogprobFields, SglangLogprobs};
use crate::http::wire::prompts::{Batch, PromptFields};
use crate::http::wire::refused;
use crate::http::wire::report::Report;
use crate::http::wire::sampling::SamplingParams;
use crate::http::wire::turn::TurnFields;
use crate::service::{self, Completion, Event, Generation, Service};

/// SGLang's default.
const MAX_NEW_TOKENS: u32 = 128;

#[derive(Deserialize, ToSchema)]
struct GenerateFields {
    sampling_params: Option<SamplingParams>,
    /// Answer with server-sent events, each of which holds the whole reply so far.
    stream: Option<bool>,
}

request!(GenerateRequest {
    prompt: PromptFields,
    own: GenerateFields,
    logprobs: SglangLogprobFields,
    turn: TurnFields,
} refusing refused::GENERATION, refused::NO_SUFFIX, refused::NEW_REPLY, refused::ONE_CHOICE, refused::NO_TRUNCATION);

/// Continue a text, as SGLang does
///
/// `max_new_tokens` defaults to 128.
#[utoipa::path(
    post, path = "/generate", tag = "Generation",
    request_body(content = GenerateRequest, example = json!({
        "text": "Once upon a time", "sampling_params": {"max_new_tokens": 16, "temperature": 0}
    })),
    responses((status = 200, description = "The reply, or a list for a list; with `stream`, chunks and then `[DONE]`.", content(
        (Batch<Generated> = "application/json"), (Generated = "text/event-stream")
    )))
)]
pub async fn generate(
    State(service): State<Service>,
    Call(caller, body): Call<GenerateRequest>,
) -> ApiResult<Response> {
    let mut output =
        body.own.sampling_params.unwrap_or_default().output_limited(Some(MAX_NEW_TOKENS))?;
    output.logprobs = body.logprobs.wanted()?;
    let requests = body.prompt.inputs()?.requests(caller, body.turn, output)?;
    if body.own.stream == Some(true) {
        let generation = service::generate(&service, requests.only()?).await?;
        return Ok(stream(&service, generation, body.logprobs));
    }
    let completions = requests.run(|request| complete(&service, request)).await?;
    let vocabulary = &service.model().vocabulary;
    Ok(Json(completions.map(|completion| Generated::of(completion, &body.logprobs, vocabulary)))
        .into_response())
}

fn stream(service: &Service, generation: Generation, asked: SglangLogprobFields) -> Response {
    let vocabulary = service.model().vocabulary.clone();
    let meta_info = MetaInfo { id: generation.rid.to_string(), ..MetaInfo::default() };
    let mut so_far = Generated { meta_info, ..Generated::default() };
    let (prompt, mut logprobs) = (generation.prompt.clone(), Vec::new());
    sse::chunks(generation, Vec::new(), move |event| match event {
        Event::Delta(step) => {
            so_far.text += &plain_text(step.fragments);
            so_far.output_ids.extend(step.token);
            logprobs.extend(step.logprob);
            so_far.meta_info.prompt_tokens = prompt.get().0;
            so_far.meta_info.completion_tokens = so_far.output_ids.len();
            so_far.meta_info.logprobs = asked.report(&vocabulary, &logprobs);
            vec![frame(&so_far)]
        }
        Event::Done(completion) => vec![frame(&Generated::of(*completion, &asked, &vocabulary))],
    })
}

#[derive(Default, Serialize, ToSchema)]
struct Generated {
    text: String,
    /// Every sampled token, a stop token included.
    output_ids: Vec<u32>,
    meta_info: MetaInfo,
    #[serde(flatten)]
    report: Option<Report>,
}

impl Generated {
    fn of(completion: Completion, asked: &SglangLogprobFields, vocabulary: &Vocabulary) -> Self {
        Self {
            meta_info: MetaInfo {
                logprobs: asked.report(vocabulary, &completion.logprobs),
                ..MetaInfo::of(&completion)
            },
            report: Some(Report::of(&completion)),
            text: completion.text,
            output_ids: completion.output_ids,
        }
    }
}

#[derive(Default, Serialize, ToSchema)]
pub struct MetaInfo {
    /// The `rid`.
    id: String,
    /// Null until a stream's last chunk.
    finish_reason: Option<Finish>,
    prompt_tokens: u32,
    completion_tokens: usize,
    /// Absent until a stream's last chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    cached_tokens: Option<u32>,
    #[serde(flatten)]
    logprobs: Option<SglangLogprobs>,
}

impl MetaInfo {
    pub fn of(completion: &Completion) -> Self {
        let completion_tokens = completion.output_ids.len();
        let finish = match &completion.finish {
            FinishReason::StopToken(token) => Finish::Stop { matched: Matched::Token(*token) },
            FinishReason::StopString(text) => Finish::Stop { matched: Matched::Text(text.clone()) },
            FinishReason::Length => Finish::Length { length: completion_tokens },
            FinishReason::Aborted => Finish::Abort { message: "generation was paused or aborted" },
        };
        Self {
            id: completion.rid.to_string(),
            finish_reason: Some(finish),
            prompt_tokens: completion.prompt_tokens,
            completion_tokens,
            cached_tokens: Some(completion.reuse.reused_tokens),
            logprobs: None,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Finish {
    Stop { matched: Matched },
    Length { length: usize },
    Abort { message: &'static str },
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Matched {
    Token(u32),
    Text(String),
}
