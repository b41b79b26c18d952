//! Finds the state that a save means, and names it durably.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::generate::Order;
use super::ledger::Finished;
use super::turn::{Source, no_head};
use super::{Output, ReusePolicy, Service, TurnOptions, blocking};
use crate::domain::{
    ConversationId, ErrorKind, RequestId, Result, Selector, Snapshot, StateId, Tenant,
};
use crate::store::{PinnedState, SaveAs};

pub struct SaveRequest {
    pub rid: Option<RequestId>,
    pub conversation: Option<ConversationId>,
    pub selector: Option<Selector>,
    pub label: Option<String>,
    pub ttl: Option<Duration>,
    pub if_state: Option<StateId>,
}

pub struct Saved {
    pub snapshot: Snapshot,
    pub written_bytes: u64,
    /// A probe's few tokens had left RAM, and were computed again.
    pub recomputed: bool,
}

/// What a rid stands for.
struct Subject {
    held: PinnedState,
    conversation: Option<ConversationId>,
    /// The id that the state had, if it was computed again.
    recomputed: Option<StateId>,
    /// Its request is running, or was aborted.
    unfinished: bool,
}

impl Service {
    pub async fn save(&self, tenant: &Tenant, request: SaveRequest) -> Result<Saved> {
        let (began, shelf) = (Instant::now(), self.shelf(tenant)?);
        let SaveRequest { rid, conversation, selector, label, ttl, if_state } = request;
        let fallback = conversation.clone().or(rid.as_ref().map(Into::into)).ok_or_else(unnamed)?;
        let subject = self.subject(tenant, rid.as_ref(), &fallback).await?;
        let conversation = match (conversation, subject.conversation) {
            (Some(asked), Some(ran)) if asked != ran => {
                let (ran, asked) = (ran.as_str(), asked.as_str());
                return Err(ErrorKind::Conflict.because(format!(
                    "the request ran under conversation {ran:?}, not {asked:?}; save it there, then fork it"
                )));
            }
            (_, ran) => ran.unwrap_or(fallback),
        };
        let held = subject.held;
        if held.is_text_only() || (held.evaluated == 0 && held.transcript.tokens.len() > 1) {
            return Err(ErrorKind::NotFound
                .because("the head's state was evicted or not kept; run another turn, which computes it again"));
        }
        let (state, ttl) = (held.id, ttl.or(self.0.config.default_ttl));
        let save = SaveAs { selector, label, ttl, if_state, unfinished: subject.unfinished };
        let (snapshot, written_bytes) =
            blocking(move || shelf.save(&conversation, &held, save)).await?;
        for state in subject.recomputed.into_iter().chain([state]) {
            self.0.ledger.saved(tenant, state);
        }
        self.0.metrics.saved(began.elapsed(), written_bytes);
        Ok(Saved { snapshot, written_bytes, recomputed: subject.recomputed.is_some() })
    }

    async fn subject(
        &self,
        tenant: &Tenant,
        rid: Option<&RequestId>,
        conversation: &ConversationId,
    ) -> Result<Subject> {
        let ledger = &self.0.ledger;
        if let Some(running) = rid.and_then(|rid| ledger.running(tenant, rid)) {
            let (request, captured) = oneshot::channel();
            // No answer means that it finished meanwhile.
            if running.captures.send(request).await.is_ok()
                && let Ok(held) = captured.await
            {
                return Ok(Subject {
                    held: held?,
                    conversation: running.conversation,
                    recomputed: None,
                    unfinished: true,
                });
            }
        }
        let known = rid.and_then(|rid| ledger.finished(tenant, rid));
        if let Some(finished) =
            known.or_else(|| ledger.latest_anonymous().filter(|_| self.0.config.single_user))
        {
            return self.recall(tenant, rid, finished).await;
        }

        let named = rid.map_or_else(|| conversation.clone(), Into::into);
        let head = self.on_shelf(tenant, {
            let named = named.clone();
            move |shelf| shelf.head(&named)
        });
        let held = head.await?.ok_or_else(|| match rid {
            None => no_head(conversation),
            Some(rid) => ErrorKind::NotFound.because(format!(
                "no request {:?} finished on this replica in the last ten minutes, and no conversation has that name",
                rid.as_str()
            )),
        })?;
        Ok(Subject { held, conversation: Some(named), recomputed: None, unfinished: false })
    }

    async fn recall(
        &self,
        tenant: &Tenant,
        rid: Option<&RequestId>,
        finished: Finished,
    ) -> Result<Subject> {
        let Finished { conversation, state, aborted: unfinished } = finished;
        let hold = |state| self.on_shelf(tenant, move |shelf| shelf.pin(state));
        match (hold(state).await, self.0.ledger.probe(tenant, state)) {
            (Err(error), Some(probe)) if error.kind == ErrorKind::NotFound => {
                let mut order = Order::new(
                    tenant,
                    Output { max_tokens: Some(0), ..Output::default() },
                    TurnOptions::default(),
                );
                order.caching.reuse = ReusePolicy::Off;
                // Under the same rid, so that a repeated save means the same state.
                order.rid = rid.cloned().unwrap_or(order.rid);
                let generation = self.order(self.admit()?, order, Source::Again(probe)).await?;
                let done = generation.completion().await?;
                let again = self.0.ledger.finished(tenant, &done.rid).ok_or(error)?;
                Ok(Subject {
                    held: hold(again.state).await?,
                    conversation,
                    recomputed: Some(state),
                    unfinished,
                })
            }
            (Err(error), None) if error.kind == ErrorKind::NotFound => Err(ErrorKind::NotFound
                .because("that request's state has been deleted or evicted since it finished")),
            (held, _) => Ok(Subject { held: held?, conversation, recomputed: None, unfinished }),
        }
    }
}

pub fn unnamed() -> crate::domain::Error {
    ErrorKind::InvalidRequest.because("give a `conversation_id` or a `rid`")
}
