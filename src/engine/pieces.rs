//! The engine's tokenizer takes time in the square of a text's special tokens, of which a chat has
//! two or more for each message. It tokenises what lies between them independently, so a long text
//! can be given to it in pieces that meet at one.

use std::ops::Range;

use crate::domain::Token;

const PIECE_BYTES: usize = 8 << 10;
/// How much is searched at a time for a place to cut.
const WINDOW_BYTES: usize = 512;

/// A token that the engine finds by its text, before it tokenises the rest.
pub struct Special {
    pub token: Token,
    pub text: String,
}

/// What `tokenize` gives for the whole text. Nothing, if that has to be asked for after all.
pub fn tokenize_in_pieces(
    text: &str,
    specials: &[Special],
    tokenize: impl Fn(&str) -> Vec<Token>,
) -> Option<Vec<Token>> {
    let (mut tokens, mut start) = (Vec::new(), 0);
    let mut seam = Some(next_seam(text, PIECE_BYTES, specials)?);
    loop {
        // Both pieces hold the token between them, because it may strip spaces on either side.
        let end = seam.as_ref().map_or(text.len(), |(_, place)| place.end);
        let piece = tokenize(&text[start..end]);
        if tokens.pop().is_some_and(|shared| piece.first() != Some(&shared)) {
            return None;
        }
        tokens.extend(piece);
        let Some((token, place)) = seam else { return Some(tokens) };
        if tokens.last() != Some(&token) {
            return None;
        }
        (start, seam) = (place.start, next_seam(text, place.end + PIECE_BYTES, specials));
    }
}

/// A special token at or after `from` that the engine is sure to find. It looks for the longest
/// first, so none as long may overlap this one.
fn next_seam(text: &str, from: usize, specials: &[Special]) -> Option<(Token, Range<usize>)> {
    let around = |bytes: Range<usize>| {
        let start = text.floor_char_boundary(bytes.start);
        (start, &text[start..text.ceil_char_boundary(bytes.end)])
    };
    let stands_alone = |place: &Range<usize>| {
        let rivals = specials.iter().filter(|other| other.text.len() >= place.len());
        let overlaps = rivals.flat_map(|Special { text: other, .. }| {
            let starts = (place.start + 1).saturating_sub(other.len())..place.end;
            starts.filter(|&at| text.as_bytes()[at..].starts_with(other.as_bytes()))
        });
        overlaps.take(2).count() == 1
    };
    (from..text.len()).step_by(WINDOW_BYTES).find_map(|at| {
        let (offset, window) = around(at..text.len().min(at + WINDOW_BYTES));
        let mut found = specials.iter().filter(|special| window.contains(&special.text));
        found.find_map(|special| {
            let start = offset + window.find(&special.text)?;
            Some((special.token, start..start + special.text.len()))
                .filter(|(_, place)| stands_alone(place))
        })
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const TEXTS: [&str; 3] = ["<a><b>", "<a>", "<b>"];

    /// Finds the longest special token first, as the engine does. Other bytes are their own tokens.
    fn tokenize(text: &str) -> Vec<Token> {
        let marked = (0u8..).zip(TEXTS).fold(text.to_owned(), |text, (token, special)| {
            text.replace(special, &char::from(token).to_string())
        });
        marked.bytes().map(Token::from).collect()
    }

    #[test]
    fn pieces_are_short_and_never_part_a_longer_special_token() {
        let specials = (0..).zip(TEXTS).map(|(token, text)| Special { token, text: text.into() });
        let specials: Vec<_> = specials.collect();
        for shift in 0..20 {
            let text = "é".repeat(shift) + &"<a><b>é<b> <a> ".repeat(5000 + shift);
            let longest = Cell::new(0);

            let tokens = tokenize_in_pieces(&text, &specials, |piece| {
                longest.set(longest.get().max(piece.len()));
                tokenize(piece)
            });

            assert!(tokens == Some(tokenize(&text)));
            assert!(longest.get() < 2 * PIECE_BYTES);
        }
    }
}
