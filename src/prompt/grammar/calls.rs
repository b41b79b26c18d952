//! Fills a format's form for calls with the tools of one request.

use super::{Lark, NOTHING, SPACE, literal, one_of, regex};
use crate::domain::{CallSyntax, Error, Part, Result};
use crate::prompt::schema::Schema;

pub struct Callee {
    pub name: String,
    pub schema: Schema,
}

#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub syntax: &'a CallSyntax,
    pub callees: &'a [Callee],
    pub allows_several: bool,
}

/// What the placeholders in a form stand for.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    calls: Calls<'a>,
    /// Present inside a `Part::Call`.
    callee: Option<&'a Callee>,
}

impl Lark {
    pub fn calls(&mut self, calls: Calls<'_>) -> Result<String> {
        let mut form = &calls.syntax.calls[..];
        while let [before @ .., Part::Space] = form {
            form = before;
        }
        let expression = self.form(form, Some(Scope { calls, callee: None }))?;
        // A line break after a call must not commit the model to another.
        Ok(if calls.allows_several { format!("{expression} {SPACE}") } else { expression })
    }

    pub(super) fn form(&mut self, form: &[Part], scope: Option<Scope<'_>>) -> Result<String> {
        let parts = form.iter().map(|part| self.part(part, scope)).collect::<Result<Vec<_>>>()?;
        Ok(if parts.is_empty() { NOTHING.into() } else { parts.join(" ") })
    }

    fn part(&mut self, part: &Part, scope: Option<Scope<'_>>) -> Result<String> {
        let callee = scope.and_then(|scope| scope.callee);
        match (part, scope) {
            (Part::Text(text), _) => Ok(literal(
                &text.replace(CallSyntax::NAME, callee.map_or("", |callee| &callee.name)),
            )),
            (Part::Space, _) => Ok(SPACE.into()),
            (Part::Pattern(pattern), _) => Ok(regex(pattern)),
            (Part::OneOf(forms), _) => Ok(one_of(
                &forms.iter().map(|form| self.form(form, scope)).collect::<Result<Vec<_>>>()?,
            )),
            (Part::Further(form), Some(Scope { calls, .. })) if calls.allows_several => {
                Ok(format!("({})*", self.form(form, scope)?))
            }
            (Part::Further(_), _) => Ok(NOTHING.into()),
            (Part::Call(form), Some(Scope { calls, .. })) => {
                let each = calls
                    .callees
                    .iter()
                    .map(|callee| self.form(form, Some(Scope { calls, callee: Some(callee) })));
                let body = each.collect::<Result<Vec<_>>>()?.join(" | ");
                self.rule(body)
            }
            (Part::Arguments, Some(Scope { calls, callee: Some(callee) })) => {
                self.arguments_of(calls, callee)
            }
            (Part::Call(_) | Part::Arguments, _) => Err(Error::internal()),
        }
    }

    /// A form may have a call in several places, and its arguments are written once for all.
    fn arguments_of(&mut self, calls: Calls<'_>, callee: &Callee) -> Result<String> {
        let key = format!("arguments {}", callee.name);
        if !self.names.contains_key(&key) {
            let body = self.arguments(&calls.syntax.arguments, &callee.schema);
            let name =
                self.rule(body.map_err(|error| crate::prompt::tools::about(&callee.name, error))?)?;
            self.names.insert(key.clone(), name);
        }
        Ok(self.names[&key].clone())
    }
}
