//! Bounds on the schemas that one reply must keep to. The engine builds their grammar in time that
//! grows with the cube of an object's optional properties, and with the square of an `enum`'s values
//! or of a pattern's length. It writes a rule for each repetition.

use std::collections::HashSet;

use serde_json::Value;

use crate::domain::{ErrorKind, Result};

const OPTIONAL_PROPERTIES: usize = 1000;
const ENUM_VALUES: usize = 10_000;
const PATTERN_BYTES: usize = 2048;
const REPETITIONS: usize = 500_000;
/// The engine writes out no more repetitions than this for one bound.
const LARGEST_BOUND: u64 = 2000;

#[derive(Default)]
struct Size {
    optional_properties: usize,
    enum_values: usize,
    longest_pattern: usize,
    repetitions: usize,
}

/// Properties and values are counted over all the schemas, since `allOf` and `anyOf` can join any.
pub fn check<'a>(schemas: impl IntoIterator<Item = &'a Value>) -> Result<()> {
    let mut size = Size::default();
    schemas.into_iter().for_each(|schema| size.add(schema));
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
    fn add(&mut self, part: &Value) {
        let list = |keyword: &str| part[keyword].as_array().map_or(&[][..], Vec::as_slice);
        match part {
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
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
                keywords.values().for_each(|value| self.add(value));
            }
            _ => {}
        }
    }
}
