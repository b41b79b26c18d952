//! Decides how one reply is read and what it is held to.

use serde_json::{Value, json};

use super::constraint::{OutputFormat, ToolChoice, openers};
use super::dialect::{THINK, short_id};
use super::probe::{ANSWER, Tools};
use super::reply::{CallIds, Exit, ForeignFormat, Opening, Reading, ReasoningTags, Spelling};
use super::template::Template;
use super::tools::Tool;
use crate::domain::{Arguments, Chat, Constraint, ErrorKind, Message, ReplyFormat, Result};

/// The engine's parser has a rule for each parameter of each tool.
const MAX_PARAMETERS: usize = 10_000;

/// More text than this after the opening of a reply belongs to an earlier turn.
const LONGEST_LEAD: usize = 48;

/// A reply that is about to be generated.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub chat: &'a Chat,
    /// The prompt.
    pub rendered: &'a str,
    /// The part of the reply that is in the prompt.
    pub begun: Option<&'a Message>,
    pub choice: &'a ToolChoice,
    pub one_call: bool,
    pub format: &'a OutputFormat,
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
}

impl Template {
    pub fn expect(
        &self,
        turn: Turn<'_>,
        call_id_seed: [u8; 16],
    ) -> Result<(Reading, Option<Constraint>)> {
        let tools = Tool::read_all(&turn.chat.tools)?;
        let constraint = self.constraint(turn, &tools)?;
        let syntax = self.free_calls(turn).filter(|_| !tools.is_empty());
        let openers = syntax.map(|syntax| openers(&syntax, tools.iter())).unwrap_or_default();
        let forbids_calls = *turn.choice == ToolChoice::None;
        let mut reasoning = self.reasoning_tags(turn);
        if let Some(reasoning) = &mut reasoning {
            let markers = if forbids_calls { &[][..] } else { &openers };
            reasoning.exits = self.exits(markers, constraint.is_some());
        }
        let spelling = match (self.engine_format(!tools.is_empty()), self.tools.dialect()) {
            (Some(format), _) => Spelling::Foreign(self.foreign(turn, format, &tools)?),
            (None, Some(dialect)) if !tools.is_empty() && !forbids_calls => {
                Spelling::Own { syntax: dialect.syntax, gap: dialect.gap.clone() }
            }
            (None, _) => Spelling::Plain,
        };
        let ids = match self.tools.dialect() {
            Some(dialect) if dialect.syntax.has_short_ids() => {
                let spelt = constraint.is_some().then(|| forced_call_id(turn.rendered));
                CallIds::short(call_id_seed, turn.chat, spelt)
            }
            _ => CallIds::long(call_id_seed, self.call.has_id.then_some(turn.chat)),
        };
        let reading = Reading {
            reasoning,
            spelling,
            tools: tools.iter().map(Tool::signature).collect(),
            forbidden: if forbids_calls { openers } else { Vec::new() },
            ids,
        };
        Ok((reading, constraint))
    }

    /// Absent if the reply cannot start with reasoning.
    pub(super) fn reasoning_tags(&self, turn: Turn<'_>) -> Option<ReasoningTags> {
        let padding = &self.reasoning.as_ref()?.padding;
        let opening = match turn.start(&padding.open, &padding.close) {
            Start::Beginning => Opening::Possible,
            Start::Opened(space) => {
                let rest = padding.after_open.strip_prefix(space).unwrap_or_default();
                Opening::InPrompt { padding_left: rest.to_owned() }
            }
            Start::InReasoning => Opening::InPrompt { padding_left: String::new() },
            Start::Closed if self.engine_format(!turn.chat.tools.is_empty()).is_none() => {
                Opening::Unasked
            }
            Start::Closed | Start::InContent => return None,
        };
        Some(ReasoningTags {
            padding: padding.clone(),
            opening,
            answer_lead: self.answer_lead.clone(),
            exits: Vec::new(),
        })
    }

    /// What ends reasoning that the model does not close. A call may be only a draft, unless a
    /// grammar keeps the model from going back to its reasoning.
    fn exits(&self, openers: &[String], is_constrained: bool) -> Vec<Exit> {
        let (known, markers) = match &self.tools {
            Tools::Foreign(format) => (&format.reasoning_exits[..], openers),
            _ => (&[][..], &openers[..openers.len().min(1)]),
        };
        let is_markup = |text: &&String| text.starts_with(['<', '[']) && !known.contains(text);
        let calls = markers
            .iter()
            .filter(is_markup)
            .map(|text| Exit { text: text.clone(), is_final: is_constrained });
        known.iter().map(|text| Exit { text: text.clone(), is_final: true }).chain(calls).collect()
    }

    /// The engine parses a reply that may have more than `<think>` tags in a format of its own.
    fn engine_format(&self, has_tools: bool) -> Option<&ReplyFormat> {
        let Tools::Foreign(format) = &self.tools else { return None };
        let is_plain = format.reasoning_close.is_empty() || format.reasoning_open == THINK;
        (has_tools || !is_plain).then_some(format)
    }

    fn foreign(
        &self,
        turn: Turn<'_>,
        format: &ReplyFormat,
        tools: &[Tool],
    ) -> Result<ForeignFormat> {
        let count: usize = tools.iter().map(|tool| tool.properties().count()).sum();
        if count > MAX_PARAMETERS {
            return Err(ErrorKind::InvalidRequest.because(format!(
                "`tools` have {count} parameters together, over the limit of {MAX_PARAMETERS}"
            )));
        }
        let ReplyFormat { opening, reasoning_open: open, reasoning_close: close, .. } = format;
        let start = match turn.start(open, close) {
            // With reasoning switched off, a prompt may go on to open the answer.
            Start::Beginning => {
                let after = turn.rendered.rsplit_once(opening).map(|(_, after)| after);
                after.filter(|after| after.len() <= LONGEST_LEAD).unwrap_or_default().to_owned()
            }
            Start::Opened(space) => format!("{open}{space}"),
            Start::InReasoning => open.clone(),
            Start::Closed => format!("{open}{close}"),
            Start::InContent if self.answer_lead.is_empty() => format!("{open}{close}{ANSWER}"),
            Start::InContent => format!("{}{ANSWER}", self.answer_lead),
        };
        // The parser refuses a call that does not fit its schema, so it gets little of each.
        let definition = |tool: &Tool| {
            let function =
                json!({"name": tool.name, "description": "", "parameters": tool.outline()});
            json!({"type": "function", "function": function})
        };
        let strings = format.syntax.as_ref().and_then(|syntax| match &syntax.arguments {
            Arguments::Tagged(tags) => Some(tags.strings),
            Arguments::Json | Arguments::Gemma => None,
        });
        Ok(ForeignFormat {
            start: format!("{opening}{start}"),
            tools: Value::from_iter(tools.iter().map(definition)).to_string(),
            reasoning_close: close.clone(),
            markers: format.markers.clone(),
            gap: self.call.gap.clone(),
            strings,
        })
    }
}

/// The id that a constraint spells out for templates that print ids, and that the parser then reports.
pub(super) fn forced_call_id(rendered: &str) -> String {
    short_id(rendered.as_bytes())
}
