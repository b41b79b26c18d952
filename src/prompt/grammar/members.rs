//! The members of an object, in whichever order the model writes them.

use std::collections::HashSet;

use serde_json::Value;

use super::{Lark, NOTHING, literal, one_of};
use crate::domain::Result;
use crate::prompt::schema::{Schema, Types, list, other_keyword, properties, unenforceable};

/// A rule's parameter has a bit for each of this many members.
const TRACKED: usize = 64;

/// A key that no format needs to escape.
const PLAIN_KEY: &str = r#"/[^\x00-\x20"'<>=:,(){}\[\]\\]+/"#;

static ANYTHING: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| serde_json::json!({}));

pub enum Key<'a> {
    Listed(&'a str),
    /// A terminal for any key that the schema does not list.
    Other(&'a str),
}

/// The keyword that keeps `object` from being a mere list of members, if one does.
pub fn obstacle(object: &Value) -> Option<&str> {
    other_keyword(object, &["type", "properties", "required", "additionalProperties"])
}

/// The schema for a keyword that allows anything by default.
pub fn or_anything(part: &Value) -> &Value {
    if part.is_null() { &ANYTHING } else { part }
}

impl Lark {
    /// Has each required member once, and each other listed one at most once. `spell` gives
    /// nothing for a key that its format cannot write.
    pub(super) fn members<'a>(
        &mut self,
        schema: &'a Schema,
        object: &'a Value,
        between: &str,
        mut spell: impl FnMut(&mut Self, Key<'_>, &'a Value) -> Result<Option<String>>,
    ) -> Result<String> {
        let others = or_anything(&object["additionalProperties"]);
        let required = Vec::from_iter(list(object, "required").iter().filter_map(Value::as_str));
        let listed = properties(object).map(|(name, _)| name.as_str());
        let mut keys = HashSet::new();
        let mut typing = schema.typing();
        let mut needed = Vec::new();
        let mut optional = Vec::new();
        for (index, key) in required.iter().copied().chain(listed).enumerate() {
            if !keys.insert(key) {
                continue;
            }
            let value = object["properties"].get(key).unwrap_or(others);
            let is_possible = typing.of(value) != Types::NONE;
            let member = if is_possible { spell(self, Key::Listed(key), value)? } else { None };
            match member {
                Some(member) if index < required.len() => needed.push(self.rule(member)?),
                Some(member) => optional.push(self.rule(member)?),
                None if index < required.len() => {
                    return Err(unenforceable(format_args!(
                        "no value fits the `required` property {key:.80?}"
                    )));
                }
                None => {}
            }
        }
        let mut unlisted = None;
        if typing.of(others) != Types::NONE {
            let mut taken = Vec::from_iter(keys.into_iter().map(literal));
            taken.sort();
            taken.push(NOTHING.into());
            let key = self.terminal(format!("{PLAIN_KEY} & ~{}", one_of(&taken)))?;
            unlisted = spell(self, Key::Other(&key), others)?;
        }
        self.any_order(needed, optional, unlisted, between)
    }

    /// Beyond the tracked members, required ones come last and in order, and optional ones may repeat.
    fn any_order(
        &mut self,
        mut needed: Vec<String>,
        mut optional: Vec<String>,
        unlisted: Option<String>,
        between: &str,
    ) -> Result<String> {
        let last = needed.split_off(needed.len().min(TRACKED));
        let mut repeatable = optional.split_off(optional.len().min(TRACKED - needed.len()));
        repeatable.extend(unlisted);
        if needed.is_empty() && optional.is_empty() {
            let any = one_of(&repeatable);
            return Ok(if repeatable.is_empty() {
                NOTHING.into()
            } else {
                format!("({any} ({between} {any})*)?")
            });
        }
        let rest = self.new_name("rest");
        let end = String::from_iter(last.iter().map(|member| format!(" {between} {member}")));
        let mut firsts = Vec::new();
        let mut nexts = Vec::new();
        if needed.is_empty() {
            firsts.push(NOTHING.to_owned());
            nexts.push(NOTHING.to_owned());
        } else {
            nexts.push(format!("{NOTHING} %if is_ones([0:{}])", needed.len()));
        }
        for (bit, member) in needed.iter().chain(&optional).enumerate() {
            firsts.push(format!("{member} {rest}::{:#x}", 1u64 << bit));
            nexts.push(format!("{between} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        if !repeatable.is_empty() {
            let any = self.rule(one_of(&repeatable))?;
            firsts.push(format!("{any} {rest}::0x0"));
            nexts.push(format!("{between} {any} {rest}::_"));
        }
        self.define(&format!("{rest}::_"), &nexts.join(" | "))?;
        Ok(self.rule(firsts.join(" | "))? + &end)
    }
}
