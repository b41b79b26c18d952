//! A call's arguments, as JSON or in tags.

use serde_json::{Value, json};

use super::members::{Key, obstacle};
use super::{Lark, SPACE, literal, one_of};
use crate::domain::{Arguments, CallSyntax, Part, Result, Strings, Tag, Tags};
use crate::prompt::schema::{Schema, Types, has_only, list, properties, unenforceable};

/// Zod bounds every integer so. A larger one is not read as a number where it may be text.
const SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;

impl Lark {
    pub(super) fn arguments(&mut self, syntax: &Arguments, schema: &Schema) -> Result<String> {
        let object = schema.root();
        match (syntax, obstacle(object)) {
            (Arguments::Gemma, _) => self.gemma(schema),
            (Arguments::Json, None) if properties(object).next().is_some() => {
                self.json_members(schema)
            }
            (Arguments::Json, _) => self.json(schema, object),
            (Arguments::Tagged(tags), None) => {
                let between = self.form(&tags.between, None)?;
                self.is_python = tags.strings == Strings::Quoted;
                let members = self.members(schema, object, &between, |lark, key, value| {
                    lark.tagged(tags, key, schema, value)
                });
                self.is_python = false;
                members
            }
            (Arguments::Tagged(tags), Some(_)) if tags.takes_json => {
                Ok(format!("{} {}", self.json(schema, object)?, literal("\n")))
            }
            (Arguments::Tagged(_), Some(keyword)) => Err(unenforceable(format_args!(
                "in this model's format `{keyword}` is supported only inside a parameter"
            ))),
        }
    }

    fn json_members(&mut self, schema: &Schema) -> Result<String> {
        let between = format!(r#""," {SPACE}"#);
        let members = self.members(schema, schema.root(), &between, |lark, key, value| {
            let key = match key {
                Key::Listed(name) => literal(&json!(name).to_string()),
                Key::Other(name) => lark.terminal(format!(r#""\"" {name} "\"""#))?,
            };
            Ok(Some(format!(r#"{key} ":" {SPACE} {}"#, lark.json(schema, value)?)))
        })?;
        Ok(format!(r#""{{" {SPACE} {members} {SPACE} "}}""#))
    }

    fn tagged(
        &mut self,
        tags: &Tags,
        key: Key<'_>,
        schema: &Schema,
        value: &Value,
    ) -> Result<Option<String>> {
        let (Some((text_open, text_close)), Some((data_open, data_close))) =
            (self.tag(&tags.text, &key)?, self.tag(&tags.data, &key)?)
        else {
            return Ok(None);
        };
        let types = schema.typing().of(value);
        let mut choices = Vec::new();
        if let Some(text) = self.text(schema, value)? {
            let text = match tags.strings {
                Strings::Bare => {
                    let text = self.unmistakable(text, types, schema, value)?;
                    self.closed(&text, &text_close)?
                }
                Strings::Declared => self.closed(&text, &text_close)?,
                Strings::Quoted => {
                    format!("{} {}", self.quoted(&text, schema, value)?, literal(&text_close))
                }
            };
            choices.push(format!("{text_open} {text}"));
        }
        let is_any_text = tags.strings == Strings::Bare && *value == json!({});
        if types != Types::STRING && !is_any_text {
            let may_be_text = tags.strings == Strings::Bare && types.has(Types::STRING);
            let safe =
                json!({"allOf": [value, {"minimum": -SAFE_INTEGER, "maximum": SAFE_INTEGER}]});
            let data = if may_be_text && types.has(Types::INTEGER) { &safe } else { value };
            let mut spellings =
                vec![self.json_of_types(schema, data, types.without(Types::STRING))?];
            // Templates print these as Python does, and models follow them.
            if types.has(Types::BOOLEAN) && !has_constants(schema, value) {
                spellings.extend(["True", "False"].map(literal));
            }
            if types.has(Types::NULL) {
                spellings.push(literal("None"));
            }
            choices.push(format!("{data_open} {} {}", one_of(&spellings), literal(&data_close)));
        }
        Ok(Some(one_of(&choices)))
    }

    /// An expression for the tag's opening, and the text that closes it.
    fn tag(&mut self, tag: &Tag, key: &Key<'_>) -> Result<Option<(String, String)>> {
        let mut open = Vec::new();
        for part in &tag.open {
            open.push(match (part, key) {
                (Part::Text(text), Key::Listed(name)) => {
                    literal(&text.replace(CallSyntax::KEY, name))
                }
                (Part::Text(text), Key::Other(name)) => {
                    let pieces = Vec::from_iter(text.split(CallSyntax::KEY).map(literal));
                    self.terminal(pieces.join(&format!(" {name} ")))?
                }
                _ => self.form(std::slice::from_ref(part), None)?,
            });
        }
        let close = match key {
            Key::Listed(name) => tag.close.replace(CallSyntax::KEY, name),
            Key::Other(_) if tag.close.contains(CallSyntax::KEY) => return Ok(None),
            Key::Other(_) => tag.close.clone(),
        };
        Ok(Some((open.join(" "), close)))
    }

    /// The values of `part` that have one of these types.
    pub(super) fn json_of_types(
        &mut self,
        schema: &Schema,
        part: &Value,
        types: Types,
    ) -> Result<String> {
        if types == schema.typing().of(part) {
            return self.json(schema, part);
        }
        self.json(schema, &json!({"allOf": [part, {"type": types.names()}]}))
    }

    /// A string in either of Python's quotes.
    fn quoted(&mut self, text: &str, schema: &Schema, value: &Value) -> Result<String> {
        let inner = match text {
            super::strings::ANY_TEXT => {
                r#"/([^'\\\x00-\x1F]|\\['"\\nrt]|\\u[0-9a-cA-C][0-9a-fA-F]{3})*/"#.to_owned()
            }
            _ => format!(r"({text} & /[^'\\\x00-\x1F]*/)"),
        };
        let single = self.terminal(format!(r#""'" {inner} "'""#))?;
        Ok(one_of(&[single, self.json_of_types(schema, value, Types::STRING)?]))
    }

    /// `text`, less what the parser would read as a value of another type that may not fit.
    fn unmistakable(
        &mut self,
        text: String,
        types: Types,
        schema: &Schema,
        value: &Value,
    ) -> Result<String> {
        if *value == json!({}) {
            return Ok(text);
        }
        let is_bound = |part: &Value| {
            let bounds =
                ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
            bounds
                .iter()
                .filter_map(|bound| part[bound].as_f64())
                .any(|bound| bound.abs() < SAFE_INTEGER)
        };
        let has_constant =
            |part: &Value| list(part, "enum").iter().any(|it| !it.is_string() && !it.is_null());
        let is_listed =
            has_only(schema.resolve(value), &["type", "enum"]) && has_constants(schema, value);
        let is_picky =
            !is_listed && any_branch(schema, value, &|part| is_bound(part) || has_constant(part));
        let mistakable = [
            (types.has(Types::ARRAY), r"/\s*\[(?s:.*)/"),
            (types.has(Types::OBJECT), r"/\s*\{(?s:.*)/"),
            (types.has(Types::INTEGER) && is_picky, r"/\s*[-0-9](?s:.*)/"),
            (types.has(Types::BOOLEAN) && is_picky, r"/\s*([tT]rue|[fF]alse)\s*/"),
        ];
        let excluded = mistakable.iter().filter(|(applies, _)| *applies);
        match String::from_iter(excluded.map(|(_, pattern)| format!(" & ~{pattern}"))) {
            none if none.is_empty() => Ok(text),
            excluded => self.terminal(text + &excluded),
        }
    }
}

fn has_constants(schema: &Schema, part: &Value) -> bool {
    any_branch(schema, part, &|branch| branch.get("enum").is_some())
}

/// Whether it holds for `part`, or for a schema that describes the same value.
fn any_branch(schema: &Schema, part: &Value, holds: &dyn Fn(&Value) -> bool) -> bool {
    let listed = list(part, "anyOf").iter().chain(list(part, "allOf"));
    holds(part)
        || schema.target(part).into_iter().chain(listed).any(|next| any_branch(schema, next, holds))
}
