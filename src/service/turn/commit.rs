//! The one finish path: makes a state of what a job did, puts it in the store, and
//! gives up its slot. Every call blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::acquire::Acquired;
use super::plan::{Commit, Work};
use super::record::Recorder;
use super::registry::Finished;
use crate::config::HealthFailurePolicy;
use crate::domain::{
    ConversationId, ErrorKind, FinishReason, Message, Result, State, StateBody, TokenKind,
    Transcript,
};
use crate::layout::Size;
use crate::protocol::{CHECKPOINTS, Progress};
use crate::service::builtin::Resident;
use crate::service::reuse::{Candidate, Capture, Cut, keys};
use crate::store::{PinnedState, Session, TenantStore, WritePolicy};

/// A *probe* is an anonymous request of at most this many tokens, at most one of them sampled, as a
/// load balancer sends. Its state is not worth a disk write.
const PROBE_TOKENS: usize = 64;
/// Its messages stay in memory, and may hold text that the template does not print.
const PROBE_BYTES: usize = 2 << 10;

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
    /// The state, and the rest of the request. Absent when there is nothing to record.
    pub unrecorded: Result<Option<(PinnedState, Recorder)>>,
}

pub fn commit_load(mut run: Acquired, state: &PinnedState) -> Result<()> {
    let tenant = run.ticket.tenant.clone();
    let store = run.ticket.service.builtin.store(&tenant)?;
    run.resumption.lease.resident =
        Some(Resident { tenant, state: state.state(), probe: false, is_only_copy: false });
    Recorder::new(run, store).load(state)
}

impl Outcome {
    /// Stores a running job as far as it has come, for a save.
    pub fn store_unfinished(&self) -> Result<PinnedState> {
        if self.run.commit.keeps_nothing() {
            return Err(ErrorKind::NotFound
                .because("the request was sent with `store: false`, so it has no state"));
        }
        self.put(&self.store()?, self.cut()?)
    }

    /// The slot is released as it returns. The recorder keeps the conversation's lock.
    pub fn commit(mut self) -> Committed {
        let nothing = Committed { saveable: None, unrecorded: Ok(None) };
        if matches!(self.run.commit, Commit::Nothing) {
            return nothing;
        }
        let Ok(store) = self.store() else {
            if let (Ok(cut), false) = (self.cut(), self.run.commit.keeps_nothing()) {
                self.leave_resident(Arc::new(self.state(&cut)));
            }
            return nothing;
        };
        let mut saveable = None;
        let state = match self.cut().and_then(|cut| self.put(&store, cut)) {
            Ok(state) if state.is_deleted() && self.run.commit.conversation().is_none() => {
                Ok(state)
            }
            Ok(state) => {
                self.leave_resident(state.state());
                let conversation = self.run.commit.conversation().cloned();
                let finished =
                    Finished { conversation, state: state.id, unfinished: self.aborted() };
                saveable = Some((finished, self.is_probe().then(|| state.state())));
                Ok(state)
            }
            Err(error) => {
                tracing::warn!(%error, "this request's state is not kept");
                self.run.ticket.service.control.metrics.failed("keep", error.kind);
                // The conversation must still move on, or its next append would lose this turn.
                self.progress.evaluated = 0;
                match self.run.commit {
                    Commit::Choices | Commit::Volatile | Commit::Cache | Commit::Aside(_) => {
                        return nothing;
                    }
                    Commit::Replace(..) => {
                        let message = format!("the turn is text only, and {error}");
                        Err(ErrorKind::NotFound.because(message))
                    }
                    _ => self.put(&store, Cut::default()),
                }
            }
        };
        // Few prompts take more checkpoints than a turn does.
        self.run
            .resumption
            .lease
            .memory
            .shrink(Size { tokens: u32::MAX, checkpoints: *CHECKPOINTS.start() });
        Committed {
            saveable,
            unrecorded: state.map(|state| Some((state, Recorder::new(self.run, store)))),
        }
    }

    fn store(&self) -> Result<TenantStore> {
        self.run.ticket.service.builtin.store(&self.run.ticket.tenant)
    }

    fn response(&self) -> Option<ConversationId> {
        let Acquired { commit, ticket, .. } = &self.run;
        matches!(commit, Commit::Response(..)).then(|| ConversationId::of_response(&ticket.rid))
    }

    fn owner(&self) -> Option<ConversationId> {
        match &self.run.commit {
            Commit::Aside(owner) => Some(owner.clone()),
            commit => {
                let session = self.run.ticket.session.as_deref().map(Session::owner);
                let owner = commit.conversation().or(session).cloned().or_else(|| self.response());
                // No later state continues a capture, so a delete by the rid must find it otherwise.
                owner.or_else(|| self.finish.is_none().then(|| (&self.run.ticket.rid).into()))
            }
        }
    }

    fn aborted(&self) -> bool {
        self.finish == Some(FinishReason::Aborted)
    }

    fn is_probe(&self) -> bool {
        let brief =
            self.progress.tokens.len() <= PROBE_TOKENS.min(self.run.prompt.tokens.len() + 1);
        let is_small =
            || self.run.prompt.chat.as_ref().is_none_or(|chat| chat.bytes() <= PROBE_BYTES);
        brief
            && is_small()
            && self.finish.is_some()
            && self.run.ticket.session.is_none()
            && matches!(self.run.commit, Commit::Cache)
    }

    fn leave_resident(&mut self, state: Arc<State>) {
        let (tenant, probe) = (self.run.ticket.tenant.clone(), self.is_probe());
        let is_lost = || self.store().is_ok_and(|store| store.pin(state.id).is_err());
        let is_only_copy =
            matches!(self.run.commit, Commit::Volatile) && !state.confined && is_lost();
        self.run.resumption.lease.resident = Some(Resident { tenant, state, probe, is_only_copy });
    }

    fn cut(&self) -> Result<Cut> {
        let (service, resumption) = (&self.run.ticket.service, &self.run.resumption);
        let interval = service.config.health_check_interval;
        // Without a store a piece is only a name, by which a slot is known to hold it.
        let base = resumption.from.as_ref();
        let base = base.filter(|(base, _)| base.pinned.is_some() || self.store().is_err());
        let capture = Capture {
            layout: &service.model().layout,
            memory: &resumption.lease.memory,
            progress: &self.progress,
            base: base.map(|(base, _)| (&*base.state, base.fit.at)),
            wanted: (&self.run.wanted_checkpoints, service.model().most_checkpoints),
            check_health: interval > 0
                && (service.captures.fetch_add(1, Relaxed) + 1) % interval == 0,
        };
        let cut = capture.cut();
        if cut.has_zero_piece {
            service.control.metrics.unhealthy_state();
            let message = "the state failed its health check: it is all zeros";
            if service.config.health_failure == HealthFailurePolicy::SkipSnapshot {
                return Err(ErrorKind::Corrupt.because(message));
            }
            tracing::warn!("{message}");
        }
        Ok(cut)
    }

    fn put(&self, store: &TenantStore, cut: Cut) -> Result<PinnedState> {
        let policy = match self.run.commit {
            Commit::Choices => WritePolicy::Never,
            Commit::Volatile => WritePolicy::RamOnly,
            _ if self.is_probe() => WritePolicy::IfNamed,
            // Few texts are embedded twice, and their states are thousands of times their size.
            Commit::Cache if self.run.work == Work::Embed && self.run.ticket.session.is_none() => {
                WritePolicy::IfNamed
            }
            _ => WritePolicy::Behind,
        };
        let turn = self.run.lock.as_ref().and_then(|lock| lock.turn.as_ref());
        let state = store.put(self.state(&cut), cut.fresh, policy, turn)?;
        self.run.ticket.session.iter().try_for_each(|it| store.drop_if_ended(it, &state))?;
        Ok(state)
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
        let vocabulary = &self.run.ticket.service.model().vocabulary;
        // Under `ignore_eos` a reply may end in tokens that end a turn. The template prints its own.
        let said = &tokens[..tokens.len() - usize::from(stop_token)];
        let end = said.iter().rposition(|&it| vocabulary.kind(it) != TokenKind::EndOfTurn);
        let mut replies = prompt.replies.clone();
        replies.push(prompt_tokens..end.map_or(0, |last| last as u32 + 1));
        replies.retain(|reply| !reply.is_empty() && reply.end <= length);

        let mut chat = prompt.chat.clone().filter(|_| length >= prompt_tokens);
        if let Some(chat) = chat.as_mut().filter(|_| self.run.work == Work::Generate) {
            let continues = prompt.rendered.as_ref().is_some_and(|it| it.continues);
            match chat.messages.last_mut().filter(|_| continues) {
                Some(begun) => begun.extend(self.message.clone()),
                None => chat.messages.push(self.message.clone()),
            }
        }
        Transcript { tokens, replies, chat }
    }
}
