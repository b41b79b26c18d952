//! Listing and deleting sessions.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{SnapshotCall, once};
use crate::domain::SessionId;
use crate::http::body::Call;
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::http::wire::check::{at_most, within};
use crate::http::wire::record::rfc3339;
use crate::service::{NameFilter, Service, SessionState, SessionSummary};

#[derive(Deserialize, ToSchema)]
pub struct ListSessionsRequest {
    #[schema(minimum = 1, maximum = 10000, default = 1000)]
    limit: Option<usize>,
    /// Only the sessions that have this anywhere in their names, in either case.
    contains: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct SessionList {
    success: bool,
    sessions: Vec<Session>,
}

#[derive(Serialize, ToSchema)]
struct Session {
    session_id: String,
    /// Of its longest recent state, which a save of the session takes.
    token_count: usize,
    state_count: usize,
    /// Its last use, in Unix seconds.
    timestamp: f64,
    /// The same instant in RFC 3339.
    last_used_at: String,
    /// Up to 80 characters of that state's last message that is no reply.
    excerpt: String,
}

impl From<SessionSummary> for Session {
    fn from(SessionSummary { id, main, states, used, excerpt }: SessionSummary) -> Self {
        Self {
            session_id: id.to_string(),
            token_count: main.transcript.tokens.len(),
            state_count: states,
            timestamp: used.as_secs_f64(),
            last_used_at: rfc3339(used),
            excerpt,
        }
    }
}

/// List sessions
///
/// Those of which this replica has a cached state, the one used last first.
#[utoipa::path(
    method(get, post), path = "/list_sessions", tag = "Snapshots",
    request_body(content = ListSessionsRequest, example = json!({"limit": 100})),
    responses((status = 200, description = "The latest.", body = SessionList))
)]
pub async fn list(
    SnapshotCall(snapshots, body): SnapshotCall<ListSessionsRequest>,
) -> ApiResult<Json<SessionList>> {
    let limit = within("limit", body.limit, 1..=limits::PAGE)?.unwrap_or(limits::PAGE_DEFAULT);
    let part = body.contains.unwrap_or_default();
    at_most("contains", part.len(), limits::LABEL_BYTES, "bytes")?;
    let found = snapshots.sessions(NameFilter::new("", &part), limit).await?;
    let sessions = found.into_iter().map(Session::from).collect();
    Ok(Json(SessionList { success: true, sessions }))
}

#[derive(Deserialize, ToSchema)]
pub struct ListSessionStatesRequest {
    session_id: String,
    #[schema(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct SessionStateList {
    success: bool,
    states: Vec<CachedState>,
}

#[derive(Serialize, ToSchema)]
struct CachedState {
    state_id: String,
    /// The state that this one continues. It may be gone, or another session's.
    parent_state_id: Option<String>,
    token_count: usize,
    /// Its last use, in Unix seconds.
    timestamp: f64,
    /// Up to 80 characters of its last message that is no reply.
    excerpt: String,
}

/// List a session's states
///
/// The one used last first. An unknown session has none.
#[utoipa::path(
    method(get, post), path = "/list_session_states", tag = "Snapshots",
    request_body(content = ListSessionStatesRequest, example = json!({"session_id": "demo"})),
    responses((status = 200, description = "The latest.", body = SessionStateList))
)]
pub async fn states(
    SnapshotCall(snapshots, body): SnapshotCall<ListSessionStatesRequest>,
) -> ApiResult<Json<SessionStateList>> {
    let limit = within("limit", body.limit, 1..=limits::SESSION_STATES)?;
    let limit = limit.unwrap_or(limits::SHORT_PAGE_DEFAULT);
    let states = snapshots.session_states(SessionId::of(&body.session_id), limit).await?;
    let describe = |SessionState { id, parent, tokens, used, excerpt }| CachedState {
        state_id: id.to_string(),
        parent_state_id: parent.map(|it| it.to_string()),
        token_count: tokens,
        timestamp: used.as_secs_f64(),
        excerpt,
    };
    Ok(Json(SessionStateList { success: true, states: states.into_iter().map(describe).collect() }))
}

#[derive(Deserialize, ToSchema)]
pub struct DeleteSessionRequest {
    session_id: String,
}

#[derive(Serialize, ToSchema)]
pub struct SessionDeleted {
    success: bool,
    /// False if this replica had no state of it.
    deleted: bool,
}

/// Delete a session
///
/// Removes its cached states and stored responses from every tier. What was saved from it stays.
#[utoipa::path(
    post, path = "/delete_session", tag = "Snapshots",
    request_body(content = DeleteSessionRequest, example = json!({"session_id": "demo"})),
    responses((status = 200, description = "Gone.", body = SessionDeleted))
)]
pub async fn delete(
    State(service): State<Service>,
    Call(caller, body): Call<DeleteSessionRequest>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        let deleted = snapshots.delete_session(SessionId::of(&body.session_id)).await?;
        Ok(SessionDeleted { success: true, deleted })
    })
    .await
}
