//! Bounds on the schemas that one reply must keep to. The engine builds their grammar in time that
//! grows with the cube of an object's optional properties, and with the square of an `enum`'s values
//! or of a pattern's length. It writes a rule for each repetition, and follows every path through
//! references and alternatives, even one that runs in a circle.

use std::collections::HashSet;

use serde_json::Value;

use crate::domain::{ErrorKind, Result};

const OPTIONAL_PROPERTIES: usize = 1000;
const ENUM_VALUES: usize = 10_000;
const PATTERN_BYTES: usize = 2048;
const REPETITIONS: usize = 500_000;
const PATHS: usize = 100_000;
const LONGEST_PATH: usize = 100;
/// The engine writes out no more repetitions than this for one bound.
const LARGEST_BOUND: u64 = 2000;

#[derive(Default)]
struct Size {
    optional_properties: usize,
    enum_values: usize,
    longest_pattern: usize,
    repetitions: usize,
    paths: usize,
}

/// Properties and values are counted over all the schemas, since `allOf` and `anyOf` can join any.
pub fn check<'a>(schemas: impl IntoIterator<Item = &'a Value>) -> Result<()> {
    let mut size = Size::default();
    schemas.into_iter().for_each(|schema| size.add(schema, schema));
    if size.paths > PATHS {
        return Err(ErrorKind::InvalidRequest.because(
            "the JSON schema cannot be enforced: `$ref`, `allOf`, `anyOf` and `oneOf` lead in a \
             circle, or along too many paths",
        ));
    }
    for (count, limit, what) in [
        (size.optional_properties, OPTIONAL_PROPERTIES, "properties that are not `required`"),
        (size.enum_values, ENUM_VALUES, "`enum` values"),
        (size.longest_pattern, PATTERN_BYTES, "bytes in one `pattern`"),
        (size.repetitions, REPETITIONS, "repetitions, in bounds such as `maxLength`,"),
    ] {
        if count > limit {
            return Err(ErrorKind::InvalidRequest.because(format!(
                "the JSON schema is too large to enforce: {count} {what} are over the limit of {limit}"
            )));
        }
    }
    Ok(())
}

impl Size {
    /// Counts the steps to each schema that describes the same value as `part`.
    fn follow(&mut self, root: &Value, part: &Value, depth: usize) {
        let reference = part["$ref"].as_str().unwrap_or_default();
        let lists = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|it| part[it].as_array());
        for next in target(root, reference).into_iter().chain(lists.flatten()) {
            self.paths += if depth < LONGEST_PATH { 1 + reference.len() / 64 } else { PATHS };
            if self.paths > PATHS {
                return;
            }
            self.follow(root, next, depth + 1);
        }
    }

    fn add(&mut self, root: &Value, part: &Value) {
        let list = |keyword: &str| part[keyword].as_array().map_or(&[][..], Vec::as_slice);
        match part {
            Value::Array(items) => items.iter().for_each(|item| self.add(root, item)),
            Value::Object(keywords) => {
                let required: HashSet<_> =
                    list("required").iter().flat_map(Value::as_str).collect();
                let names = part["properties"].as_object().into_iter().flat_map(|all| all.keys());
                self.optional_properties +=
                    names.filter(|name| !required.contains(name.as_str())).count();
                self.enum_values += list("enum").len();
                let pattern = part["pattern"].as_str().unwrap_or_default();
                self.longest_pattern = self.longest_pattern.max(pattern.len());
                let bounds = ["minLength", "maxLength", "minItems", "maxItems"];
                let bounds = bounds.into_iter().flat_map(|bound| part[bound].as_u64());
                let counts = pattern.split(['{', ',', '}']).flat_map(str::parse);
                self.repetitions +=
                    bounds.chain(counts).map(|it| it.min(LARGEST_BOUND) as usize).sum::<usize>();
                self.follow(root, part, 0);
                keywords.values().for_each(|value| self.add(root, value));
            }
            _ => {}
        }
    }
}

/// As the engine reads a reference: without escapes, and with anything around an index.
fn target<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    reference.strip_prefix("#/")?.split('/').try_fold(root, |part, name| {
        let index = || name.split(|c: char| !c.is_ascii_digit()).find_map(|it| it.parse().ok());
        part.get(name).or_else(|| part.get::<usize>(index()?))
    })
}
