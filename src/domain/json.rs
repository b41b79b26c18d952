//! JSON from outside, read as it is written.

use serde::de::{DeserializeOwned, Error as _};
use serde_json::{Deserializer, Error};

/// serde_json takes the text under this key for more JSON, which no check of the outer text has
/// seen. It has no switch against that while any crate in the build uses its raw values.
pub const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// `serde_json::from_str`, for any type that holds a `Value`.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    if has_reserved_key(text) {
        return Err(Error::custom(format_args!("the key {RESERVED_KEY:?} is reserved")));
    }
    serde_json::from_str(text)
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
