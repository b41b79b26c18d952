//! The one finish path: makes a state of what a job did, puts it in the store, and records it as
//! the plan's `Commit` says. Every call blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::acquire::{Acquired, Ticket};
use super::plan::{Commit, Work};
use super::registry::Finished;
use crate::config::HealthFailurePolicy;
use crate::domain::{
    ConversationId, ErrorKind, FinishReason, Message, Result, Selector, State, StateBody,
    Transcript,
};
use crate::protocol::Progress;
use crate::service::TurnReport;
use crate::service::builtin::Resident;
use crate::service::reuse::{Candidate, Capture, Cut, keys};
use crate::store::{PinnedState, TenantStore, TurnEnd, WritePolicy};

/// A *probe* is an anonymous request of at most this many tokens, at most one of them sampled, as a
/// load balancer sends. Its state is not worth a disk write.
const PROBE_TOKENS: usize = 64;

/// What a job has done.
pub struct Outcome {
    pub run: Acquired,
    pub progress: Progress,
    pub message: Message,
    /// Absent while the job is still running.
    pub finish: Option<FinishReason>,
}

pub struct Committed {
    /// What a save of the rid will mean, and the state itself if the request was a probe.
    pub saveable: Option<(Finished, Option<Arc<State>>)>,
    pub turn: Result<Option<TurnReport>>,
}

/// A loaded state becomes the head as a turn does, so that this fails after a delete.
pub fn commit_load(mut run: Acquired, state: &PinnedState) -> Result<()> {
    let (tenant, turn) =
        (run.ticket.tenant.clone(), run.lock.as_mut().and_then(|lock| lock.turn.take()));
    // An unlisted turn needs no free number.
    let selector = Some(Selector::Turn(0));
    let end = TurnEnd { selector, tool_call: false, listed: false, builds_on_head: false };
    let store = run.ticket.service.builtin.store(&tenant)?;
    store.finish_turn(turn.expect("the snapshot came from a store"), state, end)?;
    run.resumption.lease.resident = Some(Resident { tenant, state: state.state(), probe: false });
    Ok(())
}

impl Outcome {
    /// Stores a running job as far as it has come, for a save.
    pub fn store_unfinished(&self) -> Result<PinnedState> {
        if matches!(self.run.commit, Commit::Nothing) {
            return Err(ErrorKind::NotFound
                .because("the request was sent with `store: false`, so it has no state"));
        }
        self.put(&self.store()?, self.cut()?)
    }

    /// The slot, and then the conversation's lock, are released as it returns.
    pub fn commit(mut self) -> Committed {
        let nothing = Committed { saveable: None, turn: Ok(None) };
        if matches!(self.run.commit, Commit::Nothing) {
            return nothing;
        }
        let Ok(store) = self.store() else {
            if let Ok(cut) = self.cut() {
                self.leave_resident(Arc::new(self.state(&cut)));
            }
            return nothing;
        };
        match self.cut().and_then(|cut| self.put(&store, cut)) {
            Ok(state) => {
                self.leave_resident(state.state());
                let conversation = self.run.commit.conversation().cloned();
                let finished =
                    Finished { conversation, state: state.id, unfinished: self.aborted() };
                let saveable = Some((finished, self.is_probe().then(|| state.state())));
                Committed { saveable, turn: self.record(&store, &state, true) }
            }
            Err(error) => {
                tracing::warn!(%error, "this request's state is not kept");
                self.run.ticket.service.control.metrics.failed("keep", error.kind);
                // The conversation must still move on, or its next append would lose this turn.
                self.progress.evaluated = 0;
                let text_only = self.owner().and_then(|_| self.put(&store, Cut::default()).ok());
                let record = |state| self.record(&store, &state, false);
                Committed { turn: text_only.map_or(Ok(None), record), ..nothing }
            }
        }
    }

    fn store(&self) -> Result<TenantStore> {
        self.run.ticket.service.builtin.store(&self.run.ticket.tenant)
    }

    fn response(&self) -> Option<ConversationId> {
        let Acquired { commit, ticket, .. } = &self.run;
        matches!(commit, Commit::Response(_)).then(|| ConversationId::of_response(&ticket.rid))
    }

    fn owner(&self) -> Option<ConversationId> {
        self.run.commit.conversation().cloned().or_else(|| self.response())
    }

    fn aborted(&self) -> bool {
        self.finish == Some(FinishReason::Aborted)
    }

    fn is_probe(&self) -> bool {
        let brief =
            self.progress.tokens.len() <= PROBE_TOKENS.min(self.run.prompt.tokens.len() + 1);
        brief && self.finish.is_some() && matches!(self.run.commit, Commit::Cache)
    }

    fn leave_resident(&mut self, state: Arc<State>) {
        let (tenant, probe) = (self.run.ticket.tenant.clone(), self.is_probe());
        self.run.resumption.lease.resident = Some(Resident { tenant, state, probe });
    }

    fn cut(&self) -> Result<Cut> {
        let (service, resumption) = (&self.run.ticket.service, &self.run.resumption);
        let interval = service.config.health_check_interval;
        let base = resumption.from.as_ref().filter(|(base, _)| base.pinned.is_some());
        let capture = Capture {
            layout: &service.model().layout,
            slot: resumption.lease.index,
            lane: &resumption.lease.lane,
            progress: &self.progress,
            base: base.map(|(base, _)| (&*base.state, base.fit.at)),
            check_health: interval > 0
                && (service.captures.fetch_add(1, Relaxed) + 1) % interval == 0,
        };
        let cut = capture.cut()?;
        if let Some(health_error) = cut.health_error {
            service.control.metrics.unhealthy_state();
            let message = format!("the state failed its health check: it {health_error}");
            if service.config.health_failure == HealthFailurePolicy::SkipSnapshot {
                return Err(ErrorKind::Corrupt.because(message));
            }
            tracing::warn!("{message}");
        }
        Ok(cut)
    }

    fn put(&self, store: &TenantStore, cut: Cut) -> Result<PinnedState> {
        let policy = if self.is_probe() { WritePolicy::IfNamed } else { WritePolicy::Behind };
        let turn = self.run.lock.as_ref().and_then(|lock| lock.turn.as_ref());
        store.put(self.state(&cut), cut.fresh, policy, turn)
    }

    fn state(&self, cut: &Cut) -> State {
        let (run, model) = (&self.run, self.run.ticket.service.model());
        let base = run.resumption.from.as_ref().map(|(base, _)| base);
        let mut body = StateBody {
            fingerprint: model.fingerprint.clone(),
            model_name: model.served_name.clone(),
            transcript: self.transcript(),
            evaluated: self.progress.evaluated,
            sampling: run.settings.sampling,
            spans: cut.spans.clone(),
            checkpoints: cut.checkpoints.clone(),
            owner: self.owner(),
            salt: run.settings.salt,
            confined: base.is_some_and(|base| base.state.confined),
            keys: Vec::new(),
        };
        if !body.confined && body.evaluated > 0 {
            body.keys = keys(&body, &model.vocabulary);
        }
        State::new(body, base.and_then(Candidate::ancestor))
    }

    fn transcript(&self) -> Transcript {
        let (tokens, prompt) = (self.progress.tokens.clone(), &self.run.prompt);
        let (length, prompt_tokens) = (tokens.len() as u32, prompt.tokens.len() as u32);
        let stop_token = matches!(self.finish, Some(FinishReason::StopToken(_)));
        let mut replies = prompt.replies.clone();
        replies.push(prompt_tokens..length - u32::from(stop_token));
        replies.retain(|reply| !reply.is_empty() && reply.end <= length);

        let mut chat = prompt.chat.clone().filter(|_| length >= prompt_tokens);
        if let Some(chat) = chat.as_mut().filter(|_| self.run.work == Work::Generate) {
            chat.messages.push(self.message.clone());
        }
        Transcript { tokens, replies, chat }
    }

    /// Names the state as its response and as its conversation's head. A state without its pieces
    /// is not `listable` as a snapshot.
    fn record(
        &mut self,
        store: &TenantStore,
        state: &PinnedState,
        listable: bool,
    ) -> Result<Option<TurnReport>> {
        if let Some(response) = self.response().filter(|_| !self.aborted()) {
            store.set_head(&response, state)?;
        }
        let turn = self.run.lock.as_mut().and_then(|lock| lock.turn.take());
        let Some((turn, conversation)) = turn.zip(self.run.commit.conversation().cloned()) else {
            return Ok(None);
        };
        if self.aborted() {
            store.abandon_turn(turn, state);
            // A delete empties idle slots only, so this slot is checked here.
            self.run.resumption.lease.resident.take_if(|_| store.pin(state.id).is_err());
            return Ok(None);
        }
        let (selector, listed, builds_on_head) = match &self.run.commit {
            Commit::Turn(next) | Commit::Response(Some(next)) => {
                (next.selector.clone(), listable, next.builds_on_head)
            }
            _ => (None, false, false),
        };
        let tool_call = !self.message.tool_calls.is_empty();
        let end = TurnEnd { selector, tool_call, listed, builds_on_head };
        let Ticket { service, tenant, .. } = &self.run.ticket;
        match store.finish_turn(turn, state, end) {
            Ok(turn_number) => {
                service.registry.head_moved(tenant, &conversation);
                Ok(Some(TurnReport { conversation, state_id: state.id, turn_number }))
            }
            Err(error) if error.kind == ErrorKind::Conflict => Err(error),
            // The next append would follow the old head, so the caller must know.
            Err(error) if error.kind == ErrorKind::Unavailable && builds_on_head => Err(error),
            // The conversation was deleted, or the store failed. The reply stands, with no `state_id`.
            Err(error) => {
                tracing::warn!(%error, "this turn is not recorded");
                service.control.metrics.failed("turn", error.kind);
                self.run.resumption.lease.resident = None;
                Ok(None)
            }
        }
    }
}
