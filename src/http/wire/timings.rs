//! Where a request's time went. The names are llama-server's where it has one, because clients
//! that show a reply's speed read those.

use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use crate::service::{self, Completion, ReuseReport};

/// From the request's arrival to the last token of its first choice.
#[derive(Clone, Serialize, ToSchema)]
pub struct Timings {
    /// Until its state was in a slot: queueing, tokenising and restoring.
    wait_ms: f64,
    /// Prompt tokens that were reused.
    cache_n: u32,
    /// Prompt tokens that were computed.
    prompt_n: u32,
    /// From the end of the wait until the first token.
    prompt_ms: f64,
    prompt_per_second: f64,
    /// Pictures that went through the encoder, within `prompt_ms`. Absent if none did.
    #[serde(skip_serializing_if = "Option::is_none")]
    encoded_n: Option<u32>,
    /// Tokens that were generated.
    predicted_n: u32,
    /// From the first token until the last.
    predicted_ms: f64,
    /// Of the tokens after the first.
    predicted_per_second: f64,
    /// Tokens that were guessed ahead.
    draft_n: u32,
    /// Those of them that the model then chose.
    draft_n_accepted: u32,
    total_ms: f64,
    /// An estimate of what the reused tokens would have taken to compute, at this server's measured
    /// speed. Null until it has computed 32 tokens of one prompt.
    estimated_saved_ms: Option<f64>,
}

impl Timings {
    pub fn of(completion: &Completion) -> Option<Self> {
        Some(Self::new(completion.timings?, completion.reuse, completion.output_ids.len() as u32))
    }

    pub fn new(timings: service::Timings, reuse: ReuseReport, generated: u32) -> Self {
        let service::Timings { wait, prefill, decode, estimated_saved, drafts, encoded_pictures } =
            timings;
        Self {
            wait_ms: ms(wait),
            cache_n: reuse.reused_tokens,
            prompt_n: reuse.computed_tokens,
            prompt_ms: ms(prefill),
            prompt_per_second: per_second(reuse.computed_tokens, prefill),
            encoded_n: (encoded_pictures > 0).then_some(encoded_pictures),
            predicted_n: generated,
            predicted_ms: ms(decode),
            predicted_per_second: per_second(generated.saturating_sub(1), decode),
            draft_n: drafts.drafted,
            draft_n_accepted: drafts.accepted,
            total_ms: ms(wait + prefill + decode),
            estimated_saved_ms: estimated_saved.map(ms),
        }
    }
}

fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn per_second(tokens: u32, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { (f64::from(tokens) / time.as_secs_f64() * 1e2).round() / 1e2 }
}
