//! Turns a constraint into one of the engine's grammars.

use std::ffi::{CStr, CString};
use std::fmt::Write;
use std::ptr;
use std::sync::Arc;

use llama_cpp_sys_2 as ffi;

use super::stage::Stage;
use super::{Model, log};
use crate::domain::{Constraint, ErrorKind, Result};

/// Follows one reply, and masks the tokens that cannot continue it.
pub struct Grammar {
    stage: Stage,
    /// The stage points into the model's vocabulary.
    _model: Arc<Model>,
}

impl Grammar {
    /// This can take seconds.
    pub fn new(model: Arc<Model>, constraint: &Constraint) -> Result<Self> {
        let refusal = |cause| {
            ErrorKind::InvalidRequest
                .because(format!("the JSON schema cannot be enforced: {cause}"))
        };
        let text = CString::new(notation(constraint)?).map_err(|it| refusal(it.to_string()))?;
        // SAFETY: the strings outlive the call, which hands over a new sampler or none.
        let (stage, _) = log::hushed(|| unsafe {
            let root = c"root".as_ptr();
            Stage::own(ffi::llama_rs_sampler_init_grammar(model.vocab, text.as_ptr(), root))
        })?;
        Ok(Self { stage: stage.ok_or_else(|| refusal(log::complaints()))?, _model: model })
    }

    pub(super) fn stage(&self) -> &Stage {
        &self.stage
    }
}

fn notation(constraint: &Constraint) -> Result<String> {
    let mut rules = String::new();
    let mut forms = Vec::new();
    for (index, form) in constraint.forms.iter().enumerate() {
        let scope = format!("form{index}-");
        rules += &scoped(&schema_rules(&form.schema)?, &scope)?;
        forms.push(format!("{} {scope}root {}", literal(&form.prefix), literal(&form.suffix)));
    }
    let gap = if constraint.after.is_some() { r"[ \n]{0,4} " } else { "" };
    Ok(format!("root ::= {gap}({})\n{rules}", forms.join(" | ")))
}

fn schema_rules(schema: &str) -> Result<String> {
    let refusal = || {
        ErrorKind::InvalidRequest.because(
            "the JSON schema cannot be enforced; check its types, that each $ref is local, \
             and that each pattern is a plain regular expression between ^ and $",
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
    let mut out = String::from('"');
    for c in text.chars() {
        write!(out, "\\U{:08X}", u32::from(c)).expect("writing to a string");
    }
    out + "\""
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
