//! SGLang's and Engram's failures, with our statuses and codes. Their messages are kept.

use axum::http::StatusCode;
use serde_json::Value;

use super::Sglang;
use crate::domain::ErrorKind::{self, *};
use crate::http::error::ApiError;

/// Engram's status tells little (200 for a failed save, 500 for a missing snapshot), so its words
/// decide. The first row that matches wins.
const ENGRAM: &[(&str, ErrorKind)] = &[
    ("no space left", StorageFull),
    ("not enabled", Unsupported),
    ("not a mamba model", Unsupported),
    ("pool not available", Unsupported),
    ("mismatch", Incompatible),
    ("incompatible", Incompatible),
    ("no free", Overloaded),
    ("not found", NotFound),
    ("no snapshot", NotFound),
    ("must ", InvalidRequest),
    ("require", InvalidRequest),
];

const TOO_LONG: [&str; 2] = ["context length", "maximum allowed length"];

pub fn lacking(path: &str, how: Sglang) -> ApiError {
    let others = if how == Sglang::IfEngram { " or an Engram server" } else { "" };
    let message = format!(
        "this SGLang worker has no {path}, for the reason that the server gave at its start; use a \
         newer SGLang, --worker builtin{others}"
    );
    Unsupported.because(message).into()
}

/// The failure in a whole reply, if it is one.
pub fn find(status: StatusCode, body: &[u8], path: &str, how: Sglang) -> Option<ApiError> {
    if status.is_success() && how != Sglang::IfEngram {
        return None;
    }
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let engram_failed = json["success"] == false;
    if status.is_success() && !engram_failed {
        return None;
    }
    if status == StatusCode::NOT_FOUND && json["detail"] == "Not Found" {
        return Some(lacking(path, how));
    }
    let said = [&json["error"]["message"], &json["message"], &json["error"], &json["detail"]];
    let message = match said.into_iter().find(|said| !said.is_null()) {
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
        None => format!("SGLang answered {status}; the log has the cause"),
    };
    let words = message.to_lowercase();
    let named = ENGRAM.iter().find(|(sign, _)| engram_failed && words.contains(sign));
    let kind = match (named, status.as_u16()) {
        (Some(&(_, kind)), _) => kind,
        (None, 400) if TOO_LONG.iter().any(|sign| words.contains(sign)) => ContextLengthExceeded,
        (None, 404) => NotFound,
        (None, 409) => Conflict,
        (None, 413) => TooLarge,
        (None, 429) => Overloaded,
        (None, 501) => Unsupported,
        (None, 503) => Unavailable,
        (None, 400 | 422) => InvalidRequest,
        (None, _) => Internal,
    };
    let opening = if kind == ContextLengthExceeded { "prompt is too long: " } else { "" };
    Some(kind.because(format!("{opening}{message}")).into())
}
