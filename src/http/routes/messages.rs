//! Reading a conversation or a session back.

use axum::Json;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::SnapshotCall;
use crate::domain::{Chat, SessionId};
use crate::http::body::request;
use crate::http::error::ApiResult;
use crate::http::wire::check::name;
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
    #[serde(flatten)]
    said: Said,
}

#[derive(Default, Serialize, ToSchema)]
struct Said {
    /// Null for a state that is no chat.
    messages: Option<Vec<StoredMessage>>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// All the text of a state that is no chat, and otherwise null.
    text: Option<String>,
    /// How many messages the chat has, with those that `last` left out.
    message_count: Option<usize>,
}

impl Said {
    fn new(said: Result<Chat, String>, LastField { last }: LastField) -> Self {
        let Chat { messages, tools, .. } = match said {
            Ok(chat) => chat,
            Err(text) => return Self { text: Some(text), ..Self::default() },
        };
        let skipped = last.map_or(0, |last| messages.len().saturating_sub(last as usize));
        Self {
            message_count: Some(messages.len()),
            messages: Some(messages.into_iter().skip(skipped).map(Into::into).collect()),
            tools: Some(tools),
            text: None,
        }
    }
}

/// Read a turn's messages
///
/// With no selector, the head's. It reads another model's chats too.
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
    Ok(Json(Messages { success: true, record: snapshot.into(), said: Said::new(said, body.own) }))
}

#[derive(Deserialize, ToSchema)]
struct SessionFields {
    session_id: String,
    /// One of the session's states.
    state_id: Option<String>,
}

request!(SessionMessagesRequest { session: SessionFields, own: LastField });

#[derive(Serialize, ToSchema)]
pub struct SessionMessages {
    success: bool,
    state_id: String,
    #[serde(flatten)]
    said: Said,
}

/// Read a session's messages
///
/// With no `state_id`, those of its longest recent state.
#[utoipa::path(
    method(get, post), path = "/get_session_messages", tag = "Snapshots",
    request_body(content = SessionMessagesRequest, example = json!({"session_id": "demo"})),
    responses((status = 200, description = "What was said.", body = SessionMessages))
)]
pub async fn of_session(
    SnapshotCall(snapshots, body): SnapshotCall<SessionMessagesRequest>,
) -> ApiResult<Json<SessionMessages>> {
    let SessionFields { session_id, state_id } = body.session;
    let (state, said) =
        snapshots.read_session(SessionId::of(&session_id), name("state_id", state_id)?).await?;
    let said = Said::new(said, body.own);
    Ok(Json(SessionMessages { success: true, state_id: state.to_string(), said }))
}
