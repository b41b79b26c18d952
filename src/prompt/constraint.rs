//! Turns `response_format`, `tool_choice`, `parallel_tool_calls` and strict tools into a grammar.

use serde_json::{Value, json};

use super::dialect::Syntax;
use super::grammar::{Callee, Calls, Lark, literal, one_of};
use super::probe::Tools;
use super::reply::{Opening, ReasoningTags};
use super::replying::{Turn, forced_call_id};
use super::schema::Schema;
use super::template::Template;
use super::tools::{Tool, about};
use crate::domain::{Arguments, CallSyntax, Constraint, ErrorKind, Onset, Result};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum OutputFormat {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

impl ToolChoice {
    pub fn demands_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

impl Template {
    /// `None` leaves the reply free.
    pub(super) fn constraint(&self, turn: Turn<'_>, tools: &[Tool]) -> Result<Option<Constraint>> {
        let tools = callable(tools, turn.choice)?;
        if turn.choice.demands_call() || *turn.format != OutputFormat::Text {
            return self.whole_reply(turn, &tools).map(Some);
        }
        let limits_calls = turn.one_call && !tools.is_empty();
        if limits_calls || tools.iter().any(|tool| tool.strict == Some(true)) {
            return self.calls_if_any(turn, &tools).map(Some);
        }
        Ok(None)
    }

    /// The reply must be the JSON answer or one call.
    fn whole_reply(&self, turn: Turn<'_>, tools: &[&Tool]) -> Result<Constraint> {
        if turn.begun.is_some_and(|begun| !begun.content.is_empty()) {
            return Err(ErrorKind::InvalidRequest.because(
                "a reply that has begun cannot be held to a JSON format or a forced call; \
                 leave out the last message, or the constraint",
            ));
        }
        let mut lark = Lark::default();
        let mut choices = Vec::new();
        if !turn.choice.demands_call()
            && let Some(schema) = turn.format.schema()?
        {
            choices.push(format!(
                "{} {}",
                literal(&self.answer_lead),
                lark.json(&schema, schema.root())?
            ));
        }
        if !tools.is_empty() {
            let syntax = match self.tools.dialect() {
                Some(dialect) => dialect.exact_call(&forced_call_id(turn.rendered)),
                None => self.free_calls(turn).ok_or_else(unconstrainable)?,
            };
            let callees = callees(tools, &syntax, turn.choice.demands_call())?;
            choices.push(lark.calls(Calls {
                syntax: &syntax,
                callees: &callees,
                allows_several: false,
            })?);
        }
        let reasoning = self.reasoning_tags(turn).as_ref().map(reasoning).unwrap_or_default();
        let grammar = lark.finish(&format!("{reasoning} {}", one_of(&choices)));
        Ok(Constraint { grammar, onset: Onset::Start })
    }

    /// The reply is free until it begins a call.
    fn calls_if_any(&self, turn: Turn<'_>, tools: &[&Tool]) -> Result<Constraint> {
        let syntax = self.free_calls(turn).ok_or_else(unconstrainable)?;
        let callees = callees(tools, &syntax, false)?;
        let mut lark = Lark::default();
        let calls = lark.calls(Calls {
            syntax: &syntax,
            callees: &callees,
            allows_several: !turn.one_call,
        })?;
        let openers = openers(&syntax, tools.iter().copied());
        let onset = match self.tools.dialect() {
            Some(dialect) if dialect.syntax == Syntax::Llama => Onset::Opening(openers),
            _ => Onset::Anywhere(openers),
        };
        Ok(Constraint { grammar: lark.finish(&calls), onset })
    }

    pub(super) fn free_calls(&self, turn: Turn<'_>) -> Option<CallSyntax> {
        match &self.tools {
            Tools::Foreign(format) => format.syntax.clone(),
            own => own.dialect().map(|dialect| dialect.free_calls(&forced_call_id(turn.rendered))),
        }
    }
}

/// The texts with which a call to one of these tools begins.
pub(super) fn openers<'a>(
    syntax: &CallSyntax,
    tools: impl Iterator<Item = &'a Tool> + Clone,
) -> Vec<String> {
    let filled = |opener: &String| match opener.contains(CallSyntax::NAME) {
        true => tools.clone().map(|tool| opener.replace(CallSyntax::NAME, &tool.name)).collect(),
        false => vec![opener.clone()],
    };
    syntax.openers.iter().flat_map(filled).collect()
}

/// What a grammar sees of reasoning: its tags, and nothing between them.
fn reasoning(tags: &ReasoningTags) -> String {
    let padding = &tags.padding;
    let optional = if padding.after_close.trim().is_empty() { "?" } else { "" };
    let end = format!("{} {}{optional}", literal(&padding.close), literal(&padding.after_close));
    match tags.opening {
        Opening::Possible => {
            format!("({}? {} {end})?", literal(&padding.before_open), literal(&padding.open))
        }
        Opening::InPrompt { .. } => end,
        Opening::Unasked => String::new(),
    }
}

/// A demanded call fits its schema unless the tool says otherwise, and any other only if it says so.
fn callees(tools: &[&Tool], syntax: &CallSyntax, is_demanded: bool) -> Result<Vec<Callee>> {
    let callee = |tool: &&Tool| {
        let loose = || match syntax.arguments {
            Arguments::Tagged(_) => Schema::new(&tool.names_only()),
            Arguments::Json | Arguments::Gemma => Schema::new(&json!({"type": "object"})),
        };
        let schema = match (tool.strict, is_demanded) {
            (Some(true), _) | (None, true) => {
                tool.schema().map_err(|error| about(&tool.name, error))
            }
            (Some(false), true) => tool.schema().or_else(|_| loose()),
            (_, false) => loose(),
        };
        Ok(Callee { name: tool.name.clone(), schema: schema? })
    };
    tools.iter().map(callee).collect()
}

fn unconstrainable() -> crate::domain::Error {
    ErrorKind::InvalidRequest.because(
        "calls in this model's format cannot be constrained; send `tool_choice: \"auto\"`, without \
         `strict` tools, a JSON format or `parallel_tool_calls: false`",
    )
}

impl OutputFormat {
    /// For a prompt that is no chat.
    pub fn constraint(&self) -> Result<Option<Constraint>> {
        let Some(schema) = self.schema()? else { return Ok(None) };
        let mut lark = Lark::default();
        let value = lark.json(&schema, schema.root())?;
        Ok(Some(Constraint { grammar: lark.finish(&value), onset: Onset::Start }))
    }

    fn schema(&self) -> Result<Option<Schema>> {
        match self {
            Self::Text => Ok(None),
            Self::JsonObject => Schema::new(&json!({"type": "object"})).map(Some),
            Self::JsonSchema(schema) if schema.is_object() => Schema::new(schema).map(Some),
            Self::JsonSchema(_) => Err(ErrorKind::InvalidRequest
                .because("the `schema` of `response_format` must be a JSON Schema object")),
        }
    }
}

fn callable<'a>(tools: &'a [Tool], choice: &ToolChoice) -> Result<Vec<&'a Tool>> {
    match choice {
        _ if choice.demands_call() && tools.is_empty() => Err(ErrorKind::InvalidRequest.because(
            "`tool_choice` demands a call, but `tools` is empty; send the tools, or choose \"auto\"",
        )),
        ToolChoice::Auto | ToolChoice::Required => Ok(tools.iter().collect()),
        ToolChoice::None => Ok(Vec::new()),
        ToolChoice::Named(name) => match tools.iter().find(|tool| tool.name == *name) {
            Some(tool) => Ok(vec![tool]),
            None => {
                let names = Vec::from_iter(tools.iter().map(|tool| &tool.name));
                Err(ErrorKind::InvalidRequest.because(format!(
                    "`tool_choice` names {name:?}, which is not in `tools`; choose one of {names:?}"
                )))
            }
        },
    }
}
