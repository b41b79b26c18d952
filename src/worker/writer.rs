//! Samples one reply, token by token. A constraint, stop strings, stop tokens and biases are about
//! the answer, so they leave alone the reasoning that comes before it.

use super::grammars::Guides;
use super::reasoning::Reasoning;
use super::reply_text::ReplyText;
use crate::domain::{ErrorKind, Result, Token, TokenKind, Vocabulary};
use crate::engine::{self, Mask, Model, Sampler};
use crate::prompt::Fragment;
use crate::protocol::{Decoding, Sampled};

/// A lower bias is the model's own suppression of a token, which holds in reasoning too.
const LEAST_ASKED_BIAS: f32 = -100.0;

/// How many tokens a grammar may refuse at its trigger before the reply fails.
const MAX_REFUSED: usize = 8;

pub struct Writer {
    pub settings: Decoding,
    pub text: ReplyText,
    /// The last token is one of the request's stop tokens, and counts as one.
    pub hit_stop_token: bool,
    sampler: Sampler,
    reasoning: Reasoning,
    guides: Guides,
}

impl Writer {
    pub fn new(settings: Decoding, guides: Guides, model: &Model) -> Self {
        Self {
            sampler: Sampler::new(model, settings.sampling, settings.seed, settings.max_tokens),
            text: ReplyText::new(settings.stop.clone()),
            hit_stop_token: false,
            reasoning: Reasoning::new(settings.reasoning.clone()),
            guides,
            settings,
        }
    }

    pub fn sample(&mut self, logits: &[f32], vocabulary: &Vocabulary) -> Result<Sampled> {
        let token = self.choose(logits, vocabulary).ok_or_else(|| {
            ErrorKind::InvalidRequest.because("no token of this model can continue the JSON schema")
        })?;
        self.hit_stop_token =
            self.settings.stop_tokens.contains(&token) && self.concerns(token, vocabulary);
        let piece = if self.hit_stop_token { &[] } else { vocabulary.visible(token) };
        let (reasoning, answer) = piece.split_at(self.reasoning.advance(piece));
        if self.reasoning.has_begun() && self.guides.after_reasoning.is_some() {
            self.guides.grammar = self.guides.after_reasoning.take();
        }
        let text = self.text.push_unwatched(reasoning) + &self.text.push(answer);
        let parsed = self.guides.reader.as_mut().map_or_else(Vec::new, |it| it.push(&text));
        let logprob =
            self.settings.logprobs.map(|alternatives| engine::logprob(logits, token, alternatives));
        Ok(Sampled { token, logprob, text, parsed })
    }

    /// The text that was held back, and the last of the parsed fragments.
    pub fn finish(mut self) -> (String, Vec<Fragment>) {
        let text = self.text.flush();
        let parsed = self.guides.reader.map_or_else(Vec::new, |it| it.finish(&text));
        (text, parsed)
    }

    /// Whether a setting about `token` applies here. Inside reasoning, only one about its end does.
    fn concerns(&self, token: Token, vocabulary: &Vocabulary) -> bool {
        !self.reasoning.is_inside()
            || vocabulary.kind(token) != TokenKind::Text
            || self.reasoning.closes(vocabulary.visible(token))
    }

    fn choose(&mut self, logits: &[f32], vocabulary: &Vocabulary) -> Option<Token> {
        let mut bias = self.settings.logit_bias.clone();
        bias.retain(|&(token, bias)| bias < LEAST_ASKED_BIAS || self.concerns(token, vocabulary));
        let Self { sampler, reasoning, guides, settings, .. } = self;
        let mut choose = |mask: Mask<'_>| sampler.choose(logits, &bias, mask);
        let opens = |token| reasoning.opens(vocabulary.visible(token));
        let ends = |token| vocabulary.kind(token) == TokenKind::EndOfTurn;
        let must_answer = settings.constraint.as_ref().is_some_and(|it| it.triggers.is_none());

        // Masking the whole vocabulary is slow, and the first choice usually fits.
        let mut token = choose(Mask::None)?;
        match &guides.grammar {
            // A turn that ended here would lack the answer that was demanded.
            _ if reasoning.is_inside() && must_answer && ends(token) => {
                token = choose(Mask::Only(&|it| reasoning.closes(vocabulary.visible(it))))
                    .or_else(|| choose(Mask::Only(&|it| !ends(it))))?
            }
            _ if reasoning.is_inside() => {}
            Some(grammar) if grammar.allows(token) => {}
            // The model may reason if it wants to, and is then held to the rest of the tag.
            Some(_) if opens(token) => guides.grammar = None,
            Some(grammar) => token = choose(Mask::Grammar(grammar))?,
            None if guides.after_reasoning.is_some() && !opens(token) => {
                token = choose(Mask::Only(&opens))?
            }
            None => {}
        }
        let mut refused = Vec::new();
        while let Some(grammar) = guides.grammar.as_mut().filter(|_| !reasoning.is_inside())
            && !grammar.accept(token)
        {
            refused.push(token);
            let is_hopeful = refused.len() < MAX_REFUSED && !must_answer;
            token = choose(Mask::Only(&|token| is_hopeful && !refused.contains(&token)))?;
        }
        sampler.accept(token).then_some(token)
    }
}
