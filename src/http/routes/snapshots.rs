//! Saving, listing, reading, forking and deleting snapshots.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{SnapshotCall, once};
use crate::domain::{MAX_METADATA_BYTES, SessionId};
use crate::http::body::{Call, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::check::{at_most, ensure, json_at_most, name};
use crate::http::wire::record::{PageFields, Record, RecordFields};
use crate::http::wire::turn::{
    ChoiceFields, ConversationFields, GuardFields, SelectorFields, StateFields,
};
use crate::service::{self, DeletedTurn, ForkTo, SaveAs, Service};

#[derive(Deserialize, ToSchema)]
struct SaveFields {
    /// Save this session's `state_id`, or else its longest recent state. It is saved in
    /// `conversation_id`, or else under the session's own name.
    session_id: Option<String>,
    /// A label, echoed in the reply and in listings.
    snapshot_id: Option<String>,
    /// Delete the snapshot after this long.
    #[schema(exclusive_minimum = 0)]
    ttl_seconds: Option<f64>,
    /// Any JSON object of up to 4 KiB, which comes back in the record.
    #[schema(value_type = Option<Object>)]
    metadata: Option<Map<String, Value>>,
    /// Fail with 409 if the conversation exists already.
    if_new: Option<bool>,
}

request!(SaveRequest {
    conversation: ConversationFields,
    selector: SelectorFields,
    state: StateFields,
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
    /// The turn that had this number. It stays in the tree, under another.
    #[serde(skip_serializing_if = "Option::is_none")]
    displaced: Option<DisplacedTurn>,
    message: String,
}

#[derive(Serialize, ToSchema)]
struct DisplacedTurn {
    state_id: String,
    turn_number: u32,
}

/// Save a state
///
/// Names the state that `rid` finished with (without one, the `state_id` or the head), and answers
/// once that is durable. A turn that had the number or the branch stays in the tree.
/// Saving it again adds nothing. An anonymous request or a session's state joins the tree as a whole
/// history.
#[utoipa::path(
    post, path = "/save_snapshot", tag = "Snapshots",
    request_body(content = SaveRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "Durable.", body = Saved))
)]
pub async fn save(
    State(service): State<Service>,
    Call(caller, body): Call<SaveRequest>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        let (conversation, rid) = body.conversation.names()?;
        let label = body.own.snapshot_id.filter(|label| !label.is_empty());
        at_most(
            "snapshot_id",
            label.as_ref().map_or(0, String::len),
            limits::LABEL_BYTES,
            "bytes",
        )?;
        let ttl = body.own.ttl_seconds.map(|seconds| {
            let ttl = Duration::try_from_secs_f64(seconds).ok().filter(|ttl| !ttl.is_zero());
            ttl.ok_or_else(|| {
                ApiError::invalid("ttl_seconds", "expected a positive number of seconds")
            })
        });
        json_at_most("metadata", &body.own.metadata, MAX_METADATA_BYTES)?;
        let (metadata, choice) =
            (body.own.metadata.map(|it| Value::from(it).to_string()), body.state.choice()?);
        let is_clear = choice.is_empty() || rid.is_none() || conversation.is_none();
        ensure(is_clear, "rid", "give this or a `state_id` or `head`, not both")?;
        let session = body.own.session_id.as_deref().map(SessionId::of);
        ensure(
            session.is_none() || rid.is_none() && !choice.head,
            "session_id",
            "it goes with no `rid` or `head`",
        )?;
        let how = SaveAs {
            selector: body.selector.selector()?,
            label,
            metadata,
            ttl: ttl.transpose()?,
            if_state: body.guard.state()?,
            if_new: body.own.if_new == Some(true),
            ..SaveAs::default()
        };
        let request = service::SaveRequest { rid, conversation, choice, session, how };
        let (saved, is_recomputed) = snapshots.save(request).await?;
        let mut message = format!("saved {}", saved.snapshot.selector);
        if is_recomputed {
            message += "; only its text was left, and its state was computed again";
        }
        if let Some(displaced) = saved.displaced {
            message += &format!("; the turn that had this number is turn {} now", displaced.number);
        }
        let displaced = saved
            .displaced
            .map(|it| DisplacedTurn { state_id: it.turn.to_string(), turn_number: it.number });
        let (record, written_bytes) = (saved.snapshot.into(), saved.written_bytes);
        Ok(Saved { success: true, record, written_bytes, displaced, message })
    })
    .await
}

#[derive(Deserialize, ToSchema)]
struct ForksField {
    /// Also list the conversations that were forked from this one.
    forks: Option<bool>,
}

request!(ListSnapshotsRequest {
    conversation: ConversationFields,
    page: PageFields,
    own: ForksField
});

#[derive(Serialize, ToSchema)]
struct Fork {
    conversation_id: String,
    /// The `snapshot_id` that it began at, while it still has its first turn.
    parent_snapshot: Option<String>,
    /// That turn.
    state_id: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct SnapshotPage {
    success: bool,
    snapshots: Vec<Record>,
    /// With `forks: true`: the conversations that were forked from this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    forks: Option<Vec<Fork>>,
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
    let conversation = body.conversation.required()?;
    let forks = match body.own.forks {
        Some(true) => Some(snapshots.forks(conversation.clone()).await?),
        _ => None,
    };
    let fork = |fork: service::Fork| Fork {
        conversation_id: fork.conversation.to_string(),
        parent_snapshot: fork.source,
        state_id: fork.turn.map(|turn| turn.to_string()),
    };
    let forks = forks.map(|all| all.into_iter().map(fork).collect());
    let page = snapshots.list(conversation, limit, cursor).await?;
    let snapshots = page.items.into_iter().map(Record::from).collect();
    Ok(Json(SnapshotPage { success: true, snapshots, forks, next_cursor: page.next_cursor }))
}

request!(SnapshotInfoRequest { conversation: ConversationFields, choice: ChoiceFields });

#[derive(Serialize, ToSchema)]
pub struct SnapshotInfo {
    success: bool,
    metadata: RecordWithTokens,
    /// One of Engram's clients looks here, and not in `metadata`.
    #[serde(flatten)]
    record: RecordFields,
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
/// With no selector, the latest snapshot among the head and its ancestors.
#[utoipa::path(
    method(get, post), path = "/get_snapshot_info", tag = "Snapshots",
    request_body(content = SnapshotInfoRequest, example = json!({"conversation_id": "demo", "turn_number": 1})),
    responses((status = 200, description = "The record.", body = SnapshotInfo))
)]
pub async fn info(
    SnapshotCall(snapshots, body): SnapshotCall<SnapshotInfoRequest>,
) -> ApiResult<Json<SnapshotInfo>> {
    let (snapshot, fill_ids) =
        snapshots.info(body.conversation.required()?, body.choice.choice()?).await?;
    let record = Record::from(snapshot);
    Ok(Json(SnapshotInfo {
        success: true,
        metadata: RecordWithTokens { record: record.clone(), fill_ids },
        record: record.fields,
    }))
}

#[derive(Deserialize, ToSchema)]
struct ForkFields {
    /// Start this conversation from the snapshot.
    to_conversation_id: Option<String>,
    /// List the fork under this name.
    to_branch_name: Option<String>,
    /// Fail with 409 if `to_conversation_id` exists already.
    if_new: Option<bool>,
}

request!(ForkRequest {
    conversation: ConversationFields,
    choice: ChoiceFields,
    guard: GuardFields,
    own: ForkFields
});

#[derive(Serialize, ToSchema)]
pub struct Forked {
    success: bool,
    metadata: Record,
}

/// Fork a snapshot
///
/// Gives the state a second name, and writes none of it again. A conversation that exists takes it
/// only as a branch.
#[utoipa::path(
    post, path = "/fork_snapshot", tag = "Snapshots",
    request_body(content = ForkRequest, example = json!({"conversation_id": "demo", "to_conversation_id": "demo-2"})),
    responses((status = 200, description = "The fork's record.", body = Forked))
)]
pub async fn fork(
    State(service): State<Service>,
    Call(caller, body): Call<ForkRequest>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        let from = body.conversation.required()?;
        let to = name("to_conversation_id", body.own.to_conversation_id)?;
        let branch = name("to_branch_name", body.own.to_branch_name)?;
        let named = to.is_some() || branch.is_some();
        ensure(named, "to_conversation_id", "this field, or `to_branch_name`, is required")?;
        let if_new = body.own.if_new == Some(true);
        ensure(!if_new || to.is_some(), "if_new", "it goes with `to_conversation_id`")?;
        let to = ForkTo { conversation: to.unwrap_or_else(|| from.clone()), branch, if_new };
        let fork = snapshots.fork(from, body.choice.choice()?, body.guard.state()?, to).await?;
        Ok(Forked { success: true, metadata: fork.into() })
    })
    .await
}

#[derive(Deserialize, ToSchema)]
struct RecursiveField {
    /// Also erase the turns that continue this one.
    recursive: Option<bool>,
}

request!(DeleteSnapshotRequest {
    conversation: ConversationFields,
    choice: ChoiceFields,
    guard: GuardFields,
    own: RecursiveField
});

#[derive(Serialize, ToSchema)]
pub struct SnapshotDeleted {
    success: bool,
    deleted: bool,
    erased_turns: u32,
    /// The turns that continue the deleted one, and so may hold its text.
    later_turns: u32,
    message: String,
}

/// Delete a turn or a branch
///
/// A selector is required. A branch takes with it the turns that only it reaches, up to the first
/// snapshot. A line whose turn is deleted moves to the nearest ancestor. The turn's response and the
/// conversation's cached states go too. A turn elsewhere in the tree that repeats the text stays.
#[utoipa::path(
    post, path = "/delete_snapshot", tag = "Snapshots",
    request_body(content = DeleteSnapshotRequest, example = json!({"conversation_id": "demo", "turn_number": 1})),
    responses((status = 200, description = "Gone.", body = SnapshotDeleted))
)]
pub async fn delete(
    State(service): State<Service>,
    Call(caller, body): Call<DeleteSnapshotRequest>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        let conversation = body.conversation.required()?;
        let (choice, problem) = (
            body.choice.choice()?,
            "this field, or another selector, is required; /delete_conversation deletes all",
        );
        ensure(!choice.is_empty(), "turn_number", problem)?;
        let recursive = body.own.recursive == Some(true);
        let DeletedTurn { selector, erased_turns, later_turns } =
            snapshots.delete_turn(conversation, choice, body.guard.state()?, recursive).await?;
        let mut message = format!("deleted {selector}");
        if later_turns > 0 {
            message +=
                "; later turns may still hold its text, which `recursive: true` would have erased";
        }
        Ok(SnapshotDeleted { success: true, deleted: true, erased_turns, later_turns, message })
    })
    .await
}
