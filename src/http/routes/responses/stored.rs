//! Reading and deleting a stored response.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde::de::IgnoredAny;
use utoipa::ToSchema;

use super::items::{self, ItemPage, ItemQuery};
use super::output::ResponseObject;
use crate::domain::RequestId;
use crate::http::body::Call;
use crate::http::error::ApiResult;
use crate::http::routes::{PathId, SnapshotCall, once};
use crate::http::wire::refused;
use crate::service::Service;

/// Retrieve a stored response
#[utoipa::path(
    get, path = "/v1/responses/{id}", tag = "Generation",
    params(("id" = String, Path, example = "resp_0123456789abcdef0123456789abcdef")),
    responses((status = 200, description = "As it was sent, without `conversation_id`, `state_id` and `turn_number`.", body = ResponseObject))
)]
pub async fn get(
    PathId(id, _): PathId<RequestId>,
    SnapshotCall(snapshots, fields): SnapshotCall<serde_json::Value>,
) -> ApiResult<Json<ResponseObject>> {
    refused::check(&fields, refused::RETRIEVE)?;
    Ok(Json(items::response(&snapshots, &id).await?.0))
}

/// List a response's input items
///
/// Those of the responses before it are among them.
#[utoipa::path(
    get, path = "/v1/responses/{id}/input_items", tag = "Generation",
    params(("id" = String, Path, example = "resp_0123456789abcdef0123456789abcdef")),
    request_body(content = ItemQuery, example = json!({"limit": 20})),
    responses((status = 200, description = "One page.", body = ItemPage))
)]
pub async fn input_items(
    PathId(id, _): PathId<RequestId>,
    SnapshotCall(snapshots, query): SnapshotCall<ItemQuery>,
) -> ApiResult<Json<ItemPage>> {
    let all = items::before_response(&snapshots, &id).await?;
    query.page(&snapshots, None, all).await.map(Json)
}

#[derive(Serialize, ToSchema)]
pub struct ResponseDeleted {
    pub id: String,
    pub object: &'static str,
    pub deleted: bool,
}

/// Delete a stored response
#[utoipa::path(
    delete, path = "/v1/responses/{id}", tag = "Generation",
    params(("id" = String, Path, example = "resp_0123456789abcdef0123456789abcdef")),
    responses((status = 200, description = "Gone.", body = ResponseDeleted))
)]
pub async fn delete(
    State(service): State<Service>,
    PathId(id, _): PathId<RequestId>,
    Call(caller, _): Call<IgnoredAny>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        snapshots.delete_response(id.clone()).await?;
        Ok(ResponseDeleted { id: id.to_string(), object: "response", deleted: true })
    })
    .await
}
