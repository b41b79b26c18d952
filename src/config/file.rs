//! TOML files. Their errors give a line number and never quote the line, which may hold a key.

use std::path::Path;

use toml::{Table, Value};

use super::settings::with_flags;
use super::value::{Kind, closest};
use crate::sys;

pub fn read_table(path: &Path) -> Result<Table, String> {
    let text = sys::read_text(path).map_err(|error| format!("cannot read it: {error}"))?;
    toml::from_str(&text).map_err(|error| {
        let line = sys::line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        let pasted =
            text.lines().nth(line - 1).and_then(|it| it.chars().find_map(sys::pasted_character));
        let advice = pasted.map(|advice| format!("; {advice}")).unwrap_or_default();
        format!("line {line} is not valid TOML: {}{advice}", error.message().trim())
    })
}

/// A scalar as it would be typed after a flag, so that `2` and `"2"` mean the same.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(on) => Some(on.to_string()),
        Value::Datetime(_) | Value::Array(_) | Value::Table(_) => None,
    }
}

/// A secret must be a TOML string, because TOML would read `0x1f` as 31, and that would become the key.
pub fn secret(value: &Value) -> Result<&str, String> {
    value.as_str().ok_or_else(|| "write the key in quotes".to_owned())
}

pub fn unknown_key(key: &str, known: impl IntoIterator<Item = String>) -> String {
    match closest(key, known) {
        Some(meant) => format!("unknown key {key:?}; did you mean {meant:?}?"),
        None => format!("unknown key {key:?}"),
    }
}

/// One entry of a `--config` file. Keys are flag names, with dashes or underscores.
pub fn setting(key: &str, value: &Value) -> Result<(&'static str, String), String> {
    let long = key.replace('_', "-");
    let found = with_flags().find(|setting| setting.long() == long || setting.alias == Some(&long));
    if value.is_table() {
        return Err(format!("{key:?} is a table; write every key at the top level"));
    }
    let setting = found.ok_or_else(|| unknown_key(key, with_flags().map(|it| it.key.into())))?;
    let text = match (setting.kind, value) {
        (Kind::List, Value::Array(items)) => {
            items.iter().map(scalar).collect::<Option<Vec<_>>>().map(|items| items.join(","))
        }
        (Kind::Secret, _) => {
            Some(secret(value).map_err(|problem| format!("{key}: {problem}"))?.into())
        }
        _ => scalar(value),
    };
    let text = text.ok_or_else(|| format!("{key} cannot be a TOML {}", value.type_str()))?;
    Ok((setting.key, text))
}
