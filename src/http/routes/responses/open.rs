//! OpenAI's conversations. Each is one of ours, with a random name. Adding items is a turn that
//! generates nothing.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::input::InputItem;
use super::items::{self, ItemPage, ItemQuery, position};
use super::output::OutputItem;
use super::stored::ResponseDeleted;
use super::toolset::Toolset;
use crate::domain::{ConversationId, MAX_METADATA_BYTES};
use crate::http::body::{Call, request};
use crate::http::error::ApiResult;
use crate::http::routes::{PathId, SnapshotCall, once};
use crate::http::wire::check::{ensure, json_at_most, required};
use crate::http::wire::envelope::unix_seconds;
use crate::http::wire::parts::Intake;
use crate::service::{OpenConversation, Service};

#[derive(Deserialize, ToSchema)]
pub struct ItemsField {
    items: Option<Vec<InputItem>>,
}

#[derive(Deserialize, ToSchema)]
pub struct MetadataField {
    /// Any JSON object of up to 4 KiB.
    #[schema(value_type = Option<Object>)]
    metadata: Option<Map<String, Value>>,
}

impl MetadataField {
    fn json(self) -> ApiResult<String> {
        json_at_most("metadata", &self.metadata, MAX_METADATA_BYTES)?;
        Ok(Value::from(self.metadata.unwrap_or_default()).to_string())
    }
}

request!(OpenRequest { items: ItemsField, metadata: MetadataField });

#[derive(Serialize, ToSchema)]
pub struct ConversationObject {
    id: String,
    object: &'static str,
    created_at: i64,
    #[schema(value_type = Object)]
    metadata: Value,
}

impl From<OpenConversation> for ConversationObject {
    fn from(open: OpenConversation) -> Self {
        let (created_at, metadata) =
            (unix_seconds(open.created), serde_json::from_str(&open.metadata).unwrap_or_default());
        Self { id: open.id.to_string(), object: "conversation", created_at, metadata }
    }
}

/// Create a conversation
///
/// Its id also serves as a `conversation_id` on every other route.
#[utoipa::path(
    post, path = "/v1/conversations", tag = "Conversations",
    request_body(content = OpenRequest, example = json!({"items": [{"role": "user", "content": "My name is Ada."}]})),
    responses((status = 200, description = "Durable.", body = ConversationObject))
)]
pub async fn create(
    State(service): State<Service>,
    Call(caller, body): Call<OpenRequest>,
) -> ApiResult<Response> {
    once(&service, caller, async |snapshots| {
        let messages = items::read(
            &snapshots,
            &[],
            "items",
            body.items.items.unwrap_or_default(),
            &Toolset::default(),
            &mut Intake::new(snapshots.service.model().sees()),
        )
        .await?;
        Ok(ConversationObject::from(
            snapshots.open_conversation(body.metadata.json()?, messages).await?,
        ))
    })
    .await
}

/// Retrieve a conversation
#[utoipa::path(
    get, path = "/v1/conversations/{id}", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef")),
    responses((status = 200, description = "The conversation.", body = ConversationObject))
)]
pub async fn get(
    PathId(id, _): PathId<ConversationId>,
    SnapshotCall(snapshots, _): SnapshotCall<IgnoredAny>,
) -> ApiResult<Json<ConversationObject>> {
    Ok(Json(snapshots.conversation(id).await?.into()))
}

/// Replace a conversation's metadata
#[utoipa::path(
    post, path = "/v1/conversations/{id}", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef")),
    request_body(content = MetadataField, example = json!({"metadata": {"topic": "demo"}})),
    responses((status = 200, description = "Durable.", body = ConversationObject))
)]
pub async fn update(
    State(service): State<Service>,
    PathId(id, _): PathId<ConversationId>,
    Call(caller, body): Call<MetadataField>,
) -> ApiResult<Response> {
    once(&service, caller, async |snapshots| {
        let mut open = snapshots.conversation(id).await?;
        open.metadata = body.json()?;
        snapshots.set_metadata(open.id.clone(), open.metadata.clone()).await?;
        Ok(ConversationObject::from(open))
    })
    .await
}

/// Delete a conversation, with its responses
#[utoipa::path(
    delete, path = "/v1/conversations/{id}", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef")),
    responses((status = 200, description = "Gone.", body = ResponseDeleted))
)]
pub async fn delete(
    State(service): State<Service>,
    PathId(id, _): PathId<ConversationId>,
    Call(caller, _): Call<IgnoredAny>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        snapshots.delete_conversation(snapshots.conversation(id.clone()).await?.id).await?;
        Ok(ResponseDeleted { id: id.to_string(), object: "conversation.deleted", deleted: true })
    })
    .await
}

/// List a conversation's items
#[utoipa::path(
    get, path = "/v1/conversations/{id}/items", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef")),
    request_body(content = ItemQuery, example = json!({"limit": 20})),
    responses((status = 200, description = "One page.", body = ItemPage))
)]
pub async fn list_items(
    PathId(id, _): PathId<ConversationId>,
    SnapshotCall(snapshots, query): SnapshotCall<ItemQuery>,
) -> ApiResult<Json<ItemPage>> {
    let all = items::of_conversation(&snapshots.conversation(id.clone()).await?);
    query.page(&snapshots, Some(&id), all).await.map(Json)
}

/// Add items to a conversation
#[utoipa::path(
    post, path = "/v1/conversations/{id}/items", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef")),
    request_body(content = ItemsField, example = json!({"items": [{"role": "user", "content": "Hello"}]})),
    responses((status = 200, description = "The items that were added.", body = ItemPage))
)]
pub async fn add_items(
    State(service): State<Service>,
    PathId(id, _): PathId<ConversationId>,
    Call(caller, body): Call<ItemsField>,
) -> ApiResult<Response> {
    once(&service, caller, async |snapshots| {
        let turn = snapshots.begin_turn(&id).await?;
        let (open, given) = (snapshots.conversation(id).await?, required("items", body.items)?);
        ensure(!given.is_empty(), "items", "the list is empty")?;
        let before = items::of_conversation(&open);
        let messages = [
            open.messages.clone(),
            items::read(
                &snapshots,
                &before,
                "items",
                given,
                &Toolset::default(),
                &mut Intake::new(snapshots.service.model().sees()),
            )
            .await?,
        ]
        .concat();
        let added = items::items(&messages, &open.skips).split_off(before.len());
        snapshots.extend(turn, messages).await?;
        Ok(ItemPage::of(added, false))
    })
    .await
}

/// Retrieve an item
#[utoipa::path(
    get, path = "/v1/conversations/{id}/items/{item_id}", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef"), ("item_id" = String, Path, example = "msg_0123456789abcdef01234567_0")),
    responses((status = 200, description = "The item.", body = OutputItem))
)]
pub async fn get_item(
    PathId(id, item): PathId<ConversationId>,
    SnapshotCall(snapshots, _): SnapshotCall<IgnoredAny>,
) -> ApiResult<Json<OutputItem>> {
    let mut all = items::of_conversation(&snapshots.conversation(id).await?);
    let at = position(&snapshots, &all, &item).await?;
    Ok(Json(OutputItem { id: item, ..all.swap_remove(at) }))
}

/// Delete an item
///
/// It is erased from every turn and response of the conversation. A response whose output it was is
/// deleted.
#[utoipa::path(
    delete, path = "/v1/conversations/{id}/items/{item_id}", tag = "Conversations",
    params(("id" = String, Path, example = "conv_0123456789abcdef0123456789abcdef"), ("item_id" = String, Path, example = "msg_0123456789abcdef01234567_0")),
    responses((status = 200, description = "The conversation.", body = ConversationObject))
)]
pub async fn delete_item(
    State(service): State<Service>,
    PathId(id, item): PathId<ConversationId>,
    Call(caller, _): Call<IgnoredAny>,
) -> ApiResult<Response> {
    once(&service, caller, async move |snapshots| {
        let turn = snapshots.begin_turn(&id).await?;
        let open = snapshots.conversation(id.clone()).await?;
        if !snapshots.is_repeat(&id).await? {
            let all = items::of_conversation(&open);
            let at = position(&snapshots, &all, &item).await?;
            let (message, rest) = items::without_item(&open.messages, at);
            let skips = items::skips_without(&all, &open.skips, at);
            snapshots.erase_message(turn, &open, message, rest, skips).await?;
            snapshots.note_gap(&id, &items::ids(&all), at);
        }
        Ok(ConversationObject::from(open))
    })
    .await
}
