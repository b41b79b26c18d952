//! Pausing and aborting generation, and giving memory back, under SGLang's names.

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::body::{Call, TextOrList};
use crate::http::error::{ApiError, ApiResult};
use crate::http::wire::check::{name, required};
use crate::service::{Control, MemoryTag, PauseMode, Service};

#[derive(Deserialize, ToSchema)]
pub struct PauseRequest {
    /// Running requests end (`abort`, the default), wait again (`retract`) or freeze (`in_place`).
    mode: Option<Pause>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Pause {
    Abort,
    Retract,
    InPlace,
}

#[derive(Serialize, ToSchema)]
pub struct Acknowledged {
    /// Always `ok`.
    status: &'static str,
    message: &'static str,
}

/// Pause generation
///
/// Until it is continued, new requests get 503.
#[utoipa::path(
    post, path = "/pause_generation", tag = "Operation",
    request_body(content = PauseRequest, example = json!({"mode": "abort"})),
    responses((status = 200, description = "Paused.", body = Acknowledged))
)]
pub async fn pause(
    State(control): State<Control>,
    Call(_caller, body): Call<PauseRequest>,
) -> ApiResult<Json<Acknowledged>> {
    let mode = match body.mode {
        None | Some(Pause::Abort) => PauseMode::Abort,
        Some(Pause::Retract) => PauseMode::Retract,
        Some(Pause::InPlace) => PauseMode::InPlace,
    };
    control.pause(mode).await?;
    Ok(Json(Acknowledged { status: "ok", message: "generation is paused" }))
}

/// Continue generation
#[utoipa::path(
    post, path = "/continue_generation", tag = "Operation",
    responses((status = 200, description = "Not paused.", body = Acknowledged))
)]
pub async fn unpause(State(control): State<Control>) -> ApiResult<Json<Acknowledged>> {
    control.unpause().await?;
    Ok(Json(Acknowledged { status: "ok", message: "generation goes on" }))
}

#[derive(Deserialize, ToSchema)]
pub struct AbortRequest {
    rid: String,
}

/// Abort a request
///
/// Its reply ends with the finish reason `abort`, and is no part of its conversation. One that has
/// no slot yet gets 503.
#[utoipa::path(
    post, path = "/abort_request", tag = "Generation",
    request_body(content = AbortRequest, example = json!({"rid": "demo"})),
    responses((status = 200, description = "It is ending.", body = Acknowledged))
)]
pub async fn abort(
    State(service): State<Service>,
    Call(caller, body): Call<AbortRequest>,
) -> ApiResult<Json<Acknowledged>> {
    service.abort(&caller.tenant, &required("rid", name("rid", Some(body.rid))?)?)?;
    Ok(Json(Acknowledged { status: "ok", message: "the request is aborted" }))
}

#[derive(Deserialize, ToSchema)]
pub struct MemoryRequest {
    /// Any of `kv_cache`, `weights` and `cuda_graph`. None means all.
    tags: Option<TextOrList<String>>,
}

impl MemoryRequest {
    fn tags(self) -> ApiResult<Vec<MemoryTag>> {
        let tag = |name: &str| {
            let problem = format!("expected kv_cache, weights or cuda_graph, not `{name:.40}`");
            name.trim().parse().map_err(|_| ApiError::invalid("tags", problem))
        };
        let tags = self.tags.map(TextOrList::into_list).unwrap_or_default();
        tags.iter().flat_map(|names| names.split(',')).map(tag).collect()
    }
}

/// Release memory
///
/// Drains first, and moves resident conversations to the store. Needs `--enable-memory-saver`.
#[utoipa::path(
    method(get, post), path = "/release_memory_occupation", tag = "Operation",
    request_body(content = MemoryRequest, example = json!({"tags": ["kv_cache"]})),
    responses((status = 200, description = "Released. The body is `null`.", body = Value))
)]
pub async fn release(
    State(control): State<Control>,
    Call(_caller, body): Call<MemoryRequest>,
) -> ApiResult<Json<()>> {
    Ok(Json(control.release(&body.tags()?).await?))
}

/// Take released memory back
#[utoipa::path(
    method(get, post), path = "/resume_memory_occupation", tag = "Operation",
    request_body(content = MemoryRequest, example = json!({"tags": ["kv_cache"]})),
    responses((status = 200, description = "Resumed. The body is `null`.", body = Value))
)]
pub async fn resume(
    State(control): State<Control>,
    Call(_caller, body): Call<MemoryRequest>,
) -> ApiResult<Json<()>> {
    Ok(Json(control.resume(&body.tags()?).await?))
}
