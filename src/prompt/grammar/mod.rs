//! Writes grammars in llguidance's Lark notation.
//!
//! Each function gives an expression, and adds the rules that it refers to. The library's lexer is
//! greedy and never goes back, so free text is one terminal together with the markup that ends it.

mod arguments;
mod calls;
mod gemma;
mod members;
mod strings;

use std::collections::HashMap;

use serde_json::{Value, json};

pub use self::calls::{Callee, Calls};
use super::schema::{Schema, unenforceable};
use crate::domain::Result;

const MAX_BYTES: usize = 8 << 20;

/// A few blanks or line breaks, or none.
const SPACE: &str = r"/[ \n]{1,8}/?";
/// Between the tokens of JSON: enough to indent, and too little for a model to lose itself in.
const JSON_SPACE: &str = r" |\n{1,2}[ \t]{0,40}";
const NOTHING: &str = r#""""#;

#[derive(Default)]
pub struct Lark {
    rules: String,
    count: usize,
    /// The name of each body so far, since many tools have the same parts.
    names: HashMap<String, String>,
    /// Values are read by the engine's parser for Python, which takes no space before a comma.
    is_python: bool,
}

impl Lark {
    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules)
    }

    /// A JSON value that fits `part` of `schema`.
    pub fn json(&mut self, schema: &Schema, part: &Value) -> Result<String> {
        let mut document = schema.extract(part);
        let mut options = match self.is_python {
            true => {
                json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"})
            }
            false => json!({"whitespace_pattern": JSON_SPACE}),
        };
        options["json_allow_general_unicode_escapes"] = true.into();
        document.insert("x-guidance".into(), options);
        self.rule(format!("%json {}", Value::from(document)))
    }

    fn rule(&mut self, body: String) -> Result<String> {
        self.named("rule", body)
    }

    fn terminal(&mut self, body: String) -> Result<String> {
        self.named("TEXT", body)
    }

    fn named(&mut self, kind: &str, body: String) -> Result<String> {
        let key = format!("{kind} {body}");
        if let Some(name) = self.names.get(&key) {
            return Ok(name.clone());
        }
        let name = self.new_name(kind);
        self.define(&name, &body)?;
        self.names.insert(key, name.clone());
        Ok(name)
    }

    fn new_name(&mut self, kind: &str) -> String {
        self.count += 1;
        format!("{kind}_{}", self.count)
    }

    fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.rules += &format!("{name}: {body}\n");
        if self.rules.len() > MAX_BYTES {
            return Err(unenforceable(format_args!(
                "its grammar is over the limit of {} MiB",
                MAX_BYTES >> 20
            )));
        }
        Ok(())
    }
}

pub fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7F', r"\u007F")
}

pub fn one_of(choices: &[String]) -> String {
    format!("({})", choices.join(" | "))
}

fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, ""))
}
