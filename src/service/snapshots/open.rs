//! *Open* conversations: those made through OpenAI's route. Their names are random, so whoever holds
//! one may use it. Each has a document, by which it exists before its first turn.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::catalog::Snapshots;
use crate::domain::{ConversationId, ErrorKind, Line, Message, Result, Timestamp};
use crate::service::reply::Recording;
use crate::service::turn::{
    ConversationLock, Request, Ticket, mint, replay, start, without_instructions,
};
use crate::store::Redaction;

/// Equal items are told apart by a number. This has, by an item's position, how many numbers before
/// its own went with deleted items.
pub type Skips = BTreeMap<usize, u32>;

#[derive(Serialize, Deserialize)]
struct Document {
    created: Timestamp,
    metadata: String,
    #[serde(default)]
    skips: Skips,
}

impl Document {
    fn store(&self, stored: &mut Option<Vec<u8>>) -> Result<()> {
        *stored = Some(rmp_serde::to_vec_named(self).expect("it is plain data"));
        Ok(())
    }

    fn of(stored: &Option<Vec<u8>>) -> Result<Self> {
        let gone = || ErrorKind::NotFound.because("the conversation has been deleted");
        Recording::decode(stored.as_ref().ok_or_else(gone)?)
    }
}

pub struct OpenConversation {
    pub id: ConversationId,
    pub created: Timestamp,
    /// A JSON object.
    pub metadata: String,
    pub messages: Vec<Message>,
    pub skips: Skips,
}

/// Until this is used or dropped, the conversation has no other turn here.
pub struct OpenTurn(Ticket, ConversationLock);

impl Snapshots {
    /// `ids` are those of the conversation's items before the one at `position` was deleted.
    pub fn note_gap(&self, conversation: &ConversationId, ids: &[&str], position: usize) {
        let item = (self.tenant.clone(), conversation.clone(), ids[position].to_owned());
        self.service.gaps.note(item, ids[..position].last().copied());
    }

    pub fn find_gap(
        &self,
        conversation: &ConversationId,
        ids: &[&str],
        deleted: &str,
    ) -> Option<usize> {
        self.service.gaps.find((self.tenant.clone(), conversation.clone(), deleted.to_owned()), ids)
    }

    pub async fn open_conversation(
        &self,
        metadata: String,
        messages: Vec<Message>,
    ) -> Result<OpenConversation> {
        if let Some(first) = replay(self.keyed.as_deref())
            && let Some(turn) = first?.completion().await?.turn
        {
            return self.conversation(turn.conversation).await;
        }
        let id = ConversationId::from(&mint("conv_"));
        let created = Timestamp::now();
        let document = Document { created, metadata: metadata.clone(), skips: Skips::new() };
        let own_id = id.clone();
        self.in_store(move |store| store.edit_document(&own_id, &|it| document.store(it))).await?;
        let opened =
            OpenConversation { id: id.clone(), created, metadata, messages, skips: Skips::new() };
        if !opened.messages.is_empty()
            && let Err(error) =
                self.extend(self.begin_turn(&id).await?, opened.messages.clone()).await
        {
            return self.delete_conversation(id).await.and(Err(error));
        }
        Ok(opened)
    }

    pub async fn set_metadata(&self, id: ConversationId, metadata: String) -> Result<()> {
        let edit = move |stored: &mut _| {
            Document { metadata: metadata.clone(), ..Document::of(stored)? }.store(stored)
        };
        self.in_store(move |store| store.edit_document(&id, &edit)).await
    }

    pub async fn conversation(&self, id: ConversationId) -> Result<OpenConversation> {
        self.in_store(move |store| {
            let (head, document) = store.head(&id)?;
            let unknown = || {
                ErrorKind::NotFound.because(format!(
                    "no conversation {:?} was made through /v1/conversations",
                    id.as_str()
                ))
            };
            let Document { created, metadata, skips } =
                Recording::decode(&document.ok_or_else(unknown)?)?;
            let chat = head.as_ref().and_then(|head| head.state.transcript.chat.as_ref());
            let messages = chat.map_or(&[][..], without_instructions).to_vec();
            Ok(OpenConversation { id, created, metadata, messages, skips })
        })
        .await
    }

    /// To be called before the messages are read that a change depends on.
    pub async fn begin_turn(&self, id: &ConversationId) -> Result<OpenTurn> {
        let ticket = self.admit(id)?;
        let lock = ticket.lock(Line::Head).await?;
        Ok(OpenTurn(ticket, lock))
    }

    /// Adds a turn that has these messages: the head's, and some more.
    pub async fn extend(
        &self,
        OpenTurn(ticket, lock): OpenTurn,
        messages: Vec<Message>,
    ) -> Result<()> {
        let done = start(ticket, Request::Extend(messages), Some(lock)).await?.completion().await?;
        let cut = ErrorKind::Unavailable.because("the items were not stored; try again");
        done.turn.map(drop).ok_or(cut)
    }

    /// Erases one of the head's messages from every turn, or all of it but `rest`. `skips` are
    /// those of the items that remain.
    pub async fn erase_message(
        &self,
        turn: OpenTurn,
        open: &OpenConversation,
        position: usize,
        rest: Option<Message>,
        skips: Skips,
    ) -> Result<()> {
        let redaction = Redaction::new(&open.messages, position, rest);
        let id = open.id.clone();
        let edit = move |stored: &mut _| {
            Document { skips: skips.clone(), ..Document::of(stored)? }.store(stored)
        };
        self.delete(None, move |store| (store.redact(&id, &redaction, &edit), turn).0).await
    }

    /// Whether an earlier call with this key has changed the conversation.
    pub async fn is_repeat(&self, conversation: &ConversationId) -> Result<bool> {
        let id = conversation.clone();
        Ok(self.keyed.is_some() && self.in_store(move |store| store.was_changed(&id)).await?)
    }
}
