//! How tokens are chosen, and what is said about each.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::Token;

/// The settings that a state remembers. Seed, stop strings and schema belong to one request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub min_p: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub repetition_penalty: f32,
}

impl Sampling {
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=2.0;
}

/// OpenAI's defaults.
impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

/// Log-probabilities are the model's own, before temperature, penalties and constraints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprob {
    pub token: Token,
    pub logprob: f32,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<(Token, f32)>,
}

/// How many of a reply's tokens were guessed ahead, and how many of those rightly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DraftCounts {
    pub drafted: u32,
    pub accepted: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FinishReason {
    /// The model ended its turn, or wrote one of the request's stop tokens.
    StopToken(Token),
    StopString(String),
    /// `max_tokens` or the end of the context.
    Length,
    /// The client left, or an operator paused generation.
    Aborted,
}

impl FinishReason {
    pub fn name(&self) -> &'static str {
        match self {
            Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::Aborted => "abort",
        }
    }
}

/// Which tokens' hidden states make a text's embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pooling {
    Last,
    Mean,
    First,
}
