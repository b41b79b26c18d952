//! Routes that SGLang answers. A request has passed our gate and body rules by then, and only its
//! fields travel on: no header, and no path but the table's.

mod failure;

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::Serializer;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use utoipa::openapi::PathItem;

use super::body::{Call, FromFields};
use super::error::{ApiError, ApiResult, Dialect};
use super::routes::App;
use crate::domain::Result;
use crate::service::sglang::{Relay, Relayed};

/// What becomes of one of the built-in worker's routes when SGLang is the worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sglang {
    /// Admitted as a generation is, and passed on.
    Runs,
    /// Passed on even while paused or released.
    LooksUp,
    /// As `Runs`, to a route that only Engram has.
    IfEngram,
    Lacks,
}

/// Fields that SGLang would ignore, or that would outlive the request, each with its harmless value.
const REFUSED: [(&str, &str); 4] =
    [("history", "full"), ("reuse", "auto"), ("if_state", ""), ("background", "false")];

/// The request as JSON in UTF-8, however it arrived.
struct Fields(Vec<u8>);

impl FromFields for Fields {
    fn from_fields(fields: &Value) -> ApiResult<Self> {
        for (name, harmless) in REFUSED {
            let asks = match &fields[name] {
                Value::Null | Value::Bool(false) => false,
                value => value != harmless,
            };
            if asks {
                return Err(ApiError::refused(name, "leave it out while SGLang is the worker"));
            }
        }
        let given = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let mut json = Vec::new();
        serde_json::Serializer::new(&mut json).collect_map(given).expect("it was JSON already");
        Ok(Self(json))
    }
}

/// Takes the same methods as the built-in handler, whose `operations` these are.
pub fn handler(
    relay: &Relay,
    path: &'static str,
    operations: &PathItem,
    how: Sglang,
    dialect: Dialect,
) -> MethodRouter<App> {
    let (relay, posts) = (relay.clone(), operations.post.is_some());
    let pass_on = move |Call(_caller, Fields(json))| async move {
        let relayed = relay.send(path, posts.then_some(json), how != Sglang::LooksUp).await?;
        reply(relayed, path, how, dialect).await
    };
    let methods = [
        (MethodFilter::GET, &operations.get),
        (MethodFilter::POST, &operations.post),
        (MethodFilter::DELETE, &operations.delete),
    ];
    let methods = methods.into_iter().filter(|(_, operation)| operation.is_some());
    methods.fold(MethodRouter::new(), |router, (method, _)| match how {
        // Unread, because the body of an import is not JSON.
        Sglang::Lacks => router.on(method, move || async move { failure::lacking(path, how) }),
        _ => router.on(method, pass_on.clone()),
    })
}

async fn reply(
    mut relayed: Relayed,
    path: &str,
    how: Sglang,
    dialect: Dialect,
) -> ApiResult<Response> {
    let status = relayed.response.status();
    let kind = relayed.response.headers().get(header::CONTENT_TYPE).cloned();
    let kind = kind.unwrap_or(HeaderValue::from_static("application/json"));
    if status.is_success() && kind.as_bytes().starts_with(b"text/event-stream") {
        let unbuffered = [("x-accel-buffering", "no"), ("cache-control", "no-cache")];
        return Ok(
            ([(header::CONTENT_TYPE, kind)], unbuffered, events(relayed, dialect)).into_response()
        );
    }
    let mut body = Vec::new();
    while let Some(chunk) = relayed.chunk().await? {
        body.extend_from_slice(&chunk);
    }
    match failure::find(status, &body, path, how) {
        Some(error) => Err(error),
        None => Ok(([(header::CONTENT_TYPE, kind)], body).into_response()),
    }
}

/// A task moves the chunks, so that an abort ends the request even if its client reads nothing.
fn events(relayed: Relayed, dialect: Dialect) -> Body {
    let ((chunks, mut moved), (report, outcome)) = (mpsc::channel(1), oneshot::channel());
    tokio::spawn(async move {
        tokio::select! {
            outcome = pump(relayed, &chunks) => drop(report.send(outcome)),
            () = chunks.closed() => {}
        }
    });
    let failure = stream::once(outcome).filter_map(move |outcome| async move {
        let failure = ApiError::from(outcome.ok()?.err()?).body(dialect);
        // The first blank line ends an event that was cut short.
        Some(Bytes::from(match dialect {
            Dialect::Anthropic => format!("\n\nevent: error\ndata: {failure}\n\n"),
            _ => format!("\n\ndata: {failure}\n\ndata: [DONE]\n\n"),
        }))
    });
    let frames = stream::poll_fn(move |context| moved.poll_recv(context)).chain(failure);
    Body::from_stream(frames.map(Ok::<Bytes, Infallible>))
}

async fn pump(mut relayed: Relayed, chunks: &mpsc::Sender<Bytes>) -> Result<()> {
    while let Some(chunk) = relayed.chunk().await?
        && relayed.meanwhile(chunks.send(chunk)).await?.is_ok()
    {}
    Ok(())
}
