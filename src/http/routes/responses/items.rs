//! Stored messages as items, and items by their ids.
//!
//! A response's own output has the ids that it was sent with, which name the response. Any other
//! item's id is a hash of its contents and its number among its equals, so that it stays the same
//! while others come and go.

use std::collections::HashMap;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::assembler::Assembler;
use super::input::{self, InputItem};
use super::output::{ConversationRef, ItemBody, OutputItem, OutputPart, ResponseObject, Status};
use super::toolset::Toolset;
use crate::domain::{ConversationId, ErrorKind, Message, RequestId, Role, Segment};
use crate::http::body::{FromFields, TextOrList};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::check::{at_most, within};
use crate::http::wire::parts::Intake;
use crate::http::wire::pictures::data_url;
use crate::service::{OpenConversation, Skips, Snapshots, StoredResponse};

fn bodies(message: &Message) -> Vec<ItemBody> {
    let (text, role) = (message.content.clone(), message.role.into());
    let part = |segment| match segment {
        Segment::Text(text) => OutputPart::InputText { text },
        Segment::Picture(picture) => {
            OutputPart::InputImage { image_url: data_url(&picture), detail: "auto" }
        }
    };
    let parts =
        (!message.pictures.is_empty()).then(|| message.segments().into_iter().map(part).collect());
    let own = match message.role {
        Role::Tool => ItemBody::FunctionCallOutput {
            call_id: message.tool_call_id.clone().unwrap_or_default(),
            output: parts.map_or(TextOrList::Text(text), TextOrList::List),
        },
        Role::Assistant => {
            let part =
                OutputPart::OutputText { text, annotations: Vec::new(), logprobs: Vec::new() };
            ItemBody::Message { role, content: vec![part] }
        }
        Role::System | Role::User => ItemBody::Message {
            role,
            content: parts.unwrap_or(vec![OutputPart::InputText { text }]),
        },
    };
    let only_more = message.content.is_empty()
        && (message.reasoning.is_some() || !message.tool_calls.is_empty());
    let reasoning = message.reasoning.clone().map(|text| ItemBody::Reasoning {
        summary: Vec::new(),
        content: vec![OutputPart::ReasoningText { text }],
    });
    let calls = message.tool_calls.iter().cloned().map(|call| ItemBody::FunctionCall {
        call_id: call.id,
        namespace: None,
        name: call.name,
        arguments: call.arguments,
    });
    reasoning.into_iter().chain((!only_more).then_some(own)).chain(calls).collect()
}

pub fn items(messages: &[Message], skips: &Skips) -> Vec<OutputItem> {
    let mut numbers = HashMap::new();
    let item = |(position, body): (usize, ItemBody)| {
        let hash = blake3::hash(json!(body).to_string().as_bytes()).to_hex();
        let number = numbers.entry(hash).and_modify(|number| *number += 1).or_insert(0);
        *number += skips.get(&position).copied().map_or(0, u64::from);
        OutputItem { id: format!("msg_{hash:.24}_{number}"), status: Status::Completed, body }
    };
    messages.iter().flat_map(bodies).enumerate().map(item).collect()
}

pub fn of_conversation(open: &OpenConversation) -> Vec<OutputItem> {
    items(&open.messages, &open.skips)
}

/// All that a response followed. In a conversation, these have the ids that they have there.
pub async fn before_response(snapshots: &Snapshots, id: &RequestId) -> ApiResult<Vec<OutputItem>> {
    let (response, input) = response(snapshots, id).await?;
    let Some(ConversationRef { id }) = response.echo.conversation else {
        return Ok(items(&input, &Skips::new()));
    };
    let skips = match snapshots.conversation(id.parse()?).await {
        // It was made by a `conversation_id`, so none of its items can have been deleted.
        Err(error) if error.kind == ErrorKind::NotFound => Skips::new(),
        found => found?.skips,
    };
    Ok(items(&input, &skips))
}

/// The skips by which the other items keep their ids once the one at `deleted` is gone.
pub fn skips_without(all: &[OutputItem], skips: &Skips, deleted: usize) -> Skips {
    let mut skips = skips.clone();
    let freed = skips.remove(&deleted).unwrap_or(0).saturating_add(1);
    let content = |position: usize| all[position].id.rsplit_once('_').map(|(hash, _)| hash);
    if let Some(next_equal) = (deleted + 1..all.len()).find(|&it| content(it) == content(deleted)) {
        let skip = skips.entry(next_equal).or_default();
        *skip = skip.saturating_add(freed);
    }
    let moved = |(position, skip)| (position - usize::from(position > deleted), skip);
    skips.into_iter().map(moved).collect()
}

pub fn ids(items: &[OutputItem]) -> Vec<&str> {
    items.iter().map(|item| item.id.as_str()).collect()
}

/// Which message has the item at `position`, and what is left of it without that.
pub fn without_item(messages: &[Message], position: usize) -> (usize, Option<Message>) {
    let parts = messages.iter().enumerate().flat_map(|(index, message)| {
        let bodies = bodies(message);
        let count = bodies.len();
        bodies.into_iter().enumerate().map(move |(part, body)| (index, count - part, count, body))
    });
    let (index, from_end, count, body) = { parts }.nth(position).expect("the item was found");
    let mut rest = messages[index].clone();
    match body {
        ItemBody::Reasoning { .. } => rest.reasoning = None,
        ItemBody::FunctionCall { .. } => {
            drop(rest.tool_calls.remove(rest.tool_calls.len() - from_end))
        }
        _ => {
            rest.content.clear();
            rest.pictures.clear();
        }
    }
    (index, Some(rest).filter(|_| count > 1))
}

/// A stored response, and the messages that it followed.
pub async fn response(
    snapshots: &Snapshots,
    id: &RequestId,
) -> ApiResult<(ResponseObject, Vec<Message>)> {
    let StoredResponse { echo, generation, input } = snapshots.response(id).await?;
    let echo = echo
        .map(|json| serde_json::from_str(&json))
        .transpose()
        .map_err(|_| ApiError::internal())?;
    let assembler =
        Assembler::new(snapshots.service.model(), id, generation.created, echo.unwrap_or_default());
    Ok((assembler.collect(generation).await?, input))
}

/// The response whose output has an item, if its id tells.
fn owner(item: &str) -> Option<RequestId> {
    format!("resp_{}", item.strip_prefix("item_")?.rsplit_once('_')?.0).parse().ok()
}

/// Where an item is among a conversation's, by either of its ids.
pub async fn position(snapshots: &Snapshots, all: &[OutputItem], id: &str) -> ApiResult<usize> {
    let absent = || ErrorKind::NotFound.because("that item is not in this conversation").into();
    let Some(owner) = owner(id) else {
        return all.iter().position(|it| it.id == id).ok_or_else(absent);
    };
    let (response, input) = response(snapshots, &owner).await?;
    let index = response.output.iter().position(|it| it.id == id).ok_or_else(absent)?;
    let text = |item: &OutputItem| {
        let body = json!(item.body);
        // A stored call does not say that it was a custom tool's.
        let kind = body["type"].as_str().map(|it| it.replace("custom_tool", "function"));
        json!([kind, body["role"], body["content"][0]["text"], body["call_id"]])
    };
    // The conversation begins with what is left of the items before this one.
    let mut at = 0;
    for earlier in items(&input, &Skips::new()).iter().chain(&response.output[..index]) {
        at += usize::from(all.get(at).is_some_and(|it| text(it) == text(earlier)));
    }
    all.get(at)
        .filter(|it| text(it) == text(&response.output[index]))
        .map(|_| at)
        .ok_or_else(absent)
}

/// The messages of a request's items, with each reference replaced by what it stands for.
pub async fn read(
    snapshots: &Snapshots,
    context: &[OutputItem],
    field: &str,
    mut items: Vec<InputItem>,
    tools: &Toolset,
    intake: &mut Intake,
) -> ApiResult<Vec<Message>> {
    at_most(field, items.len(), limits::MESSAGES, "items")?;
    let (mut bytes, mut known) = (0, HashMap::new());
    let remember = |item: &OutputItem| (item.id.clone(), json!(item));
    known.extend(context.iter().map(remember));
    for item in &mut items {
        if let Some(id) = item.reference() {
            if let Some(owner) = owner(id).filter(|_| !known.contains_key(id)) {
                known.extend(response(snapshots, &owner).await?.0.output.iter().map(remember));
            }
            let unknown =
                || ErrorKind::NotFound.because(format!("no item {id:.80?} is stored here"));
            let found = known.get(id).ok_or_else(unknown)?;
            bytes += found.to_string().len();
            at_most(field, bytes, limits::BODY_BYTES, "bytes of items that are referred to")?;
            *item = InputItem::from_fields(found)?;
        }
    }
    input::messages(field, items, tools, intake)
}

#[derive(Deserialize, ToSchema)]
pub struct ItemQuery {
    /// The id of the item before the page.
    after: Option<String>,
    #[schema(minimum = 1, maximum = 100, default = 20)]
    limit: Option<usize>,
    order: Option<Order>,
}

/// `desc`, the latest first, is the default.
#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    Desc,
}

#[derive(Serialize, ToSchema)]
pub struct ItemPage {
    object: &'static str,
    data: Vec<OutputItem>,
    /// Empty on an empty page, as is `last_id`.
    first_id: String,
    last_id: String,
    has_more: bool,
}

impl ItemPage {
    pub fn of(data: Vec<OutputItem>, has_more: bool) -> Self {
        let [first_id, last_id] =
            [data.first(), data.last()].map(|it| it.map_or(String::new(), |it| it.id.clone()));
        Self { object: "list", data, first_id, last_id, has_more }
    }
}

impl ItemQuery {
    /// Only a `conversation`'s items can be deleted.
    pub async fn page(
        self,
        snapshots: &Snapshots,
        conversation: Option<&ConversationId>,
        mut all: Vec<OutputItem>,
    ) -> ApiResult<ItemPage> {
        let limit = within("limit", self.limit, 1..=limits::ITEMS)?.unwrap_or(20);
        let is_ascending = self.order == Some(Order::Asc);
        if let Some(after) = self.after {
            let cursor = match position(snapshots, &all, &after).await {
                Ok(at) => at..at + 1,
                Err(error) if error.status == StatusCode::NOT_FOUND => {
                    let gap =
                        conversation.and_then(|id| snapshots.find_gap(id, &ids(&all), &after));
                    let unknown = || ApiError::invalid("after", "it is none of these items");
                    gap.map(|at| at..at).ok_or_else(unknown)?
                }
                Err(error) => return Err(error),
            };
            if is_ascending { drop(all.drain(..cursor.end)) } else { all.truncate(cursor.start) }
        }
        if !is_ascending {
            all.reverse();
        }
        let has_more = all.len() > limit;
        all.truncate(limit);
        Ok(ItemPage::of(all, has_more))
    }
}
