//! Tells a reply's opening block of reasoning from its answer, a byte at a time.
//!
//! ```text
//! Undecided --the opening tag--> Inside --the closing tag--> Padding --> Answer
//!     |                           |  +--a call--> Drafting --^            ^ ^
//!     |                           +--a final exit-------------------------+ |
//!     +--anything else------------------------------------------------------+
//! ```
//!
//! A model may draft a call and reason on, or make it without closing its reasoning. So from a call's
//! marker the text is held, and it is a call only if no closing tag follows.

use std::mem;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::prompt::dialect::Padding;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReasoningTags {
    pub padding: Padding,
    pub opening: Opening,
    /// The markup between the padding and the answer's content.
    pub answer_lead: String,
    pub exits: Vec<Exit>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Opening {
    Possible,
    /// The template has closed an empty block, though a free model may open another.
    Unasked,
    InPrompt {
        padding_left: String,
    },
}

/// Markup that belongs to the answer, even where the reasoning has not been closed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub text: String,
    pub is_final: bool,
}

/// What some bytes of a reply turned out to be. Each list follows the one before in the reply.
#[derive(Default)]
pub struct Split {
    pub thought: Vec<u8>,
    /// The tags, and markup after them.
    pub markup: Vec<u8>,
    pub answer: Vec<u8>,
    /// All but the thought, and with nothing held back. It is what a grammar sees.
    pub outside: Vec<u8>,
}

#[derive(Clone)]
pub struct Reasoning {
    tags: Arc<ReasoningTags>,
    phase: Phase,
    /// Bytes that may yet turn out to be markup.
    held: Vec<u8>,
    /// The last byte of the thought that was given out.
    last: Option<u8>,
}

#[derive(Clone, Copy)]
enum Phase {
    Undecided,
    /// This many of the last bytes of the padding after the opening tag may still come.
    Inside {
        padding_left: usize,
    },
    Drafting,
    /// This many bytes of what precedes the answer have come.
    Padding {
        matched: usize,
    },
    Answer,
}

impl Reasoning {
    pub fn new(tags: ReasoningTags) -> Self {
        let phase = match &tags.opening {
            Opening::Possible | Opening::Unasked => Phase::Undecided,
            Opening::InPrompt { padding_left } => {
                Phase::Inside { padding_left: padding_left.len() }
            }
        };
        Self { tags: tags.into(), phase, held: Vec::new(), last: None }
    }

    pub fn is_inside(&self) -> bool {
        matches!(self.phase, Phase::Inside { .. } | Phase::Drafting)
    }

    /// Whether `piece` would be the opening tag, or a step towards it.
    pub fn may_open_with(&self, piece: &[u8]) -> bool {
        if !matches!(self.phase, Phase::Undecided) {
            return false;
        }
        let mut after = self.clone();
        after.read(piece);
        after.is_inside() || matches!(after.phase, Phase::Undecided)
    }

    pub fn closing_tag(&self) -> &[u8] {
        self.tags.padding.close.as_bytes()
    }

    pub fn read(&mut self, piece: &[u8]) -> Split {
        let mut split = Split::default();
        for &byte in piece {
            self.push(byte, &mut split);
        }
        split
    }

    /// The call that ends the reply inside its reasoning, if it is one.
    pub fn draft(&self) -> Option<Split> {
        matches!(self.phase, Phase::Drafting).then(|| {
            let mut split = Split::default();
            self.clone().leave(&mut split);
            split
        })
    }

    /// What was held back.
    pub fn finish(self) -> Split {
        match self.phase {
            Phase::Undecided => Split { answer: self.held, ..Split::default() },
            _ => Split { thought: self.held, ..Split::default() },
        }
    }

    fn push(&mut self, byte: u8, split: &mut Split) {
        let tags = self.tags.clone();
        let padding = &tags.padding;
        match self.phase {
            Phase::Undecided => {
                self.held.push(byte);
                split.outside.push(byte);
                let written = self.held.trim_ascii_start();
                if written == padding.open.as_bytes() {
                    split.markup.append(&mut self.held);
                    self.phase = Phase::Inside { padding_left: padding.after_open.len() };
                } else if !padding.open.as_bytes().starts_with(written) {
                    split.answer.append(&mut self.held);
                    self.phase = Phase::Answer;
                }
            }
            Phase::Inside { padding_left: left @ 1.. }
                if padding.after_open.as_bytes()[padding.after_open.len() - left] == byte =>
            {
                self.phase = Phase::Inside { padding_left: left - 1 };
            }
            Phase::Inside { .. } | Phase::Drafting => {
                self.held.push(byte);
                if let Some(before) = self.held.strip_suffix(padding.close.as_bytes()) {
                    split.thought.extend(
                        before.strip_suffix(padding.before_close.as_bytes()).unwrap_or(before),
                    );
                    split.markup.extend(padding.close.bytes());
                    split.outside.extend(padding.close.bytes());
                    self.held.clear();
                    self.phase = Phase::Padding { matched: 0 };
                } else if matches!(self.phase, Phase::Inside { .. }) {
                    self.phase = Phase::Inside { padding_left: 0 };
                    self.reason(split);
                }
            }
            Phase::Padding { matched } => {
                let mut expected = padding.after_close.bytes().chain(tags.answer_lead.bytes());
                if expected.nth(matched) != Some(byte) {
                    self.phase = Phase::Answer;
                    return self.push(byte, split);
                }
                self.phase = Phase::Padding { matched: matched + 1 };
                split.outside.push(byte);
                if matched >= padding.after_close.len() || !padding.after_close.trim().is_empty() {
                    split.markup.push(byte);
                }
            }
            Phase::Answer => {
                split.answer.push(byte);
                split.outside.push(byte);
            }
        }
    }

    /// Gives out the thought that can no longer be part of a tag, and takes an exit that is whole.
    fn reason(&mut self, split: &mut Split) {
        let tags = self.tags.clone();
        let gap = tags.padding.before_close.as_bytes();
        let may_begin = |&at: &usize| {
            let rest = &self.held[at..];
            let exits = tags.exits.iter().map(|exit| exit.text.as_bytes());
            let mut all = exits.chain([self.closing_tag()]);
            gap.starts_with(rest)
                || all.any(|tag| tag.starts_with(rest.strip_prefix(gap).unwrap_or(rest)))
        };
        let start = (0..self.held.len()).find(may_begin).unwrap_or(self.held.len());
        self.last = self.held[..start].last().copied().or(self.last);
        split.thought.extend(self.held.drain(..start));

        let written = self.held.strip_prefix(gap).unwrap_or(&self.held);
        let Some(exit) = tags.exits.iter().find(|exit| exit.text.as_bytes() == written) else {
            return;
        };
        let is_mentioned = written.len() == self.held.len()
            && self.last.is_some_and(|last| b" `'\"(".contains(&last));
        match (is_mentioned, exit.is_final) {
            (true, _) => {}
            (false, true) => self.leave(split),
            (false, false) => self.phase = Phase::Drafting,
        }
    }

    /// Goes on as if the reasoning had been closed before the held bytes.
    fn leave(&mut self, split: &mut Split) {
        let padding = &self.tags.padding;
        let needed = if padding.after_close.trim().is_empty() { "" } else { &padding.after_close };
        let markup = [padding.close.as_bytes(), needed.as_bytes()].concat();
        let held = mem::take(&mut self.held);
        let answer = held.strip_prefix(padding.before_close.as_bytes()).unwrap_or(&held);
        split.outside.extend([&markup[..], answer].concat());
        split.markup.extend(markup);
        split.answer.extend(answer);
        self.phase = Phase::Answer;
    }
}
