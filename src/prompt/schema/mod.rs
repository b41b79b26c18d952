//! JSON Schemas, reduced to the keywords that a grammar enforces.
//!
//! Every value that fits the reduced schema fits the caller's. A keyword that cannot be reduced is
//! refused by name, and never dropped.

mod formats;
pub mod pattern;
mod reduce;
mod types;
mod unions;

use std::collections::BTreeSet;

use serde_json::{Map, Value};

pub use self::types::{Types, Typing};
use crate::domain::{Error, ErrorKind, Result};

const DEFINITIONS: &str = "#/$defs/";

/// Has only `type`, `enum`, `anyOf`, `allOf`, `$ref`, and the bounds and parts of each type. A
/// `pattern` is anchored at both ends, and no reference leads in a circle.
pub struct Schema {
    /// `{"$defs": {"0": ...}}`. The first definition is the schema itself.
    document: Value,
}

impl Schema {
    pub fn new(given: &Value) -> Result<Self> {
        let mut schema = Self { document: reduce::document(given)? };
        unions::check_paths(&schema)?;
        unions::separate(&mut schema)?;
        Ok(schema)
    }

    pub fn root(&self) -> &Value {
        self.resolve(&self.document["$defs"]["0"])
    }

    pub fn typing(&self) -> Typing<'_> {
        Typing::new(&self.document)
    }

    /// What the `$ref` of `part` leads to.
    pub fn target(&self, part: &Value) -> Option<&Value> {
        self.document["$defs"].get(definition_name(part)?)
    }

    /// `part`, or what it stands for if it is nothing but a reference.
    pub fn resolve<'a>(&'a self, mut part: &'a Value) -> &'a Value {
        while let Some(target) = self.target(part).filter(|_| has_only(part, &["$ref"])) {
            part = target;
        }
        part
    }

    /// `part` as a document of its own, with the definitions that it needs.
    pub fn extract(&self, part: &Value) -> Map<String, Value> {
        let mut needed = BTreeSet::new();
        let mut unvisited = vec![part];
        while let Some(value) = unvisited.pop() {
            if definition_name(value).is_some_and(|name| needed.insert(name)) {
                unvisited.extend(self.target(value));
            }
            unvisited.extend(value.as_array().into_iter().flatten());
            unvisited.extend(value.as_object().into_iter().flat_map(Map::values));
        }
        let definition =
            |name: &str| Some((name.to_owned(), self.document["$defs"].get(name)?.clone()));
        let mut document = part
            .as_object()
            .cloned()
            .unwrap_or_else(|| Map::from_iter([("allOf".to_owned(), vec![part.clone()].into())]));
        document.insert("$defs".into(), needed.into_iter().filter_map(definition).collect());
        document
    }
}

fn definition_name(part: &Value) -> Option<&str> {
    part["$ref"].as_str()?.strip_prefix(DEFINITIONS)
}

/// The first keyword of `part` that is none of these.
pub fn other_keyword<'a>(part: &'a Value, keywords: &[&str]) -> Option<&'a str> {
    part.as_object()?.keys().map(String::as_str).find(|keyword| !keywords.contains(keyword))
}

pub fn has_only(part: &Value, keywords: &[&str]) -> bool {
    other_keyword(part, keywords).is_none()
}

pub fn list<'a>(part: &'a Value, keyword: &str) -> &'a [Value] {
    part[keyword].as_array().map_or(&[], Vec::as_slice)
}

pub fn properties(part: &Value) -> impl Iterator<Item = (&String, &Value)> {
    part["properties"].as_object().into_iter().flatten()
}

pub fn unenforceable(cause: impl std::fmt::Display) -> Error {
    ErrorKind::InvalidRequest.because(format!("the JSON schema cannot be enforced: {cause}"))
}
