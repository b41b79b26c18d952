//! Pausing generation and giving memory back, under SGLang's names. Every call may be repeated.

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::body::{Call, TextOrList};
use crate::http::error::{ApiError, ApiResult};
use crate::service::{AnyWorker, MemoryTag, PauseMode};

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
    State(worker): State<AnyWorker>,
    Call(_caller, body): Call<PauseRequest>,
) -> ApiResult<Json<Acknowledged>> {
    let mode = match body.mode {
        None | Some(Pause::Abort) => PauseMode::Abort,
        Some(Pause::Retract) => PauseMode::Retract,
        Some(Pause::InPlace) => PauseMode::InPlace,
    };
    worker.control().pause(mode).await?;
    Ok(Json(Acknowledged { status: "ok", message: "generation is paused" }))
}

/// Continue generation
#[utoipa::path(
    post, path = "/continue_generation", tag = "Operation",
    responses((status = 200, description = "Not paused.", body = Acknowledged))
)]
pub async fn unpause(State(worker): State<AnyWorker>) -> ApiResult<Json<Acknowledged>> {
    worker.control().unpause().await?;
    Ok(Json(Acknowledged { status: "ok", message: "generation goes on" }))
}

#[derive(Deserialize, ToSchema)]
pub struct MemoryRequest {
    /// Any of `kv_cache`, `weights` and `cuda_graph`. None means all.
    tags: Option<TextOrList<String>>,
}

impl MemoryRequest {
    fn tags(self) -> ApiResult<Vec<MemoryTag>> {
        let tag = |name: &str| match name.trim() {
            "kv_cache" => Ok(MemoryTag::KvCache),
            "weights" => Ok(MemoryTag::Weights),
            "cuda_graph" => Ok(MemoryTag::CudaGraph),
            _ => Err(ApiError::invalid(
                "tags",
                format_args!("expected kv_cache, weights or cuda_graph, not `{name:.40}`"),
            )),
        };
        self.tags
            .map(TextOrList::into_list)
            .iter()
            .flatten()
            .flat_map(|names| names.split(','))
            .map(tag)
            .collect()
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
    State(worker): State<AnyWorker>,
    Call(_caller, body): Call<MemoryRequest>,
) -> ApiResult<Json<()>> {
    Ok(Json(worker.control().release(&body.tags()?).await?))
}

/// Take released memory back
#[utoipa::path(
    method(get, post), path = "/resume_memory_occupation", tag = "Operation",
    request_body(content = MemoryRequest, example = json!({"tags": ["kv_cache"]})),
    responses((status = 200, description = "Resumed. The body is `null`.", body = Value))
)]
pub async fn resume(
    State(worker): State<AnyWorker>,
    Call(_caller, body): Call<MemoryRequest>,
) -> ApiResult<Json<()>> {
    Ok(Json(worker.control().resume(&body.tags()?).await?))
}
