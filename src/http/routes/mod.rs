//! One file for each resource. A handler only turns a request into a service call, and the result
//! into a reply.

pub mod anthropic;
pub mod chat;
pub mod completions;
pub mod console;
pub mod conversations;
pub mod docs;
pub mod embeddings;
pub mod encode;
pub mod generate;
pub mod health;
pub mod info;
pub mod lifecycle;
pub mod messages;
pub mod recent;
pub mod responses;
pub mod restore;
pub mod sessions;
pub mod snapshots;
pub mod storage;
pub mod tokenize;
pub mod transfer;
pub mod turns;

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRef, FromRequest, FromRequestParts, Path, Request};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Map, Value};
use tracing::Instrument;

use super::auth::Caller;
use super::body::{Call, FromFields};
use super::error::{ApiError, ApiResult};
use super::wire::check::{name, required};
use crate::domain::{Error, Timestamp};
use crate::prompt::Fragment;
use crate::service::{self, Completion, Control, GenerateRequest, Service, Snapshots};

#[derive(Clone)]
pub struct App {
    pub control: Control,
    pub settings: Arc<Map<String, Value>>,
    pub started: Timestamp,
}

impl FromRef<App> for Control {
    fn from_ref(app: &App) -> Self {
        app.control.clone()
    }
}

/// A request's fields, and the snapshots of the tenant for whom it runs.
pub struct SnapshotCall<T>(pub Snapshots, pub T);

impl<T: FromFields> FromRequest<Service> for SnapshotCall<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, service: &Service) -> ApiResult<Self> {
        let Call(caller, fields) = Call::from_request(request, service).await?;
        Ok(Self(Snapshots::new(service, caller.tenant), fields))
    }
}

/// The `id` in a route's path, and its `item_id` if it has one.
pub struct PathId<T>(pub T, pub String);

impl<T: FromStr<Err = Error>, S: Send + Sync> FromRequestParts<S> for PathId<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let path = Path::<HashMap<String, String>>::from_request_parts(parts, state).await;
        let Path(mut path) = path.map_err(|error| ApiError::invalid("id", error))?;
        Ok(Self(
            required("id", name("id", path.remove("id"))?)?,
            path.remove("item_id").unwrap_or_default(),
        ))
    }
}

/// Makes a change, or with an idempotency key that has made it gives the first reply again.
async fn once<T: Serialize, F: Future<Output = ApiResult<T>> + Send + 'static>(
    service: &Service,
    caller: Caller,
    change: impl FnOnce(Snapshots) -> F,
) -> ApiResult<Response> {
    match Snapshots::claim(service, caller.tenant, caller.key).await? {
        (_, Some(first)) => Ok(json_bytes(first)),
        (snapshots, None) => apply(snapshots, change).await,
    }
}

/// With a key, the change runs in a task of its own, so that a caller who leaves finds the reply later.
async fn apply<T: Serialize, F: Future<Output = ApiResult<T>> + Send + 'static>(
    snapshots: Snapshots,
    change: impl FnOnce(Snapshots) -> F,
) -> ApiResult<Response> {
    let change = change(snapshots.clone());
    if !snapshots.is_keyed() {
        return Ok(Json(change.await?).into_response());
    }
    let task = async move {
        let reply = serde_json::to_vec(&change.await?).expect("a reply is plain data");
        snapshots.keep_answer(reply.clone()).await;
        Ok(json_bytes(reply))
    };
    tokio::spawn(task.in_current_span()).await.map_err(|_| ApiError::internal())?
}

fn json_bytes(json: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

async fn complete(service: &Service, request: GenerateRequest) -> ApiResult<Completion> {
    Ok(service::generate(service, request).await?.completion().await?)
}

/// The text of a step whose prompt was not a chat.
fn plain_text(fragments: Vec<Fragment>) -> String {
    let content = |fragment| if let Fragment::Content(text) = fragment { Some(text) } else { None };
    fragments.into_iter().filter_map(content).collect()
}
