//! OpenAI's text completions.

use std::collections::HashMap;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use super::{complete, plain_text};
use crate::domain::{Infill, TokenLogprob, Vocabulary};
use crate::http::body::{Call, TextOrList, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::sse;
use crate::http::wire::envelope::{Envelope, Heading};
use crate::http::wire::logprobs::{self, token_text};
use crate::http::wire::prompts::{Batch, PromptItem};
use crate::http::wire::refused;
use crate::http::wire::report::finish_reason;
use crate::http::wire::sampling::{ChoicesField, SamplingParams, StreamFields};
use crate::http::wire::turn::TurnFields;
use crate::service::{self, Completion, Event, Generation, Input, Service};

const OBJECT: &str = "text_completion";
/// OpenAI's default.
const MAX_TOKENS: u32 = 16;

#[derive(Deserialize, ToSchema)]
struct CompletionFields {
    /// Text or token ids, or a list of either.
    prompt: TextOrList<PromptItem>,
    /// The text after the reply, for a model with fill-in-the-middle tokens.
    suffix: Option<String>,
    /// Report log-probabilities, with this many alternatives for each token.
    logprobs: Option<u32>,
}

request!(CompletionRequest {
    own: CompletionFields,
    sampling: SamplingParams,
    stream: StreamFields, choices: ChoicesField,
    turn: TurnFields,
} refusing refused::GENERATION, refused::NEW_REPLY, refused::NO_TRUNCATION);

/// Continue a text
///
/// `max_tokens` defaults to 16. Several prompts give `n` choices each, and cannot be streamed.
#[utoipa::path(
    post, path = "/v1/completions", tag = "Generation",
    request_body(content = CompletionRequest, example = json!({"prompt": "Once upon a time", "max_tokens": 16})),
    responses((status = 200, description = "The text; with `stream`, its chunks and then `[DONE]`.", content(
        (Envelope<TextChoice> = "application/json"), (Envelope<TextChoice> = "text/event-stream")
    )))
)]
pub async fn create(
    State(service): State<Service>,
    Call(caller, body): Call<CompletionRequest>,
) -> ApiResult<Response> {
    let logprobs =
        logprobs::wanted(Some(body.own.logprobs.is_some()), "logprobs", body.own.logprobs)?;
    let mut output = body.sampling.output_limited(Some(MAX_TOKENS))?;
    (output.logprobs, output.other_choices) = (logprobs, body.choices.others()?);
    let mut prompts = Batch::of_prompt("prompt", body.own.prompt)?;
    if let Some(suffix) = body.own.suffix.filter(|suffix| !suffix.is_empty()) {
        prompts = with_suffix(prompts, &suffix, service.model().infill.as_ref())?;
    }
    let requests = prompts.requests(caller, body.turn, output)?;
    if body.stream.stream == Some(true) {
        let generation = service::generate(&service, requests.only()?).await?;
        return Ok(stream(&service, generation, body.stream.include_usage()));
    }
    let completions = requests.run(|request| complete(&service, request)).await?.into_list();
    let choice = |(index, completion): (u32, &Completion)| TextChoice {
        index,
        text: completion.text.clone(),
        logprobs: logprobs
            .map(|_| TextLogprobs::new(&service.model().vocabulary, &completion.logprobs, &mut 0)),
        finish_reason: Some(finish_reason(completion)),
    };
    let choices = (0..).zip(completions.iter().flat_map(Completion::choices)).map(choice).collect();
    Ok(Json(
        Heading::new(&service, OBJECT, &completions[0].rid, completions[0].created)
            .whole(choices, &completions),
    )
    .into_response())
}

fn with_suffix(
    prompts: Batch<Input>,
    suffix: &str,
    infill: Option<&Infill>,
) -> ApiResult<Batch<Input>> {
    let infill = infill.ok_or_else(|| {
        ApiError::refused("suffix", "this model has no fill-in-the-middle tokens")
    })?;
    // One prompt, since each would need a copy of the suffix.
    match prompts.as_slice() {
        [Input::Text(prefix)] => Ok(Batch::One(Input::Text(infill.prompt(prefix, suffix)))),
        _ => Err(ApiError::refused("suffix", "send it with one prompt, as text")),
    }
}

fn stream(service: &Service, generation: Generation, include_usage: bool) -> Response {
    let heading = Heading::new(service, OBJECT, &generation.rid, generation.created);
    let vocabulary = service.model().vocabulary.clone();
    let mut offsets = HashMap::new();
    sse::chunks(generation, Vec::new(), move |event| match event {
        Event::Delta(step) if step.fragments.is_empty() && step.logprob.is_none() => Vec::new(),
        Event::Delta(step) => {
            let logprobs = step.logprob.map(|it| {
                TextLogprobs::new(&vocabulary, &[it], offsets.entry(step.choice).or_default())
            });
            let text = plain_text(step.fragments);
            vec![heading.chunk(TextChoice {
                index: step.choice,
                text,
                logprobs,
                ..TextChoice::default()
            })]
        }
        Event::Done(completion) => {
            let choice = |index, it: &Completion| TextChoice {
                index,
                finish_reason: Some(finish_reason(it)),
                ..TextChoice::default()
            };
            heading.closing(choice, &completion, include_usage)
        }
    })
}

#[derive(Default, Serialize, ToSchema)]
struct TextChoice {
    index: u32,
    text: String,
    logprobs: Option<TextLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize, ToSchema)]
struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f32>,
    #[schema(value_type = Vec<std::collections::BTreeMap<String, f32>>)]
    top_logprobs: Vec<Alternatives>,
    /// Where each token starts in the reply, in characters.
    text_offset: Vec<usize>,
}

impl TextLogprobs {
    fn new(vocabulary: &Vocabulary, steps: &[TokenLogprob], offset: &mut usize) -> Self {
        let mut all = Self::default();
        for step in steps {
            all.tokens.push(token_text(vocabulary, step.token));
            all.token_logprobs.push(step.logprob);
            let alternative =
                |&(token, logprob)| (distinct_text(vocabulary.spelling(token)), logprob);
            all.top_logprobs.push(Alternatives(step.top.iter().map(alternative).collect()));
            all.text_offset.push(*offset);
            let starts_character = |byte: &&u8| **byte & 0xC0 != 0x80;
            *offset += vocabulary.visible(step.token).iter().filter(starts_character).count();
        }
        all
    }
}

/// Alternatives are keyed by text, so parts of a character take OpenAI's escaped form to stay apart.
fn distinct_text(spelling: &[u8]) -> String {
    match str::from_utf8(spelling) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", spelling.escape_ascii()),
    }
}

/// An object that keeps its order, best first.
struct Alternatives(Vec<(String, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}
