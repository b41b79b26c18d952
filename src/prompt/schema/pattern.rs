//! A schema's regular expressions, which are JavaScript's and match anywhere, as Rust's that match a
//! whole string.

use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

use super::unenforceable;
use crate::domain::Result;

const MAX_BYTES: usize = 8 << 10;

/// The look-aheads with which Zod begins an e-mail address and Pydantic a decimal, and patterns that
/// say the same.
const LOOK_AHEADS: [(&str, &str); 3] = [
    (r"(?!\.)", r"^$|^[^.]"),
    (r"(?!.*\.\.)", r"^[^.]*(?:\.[^.]+)*\.?$"),
    (r"(?!^[-+.]*$)", r"[^-+.]"),
];

/// Patterns that a string matches all of only if it matches `given`.
pub fn conditions(given: &str) -> Result<Vec<String>> {
    let Some(mut rest) = given.strip_prefix('^') else { return Ok(vec![exact(given)?]) };
    let mut conditions = Vec::new();
    for (look_ahead, equivalent) in LOOK_AHEADS {
        if let Some(after) = rest.strip_prefix(look_ahead) {
            conditions.push(exact(equivalent)?);
            rest = after;
        }
    }
    conditions.push(exact(&format!("^{rest}"))?);
    Ok(conditions)
}

/// `^(?:...)$`, with no anchor inside.
pub fn exact(given: &str) -> Result<String> {
    if given.len() > MAX_BYTES {
        return Err(unenforceable(format_args!(
            "a `pattern` is over the limit of {MAX_BYTES} bytes"
        )));
    }
    let parsed = regex_syntax::parse(&from_javascript(given)).ok();
    let whole = parsed.map(|parsed| reach(reach(parsed, Look::Start), Look::End));
    match whole.filter(|whole| whole.properties().look_set().is_empty()) {
        Some(whole) => Ok(format!("^(?:{whole})$")),
        None => Err(unenforceable(format_args!(
            "the `pattern` {given:.80?} is not valid, or has a look-around, a back-reference or \\b"
        ))),
    }
}

/// What is between the anchors of a pattern from `exact`.
pub fn unanchored(exact: &str) -> &str {
    exact.strip_prefix('^').and_then(|rest| rest.strip_suffix('$')).unwrap_or(exact)
}

/// In JavaScript `\d` and `\w` are ASCII, `.` matches no line break of any kind, and classes neither
/// nest nor intersect.
fn from_javascript(pattern: &str) -> String {
    let mut out = String::new();
    let mut in_class = false;
    let mut chars = pattern.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next() {
                Some('d') => out += "[0-9]",
                Some('D') => out += "[^0-9]",
                Some('w') => out += "[0-9A-Za-z_]",
                Some('W') => out += "[^0-9A-Za-z_]",
                // Dialects disagree about the rarer spaces, so those match neither.
                Some('s') if !in_class => out += r"[ \t\n\r]",
                Some('s') => out += r"[\s]",
                Some('S') => out += r"[^\s\x1C-\x1F\x{FEFF}]",
                Some(plain @ ('<' | '>')) => out.push(plain),
                next => out.extend([c].into_iter().chain(next)),
            },
            '.' if !in_class => out += r"[^\n\r\x{2028}\x{2029}]",
            '[' | '&' | '~' if in_class => out.extend(['\\', c]),
            _ => {
                in_class = c == '[' || in_class && c != ']';
                out.push(c);
            }
        }
    }
    out
}

/// Makes `part` match all the way to one end of the string: an anchor there goes, and any text
/// stands in for a missing one.
fn reach(part: Hir, end: Look) -> Hir {
    if !part.properties().look_set().contains(end) {
        let sub = Hir::dot(Dot::AnyChar).into();
        let any = Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub });
        return Hir::concat(if end == Look::Start { vec![any, part] } else { vec![part, any] });
    }
    match part.kind() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Capture(group) => reach(Hir::clone(&group.sub), end),
        HirKind::Alternation(choices) => {
            Hir::alternation(choices.iter().map(|choice| reach(choice.clone(), end)).collect())
        }
        HirKind::Concat(parts) => {
            let mut parts = parts.clone();
            let outermost = if end == Look::Start { 0 } else { parts.len() - 1 };
            parts[outermost] = reach(parts[outermost].clone(), end);
            Hir::concat(parts)
        }
        _ => part,
    }
}
