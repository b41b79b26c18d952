//! The latest requests: what each reused, and in words why not more.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::SnapshotCall;
use crate::domain::{ConversationId, SessionId, Tier};
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::http::wire::check::{name, within};
use crate::http::wire::record::rfc3339;
use crate::http::wire::timings::Timings;
use crate::service::recent::{self, KEPT, Part};

/// The rest of the causes cost least, and would make the reply long.
const MOST_CAUSES: usize = 20;

#[derive(Deserialize, ToSchema)]
pub struct RecentRequestsRequest {
    /// It bounds `requests`. The `causes` are of all that are kept.
    #[schema(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
    /// Only this conversation's requests and causes.
    conversation_id: Option<String>,
    /// Only this session's.
    session_id: Option<String>,
    /// True lists only requests that have a `miss_reason`.
    misses: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct RecentRequests {
    success: bool,
    /// Whose requests these are. Null for the server's own.
    tenant: Option<String>,
    /// Newest first.
    requests: Vec<RecentRequest>,
    /// The 20 costliest, in that order.
    causes: Vec<MissCause>,
    totals: ReuseTotals,
}

#[derive(Serialize, ToSchema)]
struct RecentRequest {
    rid: String,
    conversation_id: Option<String>,
    session_id: Option<String>,
    /// The state that it left. Null if it kept none.
    state_id: Option<String>,
    /// The state that that one continues.
    parent_state_id: Option<String>,
    /// Its arrival, in Unix seconds.
    timestamp: f64,
    /// The same instant in RFC 3339.
    created_at: String,
    /// How many messages its prompt had, if that was a chat.
    message_count: Option<usize>,
    /// Where its state came from: `resident`, `ram`, `disk`, `remote` or `none`.
    tier: &'static str,
    reused_tokens: u32,
    computed_tokens: u32,
    generated_tokens: u32,
    timings: Timings,
    /// As in the reply's `reuse`.
    miss_reason: Option<&'static str>,
    /// The miss in words.
    cause: Option<String>,
    /// Null unless its prompt is recognisably a changed version of a stored one.
    change: Option<PromptChange>,
}

/// A prompt's first difference from a stored state. The texts are null once the store no longer
/// has both states, and for a request that kept none.
#[derive(Serialize, ToSchema)]
struct PromptChange {
    /// A message's role, or `tools`. `template`: the same messages and tools were rendered
    /// differently. `prompt`: one of the two is no chat.
    role: &'static str,
    /// The message's place in the chat, from 0.
    index: Option<usize>,
    /// Tokens that were computed although the stored state has them too.
    recomputed_tokens: u32,
    /// The stored text around the difference, with `¶` for a control token. It starts with `before` and `was`.
    stored: Option<String>,
    /// The sent text around it. It starts with `before` and `now`.
    sent: Option<String>,
    before: Option<String>,
    was: Option<String>,
    now: Option<String>,
}

/// The misses that one fix would end.
#[derive(Serialize, ToSchema)]
struct MissCause {
    /// The `cause` of the latest of them.
    cause: String,
    /// That request.
    rid: String,
    requests: u64,
    /// How many different changes they made in this place.
    variants: usize,
    /// What they computed again, together.
    tokens: u64,
    estimated_seconds: Option<f64>,
}

/// Of all this tenant's requests since the server started.
#[derive(Serialize, ToSchema)]
struct ReuseTotals {
    requests: u64,
    reused_tokens: u64,
    computed_tokens: u64,
    hits: HitsByTier,
    /// The server's measured speed. Null until it has computed 32 tokens of one prompt.
    prefill_tokens_per_second: Option<f64>,
    /// An estimate: `reused_tokens` at that speed.
    estimated_saved_seconds: Option<f64>,
}

/// Requests, by where their state came from.
#[derive(Serialize, ToSchema)]
struct HitsByTier {
    resident: u64,
    ram: u64,
    disk: u64,
    remote: u64,
    /// Cold starts.
    none: u64,
}

/// List recent requests, and why they missed
///
/// This replica keeps each tenant's latest 1,000 in memory.
#[utoipa::path(
    method(get, post), path = "/recent_requests", tag = "Snapshots",
    request_body(content = RecentRequestsRequest, example = json!({"limit": 100})),
    responses((status = 200, description = "The latest.", body = RecentRequests))
)]
pub async fn list(
    SnapshotCall(snapshots, body): SnapshotCall<RecentRequestsRequest>,
) -> ApiResult<Json<RecentRequests>> {
    let limit = within("limit", body.limit, 1..=KEPT)?.unwrap_or(limits::SHORT_PAGE_DEFAULT);
    let conversation: Option<ConversationId> = name("conversation_id", body.conversation_id)?;
    let session = body.session_id.as_deref().map(SessionId::of);
    let (mut requests, totals) = snapshots.recent_requests().await?;
    requests.retain(|it| {
        (conversation.is_none() || it.conversation == conversation)
            && (session.is_none() || it.session == session)
            && (body.misses != Some(true) || it.reuse.miss_reason.is_some())
    });

    let speed = snapshots.service.control.metrics.prefill_speed.tokens_per_second();
    let seconds = |tokens: u64| speed.map(|speed| tokens as f64 / speed);
    let causes = recent::rank(&requests).into_iter().take(MOST_CAUSES).map(|it| MissCause {
        cause: it.description,
        rid: it.latest.to_string(),
        requests: it.requests,
        variants: it.variants,
        tokens: it.tokens,
        estimated_seconds: seconds(it.tokens),
    });
    let hits = |tier| totals.hits.get(&tier).copied().unwrap_or(0);
    Ok(Json(RecentRequests {
        success: true,
        tenant: Some(snapshots.tenant.to_string()).filter(|name| !name.is_empty()),
        causes: causes.collect(),
        requests: requests.into_iter().take(limit).map(Into::into).collect(),
        totals: ReuseTotals {
            requests: totals.requests,
            reused_tokens: totals.reused_tokens,
            computed_tokens: totals.computed_tokens,
            hits: HitsByTier {
                resident: hits(Some(Tier::Resident)),
                ram: hits(Some(Tier::Ram)),
                disk: hits(Some(Tier::Disk)),
                remote: hits(Some(Tier::Remote)),
                none: hits(None),
            },
            prefill_tokens_per_second: speed,
            estimated_saved_seconds: seconds(totals.reused_tokens),
        },
    }))
}

impl From<recent::RecentRequest> for RecentRequest {
    fn from(request: recent::RecentRequest) -> Self {
        let reuse = request.reuse;
        Self {
            cause: recent::describe(&request),
            change: request.change().cloned().map(Into::into),
            rid: request.rid.to_string(),
            conversation_id: request.conversation.map(|it| it.to_string()),
            session_id: request.session.map(|it| it.to_string()),
            state_id: request.state.map(|it| it.to_string()),
            parent_state_id: request.parent.map(|it| it.to_string()),
            timestamp: request.created.as_secs_f64(),
            created_at: rfc3339(request.created),
            message_count: request.messages,
            tier: reuse.source.map_or("none", Tier::name),
            reused_tokens: reuse.reused_tokens,
            computed_tokens: reuse.computed_tokens,
            generated_tokens: request.generated_tokens,
            timings: Timings::new(request.timings, reuse, request.generated_tokens),
            miss_reason: reuse.miss_reason.map(Into::into),
        }
    }
}

impl From<recent::Change> for PromptChange {
    fn from(change: recent::Change) -> Self {
        let (role, index) = match change.part {
            Part::Message { index, role } => (role.into(), Some(index)),
            Part::Tools => ("tools", None),
            Part::Template => ("template", None),
            Part::Prompt => ("prompt", None),
        };
        let text = change.excerpts.as_ref();
        Self {
            role,
            index,
            recomputed_tokens: change.recomputed_tokens,
            stored: text.map(|it| format!("{}{}{}", it.before, it.was, it.after_was)),
            sent: text.map(|it| format!("{}{}{}", it.before, it.now, it.after_now)),
            before: text.map(|it| it.before.clone()),
            was: text.map(|it| it.was.clone()),
            now: text.map(|it| it.now.clone()),
        }
    }
}
