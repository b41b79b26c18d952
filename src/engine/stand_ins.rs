//! Gives the engine's chat formats other names for tools and parameters, and puts the real ones
//! back in what they make. Pure.
//!
//! The engine names a rule after each, in ASCII letters and digits alone, and a later rule replaces
//! an earlier one of the same name. So two Chinese names are one rule, and a tool named `call` makes
//! the rule for calls recurse for ever.

use std::collections::HashSet;
use std::mem;

use serde_json::{Map, Value, json};

use crate::domain::parse_json;

/// A rule's name has a dash for each underscore, so this is found only where a reply spells it.
const MARK: &str = "Snapserve_";

pub struct StandIns {
    pub tools: Vec<Value>,
    names: Vec<String>,
}

impl StandIns {
    /// `tools` is a JSON list.
    pub fn new(tools: &str) -> Self {
        let (mut tools, mut names) = (parse_json::<Vec<Value>>(tools).unwrap_or_default(), vec![]);
        for function in tools.iter_mut().map(|tool| &mut tool["function"]) {
            let name = function["name"].as_str().unwrap_or_default();
            function["name"] = stand_in(&mut names, name).into();
            let Some(properties) = properties(function) else { continue };
            // Some grammars spell a parameter's name letter by letter, so few are replaced.
            let (mut rules, mut replaced) = (HashSet::new(), Map::new());
            for (mut name, schema) in mem::take(properties) {
                if !rules.insert(name.replace(|c: char| !c.is_ascii_alphanumeric(), "")) {
                    let other = stand_in(&mut names, &name);
                    replaced.insert(mem::replace(&mut name, other.clone()), other.into());
                }
                properties.insert(name, schema);
            }
            let required = function["parameters"].get_mut("required").and_then(Value::as_array_mut);
            for name in required.into_iter().flatten() {
                *name = name.as_str().and_then(|it| replaced.get(it)).unwrap_or(name).clone();
            }
        }
        Self { tools, names }
    }

    /// A parser reads a parameter either as text or as JSON. One that may be both is listed twice,
    /// and the first reading that fits counts.
    pub fn read_either_way(&mut self) {
        for properties in self.tools.iter_mut().flat_map(|it| properties(&mut it["function"])) {
            for (name, schema) in mem::take(properties) {
                let (text, any) = (json!({"type": "string"}), json!({"type": "integer"}));
                let (first, second) = match &schema["type"] {
                    Value::Null => (schema, Some(text)),
                    Value::Array(types) if types.contains(&text["type"]) => (text, Some(any)),
                    Value::Array(types) => (json!({"type": types.first()}), None),
                    _ => (schema, None),
                };
                let real = restore(&self.names, &name, str::to_owned);
                properties.insert(name, first);
                properties.extend(second.map(|it| (stand_in(&mut self.names, &real), it)));
            }
        }
    }

    /// `text` with the real names, each as `spell` writes it.
    pub fn restore(&self, text: &str, spell: impl Fn(&str) -> String) -> String {
        restore(&self.names, text, spell)
    }
}

fn properties(function: &mut Value) -> Option<&mut Map<String, Value>> {
    function.pointer_mut("/parameters/properties")?.as_object_mut()
}

fn stand_in(names: &mut Vec<String>, name: &str) -> String {
    names.push(name.to_owned());
    format!("{MARK}{}_", names.len() - 1)
}

fn restore(names: &[String], text: &str, spell: impl Fn(&str) -> String) -> String {
    let restored = |piece: &str| {
        let (index, rest) = piece.split_once('_')?;
        Some(spell(names.get(index.parse::<usize>().ok()?)?) + rest)
    };
    let mut pieces = text.split(MARK);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |all, it| all + &restored(it).unwrap_or_else(|| format!("{MARK}{it}")))
}
