//! Finds the turn or the state that a save or a fork means, and names it durably.

use std::sync::Arc;
use std::time::Instant;

use super::catalog::{Snapshots, unnamed};
use crate::domain::{
    Choice, ConversationId, Error, ErrorKind, Owner, RequestId, Result, SessionId, Snapshot, State,
    StateId,
};
use crate::service::turn::{Finished, Request, Ticket, mint, no_head, start};
use crate::store::{Advance, ForkTo, PinnedState, SaveAs, Saved, Tip, ToSave};

pub struct SaveRequest {
    pub rid: Option<RequestId>,
    pub conversation: Option<ConversationId>,
    /// The turn to save, if not the head.
    pub choice: Choice,
    /// The session whose state that is, or whose longest recent state is meant.
    pub session: Option<SessionId>,
    pub how: SaveAs,
}

/// What a save means.
struct Subject {
    what: ToSave,
    /// The conversation that its request ran under.
    conversation: Option<ConversationId>,
    advance: Advance,
    /// The probe that it was computed from again.
    probe: Option<StateId>,
}

impl Subject {
    fn of_turn(what: ToSave, conversation: ConversationId) -> Self {
        Self { what, conversation: Some(conversation), advance: Advance::Never, probe: None }
    }

    fn of_request(state: PinnedState, finished: Finished) -> Self {
        let Finished { conversation, advance, request, .. } = finished;
        let what = ToSave { tip: Tip { turn: state.id, state }, is_turn: false, request };
        Self { what, conversation, advance, probe: None }
    }
}

impl Snapshots {
    /// Also says whether only its text was left, so that its state was computed again.
    pub async fn save(&self, request: SaveRequest) -> Result<(Saved, bool)> {
        let began = self.service.store(&self.tenant).map(|_| Instant::now())?;
        let SaveRequest { rid, conversation: asked, choice, session, mut how } = request;
        let namesake = session.as_ref().map(|id| id.as_str().parse()).transpose()?;
        let named =
            asked.clone().or(rid.as_ref().map(Into::into)).or(namesake).ok_or_else(unnamed)?;
        // A crash may have taken both the first call's reply and its `rid`.
        if let Some(snapshot) = self.named_before(&named).await? {
            return Ok((Saved { snapshot, written_bytes: 0, displaced: None }, false));
        }
        how.ttl = how.ttl.or(self.service.config.default_ttl);
        how.names_its_state =
            rid.is_some() || choice.state.is_some() || self.service.config.single_user;

        let Subject { mut what, conversation, advance, probe } = match session {
            Some(id) => self.session_subject(id, choice.state, named.clone()).await?,
            None if choice.is_empty() => self.subject(rid.as_ref(), &named).await?,
            None => self.turn_subject(named.clone(), choice).await?,
        };
        let conversation = match (asked, conversation) {
            (Some(asked), Some(ran)) if asked != ran => {
                let (ran, asked) = (ran.as_str(), asked.as_str());
                return Err(ErrorKind::Conflict.because(format!(
                    "the request ran under conversation {ran:?}, not {asked:?}; save it there, then fork it"
                )));
            }
            (_, ran) => ran.unwrap_or(named),
        };
        let found = what.tip.state.clone();
        if what.is_turn {
            what.tip = self.make_whole(&conversation, what.tip).await?;
        } else if !found.is_complete() && !self.service.worker.gave_only_text(&found) {
            what.tip.state = self.recompute(mint(""), found.state()).await?;
        }
        let state = what.tip.state.id;
        let is_recomputed = probe.is_some() || state != found.id;
        let how = SaveAs { advance, ..how };
        let saved = self.in_store(move |store| store.save(&conversation, &what, &how)).await?;
        for state in probe.into_iter().chain([state]) {
            self.service.registry.saved(&self.tenant, state);
        }
        self.service.control.metrics.saved(began.elapsed(), saved.written_bytes);
        Ok((saved, is_recomputed))
    }

    /// `if_state` must be the very turn that is forked.
    pub async fn fork(
        &self,
        from: ConversationId,
        choice: Choice,
        if_state: Option<StateId>,
        to: ForkTo,
    ) -> Result<Snapshot> {
        if let Some(fork) = self.named_before(&to.conversation).await? {
            return Ok(fork);
        }
        let (source, state) = self.pin(from.clone(), choice).await?;
        if let Some(expected) = if_state.filter(|&expected| expected != source.turn) {
            return Err(ErrorKind::Conflict.because(format!(
                "`if_state` is {expected}, but the snapshot's state is {}",
                source.turn
            )));
        }
        let tip = self.make_whole(&from, Tip { turn: source.turn, state }).await?;
        self.in_store(move |store| store.fork(&source, tip.state, &to)).await
    }

    async fn named_before(&self, conversation: &ConversationId) -> Result<Option<Snapshot>> {
        let id = conversation.clone();
        match self.keyed {
            Some(_) => self.in_store(move |store| store.named_before(&id)).await,
            None => Ok(None),
        }
    }

    async fn session_subject(
        &self,
        id: SessionId,
        chosen: Option<StateId>,
        conversation: ConversationId,
    ) -> Result<Subject> {
        let tip =
            self.in_store(move |store| store.copy_of_session(&id, chosen, &conversation)).await?;
        let what = ToSave { tip, is_turn: false, request: None };
        Ok(Subject { what, conversation: None, advance: Advance::Always, probe: None })
    }

    async fn turn_subject(&self, conversation: ConversationId, choice: Choice) -> Result<Subject> {
        let id = conversation.clone();
        let tip = self.in_store(move |store| store.tip(&id, &choice)).await?;
        Ok(Subject::of_turn(ToSave { tip, is_turn: true, request: None }, conversation))
    }

    /// What `rid` is computing or has finished with, or else the latest turn of a conversation.
    async fn subject(
        &self,
        rid: Option<&RequestId>,
        conversation: &ConversationId,
    ) -> Result<Subject> {
        let registry = &self.service.registry;
        if let Some(running) = rid.and_then(|rid| registry.running(&self.tenant, rid))
            && let Some(state) = running.capture(0).await.transpose()?
        {
            let request = Some(state.owner.clone()).filter(|it| matches!(it, Owner::Request(_)));
            let conversation = running.conversation;
            let advance = Advance::Never;
            let so_far =
                Finished { conversation, state: state.id, is_turn: false, advance, request };
            return Ok(Subject::of_request(state, so_far));
        }
        let latest = || registry.latest_anonymous().filter(|_| self.service.config.single_user);
        match rid.and_then(|rid| registry.finished(&self.tenant, rid)).or_else(latest) {
            Some(Finished { conversation: Some(id), state, is_turn: true, .. }) => {
                return self.turn_subject(id, state.into()).await;
            }
            Some(finished) => return self.recall(rid, finished).await,
            None => {}
        }

        let named = rid.map_or_else(|| conversation.clone(), Into::into);
        let id = named.clone();
        let latest = self.in_store(move |store| store.latest_turn(&id)).await?;
        let what = latest.ok_or_else(|| match rid {
            None => no_head(conversation),
            Some(rid) => ErrorKind::NotFound.because(format!(
                "no request {:?} finished on this replica in the last ten minutes, and no conversation has that name",
                rid.as_str()
            )),
        })?;
        Ok(Subject::of_turn(what, named))
    }

    /// The cached state of a finished request. A probe's may have to be computed again.
    async fn recall(&self, rid: Option<&RequestId>, finished: Finished) -> Result<Subject> {
        let id = finished.state;
        match self.in_store(move |store| store.pin(id)).await {
            Err(error) if error.kind == ErrorKind::NotFound => {}
            state => return Ok(Subject::of_request(state?, finished)),
        }
        let remembered = self.service.registry.probe(&self.tenant, id);
        let text = remembered.clone();
        let bare = self.in_store(move |store| store.pin_bare(id, text)).await?;
        if let Some(state) = bare.filter(|state| self.service.worker.gave_only_text(state)) {
            return Ok(Subject::of_request(state, finished));
        }
        let probe = remembered.ok_or_else(gone)?;
        // The rid stays the same, so that a repeated save means the same state.
        let state = self.recompute(rid.cloned().unwrap_or_else(|| mint("")), probe).await?;
        Ok(Subject { probe: Some(id), ..Subject::of_request(state, finished) })
    }

    /// A new state with the text of one that is no turn.
    async fn recompute(&self, rid: RequestId, text: Arc<State>) -> Result<PinnedState> {
        let ticket = Ticket::admit(&self.service, &self.tenant, rid, text.owner.clone())?;
        let done = start(ticket, Request::Recompute(text), None).await?.completion().await?;
        let again = self.service.registry.finished(&self.tenant, &done.rid).ok_or_else(gone)?;
        self.in_store(move |store| store.pin(again.state)).await
    }
}

fn gone() -> Error {
    ErrorKind::NotFound
        .because("that request's state has been deleted or evicted since it finished")
}
