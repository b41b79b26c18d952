//! Chooses tokens from logits, for one request.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::Arc;

use llama_cpp_sys_2 as ffi;

use super::{Model, grammar::grammar, log};
use crate::domain::{Constraint, ErrorKind, Result, Sampling, Token, TokenLogprob};

pub struct Sampler {
    chain: Stage,
    grammar: Option<Stage>,
    candidates: Vec<ffi::llama_token_data>,
    /// The grammar points into the model's vocabulary.
    _model: Arc<Model>,
}

impl Sampler {
    pub fn new(
        model: Arc<Model>,
        sampling: Sampling,
        seed: u64,
        logit_bias: &[(Token, f32)],
        constraint: Option<&Constraint>,
        max_tokens: u32,
    ) -> Result<Self> {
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
            Stage(NonNull::new(chain).expect("the engine aborts when it cannot allocate"))
        };
        let grammar = constraint
            .map(|constraint| Stage::grammar(&model, &grammar(constraint)?))
            .transpose()?;
        Ok(Self { chain, grammar, candidates: Vec::new(), _model: model })
    }

    /// `constrained` is false while the reply is still free to reason.
    pub fn sample(&mut self, logits: &[f32], constrained: bool) -> Result<Token> {
        let grammar = self.grammar.as_ref().filter(|_| constrained);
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

struct Stage(NonNull<ffi::llama_sampler>);

impl Stage {
    fn grammar(model: &Model, text: &str) -> Result<Self> {
        let refusal = |cause| {
            ErrorKind::InvalidRequest
                .because(format!("the JSON schema cannot be enforced: {cause}"))
        };
        let text = CString::new(text).map_err(|error| refusal(error.to_string()))?;
        // SAFETY: the strings outlive the call, and the `Sampler` keeps the vocabulary alive.
        let (raw, _) = log::hushed(|| unsafe {
            ffi::llama_rs_sampler_init_grammar(model.vocab, text.as_ptr(), c"root".as_ptr())
        })?;
        NonNull::new(raw).map(Self).ok_or_else(|| refusal(log::complaints()))
    }

    /// Returns the chosen token, if this stage chooses.
    fn apply(&self, candidates: &mut [ffi::llama_token_data]) -> Option<i32> {
        let (data, size) = (candidates.as_mut_ptr(), candidates.len());
        let mut array = ffi::llama_token_data_array { data, size, selected: -1, sorted: false };
        if size > 0 {
            // SAFETY: the stages used here reorder and shorten the array in place.
            unsafe { ffi::llama_sampler_apply(self.0.as_ptr(), &mut array) };
        }
        candidates.get(usize::try_from(array.selected).ok()?).map(|chosen| chosen.id)
    }

    fn allows(&self, id: i32) -> bool {
        let mut alone = [ffi::llama_token_data { id, logit: 0.0, p: 0.0 }];
        self.apply(&mut alone);
        alone[0].logit.is_finite()
    }

    fn accept(&self, token: i32) -> bool {
        // SAFETY: the stage is live, and this entry point catches the engine's exceptions.
        unsafe { ffi::llama_rs_sampler_accept(self.0.as_ptr(), token) == ffi::LLAMA_RS_STATUS_OK }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: this is the stage's only owner.
        unsafe { ffi::llama_sampler_free(self.0.as_ptr()) }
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
