//! The one finish path: makes a state of what a job did, puts it in the store, and
//! gives up its slot. Every call blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::plan::{Intent, Keep, Record, Work};
use super::record::Recorder;
use super::registry::Finished;
use super::run::Run;
use super::viewing::Effort;
use crate::config::HealthFailurePolicy;
use crate::domain::{
    ErrorKind, FinishReason, Message, Owner, Result, State, StateBody, StateId, TokenKind,
    Transcript,
};
use crate::protocol::Progress;
use crate::service::builtin::Resident;
use crate::service::reuse::{Candidate, Cut, keys};
use crate::store::{Advance, PinnedState, Shield, WritePolicy};
use crate::sys::random_bytes;

/// A *probe* is an anonymous request of at most this many tokens, at most one of them sampled, as a
/// load balancer sends. Its state is not worth a disk write.
const PROBE_TOKENS: usize = 64;
/// Its messages stay in memory, and may hold text that the template does not print.
const PROBE_BYTES: usize = 2 << 10;

/// What a job has computed, where its worker holds it. Dropping it lets that go.
pub trait Computed: Send + 'static {
    /// Gives the state as pieces. A worker that has less than `progress` says corrects that.
    fn cut(&self, run: &Run, progress: &mut Progress, check_health: bool) -> Result<Cut>;
    /// What its pictures took.
    fn effort(&self) -> Effort {
        Effort::default()
    }
    /// The job has ended, and this is the state that it leaves in the worker.
    fn leave(&mut self, resident: Resident);
}

/// What a job has done.
pub struct Outcome<C> {
    pub computed: C,
    pub run: Run,
    pub progress: Progress,
    pub message: Message,
    /// Absent while the job is still running.
    pub finish: Option<FinishReason>,
}

pub struct Committed {
    /// What a save of the rid will mean, and the state itself if the store will not keep it.
    pub saveable: Option<(Finished, Option<Arc<State>>)>,
    /// Absent when there is no state to record.
    pub recorder: Result<Option<Recorder>>,
}

/// A state that the store has taken in.
struct Put {
    pinned: PinnedState,
    shield: Option<Shield>,
    /// The same, but with its pieces even where the store has only its text.
    in_slot: Arc<State>,
}

impl<C: Computed> Outcome<C> {
    /// Stores a running job as far as it has come, for a save.
    pub fn store_unfinished(&mut self) -> Result<PinnedState> {
        if !self.keep().outlives_request() {
            return Err(ErrorKind::NotFound
                .because("the request was sent with `store: false`, so it has no state"));
        }
        let cut = self.cut()?;
        Ok(self.put(cut)?.pinned)
    }

    /// The slot is released as it returns. The recorder keeps the conversation's lock.
    pub fn commit(mut self) -> Committed {
        let nothing = Committed { saveable: None, recorder: Ok(None) };
        if self.keep() == Keep::Nothing {
            return nothing;
        }
        if self.run.store().is_err() {
            if let (Ok(cut), true) = (self.cut(), self.keep().outlives_request()) {
                self.leave_resident(Arc::new(self.state(&cut)));
            }
            return nothing;
        }
        let mut saveable = None;
        let kept =
            match self.cut().and_then(|cut| self.put(cut)) {
                Ok(put) => {
                    if !put.pinned.is_deleted() {
                        self.leave_resident(put.in_slot.clone());
                        let probe = self.is_unwritten(&put.pinned).then(|| put.pinned.state());
                        saveable = Some((self.finished(put.pinned.id), probe));
                    }
                    Ok(put)
                }
                Err(error) => {
                    tracing::warn!(%error, "this request's state is not kept");
                    self.run.ticket.service.control.metrics.failed("keep", error.kind);
                    // The conversation must still move on, or its next append would lose this turn.
                    self.progress.evaluated = 0;
                    let commit = &mut self.run.intent.commit;
                    if let Some(Record::Turn(end)) = &mut commit.record {
                        end.may_be_picked = false;
                    }
                    match commit.record {
                        _ if !commit.names_state() => return nothing,
                        Some(Record::Replace(_)) => Err(ErrorKind::NotFound
                            .because(format!("the turn is text only, and {error}"))),
                        _ => self.put(Cut::default()),
                    }
                }
            };
        drop(self.computed);
        let recorder = kept.and_then(|put| Recorder::new(self.run, put.pinned, put.shield));
        Committed { saveable, recorder: recorder.map(Some) }
    }

    fn keep(&self) -> Keep {
        self.run.intent.commit.keep
    }

    fn is_complete(&self) -> bool {
        self.finish.as_ref().is_some_and(|finish| *finish != FinishReason::Aborted)
    }

    fn finished(&self, state: StateId) -> Finished {
        let Run { ticket, intent: Intent { work, output, .. }, .. } = &self.run;
        let conversation = ticket.owner.conversation().cloned();
        let advance = match work {
            _ if !self.is_complete() => Advance::Never,
            Work::Embed => Advance::UnlessChat,
            _ if conversation.is_some() => Advance::Never,
            _ => Advance::Always,
        };
        let has_more = output.other_choices > 0 || ticket.keyed.is_some() || !self.is_complete();
        let request =
            Some(&ticket.owner).filter(|owner| has_more && matches!(owner, Owner::Request(_)));
        Finished { conversation, state, is_turn: false, advance, request: request.cloned() }
    }

    fn is_probe(&self) -> bool {
        let Run { prompt, ticket, .. } = &self.run;
        let is_brief = self.progress.tokens.len() <= PROBE_TOKENS.min(prompt.tokens.len() + 1);
        let is_small = || prompt.chat.as_ref().is_none_or(|chat| chat.bytes() <= PROBE_BYTES);
        let is_anonymous = matches!(ticket.owner, Owner::Request(_));
        is_brief
            && is_small()
            && prompt.gallery.pictures.is_empty()
            && is_anonymous
            && self.finish.is_some()
            && self.keep() == Keep::Cached
    }

    /// Whether a save of its rid will need more than the store has.
    fn is_unwritten(&self, state: &State) -> bool {
        let is_anonymous = matches!(state.owner, Owner::Request(_));
        self.is_probe() || is_anonymous && self.run.ticket.service.worker.gave_only_text(state)
    }

    fn leave_resident(&mut self, state: Arc<State>) {
        let ticket = &self.run.ticket;
        let is_lost = || ticket.store().is_ok_and(|store| store.pin(state.id).is_err());
        let is_only_copy = self.keep() == Keep::InRam && !state.confined && is_lost();
        let resident =
            Resident { tenant: ticket.tenant.clone(), state, probe: self.is_probe(), is_only_copy };
        self.computed.leave(resident);
    }

    fn cut(&mut self) -> Result<Cut> {
        let service = &self.run.ticket.service;
        let interval = service.config.health_check_interval;
        let check_health =
            interval > 0 && (service.captures.fetch_add(1, Relaxed) + 1).is_multiple_of(interval);
        let cut = self.computed.cut(&self.run, &mut self.progress, check_health)?;
        if cut.copies.has_zero_piece {
            service.control.metrics.unhealthy_state();
            let message = "the state failed its health check: it is all zeros";
            if service.config.health_failure == HealthFailurePolicy::SkipSnapshot {
                return Err(ErrorKind::Corrupt.because(message));
            }
            tracing::warn!("{message}");
        }
        Ok(cut)
    }

    fn put(&self, cut: Cut) -> Result<Put> {
        let (store, arrival) = self.run.store()?;
        let mut state = self.state(&cut);
        let only_in_slot = cut.is_only_in_slot.then(|| Arc::new(state.clone()));
        if cut.is_only_in_slot {
            state.body = state.body.without_pieces();
        }
        let fresh = cut.copies.fresh;
        let (pinned, shield) = if self.run.intent.commit.names_state() && self.is_complete() {
            let (pinned, shield) = store.put_to_name(state, fresh, &arrival)?;
            (pinned, Some(shield))
        } else {
            (store.put(state, fresh, self.write_policy(), &arrival)?, None)
        };
        Ok(Put { in_slot: only_in_slot.unwrap_or_else(|| pinned.state()), pinned, shield })
    }

    fn write_policy(&self) -> WritePolicy {
        match self.keep() {
            Keep::Nothing | Keep::ForChoices => WritePolicy::Never,
            Keep::InRam => WritePolicy::RamOnly,
            Keep::Cached if self.is_probe() || self.run.is_passing_embedding() => {
                WritePolicy::IfNamed
            }
            Keep::Cached => WritePolicy::Behind,
        }
    }

    fn state(&self, cut: &Cut) -> State {
        let (run, model) = (&self.run, self.run.ticket.service.model());
        let base = run.resumption.from.as_ref().map(|(base, _)| base);
        let mut body = StateBody {
            fingerprint: model.fingerprint.clone(),
            model_name: model.served_name.clone(),
            transcript: self.transcript(),
            evaluated: self.progress.evaluated,
            sampling: run.intent.settings.sampling,
            spans: cut.spans.clone(),
            window: cut.window.clone(),
            checkpoints: cut.checkpoints.clone(),
            encodings: cut.encodings.clone(),
            owner: run.ticket.owner.clone(),
            created: run.ticket.arrival.as_ref().map_or(run.ticket.created, |arrival| arrival.at),
            salt: run.intent.settings.salt,
            confined: base.is_some_and(|base| base.state.confined),
            keys: Vec::new(),
        };
        if !body.confined && body.evaluated > 0 {
            body.keys = keys(&body, &model.vocabulary);
        }
        State { id: StateId(random_bytes()), parent: base.and_then(Candidate::ancestor), body }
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

        let mut chat = prompt.chat.as_deref().filter(|_| length >= prompt_tokens).cloned();
        if let Some(chat) = chat.as_mut().filter(|_| self.run.intent.work == Work::Generate) {
            let continues = prompt.rendered.as_ref().is_some_and(|it| it.continues);
            match chat.messages.last_mut().filter(|_| continues) {
                Some(begun) => begun.extend(self.message.clone()),
                None => chat.messages.push(self.message.clone()),
            }
        }
        let loose_pictures =
            if chat.is_none() { prompt.gallery.pictures.clone() } else { Vec::new() };
        Transcript { tokens, replies, chat, loose_pictures }
    }
}
