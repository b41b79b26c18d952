//! The `tojson` filter of transformers, which is Python's `json.dumps`, with one addition: a tool
//! call's arguments come out as the bytes that went in.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde_json::value::RawValue;

use super::escape::ESCAPE;
use crate::domain::parse_json;

/// A mapping or a list that remembers the JSON text it was read from, and prints as that text.
#[derive(Debug)]
pub struct Verbatim {
    text: String,
    parsed: Value,
}

impl Verbatim {
    /// A call's arguments. Some templates print them one by one, so each keeps its own text too.
    /// Text that is no JSON object, such as a call that was cut short, has no fields.
    pub fn arguments(text: &str) -> Value {
        let fields: serde_json::Map<_, _> = parse_json(text).unwrap_or_default();
        let texts: HashMap<String, &RawValue> = serde_json::from_str(text).unwrap_or_default();
        let fields = fields.iter().map(|(name, field)| {
            let parsed = Value::from(Serde(field));
            match texts.get(name).filter(|_| field.is_object() || field.is_array()) {
                Some(text) => (name, Self::wrap(text.get(), parsed)),
                None => (name, parsed),
            }
        });
        Self::wrap(text, Value::from_pairs(fields))
    }

    fn wrap(text: &str, parsed: Value) -> Value {
        Value::from_object(Self { text: text.to_owned(), parsed })
    }
}

impl Object for Verbatim {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.parsed.kind() == ValueKind::Map { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.parsed.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.parsed.as_object().map_or(Enumerator::Empty, |parsed| parsed.enumerate())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub fn filter(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        None => None,
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
    };
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let style = Style {
        indent,
        comma,
        colon,
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    style.dump(value)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn dumps(value: &serde_json::Value) -> Result<String, Error> {
    let (comma, colon) = (", ".to_owned(), ": ".to_owned());
    Style { comma, colon, ..Style::default() }.dump(&Value::from(Serde(value)))
}

/// A JSON string, quotes included.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[derive(Default)]
struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Style {
    fn dump(&self, value: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.write(value, 0, &mut out)?;
        Ok(out)
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        if let Some(verbatim) = value.downcast_object_ref::<Verbatim>() {
            out.push_str(&verbatim.text);
            return Ok(());
        }
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => out.push_str(&python_str(value)),
            ValueKind::String => self.write_string(&value.to_string(), out),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_container(value, depth, out)?;
            }
            kind => {
                let problem = format!("tojson cannot write a value that is {kind}");
                return Err(Error::new(ErrorKind::InvalidOperation, problem));
            }
        }
        Ok(())
    }

    fn write_container(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.comma);
            }
            self.break_line(depth + 1, out);
            if is_map {
                self.write_string(&item.to_string(), out);
                out.push_str(&self.colon);
                self.write(&value.get_item(item)?, depth + 1, out)?;
            } else {
                self.write(item, depth + 1, out)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for c in quote(text).chars() {
            if self.ensure_ascii && c > '~' && c != ESCAPE {
                out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                out.push(c);
            }
        }
    }
}

/// Python's `str(value)`, which differs from minijinja's for very large and very small floats.
pub fn python_str(value: &Value) -> String {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    let Some(number) = is_float.then(|| f64::try_from(value.clone()).ok()).flatten() else {
        return value.to_string();
    };
    // Rust switches to an exponent at the same magnitudes, but Python signs and pads it.
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
