//! Rewrites a schema's regular expressions into the few constructs that the engine's grammars
//! take. The result matches the string as JSON spells it, with quotes and backslashes escaped.

use std::fmt::Write;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};
use serde_json::Value;

/// The characters that JSON escapes with a letter. Other control characters are never written.
const ESCAPES: [(char, char); 5] =
    [('"', '"'), ('\\', '\\'), ('\n', 'n'), ('\r', 'r'), ('\t', 't')];

/// A pattern may grow a hundredfold, so only this many bytes of them are rewritten for one grammar.
const MAX_REWRITTEN_BYTES: usize = 32 << 10;

/// A pattern that is not rewritten stays, for the engine to take or refuse. `spent` counts bytes
/// of patterns.
pub fn simplify_patterns(schema: &mut Value, spent: &mut usize) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|it| simplify_patterns(it, spent)),
        Value::Object(keywords) => {
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("const" | "enum", _) => {}
                    ("pattern", Value::String(pattern)) => {
                        *spent += pattern.len();
                        if *spent <= MAX_REWRITTEN_BYTES {
                            *pattern = simplify(pattern).unwrap_or(pattern.clone())
                        }
                    }
                    ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(|it| simplify_patterns(it, spent))
                    }
                    (_, value) => simplify_patterns(value, spent),
                }
            }
        }
        _ => {}
    }
}

fn simplify(pattern: &str) -> Option<String> {
    let parsed = regex_syntax::parse(&from_ecmascript(pattern)).ok()?;
    // Without an anchor, a pattern may match anywhere in the string.
    let any = character(&ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]))? + "*";
    let beyond = |anchor| if parsed.properties().look_set().contains(anchor) { "" } else { &any };
    Some(format!("^{}({}){}$", beyond(Look::Start), spell(&parsed, true, true)?, beyond(Look::End)))
}

/// In a schema's dialect the shorthand classes are ASCII, and classes neither nest nor intersect.
fn from_ecmascript(pattern: &str) -> String {
    let (mut out, mut in_class, mut chars) = (String::new(), false, pattern.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next() {
                Some(class @ ('d' | 'D' | 'w' | 'W' | 's' | 'S')) => {
                    let name = match class.to_ascii_lowercase() {
                        'd' => "digit",
                        'w' => "word",
                        _ => "space",
                    };
                    let not = if class.is_uppercase() { "^" } else { "" };
                    write!(out, "[[:{not}{name}:]]").expect("writing to a string");
                }
                next => out.extend([c].into_iter().chain(next)),
            },
            '[' | '&' | '~' if in_class => out.extend(['\\', c]),
            _ => {
                in_class = c == '[' || in_class && c != ']';
                out.push(c);
            }
        }
    }
    out
}

/// `first` and `last` say whether nothing can come before or after it, so that an anchor holds.
fn spell(part: &Hir, first: bool, last: bool) -> Option<String> {
    Some(match part.kind() {
        HirKind::Empty => String::new(),
        HirKind::Look(Look::Start) if first => String::new(),
        HirKind::Look(Look::End) if last => String::new(),
        HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => return None,
        HirKind::Class(Class::Unicode(class)) => character(class)?,
        HirKind::Literal(literal) => {
            let one = |c| character(&ClassUnicode::new([ClassUnicodeRange::new(c, c)]));
            str::from_utf8(&literal.0).ok()?.chars().map(one).collect::<Option<_>>()?
        }
        HirKind::Capture(group) => spell(&group.sub, first, last)?,
        HirKind::Repetition(repeat) => {
            let once = repeat.max == Some(1);
            let count = match (repeat.min, repeat.max) {
                (0, Some(1)) => "?".to_owned(),
                (0, None) => "*".to_owned(),
                (least, None) => format!("{{{least},}}"),
                (least, Some(most)) => format!("{{{least},{most}}}"),
            };
            let inner = spell(&repeat.sub, first && once, last && once)?;
            let is_one_class = inner.starts_with('[') && inner.find(']') == Some(inner.len() - 1);
            if is_one_class { inner + &count } else { format!("({inner}){count}") }
        }
        HirKind::Concat(parts) => {
            let each = |(at, part)| spell(part, first && at == 0, last && at + 1 == parts.len());
            parts.iter().enumerate().map(each).collect::<Option<_>>()?
        }
        HirKind::Alternation(parts) => {
            let each = parts.iter().map(|part| spell(part, first, last));
            format!("({})", each.collect::<Option<Vec<_>>>()?.join("|"))
        }
    })
}

/// One character of `class`, inside a JSON string.
fn character(class: &ClassUnicode) -> Option<String> {
    let has = |c| class.iter().any(|range| (range.start()..=range.end()).contains(&c));
    let escaped: String = ESCAPES.iter().filter(|it| has(it.0)).map(|it| code(it.1)).collect();
    let mut plain = class.clone();
    let unprintable = [('\0', '\x1F'), ('"', '"'), ('\\', '\\')];
    plain.difference(&ClassUnicode::new(unprintable.map(|(a, b)| ClassUnicodeRange::new(a, b))));
    let plain: String = plain.iter().map(|it| code(it.start()) + "-" + &code(it.end())).collect();
    match (plain.is_empty(), escaped.is_empty()) {
        (true, true) => None,
        (false, true) => Some(format!("[{plain}]")),
        (true, false) => Some(format!(r"[\x5C][{escaped}]")),
        (false, false) => Some(format!(r"([{plain}]|[\x5C][{escaped}])")),
    }
}

/// A character as the engine's notation can always take it.
pub fn code(c: char) -> String {
    format!("\\U{:08X}", u32::from(c))
}
