//! Values in Gemma's notation, which is JSON with bare keys and a token of its own for a quote.

use std::collections::HashMap;

use serde_json::Value;

use super::members::{Key, or_anything};
use super::{Lark, SPACE, literal, one_of};
use crate::domain::Result;
use crate::prompt::schema::{Schema, Types, has_only, list, other_keyword, unenforceable};

const QUOTE: &str = "<|\"|>";
/// The library writes a rule for each of an array's counted items.
const MAX_COUNT: u64 = 100_000;

/// What an array or an object may have. The library enforces the others only in JSON.
const SUPPORTED: [&str; 16] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// Gives each part of a schema a rule, so that a part can hold itself.
struct Values<'a> {
    schema: &'a Schema,
    names: HashMap<*const Value, String>,
    undefined: Vec<(String, &'a Value)>,
}

impl Lark {
    pub(super) fn gemma(&mut self, schema: &Schema) -> Result<String> {
        let mut values = Values { schema, names: HashMap::new(), undefined: Vec::new() };
        let root = values.name(self, schema.root());
        while let Some((name, part)) = values.undefined.pop() {
            let body = values.body(self, part)?;
            self.define(&name, &body)?;
        }
        Ok(root)
    }
}

impl<'a> Values<'a> {
    fn name(&mut self, lark: &mut Lark, part: &'a Value) -> String {
        let part = self.schema.resolve(part);
        let name = self.names.entry(part).or_insert_with(|| {
            let name = lark.new_name("value");
            self.undefined.push((name.clone(), part));
            name
        });
        name.clone()
    }

    fn body(&mut self, lark: &mut Lark, part: &'a Value) -> Result<String> {
        let schema = self.schema;
        let types = schema.typing().of(part);
        if types == Types::NONE {
            return Err(unenforceable("no value fits a part of it"));
        }
        let containers = Types::ARRAY | Types::OBJECT;
        if types & containers != Types::NONE {
            if let ([only], true) = (list(part, "allOf"), has_only(part, &["allOf"])) {
                return Ok(self.name(lark, only));
            }
            if part.get("anyOf").is_some() && has_only(part, &["anyOf"]) {
                let possible =
                    list(part, "anyOf").iter().filter(|it| schema.typing().of(it) != Types::NONE);
                return Ok(one_of(&Vec::from_iter(possible.map(|choice| self.name(lark, choice)))));
            }
            if let Some(keyword) = other_keyword(part, &SUPPORTED) {
                return Err(unenforceable(format_args!(
                    "in this model's format `{keyword}` is not supported for arrays and objects"
                )));
            }
        }
        let mut choices = Vec::new();
        if let Some(text) = lark.text(schema, part)? {
            choices.push(format!("{} {}", literal(QUOTE), lark.closed(&text, QUOTE)?));
        }
        let scalars = types.without(Types::STRING | containers);
        if scalars != Types::NONE {
            choices.push(lark.json_of_types(schema, part, scalars)?);
        }
        if types.has(Types::ARRAY) {
            choices.push(self.array(lark, part)?);
        }
        if types.has(Types::OBJECT) {
            choices.push(self.object(lark, part)?);
        }
        Ok(one_of(&choices))
    }

    fn object(&mut self, lark: &mut Lark, object: &'a Value) -> Result<String> {
        let members = lark.members(self.schema, object, &comma(), |lark, key, value| {
            let key = match key {
                Key::Listed(name) if name.is_empty() || name.contains([':', '}']) => {
                    return Ok(None);
                }
                Key::Listed(name) => literal(name),
                Key::Other(name) => name.to_owned(),
            };
            Ok(Some(format!(r#"{key} ":" {SPACE} {}"#, self.name(lark, value))))
        })?;
        Ok(format!(r#""{{" {members} "}}""#))
    }

    fn array(&mut self, lark: &mut Lark, array: &'a Value) -> Result<String> {
        let is_possible = |part: &&'a Value| self.schema.typing().of(part) != Types::NONE;
        let listed = list(array, "prefixItems");
        let firsts = Vec::from_iter(listed.iter().take_while(is_possible));
        let others = Some(or_anything(&array["items"]))
            .filter(is_possible)
            .filter(|_| firsts.len() == listed.len());
        let least = array["minItems"].as_u64().unwrap_or(0);
        let mut most = array["maxItems"].as_u64().map(|most| most.min(MAX_COUNT));
        if others.is_none() {
            most = Some(most.unwrap_or(MAX_COUNT).min(firsts.len() as u64));
        }
        if least > most.unwrap_or(MAX_COUNT) {
            return Err(unenforceable("no array can have as many items as `minItems` asks for"));
        }
        // The first item is spelled out in any case, since it has no comma before it.
        let mut spelled = if firsts.is_empty() { Vec::from_iter(others) } else { firsts };
        spelled.truncate(most.unwrap_or(MAX_COUNT) as usize);
        let count = spelled.len() as u64;
        let mut rest = match others.filter(|_| most != Some(count)) {
            Some(item) => {
                let most = most.map(|most| (most - count).to_string()).unwrap_or_default();
                format!(
                    "({} {}){{{},{most}}}",
                    comma(),
                    self.name(lark, item),
                    least.saturating_sub(count)
                )
            }
            None => String::new(),
        };
        for (index, item) in spelled.into_iter().enumerate().rev() {
            let separator = if index > 0 { comma() } else { String::new() };
            let optional = if index as u64 >= least { "?" } else { "" };
            let body = format!("({separator} {} {rest}){optional}", self.name(lark, item));
            rest = lark.rule(body)?;
        }
        Ok(format!(r#""[" {rest} "]""#))
    }
}

fn comma() -> String {
    format!(r#""," {SPACE}"#)
}
