//! The sampling that a model's authors recommend. It is no part of the model's identity, and a value
//! that cannot be used is left out with a warning, since the model runs without it.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::Value as Json;

use super::gguf::Metadata;
use crate::domain::{Sampling, Token};

/// Each one is searched for at every step of a constrained reply.
const MAX_SUPPRESSED_TOKENS: usize = 4096;

/// A setting's key in `generation_config.json`, and in a GGUF file.
type Keys = (&'static str, &'static str);

const TEMPERATURE: Keys = ("temperature", "general.sampling.temp");
const TOP_P: Keys = ("top_p", "general.sampling.top_p");
const TOP_K: Keys = ("top_k", "general.sampling.top_k");
const MIN_P: Keys = ("min_p", "general.sampling.min_p");
const REPETITION_PENALTY: Keys = ("repetition_penalty", "general.sampling.penalty_repeat");
const SUPPRESS_TOKENS: Keys = ("suppress_tokens", "tokenizer.ggml.suppress_tokens");

/// What a request gets unless it says otherwise. The default is OpenAI's.
#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    pub sampling: Sampling,
    pub suppressed_tokens: Vec<Token>,
}

impl GenerationConfig {
    pub fn from_json(file: &serde_json::Map<String, Json>) -> Self {
        let find = |(key, _)| Some((key, file.get(key).filter(|it| !it.is_null())?.clone()));
        let mut config = Self::read(find);
        if file.get("do_sample") == Some(&Json::Bool(false)) {
            config.sampling.temperature = 0.0;
        }
        config
    }

    pub(super) fn from_gguf(metadata: &Metadata) -> Self {
        Self::read(|(_, key)| Some((key, metadata.get(key)?.numbers().unwrap_or_default())))
    }

    fn read(find: impl Fn(Keys) -> Option<(&'static str, Json)>) -> Self {
        let number = |keys, range: RangeInclusive<f32>| {
            let (key, value) = find(keys)?;
            let number = value.as_f64().map(|it| it as f32).filter(|it| range.contains(it));
            if number.is_none() {
                let (low, high) = range.into_inner();
                tracing::warn!("ignoring the model's {key}: it is no number from {low} to {high}");
            }
            number
        };
        let suppressed_tokens = find(SUPPRESS_TOKENS).and_then(|(key, value)| {
            let tokens = serde_json::from_value::<Vec<Token>>(value).ok();
            let tokens = tokens.filter(|tokens| tokens.len() <= MAX_SUPPRESSED_TOKENS);
            if tokens.is_none() {
                tracing::warn!(
                    "ignoring the model's {key}: it is no list of up to {MAX_SUPPRESSED_TOKENS} \
                     token ids"
                );
            }
            tokens
        });
        let openai = Sampling::default();
        let sampling = Sampling {
            temperature: number(TEMPERATURE, Sampling::TEMPERATURES).unwrap_or(openai.temperature),
            top_p: number(TOP_P, 0.0..=1.0).unwrap_or(openai.top_p),
            // The cast turns -1 into 0, and both keep every token.
            top_k: number(TOP_K, -1.0..=u32::MAX as f32).map_or(openai.top_k, |it| it as u32),
            min_p: number(MIN_P, 0.0..=1.0).unwrap_or(openai.min_p),
            repetition_penalty: number(REPETITION_PENALTY, Sampling::REPETITION_PENALTIES)
                .unwrap_or(openai.repetition_penalty),
            ..openai
        };
        Self { sampling, suppressed_tokens: suppressed_tokens.unwrap_or_default() }
    }

    pub(super) fn log(&self) {
        let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } = self.sampling;
        tracing::info!(
            "sampling defaults: temperature {temperature}, top_p {top_p}, top_k {top_k}, \
             min_p {min_p}, repetition_penalty {repetition_penalty}, {} suppressed tokens",
            self.suppressed_tokens.len()
        );
    }

    /// A request's biases, and one against each suppressed token that it does not name.
    pub fn logit_bias(&self, mut requested: Vec<(Token, f32)>) -> Vec<(Token, f32)> {
        // Finite, so that a constraint that allows only suppressed tokens leaves one to sample.
        const SUPPRESSED: f32 = -1e6;
        let named: HashSet<_> = requested.iter().map(|it| it.0).collect();
        let others = self.suppressed_tokens.iter().filter(|token| !named.contains(token));
        requested.extend(others.map(|&token| (token, SUPPRESSED)));
        requested
    }
}
