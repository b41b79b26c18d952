//! Arguments that are written without quotes, so that only the tool's schema tells their types.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::domain::{Strings, parse_json};
use crate::prompt::schema::{Types, list};
use crate::prompt::tojson::quote;

/// Text that could still be another value after this many bytes is decided only at its end.
const DECIDED_WITHIN: usize = 64;
/// Beyond this, JavaScript would round an integer, so digits that may be text are text.
const SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;

/// Templates print these as Python does, and models follow them.
const WORDS: [(&str, &str, Types); 6] = [
    ("null", "null", Types::NULL),
    ("None", "null", Types::NULL),
    ("true", "true", Types::BOOLEAN),
    ("True", "true", Types::BOOLEAN),
    ("false", "false", Types::BOOLEAN),
    ("False", "false", Types::BOOLEAN),
];

/// What reading a call needs to know of its tool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signature {
    pub name: String,
    pub parameters: HashMap<String, Parameter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parameter {
    types: Types,
    /// The strings in an `enum` of mixed types, which are text whatever they look like.
    constants: Vec<String>,
}

impl Signature {
    pub fn parameter(&self, name: &str) -> Parameter {
        let unlisted = || Parameter { types: Types::ALL, constants: Vec::new() };
        self.parameters.get(name).cloned().unwrap_or_else(unlisted)
    }

    /// Gives the schema's types to `arguments`, which the engine's parser made of tags as far as they
    /// have come. Until `is_settled`, it gives only what more text cannot change.
    pub fn retype(&self, arguments: &str, strings: Strings, is_settled: bool) -> String {
        let Some(mut rest) = arguments.strip_prefix('{') else { return String::new() };
        let mut typed = String::from("{");
        while let Some((key, after)) = leading::<String>(rest.strip_prefix(',').unwrap_or(rest))
            && let Some(value) = after.strip_prefix(':')
        {
            let parameter = self.parameter(&key);
            let is_known_string = strings != Strings::Bare && parameter.types.has(Types::STRING);
            let head = format!("{}{}:", if typed == "{" { "" } else { "," }, quote(&key));
            let whole = leading::<&RawValue>(value)
                .filter(|(_, after)| is_settled || after.starts_with(','));
            let Some((whole, after)) = whole else {
                let start = leading::<String>(value).map(|(text, _)| text);
                let start = start.or_else(|| serde_json::from_str(&format!("{value}\"")).ok());
                return match start {
                    Some(text) if is_settled || is_known_string || parameter.is_string(&text) => {
                        format!("{typed}{head}\"{}", escaped(&text))
                    }
                    None if is_settled => typed + &head + value,
                    _ => typed,
                };
            };
            typed += &head;
            typed += &match serde_json::from_str::<String>(whole.get()) {
                Ok(text) if is_known_string => quote(&text),
                Ok(text) => parameter.json(&text),
                Err(_) => parameter.json(whole.get()),
            };
            rest = after;
        }
        if is_settled { typed + rest } else { typed }
    }
}

impl Parameter {
    pub fn new(types: Types, schema: &Value) -> Self {
        let constants = list(schema, "enum").iter().filter_map(Value::as_str).map(str::to_owned);
        Self { types, constants: constants.filter(|_| types != Types::STRING).collect() }
    }

    /// Whether a value that starts so is a string, however it goes on.
    pub fn is_string(&self, start: &str) -> bool {
        let has = |types| self.types.has(types);
        if self.types == Types::STRING || !has(Types::STRING) {
            return has(Types::STRING);
        }
        let start = start[..start.floor_char_boundary(DECIDED_WITHIN)].trim();
        let may_be_other = start.is_empty()
            || WORDS.iter().any(|&(word, _, types)| has(types) && word.starts_with(start))
            || has(Types::INTEGER) && start.bytes().all(|byte| b"0123456789+-.eE".contains(&byte))
            || has(Types::ARRAY) && start.starts_with('[')
            || has(Types::OBJECT) && start.starts_with('{');
        !may_be_other
    }

    /// The whole value as JSON. Text that fits none of the types is given as what it spells.
    pub fn json(&self, text: &str) -> String {
        let word = WORDS.iter().find(|(word, ..)| *word == text.trim());
        let json = word.map_or(text.trim(), |(_, json, _)| json);
        let Ok(value) = parse_json::<Value>(json) else {
            // It may be JSON all the same, with a number that no float can hold.
            let is_json =
                !self.types.has(Types::STRING) && serde_json::from_str::<IgnoredAny>(json).is_ok();
            return if is_json { json.to_owned() } else { quote(text) };
        };
        let is_huge = value.as_f64().is_some_and(|number| number.abs() > SAFE_INTEGER);
        let fits = self.types.has(Types::of_value(&value)) && !is_huge;
        let is_text = value.is_string()
            || self.constants.iter().any(|constant| constant == text)
            || self.types.has(Types::STRING) && !fits;
        if is_text { quote(text) } else { json.to_owned() }
    }
}

/// The JSON value that `text` starts with, and what follows it.
fn leading<'a, T: Deserialize<'a>>(text: &'a str) -> Option<(T, &'a str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

/// `text` as it stands inside a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = quote(text);
    quoted[1..quoted.len() - 1].to_owned()
}
