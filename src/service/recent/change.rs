//! Where a prompt first differs from a stored state, and what that cost. Pure.
//!
//! The excerpts come from the tokens, because those decide reuse. The messages only say in which
//! of them the difference lies.

use std::collections::HashSet;

use super::excerpts::{ALIKE_CHARS, CONTEXT, Excerpts, common_start};
use super::likeness::{is_version_of_chat, is_version_of_text};
use crate::domain::{
    Chat, Message, Role, State, StateId, Token, TokenKind, Vocabulary, is_picture_token,
};
use crate::service::reuse::fit;

/// Tokens in a row that count as a repeat. Fewer would match on the template's markers alone.
const ALIKE_TOKENS: usize = 8;
/// Tokens after the difference that are spelled out, which is enough for any excerpt.
const SPELLED: usize = 12 * CONTEXT;

/// What a request sent.
#[derive(Clone, Copy)]
pub struct SentPrompt<'a> {
    pub tokens: &'a [Token],
    /// The tokens were made from text, so a stored reply may replace those that spell it.
    pub respell: bool,
    pub chat: Option<&'a Chat>,
    /// How many of the tokens were not computed.
    pub reused: u32,
}

/// What a caller did that made a prompt miss.
#[derive(Clone, Debug, PartialEq)]
pub enum Blame {
    Change(Change),
    /// The chat's oldest messages were left out, so the later ones had to be computed again.
    Truncation {
        moved_tokens: u32,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The stored state that the prompt differs from.
    pub state: StateId,
    pub part: Part,
    /// The first token that differs.
    pub at: u32,
    /// Tokens that were computed although that state has them too.
    pub recomputed_tokens: u32,
    pub excerpts: Option<Excerpts>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Message {
        index: usize,
        role: Role,
    },
    Tools,
    /// The same messages and tools were rendered differently.
    Template,
    /// One of the two is no chat.
    Prompt,
}

impl Blame {
    /// For a truncated chat. Nothing, if no message before its last had to be computed.
    pub fn truncation(sent: SentPrompt, vocabulary: &Vocabulary) -> Option<Self> {
        let (last, earlier) = sent.chat?.messages.split_last()?;
        let mut said = earlier.iter().map(|message| message.content.trim());
        let previous = said.rfind(|content| !content.is_empty())?;
        let computed = sent.tokens.get(sent.reused as usize..)?;
        let text = spell(computed, vocabulary);
        let moved = &text[..text.rfind(last.content.trim()).unwrap_or(text.len())];
        let moved_tokens = (computed.len() * moved.len() / text.len().max(1)) as u32;
        moved.contains(previous).then_some(Self::Truncation { moved_tokens })
    }
}

impl Change {
    /// Nothing, if the one only goes on from the other, or is not recognisably a version of it.
    pub fn between(state: &State, sent: SentPrompt, vocabulary: &Vocabulary) -> Option<Self> {
        let fit = fit(state, sent.tokens, sent.respell, vocabulary);
        let (stored, at) = (&state.transcript.tokens, fit.diverged_at? as usize);
        let opening =
            |tokens: &[Token]| spell(&tokens[..tokens.len().min(at + SPELLED)], vocabulary);
        let old = opening(stored);
        let new = opening(&fit.tokens);
        let (common, sent_rest) = new.split_at(common_start(&old, &new).len());
        let chats = state.transcript.chat.as_ref().zip(sent.chat);
        let part =
            chats.map_or(Part::Prompt, |(stored, sent)| locate(stored, sent, common, sent_rest));
        let is_version = match chats {
            Some((stored, sent)) => part == Part::Template || is_version_of_chat(stored, sent),
            None => is_version_of_text(&spell(stored, vocabulary), &spell(&fit.tokens, vocabulary)),
        };
        if !is_version {
            return None;
        }
        let from = at.min(sent.reused as usize);
        let computed = fit.tokens.get(sent.reused as usize..).unwrap_or_default();
        Some(Self {
            state: state.id,
            part,
            at: at as u32,
            recomputed_tokens: count_repeated(&stored[from..], computed),
            excerpts: Some(Excerpts::around(common, &old[common.len()..], sent_rest)),
        })
    }
}

/// The text of some tokens as a person reads it.
fn spell(tokens: &[Token], vocabulary: &Vocabulary) -> String {
    let is_same_picture =
        |&one: &Token, &next: &Token| is_picture_token(one) && is_picture_token(next);
    let spelling = |&token: &Token| match vocabulary.kind(token) {
        _ if is_picture_token(token) => "[picture]".as_bytes(),
        TokenKind::Control | TokenKind::EndOfTurn => "¶".as_bytes(),
        TokenKind::Text | TokenKind::Marker => vocabulary.spelling(token),
    };
    let firsts = tokens.chunk_by(is_same_picture).map(|run| &run[0]);
    String::from_utf8_lossy(&Vec::from_iter(firsts.map(spelling)).concat()).into_owned()
}

/// The part in which the rendered prompts, equal through `common`, go separate ways.
fn locate(stored: &Chat, sent: &Chat, common: &str, sent_rest: &str) -> Part {
    let pairs = stored.messages.iter().zip(&sent.messages).enumerate();
    let mut differing = pairs.filter(|(_, (old, new))| old != new);
    // A template may leave a difference out, as it does old reasoning, so the first need not be it.
    let differs_here = |old: &Message, new: &Message| {
        let (shared, rest) = new.content.split_at(common_start(&old.content, &new.content).len());
        let next = String::from_iter(rest.trim().chars().take(ALIKE_CHARS));
        old.content != new.content
            && common.trim_end().ends_with(shared.trim())
            && sent_rest.trim_start().starts_with(&next)
    };
    let is_reached = |index: usize| {
        index.checked_sub(1).is_none_or(|last| common.contains(sent.messages[last].content.trim()))
    };
    let message =
        |(index, (_, new)): (usize, (_, &Message))| Part::Message { index, role: new.role };
    (differing.clone().find(|(_, (old, new))| differs_here(old, new)).map(message))
        .or((stored.tools != sent.tools).then_some(Part::Tools))
        .or_else(|| differing.next().filter(|(index, _)| is_reached(*index)).map(message))
        .unwrap_or(Part::Template)
}

/// How many of `sent` lie in runs that `stored` has too, wherever it has them.
fn count_repeated(stored: &[Token], sent: &[Token]) -> u32 {
    let known: HashSet<_> = stored.windows(ALIKE_TOKENS).collect();
    let (mut count, mut counted_until) = (0, 0);
    for (start, _) in sent.windows(ALIKE_TOKENS).enumerate().filter(|(_, it)| known.contains(it)) {
        count += start + ALIKE_TOKENS - start.max(counted_until);
        counted_until = start + ALIKE_TOKENS;
    }
    count as u32
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_difference_that_the_template_leaves_out_is_not_blamed() {
        let chat = |reply: &str, question: &str| Chat {
            messages: vec![
                Message::new(Role::Assistant, reply),
                Message::new(Role::User, question),
            ],
            ..Chat::default()
        };
        let (stored, mut sent) = (chat("<think>a</think>Hi", "One"), chat("Hi", "Two"));
        let second = Part::Message { index: 1, role: Role::User };
        assert_eq!(locate(&stored, &sent, "A: Hi U: ", "Two A:"), second);

        assert_eq!(locate(&sent, &sent, "Date: ", "Friday"), Part::Template);
        assert_eq!(locate(&chat("Hi", "One"), &sent, "Date: ", "Friday"), Part::Template);
        sent.tools.push(json!({"name": "f"}));
        assert_eq!(locate(&stored, &sent, "Tools: ", "f"), Part::Tools);
    }

    #[test]
    fn only_what_was_stored_before_counts_as_computed_again() {
        let stored = Vec::from_iter(0..100);
        let sent = Vec::from_iter((50..70).chain(200..300).chain(0..30).chain(90..93));
        assert_eq!(count_repeated(&stored, &sent), 50);
    }
}
