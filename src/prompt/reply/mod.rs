//! Follows a reply as it is sampled: splits it into reasoning, content and tool calls, and finds its
//! stop strings. It runs in the worker, and nothing else reads a reply.
//!
//! Our own readers take one character at a time and never look back further than a marker, so their
//! work is linear and their result cannot depend on how the text was cut into tokens.

mod bare;
mod calls;
mod foreign;
mod json;
mod marker;
mod output;
mod reasoning;
mod text;
mod xml;

use serde::{Deserialize, Serialize};

pub use self::bare::{Parameter, Signature};
use self::calls::CallReader;
pub use self::foreign::ForeignFormat;
use self::foreign::{ForeignReader, Parse};
use self::output::Output;
pub use self::output::{CallIds, Fragment};
pub use self::reasoning::{Exit, Opening, ReasoningTags};
use self::reasoning::{Reasoning, Split};
use self::text::ReplyText;
pub use self::xml::{END_PARAMETER, FUNCTION, PARAMETER};
use super::dialect::Syntax;

/// How one reply is read. By default all of it is content.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub(super) reasoning: Option<ReasoningTags>,
    pub spelling: Spelling,
    pub(super) tools: Vec<Signature>,
    /// What would begin a call, where the request allows none.
    pub(super) forbidden: Vec<String>,
    pub(super) ids: CallIds,
}

/// Who reads the answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Spelling {
    #[default]
    Plain,
    Own {
        syntax: Syntax,
        gap: String,
    },
    Foreign(ForeignFormat),
}

/// Why a reply ends before its last bytes.
pub enum Stop {
    String(String),
    ForbiddenCall,
}

pub struct ReplyParser {
    /// Every byte that the reply shows, up to a stop.
    written: Vec<u8>,
    reasoning: Option<Reasoning>,
    thought: ReplyText,
    answer: ReplyText,
    reader: Reader,
    forbidden: Vec<String>,
    output: Output,
}

enum Reader {
    Plain,
    Own(CallReader),
    Foreign(ForeignReader),
}

impl ReplyParser {
    /// `parse` is the engine's parser, which a foreign spelling needs.
    pub fn new(reading: Reading, stops: &[String], parse: Option<Parse>) -> Self {
        let Reading { reasoning, spelling, tools, forbidden, ids } = reading;
        let reader = match (spelling, parse) {
            (Spelling::Own { syntax, gap }, _) => Reader::Own(CallReader::new(syntax, &gap, tools)),
            (Spelling::Foreign(format), Some(parse)) => {
                Reader::Foreign(ForeignReader::new(format, tools, parse))
            }
            _ => Reader::Plain,
        };
        Self {
            written: Vec::new(),
            reasoning: reasoning.map(Reasoning::new),
            thought: ReplyText::new(Vec::new()),
            answer: ReplyText::new([&forbidden[..], stops].concat()),
            reader,
            forbidden,
            output: Output::new(ids),
        }
    }

    pub fn has_stops(&self) -> bool {
        self.answer.has_stops()
    }

    pub fn is_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(Reasoning::is_inside)
    }

    pub fn leads_to_reasoning(&self, piece: &[u8]) -> bool {
        self.reasoning.as_ref().is_some_and(|reasoning| reasoning.may_open_with(piece))
    }

    pub fn closes_reasoning(&self, piece: &[u8]) -> bool {
        self.reasoning.as_ref().is_some_and(|reasoning| reasoning.closing_tag() == piece)
    }

    /// Whether this token alone would begin a call that the request does not allow.
    pub fn forbids(&self, piece: &[u8]) -> bool {
        self.forbidden.iter().any(|opener| opener.as_bytes() == piece)
    }

    /// What `piece` would add to the reply, leaving out the text of its reasoning.
    pub fn outside_reasoning(&self, piece: &[u8]) -> Vec<u8> {
        match self.reasoning.clone() {
            Some(mut reasoning) => reasoning.read(piece).outside,
            None => piece.to_vec(),
        }
    }

    /// Takes a token's bytes, and gives what is now certain.
    pub fn push(&mut self, piece: &[u8]) -> Vec<Fragment> {
        self.written.extend_from_slice(piece);
        let split = match &mut self.reasoning {
            Some(reasoning) => reasoning.read(piece),
            None => Split { answer: piece.to_vec(), ..Split::default() },
        };
        self.take(split);
        self.output.take_fragments()
    }

    /// The same for a control token, which shows nothing but may be part of a stop string.
    pub fn push_hidden(&mut self, spelling: &[u8]) -> Vec<Fragment> {
        let text = self.answer.push_hidden(spelling);
        self.read(&text);
        self.output.take_fragments()
    }

    /// The stop that has ended the reply, and the bytes before it.
    pub fn stopped(&self) -> Option<(Stop, &[u8])> {
        let stopped = self.answer.stopped()?;
        let stop = match stopped.index < self.forbidden.len() {
            true => Stop::ForbiddenCall,
            false => Stop::String(self.answer.stop(stopped.index).to_owned()),
        };
        Some((stop, &self.written[..self.written.len() - stopped.cut_bytes]))
    }

    /// What was still held back, and the reply as the model wrote it. A reply `is_cut` unless the
    /// model ended it.
    pub fn finish(mut self, is_cut: bool) -> (Vec<Fragment>, String) {
        let kept = self.stopped().map_or(&self.written[..], |(_, kept)| kept);
        let written = String::from_utf8_lossy(kept).into_owned();
        if let Some(reasoning) = self.reasoning.take().filter(|_| self.answer.stopped().is_none()) {
            let call = reasoning.draft().filter(|draft| self.is_call(draft));
            self.take(call.unwrap_or_else(|| reasoning.finish()));
        }
        self.output.reasoning(&self.thought.flush());
        let rest = self.answer.flush();
        self.read(&rest);
        match self.reader {
            Reader::Plain => {}
            Reader::Own(reader) => reader.finish(is_cut, &mut self.output),
            Reader::Foreign(reader) => reader.finish(is_cut, &mut self.output),
        }
        (self.output.take_fragments(), written)
    }

    fn take(&mut self, split: Split) {
        self.output.reasoning(&self.thought.push(&split.thought));
        if !self.is_reasoning() {
            self.output.reasoning(&self.thought.flush());
        }
        let mut text = String::new();
        if self.reader_takes_markup() {
            text += &self.answer.push_unwatched(&split.markup);
        }
        text += &self.answer.push(&split.answer);
        self.read(&text);
    }

    /// The engine's parser expects a whole turn, so it is shown the tags with nothing between them.
    fn reader_takes_markup(&self) -> bool {
        matches!(&self.reader, Reader::Foreign(reader) if reader.knows_reasoning())
    }

    fn read(&mut self, text: &str) {
        match &mut self.reader {
            Reader::Plain => self.output.content(text),
            Reader::Own(reader) => reader.read(text, &mut self.output),
            Reader::Foreign(reader) => reader.read(text, &mut self.output),
        }
    }

    fn is_call(&self, draft: &Split) -> bool {
        let markup = if self.reader_takes_markup() { &draft.markup[..] } else { &[] };
        let text = String::from_utf8_lossy(&[markup, &draft.answer].concat()).into_owned();
        match &self.reader {
            Reader::Plain => false,
            Reader::Own(reader) => {
                let mut trial = Output::new(CallIds::default());
                reader.clone().read(&text, &mut trial);
                trial.has_calls() && !trial.has_content()
            }
            Reader::Foreign(reader) => reader.would_call(&text),
        }
    }
}
