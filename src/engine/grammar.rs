//! Turns a constraint into one of the engine's grammars.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;

use llama_cpp_sys_2 as ffi;

use super::pattern::{code, simplify_patterns};
use super::stage::Stage;
use super::{Formats, Model, log};
use crate::domain::{Constraint, ErrorKind, Part, Result, Token, parse_json};

const RECENT_TOKENS: usize = 160;

/// Follows one reply, and masks the tokens that cannot continue it.
pub struct Grammar {
    stage: Stage,
    has_triggers: bool,
    /// The last tokens, enough to hold the start of any trigger.
    recent: VecDeque<Token>,
    /// The stage points into the model's vocabulary.
    _model: Arc<Model>,
}

impl Grammar {
    /// This can take seconds.
    pub fn new(
        model: Arc<Model>,
        formats: Option<&Formats>,
        constraint: &Constraint,
        after_reasoning: bool,
    ) -> Result<Self> {
        let refusal = |cause| {
            ErrorKind::InvalidRequest
                .because(format!("the JSON schema cannot be enforced: {cause}"))
        };
        let terminated =
            |text: &String| CString::new(&**text).map_err(|it| refusal(it.to_string()));
        let mut notation = Notation { formats, ..Notation::default() };
        let lead = if after_reasoning { &constraint.after_reasoning[..] } else { &[] };
        let (lead, form) = (notation.form(lead)?, notation.form(&constraint.form)?);
        let text = terminated(&format!("root ::= {lead} {form}\n{}", notation.rules))?;
        let triggers =
            constraint.triggers.iter().flat_map(|own| own.iter().chain(&notation.triggers));
        // The engine's matcher recurses for each character of a repeat, and blanks can be endless.
        let triggers =
            triggers.map(|it| it.replace(r"\s*", r"\s{0,64}").replace(r"\s+", r"\s{1,64}"));
        let triggers = triggers.map(|it| terminated(&it)).collect::<Result<Vec<_>>>()?;
        let mut patterns = Vec::from_iter(triggers.iter().map(|pattern| pattern.as_ptr()));
        // SAFETY: the strings outlive the call, which hands over a new sampler or none.
        let (stage, _) = log::hushed(|| unsafe {
            let (vocab, text, root) = (model.vocab, text.as_ptr(), c"root".as_ptr());
            Stage::own(match patterns.len() {
                0 => ffi::llama_rs_sampler_init_grammar(vocab, text, root),
                count => ffi::llama_rs_sampler_init_grammar_lazy_patterns(
                    vocab,
                    text,
                    root,
                    patterns.as_mut_ptr(),
                    count,
                    ptr::null(),
                    0,
                ),
            })
        })?;
        let stage = stage.ok_or_else(|| refusal(log::complaints()))?;
        Ok(Self {
            stage,
            has_triggers: !triggers.is_empty(),
            recent: VecDeque::new(),
            _model: model,
        })
    }

    pub fn allows(&self, token: Token) -> bool {
        self.stage.allows(token as i32)
    }

    /// A grammar that waits for a trigger allows any token, and refuses only here one that completes
    /// the trigger and goes on wrongly. It is then as it was before that token.
    pub fn accept(&mut self, token: Token) -> bool {
        if !self.stage.accept(token as i32) {
            self.stage.reset();
            let replayed = self.recent.iter().take_while(|&&it| self.stage.accept(it as i32));
            replayed.for_each(drop);
            return false;
        }
        if !self.has_triggers {
            return true;
        }
        self.recent.drain(..(self.recent.len() + 1).saturating_sub(RECENT_TOKENS));
        self.recent.push_back(token);
        true
    }

    pub(super) fn stage(&self) -> &Stage {
        &self.stage
    }
}

/// Writes forms in the engine's notation, and collects the rules that they refer to.
#[derive(Default)]
struct Notation<'a> {
    formats: Option<&'a Formats>,
    rules: String,
    count: usize,
    /// The rule of each schema and marker so far, since many tools may have the same.
    known: HashMap<&'a Part, String>,
    triggers: Vec<String>,
    pattern_bytes: usize,
}

impl<'a> Notation<'a> {
    fn form(&mut self, parts: &'a [Part]) -> Result<String> {
        Ok(parts.iter().map(|part| self.part(part)).collect::<Result<Vec<_>>>()?.join(" "))
    }

    fn part(&mut self, part: &'a Part) -> Result<String> {
        Ok(match part {
            Part::Text(text) => literal(text),
            Part::Space => r"[ \n]{0,4}".to_owned(),
            Part::Json(_) | Part::Until(_) if self.known.contains_key(part) => {
                self.known[part].clone()
            }
            Part::Json(schema) => {
                let rules = schema_rules(&self.simplified(schema))?;
                self.remember(part, &rules)?
            }
            Part::Until(marker) => self.remember(part, &until_rules(marker))?,
            Part::OneOf(forms) => {
                let forms = forms.iter().map(|form| self.form(form));
                format!("({})", forms.collect::<Result<Vec<_>>>()?.join(" | "))
            }
            Part::Several { each, separator } => {
                let (each, separator) = (self.form(each)?, self.form(separator)?);
                format!("{each} ({separator} {each})*")
            }
            Part::Calls { tools, one_call } => {
                let found = self.formats.map(|it| it.calls(&self.simplified(tools), *one_call));
                let Some((rules, triggers)) = found.transpose()?.filter(|it| !it.0.is_empty())
                else {
                    return Err(ErrorKind::InvalidRequest.because(
                        "calls in this model's format cannot be constrained; send `tool_choice: \
                         \"auto\"`, without `strict` tools or a JSON format",
                    ));
                };
                self.triggers.extend(triggers);
                self.include(&rules)?
            }
        })
    }

    fn remember(&mut self, part: &'a Part, rules: &str) -> Result<String> {
        let root = self.include(rules)?;
        self.known.insert(part, root.clone());
        Ok(root)
    }

    fn simplified(&mut self, json: &str) -> String {
        let Ok(mut schema) = parse_json::<serde_json::Value>(json) else { return json.to_owned() };
        simplify_patterns(&mut schema, &mut self.pattern_bytes);
        schema.to_string()
    }

    /// Adds a whole grammar, and gives the name of its root.
    fn include(&mut self, rules: &str) -> Result<String> {
        self.count += 1;
        let scope = format!("part{}-", self.count);
        self.rules += &(scoped(rules, &scope)? + "\n");
        Ok(scope + "root")
    }
}

/// One rule for each count of the marker's characters that have matched so far.
fn until_rules(marker: &str) -> String {
    let codes = Vec::from_iter(marker.chars().map(code));
    let state =
        |matched| if matched < codes.len() { format!("seen{matched}") } else { String::new() };
    let rule = |(at, next): (usize, &String)| {
        let (first, again) = (&codes[0], state(1));
        let restart = if at > 0 { format!(" | [{first}] {again}") } else { String::new() };
        format!("seen{at} ::= [^{first}{next}] seen0{restart} | [{next}] {}\n", state(at + 1))
    };
    codes.iter().enumerate().map(rule).collect::<String>() + "root ::= seen0"
}

fn schema_rules(schema: &str) -> Result<String> {
    let refusal = || {
        ErrorKind::InvalidRequest.because(
            "the JSON schema cannot be enforced; check its types, that each $ref is local, \
             and that no pattern has a look-around, a back-reference, \\b or \\p",
        )
    };
    let schema = CString::new(schema).map_err(|_| refusal())?;
    let mut text = ptr::null_mut();
    // SAFETY: the schema is terminated and outlives the call.
    let (status, warned) = log::hushed(|| unsafe {
        ffi::llama_rs_json_schema_to_grammar(schema.as_ptr(), true, &mut text)
    })?;
    if status != ffi::LLAMA_RS_STATUS_OK {
        return Err(refusal());
    }

    // SAFETY: on success the engine hands over a terminated string, which is copied and then freed.
    let rules = unsafe {
        let rules = CStr::from_ptr(text).to_string_lossy().into_owned();
        ffi::llama_rs_string_free(text);
        rules
    };
    // A warning means that the rules leave part of the schema out.
    if warned { Err(refusal()) } else { Ok(rules) }
}

/// Prefixes every rule name, so that the rules of several schemas can stand together.
fn scoped(rules: &str, scope: &str) -> Result<String> {
    let mut out = String::new();
    let (mut closer, mut escaped, mut in_name) = (None, false, false);
    for (at, c) in rules.char_indices() {
        if closer.is_none() && c == '{' {
            check_repetition(&rules[at + 1..])?;
        }
        let is_name = closer.is_none() && (c.is_ascii_alphanumeric() || c == '-');
        if is_name && !in_name {
            out += scope;
        }
        in_name = is_name;
        closer = match (closer, c) {
            (None, '"') => Some('"'),
            (None, '[') => Some(']'),
            (None, '{') => Some('}'),
            (Some(end), _) if c == end && !escaped => None,
            (open, _) => open,
        };
        escaped = c == '\\' && !escaped;
        out.push(c);
    }
    Ok(out)
}

/// Given `{5,2}`, the engine's parser allocates for ever.
fn check_repetition(rest: &str) -> Result<()> {
    let bounds = rest.split('}').next().unwrap_or_default().split(',');
    match bounds.map(|bound| bound.trim().parse::<i128>().ok()).collect::<Vec<_>>()[..] {
        [Some(least), Some(most)] if least > most => Err(ErrorKind::InvalidRequest.because(
            "the JSON schema cannot be met: a minimum length or count is above its maximum",
        )),
        _ => Ok(()),
    }
}

fn literal(text: &str) -> String {
    format!("\"{}\"", String::from_iter(text.chars().map(code)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scoping_renames_rules_and_leaves_literals_classes_and_counts() {
        assert_eq!(
            scoped(r#"root ::= "a\"b" [c\]d]{1,2} my-rule "\\" x"#, "s-").unwrap(),
            r#"s-root ::= "a\"b" [c\]d]{1,2} s-my-rule "\\" s-x"#
        );
    }
}
