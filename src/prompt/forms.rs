//! The forms of tool calls in each dialect. Every form is one that the reply parser reads.

use serde_json::Value;

use super::dialect::{Body, Dialect};
use super::tools::Tool;
use crate::domain::{Form, Part};

const END_PARAMETER: &str = "</parameter>";
/// A parameter with a `$ref` carries a copy of the tool's definitions, whose grammar is built again.
const MAX_REFERRING_PARAMETERS: usize = 4;

fn text(text: impl Into<String>) -> Part {
    Part::Text(text.into())
}

fn optional(form: Form) -> Part {
    Part::OneOf(vec![form, Vec::new()])
}

impl Dialect {
    /// One call that fits its tool's schema, spelt as the template prints it.
    pub fn call(&self, tool: &Tool, id: &str) -> Form {
        let (prefix, suffix) = self.frame(&tool.name, id);
        [vec![text(prefix)], self.arguments(tool, true), vec![text(suffix)]].concat()
    }

    /// Any number of calls, of which those to strict tools fit their schemas, and the regular
    /// expressions that tell where they begin.
    pub fn calls(&self, tools: &[Tool], id: &str) -> (Form, Vec<String>) {
        let (open, body) = (self.syntax.open, self.syntax.body);
        let each = tools.iter().map(|tool| {
            let (prefix, suffix) = self.frame(&tool.name, id);
            let (prefix, suffix) = match body {
                Body::List => {
                    (&prefix[prefix.find('{').unwrap_or(0)..], suffix.trim_end_matches(']'))
                }
                _ if open.is_empty() => (&prefix[1..], &*suffix),
                _ => (prefix[open.len()..].trim_start(), &*suffix),
            };
            [vec![text(prefix)], self.arguments(tool, tool.is_strict), vec![text(suffix)]].concat()
        });
        let call = Part::OneOf(each.collect());
        let names =
            Vec::from_iter(tools.iter().map(|tool| regex_syntax::escape(&tool.name))).join("|");
        let mut triggers = vec![regex_syntax::escape(open)];
        let several = |each, separator| Part::Several { each, separator };
        let form = match body {
            Body::List => {
                let calls = several(vec![call], vec![text(","), Part::Space]);
                vec![text(open), Part::Space, text("["), calls, text("]")]
            }
            Body::Xml => {
                triggers.push(format!("<function=(?:{names})>"));
                vec![several(
                    vec![optional(vec![text(open), Part::Space]), call],
                    vec![Part::Space],
                )]
            }
            _ if open.is_empty() => {
                let kind = r#""type": "function", "#;
                triggers = vec![format!(r#"^\s*(\{{(?:{kind})?"name": "(?:{names})")"#)];
                vec![text("{"), optional(vec![text(kind)]), call]
            }
            _ => vec![several(vec![text(open), Part::Space, call], vec![Part::Space])],
        };
        (form, triggers)
    }

    fn arguments(&self, tool: &Tool, is_enforced: bool) -> Form {
        match (self.syntax.body, is_enforced) {
            // The parser also takes JSON in place of the parameters, which can enforce any schema.
            (Body::Xml, true) => tagged(tool)
                .unwrap_or_else(|| vec![Part::Json(tool.parameters.to_string()), text("\n")]),
            (Body::Xml, false) => {
                let [name, value] = [">", END_PARAMETER].map(|end| Part::Until(end.into()));
                let each = vec![text("<parameter="), name, value, Part::Space];
                vec![optional(vec![Part::Several { each, separator: Vec::new() }])]
            }
            (_, true) => vec![Part::Json(tool.parameters.to_string())],
            (_, false) => vec![Part::Json(r#"{"type": "object"}"#.into())],
        }
    }
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let remarks = ["type", "title", "description", "default", "examples"];
    let is_known = |keyword: &String| remarks.iter().chain(keywords).any(|it| it == keyword);
    schema.as_object().is_some_and(|all| all.keys().all(is_known))
}

fn has_reference(schema: &Value) -> bool {
    schema.to_string().contains(r#""$ref":"#)
}

/// One block for each parameter, unless the schema asks for what bare text cannot be held to.
fn tagged(tool: &Tool) -> Option<Form> {
    let schema = &tool.parameters;
    let keywords =
        ["properties", "required", "additionalProperties", "$schema", "$defs", "definitions"];
    let referring = tool.properties().filter(|it| has_reference(it.1)).count();
    if !has_only(schema, &keywords) || referring > MAX_REFERRING_PARAMETERS {
        return None;
    }
    let block = |(name, property): (&String, &Value)| {
        let form =
            [vec![text(format!("<parameter={name}>\n"))], value(tool, property)?, vec![text("\n")]]
                .concat();
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
        Some(if is_required { form } else { vec![optional(form)] })
    };
    Some(schema["properties"].as_object()?.iter().map(block).collect::<Option<Vec<_>>>()?.concat())
}

/// A parameter's value and closing tag.
fn value(tool: &Tool, schema: &Value) -> Option<Form> {
    let (types, close) = (tool.types_of(schema), text(format!("\n{END_PARAMETER}")));
    if !types.is_empty() && !types.contains(&"string") {
        let mut schema = schema.clone();
        if has_reference(&schema) {
            let is_shared =
                |it: &str| it.starts_with("#/$defs/") || it.starts_with("#/definitions/");
            let whole = tool.parameters.to_string();
            whole.split(r#""$ref":""#).skip(1).all(is_shared).then_some(())?;
            for keyword in ["$defs", "definitions"] {
                schema
                    .as_object_mut()?
                    .extend(tool.parameters.get(keyword).map(|it| (keyword.into(), it.clone())));
            }
        }
        return Some(vec![Part::Json(schema.to_string()), close]);
    }
    if let Some(values) = schema["enum"].as_array().filter(|_| schema["type"] == "string") {
        let values = values.iter().map(|it| Some(vec![text(it.as_str()?)]));
        return Some(vec![Part::OneOf(values.collect::<Option<_>>()?), close]);
    }
    let mut choices = schema["anyOf"].as_array().into_iter().flatten();
    let is_any_text = types.contains(&"string")
        && types.iter().all(|it| ["string", "null"].contains(it))
        && has_only(schema, &["anyOf"])
        && choices.all(|it| has_only(it, &[]));
    is_any_text.then(|| vec![Part::Until(END_PARAMETER.into())])
}
