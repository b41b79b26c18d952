//! A response's tools as the plain functions that templates know, and calls back as their kinds.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::output::ItemBody;
use crate::domain::parse_json;
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::check::{at_most, json_at_most};
use crate::http::wire::tools::definitions;

/// The one parameter of a `custom` tool, which takes free text.
pub const INPUT: &str = "input";

type Tool = Map<String, Value>;

#[derive(Default)]
pub struct Toolset {
    /// In the chat API's shape.
    pub functions: Vec<Value>,
    /// What the model is offered, as it was given.
    pub offered: Vec<Value>,
    /// The types of the tools that run on OpenAI's servers.
    pub omitted: Vec<String>,
    /// By the name that the model sees.
    callees: HashMap<String, Callee>,
}

#[derive(Clone, Default)]
struct Callee {
    namespace: Option<String>,
    name: String,
    is_custom: bool,
}

fn text<'a>(tool: &'a Tool, field: &str) -> &'a str {
    tool.get(field).and_then(Value::as_str).unwrap_or_default()
}

fn qualified(namespace: &str, name: &str) -> String {
    format!("{}__{name}", namespace.trim_end_matches('_'))
}

impl Toolset {
    pub fn read(given: Vec<Tool>) -> ApiResult<Self> {
        at_most("tools", given.len(), limits::TOOLS, "tools")?;
        json_at_most("tools", &given, limits::ALL_TOOLS_BYTES)?;
        let (mut set, mut flat) = (Self::default(), Vec::new());
        for (at, mut tool) in given.into_iter().enumerate() {
            if let Some(Value::Object(function)) = tool.shift_remove("function") {
                tool.extend(function);
            }
            match text(&tool, "type") {
                "" | "function" | "custom" => flat.push((None, tool.clone())),
                "namespace" => flat.extend(members(&tool).ok_or_else(|| {
                    ApiError::invalid(
                        &format!("tools[{at}]"),
                        "a namespace needs a `name`, and a list of `tools`",
                    )
                })?),
                hosted => {
                    set.omitted.push(format!("{hosted:.64}"));
                    continue;
                }
            }
            tool.retain(|_, value| !value.is_null());
            tool.entry("type").or_insert("function".into());
            if text(&tool, "type") == "function" {
                tool.entry("strict").or_insert(false.into());
            }
            set.offered.push(tool.into());
        }
        let mut namesakes = HashMap::<_, usize>::new();
        flat.iter().for_each(|(_, tool)| {
            *namesakes.entry(text(tool, "name").to_owned()).or_default() += 1
        });
        let function = |(namespace, tool): (Option<String>, Tool)| {
            let (name, is_custom) =
                (text(&tool, "name").to_owned(), text(&tool, "type") == "custom");
            let mut function = if is_custom { as_function(&tool) } else { tool };
            // A namespace shows in a name only where that is needed to tell two tools apart.
            if let Some(namespace) = namespace.as_ref().filter(|_| namesakes[&name] > 1) {
                function.entry("name").and_modify(|it| *it = qualified(namespace, &name).into());
            }
            set.callees
                .insert(text(&function, "name").to_owned(), Callee { namespace, name, is_custom });
            function
        };
        set.functions = definitions(flat.into_iter().map(function).collect())?;
        Ok(set)
    }

    /// The name that the model sees for the tool that an earlier call names.
    pub fn shown_name(&self, namespace: Option<String>, name: String) -> String {
        let long = namespace.as_ref().map(|it| qualified(it, &name));
        long.filter(|it| self.callees.get(it).is_some_and(|it| it.namespace == namespace))
            .unwrap_or(name)
    }

    pub fn is_custom(&self, shown: &str) -> bool {
        self.callees.get(shown).is_some_and(|it| it.is_custom)
    }

    /// The item of a call as the model wrote it.
    pub fn item(&self, call_id: String, shown: String, arguments: String) -> ItemBody {
        let unknown = Callee { name: shown.clone(), ..Callee::default() };
        let Callee { namespace, name, is_custom } =
            self.callees.get(&shown).cloned().unwrap_or(unknown);
        if !is_custom {
            return ItemBody::FunctionCall { call_id, namespace, name, arguments };
        }
        let input =
            parse_json(&arguments).ok().and_then(|it: Value| Some(it[INPUT].as_str()?.to_owned()));
        ItemBody::CustomToolCall { call_id, namespace, name, input: input.unwrap_or(arguments) }
    }
}

/// A namespace's tools, each of which says whose it is. The first also describes the namespace.
fn members(namespace: &Tool) -> Option<Vec<(Option<String>, Tool)>> {
    let (name, mut about) = (namespace.get("name")?.as_str()?, text(namespace, "description"));
    let member = |tool: &Value| {
        let mut tool = tool.as_object()?.clone();
        let parts = [&*format!("[{name}]"), std::mem::take(&mut about), text(&tool, "description")];
        let description = Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join(" ");
        tool.insert("description".into(), description.into());
        Some((Some(name.to_owned()), tool))
    };
    namespace.get("tools")?.as_array()?.iter().map(member).collect()
}

/// A custom tool's grammar is shown to the model, and not enforced.
fn as_function(custom: &Tool) -> Tool {
    let mut input = json!({"type": "string"});
    if let Some(grammar) = custom.get("format").and_then(|it| it["definition"].as_str()) {
        input["description"] = format!("Text in this grammar:\n{grammar}").into();
    }
    let parameters = json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]});
    let own = ["name", "description"].map(|field| (field.to_owned(), text(custom, field).into()));
    own.into_iter().chain([("parameters".to_owned(), parameters)]).collect()
}
