//! Chooses tokens from logits, for one request.

use std::ptr::NonNull;

use llama_cpp_sys_2 as ffi;

use crate::domain::{Sampling, Token, TokenLogprob};

pub struct Sampler {
    chain: NonNull<ffi::llama_sampler>,
    candidates: Vec<ffi::llama_token_data>,
}

// SAFETY: the chain is memory that only its owner reaches, and is bound to no thread.
unsafe impl Send for Sampler {}

impl Sampler {
    pub fn new(vocabulary_size: usize, sampling: Sampling, seed: u64, max_tokens: u32) -> Self {
        let size = vocabulary_size as i32;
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
            NonNull::new(chain).expect("the engine aborts when it cannot allocate")
        };
        Self { chain, candidates: Vec::new() }
    }

    /// Nothing, if no token is allowed. The choice counts only once it is accepted.
    pub fn choose(
        &mut self,
        logits: &[f32],
        bias: &[(Token, f32)],
        allows: Option<&dyn Fn(Token) -> bool>,
    ) -> Option<Token> {
        self.candidates.clear();
        let all = (0..).zip(logits).map(|(id, &logit)| ffi::llama_token_data { id, logit, p: 0.0 });
        self.candidates.extend(all);
        for &(token, bias) in bias {
            self.candidates.get_mut(token as usize).into_iter().for_each(|it| it.logit += bias);
        }
        if let Some(allows) = allows {
            self.candidates.retain(|candidate| allows(candidate.id as Token));
        }
        if self.candidates.is_empty() {
            return None;
        }
        let data = self.candidates.as_mut_ptr();
        let size = self.candidates.len();
        let mut array = ffi::llama_token_data_array { data, size, selected: -1, sorted: false };
        // SAFETY: the chain is live, and its stages reorder and shorten the array in place.
        unsafe { ffi::llama_sampler_apply(self.chain.as_ptr(), &mut array) };
        self.candidates.get(usize::try_from(array.selected).ok()?).map(|chosen| chosen.id as Token)
    }

    pub fn accept(&mut self, token: Token) {
        // SAFETY: the chain is live, and none of its stages throws.
        unsafe { ffi::llama_sampler_accept(self.chain.as_ptr(), token as i32) }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        // SAFETY: this is the chain's only owner.
        unsafe { ffi::llama_sampler_free(self.chain.as_ptr()) }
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
