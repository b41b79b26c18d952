//! What the commands print. Names come from other people, so none may steer the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::Value;

use crate::sys::printable;

/// Writes lines to stdout. A reader that has seen enough, as `head` does, is no failure.
pub fn say(text: impl Display) -> anyhow::Result<()> {
    match write_lines(io::stdout(), text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Writes lines to stderr, if it can: a restored pod's pipe may be broken.
pub fn complain(text: impl Display) {
    write_lines(io::stderr(), text).ok();
}

fn write_lines(mut out: impl Write, text: impl Display) -> io::Result<()> {
    text.to_string().split('\n').try_for_each(|line| writeln!(out, "{}", printable(line)))
}

/// A field of a reply, on one line.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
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

/// `80 ms`, `4.2 s`, `12 min` or `3.5 h`.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}
