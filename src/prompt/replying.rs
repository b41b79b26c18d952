//! Decides how one reply is read: where its reasoning is, and by which parser.

use super::constraint::{ToolChoice, outlined};
use super::dialect::{THINK, short_id};
use super::probe::{ANSWER, THOUGHT, Tools};
use super::reply::{CallIds, CallReader, ReasoningReader, ReplyParser, Unpadder};
use super::template::Template;
use super::tools::Tool;
use crate::domain::{Chat, ErrorKind, Message, Reading, ReasoningTags, ReplyFormat, Result};

/// The engine's parser has a rule for each parameter of each tool.
const MAX_PARAMETERS: usize = 10_000;

/// A reply that is about to be generated.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub chat: &'a Chat,
    /// The prompt.
    pub rendered: &'a str,
    /// The part of the reply that is in the prompt.
    pub begun: Option<&'a Message>,
    pub choice: &'a ToolChoice,
}

/// Where in a reply the prompt ends.
enum Start<'a> {
    Beginning,
    /// After the opening tag and this whitespace.
    Opened(&'a str),
    InReasoning,
    Closed,
    InContent,
}

impl<'a> Turn<'a> {
    fn start(&self, open: &str, close: &str) -> Start<'a> {
        let text = self.rendered.trim_end();
        match self.begun {
            Some(begun) if !begun.content.is_empty() => Start::InContent,
            Some(Message { reasoning: Some(_), .. }) => Start::InReasoning,
            _ if !open.is_empty() && text.ends_with(open) => {
                Start::Opened(&self.rendered[text.len()..])
            }
            _ if !close.is_empty() && text.ends_with(close) => Start::Closed,
            _ => Start::Beginning,
        }
    }

    /// Malformed tools never get here: rendering refused them.
    fn callable(&self) -> Vec<Tool> {
        let tools = Tool::read_all(&self.chat.tools).ok();
        tools.filter(|_| *self.choice != ToolChoice::None).unwrap_or_default()
    }
}

impl Template {
    /// Absent if the reply cannot start with reasoning.
    pub fn reasoning_tags(&self, turn: Turn<'_>) -> Option<ReasoningTags> {
        let padding = &self.reasoning.as_ref()?.padding;
        let open = match turn.start(&padding.open, &padding.close) {
            Start::Beginning => Some(format!("{}{}", padding.before_open, padding.open)),
            Start::Opened(_) | Start::InReasoning => None,
            Start::Closed | Start::InContent => return None,
        };
        let before_answer = format!("{}{}", padding.after_close, self.answer_lead);
        Some(ReasoningTags { open, close: padding.close.clone(), before_answer })
    }

    /// The engine parses a reply that may have more than `<think>` tags in a format of its own.
    fn engine_format(&self, has_tools: bool) -> Option<&ReplyFormat> {
        let Tools::Foreign(format) = &self.tools else { return None };
        let is_plain = format.reasoning_close.is_empty() || format.reasoning_open == THINK;
        (has_tools || !is_plain).then_some(format)
    }

    /// Present if the worker is to parse the reply.
    pub fn reading(&self, turn: Turn<'_>) -> Result<Option<Reading>> {
        let tools = turn.callable();
        let Some(format) = self.engine_format(!tools.is_empty()) else { return Ok(None) };
        let count: usize = tools.iter().map(|tool| tool.properties().count()).sum();
        if count > MAX_PARAMETERS {
            return Err(ErrorKind::InvalidRequest.because(format!(
                "`tools` have {count} parameters together, over the limit of {MAX_PARAMETERS}"
            )));
        }
        let ReplyFormat { opening, reasoning_open: open, reasoning_close: close, .. } = format;
        let start = match turn.start(open, close) {
            Start::Beginning => String::new(),
            Start::Opened(space) => format!("{open}{space}"),
            Start::InReasoning => format!("{open}{THOUGHT}"),
            Start::Closed => format!("{open}{close}"),
            Start::InContent if self.answer_lead.is_empty() => format!("{open}{close}{ANSWER}"),
            Start::InContent => format!("{}{ANSWER}", self.answer_lead),
        };
        // The parser refuses a call that does not fit its schema, so it gets little of each.
        let tools = outlined(&tools, |_| false);
        Ok(Some(Reading { start: format!("{opening}{start}"), tools }))
    }

    pub fn reply_parser(&self, turn: Turn<'_>, call_id_seed: [u8; 16]) -> ReplyParser {
        let tools = turn.callable();
        let padding = self.reasoning.as_ref().map(|it| &it.padding);
        let start = padding.map(|padding| (padding, turn.start(&padding.open, &padding.close)));
        if self.engine_format(!tools.is_empty()).is_some() {
            let mut unpadder = Unpadder::new(padding, &self.call.gap);
            if matches!(start, Some((_, Start::InReasoning))) {
                unpadder.resume();
            }
            let chat = self.call.has_id.then_some(turn.chat);
            return ReplyParser::of_parsed(unpadder, CallIds::long(call_id_seed, chat));
        }
        let reasoning = start.and_then(|(padding, start)| match start {
            // A template that closes the block itself leaves the model free to open another.
            Start::Beginning | Start::Closed => Some(ReasoningReader::new(padding, None)),
            Start::Opened(space) => Some(ReasoningReader::new(padding, Some(space))),
            Start::InReasoning => Some(ReasoningReader::new(padding, Some(&padding.after_open))),
            Start::InContent => None,
        });
        let dialect = self.tools.dialect().filter(|_| !tools.is_empty());
        let ids = if dialect.is_some_and(|dialect| dialect.syntax.has_short_ids()) {
            let is_forced = matches!(turn.choice, ToolChoice::Required | ToolChoice::Named(_));
            let is_spelt = is_forced || tools.iter().any(|tool| tool.is_strict);
            CallIds::short(call_id_seed, turn.chat, is_spelt.then(|| forced_call_id(turn.rendered)))
        } else {
            CallIds::long(call_id_seed, None)
        };
        ReplyParser::new(reasoning, dialect.map(|dialect| CallReader::new(dialect, tools)), ids)
    }
}

/// The id that a constraint spells out for templates that print ids, and that the parser then reports.
pub(super) fn forced_call_id(rendered: &str) -> String {
    short_id(rendered.as_bytes())
}
