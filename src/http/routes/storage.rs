//! The store as a whole: its health, its use, and emptying its fast tiers.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{SnapshotCall, once};
use crate::domain::OwnerKind;
use crate::http::body::Call;
use crate::http::error::ApiResult;
use crate::http::wire::check::ensure;
use crate::http::wire::record::Place;
use crate::http::wire::turn::ConversationFields;
use crate::service::{Control, Damaged, Service};

#[derive(Serialize, ToSchema)]
pub struct Verification {
    /// The check ran, whatever it found.
    success: bool,
    checked: u64,
    damaged: Vec<Damage>,
}

#[derive(Serialize, ToSchema)]
struct Damage {
    #[serde(flatten)]
    place: Place,
    problem: String,
}

/// Check stored turns against their checksums
///
/// One conversation's, or all.
#[utoipa::path(
    post, path = "/verify_snapshots", tag = "Snapshots",
    request_body(content = ConversationFields, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "What was found.", body = Verification))
)]
pub async fn verify(
    SnapshotCall(snapshots, body): SnapshotCall<ConversationFields>,
) -> ApiResult<Json<Verification>> {
    let verified = snapshots.verify(body.optional()?).await?;
    let damage = |found: Damaged| Damage {
        place: Place::new(&found.conversation, &found.selector),
        problem: found.problem,
    };
    let damaged = verified.damaged.into_iter().map(damage).collect();
    Ok(Json(Verification { success: true, checked: verified.checked, damaged }))
}

#[derive(Serialize, ToSchema)]
pub struct Stats {
    success: bool,
    snapshots: u64,
    conversations: u64,
    resident: SlotUse,
    ram: TierUse,
    disk: TierUse,
    /// In RAM, and still to be written.
    pending_bytes: u64,
    /// Pieces that failed their checksum since the server started.
    damage_found: u64,
    /// This replica's states, by their owner. Absent for one conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    owners: Option<Owners>,
}

#[derive(Serialize, ToSchema)]
struct Owners {
    conversations: Held,
    sessions: Held,
    /// Stored responses outside any conversation or session.
    responses: Held,
    anonymous_requests: Held,
}

#[derive(Serialize, ToSchema)]
struct Held {
    states: u64,
    /// Their computed state. What several of them share counts for each.
    size_bytes: u64,
}

#[derive(Serialize, ToSchema)]
struct SlotUse {
    used_slots: u32,
    slots: u32,
}

#[derive(Serialize, ToSchema)]
struct TierUse {
    used_bytes: u64,
    budget_bytes: u64,
}

/// The use and budget of each tier
///
/// One conversation's use, or all.
#[utoipa::path(
    method(get, post), path = "/snapshot_stats", tag = "Snapshots",
    request_body(content = ConversationFields, example = json!({})),
    responses((status = 200, description = "The figures.", body = Stats))
)]
pub async fn stats(
    SnapshotCall(snapshots, body): SnapshotCall<ConversationFields>,
) -> ApiResult<Json<Stats>> {
    let stats = snapshots.stats(body.optional()?).await?;
    let usage = stats.usage;
    let owners = stats.holdings.map(|holdings| {
        let held = |kind| {
            let holding = holdings.get(&kind).copied().unwrap_or_default();
            Held { states: holding.states, size_bytes: holding.size_bytes }
        };
        Owners {
            conversations: held(OwnerKind::Conversation),
            sessions: held(OwnerKind::Session),
            responses: held(OwnerKind::Response),
            anonymous_requests: held(OwnerKind::Request),
        }
    });
    Ok(Json(Stats {
        success: true,
        snapshots: usage.snapshots,
        conversations: usage.conversations,
        resident: SlotUse { used_slots: stats.resident_slots, slots: stats.slots },
        ram: TierUse { used_bytes: usage.ram_bytes, budget_bytes: usage.ram_budget },
        disk: TierUse { used_bytes: usage.disk_bytes, budget_bytes: usage.disk_budget },
        pending_bytes: usage.pending_bytes,
        damage_found: usage.damage_found,
        owners,
    }))
}

#[derive(ToSchema)]
pub struct DeleteCachedRequest {}

#[derive(Serialize, ToSchema)]
pub struct CachedDeleted {
    success: bool,
    /// On this replica. The others follow within seconds.
    deleted_states: usize,
}

/// Delete the states that belong to no conversation
///
/// Those of the tenant's anonymous requests and sessions, from every tier. Stored responses stay.
#[utoipa::path(
    post, path = "/delete_cached_states", tag = "Snapshots",
    request_body(content = DeleteCachedRequest, example = json!({})),
    responses((status = 200, description = "Gone.", body = CachedDeleted))
)]
pub async fn delete_cached(
    State(service): State<Service>,
    Call(caller, fields): Call<Map<String, Value>>,
) -> ApiResult<Response> {
    // Whoever sends a name expects less to go.
    for name in fields.keys() {
        ensure(name == "tenant", name, "this route erases all cached states, and takes no field")?;
    }
    once(&service, caller, async |snapshots| {
        Ok(CachedDeleted { success: true, deleted_states: snapshots.delete_cached_states().await? })
    })
    .await
}

#[derive(Serialize, ToSchema)]
pub struct Flushed {
    success: bool,
    message: &'static str,
}

/// Empty the resident slots and the RAM tier
///
/// Stored state stays.
#[utoipa::path(
    method(get, post), path = "/flush_cache", tag = "Operation",
    responses((status = 200, description = "Emptied.", body = Flushed))
)]
pub async fn flush(State(control): State<Control>) -> ApiResult<Json<Flushed>> {
    control.flush_cache().await?;
    Ok(Json(Flushed { success: true, message: "the resident slots and the RAM tier are empty" }))
}
