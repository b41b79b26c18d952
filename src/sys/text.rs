//! Text files as editors really save them: UTF-8 with or without a byte-order mark, or UTF-16.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Far above any settings, key or template file, and far below a model named by mistake.
const MAX_BYTES: u64 = 64 << 20;

pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(invalid(format!("over {} MiB, too large for a text file", MAX_BYTES >> 20)));
    }
    decode_text(&bytes).map(Cow::into_owned)
}

/// Drops the byte-order mark. Line endings stay as they are.
pub fn decode_text(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        // No text holds a NUL, so one in the first pair is half of a UTF-16 letter.
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    });
    encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]).ok_or_else(|| {
        if encoding != UTF_8 {
            return invalid("broken UTF-16 text; save it as UTF-8".to_owned());
        }
        let line = line_at(bytes, Encoding::utf8_valid_up_to(bytes));
        invalid(format!("line {line} is not UTF-8, but perhaps Windows-1252; save it as UTF-8"))
    })
}

/// The line, counted from 1, that holds the byte at `offset`.
pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// What to do about a character that web pages and word processors put in place of a plain one.
pub fn pasted_character(c: char) -> Option<&'static str> {
    match c {
        '\u{2018}'..='\u{201e}' => Some("write straight quotes for the curly ones"),
        '\u{a0}' | '\u{202f}' => Some("write a plain space for the non-breaking one"),
        _ => None,
    }
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let text = "key = \"café 🦀\"\r\n";
        for source in [text.to_owned(), format!("\u{feff}{text}")] {
            let little = source.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = source.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [source.into_bytes(), little, big] {
                assert_eq!(decode_text(&bytes).unwrap(), text);
            }
        }
    }

    #[test]
    fn other_bytes_are_refused_not_guessed_at() {
        let problem = |bytes| decode_text(bytes).unwrap_err().to_string();
        assert!(problem(b"a\ncaf\xe9").starts_with("line 2 is not UTF-8"));
        assert!(problem(b"\xff\xfea\0b").starts_with("broken UTF-16"));
        assert!(problem(b"\xff\xfe\x00\xd8").starts_with("broken UTF-16"));
    }
}
