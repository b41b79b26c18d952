//! Lets a long chat be tokenised from near its end. A tokenizer treats the text on either side of
//! a control token apart, so each such token is a *seam* at which it may begin. So is a
//! picture, whose tokens together spell its mark. Pure.

use std::ops::Range;

use crate::domain::{Token, TokenKind, Transcript, Vocabulary};
use crate::prompt::{Escaper, mark};
use crate::service::gallery::Gallery;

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
    gallery: &Gallery,
    escaper: &Escaper,
) -> Option<KnownStart> {
    let (mut rest, mut between, mut seam) = (text, Vec::new(), None);
    let mut replies = stored.replies.iter().peekable();
    for (at, token, mark) in units(&stored.tokens, gallery) {
        while replies.next_if(|reply| reply.end as usize <= at).is_some() {}
        let in_reply = replies.peek().is_some_and(|reply| reply.start as usize <= at);
        let spelling = match &mark {
            Some(mark) => mark.as_bytes(),
            None if in_reply => vocabulary.visible(token),
            None => vocabulary.spelling(token),
        };
        if mark.is_none() && vocabulary.kind(token) == TokenKind::Text || spelling.is_empty() {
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
    gallery: &Gallery,
) -> Option<(usize, usize)> {
    let mut start = text.len();
    for (at, token, mark) in units(tokens, gallery).rev() {
        let spelling = match &mark {
            Some(mark) => mark,
            None if vocabulary.kind(token) == TokenKind::Text => continue,
            None => str::from_utf8(vocabulary.spelling(token)).ok()?,
        };
        start = text[..start].rfind(spelling)?;
        if start <= offset {
            return Some((at, start));
        }
    }
    None
}

/// Each token with its index. Of a picture's tokens there is only the first, with the picture's mark.
fn units(
    tokens: &[Token],
    gallery: &Gallery,
) -> impl DoubleEndedIterator<Item = (usize, Token, Option<String>)> {
    let sightings = gallery.sightings(tokens);
    tokens.iter().enumerate().filter_map(move |(at, &token)| {
        match sightings.get(sightings.partition_point(|sighting| sighting.range.end <= at)) {
            Some(next) if next.range.start < at => None,
            Some(next) if next.range.start == at => {
                Some((at, token, Some(mark(next.of.picture.id))))
            }
            _ => Some((at, token, None)),
        }
    })
}
