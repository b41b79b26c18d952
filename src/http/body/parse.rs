//! Bytes to a JSON object, at a cost in memory that the limits bound.

use serde_json::{Map, Value};

use crate::domain::ErrorKind;
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::sys::decode_text;

/// No body at all is an object with no fields.
pub fn object(bytes: &[u8]) -> ApiResult<Map<String, Value>> {
    let invalid = |message| Err(ErrorKind::InvalidRequest.because(message).into());
    let text = match decode_text(bytes) {
        Ok(text) => text,
        Err(error) => {
            return invalid(format!(
                "the body is not text ({error}); send JSON in UTF-8 or UTF-16"
            ));
        }
    };
    if text.trim_ascii().is_empty() {
        return Ok(Map::new());
    }
    check_size(text.as_bytes())?;
    match serde_json::from_str(&text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(Value::Null) => Ok(Map::new()),
        Ok(_) => invalid("the body must be a JSON object, as in {\"name\": \"value\"}".to_owned()),
        Err(error) => invalid(format!("the body is not valid JSON: {error}")),
    }
}

/// Measures nesting and the number of values before anything is allocated for them.
fn check_size(text: &[u8]) -> ApiResult<()> {
    let (mut depth, mut values, mut in_string) = (0usize, 0usize, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > limits::JSON_DEPTH {
            let message =
                format!("the body's nesting is over the limit of {} levels", limits::JSON_DEPTH);
            return Err(ErrorKind::InvalidRequest.because(message).into());
        }
    }
    if values > limits::JSON_VALUES {
        let message =
            format!("the body is over the limit of {} JSON values; send less", limits::JSON_VALUES);
        return Err(ErrorKind::TooLarge.because(message).into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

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
