//! From a request's bytes and query to typed fields, by the same forgiving rules on every route.

mod budget;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod lenient;
mod parse;
mod text_or;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use utoipa::openapi::{Object, RefOr, Schema};

pub use self::budget::Budget;
use self::budget::Share;
pub use self::text_or::{TextOrList, TextOrObject};
use super::auth::{Caller, Pass};
use super::error::{ApiError, ApiResult};
use super::limits;
use super::wire::check::{name, within};
use crate::domain::ErrorKind;
use crate::service::IdempotencyKey;

/// Claude Code's, OpenCode's and Codex's.
const SESSION_HEADERS: [&str; 3] = ["x-claude-code-session-id", "x-session-id", "session-id"];

/// A request's fields, and for whom it runs. This is a handler's only way to learn its tenant, so
/// none can skip the part of authorisation that hangs on the body.
pub struct Call<T>(pub Caller, pub T);

impl<T: FromFields, S: Sync> FromRequest<S> for Call<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let (mut parts, body) = request.into_parts();
        if let Some(Parsed(fields)) = parts.extensions.remove() {
            return at_ease(true, || Self::authorise(&parts, Ok(fields)));
        }
        let share = parts.extensions.get::<Arc<Share>>().ok_or_else(ApiError::internal)?;
        let bytes = read(&parts, body, share).await;
        let large = bytes.as_ref().is_ok_and(|bytes| bytes.len() > limits::SMALL_BODY_BYTES);
        at_ease(large, || Self::authorise(&parts, bytes.and_then(|it| parse::object(&it, share))))
    }
}

/// Other requests' streams share this thread, and must not wait for megabytes to be parsed.
fn at_ease<T>(may_be_large: bool, parse: impl FnOnce() -> T) -> T {
    if may_be_large { tokio::task::block_in_place(parse) } else { parse() }
}

/// Stands for the body of a request that has been read once already.
#[derive(Clone)]
pub struct Parsed(pub Map<String, Value>);

impl<T: FromFields> Call<T> {
    /// For a route whose body is not JSON.
    pub fn from_query(parts: &Parts) -> ApiResult<Self> {
        Self::authorise(parts, Ok(Map::new()))
    }

    fn authorise(parts: &Parts, object: ApiResult<Map<String, Value>>) -> ApiResult<Self> {
        #[derive(Deserialize)]
        struct Scope {
            tenant: Option<String>,
        }

        let pass = parts.extensions.get::<Pass>().ok_or_else(ApiError::internal)?;
        let fields = object.and_then(|object| with_query(object, parts));
        pass.check_append(fields.as_ref().is_ok_and(|fields| fields["history"] == "append"))?;
        let fields = fields?;
        let caller = pass.caller(name("tenant", Scope::from_fields(&fields)?.tenant)?)?;
        let header = |name: &&str| parts.headers.get(*name).filter(|it| !it.is_empty());
        let session = SESSION_HEADERS
            .iter()
            .find_map(header)
            .map(|it| String::from_utf8_lossy(it.as_bytes()).into());
        let is_codex = ["originator", "session-id"].iter().any(|name| header(name).is_some());
        // OpenCode is built on Vercel's AI SDK.
        let compacts_arguments = header(&"user-agent")
            .and_then(|it| it.to_str().ok())
            .is_some_and(|it| it.contains("ai-sdk/"));
        let key = idempotency_key(parts, &fields, &caller)?;
        Ok(Self(
            Caller { key, session, is_codex, compacts_arguments, ..caller },
            T::from_fields(&fields)?,
        ))
    }
}

/// A repeat is the same request if it has the same fields, in whichever order and spelling of JSON.
/// A caller who may not read stored conversations has keys of its own, so that it gets no reply
/// that was meant for one who may.
fn idempotency_key(
    parts: &Parts,
    fields: &Value,
    caller: &Caller,
) -> ApiResult<Option<IdempotencyKey>> {
    let Some(key) = parts.headers.get("idempotency-key") else { return Ok(None) };
    within("Idempotency-Key", Some(key.len()), 1..=limits::KEY_BYTES)?;
    let mut request = json!([parts.method.as_str(), parts.uri.path(), fields]);
    request.sort_all_objects();
    let key = [key.as_bytes(), &[caller.may_read_stored.into()]].concat();
    let [key, request] = [&key, request.to_string().as_bytes()].map(blake3::hash);
    Ok(Some(IdempotencyKey { key: key.into(), request: request.into() }))
}

async fn read(parts: &Parts, body: Body, share: &Share) -> ApiResult<Vec<u8>> {
    if parts.headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
        let message = "the body has a `Content-Encoding`; send it uncompressed";
        return Err(ErrorKind::InvalidRequest.because(message).into());
    }
    let too_large = || {
        let message =
            format!("the body is over the limit of {} MiB; send less", limits::BODY_BYTES >> 20);
        ApiError::from(ErrorKind::TooLarge.because(message))
    };
    let declared = parts
        .headers
        .get(header::CONTENT_LENGTH)
        .and_then(|length| length.to_str().ok()?.parse().ok());
    if declared.is_some_and(|length: usize| length > limits::BODY_BYTES) {
        return Err(too_large());
    }
    let collect = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| {
                ErrorKind::InvalidRequest.because(format!("the body broke off: {error}"))
            })?;
            if bytes.len() + chunk.len() > limits::BODY_BYTES {
                return Err(too_large());
            }
            share.grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    tokio::time::timeout(limits::BODY_TIME, collect).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {} s", limits::BODY_TIME.as_secs());
        Err(ApiError::protocol(StatusCode::REQUEST_TIMEOUT, message))
    })
}

/// The query gives whatever the body does not. A repeated name makes a list.
fn with_query(mut object: Map<String, Value>, parts: &Parts) -> ApiResult<Value> {
    let Query(pairs) =
        Query::<Vec<(String, String)>>::try_from_uri(&parts.uri).map_err(|error| {
            ErrorKind::InvalidRequest.because(format!("the query is not valid: {error}"))
        })?;
    let mut query = Map::new();
    for (name, text) in pairs {
        match query.entry(name).or_insert(Value::Null) {
            absent @ Value::Null => *absent = text.into(),
            Value::Array(list) => list.push(text.into()),
            first => *first = vec![first.take(), text.into()].into(),
        }
    }
    query.retain(|name, _| object.get(name).is_none_or(Value::is_null));
    object.extend(query);
    Ok(object.into())
}

pub trait FromFields: Sized {
    fn from_fields(fields: &Value) -> ApiResult<Self>;
}

impl<T: DeserializeOwned> FromFields for T {
    fn from_fields(fields: &Value) -> ApiResult<Self> {
        lenient::read(fields)
    }
}

/// A request made of groups of fields that several routes share, all at the top level of one body.
/// `#[serde(flatten)]` would buffer them, and so lose both the leniency and the path in an error.
macro_rules! request {
    ($name:ident { $($group:ident: $type:ty),+ $(,)? } $(refusing $($refused:expr),+)?) => {
        pub struct $name {
            $($group: $type),+
        }

        impl $crate::http::body::FromFields for $name {
            fn from_fields(fields: &serde_json::Value) -> $crate::http::error::ApiResult<Self> {
                $($($crate::http::wire::refused::check(fields, $refused)?;)+)?
                Ok(Self { $($group: <$type as $crate::http::body::FromFields>::from_fields(fields)?),+ })
            }
        }

        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                $crate::http::body::merge([$(<$type as utoipa::PartialSchema>::schema()),+])
            }
        }

        impl utoipa::ToSchema for $name {
            fn schemas(found: &mut Vec<(String, utoipa::openapi::RefOr<utoipa::openapi::Schema>)>) {
                $(<$type as utoipa::ToSchema>::schemas(found);)+
            }
        }
    };
}
pub(crate) use request;

pub fn merge(groups: impl IntoIterator<Item = RefOr<Schema>>) -> RefOr<Schema> {
    let mut merged = Object::new();
    for group in groups {
        let RefOr::T(Schema::Object(group)) = group else {
            unreachable!("a group of fields is a struct")
        };
        merged.properties.extend(group.properties);
        merged.required.extend(group.required);
    }
    merged.into()
}
