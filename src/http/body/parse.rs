//! Bytes to a JSON object, at a cost in memory that the limits bound.

use serde_json::{Map, Value};

use super::Share;
use crate::domain::{ErrorKind, parse_json};
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::sys::{decode_text, pasted_character};

/// What the parsed form takes for each value, for each key, and for each list or object, with the
/// room that they grow into.
const VALUE_BYTES: usize = 96;
const KEY_BYTES: usize = 96;
const CONTAINER_BYTES: usize = 288;

/// No body at all is an object with no fields.
pub fn object(bytes: &[u8], share: &Share) -> ApiResult<Map<String, Value>> {
    let invalid = |message| Err(ErrorKind::InvalidRequest.because(message).into());
    let text = match decode_text(bytes) {
        Ok(text) => text,
        Err(error) => return invalid(format!("cannot read the body: {error}")),
    };
    if text.trim_ascii().is_empty() {
        return Ok(Map::new());
    }
    share.grow(parsed_size(text.as_bytes())?)?;
    match parse_json(&text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(Value::Null) => Ok(Map::new()),
        Ok(_) => invalid("the body must be a JSON object, as in {\"name\": \"value\"}".to_owned()),
        Err(error) => {
            let advice = advice(&text, &error).map(|advice| format!("; {advice}"));
            invalid(format!("the body is not valid JSON: {error}{}", advice.unwrap_or_default()))
        }
    }
}

/// The usual ways in which a body goes wrong between a person and the server.
fn advice(text: &str, error: &serde_json::Error) -> Option<&'static str> {
    const SHELL: &str = "JSON takes double quotes, which cmd.exe and PowerShell remove from a \
        command; there, put the body in a file and send it with `curl -d \"@FILE\"`";
    match text.trim_ascii_start().chars().next()? {
        '\'' => return Some(SHELL),
        '`' => return Some("leave out the Markdown fence"),
        '{' | '[' | '"' | '/' | '#' => {}
        _ => {
            return Some(
                "send an object, not a form or a file's name; curl reads a file as `@FILE`",
            );
        }
    }
    let line = text.split('\n').nth(error.line().checked_sub(1)?)?;
    let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    match rest.chars().next().filter(|_| error.is_syntax())? {
        '\'' => Some("write double quotes"),
        '/' | '#' => Some("JSON has no comments"),
        'N' | 'I' if rest.starts_with("NaN") || rest.starts_with("Inf") => {
            Some("send a finite number")
        }
        _ if ["True", "False", "None"].iter().any(|word| rest.starts_with(word)) => {
            Some("write true, false or null")
        }
        other => pasted_character(other)
            .or(error.to_string().starts_with("key must be").then_some(SHELL)),
    }
}

/// Measures nesting and the number of values before anything is allocated for them.
fn parsed_size(text: &[u8]) -> ApiResult<usize> {
    let (mut depth, mut containers, mut commas, mut in_string) = (0usize, 0, 0, false);
    let mut keys = 0;
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, containers) = (depth + 1, containers + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => commas += 1,
            (false, b':') => keys += 1,
            _ => {}
        }
        if depth > limits::JSON_DEPTH {
            let message =
                format!("the body's nesting is over the limit of {} levels", limits::JSON_DEPTH);
            return Err(ErrorKind::InvalidRequest.because(message).into());
        }
    }
    if containers + commas > limits::JSON_VALUES {
        let message =
            format!("the body is over the limit of {} JSON values; send less", limits::JSON_VALUES);
        return Err(ErrorKind::TooLarge.because(message).into());
    }
    let size = containers * CONTAINER_BYTES + keys * KEY_BYTES + commas * VALUE_BYTES;
    if text.len() + size > limits::BODIES_BYTES {
        let limit = limits::BODIES_BYTES >> 20;
        let message =
            format!("the body's objects would take over the limit of {limit} MiB; send fewer");
        return Err(ErrorKind::TooLarge.because(message).into());
    }
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::body::Budget;

    fn object(bytes: &[u8]) -> ApiResult<Map<String, Value>> {
        super::object(bytes, &Budget::default().share())
    }

    #[test]
    fn brackets_and_escaped_quotes_inside_text_are_not_nesting() {
        let text = format!("\\\"{}", "[".repeat(1000));
        let body = serde_json::json!({"text": text}).to_string();
        assert_eq!(object(body.as_bytes()).unwrap()["text"], text);
    }

    #[test]
    fn nesting_passes_at_the_limit_and_fails_past_it() {
        let nested =
            |depth: usize| format!("{{\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        assert!(object(nested(limits::JSON_DEPTH).as_bytes()).is_ok());
        assert!(
            object(nested(limits::JSON_DEPTH + 1).as_bytes())
                .unwrap_err()
                .message
                .contains("nesting")
        );
    }
}
