//! Tool definitions, checked once so that a name can stand unescaped in every dialect.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::reply::{Parameter, Signature};
use super::schema::{Schema, Types, Typing, properties};
use crate::domain::{Error, ErrorKind, Result};

const MAX_NAME_BYTES: usize = 128;

pub struct Tool {
    pub name: String,
    /// The JSON Schema of the arguments, which are always an object.
    pub parameters: Value,
    /// Whether its calls must fit the schema even where the model is free to answer.
    pub strict: Option<bool>,
}

impl Tool {
    pub fn read_all(definitions: &[Value]) -> Result<Vec<Self>> {
        let mut names = HashSet::new();
        let read = |(index, definition)| {
            let invalid = |problem: &str| {
                ErrorKind::InvalidRequest.because(format!("`tools[{index}]` {problem}"))
            };
            let tool = Self::read(definition).map_err(invalid)?;
            if !names.insert(tool.name.clone()) {
                return Err(invalid(&format!("repeats the name {:?}; rename one", tool.name)));
            }
            Ok(tool)
        };
        definitions.iter().enumerate().map(read).collect()
    }

    fn read(definition: &Value) -> Result<Self, &'static str> {
        if !definition["type"].is_null() && definition["type"] != "function" {
            return Err("has a `type` that this server cannot run; only \"function\" is supported");
        }
        let function = &definition["function"];
        let name = function["name"].as_str().ok_or(
            r#"has no `function.name`; send {"type": "function", "function": {"name": "...", "parameters": {...}}}"#,
        )?;
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_character) {
            return Err("needs a `function.name` of 1 to 128 letters, digits or any of _ - . : /");
        }
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}, "additionalProperties": false}),
            schema @ Value::Object(_) => schema.clone(),
            _ => return Err("needs a JSON Schema object as `function.parameters`"),
        };
        if parameters["type"].is_null() {
            parameters["type"] = "object".into();
        } else if parameters["type"] != "object" {
            return Err(
                "needs `function.parameters` of type \"object\"; wrap the value in a property",
            );
        }
        Ok(Self { name: name.to_owned(), parameters, strict: function["strict"].as_bool() })
    }

    pub fn properties(&self) -> impl Iterator<Item = (&String, &Value)> {
        properties(self.object())
    }

    /// Pydantic and Zod write a recursive model as a reference to its definition.
    fn object(&self) -> &Value {
        let reference = self.parameters["$ref"].as_str().and_then(|it| it.strip_prefix('#'));
        let target = reference.and_then(|pointer| self.parameters.pointer(pointer));
        target.filter(|_| self.parameters.get("properties").is_none()).unwrap_or(&self.parameters)
    }

    pub fn schema(&self) -> Result<Schema> {
        let mut parameters = self.parameters.clone();
        // Beside a reference, a `type` that repeats its target's would hide the target's members.
        if let Some(keywords) = parameters.as_object_mut()
            && !std::ptr::eq(self.object(), &self.parameters)
            && self.object()["type"] == "object"
        {
            keywords.shift_remove("type");
        }
        Schema::new(&parameters)
    }

    pub fn signature(&self) -> Signature {
        let mut typing = Typing::new(&self.parameters);
        let parameter = |(name, schema): (&String, _)| {
            (name.clone(), Parameter::new(typing.of(schema), schema))
        };
        Signature {
            name: self.name.clone(),
            parameters: self.properties().map(parameter).collect(),
        }
    }

    /// A schema in which a parameter is text if it can be, and else has one of its types.
    pub fn outline(&self) -> Value {
        let mut typing = Typing::new(&self.parameters);
        let property = |(name, schema): (&String, _)| {
            let types =
                Some(typing.of(schema)).filter(|&types| types != Types::NONE).unwrap_or(Types::ALL);
            // Some templates fail on an array that has no `items`.
            (name.clone(), json!({"type": types.names()[0], "items": {}}))
        };
        json!({"type": "object", "properties": Value::from_iter(self.properties().map(property))})
    }

    /// A schema that lists the parameters, and allows anything.
    pub fn names_only(&self) -> Value {
        let properties =
            Value::from_iter(self.properties().map(|(name, _)| (name.clone(), json!({}))));
        json!({"type": "object", "properties": properties, "additionalProperties": true})
    }
}

/// Says of a schema's refusal whose it is.
pub fn about(tool: &str, error: Error) -> Error {
    error
        .kind
        .because(format!("tool {tool:?}: {error}; change the schema, or send `strict: false`"))
}

pub fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || "_-.:/".contains(c)
}
