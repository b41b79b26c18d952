//! A caller's text, through escaping and a tokenizer. The one part is the text.

use std::sync::LazyLock;

use crate::domain::{TokenKind, Vocabulary};
use crate::prompt::Escaper;
use crate::prompt::escape::ESCAPE;

/// They overlap, and one begins with a character of several bytes.
const CONTROLS: [&str; 4] = ["<a>", "<a>b", "a><", "▁b▁"];

static VOCABULARY: LazyLock<(Vocabulary, Escaper)> = LazyLock::new(|| {
    let mut vocabulary = Vocabulary::default();
    (0..=255).for_each(|byte| vocabulary.push(&[byte], TokenKind::Text));
    vocabulary.push(format!("<{ESCAPE}a").as_bytes(), TokenKind::Text);
    CONTROLS.iter().for_each(|it| vocabulary.push(it.as_bytes(), TokenKind::Control));
    let escaper = Escaper::new(&vocabulary);
    (vocabulary, escaper)
});

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    [CONTROLS.concat(), format!("<{ESCAPE}a><a>{ESCAPE}")].map(|text| vec![text.into()]).into()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [text] = parts else { return false };
    let Ok(text) = str::from_utf8(text) else { return false };
    let (vocabulary, escaper) = &*VOCABULARY;
    let escaped = escaper.escape(text);
    assert!(!CONTROLS.iter().any(|it| escaped.contains(it)), "{escaped:?} has a control token");
    let tokens = vocabulary.tokens_spelling(escaped.as_bytes()).unwrap();
    let tokens = escaper.unescape(tokens, vocabulary);
    assert_eq!(vocabulary.reply_text(&tokens), text);
    true
}
