//! Makes a state of what a job did, puts it in the store, and moves its conversation's head.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::capture::{Capture, Cut};
use super::ledger::Finished;
use super::run::Run;
use super::search::Candidate;
use super::slots::Resident;
use super::{TurnReport, keys};
use crate::config::HealthFailurePolicy;
use crate::domain::{
    ConversationId, ErrorKind, FinishReason, Message, Result, State, StateBody, Transcript,
};
use crate::protocol::Progress;
use crate::store::{PinnedState, TenantStore, TurnEnd, WritePolicy};

/// An anonymous request of at most this many tokens, one of them sampled, is a probe.
const PROBE_TOKENS: usize = 64;

pub struct Said {
    pub progress: Progress,
    pub prompt_tokens: u32,
    pub message: Message,
    /// Absent while the job is still running.
    pub finish: Option<FinishReason>,
}

pub struct Kept {
    pub finished: Option<Finished>,
    pub probe: Option<Arc<State>>,
    pub turn: Result<Option<TurnReport>>,
}

pub struct Keeper {
    run: Run,
    said: Said,
}

impl Keeper {
    pub fn new(run: Run, said: Said) -> Self {
        Self { run, said }
    }

    /// Stores a running job as far as it has come.
    pub fn partial(self) -> (Run, Result<PinnedState>) {
        let held = match self.run.order.caching.keep_nothing {
            true => Err(ErrorKind::NotFound
                .because("the request was sent with `store: false`, so it has no state")),
            false => self.shelf().and_then(|shelf| self.put(&shelf, self.cut()?)),
        };
        (self.run, held)
    }

    /// The finish path. The slot and the conversation's floor are released as it returns.
    pub fn last(mut self) -> Kept {
        let nothing = Kept { finished: None, probe: None, turn: Ok(None) };
        if self.run.order.caching.keep_nothing {
            return nothing;
        }
        let Ok(shelf) = self.shelf() else {
            if let Ok(cut) = self.cut() {
                self.leave_resident(Arc::new(self.state(&cut)));
            }
            return nothing;
        };
        match self.cut().and_then(|cut| self.put(&shelf, cut)) {
            Ok(held) => {
                self.leave_resident(held.state());
                let conversation = self.run.order.turn.conversation.clone();
                let turn = self.end_turn(&shelf, &held, self.run.order.listed);
                let finished =
                    Some(Finished { conversation, state: held.id, aborted: self.aborted() });
                Kept { finished, probe: self.is_probe().then(|| held.state()), turn }
            }
            Err(error) => {
                tracing::warn!(%error, "this request's state is not kept");
                self.run.service.0.metrics.failed("keep", error.kind);
                // The conversation must still move on, or its next append would lose this turn.
                self.said.progress.evaluated = 0;
                let text_only = self.owner().and_then(|_| self.put(&shelf, Cut::default()).ok());
                Kept {
                    turn: text_only.map_or(Ok(None), |held| self.end_turn(&shelf, &held, false)),
                    ..nothing
                }
            }
        }
    }

    fn shelf(&self) -> Result<TenantStore> {
        self.run.service.shelf(&self.run.order.tenant)
    }

    fn response(&self) -> Option<ConversationId> {
        self.run
            .order
            .turn
            .response
            .as_ref()
            .map(|_| ConversationId::of_response(&self.run.order.rid))
    }

    fn owner(&self) -> Option<ConversationId> {
        self.run.order.turn.conversation.clone().or_else(|| self.response())
    }

    fn aborted(&self) -> bool {
        self.said.finish == Some(FinishReason::Aborted)
    }

    fn is_probe(&self) -> bool {
        let tokens = self.said.progress.tokens.len();
        let brief = tokens <= PROBE_TOKENS && tokens <= self.said.prompt_tokens as usize + 1;
        brief && self.said.finish.is_some() && self.owner().is_none()
    }

    fn leave_resident(&mut self, state: Arc<State>) {
        let resident =
            Resident { tenant: self.run.order.tenant.clone(), state, probe: self.is_probe() };
        self.run.resumption.lease.resident = Some(resident);
    }

    fn cut(&self) -> Result<Cut> {
        let (service, resumption) = (&self.run.service.0, &self.run.resumption);
        let interval = service.config.health_check_interval;
        let base = resumption.from.as_ref().filter(|(base, _)| base.held.is_some());
        let cut = Capture {
            layout: &service.model.layout,
            slot: resumption.lease.index,
            lane: &resumption.lease.lane,
            progress: &self.said.progress,
            base: base.map(|(base, _)| (&*base.state, base.fit.at)),
            check_health: interval > 0
                && (service.captures.fetch_add(1, Ordering::Relaxed) + 1) % interval == 0,
        }
        .cut()?;
        if let Some(sickness) = cut.sickness {
            service.metrics.unhealthy_state();
            let message = format!("the state failed its health check: it {sickness}");
            match service.config.health_failure {
                HealthFailurePolicy::LogAndContinue => tracing::warn!("{message}"),
                HealthFailurePolicy::SkipSnapshot => {
                    return Err(ErrorKind::Corrupt.because(message));
                }
            }
        }
        Ok(cut)
    }

    fn put(&self, shelf: &TenantStore, cut: Cut) -> Result<PinnedState> {
        shelf.put(
            self.state(&cut),
            cut.fresh,
            if self.is_probe() { WritePolicy::IfNamed } else { WritePolicy::Behind },
        )
    }

    fn state(&self, cut: &Cut) -> State {
        let (run, model) = (&self.run, self.run.service.model());
        let base = run.resumption.from.as_ref().map(|(base, _)| base);
        let mut body = StateBody {
            fingerprint: model.fingerprint.clone(),
            model_name: model.served_name.clone(),
            transcript: self.transcript(),
            evaluated: self.said.progress.evaluated,
            sampling: run.sampling,
            spans: cut.spans.clone(),
            checkpoints: cut.checkpoints.clone(),
            owner: self.owner(),
            salt: run.salt,
            confined: base.is_some_and(|base| base.state.confined),
            keys: Vec::new(),
        };
        if !body.confined && body.evaluated > 0 {
            body.keys = keys::keys(&body, &model.vocabulary);
        }
        State::new(body, base.and_then(Candidate::ancestor))
    }

    fn transcript(&self) -> Transcript {
        let Said { progress, prompt_tokens, message, finish } = &self.said;
        let (tokens, prompt) = (progress.tokens.clone(), &self.run.prompt);
        let length = tokens.len() as u32;
        let mut replies = self
            .run
            .resumption
            .from
            .as_ref()
            .map_or(&prompt.replies, |(base, _)| &base.fit.replies)
            .clone();
        replies.push(
            *prompt_tokens..length - u32::from(matches!(finish, Some(FinishReason::StopToken(_)))),
        );
        replies.retain(|reply| !reply.is_empty() && reply.end <= length);

        let mut chat = prompt.chat.clone().filter(|_| length >= *prompt_tokens);
        if let Some(chat) = chat.as_mut().filter(|_| self.run.order.output.max_tokens != Some(0)) {
            chat.messages.push(message.clone());
        }
        Transcript { tokens, replies, chat }
    }

    fn end_turn(
        &mut self,
        shelf: &TenantStore,
        held: &PinnedState,
        listed: bool,
    ) -> Result<Option<TurnReport>> {
        let aborted = self.aborted();
        if let (Some(response), false) = (self.response(), aborted) {
            shelf.set_head(&response, held)?;
        }
        let Some((turn, floor)) =
            self.run.order.floor.as_mut().and_then(|floor| Some((floor.turn.take()?, floor)))
        else {
            return Ok(None);
        };
        if aborted {
            shelf.abandon_turn(turn, held);
            // A delete empties idle slots only.
            self.run.resumption.lease.resident.take_if(|_| shelf.pin(held.id).is_err());
            return Ok(None);
        }
        let end = TurnEnd {
            selector: self.run.order.turn.selector.clone(),
            tool_call: !self.said.message.tool_calls.is_empty(),
            listed,
            builds_on_head: self.run.builds_on_head,
        };
        let service = &self.run.service.0;
        match shelf.finish_turn(turn, held, end) {
            Ok(turn_number) => {
                service.ledger.head_moved(&self.run.order.tenant, &floor.conversation);
                Ok(Some(TurnReport {
                    conversation: floor.conversation.clone(),
                    state_id: held.id,
                    turn_number,
                }))
            }
            Err(error) if error.kind == ErrorKind::Conflict => Err(error),
            // The next append would follow the old head, so the caller must know.
            Err(error) if error.kind == ErrorKind::Unavailable && self.run.builds_on_head => {
                Err(error)
            }
            // Deleted meanwhile, or the store is in trouble. The reply is good, and has no `state_id`.
            Err(error) => {
                tracing::warn!(%error, "this turn is not recorded");
                service.metrics.failed("turn", error.kind);
                self.run.resumption.lease.resident = None;
                Ok(None)
            }
        }
    }
}
