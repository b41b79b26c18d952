//! Lets a long chat be tokenised from near its end. A tokenizer treats the text on either side of
//! a control token apart, so each such token is a *seam* at which it may begin. Pure.

use std::ops::Range;

use crate::domain::{Token, TokenKind, Transcript, Vocabulary};
use crate::prompt::Escaper;

/// The start of a text, in the tokens of a stored state.
#[derive(Default)]
pub struct KnownStart {
    /// Up to and with the last seam that the text repeats.
    pub tokens: Vec<Token>,
    pub replies: Vec<Range<u32>>,
    /// Of that seam.
    pub offset: usize,
}

pub fn known_start(
    stored: &Transcript,
    text: &str,
    vocabulary: &Vocabulary,
    escaper: &Escaper,
) -> Option<KnownStart> {
    let (mut rest, mut between, mut seam) = (text, Vec::new(), None);
    let mut replies = stored.replies.iter().peekable();
    for (at, &token) in stored.tokens.iter().enumerate() {
        while replies.next_if(|reply| reply.end as usize <= at).is_some() {}
        let in_reply = replies.peek().is_some_and(|reply| reply.start as usize <= at);
        let spelling =
            if in_reply { vocabulary.visible(token) } else { vocabulary.spelling(token) };
        if vocabulary.kind(token) == TokenKind::Text || spelling.is_empty() {
            between.extend_from_slice(spelling);
            continue;
        }
        // Text tokens that spell a control token match only text in which it is escaped.
        let at_token = rest.strip_prefix(&*escaper.escape(&String::from_utf8_lossy(&between)));
        let after = at_token.and_then(|it| it.strip_prefix(str::from_utf8(spelling).ok()?));
        let Some(after) = after else { break };
        if !in_reply {
            seam = Some((at, text.len() - after.len() - spelling.len()));
        }
        rest = after;
        between.clear();
    }
    let (at, offset) = seam?;
    let replies = stored.replies.iter().take_while(|reply| reply.end as usize <= at);
    Some(KnownStart {
        tokens: stored.tokens[..=at].to_vec(),
        replies: replies.cloned().collect(),
        offset,
    })
}

/// The index in `tokens` and the offset in their `text` of the last seam at or before `offset`.
pub fn seam_before(
    offset: usize,
    text: &str,
    tokens: &[Token],
    vocabulary: &Vocabulary,
) -> Option<(usize, usize)> {
    let mut start = text.len();
    for at in (0..tokens.len()).rev().filter(|&at| vocabulary.kind(tokens[at]) != TokenKind::Text) {
        start = text[..start].rfind(str::from_utf8(vocabulary.spelling(tokens[at])).ok()?)?;
        if start <= offset {
            return Some((at, start));
        }
    }
    None
}
