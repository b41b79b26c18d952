//! Tool definitions and the choice among them, from the chat and the Responses API alike.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::check::{at_most, ensure, json_at_most, required};
use crate::http::body::TextOrObject;
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::prompt::ToolChoice;

/// Gives the chat API's shape. Keys keep their order, because templates print a tool as it is.
pub fn definitions(tools: Vec<Map<String, Value>>) -> ApiResult<Vec<Value>> {
    at_most("tools", tools.len(), limits::TOOLS, "tools")?;
    json_at_most("tools", &tools, limits::ALL_TOOLS_BYTES)?;
    tools
        .into_iter()
        .enumerate()
        .map(|(at, tool)| definition(&format!("tools[{at}]"), tool))
        .collect()
}

fn definition(field: &str, mut tool: Map<String, Value>) -> ApiResult<Value> {
    if let Some(Value::String(kind)) = tool.shift_remove("type").filter(|kind| kind != "function") {
        return Err(ApiError::refused(
            field,
            format_args!("only function tools can be called, not `{kind:.40}`"),
        ));
    }
    // The Responses API has the function's fields in the tool itself.
    let mut function = match tool.shift_remove("function") {
        Some(Value::Object(function)) => function,
        _ => tool,
    };
    function.retain(|_, value| !value.is_null());
    let name = function.get("name").and_then(Value::as_str);
    ensure(name.is_some_and(|name| !name.is_empty()), field, "a function needs a `name`")?;
    let is_schema = function.get("parameters").is_none_or(Value::is_object);
    ensure(is_schema, field, "`parameters` must be a JSON Schema, as an object")?;
    let tool = json!({"type": "function", "function": function});
    json_at_most(field, &tool, limits::SCHEMA_BYTES)?;
    Ok(tool)
}

#[derive(Deserialize, ToSchema)]
pub struct ToolChoiceFields {
    /// `auto`, `none`, `required`, or a function. The last two give one call that fits its schema.
    tool_choice: Option<TextOrObject<ChosenTool>>,
    /// False ends the reply after its first call.
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct ChosenTool {
    r#type: Option<String>,
    function: Option<ChosenFunction>,
    /// Where the Responses API names the function.
    name: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct ChosenFunction {
    name: String,
}

impl ToolChoiceFields {
    pub fn one_call(&self) -> bool {
        self.parallel_tool_calls == Some(false)
    }

    pub fn choice(self, tools: &[Value]) -> ApiResult<ToolChoice> {
        let invalid = |problem| Err(ApiError::invalid("tool_choice", problem));
        let choice = match self.tool_choice {
            None => ToolChoice::Auto,
            Some(TextOrObject::Text(mode)) => match mode.as_str() {
                "auto" => ToolChoice::Auto,
                "none" => ToolChoice::None,
                "required" if tools.is_empty() => {
                    return invalid("a call is required, but `tools` is empty");
                }
                "required" => ToolChoice::Required,
                _ => return invalid("expected \"auto\", \"none\", \"required\" or a function"),
            },
            Some(TextOrObject::Object(chosen)) => {
                if let Some(kind) =
                    chosen.r#type.filter(|kind| kind != "function" && kind != "custom")
                {
                    return Err(ApiError::refused(
                        "tool_choice",
                        format_args!("choose a function, not `{kind:.40}`"),
                    ));
                }
                let name = required(
                    "tool_choice.function.name",
                    chosen.function.map(|f| f.name).or(chosen.name),
                )?;
                if !tools.iter().any(|tool| tool["function"]["name"] == name) {
                    return invalid(&format!("`tools` has no function named `{name:.80}`"));
                }
                ToolChoice::Named(name)
            }
        };
        Ok(choice)
    }
}
