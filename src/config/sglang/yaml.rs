//! SGLang's config file, as the JSON that means the same to it. Errors never quote the file.

use std::path::Path;
use std::str::Chars;

use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use crate::sys;

pub fn read(path: &Path) -> Result<Map<String, Value>, String> {
    parse(&sys::read_text(path).map_err(|error| format!("cannot read it: {error}"))?)
}

fn parse(text: &str) -> Result<Map<String, Value>, String> {
    match node(&mut Parser::new_from_str(text))? {
        None | Some(Value::Null) => Ok(Map::new()),
        Some(Value::Object(options)) => Ok(options),
        Some(_) => Err("expected a `name: value` line for each option".into()),
    }
}

/// The next value, or nothing at the end of what holds it.
fn node(parser: &mut Parser<Chars>) -> Result<Option<Value>, String> {
    let (event, at) = parser.next_token().map_err(|error| {
        format!("line {} is not valid YAML: {}", error.marker().line(), error.info())
    })?;
    Ok(Some(match event {
        Event::StreamStart | Event::DocumentStart => return node(parser),
        Event::Scalar(text, TScalarStyle::Plain, ..) => unquoted(text),
        Event::Scalar(text, ..) => text.into(),
        Event::SequenceStart(..) => {
            std::iter::from_fn(|| node(parser).transpose()).collect::<Result<_, _>>()?
        }
        Event::MappingStart(..) => {
            let mut entries = Map::new();
            while let Some(key) = node(parser)? {
                let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
                entries.insert(key, node(parser)?.unwrap_or_default());
            }
            entries.into()
        }
        Event::Alias(_) => return Err(format!("line {}: write the alias out", at.line())),
        _ => return Ok(None),
    }))
}

/// SGLang reads YAML 1.1, where a bare `on` is a boolean. The crate's own loader reads 1.2.
fn unquoted(text: String) -> Value {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => true.into(),
        "false" | "no" | "off" => false.into(),
        "" | "~" | "null" => Value::Null,
        _ => text.parse().map_or_else(|_| text.into(), Value::Number),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_keep_the_meaning_that_sglang_gives_them() {
        let text = "a: on\nb: 'off'\nc: [1, x]\nd:\n  e: 0.5 # note\nf:\n";
        let expected = json!({"a": true, "b": "off", "c": [1, "x"], "d": {"e": 0.5}, "f": null});
        assert_eq!(Value::from(parse(text).unwrap()), expected);
        assert!(parse("# nothing\n").unwrap().is_empty());
        assert!(parse("a: 1\nb: [").unwrap_err().contains("not valid YAML"));
        assert!(parse("- a").unwrap_err().contains("name: value"));
    }
}
