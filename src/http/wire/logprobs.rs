//! Log-probabilities, in OpenAI's chat shape and in SGLang's. They stay `f32` up to the JSON writer,
//! whose digits read back as the same bits.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::check::within;
use crate::domain::{Token, TokenLogprob, Vocabulary};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;

/// How many alternatives to report for each token, if anything is reported.
pub fn wanted(enabled: Option<bool>, field: &str, top: Option<u32>) -> ApiResult<Option<u32>> {
    let top = within(field, top, 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    Ok(enabled.unwrap_or(top > 0).then_some(top))
}

pub fn token_text(vocabulary: &Vocabulary, token: Token) -> String {
    String::from_utf8_lossy(vocabulary.spelling(token)).into_owned()
}

#[derive(Deserialize, ToSchema)]
pub struct LogprobFields {
    /// Report each token's log-probability: the model's own, before temperature and penalties.
    logprobs: Option<bool>,
    /// And those of this many likeliest tokens.
    top_logprobs: Option<u32>,
}

impl LogprobFields {
    pub fn wanted(&self) -> ApiResult<Option<u32>> {
        wanted(self.logprobs, "top_logprobs", self.top_logprobs)
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprobs {
    content: Vec<Logprob>,
}

impl ChatLogprobs {
    pub fn new(vocabulary: &Vocabulary, logprobs: &[TokenLogprob]) -> Self {
        Self { content: logprobs.iter().map(|logprob| Logprob::new(vocabulary, logprob)).collect() }
    }
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Logprob {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Clone, Serialize, ToSchema)]
struct Candidate {
    token: String,
    logprob: f32,
    /// The token exactly, since it need not be whole characters.
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl Logprob {
    pub fn new(vocabulary: &Vocabulary, logprob: &TokenLogprob) -> Self {
        let candidate = |&(token, logprob): &(Token, f32)| Candidate {
            token: token_text(vocabulary, token),
            logprob,
            bytes: vocabulary.spelling(token).to_vec(),
        };
        Self {
            chosen: candidate(&(logprob.token, logprob.logprob)),
            top_logprobs: logprob.top.iter().map(candidate).collect(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct SglangLogprobFields {
    /// Report each generated token's log-probability.
    return_logprob: Option<bool>,
    top_logprobs_num: Option<u32>,
    return_text_in_logprobs: Option<bool>,
    /// Only -1: the prompt's tokens are not reported.
    logprob_start_len: Option<i64>,
}

impl SglangLogprobFields {
    pub fn wanted(&self) -> ApiResult<Option<u32>> {
        let top = wanted(self.return_logprob, "top_logprobs_num", self.top_logprobs_num)?;
        if top.is_some() && self.logprob_start_len.is_some_and(|start| start >= 0) {
            return Err(ApiError::refused(
                "logprob_start_len",
                "only generated tokens are reported",
            ));
        }
        Ok(top)
    }

    pub fn report(
        &self,
        vocabulary: &Vocabulary,
        logprobs: &[TokenLogprob],
    ) -> Option<SglangLogprobs> {
        let top = self.wanted().ok()??;
        let with_text = self.return_text_in_logprobs == Some(true);
        let entry = |&(token, logprob): &(Token, f32)| {
            (logprob, token, with_text.then(|| token_text(vocabulary, token)))
        };
        Some(SglangLogprobs {
            output_token_logprobs: logprobs
                .iter()
                .map(|step| entry(&(step.token, step.logprob)))
                .collect(),
            output_top_logprobs: (top > 0).then(|| {
                logprobs.iter().map(|step| step.top.iter().map(entry).collect()).collect()
            }),
        })
    }
}

type Entry = (f32, Token, Option<String>);

#[derive(Serialize, ToSchema)]
pub struct SglangLogprobs {
    /// Each is `[logprob, token id, text or null]`.
    #[schema(value_type = Vec<Vec<Value>>, required = false)]
    output_token_logprobs: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Vec<Vec<Value>>>>)]
    output_top_logprobs: Option<Vec<Vec<Entry>>>,
}
