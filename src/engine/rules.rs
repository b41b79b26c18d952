//! The rules of one of the engine's reply parsers, which it saves as a JSON graph. Pure.

use std::collections::HashSet;

use serde_json::{Value, json};

/// The engine's names for what a rule has matched.
pub const REASONING: &str = "reasoning";
pub const ARGUMENTS: &str = "tool-args";
pub const ARGUMENT: &str = "tool-arg";
const CALL_CLOSE: &str = "tool-close";
pub const STRING_VALUE: &str = "tool-arg-string-value";
pub const OTHER_VALUE: &str = "tool-arg-value";

/// Characters that may end a key in some format.
const NOT_IN_KEYS: &str = "\n \"'<>=,()";

pub struct Rules(Value);

impl Rules {
    pub fn read(saved: &str) -> Option<Self> {
        serde_json::from_str(saved).ok().map(Self)
    }

    pub fn save(&self) -> String {
        self.0.to_string()
    }

    pub fn root(&self) -> &Value {
        self.rule(&self.0["root"])
    }

    fn rule(&self, id: &Value) -> &Value {
        id.as_u64().map_or(&Value::Null, |id| &self.0["parsers"][id as usize])
    }

    pub fn children<'a>(&'a self, rule: &'a Value) -> Vec<&'a Value> {
        let named = rule["name"]
            .as_str()
            .filter(|_| rule["type"] == "ref")
            .map(|name| &self.0["rules"][name]);
        let listed = rule["children"].as_array().into_iter().flatten();
        listed.chain(rule.get("child")).chain(named).map(|id| self.rule(id)).collect()
    }

    /// `rule` and all that it leads to, each once, in the order in which a reply meets them.
    pub fn below<'a>(&'a self, rule: &'a Value) -> impl Iterator<Item = &'a Value> {
        let mut seen = HashSet::new();
        let mut unvisited = vec![rule];
        std::iter::from_fn(move || {
            loop {
                let next = unvisited.pop()?;
                if seen.insert(std::ptr::from_ref(next)) {
                    unvisited.extend(self.children(next).into_iter().rev());
                    return Some(next);
                }
            }
        })
    }

    pub fn has_tag(&self, rule: &Value, tag: &str) -> bool {
        self.below(rule).any(|inner| inner["tag"] == tag)
    }

    /// The texts at which the parser takes reasoning to end.
    pub fn reasoning_ends(&self) -> impl Iterator<Item = &str> {
        let blocks = self.below(self.root()).filter(|rule| rule["tag"] == REASONING);
        let delimiters = blocks
            .flat_map(|block| self.below(block))
            .filter_map(|rule| rule["delimiters"].as_array());
        delimiters.flatten().filter_map(Value::as_str).map(str::trim)
    }

    /// Some parsers show nothing of a call until it is whole, lest its name be the start of another.
    pub fn let_calls_stream(&mut self) {
        let holds_arguments = |rule: &Value| {
            let is_one_tag = self.rule(&rule["child"])["type"] == "tag";
            rule["type"] == "atomic"
                && !is_one_tag
                && (self.has_tag(rule, ARGUMENT) || self.has_tag(rule, ARGUMENTS))
        };
        let holders =
            Vec::from_iter(self.0["parsers"].as_array().into_iter().flatten().map(holds_arguments));
        for (rule, _) in self.all_mut().zip(holders).filter(|(_, holds)| *holds) {
            *rule = json!({"type": "sequence", "children": [rule["child"]]});
        }
    }

    /// Some parsers look for a call's closing tag at once, and skip the space before it only later.
    pub fn let_space_end_calls(&mut self) {
        let closes = self.0["parsers"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|rule| rule["tag"] == CALL_CLOSE);
        let peeks = closes.filter(|close| self.rule(&close["child"])["type"] == "and");
        for peek in Vec::from_iter(peeks.filter_map(|close| close["child"].as_u64())) {
            let Some(rules) = self.0["parsers"].as_array_mut() else { return };
            let space = rules.len();
            let tag = std::mem::replace(&mut rules[peek as usize]["child"], json!(space + 1));
            rules.extend([
                json!({"type": "space"}),
                json!({"type": "sequence", "children": [space, tag]}),
            ]);
        }
    }

    /// Makes the parameters with these names stand for any parameter.
    pub fn accept_any_key(&mut self, names: &[&str]) {
        let ranges =
            Vec::from_iter(NOT_IN_KEYS.bytes().map(|byte| json!({"start": byte, "end": byte})));
        let any = json!({"type": "chars", "pattern": "", "ranges": ranges, "negated": true, "min_count": 1, "max_count": -1});
        for rule in self.all_mut().filter(|rule| names.iter().any(|name| rule["literal"] == *name))
        {
            rule.clone_from(&any);
        }
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.0["parsers"].as_array_mut().into_iter().flatten()
    }
}
