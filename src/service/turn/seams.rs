//! Lets a long chat be tokenised from near its end. A tokenizer treats the text on either side of
//! a control token apart, so each such token is a *seam* at which it may begin. Pure.

use crate::domain::{Token, TokenKind, Transcript, Vocabulary};
use crate::service::reuse::spell;

/// The tokens of `stored` up to and with the last seam that `text` repeats, and that seam's offset.
pub fn known_start(
    stored: &Transcript,
    text: &str,
    vocabulary: &Vocabulary,
) -> Option<(Vec<Token>, usize)> {
    let (spelt, offsets) = spell(stored, vocabulary);
    let shared = spelt.iter().zip(text.bytes()).take_while(|(a, b)| *a == b).count();
    let is_seam = |&at: &usize| {
        let in_reply = || stored.replies.iter().any(|reply| reply.contains(&(at as u32)));
        offsets[at + 1] <= shared
            && vocabulary.kind(stored.tokens[at]) != TokenKind::Text
            && !in_reply()
    };
    let seam =
        (0..stored.tokens.len()).rfind(is_seam).filter(|&at| text.is_char_boundary(offsets[at]))?;
    Some((stored.tokens[..=seam].to_vec(), offsets[seam]))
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
