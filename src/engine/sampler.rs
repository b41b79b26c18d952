//! Chooses tokens from logits, for one request.

use llama_cpp_sys_2 as ffi;

use super::stage::Stage;
use super::{Grammar, Model};
use crate::domain::{Sampling, Token, TokenLogprob};

pub struct Sampler {
    chain: Stage,
    candidates: Vec<ffi::llama_token_data>,
}

/// The tokens that may be chosen.
pub enum Mask<'a> {
    None,
    Grammar(&'a Grammar),
    Only(&'a dyn Fn(Token) -> bool),
}

impl Sampler {
    pub fn new(model: &Model, sampling: Sampling, seed: u64, max_tokens: u32) -> Self {
        let size = model.vocabulary_size() as i32;
        // The engine reads the largest seed as "choose one".
        let seed = ((seed ^ seed >> 32) as u32).min(u32::MAX - 1);
        // SAFETY: the chain takes over each new stage.
        let chain = unsafe {
            let chain = ffi::llama_sampler_chain_init(ffi::llama_sampler_chain_default_params());
            let add = |stage| ffi::llama_sampler_chain_add(chain, stage);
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
        Self { chain, candidates: Vec::new() }
    }

    /// Nothing, if the mask leaves no token. The choice counts only once it is accepted.
    pub fn choose(
        &mut self,
        logits: &[f32],
        bias: &[(Token, f32)],
        mask: Mask<'_>,
    ) -> Option<Token> {
        self.candidates.clear();
        let all = (0..).zip(logits).map(|(id, &logit)| ffi::llama_token_data { id, logit, p: 0.0 });
        self.candidates.extend(all);
        for &(token, bias) in bias {
            self.candidates.get_mut(token as usize).into_iter().for_each(|it| it.logit += bias);
        }
        match mask {
            Mask::None => {}
            Mask::Grammar(grammar) => {
                grammar.stage().apply(&mut self.candidates);
                self.candidates.retain(|candidate| candidate.logit > f32::NEG_INFINITY);
            }
            Mask::Only(allows) => self.candidates.retain(|it| allows(it.id as Token)),
        }
        self.chain.apply(&mut self.candidates).map(|token| token as Token)
    }

    pub fn accept(&mut self, token: Token) -> bool {
        self.chain.accept(token as i32)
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
