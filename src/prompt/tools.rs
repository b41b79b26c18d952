//! Tool definitions, checked once so that a name can stand unescaped in every dialect.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::domain::{ErrorKind, Result};

const MAX_NAME_BYTES: usize = 128;

pub struct Tool {
    pub name: String,
    /// The JSON Schema of the arguments, which are always an object.
    pub parameters: Value,
    /// Its calls must fit the schema even where the model is free to answer.
    pub is_strict: bool,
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
        Ok(Self { name: name.to_owned(), parameters, is_strict: function["strict"] == true })
    }

    pub fn properties(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.parameters["properties"].as_object().into_iter().flatten()
    }

    /// The JSON types that a part of the schema allows. Empty if it does not plainly say.
    pub fn types_of(&self, schema: &Value) -> Vec<&'static str> {
        const TYPES: [&str; 7] =
            ["string", "integer", "number", "boolean", "array", "object", "null"];
        let target =
            |schema: &Value| self.parameters.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
        let listed = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
        let mut types = Vec::new();
        for choice in listed.map_or(std::slice::from_ref(schema), Vec::as_slice) {
            let kind = &target(choice).unwrap_or(choice)["type"];
            let kinds = kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice);
            let known = Vec::from_iter(
                TYPES
                    .into_iter()
                    .filter(|it| kinds.iter().take(TYPES.len()).any(|kind| kind == it)),
            );
            if known.is_empty() {
                return known;
            }
            types.extend(known);
        }
        TYPES.into_iter().filter(|it| types.contains(it)).collect()
    }

    /// The schema with only the names and types of the parameters.
    pub fn outline(&self) -> Value {
        let property = |(name, schema): (&String, _)| match &self.types_of(schema)[..] {
            [] => (name.clone(), json!({})),
            [only] => (name.clone(), json!({"type": only})),
            types => (name.clone(), json!({"type": types})),
        };
        json!({"type": "object", "properties": Value::from_iter(self.properties().map(property))})
    }
}

pub fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || "_-.:/".contains(c)
}
