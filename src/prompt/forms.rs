//! The forms of tool calls in each dialect. Every form is one that the reply parser reads.

use super::dialect::{Body, Dialect, Syntax};
use super::reply::{END_PARAMETER, FUNCTION, PARAMETER};
use crate::domain::{Arguments, CallSyntax, Form, Part, Strings, Tag, Tags};

impl Dialect {
    /// One call, spelt as the template prints it.
    pub fn exact_call(&self, id: &str) -> CallSyntax {
        let (prefix, suffix) = self.frame(CallSyntax::NAME, id);
        let call = match self.syntax {
            Syntax::Llama => bare_call(&prefix, &suffix),
            _ => call(&prefix, &suffix),
        };
        self.syntax_of(vec![call])
    }

    /// Calls as a model may write them of its own accord.
    pub fn free_calls(&self, id: &str) -> CallSyntax {
        let open = self.syntax.open();
        let (prefix, suffix) = self.frame(CallSyntax::NAME, id);
        let inner = prefix[open.len()..].trim_start();
        let several = |first: Form, between: Form| {
            let further = Part::Further([between, first.clone()].concat());
            [first, vec![further]].concat()
        };
        self.syntax_of(match self.syntax.body() {
            _ if self.syntax == Syntax::Llama => vec![bare_call(&prefix, &suffix)],
            Body::List => {
                let object = call(inner.trim_start_matches('['), suffix.trim_end_matches(']'));
                let objects = several(vec![object], vec![Part::text(","), Part::Space]);
                [
                    vec![Part::text(open), Part::Space, Part::text("[")],
                    objects,
                    vec![Part::text("]")],
                ]
                .concat()
            }
            Body::Xml => {
                let marker = Part::optional(vec![Part::text(open), Part::Space]);
                several(vec![marker, call(inner, &suffix)], vec![Part::Space])
            }
            Body::Object | Body::Named => several(
                vec![Part::text(open), Part::Space, call(inner, &suffix)],
                vec![Part::Space],
            ),
        })
    }

    fn syntax_of(&self, calls: Form) -> CallSyntax {
        let name = CallSyntax::NAME;
        let open = self.syntax.open().to_owned();
        let (arguments, openers) = match self.syntax {
            Syntax::QwenXml => {
                (Arguments::Tagged(parameters().into()), vec![open, format!("{FUNCTION}{name}>")])
            }
            Syntax::Llama => {
                let named = format!(r#""name": "{name}""#);
                (Arguments::Json, vec![format!("{{{named}"), format!("{{{FUNCTION_TYPE}{named}")])
            }
            _ => (Arguments::Json, vec![open]),
        };
        CallSyntax { calls, arguments, openers }
    }
}

const FUNCTION_TYPE: &str = r#""type": "function", "#;

fn call(prefix: &str, suffix: &str) -> Part {
    Part::Call(vec![Part::text(prefix), Part::Arguments, Part::text(suffix)])
}

/// A call with no marker starts as a JSON answer does. The lexer can follow both only if they have
/// the same tokens.
fn bare_call(prefix: &str, suffix: &str) -> Part {
    let tokens = |text: &str| -> Form {
        let words = text.split_inclusive([':', ',']).flat_map(|word| {
            let word = word.trim_start();
            let (before, sign) = word.split_at(word.trim_end_matches([':', ',']).len());
            [Part::text(before), Part::text(sign), Part::optional(vec![Part::text(" ")])]
        });
        words.filter(|part| *part != Part::text("")).collect()
    };
    let opening = vec![Part::text("{"), Part::optional(tokens(FUNCTION_TYPE.trim_end()))];
    Part::Call(
        [opening, tokens(prefix[1..].trim()), vec![Part::Arguments, Part::text(suffix)]].concat(),
    )
}

fn parameters() -> Tags {
    let tag = Tag {
        open: vec![Part::Text(format!("{PARAMETER}{}>\n", CallSyntax::KEY))],
        close: format!("\n{END_PARAMETER}\n"),
    };
    Tags {
        text: tag.clone(),
        data: tag,
        between: Vec::new(),
        strings: Strings::Bare,
        takes_json: true,
    }
}
