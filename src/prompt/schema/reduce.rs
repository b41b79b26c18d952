//! Rewrites each keyword of a schema as keywords that are enforced, or refuses it.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{DEFINITIONS, formats, has_only, list, pattern, unenforceable};
use crate::domain::Result;

/// The compiler recurses through references, so this bounds its stack.
const MAX_LEVELS: usize = 5000;
/// The compiler holds numbers as floats, which keep integers exact up to here.
const LARGEST_INTEGER: u64 = 1 << 53;

const COPIED: [&str; 13] = [
    "type",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "required",
];

/// These need to know the whole value, which a grammar does not.
const REFUSED: [&str; 13] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "divisibleBy",
    "extends",
];

type Keywords = Map<String, Value>;

struct Reducer<'a> {
    root: &'a Value,
    /// The schemas that are referred to, in the order of their numbers.
    targets: Vec<&'a Value>,
    numbers: HashMap<&'a str, usize>,
    anchors: HashMap<&'a str, &'a Value>,
    /// An object that lists its properties gets no others, unless it says so.
    closes_objects: bool,
    deepest: usize,
}

pub fn document(root: &Value) -> Result<Value> {
    let mut reducer = Reducer {
        root,
        targets: vec![root],
        numbers: HashMap::from([("#", 0)]),
        anchors: objects(root).filter_map(|it| Some((it["$anchor"].as_str()?, it))).collect(),
        closes_objects: !objects(root).any(joins_schemas),
        deepest: 0,
    };
    let mut definitions = Map::new();
    let mut levels = 0;
    while let Some(&target) = reducer.targets.get(definitions.len()) {
        definitions.insert(definitions.len().to_string(), reducer.schema(target, 1)?);
        levels += std::mem::take(&mut reducer.deepest);
        if levels > MAX_LEVELS {
            return Err(unenforceable(format_args!(
                "the depths of what `$ref` leads to add up to over the limit of {MAX_LEVELS}"
            )));
        }
    }
    Ok(json!({"$defs": definitions}))
}

/// Every object in `root`, be it a schema or not.
fn objects(root: &Value) -> impl Iterator<Item = &Value> {
    let mut unvisited = vec![root];
    let values = std::iter::from_fn(move || {
        let value = unvisited.pop()?;
        unvisited.extend(value.as_array().into_iter().flatten());
        unvisited.extend(value.as_object().into_iter().flat_map(Map::values));
        Some(value)
    });
    values.filter(|value| value.is_object())
}

/// Whether several schemas may each list some properties of one object.
fn joins_schemas(part: &Value) -> bool {
    let has = |keyword: &&str| part.get(keyword).is_some();
    let own = ["properties", "required", "minProperties"].iter().any(has);
    let others = ["$ref", "anyOf", "oneOf", "enum", "const"].into_iter().filter(has).count();
    usize::from(own) + others + list(part, "allOf").len() > 1
}

impl<'a> Reducer<'a> {
    fn schema(&mut self, given: &'a Value, level: usize) -> Result<Value> {
        self.deepest = self.deepest.max(level);
        let keywords = match given {
            Value::Bool(true) => return Ok(json!({})),
            Value::Bool(false) => return Ok(false.into()),
            Value::Object(_) if given["not"] == json!({}) || given["not"] == true => {
                return Ok(false.into());
            }
            Value::Object(keywords) => keywords,
            _ => return Err(unenforceable("a schema must be an object or a boolean")),
        };
        let mut reduced = Keywords::new();
        let mut conditions = Vec::new();
        for (keyword, value) in keywords {
            let (keyword, value) = match keyword.as_str() {
                name if COPIED.contains(&name) => (name, value.clone()),
                name if REFUSED.contains(&name) && !asks_nothing(given, name) => {
                    return Err(unenforceable(format_args!("`{name}` is not supported")));
                }
                "$id" if !std::ptr::eq(given, self.root) && has_reference(given) => {
                    return Err(unenforceable("`$id` is supported only at the root"));
                }
                "$ref" => ("$ref", self.reference(value)?),
                "const" => ("enum", exact("const", &json!([value]))?),
                "enum" if keywords.contains_key("const") => {
                    conditions.push(json!({"enum": exact("enum", value)?}));
                    continue;
                }
                "enum" => ("enum", exact("enum", value)?),
                name @ ("allOf" | "anyOf" | "oneOf" | "prefixItems") => {
                    (name, self.schemas(name, value, level)?)
                }
                "items" if value.is_array() => {
                    ("prefixItems", self.schemas("items", value, level)?)
                }
                "additionalItems" if given["items"].is_array() => {
                    ("items", self.schema(value, level + 1)?)
                }
                name @ ("items" | "additionalProperties") => (name, self.schema(value, level + 1)?),
                "properties" => ("properties", self.named("properties", value, level)?.into()),
                "patternProperties" => {
                    let named = self.named("patternProperties", value, level)?.into_iter();
                    let anchored = named.map(|(key, schema)| Ok((pattern::exact(&key)?, schema)));
                    ("patternProperties", anchored.collect::<Result<Keywords>>()?.into())
                }
                // An annotation, or a keyword that is read with another.
                _ => continue,
            };
            reduced.insert(keyword.to_owned(), value);
        }
        let mut patterns = string_patterns(given)?.into_iter();
        reduced.extend(patterns.next().map(|first| ("pattern".to_owned(), first.into())));
        conditions.extend(patterns.map(|other| json!({"pattern": other})));
        if !conditions.is_empty() {
            conditions.extend(
                reduced.get("allOf").and_then(Value::as_array).into_iter().flatten().cloned(),
            );
            reduced.insert("allOf".into(), conditions.into());
        }
        if let Some(names) = keywords.get("propertyNames") {
            self.limit_names(names, &mut reduced)?;
        }
        self.finish_object(&mut reduced)?;
        Ok(reduced.into())
    }

    fn schemas(&mut self, keyword: &str, given: &'a Value, level: usize) -> Result<Value> {
        let no_list = || unenforceable(format_args!("`{keyword}` must be a list of schemas"));
        given.as_array().ok_or_else(no_list)?.iter().map(|it| self.schema(it, level + 1)).collect()
    }

    fn named(&mut self, keyword: &str, given: &'a Value, level: usize) -> Result<Keywords> {
        let no_object = || unenforceable(format_args!("`{keyword}` must be an object of schemas"));
        let entries = given.as_object().ok_or_else(no_object)?.iter();
        entries.map(|(name, schema)| Ok((name.clone(), self.schema(schema, level + 1)?))).collect()
    }

    fn reference(&mut self, reference: &'a Value) -> Result<Value> {
        let text = reference.as_str().unwrap_or_default();
        if !self.numbers.contains_key(text) {
            let target = self.find(text)?;
            self.numbers.insert(text, self.targets.len());
            self.targets.push(target);
        }
        Ok(format!("{DEFINITIONS}{}", self.numbers[text]).into())
    }

    fn find(&self, reference: &str) -> Result<&'a Value> {
        let own_address = self.root["$id"].as_str().unwrap_or_default();
        let fragment = reference.strip_prefix(own_address).unwrap_or(reference).strip_prefix('#');
        let target = fragment.and_then(|fragment| {
            let pointer = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
            self.root.pointer(&pointer).or_else(|| self.anchors.get(fragment).copied())
        });
        target.ok_or_else(|| {
            unenforceable(format_args!(
                "the `$ref` {reference:.80?} leads to no part of this schema"
            ))
        })
    }

    /// `propertyNames` as maps have it: a list of keys or one pattern, beside a schema for all values.
    fn limit_names(&mut self, names: &'a Value, object: &mut Keywords) -> Result<()> {
        let names = match names["$ref"].as_str() {
            Some(reference) if has_only(names, &["$ref", "type"]) => self.find(reference)?,
            _ => names,
        };
        let names = self.schema(names, 1)?;
        if names.is_object() && has_only(&names, &["type"]) {
            return Ok(());
        }
        let is_map =
            !object.contains_key("properties") && !object.contains_key("patternProperties");
        let values =
            object.insert("additionalProperties".into(), false.into()).unwrap_or(json!({}));
        if is_map && names["enum"].is_array() && has_only(&names, &["type", "enum"]) {
            let keys = list(&names, "enum").iter().filter_map(Value::as_str);
            let copied_bytes = keys.clone().count() * values.to_string().len();
            if copied_bytes > 1 << 20 {
                return Err(unenforceable(
                    "`propertyNames` lists too many keys for such large values",
                ));
            }
            object.insert("properties".into(), keys.map(|key| (key, values.clone())).collect());
        } else if let Some(key) = names["pattern"].as_str()
            && is_map
            && has_only(&names, &["type", "pattern"])
        {
            object.insert("patternProperties".into(), json!({key: values}));
        } else {
            return Err(unenforceable(
                "`propertyNames` is supported only as an `enum` or a `pattern`, and without `properties`",
            ));
        }
        Ok(())
    }

    fn finish_object(&self, object: &mut Keywords) -> Result<()> {
        let required =
            object.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let least = object.get("minProperties").and_then(Value::as_u64).unwrap_or(0);
        // A grammar cannot keep a model from writing one unlisted key twice.
        if least > required.len() as u64 + 1 {
            return Err(unenforceable(
                "`minProperties` is supported only up to one more than the `required` properties",
            ));
        }
        let Some(listed) = object.get("properties").and_then(Value::as_object) else {
            return Ok(());
        };
        let is_listed = |name: &Value| name.as_str().is_some_and(|name| listed.contains_key(name));
        let needs_no_others = required.iter().all(is_listed) && least <= listed.len() as u64;
        if self.closes_objects && needs_no_others {
            object.entry("additionalProperties").or_insert(false.into());
        }
        Ok(())
    }
}

/// Whether a keyword that is not supported allows every value here.
fn asks_nothing(schema: &Value, keyword: &str) -> bool {
    let value = &schema[keyword];
    match keyword {
        "uniqueItems" => {
            *value == false || schema["maxItems"].as_u64().is_some_and(|most| most <= 1)
        }
        "if" => schema.get("then").is_none() && schema.get("else").is_none(),
        "not" => *value == false,
        "contains" => false,
        _ => *value == true || *value == json!({}),
    }
}

fn has_reference(schema: &Value) -> bool {
    objects(schema).any(|part| part["$ref"].is_string())
}

/// A list of constants, if the grammar can spell each exactly.
fn exact(keyword: &str, values: &Value) -> Result<Value> {
    fn is_exact(value: &Value) -> bool {
        match value {
            Value::Number(number) => {
                number.as_i128().is_none_or(|it| it.unsigned_abs() <= LARGEST_INTEGER.into())
            }
            Value::Array(items) => items.iter().all(is_exact),
            Value::Object(fields) => fields.values().all(is_exact),
            _ => true,
        }
    }
    let too_large = || unenforceable(format_args!("`{keyword}` has an integer beyond 2^53"));
    is_exact(values).then(|| values.clone()).ok_or_else(too_large)
}

/// The patterns that a string must all match, for its `pattern` and its `format`.
fn string_patterns(schema: &Value) -> Result<Vec<String>> {
    let mut patterns = match &schema["pattern"] {
        Value::Null => Vec::new(),
        Value::String(given) => pattern::conditions(given)?,
        _ => return Err(unenforceable("`pattern` must be text")),
    };
    let may_be_string = match &schema["type"] {
        Value::Array(types) => types.iter().any(|it| it == "string"),
        other => other.is_null() || other == "string",
    };
    if let Some(name) = schema["format"].as_str().filter(|_| may_be_string) {
        match formats::pattern(name) {
            Some(known) => patterns.push(format!("^(?:{known})$")),
            // Zod names a format of its own beside the pattern that defines it.
            None if formats::is_any_text(name) || !patterns.is_empty() => {}
            None => {
                return Err(unenforceable(format_args!("the `format` {name:.40?} is not known")));
            }
        }
    }
    Ok(patterns)
}
