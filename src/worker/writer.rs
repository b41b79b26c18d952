//! Samples one reply, token by token, and decides where it ends.
//!
//! A constraint, stop strings, stop tokens and biases are about the answer, so they leave alone the
//! reasoning that comes before it.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use super::guides::{Guides, STACK};
use super::leash::Leash;
use crate::domain::{ErrorKind, FinishReason, Result, Token, TokenKind, TokenLogprob, Vocabulary};
use crate::engine::{self, Mask, Sampler};
use crate::prompt::{Fragment, ReplyParser, Stop};
use crate::protocol::{Decoding, Sampled};

/// A lower bias is the model's own suppression of a token, which holds in reasoning too.
const LEAST_ASKED_BIAS: f32 = -100.0;

/// How many tokens may be refused one by one before the reply fails.
const MAX_REFUSED: usize = 256;

pub struct Writer {
    settings: Decoding,
    vocabulary: Arc<Vocabulary>,
    sampler: Sampler,
    parser: ReplyParser,
    leash: Option<Leash>,
    tokens: Vec<Token>,
    /// One of the model's choices has been refused.
    was_corrected: bool,
}

/// How a reply ended.
pub struct Ending {
    pub reason: FinishReason,
    /// Present if a stop cut the reply short of its last token.
    pub cut: Option<Cut>,
    /// The whole reply as the model wrote it.
    pub text: String,
    /// What was held back to the end.
    pub fragments: Vec<Fragment>,
}

/// The reply up to a stop.
pub struct Cut {
    /// How many sampled tokens lie wholly before it.
    pub whole: usize,
    /// Tokens for the start of the one that it began in.
    pub rest: Vec<Token>,
}

impl Writer {
    pub fn new(mut settings: Decoding, guides: Guides, vocabulary: Arc<Vocabulary>) -> Self {
        let parse =
            guides.parser.map(|parser| Box::new(move |text: &str| parser.parse(text, STACK)) as _);
        Self {
            sampler: Sampler::new(
                vocabulary.size(),
                settings.sampling,
                settings.seed,
                settings.max_tokens,
            ),
            parser: ReplyParser::new(mem::take(&mut settings.reading), &settings.stop, parse),
            leash: guides.grammar.map(|(grammar, onset)| Leash::new(grammar, onset)),
            tokens: Vec::new(),
            was_corrected: false,
            settings,
            vocabulary,
        }
    }

    /// Whether the reply may end before tokens that have been evaluated.
    pub fn may_be_cut(&self) -> bool {
        self.parser.has_stops()
    }

    /// Tokens for the text that its grammar demands next.
    pub fn forced(&self) -> Vec<Token> {
        let leash = self.leash.as_ref().filter(|_| !self.parser.is_reasoning());
        leash.map(Leash::forced).unwrap_or_default()
    }

    /// Gives the next token, and why it is the last if it is.
    pub fn sample(&mut self, logits: &[f32]) -> Result<(Sampled, Option<FinishReason>)> {
        let token = self.choose(logits)?;
        let logprob =
            self.settings.logprobs.map(|alternatives| engine::logprob(logits, token, alternatives));
        self.accept(token, logprob)
    }

    /// The same for a token that was sampled elsewhere, and that it `allows`.
    pub fn accept(
        &mut self,
        token: Token,
        logprob: Option<TokenLogprob>,
    ) -> Result<(Sampled, Option<FinishReason>)> {
        self.sampler.accept(token);
        self.tokens.push(token);
        let kind = self.vocabulary.kind(token);
        let piece = self.vocabulary.visible(token);
        let is_last = kind == TokenKind::EndOfTurn && !self.settings.ignore_eos
            || self.settings.stop_tokens.contains(&token) && self.concerns(token);
        let fragments = match kind {
            _ if is_last => Vec::new(),
            TokenKind::Control | TokenKind::EndOfTurn => {
                self.parser.push_hidden(self.vocabulary.spelling(token))
            }
            TokenKind::Text | TokenKind::Marker => {
                if let Some(leash) = &mut self.leash {
                    leash.advance(&self.parser.outside_reasoning(piece))?;
                }
                self.parser.push(piece)
            }
        };
        let reason = match self.parser.stopped() {
            Some((Stop::String(stop), _)) => Some(FinishReason::StopString(stop)),
            Some((Stop::ForbiddenCall, _)) => Some(FinishReason::StopToken(token)),
            None if is_last => Some(FinishReason::StopToken(token)),
            None => (self.tokens.len() == self.settings.max_tokens as usize)
                .then_some(FinishReason::Length),
        };
        Ok((Sampled { token, logprob, fragments }, reason))
    }

    pub fn finish(self, reason: FinishReason) -> Ending {
        let cut = self.parser.stopped().map(|(_, kept)| self.cut(kept));
        let is_cut_short = cut.is_some() || !matches!(reason, FinishReason::StopToken(_));
        let (fragments, text) = self.parser.finish(is_cut_short);
        Ending { reason, cut, text, fragments }
    }

    fn cut(&self, mut kept: &[u8]) -> Cut {
        let fits = |&&token: &&Token| {
            !kept.is_empty() && kept.split_off(..self.vocabulary.visible(token).len()).is_some()
        };
        let whole = self.tokens.iter().take_while(fits).count();
        Cut { whole, rest: self.vocabulary.tokens_spelling(kept).unwrap_or_default() }
    }

    /// Whether a setting about `token` applies here. Inside reasoning, only one about its end does.
    fn concerns(&self, token: Token) -> bool {
        !self.parser.is_reasoning()
            || self.vocabulary.kind(token) != TokenKind::Text
            || self.closes_reasoning(token)
    }

    fn closes_reasoning(&self, token: Token) -> bool {
        self.parser.closes_reasoning(self.vocabulary.visible(token))
    }

    fn ends_turn(&self, token: Token) -> bool {
        self.vocabulary.kind(token) == TokenKind::EndOfTurn
    }

    /// The first choice usually fits, so the whole vocabulary is masked only once it has not.
    fn choose(&mut self, logits: &[f32]) -> Result<Token> {
        let mut bias = self.settings.logit_bias.clone();
        bias.retain(|&(token, bias)| bias < LEAST_ASKED_BIAS || self.concerns(token));
        let mut choice = self.sampler.choose(logits, &bias, None);
        let mut mask: Option<Mask> = None;
        let mut refused = HashSet::new();
        let mut last_resort = None;
        while let Some(token) = choice.filter(|_| refused.len() < MAX_REFUSED) {
            if self.allows(token)? {
                // A model that wanted to answer is not sent into reasoning, if anything else fits.
                if !(self.was_corrected
                    && self.parser.leads_to_reasoning(self.vocabulary.visible(token)))
                {
                    return Ok(token);
                }
                last_resort.get_or_insert(token);
            }
            self.was_corrected = true;
            refused.insert(token);
            // A model that would end its turn before the answer that it owes has done reasoning.
            if self.parser.is_reasoning()
                && self.ends_turn(token)
                && let Some(close) =
                    (0..logits.len() as Token).find(|&it| self.closes_reasoning(it))
            {
                return Ok(close);
            }
            let mut may_end = true;
            if let Some(leash) =
                self.leash.as_mut().filter(|it| it.is_taut() && !self.parser.is_reasoning())
            {
                may_end = leash.allows_end()?;
                if mask.is_none() {
                    mask = Some(leash.mask()?);
                }
            }
            let is_candidate = |token: Token| {
                let is_in_mask = match self.vocabulary.kind(token) {
                    TokenKind::EndOfTurn => may_end,
                    _ => mask.as_ref().is_none_or(|mask| mask.allows(token)),
                };
                is_in_mask && !refused.contains(&token)
            };
            choice = self.sampler.choose(logits, &bias, Some(&is_candidate));
        }
        last_resort.ok_or_else(|| {
            ErrorKind::InvalidRequest.because("no token of this model can continue the JSON schema")
        })
    }

    pub fn allows(&mut self, token: Token) -> Result<bool> {
        let piece = self.vocabulary.visible(token);
        let ends_turn = self.ends_turn(token);
        match &mut self.leash {
            _ if self.parser.forbids(piece) => Ok(false),
            None => Ok(true),
            Some(leash) if ends_turn => leash.allows_end(),
            Some(leash) if piece.is_empty() => Ok(!leash.is_taut() || self.parser.is_reasoning()),
            Some(leash) => leash.allows(&self.parser.outside_reasoning(piece)),
        }
    }
}
