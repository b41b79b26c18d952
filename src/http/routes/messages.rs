//! Reading a conversation back.

use axum::Json;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::SnapshotCall;
use crate::http::body::request;
use crate::http::error::ApiResult;
use crate::http::wire::messages::StoredMessage;
use crate::http::wire::record::Record;
use crate::http::wire::turn::{ChoiceFields, ConversationFields};

#[derive(Deserialize, ToSchema)]
struct LastField {
    /// Only this many of the latest messages.
    last: Option<u32>,
}

request!(MessagesRequest {
    conversation: ConversationFields,
    choice: ChoiceFields,
    own: LastField
});

#[derive(Serialize, ToSchema)]
pub struct Messages {
    success: bool,
    #[serde(flatten)]
    record: Record,
    /// Null for a state that is no chat.
    messages: Option<Vec<StoredMessage>>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// All the text of a state that is no chat, and otherwise null.
    text: Option<String>,
}

/// Read a snapshot's messages
///
/// With no selector, the highest listed turn, or the head if none is listed. It reads another
/// model's chats too.
#[utoipa::path(
    method(get, post), path = "/get_messages", tag = "Snapshots",
    request_body(content = MessagesRequest, example = json!({"conversation_id": "demo", "head": true})),
    responses((status = 200, description = "The record, and what was said.", body = Messages))
)]
pub async fn get(
    SnapshotCall(snapshots, body): SnapshotCall<MessagesRequest>,
) -> ApiResult<Json<Messages>> {
    let (snapshot, said) =
        snapshots.read(body.conversation.required()?, body.choice.choice()?).await?;
    let (messages, tools, text) = match said {
        Ok(chat) => {
            let skipped =
                body.own.last.map_or(0, |last| chat.messages.len().saturating_sub(last as usize));
            (
                Some(chat.messages.into_iter().skip(skipped).map(Into::into).collect()),
                Some(chat.tools),
                None,
            )
        }
        Err(text) => (None, None, Some(text)),
    };
    Ok(Json(Messages { success: true, record: snapshot.into(), messages, tools, text }))
}
