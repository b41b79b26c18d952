//! Routes that SGLang may answer. A request has passed our gate and body rules by then, and only its
//! fields travel on: no header, and no path but the table's.

mod claim;
mod failure;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};
use tower::ServiceExt;
use utoipa::openapi::PathItem;

use self::claim::{Claim, asks, claim};
use super::body::{Call, FromFields, Parsed};
use super::error::{ApiError, ApiResult, Dialect};
use super::routes::App;
use crate::domain::ErrorKind::{self, Internal, InvalidRequest, NotFound, Unsupported};
use crate::domain::{Result, Tenant};
use crate::service::Service;
use crate::service::sglang::{Relay, Relayed};

/// What becomes of one of the built-in worker's routes when SGLang is the worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sglang {
    /// Unless we claim the request, it is admitted as a generation is, and passed on.
    Runs,
    /// The same, but passed on even while paused or released.
    LooksUp,
    /// Ours if conversations stand on this worker. Otherwise as `Runs`, to a route that only Engram has.
    IfEngram,
    /// Ours if conversations stand on this worker.
    Lacks,
}

/// Fields that SGLang would ignore, or that would outlive the request, each with its harmless value.
const REFUSED: [(&str, &str); 4] =
    [("history", "full"), ("reuse", "auto"), ("if_state", ""), ("background", "false")];
/// SGLang has one space of such names for all its callers.
const REFUSED_AMONG_TENANTS: [&str; 4] = ["rid", "request_id", "mm_hashes", "mm_content_hashes"];

/// A request's fields, however they arrived.
struct Fields(Map<String, Value>);

impl FromFields for Fields {
    fn from_fields(fields: &Value) -> ApiResult<Self> {
        let given = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        Ok(Self(given.map(|(name, value)| (name.clone(), value.clone())).collect()))
    }
}

#[derive(Clone)]
struct Proxy {
    relay: Relay,
    /// Our own handler, if conversations stand on this worker.
    ours: Option<MethodRouter>,
    path: &'static str,
    posts: bool,
    how: Sglang,
    dialect: Dialect,
}

/// Takes the same methods as our own handler.
pub fn handler(
    relay: &Relay,
    route: (&'static str, &PathItem, Dialect),
    ours: MethodRouter<Service>,
    how: Sglang,
) -> MethodRouter<App> {
    let (path, operations, dialect) = route;
    let service = relay.service.clone().filter(Service::has_store);
    if let (Some(service), Sglang::IfEngram | Sglang::Lacks) = (&service, how) {
        return ours.with_state(service.clone());
    }
    let proxy = Proxy {
        relay: relay.clone(),
        ours: service.map(|service| ours.with_state(service)),
        path,
        posts: operations.post.is_some(),
        how,
        dialect,
    };
    let proxy = Arc::new(proxy);
    let answer = move |request| async move { proxy.answer(request).await };
    let methods = [
        (MethodFilter::GET, &operations.get),
        (MethodFilter::POST, &operations.post),
        (MethodFilter::DELETE, &operations.delete),
    ];
    let methods = methods.into_iter().filter(|(_, operation)| operation.is_some());
    methods.fold(MethodRouter::new(), |router, (method, _)| match how {
        // Unread, because the body of an import is not JSON.
        Sglang::Lacks => router.on(method, move || async move { failure::lacking(path, how) }),
        _ => router.on(method, answer.clone()),
    })
}

impl Proxy {
    async fn answer(&self, request: Request) -> ApiResult<Response> {
        let (mut parts, body) = request.into_parts();
        let request = Request::from_parts(parts.clone(), body);
        let Call(caller, Fields(fields)) = Call::from_request(request, &()).await?;
        let claim = self.claim(&fields);
        let Some(ours) = self.ours.clone().filter(|_| claim != Claim::Theirs) else {
            return self.pass_on(fields, &caller.tenant).await;
        };
        parts.extensions.insert(Parsed(fields.clone()));
        let Ok(own) = ours.oneshot(Request::from_parts(parts, Body::empty())).await;
        let is_beyond_us = |error| is_one_of(error, &[InvalidRequest, NotFound, Unsupported]);
        if claim == Claim::Ours || !own.extensions().get().is_some_and(is_beyond_us) {
            return Ok(own);
        }
        match self.pass_on(fields, &caller.tenant).await {
            // This SGLang lacks the route, or the packages behind it, so our reason tells more.
            Err(error) if is_one_of(&error, &[Unsupported, Internal]) => Ok(own),
            theirs => theirs,
        }
    }

    async fn pass_on(&self, fields: Map<String, Value>, tenant: &Tenant) -> ApiResult<Response> {
        let json = self.for_sglang(fields, tenant)?;
        let needs_model = self.how != Sglang::LooksUp;
        let relayed = self.relay.send(self.path, self.posts.then_some(json), needs_model).await?;
        reply(relayed, self.path, self.how, self.dialect).await
    }

    fn claim(&self, fields: &Map<String, Value>) -> Claim {
        let Relay { single_user, has_tenants, .. } = self.relay;
        let is_named = self.path == "/abort_request" || fields.contains_key("rid");
        match claim(self.path, fields, single_user && self.how == Sglang::Runs) {
            // SGLang would abort any tenant's requests that begin with that name.
            _ if has_tenants && is_named => Claim::Ours,
            claim => claim,
        }
    }

    fn for_sglang(&self, mut fields: Map<String, Value>, tenant: &Tenant) -> ApiResult<Vec<u8>> {
        let among_tenants = REFUSED_AMONG_TENANTS.into_iter().filter(|_| self.relay.has_tenants);
        let mut refused = REFUSED.into_iter().chain(among_tenants.map(|name| (name, "")));
        if let Some((name, _)) = refused.find(|&field| asks(&fields, field)) {
            return Err(ApiError::refused(name, "leave it out while SGLang is the worker"));
        }
        if *tenant != Tenant::default() {
            let salted = |asked: &Value| json!(self.relay.salt(tenant, asked.as_str()));
            let salt = match fields.get("cache_salt").unwrap_or(&Value::Null) {
                Value::Array(each) if !each.is_empty() => each.iter().map(salted).collect(),
                asked => salted(asked),
            };
            fields.insert("cache_salt".into(), salt);
        }
        Ok(serde_json::to_vec(&fields).expect("it was JSON already"))
    }
}

fn is_one_of(error: &ApiError, kinds: &[ErrorKind]) -> bool {
    kinds.iter().any(|kind| kind.code() == error.code)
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
