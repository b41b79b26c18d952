//! The failures in the spec. Each example is a real error, so its status and shape are the wire's.

use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use crate::domain::ErrorKind::{self, *};
use crate::http::auth::Level;
use crate::http::error::{ApiError, Dialect, is_retryable};
use crate::http::table::Route;

/// One error of each code and status, and what it means.
fn catalogue() -> [(ApiError, &'static str); 17] {
    let of = |kind: ErrorKind, message: &str| ApiError::from(kind.because(message));
    let late = "the body did not arrive in time".to_owned();
    let foreign = "browser requests from another site are refused; list it with --cors-origin";
    [
        (ApiError::invalid("rid", "expected text, not a list"), "change the request"),
        (
            of(ContextLengthExceeded, "prompt is too long: 9000 tokens > 8191 maximum"),
            "shorten the prompt, or serve a longer context",
        ),
        (
            of(Unauthorized, "this route needs a key; send `Authorization: Bearer KEY`"),
            "the key is missing, or does not open this route",
        ),
        (
            ApiError::forbidden(foreign.to_owned()),
            "a browser request from an origin that `--cors-origin` does not list",
        ),
        (
            of(NotFound, "the conversation has no turn 9"),
            "no such thing, or it is another tenant's",
        ),
        (ApiError::protocol(StatusCode::REQUEST_TIMEOUT, late), "the body came too slowly"),
        (
            of(Incompatible, "the state was made with other `weights`"),
            "serve the model that made the state, or send `rebuild: true`",
        ),
        (
            of(Conflict, "a request with this `rid` is still running"),
            "the `rid` is in flight, or the state is not the one that `if_state` names",
        ),
        (of(ReuseUnavailable, "no stored state fits this prompt"), "allow a cold start"),
        (of(MemorySaverDisabled, "the memory saver is off"), "launch with `--enable-memory-saver`"),
        (of(TooLarge, "the body is over the limit"), "send less"),
        (
            of(Overloaded, "the queue is full; retry shortly"),
            "the queue, the connections or the memory for bodies are full",
        ),
        (
            of(Corrupt, "a piece of the state failed its checksum"),
            "stored bytes failed their check; rebuild or delete the state",
        ),
        (ApiError::internal(), "a fault in the server"),
        (
            of(Unsupported, "nothing is stored; launch with --enable-snapshot-persistence"),
            "this worker, model or launch cannot do that",
        ),
        (
            of(Unavailable, "generation is paused"),
            "the server is draining, paused or released, or its worker or bucket is away",
        ),
        (of(StorageFull, "the store is at its budget"), "delete something, or raise the budget"),
    ]
}

/// Refers `operation` to each failure that its route can have, and describes those in `shared`.
pub fn add(operation: &mut Value, route: &Route, shared: &mut Map<String, Value>) {
    let schema = match route.dialect {
        Dialect::OpenAi => "OpenAiFailure",
        Dialect::Anthropic => "AnthropicFailure",
        Dialect::Engram => "Failure",
    };
    for errors in catalogue().chunk_by(|(one, _), (next, _)| one.status == next.status) {
        let status = errors[0].0.status.as_u16();
        let possible = match route.level {
            Level::Open => matches!(status, 403 | 404 | 500 | 503),
            Level::Settings => matches!(status, 401 | 403 | 429 | 500),
            _ => true,
        };
        if possible {
            let name = format!("{schema}{status}");
            operation["responses"][status.to_string()] =
                json!({"$ref": format!("#/components/responses/{name}")});
            shared.entry(name).or_insert_with(|| response(errors, schema, route.dialect));
        }
    }
}

fn response(errors: &[(ApiError, &str)], schema: &str, dialect: Dialect) -> Value {
    let meanings = errors.iter().map(|(error, meaning)| format!("`{}`: {meaning}.", error.code));
    let examples =
        errors.iter().map(|(error, _)| (error.code, json!({"value": error.clone().body(dialect)})));
    let mut response = json!({
        "description": meanings.collect::<Vec<_>>().join(" "),
        "content": {"application/json": {
            "schema": {"$ref": format!("#/components/schemas/{schema}")},
            "examples": examples.collect::<Value>(),
        }},
    });
    if is_retryable(errors[0].0.status) {
        response["headers"] =
            json!({"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}});
    }
    response
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_spec_and_the_manual_have_every_code() {
        let listed: BTreeSet<_> = catalogue().iter().map(|(error, _)| error.code).collect();
        let kinds = <ErrorKind as strum::VariantNames>::VARIANTS.iter().copied();
        assert_eq!(listed, kinds.chain(["forbidden"]).collect());

        let manual = include_str!("../../../docs/api.md");
        for (error, _) in catalogue() {
            let names = |row: &str| row.contains(error.status.as_str()) && row.contains(error.code);
            assert!(manual.lines().any(names), "docs/api.md lacks {} {}", error.status, error.code);
        }
    }
}
