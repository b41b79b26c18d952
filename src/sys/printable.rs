//! Other people's text, made unable to steer a terminal or to start a line of its own.

use std::fmt::Write;

/// Spells out control characters and those that reorder text. Inside a JSON string, the spelling
/// means the character that it replaces.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            write!(shown, "\\u{:04x}", u32::from(c)).expect("writing to a string");
        } else {
            shown.push(c);
        }
    }
    shown
}
