//! A conversation's tree.

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::SnapshotCall;
use crate::domain::{Line, TurnSummary};
use crate::http::body::request;
use crate::http::error::ApiResult;
use crate::http::wire::record::{PageFields, rfc3339};
use crate::http::wire::turn::ConversationFields;

request!(ListTurnsRequest { conversation: ConversationFields, page: PageFields });

#[derive(Serialize, ToSchema)]
pub struct TurnPage {
    success: bool,
    turns: Vec<Turn>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Turn {
    state_id: String,
    /// The `state_id` of the turn that it follows.
    parent: Option<String>,
    turn_number: u32,
    /// The head is here.
    head: bool,
    /// The branches that are here.
    branches: Vec<String>,
    /// `/list_snapshots` lists it.
    snapshot: bool,
    saved: bool,
    /// It does not begin with what its parent holds.
    rewritten: bool,
    token_count: u32,
    /// Unix seconds.
    timestamp: f64,
    /// The same instant in RFC 3339.
    created_at: String,
    /// Up to 80 characters of its last message that is no reply. Empty for a raw prompt.
    excerpt: String,
}

impl From<TurnSummary> for Turn {
    fn from(turn: TurnSummary) -> Self {
        let branch = |line: &Line| match line {
            Line::Branch(name) => Some(name.to_string()),
            Line::Head => None,
        };
        Self {
            state_id: turn.id.to_string(),
            parent: turn.parent.map(|parent| parent.to_string()),
            turn_number: turn.number,
            head: turn.lines.contains(&Line::Head),
            branches: turn.lines.iter().filter_map(branch).collect(),
            snapshot: turn.is_snapshot,
            saved: turn.is_saved,
            rewritten: turn.is_rewritten,
            token_count: turn.token_count,
            timestamp: turn.created.as_secs_f64(),
            created_at: rfc3339(turn.created),
            excerpt: turn.excerpt,
        }
    }
}

/// List a conversation's turns
///
/// All of them, snapshots or not, by number. An unknown conversation has none.
#[utoipa::path(
    method(get, post), path = "/list_turns", tag = "Snapshots",
    request_body(content = ListTurnsRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "One page.", body = TurnPage))
)]
pub async fn list(
    SnapshotCall(snapshots, body): SnapshotCall<ListTurnsRequest>,
) -> ApiResult<Json<TurnPage>> {
    let (limit, cursor) = body.page.page()?;
    let page = snapshots.turns(body.conversation.required()?, limit, cursor).await?;
    let turns = page.items.into_iter().map(Turn::from).collect();
    Ok(Json(TurnPage { success: true, turns, next_cursor: page.next_cursor }))
}
