//! Follows a reply through its reasoning, so that rules for the answer apply to the answer alone. Pure.
//!
//! ```text
//! Undecided --the opening tag--> Inside --the closing tag--> Padding --> Answer
//!     +--anything else-------------------------------------------------^
//! ```

use crate::domain::ReasoningTags;

pub struct Reasoning {
    tags: ReasoningTags,
    phase: Phase,
    has_begun: bool,
    /// The bytes of this phase that may yet be part of its tag.
    seen: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Undecided,
    Inside,
    Padding,
    Answer,
}

impl Reasoning {
    pub fn new(tags: Option<ReasoningTags>) -> Self {
        let phase = match &tags {
            None => Phase::Answer,
            Some(ReasoningTags { open: None, .. }) => Phase::Inside,
            Some(_) => Phase::Undecided,
        };
        Self {
            tags: tags.unwrap_or_default(),
            phase,
            has_begun: phase == Phase::Inside,
            seen: Vec::new(),
        }
    }

    pub fn is_inside(&self) -> bool {
        self.phase == Phase::Inside
    }

    /// Whether the reply is reasoning, or has reasoned.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    fn open(&self) -> &[u8] {
        self.tags.open.as_deref().unwrap_or_default().as_bytes()
    }

    /// Whether `piece` goes on with the opening tag, as the template spells it.
    pub fn opens(&self, piece: &[u8]) -> bool {
        let said = || self.seen.iter().chain(piece);
        let agrees = |tag: &[u8]| said().zip(tag).all(|(a, b)| a == b);
        self.phase == Phase::Undecided
            && !piece.is_empty()
            && (agrees(self.open()) || agrees(self.open().trim_ascii_start()))
    }

    pub fn closes(&self, piece: &[u8]) -> bool {
        piece == self.tags.close.as_bytes()
    }

    /// Takes a token's bytes. Gives how many of them, from the start, are no part of the answer.
    pub fn advance(&mut self, piece: &[u8]) -> usize {
        let last_outside =
            piece.iter().enumerate().filter(|(_, byte)| !self.is_answer(**byte)).last();
        last_outside.map_or(0, |(at, _)| at + 1)
    }

    fn is_answer(&mut self, byte: u8) -> bool {
        if self.phase == Phase::Answer {
            return true;
        }
        self.seen.push(byte);
        let (seen, open) = (self.seen.trim_ascii_start(), self.open().trim_ascii_start());
        let (next, is_answer) = match self.phase {
            Phase::Undecided if seen == open => (Phase::Inside, false),
            // A reply that turns out not to reason may start with whitespace that is a stop string.
            Phase::Undecided if open.starts_with(seen) => {
                return seen.is_empty() && !self.open().starts_with(&self.seen);
            }
            Phase::Inside if self.seen.ends_with(self.tags.close.as_bytes()) => {
                (Phase::Padding, false)
            }
            Phase::Inside => {
                self.seen.drain(..self.seen.len().saturating_sub(self.tags.close.len()));
                return false;
            }
            Phase::Padding if self.tags.before_answer.as_bytes().starts_with(&self.seen) => {
                return false;
            }
            _ => (Phase::Answer, true),
        };
        self.has_begun |= next == Phase::Inside;
        (self.phase, self.seen) = (next, Vec::new());
        is_answer
    }
}

#[test]
fn the_answer_starts_at_the_same_byte_however_the_reply_is_cut() {
    let tags = ReasoningTags {
        open: Some("<think>".into()),
        close: "</think>".into(),
        before_answer: "\n\n".into(),
    };
    for (reply, answer) in [("<think>a\n</thi</think>\n\n\nb", "\nb"), ("a<think>b", "a<think>b")] {
        for size in 1..=reply.len() {
            let mut reasoning = Reasoning::new(Some(tags.clone()));
            let pieces = reply.as_bytes().chunks(size);
            let found = Vec::from_iter(pieces.map(|piece| &piece[reasoning.advance(piece)..]));
            assert_eq!(found.concat(), answer.as_bytes());
        }
    }
}
