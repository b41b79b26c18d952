//! Keeps a caller's text from becoming control tokens.
//!
//! Before a chat is rendered, an escape is put inside each spelling of a control token, so that
//! neither the template nor the tokenizer recognises it. It is then taken out of the tokens.

use std::borrow::Cow;
use std::collections::HashMap;

use aho_corasick::AhoCorasick;
use serde_json::Value;

use crate::domain::{Chat, Role, Token, TokenKind, Vocabulary};

/// Unicode reserves it for a program's own use. Where a caller's text has one, it is doubled.
pub const ESCAPE: char = '\u{FDD0}';

/// The default escapes nothing.
#[derive(Default)]
pub struct Escaper {
    /// The spellings of control tokens, and for each whether replies show it.
    controls: Option<(AhoCorasick, Vec<bool>)>,
}

impl Escaper {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let control = |token| {
            let (kind, spelling) = (vocabulary.kind(token), vocabulary.spelling(token));
            let spelling = str::from_utf8(spelling).ok().filter(|it| it.chars().count() > 1)?;
            (kind != TokenKind::Text).then_some((spelling, kind == TokenKind::Marker))
        };
        let (spellings, shown): (Vec<_>, _) =
            (0..vocabulary.size() as Token).flat_map(control).unzip();
        let finder = AhoCorasick::new(spellings).expect("a vocabulary is far below the limits");
        Self { controls: Some((finder, shown)) }
    }

    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.escape_unless_shown(text, false)
    }

    /// A reply keeps its markers if `replies_as_sampled`, since the model wrote them as tokens.
    pub(super) fn escape_chat(&self, chat: &mut Chat, replies_as_sampled: bool) {
        for message in &mut chat.messages {
            let keeps_markers = replies_as_sampled && message.role == Role::Assistant;
            let calls = message.tool_calls.iter_mut();
            let calls = calls.flat_map(|call| [&mut call.id, &mut call.name, &mut call.arguments]);
            let fields = [&mut message.name, &mut message.reasoning, &mut message.tool_call_id];
            for text in fields.into_iter().flatten().chain(calls).chain([&mut message.content]) {
                self.replace(text, keeps_markers);
            }
        }
        let settings = chat.tools.iter_mut().chain(chat.template_arguments.values_mut());
        settings.for_each(|value| self.escape_json(value));
    }

    fn escape_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.replace(text, false),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape_json(item)),
            Value::Object(fields) => {
                for (mut name, mut field) in std::mem::take(fields) {
                    self.replace(&mut name, false);
                    self.escape_json(&mut field);
                    fields.insert(name, field);
                }
            }
            _ => {}
        }
    }

    fn replace(&self, text: &mut String, keeps_markers: bool) {
        if let Cow::Owned(escaped) = self.escape_unless_shown(text, keeps_markers) {
            *text = escaped;
        }
    }

    fn escape_unless_shown<'a>(&self, text: &'a str, keeps_markers: bool) -> Cow<'a, str> {
        let Some((finder, shown)) = &self.controls else { return text.into() };
        let found = finder.find_overlapping_iter(text);
        let found = found.filter(|it| !(keeps_markers && shown[it.pattern().as_usize()]));
        let own = text.match_indices(ESCAPE).map(|(at, _)| at);
        let mut places =
            Vec::from_iter(found.map(|it| text.ceil_char_boundary(it.start() + 1)).chain(own));
        if places.is_empty() {
            return text.into();
        }
        places.sort_unstable();
        places.dedup();
        let (mut escaped, mut start) = (String::new(), 0);
        for place in places {
            escaped += &text[std::mem::replace(&mut start, place)..place];
            escaped.push(ESCAPE);
        }
        (escaped + &text[start..]).into()
    }

    pub fn has_escapes(text: &str) -> bool {
        text.contains(ESCAPE)
    }

    /// Takes the escapes out of a rendered chat's tokens.
    pub fn unescape(&self, tokens: Vec<Token>, vocabulary: &Vocabulary) -> Vec<Token> {
        if self.controls.is_none() {
            return tokens;
        }
        let (spelt, escape) = (vocabulary.spell(&tokens), ESCAPE.to_string());
        let (mut is_dropped, mut at) = (vec![false; spelt.len()], 0);
        while at < spelt.len() {
            if spelt[at..].starts_with(escape.as_bytes()) {
                is_dropped[at..at + escape.len()].fill(true);
                // This passes over the second of a pair.
                at += escape.len();
            }
            at += 1;
        }
        let (mut kept, mut is_dropped) = (Vec::with_capacity(tokens.len()), &is_dropped[..]);
        let mut respelt = HashMap::new();
        for token in tokens {
            let spelling = vocabulary.spelling(token);
            let dropped = is_dropped.split_off(..spelling.len()).unwrap_or_default();
            if !dropped.contains(&true) {
                kept.push(token);
                continue;
            }
            let rest = spelling.iter().zip(dropped).filter(|it| !it.1).map(|it| *it.0);
            let rest = respelt.entry(Vec::from_iter(rest));
            kept.extend(
                &*rest.or_insert_with_key(|rest| {
                    vocabulary.tokens_spelling(rest).unwrap_or_default()
                }),
            );
        }
        kept
    }
}
