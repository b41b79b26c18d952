//! Keeps a caller's text from becoming control tokens.
//!
//! Before a chat is rendered, an escape is put inside each spelling of a control token, so that
//! neither the template nor the tokenizer recognises it. It is then taken out of the tokens.

use std::borrow::Cow;
use std::collections::HashMap;

use aho_corasick::AhoCorasick;
use serde_json::Value;

use super::tojson::dumps;
use crate::domain::{Chat, Role, Token, TokenKind, Vocabulary, parse_json};

/// Unicode reserves it for a program's own use. Where a caller's text has one, it is doubled.
pub const ESCAPE: char = '\u{FDD0}';

/// Some templates cut these out of a message, which joins the text on either side.
const SWITCHES: [&str; 2] = ["/think", "/no_think"];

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
            for call in &mut message.tool_calls {
                self.escape_name(&mut call.name, keeps_markers);
                self.escape_arguments(&mut call.arguments, keeps_markers);
            }
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id);
            let fields = [&mut message.name, &mut message.reasoning, &mut message.tool_call_id];
            for text in fields.into_iter().flatten().chain(ids).chain([&mut message.content]) {
                self.replace(text, keeps_markers);
            }
        }
        let settings = chat.tools.iter_mut().chain(chat.template_arguments.values_mut());
        settings.for_each(|value| self.escape_json(value, false));
    }

    /// A template may print the text or its values, and `\u003c` is a bracket only in the values.
    fn escape_arguments(&self, text: &mut String, keeps_markers: bool) {
        let parsed = parse_json::<Value>(text);
        self.replace(text, keeps_markers);
        let Ok(mut values) = parsed else { return };
        self.escape_json(&mut values, keeps_markers);
        if !parse_json::<Value>(text).is_ok_and(|it| it == values) {
            *text = dumps(&values).unwrap_or_default();
        }
    }

    /// A template may print a name as a tag, or at the end of one.
    fn escape_name(&self, name: &mut String, keeps_markers: bool) {
        if let Cow::Owned(tag) = self.escape_unless_shown(&format!("<{name}>"), keeps_markers) {
            *name = tag[1..tag.len() - 1].to_owned();
        }
    }

    fn escape_json(&self, value: &mut Value, keeps_markers: bool) {
        match value {
            Value::String(text) => self.replace(text, keeps_markers),
            Value::Array(items) => {
                items.iter_mut().for_each(|it| self.escape_json(it, keeps_markers))
            }
            Value::Object(fields) => {
                for (mut name, mut field) in std::mem::take(fields) {
                    self.escape_name(&mut name, keeps_markers);
                    self.escape_json(&mut field, keeps_markers);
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
        let [a, b] = SWITCHES;
        let hides_a_token = |[first, second]: [&str; 2]| {
            let cut = text.replace(first, "").replace(second, "");
            self.spellings_in(&cut, keeps_markers).next().is_some()
        };
        if (text.contains(a) || text.contains(b)) && [[a, b], [b, a]].into_iter().any(hides_a_token)
        {
            *text = SWITCHES
                .iter()
                .fold(text.clone(), |all, it| all.replace(it, &format!("/{ESCAPE}{}", &it[1..])));
        }
    }

    /// Where each spelling of a control token starts.
    fn spellings_in(&self, text: &str, keeps_markers: bool) -> impl Iterator<Item = usize> {
        self.controls.iter().flat_map(move |(finder, shown)| {
            let found = finder.find_overlapping_iter(text);
            found.filter(move |it| !(keeps_markers && shown[it.pattern()])).map(|it| it.start())
        })
    }

    fn escape_unless_shown<'a>(&self, text: &'a str, keeps_markers: bool) -> Cow<'a, str> {
        if self.controls.is_none() {
            return text.into();
        }
        let found = self.spellings_in(text, keeps_markers);
        let own = text.match_indices(ESCAPE).map(|(at, _)| at);
        let mut places = Vec::from_iter(found.map(|at| text.ceil_char_boundary(at + 1)).chain(own));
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
