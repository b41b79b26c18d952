//! Chooses tokens from logits, for one request.

use llama_cpp_sys_2 as ffi;

use super::stage::Stage;
use super::{Grammar, Model};
use crate::domain::{ErrorKind, Result, Sampling, Token, TokenLogprob};

pub struct Sampler {
    chain: Stage,
    grammar: Option<Grammar>,
    candidates: Vec<ffi::llama_token_data>,
}

impl Sampler {
    pub fn new(
        model: &Model,
        sampling: Sampling,
        seed: u64,
        logit_bias: &[(Token, f32)],
        grammar: Option<Grammar>,
        max_tokens: u32,
    ) -> Self {
        let size = model.vocabulary_size() as i32;
        let bias: Vec<_> = logit_bias
            .iter()
            .map(|&(token, bias)| ffi::llama_logit_bias { token: token as i32, bias })
            .collect();
        // The engine reads the largest seed as "choose one".
        let seed = ((seed ^ seed >> 32) as u32).min(u32::MAX - 1);
        // SAFETY: the chain takes over each new stage, and the engine copies the biases.
        let chain = unsafe {
            let chain = ffi::llama_sampler_chain_init(ffi::llama_sampler_chain_default_params());
            let add = |stage| ffi::llama_sampler_chain_add(chain, stage);
            add(ffi::llama_sampler_init_logit_bias(size, bias.len() as i32, bias.as_ptr()));
            add(ffi::llama_sampler_init_penalties(
                size,
                max_tokens as i32,
                sampling.repetition_penalty,
                sampling.frequency_penalty,
                sampling.presence_penalty,
            ));
            // Below this, dividing by the temperature overflows and the choice is greedy anyway.
            if sampling.temperature < 1e-5 {
                add(ffi::llama_sampler_init_greedy());
            } else {
                add(ffi::llama_sampler_init_temp(sampling.temperature));
                add(ffi::llama_sampler_init_top_k(sampling.top_k.min(size as u32) as i32));
                add(ffi::llama_sampler_init_top_p(sampling.top_p, 1));
                add(ffi::llama_sampler_init_min_p(sampling.min_p, 1));
                add(ffi::llama_sampler_init_dist(seed));
            }
            Stage::own(chain).expect("the engine aborts when it cannot allocate")
        };
        Self { chain, grammar, candidates: Vec::new() }
    }

    /// `constrained` is false while the reply is still free to reason.
    pub fn sample(&mut self, logits: &[f32], constrained: bool) -> Result<Token> {
        let grammar = self.grammar.as_ref().filter(|_| constrained).map(Grammar::stage);
        let mut choose = |mask: Option<&Stage>| {
            self.candidates.clear();
            self.candidates.extend((0..).zip(logits).map(|(id, &logit)| ffi::llama_token_data {
                id,
                logit,
                p: 0.0,
            }));
            if let Some(mask) = mask {
                mask.apply(&mut self.candidates);
                self.candidates.retain(|candidate| candidate.logit > f32::NEG_INFINITY);
            }
            self.chain.apply(&mut self.candidates)
        };
        let mut token = choose(None);
        // Masking the whole vocabulary is slow, and the first choice usually fits.
        if let (Some(grammar), Some(first)) = (grammar, token)
            && !grammar.allows(first)
        {
            token = choose(Some(grammar));
        }
        let accepted = |&token: &i32| {
            self.chain.accept(token) && grammar.is_none_or(|grammar| grammar.accept(token))
        };
        let stuck = || {
            ErrorKind::InvalidRequest.because("no token of this model can continue the JSON schema")
        };
        token.filter(accepted).map(|token| token as Token).ok_or_else(stuck)
    }
}

/// The log-softmax of `token` and of the `alternatives` likeliest tokens.
pub fn logprob(logits: &[f32], token: Token, alternatives: u32) -> TokenLogprob {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|&logit| f64::from((logit - peak).exp())).sum();
    let of = |token: Token| logits[token as usize] - peak - total.ln() as f32;

    let likelier =
        |a: &Token, b: &Token| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut top: Vec<Token> = (0..logits.len() as Token).collect();
    if (alternatives as usize) < top.len() {
        top.select_nth_unstable_by(alternatives as usize, likelier);
        top.truncate(alternatives as usize);
    }
    top.sort_unstable_by(likelier);
    TokenLogprob {
        token,
        logprob: of(token),
        top: top.into_iter().map(|token| (token, of(token))).collect(),
    }
}
