//! What the client commands print. Names come from other people, so none may steer the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::Value;

/// Writes a line to stdout. A reader that has seen enough, as `head` does, is no failure.
pub fn say(text: impl Display) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Spells out control characters and those that reorder text, as JSON would.
pub fn safe(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            shown += &format!("\\u{:04x}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A field of a reply, as a table shows it.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => safe(text),
        other => safe(&other.to_string()),
    }
}

/// Parses back to the same value.
pub fn json(value: &Value) -> String {
    format!("{value:#}").split('\n').map(safe).collect::<Vec<_>>().join("\n")
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_steer_the_terminal_and_json_keeps_their_meaning() {
        let name = "é\u{1b}[2J\u{9b}\u{202e}\n";
        assert_eq!(safe(name), r"é\u001b[2J\u009b\u202e\u000a");
        let shown = json(&serde_json::json!([name]));
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{shown:?}");
        assert_eq!(serde_json::from_str::<Value>(&shown).unwrap()[0], name);
    }
}
