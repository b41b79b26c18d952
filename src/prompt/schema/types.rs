//! The JSON types that a schema allows, however it says so.

use std::collections::HashMap;
use std::ops::{BitAnd, BitOr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::list;

/// A schema that nests deeper than this may allow anything.
const MAX_DEPTH: usize = 64;

/// A set of types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const INTEGER: Self = Self(2);
    /// Integers too.
    pub const NUMBER: Self = Self(6);
    pub const BOOLEAN: Self = Self(8);
    pub const NULL: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    const NAMED: [(&str, Self); 7] = [
        ("string", Self::STRING),
        ("number", Self::NUMBER),
        ("integer", Self::INTEGER),
        ("boolean", Self::BOOLEAN),
        ("array", Self::ARRAY),
        ("object", Self::OBJECT),
        ("null", Self::NULL),
    ];

    pub fn of_value(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|it| it.fract() == 0.0) => {
                Self::INTEGER
            }
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    fn named(name: &Value) -> Self {
        Self::NAMED.iter().find(|(known, _)| name == known).map_or(Self::ALL, |(_, types)| *types)
    }

    pub fn has(self, other: Self) -> bool {
        self & other == other
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// As a schema's `type` lists them.
    pub fn names(self) -> Vec<&'static str> {
        let is_implied = |types| types == Self::INTEGER && self.has(Self::NUMBER);
        let listed =
            Self::NAMED.into_iter().filter(|&(_, types)| self.has(types) && !is_implied(types));
        listed.map(|(name, _)| name).collect()
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Finds the types of one document's parts. It follows each reference once.
pub struct Typing<'a> {
    document: &'a Value,
    referred: HashMap<&'a str, Types>,
}

impl<'a> Typing<'a> {
    pub fn new(document: &'a Value) -> Self {
        Self { document, referred: HashMap::new() }
    }

    pub fn of(&mut self, part: &'a Value) -> Types {
        self.at_depth(part, 0)
    }

    fn at_depth(&mut self, part: &'a Value, depth: usize) -> Types {
        if *part == false || part["not"].as_object().is_some_and(|not| not.is_empty()) {
            return Types::NONE;
        }
        if depth > MAX_DEPTH {
            return Types::ALL;
        }
        let mut types = match &part["type"] {
            Value::Array(names) => names.iter().map(Types::named).fold(Types::NONE, Types::bitor),
            name => Types::named(name),
        };
        if let Some(value) = part.get("const") {
            types = types & Types::of_value(value);
        }
        if let Some(values) = part["enum"].as_array() {
            types = types & values.iter().map(Types::of_value).fold(Types::NONE, Types::bitor);
        }
        for choices in ["anyOf", "oneOf"].into_iter().filter_map(|keyword| part[keyword].as_array())
        {
            let each = choices.iter().map(|choice| self.at_depth(choice, depth + 1));
            types = types & each.fold(Types::NONE, Types::bitor);
        }
        for condition in list(part, "allOf") {
            types = types & self.at_depth(condition, depth + 1);
        }
        if let Some(reference) = part["$ref"].as_str() {
            types = types & self.referred(reference, depth);
        }
        // OpenAPI's way to allow null.
        if part["nullable"] == true { types | Types::NULL } else { types }
    }

    fn referred(&mut self, reference: &'a str, depth: usize) -> Types {
        if let Some(&known) = self.referred.get(reference) {
            return known;
        }
        // This is what a circle finds.
        self.referred.insert(reference, Types::ALL);
        let target = reference.strip_prefix('#').and_then(|pointer| self.document.pointer(pointer));
        let types = target.map_or(Types::ALL, |target| self.at_depth(target, depth + 1));
        self.referred.insert(reference, types);
        types
    }
}
