//! Saving, listing, reading, forking and deleting snapshots.

use std::time::Duration;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::SnapshotCall;
use crate::http::body::request;
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::check::{at_most, ensure, name};
use crate::http::wire::record::{PageFields, Record};
use crate::http::wire::turn::{ConversationFields, GuardFields, SelectorFields};
use crate::service::{self};

#[derive(Deserialize, ToSchema)]
struct SaveFields {
    /// A label, echoed in the reply and in listings.
    snapshot_id: Option<String>,
    /// Delete the snapshot after this long.
    #[schema(exclusive_minimum = 0)]
    ttl_seconds: Option<f64>,
}

request!(SaveRequest {
    conversation: ConversationFields,
    selector: SelectorFields,
    guard: GuardFields,
    own: SaveFields
});

#[derive(Serialize, ToSchema)]
pub struct Saved {
    success: bool,
    #[serde(flatten)]
    record: Record,
    /// What this save added to the store.
    written_bytes: u64,
    message: String,
}

/// Save a state
///
/// Names the state that `rid` finished with (without one, the conversation's head), and answers
/// once that is durable. An existing turn or branch is replaced atomically.
#[utoipa::path(
    post, path = "/save_snapshot", tag = "Snapshots",
    request_body(content = SaveRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "Durable.", body = Saved))
)]
pub async fn save(
    SnapshotCall(snapshots, body): SnapshotCall<SaveRequest>,
) -> ApiResult<Json<Saved>> {
    let (conversation, rid) = body.conversation.names()?;
    let label = body.own.snapshot_id.filter(|label| !label.is_empty());
    at_most("snapshot_id", label.as_ref().map_or(0, String::len), limits::LABEL_BYTES, "bytes")?;
    let ttl = body.own.ttl_seconds.map(|seconds| {
        let ttl = Duration::try_from_secs_f64(seconds).ok().filter(|ttl| !ttl.is_zero());
        ttl.ok_or_else(|| ApiError::invalid("ttl_seconds", "expected a positive number of seconds"))
    });
    let request = service::SaveRequest {
        rid,
        conversation,
        selector: body.selector.selector()?,
        label,
        ttl: ttl.transpose()?,
        if_state: body.guard.state()?,
    };
    let saved = snapshots.save(request).await?;
    let note = if saved.recomputed {
        "; its few tokens had left memory, and were computed again"
    } else {
        ""
    };
    let message = format!("saved {}{note}", saved.snapshot.selector);
    Ok(Json(Saved {
        success: true,
        record: saved.snapshot.into(),
        written_bytes: saved.written_bytes,
        message,
    }))
}

request!(ListSnapshotsRequest { conversation: ConversationFields, page: PageFields });

#[derive(Serialize, ToSchema)]
pub struct SnapshotPage {
    success: bool,
    snapshots: Vec<Record>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

/// List a conversation's snapshots
///
/// Turns ascending, then branches. An unknown conversation has none.
#[utoipa::path(
    method(get, post), path = "/list_snapshots", tag = "Snapshots",
    request_body(content = ListSnapshotsRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "One page.", body = SnapshotPage))
)]
pub async fn list(
    SnapshotCall(snapshots, body): SnapshotCall<ListSnapshotsRequest>,
) -> ApiResult<Json<SnapshotPage>> {
    let (limit, cursor) = body.page.page()?;
    let page = snapshots.list(body.conversation.required()?, limit, cursor).await?;
    let snapshots = page.items.into_iter().map(Record::from).collect();
    Ok(Json(SnapshotPage { success: true, snapshots, next_cursor: page.next_cursor }))
}

request!(SnapshotInfoRequest { conversation: ConversationFields, selector: SelectorFields });

#[derive(Serialize, ToSchema)]
pub struct SnapshotInfo {
    success: bool,
    metadata: RecordWithTokens,
    /// One of Engram's clients looks here, and not in `metadata`.
    #[serde(flatten)]
    record: Record,
}

#[derive(Serialize, ToSchema)]
struct RecordWithTokens {
    #[serde(flatten)]
    record: Record,
    /// Every token, the replies' included.
    fill_ids: Vec<u32>,
}

/// Describe a snapshot
///
/// With no selector, the highest listed turn.
#[utoipa::path(
    method(get, post), path = "/get_snapshot_info", tag = "Snapshots",
    request_body(content = SnapshotInfoRequest, example = json!({"conversation_id": "demo", "turn_number": 1})),
    responses((status = 200, description = "The record.", body = SnapshotInfo))
)]
pub async fn info(
    SnapshotCall(snapshots, body): SnapshotCall<SnapshotInfoRequest>,
) -> ApiResult<Json<SnapshotInfo>> {
    let (snapshot, fill_ids) =
        snapshots.info(body.conversation.required()?, body.selector.selector()?).await?;
    let record = Record::from(snapshot);
    Ok(Json(SnapshotInfo {
        success: true,
        metadata: RecordWithTokens { record: record.clone(), fill_ids },
        record,
    }))
}

#[derive(Deserialize, ToSchema)]
struct ForkFields {
    /// Start this conversation from the snapshot.
    to_conversation_id: Option<String>,
    /// List the fork under this name.
    to_branch_name: Option<String>,
}

request!(ForkRequest {
    conversation: ConversationFields,
    selector: SelectorFields,
    own: ForkFields
});

#[derive(Serialize, ToSchema)]
pub struct Forked {
    success: bool,
    metadata: Record,
}

/// Fork a snapshot
///
/// Gives the state a second name, and writes none of it again.
#[utoipa::path(
    post, path = "/fork_snapshot", tag = "Snapshots",
    request_body(content = ForkRequest, example = json!({"conversation_id": "demo", "to_conversation_id": "demo-2"})),
    responses((status = 200, description = "The fork's record.", body = Forked))
)]
pub async fn fork(
    SnapshotCall(snapshots, body): SnapshotCall<ForkRequest>,
) -> ApiResult<Json<Forked>> {
    let from = body.conversation.required()?;
    let to = name("to_conversation_id", body.own.to_conversation_id)?;
    let branch = name("to_branch_name", body.own.to_branch_name)?;
    let named = to.is_some() || branch.is_some();
    ensure(named, "to_conversation_id", "this field, or `to_branch_name`, is required")?;
    let to = to.unwrap_or_else(|| from.clone());
    let fork = snapshots.fork(from, body.selector.selector()?, to, branch).await?;
    Ok(Json(Forked { success: true, metadata: fork.into() }))
}

request!(DeleteSnapshotRequest {
    conversation: ConversationFields,
    selector: SelectorFields,
    guard: GuardFields
});

#[derive(Serialize, ToSchema)]
pub struct SnapshotDeleted {
    success: bool,
    deleted: bool,
    message: String,
}

/// Delete a snapshot
///
/// A selector is required.
#[utoipa::path(
    post, path = "/delete_snapshot", tag = "Snapshots",
    request_body(content = DeleteSnapshotRequest, example = json!({"conversation_id": "demo", "turn_number": 1})),
    responses((status = 200, description = "Gone.", body = SnapshotDeleted))
)]
pub async fn delete(
    SnapshotCall(snapshots, body): SnapshotCall<DeleteSnapshotRequest>,
) -> ApiResult<Json<SnapshotDeleted>> {
    let conversation = body.conversation.required()?;
    let problem = "this field, or `branch_name`, is required; /delete_conversation deletes all";
    let selector = body.selector.selector()?.ok_or(ApiError::invalid("turn_number", problem))?;
    let message = format!("deleted {selector}");
    snapshots.delete_snapshot(conversation, selector, body.guard.state()?).await?;
    Ok(Json(SnapshotDeleted { success: true, deleted: true, message }))
}
