//! Finds the state that a save means, and names it durably.

use std::time::{Duration, Instant};

use super::catalog::{Snapshots, unnamed};
use crate::domain::{
    Choice, ConversationId, ErrorKind, RequestId, Result, Selector, SessionId, Snapshot, StateId,
};

use crate::service::turn::{Finished, Request, Ticket, mint, no_head, start};
use crate::store::{PinnedState, SaveAs};

pub struct SaveRequest {
    pub rid: Option<RequestId>,
    pub conversation: Option<ConversationId>,
    pub selector: Option<Selector>,
    /// The state to save, if not the latest.
    pub choice: Choice,
    /// The session of that state, or whose longest recent state is meant.
    pub session: Option<SessionId>,
    pub label: Option<String>,
    pub metadata: Option<String>,
    pub ttl: Option<Duration>,
    pub if_state: Option<StateId>,
}

pub struct Saved {
    pub snapshot: Snapshot,
    pub written_bytes: u64,
    /// Only its text was left, and its state was computed again.
    pub recomputed: bool,
}

/// What a save means: a state, and how its request ended.
struct Subject {
    pinned: PinnedState,
    named: Finished,
    recomputed: bool,
}

impl Snapshots {
    pub async fn save(&self, request: SaveRequest) -> Result<Saved> {
        let began = self.service.builtin.store(&self.tenant).map(|_| Instant::now())?;
        let SaveRequest {
            rid,
            conversation,
            selector,
            choice,
            session,
            label,
            metadata,
            ttl,
            if_state,
        } = request;
        let namesake = session.as_ref().map(|id| id.as_str().parse()).transpose()?;
        let fallback = conversation
            .clone()
            .or(rid.as_ref().map(Into::into))
            .or(namesake)
            .ok_or_else(unnamed)?;
        // A crash may have taken both the first call's reply and its `rid`.
        let id = fallback.clone();
        if self.keyed.is_some()
            && let Some(snapshot) = self.in_store(move |store| store.saved_before(&id)).await?
        {
            return Ok(Saved { snapshot, written_bytes: 0, recomputed: false });
        }
        let Subject { mut pinned, named, mut recomputed } = if let Some(id) = session {
            let owner = fallback.clone();
            let pinned =
                self.in_store(move |store| store.copy_of_session(&id, choice.state, owner)).await?;
            Subject {
                named: Finished { conversation: None, state: pinned.id, unfinished: false },
                pinned,
                recomputed: false,
            }
        } else if choice.is_empty() {
            self.subject(rid.as_ref(), &fallback).await?
        } else {
            let (_, pinned) = self.pin(fallback.clone(), choice).await?;
            Subject {
                named: Finished { conversation: None, state: pinned.id, unfinished: true },
                pinned,
                recomputed: false,
            }
        };
        let conversation = match (conversation, named.conversation) {
            (Some(asked), Some(ran)) if asked != ran => {
                let (ran, asked) = (ran.as_str(), asked.as_str());
                return Err(ErrorKind::Conflict.because(format!(
                    "the request ran under conversation {ran:?}, not {asked:?}; save it there, then fork it"
                )));
            }
            (_, ran) => ran.unwrap_or(fallback),
        };
        if pinned.is_text_only() {
            (pinned, recomputed) = (self.repair(&conversation, pinned).await?.0, true);
        }
        let (state, ttl) = (pinned.id, ttl.or(self.service.config.default_ttl));
        let save =
            SaveAs { selector, label, metadata, ttl, if_state, unfinished: named.unfinished };
        let (snapshot, written_bytes) =
            self.in_store(move |store| store.save(&conversation, &pinned, save)).await?;
        for state in [named.state, state] {
            self.service.registry.saved(&self.tenant, state);
        }
        self.service.control.metrics.saved(began.elapsed(), written_bytes);
        Ok(Saved { snapshot, written_bytes, recomputed })
    }

    async fn subject(
        &self,
        rid: Option<&RequestId>,
        conversation: &ConversationId,
    ) -> Result<Subject> {
        let registry = &self.service.registry;
        let subject = |pinned: PinnedState, conversation, unfinished| {
            let named = Finished { conversation, state: pinned.id, unfinished };
            Ok(Subject { pinned, named, recomputed: false })
        };
        if let Some(running) = rid.and_then(|rid| registry.running(&self.tenant, rid))
            && let Some(pinned) = running.capture(0).await
        {
            return subject(pinned?, running.conversation, true);
        }
        let known = rid.and_then(|rid| registry.finished(&self.tenant, rid));
        if let Some(finished) = known
            .or_else(|| registry.latest_anonymous().filter(|_| self.service.config.single_user))
        {
            return self.recall(rid, finished).await;
        }

        let named = rid.map_or_else(|| conversation.clone(), Into::into);
        let id = named.clone();
        let head = self.in_store(move |store| store.latest_turn(&id));
        let pinned = head.await?.ok_or_else(|| match rid {
            None => no_head(conversation),
            Some(rid) => ErrorKind::NotFound.because(format!(
                "no request {:?} finished on this replica in the last ten minutes, and no conversation has that name",
                rid.as_str()
            )),
        })?;
        subject(pinned, Some(named), false)
    }

    async fn recall(&self, rid: Option<&RequestId>, named: Finished) -> Result<Subject> {
        let pin = |state| self.in_store(move |store| store.pin(state));
        match (pin(named.state).await, self.service.registry.probe(&self.tenant, named.state)) {
            (Err(error), Some(probe)) if error.kind == ErrorKind::NotFound => {
                // The rid stays the same, so that a repeated save means the same state.
                let rid = rid.cloned().unwrap_or_else(|| mint(""));
                let ticket = Ticket::admit(&self.service, &self.tenant, rid)?;
                let generation = start(ticket, Request::Recompute(None, probe), None).await?;
                let done = generation.completion().await?;
                let again = self.service.registry.finished(&self.tenant, &done.rid).ok_or(error)?;
                Ok(Subject { pinned: pin(again.state).await?, named, recomputed: true })
            }
            (Err(error), None) if error.kind == ErrorKind::NotFound => Err(ErrorKind::NotFound
                .because("that request's state has been deleted or evicted since it finished")),
            (pinned, _) => Ok(Subject { pinned: pinned?, named, recomputed: false }),
        }
    }
}
