//! Turns `response_format`, `tool_choice` and strict tools into the form that an answer must take.

use serde_json::{Value, json};

use super::replying::{Turn, forced_call_id};
use super::schema_size;
use super::template::Template;
use super::tools::Tool;
use crate::domain::{Constraint, ErrorKind, Form, Part, Result};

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

impl Template {
    /// `None` leaves the reply free.
    pub fn constraint(&self, turn: Turn<'_>, format: &OutputFormat) -> Result<Option<Constraint>> {
        let tools = callable(Tool::read_all(&turn.chat.tools)?, turn.choice)?;
        let id = || forced_call_id(turn.rendered);
        let answer = match (turn.choice, answer_schema(format)?) {
            (ToolChoice::Required | ToolChoice::Named(_), _) => None,
            (_, None) if tools.iter().any(|it| it.is_strict) => {
                // The model may never call the tool, so a schema that is too large refuses nothing.
                return Ok(self.strict_calls(&tools, &id()).ok());
            }
            (_, None) => return Ok(None),
            (_, schema) => schema,
        };
        if turn.begun.is_some_and(|begun| !begun.content.is_empty()) {
            return Err(ErrorKind::InvalidRequest.because(
                "a reply that has begun cannot be held to a JSON format or a forced call; \
                 leave out the last message, or the constraint",
            ));
        }
        schema_size::check(answer.iter().chain(tools.iter().map(|tool| &tool.parameters)))?;
        let lead = Part::Text(self.answer_lead.clone());
        let mut forms = Vec::from_iter(answer.map(|it| vec![lead, Part::Json(it.to_string())]));
        match self.tools.dialect() {
            Some(dialect) => {
                let id = id();
                forms.extend(tools.iter().map(|tool| dialect.call(tool, &id)))
            }
            None if tools.is_empty() => {}
            None => {
                forms.push(vec![Part::Calls { tools: outlined(&tools, |_| true), one_call: true }])
            }
        }
        let (form, after_reasoning) = (vec![Part::OneOf(forms)], self.after_reasoning());
        Ok(Some(Constraint { form, after_reasoning, triggers: None }))
    }

    /// Whitespace may be left out, since the token that ended the reasoning may have had it.
    fn after_reasoning(&self) -> Form {
        let padding = self.reasoning.as_ref().map_or("", |it| &it.padding.after_close);
        let form = vec![Part::Text(padding.to_owned())];
        if padding.trim().is_empty() { vec![Part::OneOf(vec![form, Vec::new()])] } else { form }
    }

    /// Leaves the answer free until it begins a call.
    fn strict_calls(&self, tools: &[Tool], id: &str) -> Result<Constraint> {
        let dialect = self.tools.dialect();
        let loose = tools.iter().filter(|it| !it.is_strict && dialect.is_none());
        let outlines = Vec::from_iter(loose.map(Tool::outline));
        let strict = tools.iter().filter(|it| it.is_strict).map(|it| &it.parameters);
        schema_size::check(strict.chain(&outlines))?;
        let (form, triggers) = match dialect {
            Some(dialect) => dialect.calls(tools, id),
            None => (
                vec![Part::Calls { tools: outlined(tools, |it| it.is_strict), one_call: false }],
                Vec::new(),
            ),
        };
        Ok(Constraint { form, after_reasoning: Vec::new(), triggers: Some(triggers) })
    }
}

/// The tools as a JSON list for the engine, each with its whole schema or only an outline.
pub(super) fn outlined(tools: &[Tool], is_whole: impl Fn(&Tool) -> bool) -> String {
    let definition = |tool: &Tool| {
        let parameters = if is_whole(tool) { tool.parameters.clone() } else { tool.outline() };
        let function = json!({"name": tool.name, "description": "", "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    Value::from_iter(tools.iter().map(definition)).to_string()
}

impl OutputFormat {
    /// For a prompt that is no chat.
    pub fn constraint(&self) -> Result<Option<Constraint>> {
        let schema = answer_schema(self)?;
        schema_size::check(&schema)?;
        let form = schema.map(|schema| vec![Part::Json(schema.to_string())]);
        Ok(form.map(|form| Constraint { form, ..Constraint::default() }))
    }
}

fn answer_schema(format: &OutputFormat) -> Result<Option<Value>> {
    match format {
        OutputFormat::Text => Ok(None),
        OutputFormat::JsonObject => Ok(Some(json!({"type": "object"}))),
        OutputFormat::JsonSchema(schema) if schema.is_object() => Ok(Some(schema.clone())),
        OutputFormat::JsonSchema(_) => Err(ErrorKind::InvalidRequest
            .because("the `schema` of `response_format` must be a JSON Schema object")),
    }
}

fn callable(mut tools: Vec<Tool>, choice: &ToolChoice) -> Result<Vec<Tool>> {
    match choice {
        ToolChoice::Required | ToolChoice::Named(_) if tools.is_empty() => {
            return Err(ErrorKind::InvalidRequest.because(
                "`tool_choice` demands a call, but `tools` is empty; send the tools, or choose \"auto\"",
            ));
        }
        ToolChoice::Auto | ToolChoice::Required => {}
        ToolChoice::None => tools.clear(),
        ToolChoice::Named(name) => {
            let names: Vec<&str> = tools.iter().map(|tool| tool.name.as_str()).collect();
            if !names.contains(&name.as_str()) {
                return Err(ErrorKind::InvalidRequest.because(format!(
                    "`tool_choice` names {name:?}, which is not in `tools`; choose one of {names:?}"
                )));
            }
            tools.retain(|tool| tool.name == *name);
        }
    }
    Ok(tools)
}
