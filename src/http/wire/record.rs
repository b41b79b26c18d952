//! A snapshot as it is listed, and the paging of lists.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::check::within;
use crate::domain::{ConversationId, Selector, Snapshot, Tier, Timestamp};
use crate::http::error::ApiResult;
use crate::http::limits;

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = SnapshotRecord)]
pub struct Record {
    #[serde(flatten)]
    pub fields: RecordFields,
    /// What its save was given.
    #[schema(value_type = Option<Object>)]
    metadata: Option<Value>,
}

impl From<Snapshot> for Record {
    fn from(snapshot: Snapshot) -> Self {
        let metadata = snapshot.metadata.as_ref().and_then(|json| serde_json::from_str(json).ok());
        Self { fields: snapshot.into(), metadata }
    }
}

/// All of a record but its `metadata`, under which name some replies have the record itself.
#[derive(Clone, Serialize, ToSchema)]
pub struct RecordFields {
    snapshot_id: String,
    state_id: String,
    #[serde(flatten)]
    place: Place,
    /// Unix seconds.
    timestamp: f64,
    /// The same instant in RFC 3339.
    created_at: String,
    expires_at: Option<String>,
    /// A caller's save, which policy never replaces or removes.
    saved: bool,
    /// The head is at its turn. Of that turn's names, only the first says so.
    head: bool,
    token_count: u32,
    model_name: String,
    layer_config: LayerConfig,
    /// The `snapshot_id` that this one continues or was forked from.
    parent_snapshot: Option<String>,
    /// The state's bytes, shared with other snapshots or not.
    size_bytes: u64,
    /// `resident`, `ram`, `disk` or `remote`. `none`: only its text is left, and its next use
    /// computes it again.
    tier: &'static str,
}

#[derive(Clone, Serialize, ToSchema)]
struct LayerConfig {
    /// The engine's state version and the shape of the stored pieces.
    layout: String,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Place {
    conversation_id: String,
    /// Null for a branch.
    turn_number: Option<u32>,
    branch_name: Option<String>,
}

impl Place {
    pub fn new(conversation: &ConversationId, selector: &Selector) -> Self {
        let (turn_number, branch_name) = match selector {
            Selector::Turn(number) => (Some(*number), None),
            Selector::Branch(name) => (None, Some(name.to_string())),
        };
        Self { conversation_id: conversation.to_string(), turn_number, branch_name }
    }
}

impl From<Snapshot> for RecordFields {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            place: Place::new(&snapshot.conversation, &snapshot.selector),
            snapshot_id: snapshot.snapshot_id,
            state_id: snapshot.turn.to_string(),
            timestamp: snapshot.created.as_secs_f64(),
            created_at: rfc3339(snapshot.created),
            expires_at: snapshot.expires.map(rfc3339),
            saved: snapshot.saved,
            head: snapshot.head,
            token_count: snapshot.token_count,
            model_name: snapshot.model_name,
            layer_config: LayerConfig { layout: snapshot.layout },
            parent_snapshot: snapshot.parent_snapshot,
            size_bytes: snapshot.size_bytes,
            tier: snapshot.tier.map_or("none", Tier::name),
        }
    }
}

/// An imported time can be anything; one past the calendar's end is shown as that end.
pub fn rfc3339(time: Timestamp) -> String {
    jiff::Timestamp::from_microsecond(time.0).unwrap_or(jiff::Timestamp::MAX).to_string()
}

#[derive(Deserialize, ToSchema)]
pub struct PageFields {
    #[schema(minimum = 1, maximum = 10000, default = 1000)]
    limit: Option<usize>,
    /// The previous page's `next_cursor`.
    cursor: Option<String>,
}

impl PageFields {
    pub fn page(self) -> ApiResult<(usize, Option<String>)> {
        let limit = within("limit", self.limit, 1..=limits::PAGE)?.unwrap_or(limits::PAGE_DEFAULT);
        Ok((limit, self.cursor.filter(|cursor| !cursor.is_empty())))
    }
}
