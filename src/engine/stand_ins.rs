//! The tools as the engine's chat formats are given them, and the real names back in what they
//! make. Pure.
//!
//! The engine names a rule after each tool and parameter, in ASCII letters and digits alone, and a
//! later rule replaces an earlier one of the same name. So two Chinese names are one rule, and a tool
//! named `call` makes the rule for calls recurse for ever.

use std::cmp::Reverse;

use serde_json::{Map, Value, json};

use crate::domain::parse_json;

/// A rule's name has a dash for each underscore, so this is found only where a reply spells it.
const MARK: &str = "Snapserve_";

/// Two more parameters of each tool, as text and as another value. They stand for any key.
pub const ANY_KEYS: [&str; 2] = ["snapserve_any_text", "snapserve_any_data"];

pub struct StandIns {
    pub tools: Vec<Value>,
    names: Vec<String>,
}

impl StandIns {
    /// `tools` is a JSON list.
    pub fn new(tools: &str) -> Self {
        let given = parse_json::<Vec<Value>>(tools).unwrap_or_default();
        let mut functions = Vec::from_iter(given.iter().map(|tool| &tool["function"]));
        // The first name that fits counts, so none may come before a longer one that starts with it.
        functions.sort_by_key(|function| Reverse(function["name"].as_str().map(str::len)));
        let mut this = Self { tools: Vec::new(), names: Vec::new() };
        for function in functions {
            let name = function["name"].as_str().unwrap_or_default();
            let listed = function["parameters"]["properties"].as_object().into_iter().flatten();
            let mut properties =
                Map::from_iter(listed.map(|(key, schema)| (this.stand_in(key), schema.clone())));
            let [any_text, any_data] = ANY_KEYS.map(str::to_owned);
            properties.extend([
                (any_text, json!({"type": "string"})),
                (any_data, json!({"type": "integer"})),
            ]);
            this.offer(name, properties);
            // Some parsers demand an argument of a tool that has parameters.
            this.offer(name, Map::new());
        }
        this
    }

    fn offer(&mut self, name: &str, properties: Map<String, Value>) {
        let parameters = json!({"type": "object", "properties": properties});
        let function =
            json!({"name": self.stand_in(name), "description": "", "parameters": parameters});
        self.tools.push(json!({"type": "function", "function": function}));
    }

    fn stand_in(&mut self, name: &str) -> String {
        self.names.push(name.to_owned());
        format!("{MARK}{}_", self.names.len() - 1)
    }

    /// `json` with the real names in its strings.
    pub fn restore(&self, json: &str) -> String {
        let restored = |piece: &str| {
            let (index, rest) = piece.split_once('_')?;
            let quoted = json!(self.names.get(index.parse::<usize>().ok()?)?).to_string();
            Some(format!("{}{rest}", &quoted[1..quoted.len() - 1]))
        };
        let mut pieces = json.split(MARK);
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(first, |all, it| all + &restored(it).unwrap_or_else(|| format!("{MARK}{it}")))
    }
}
