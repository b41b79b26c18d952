//! Listing and deleting whole conversations.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{SnapshotCall, once};
use crate::http::body::{Call, request};
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::http::wire::check::at_most;
use crate::http::wire::record::{PageFields, rfc3339};
use crate::http::wire::turn::ConversationFields;
use crate::service::{ConversationSummary, ListOrder, NameFilter, Service};

#[derive(Deserialize, ToSchema)]
struct SearchFields {
    /// Only the conversations whose names start with this.
    prefix: Option<String>,
    /// Only those that have this anywhere in their names, in either case.
    contains: Option<String>,
    /// The one that changed last comes first. One that changes between two pages moves to the front,
    /// so leave this out to go through all of them.
    latest_first: Option<bool>,
}

request!(ListConversationsRequest { page: PageFields, own: SearchFields });

#[derive(Serialize, ToSchema)]
pub struct ConversationPage {
    success: bool,
    conversations: Vec<Conversation>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Conversation {
    conversation_id: String,
    snapshot_count: u64,
    /// The head.
    state_id: Option<String>,
    token_count: u32,
    /// Unix seconds.
    timestamp: f64,
    /// The same instant in RFC 3339.
    updated_at: String,
    /// Up to 80 characters of the head's last message that is no reply.
    excerpt: String,
}

impl From<ConversationSummary> for Conversation {
    fn from(summary: ConversationSummary) -> Self {
        Self {
            conversation_id: summary.conversation.to_string(),
            snapshot_count: summary.snapshots,
            state_id: summary.head.map(|state| state.to_string()),
            token_count: summary.token_count,
            timestamp: summary.updated.as_secs_f64(),
            updated_at: rfc3339(summary.updated),
            excerpt: summary.excerpt,
        }
    }
}

/// List conversations
///
/// Without `latest_first` they are unordered with a bucket or encryption. With it, a bucket pages by
/// its own times, in whole seconds.
#[utoipa::path(
    method(get, post), path = "/list_conversations", tag = "Snapshots",
    request_body(content = ListConversationsRequest, example = json!({"limit": 100})),
    responses((status = 200, description = "One page.", body = ConversationPage))
)]
pub async fn list(
    SnapshotCall(snapshots, body): SnapshotCall<ListConversationsRequest>,
) -> ApiResult<Json<ConversationPage>> {
    let (limit, cursor) = body.page.page()?;
    let prefix = body.own.prefix.unwrap_or_default();
    at_most("prefix", prefix.len(), limits::LABEL_BYTES, "bytes")?;
    let part = body.own.contains.unwrap_or_default();
    at_most("contains", part.len(), limits::LABEL_BYTES, "bytes")?;
    let order = match body.own.latest_first {
        Some(true) => ListOrder::LatestFirst,
        _ => ListOrder::Fixed,
    };
    let filter = NameFilter::new(&prefix, &part);
    let page = snapshots.conversations(filter, order, limit, cursor).await?;
    let conversations = page.items.into_iter().map(Conversation::from).collect();
    Ok(Json(ConversationPage { success: true, conversations, next_cursor: page.next_cursor }))
}

#[derive(Serialize, ToSchema)]
pub struct ConversationDeleted {
    success: bool,
    deleted: bool,
    deleted_snapshots: u64,
    /// Conversations forked from this one. They remain, with the text and state that they share.
    forks: Vec<String>,
}

/// Delete a conversation
///
/// Removes its text, state and stored responses from every tier, except what a fork or a shared
/// prefix still needs. The `rid` of a recent anonymous request deletes that request's state.
/// A running turn answers but is not recorded, and waiting turns get 404.
#[utoipa::path(
    post, path = "/delete_conversation", tag = "Snapshots",
    request_body(content = ConversationFields, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "Gone.", body = ConversationDeleted))
)]
pub async fn delete(
    State(service): State<Service>,
    Call(caller, body): Call<ConversationFields>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        let deleted = snapshots.delete_conversation(body.required()?).await?;
        let forks = deleted.forks.iter().map(ToString::to_string).collect();
        Ok(ConversationDeleted {
            success: true,
            deleted: deleted.existed,
            deleted_snapshots: deleted.snapshots,
            forks,
        })
    })
    .await
}
