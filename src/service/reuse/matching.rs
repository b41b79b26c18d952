//! How much of a stored state fits a prompt. Pure.
//!
//! Generated text often tokenises differently when it is sent back. So a stored reply is matched
//! by the text that its client received, and then keeps the tokens that were sampled. Everything
//! else must match token for token.

use std::ops::Range;

use super::spacing::FAR;
use crate::domain::{Checkpoint, StateBody, Token, Transcript, Vocabulary, cut_before};
use crate::service::MissReason;

/// A reply's first characters can merge with this many tokens before it, as "\n" does with "\n".
const MERGED_BEFORE_REPLY: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Fit {
    /// The prompt, with matched replies in their sampled tokens.
    pub tokens: Vec<Token>,
    pub replies: Vec<Range<u32>>,
    /// How many of `tokens` the state has too.
    pub common: u32,
    /// How many of them it can supply.
    pub at: u32,
    pub diverged_at: Option<u32>,
    pub miss: Option<MissReason>,
}

/// `respell` is off for token ids, which are used as given.
pub fn fit(state: &StateBody, prompt: &[Token], respell: bool, vocabulary: &Vocabulary) -> Fit {
    fit_with(state, |_| true, prompt, respell, vocabulary)
}

/// The same for a state that still `has` only some of its checkpoints.
pub fn fit_with(
    state: &StateBody,
    has: impl Fn(&Checkpoint) -> bool,
    prompt: &[Token],
    respell: bool,
    vocabulary: &Vocabulary,
) -> Fit {
    let stored = &state.transcript;
    let mut tokens = prompt.to_vec();
    let mut common = shared_length(&stored.tokens, &tokens);
    let mut replies = Vec::new();
    for reply in &stored.replies {
        let end = reply.end as usize;
        if common < end {
            if !(respell && adopt_reply(stored, reply, &mut tokens, common, vocabulary)) {
                break;
            }
            common = end + shared_length(&stored.tokens[end..], &tokens[end..]);
        }
        replies.push(reply.clone());
    }

    let (common, length) = (common as u32, tokens.len() as u32);
    // The last token is always evaluated, because its logits are needed.
    let limit = cut_before(&tokens, common.min(state.evaluated).min(length - 1));
    let mut usable = state.checkpoints.iter().filter(|checkpoint| checkpoint.at <= limit);
    let rewinds = state.checkpoints.is_empty();
    let at = if rewinds { limit } else { usable.rfind(|it| has(it)).map_or(0, |it| it.at) };
    let has_lost_a_nearer = state.checkpoints.iter().any(|it| (at + 1..=limit).contains(&it.at));
    let diverged_at = (common < state.evaluated.min(length)).then_some(common);
    let miss = match diverged_at {
        Some(_) if limit - at < FAR => Some(MissReason::Diverged),
        None if has_lost_a_nearer => Some(MissReason::Evicted),
        _ => (at < limit).then_some(MissReason::NoCheckpoint),
    };
    Fit { tokens, replies, common, at, diverged_at, miss }
}

pub fn shared_length(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// If `tokens` spell the whole reply where it belongs, puts its sampled tokens there.
fn adopt_reply(
    stored: &Transcript,
    reply: &Range<u32>,
    tokens: &mut Vec<Token>,
    common: usize,
    vocabulary: &Vocabulary,
) -> bool {
    let (start, end) = (reply.start as usize, reply.end as usize);
    let from = common.min(start);
    if start - from > MERGED_BEFORE_REPLY || from == tokens.len() {
        return false;
    }
    let mut wanted = vocabulary.spell(&stored.tokens[from..start]);
    wanted.extend(vocabulary.reply_text(&stored.tokens[start..end]).bytes());

    let (mut spelled, mut until) = (Vec::new(), from);
    while spelled.len() < wanted.len() && until < tokens.len() {
        spelled.extend_from_slice(vocabulary.spelling(tokens[until]));
        until += 1;
    }
    // A token may run on into a separator. One that runs on into a word is other text.
    let overhang = spelled
        .strip_prefix(&wanted[..])
        .filter(|rest| rest.first().is_none_or(u8::is_ascii_whitespace));
    let Some(overhang) = overhang.and_then(|rest| vocabulary.tokens_spelling(rest)) else {
        return false;
    };
    tokens.splice(from..until, stored.tokens[from..end].iter().copied().chain(overhang));
    true
}

#[cfg(test)]
pub mod tests;
