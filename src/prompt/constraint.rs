//! Turns `response_format` and `tool_choice` into the forms that a reply may take. Every form is
//! one that the reply parser reads.

use serde_json::{Value, json};

use super::dialect::{END_THINK, opened_reasoning};
use super::schema_size;
use super::template::{Template, forced_call_id};
use super::tools::Tool;
use crate::domain::{Chat, Constraint, ErrorKind, Form, Result};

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
    /// `None` leaves the reply free. `rendered` is `chat` with its generation prompt.
    pub fn constraint(
        &self,
        chat: &Chat,
        rendered: &str,
        format: &OutputFormat,
        choice: &ToolChoice,
    ) -> Result<Option<Constraint>> {
        let tools = callable(Tool::read_all(&chat.tools)?, choice)?;
        let answer = match (choice, answer_schema(format)?) {
            (ToolChoice::Required | ToolChoice::Named(_), _) => None,
            (_, None) => return Ok(None),
            (_, schema) => schema,
        };
        schema_size::check(answer.iter().chain(tools.iter().map(|tool| &tool.parameters)))?;
        let reasoning = self.reasoning.as_ref().filter(|_| opened_reasoning(rendered).is_some());
        let lead = reasoning.map_or("", |reasoning| &reasoning.padding.after_close);
        let form = |prefix: &str, schema: &Value, suffix| Form {
            prefix: format!("{lead}{prefix}"),
            schema: schema.to_string(),
            suffix,
        };
        let mut forms: Vec<Form> =
            answer.iter().map(|schema| form("", schema, String::new())).collect();
        // Without a dialect there are no tools: rendering refused them.
        if let Some(dialect) = self.tools.dialect() {
            let id = forced_call_id(rendered);
            forms.extend(tools.iter().map(|tool| {
                let (prefix, suffix) = dialect.frame(&tool.name, &id);
                form(&prefix, &tool.parameters, suffix)
            }));
        }
        Ok(Some(Constraint { forms, after: reasoning.map(|_| END_THINK.to_owned()) }))
    }
}

impl OutputFormat {
    /// For a prompt that is no chat.
    pub fn constraint(&self) -> Result<Option<Constraint>> {
        let form = |schema: Value| Form {
            prefix: String::new(),
            schema: schema.to_string(),
            suffix: String::new(),
        };
        let schema = answer_schema(self)?;
        schema_size::check(&schema)?;
        Ok(schema.map(|schema| Constraint { forms: vec![form(schema)], after: None }))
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
