//! Checks on schemas that are made of others.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{Schema, Types, definition_name, has_only, list, properties, unenforceable};
use crate::domain::Result;

const MAX_STEPS: usize = 100_000;
const LONGEST_PATH: usize = 64;

/// The JSON pointer and the schema of every part of the document.
fn parts(schema: &Schema) -> Vec<(String, &Value)> {
    fn named<'a>(place: &str, all: &'a Value) -> Vec<(String, &'a Value)> {
        let escaped = |name: &str| name.replace('~', "~0").replace('/', "~1");
        let entries = all.as_object().into_iter().flatten();
        entries.map(|(name, part)| (format!("{place}/{}", escaped(name)), part)).collect()
    }
    let mut found = named("/$defs", &schema.document["$defs"]);
    let mut visited = 0;
    while let Some((place, part)) = found.get(visited).cloned() {
        visited += 1;
        for (keyword, value) in part.as_object().into_iter().flatten() {
            let place = format!("{place}/{keyword}");
            match keyword.as_str() {
                "properties" | "patternProperties" => found.extend(named(&place, value)),
                "items" | "additionalProperties" => found.push((place, value)),
                "allOf" | "anyOf" | "oneOf" | "prefixItems" => {
                    let items = list(part, keyword).iter().enumerate();
                    found.extend(items.map(|(index, item)| (format!("{place}/{index}"), item)));
                }
                _ => {}
            }
        }
    }
    found
}

/// Refuses a schema in which the schemas that describe one value lead in a circle, or along more
/// paths than can be followed.
pub fn check_paths(schema: &Schema) -> Result<()> {
    fn follow(schema: &Schema, part: &Value, depth: usize, steps: &mut usize) -> bool {
        let listed =
            ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| list(part, keyword));
        schema.target(part).into_iter().chain(listed).all(|next| {
            *steps += 1;
            *steps <= MAX_STEPS && depth < LONGEST_PATH && follow(schema, next, depth + 1, steps)
        })
    }
    let mut steps = 0;
    if parts(schema).iter().all(|(_, part)| follow(schema, part, 0, &mut steps)) {
        return Ok(());
    }
    Err(unenforceable(
        "`$ref`, `allOf`, `anyOf` and `oneOf` lead in a circle, or along too many paths",
    ))
}

/// Turns each `oneOf` into an `anyOf`, which is the same where no value fits two choices.
pub fn separate(schema: &mut Schema) -> Result<()> {
    let mut unions = Vec::new();
    let mut tags = Vec::new();
    for (place, part) in parts(schema).into_iter().filter(|(_, part)| part.get("oneOf").is_some()) {
        let choices = list(part, "oneOf").iter().enumerate();
        let choices =
            choices.map(|(index, choice)| locate(schema, format!("{place}/oneOf/{index}"), choice));
        let needed =
            needed_tags(schema, &Vec::from_iter(choices)).filter(|_| part.get("anyOf").is_none());
        tags.extend(needed.ok_or_else(|| {
            unenforceable(
                "`oneOf` is supported only where its choices differ in type, in their constants or in \
                 one constant property; use `anyOf`",
            )
        })?);
        unions.push(place);
    }
    // A tag with a default is optional, and an object without it would fit several choices.
    for (place, tag) in tags {
        if let Some(object) = keywords_at(schema, &place)
            && let Some(required) =
                object.entry("required").or_insert(Vec::<Value>::new().into()).as_array_mut()
            && !required.iter().any(|name| *name == tag)
        {
            required.push(tag.into());
        }
    }
    // Inner ones first, since renaming a keyword moves all that is below it.
    for place in unions.iter().rev() {
        if let Some(union) = keywords_at(schema, place)
            && let Some(choices) = union.shift_remove("oneOf")
        {
            union.insert("anyOf".into(), choices);
        }
    }
    Ok(())
}

fn keywords_at<'a>(schema: &'a mut Schema, place: &str) -> Option<&'a mut Map<String, Value>> {
    schema.document.pointer_mut(place)?.as_object_mut()
}

/// `Schema::resolve`, with the place of what it finds.
fn locate<'a>(schema: &'a Schema, place: String, part: &'a Value) -> (String, &'a Value) {
    match definition_name(part).zip(schema.target(part)).filter(|_| has_only(part, &["$ref"])) {
        Some((name, target)) => locate(schema, format!("/$defs/{name}"), target),
        None => (place, part),
    }
}

/// The property that each object must have for the choices to exclude each other, if they then do.
fn needed_tags(schema: &Schema, choices: &[(String, &Value)]) -> Option<Vec<(String, String)>> {
    let mut typing = schema.typing();
    let types = Vec::from_iter(choices.iter().map(|(_, choice)| typing.of(choice)));
    let mut tags = Vec::new();
    for kind in
        [Types::STRING, Types::INTEGER, Types::BOOLEAN, Types::NULL, Types::ARRAY, Types::OBJECT]
    {
        let rivals = choices.iter().zip(&types).filter(|(_, types)| types.has(kind));
        let rivals = Vec::from_iter(rivals.map(|(choice, _)| choice));
        if rivals.len() < 2 || are_distinct_constants(rivals.iter().map(|(_, choice)| *choice)) {
            continue;
        }
        let tells_apart = |name: &&String| {
            are_distinct_constants(
                rivals.iter().map(|(_, it)| schema.resolve(&it["properties"][name.as_str()])),
            )
        };
        let mut names = properties(rivals[0].1).map(|(name, _)| name);
        let tag = names.find(tells_apart).filter(|_| kind == Types::OBJECT)?;
        tags.extend(rivals.iter().map(|(place, _)| (place.clone(), tag.clone())));
    }
    Some(tags)
}

fn are_distinct_constants<'a>(mut parts: impl Iterator<Item = &'a Value>) -> bool {
    let mut seen = HashSet::new();
    let mut is_new = |value: &Value| match value {
        Value::Array(_) | Value::Object(_) => false,
        // 1 and 1.0 are one constant.
        Value::Number(number) => seen.insert(format!("{:?}", number.as_f64())),
        other => seen.insert(other.to_string()),
    };
    parts.all(|part| part["enum"].as_array().is_some_and(|values| values.iter().all(&mut is_new)))
}
