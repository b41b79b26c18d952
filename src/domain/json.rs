//! JSON from outside, read as it is written.

use std::borrow::Cow;

use serde::de::{DeserializeOwned, Error as _};
use serde_json::{Deserializer, Error};

/// serde_json takes the text under this key for more JSON, which no check of the outer text has
/// seen. It has no switch against that while any crate in the build uses its raw values.
pub const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// `serde_json::from_str`, for any type that holds a `Value`.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let text = &*without_half_characters(text);
    if has_reserved_key(text) {
        return Err(Error::custom(format_args!("the key {RESERVED_KEY:?} is reserved")));
    }
    serde_json::from_str(text)
}

/// JavaScript cuts a string in the middle of an emoji, and escapes the half that is left.
fn without_half_characters(text: &str) -> Cow<'_, str> {
    const ESCAPE: usize = r"\uD83D".len();
    let unit =
        |at: usize| u16::from_str_radix(text.get(at..at + ESCAPE)?.strip_prefix(r"\u")?, 16).ok();
    let mut mended = Cow::Borrowed(text);
    let mut unread = 0;
    for (at, _) in text.match_indices('\\') {
        if at < unread {
            continue;
        }
        unread = at + 2;
        match unit(at) {
            Some(0xD800..=0xDBFF) if matches!(unit(at + ESCAPE), Some(0xDC00..=0xDFFF)) => {
                unread = at + 2 * ESCAPE
            }
            Some(0xD800..=0xDFFF) => mended.to_mut().replace_range(at..at + ESCAPE, r"\uFFFD"),
            _ => {}
        }
    }
    mended
}

fn has_reserved_key(mut text: &str) -> bool {
    if !text.contains(RESERVED_KEY) && !text.contains(r"\u00") {
        return false;
    }
    while let Some(start) = text.find('"') {
        let mut strings = Deserializer::from_str(&text[start..]).into_iter::<String>();
        let Some(Ok(string)) = strings.next() else { return false };
        text = &text[start + strings.byte_offset()..];
        if string == RESERVED_KEY && text.trim_start().starts_with(':') {
            return true;
        }
    }
    false
}
