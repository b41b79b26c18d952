//! Decides, once, what kind of request this is. Pure: the steps after it only follow the plan.
//!
//! `S` is a stored state. The server passes pinned states, and the tests plain ones.

mod generation;
mod intent;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::sync::Arc;

pub use self::generation::no_head;
pub use self::intent::{Commit, Intent, Keep, PromptPlan, Record, Settings, TurnPlan, Work};
use super::history;
use crate::config::UnstoredState;
use crate::domain::{Fingerprint, Message, Result, Sampling, State};
use crate::service::reuse::Base;
use crate::service::{GenerateRequest, History, Input, Output};
use crate::store::{Tip, TurnEnd};

pub trait Stored: Clone + Deref<Target = State> {}

impl<S: Clone + Deref<Target = State>> Stored for S {}

pub enum Request<S> {
    Generate(Box<GenerateRequest>),
    /// A restore that generates from a turn.
    Continue {
        tip: Tip<S>,
        input: Input,
        output: Box<Output>,
        rebuild: Option<bool>,
    },
    /// A plain restore.
    Load(Tip<S>),
    /// Computes a state again that is no turn, for a save.
    Recompute(Arc<State>),
    /// Computes a turn's state again, because it is incomplete, damaged or another model's.
    Repair {
        tip: Tip<S>,
        rebuild: Option<bool>,
    },
    /// A turn that generates nothing, and has these messages: the head's, and some more.
    Extend(Vec<Message>),
}

/// What the server knows as a request is planned. An error here counts only if the plan needs it.
pub struct Facts<'a, S> {
    pub fingerprint: &'a Fingerprint,
    pub default_sampling: Sampling,
    pub single_user: bool,
    pub unstored_state: UnstoredState,
    pub rebuild_by_default: bool,
    pub has_store: bool,
    /// Where the request's line is. A branch that is new starts at the head.
    pub tip: Option<Tip<S>>,
    /// Why `tip` may not be the true one.
    pub tip_confirmed: Result<()>,
    /// Fails if a later turn than `tip` was answered without being recorded.
    pub tip_is_latest: Result<()>,
    /// The conversation was made through OpenAI's route, so holding its id is enough.
    pub is_open: bool,
    /// The turn that the request chose to follow.
    pub chosen: Result<Option<Tip<S>>>,
    /// A plain restore put the head at `tip`.
    pub is_restored: bool,
    /// That was within the last minute and on this replica, so this request needs no admin key.
    pub is_staged: bool,
    /// The stored response that `previous_response_id` names.
    pub previous: Result<Option<S>>,
    /// What the input looks like beside `tip`. Present only if `needs_guess`.
    pub guess: Option<Result<History>>,
}

pub fn plan<S: Stored>(request: Request<S>, facts: &Facts<'_, S>) -> Result<TurnPlan<S>> {
    let nothing = || Input::Tokens(Vec::new());
    match request {
        Request::Generate(request) => generation::plan(*request, facts),
        Request::Continue { tip, input, output, rebuild } => {
            let mut plan = after(&tip.state, input, *output, rebuild, facts)?;
            let Intent { settings, output, commit, .. } = &mut plan.intent;
            settings.sampling = output.sampling.over(tip.state.sampling);
            let end = TurnEnd { follows: Some(tip.turn), ..TurnEnd::default() };
            commit.record = Some(Record::Turn(end));
            Ok(plan)
        }
        Request::Load(Tip { turn, state }) => {
            facts.fingerprint.accept(&state.fingerprint)?;
            let prompt = PromptPlan::After(state.clone(), nothing());
            let mut plan = cached(prompt, Base::Exactly(state), Output::default(), None, facts);
            plan.intent.work = Work::Load;
            plan.intent.commit.keep = Keep::Nothing;
            plan.intent.commit.record = Some(Record::Restore(turn));
            Ok(plan)
        }
        Request::Repair { tip: Tip { turn, state }, rebuild } => {
            let base = match after(&state, nothing(), Output::default(), rebuild, facts)?.base {
                // It cannot serve as it is, or it would need no repair.
                Base::Named { state, .. } => Base::Search(Some(state)),
                base => base,
            };
            let mut plan = again(Arc::new((*state).clone()), base, facts);
            plan.intent.commit.record = Some(Record::Replace(Tip { turn, state: state.id }));
            plan.intent.commit.is_required = true;
            Ok(plan)
        }
        Request::Recompute(state) => Ok(again(state, Base::Search(None), facts)),
        Request::Extend(messages) => {
            let head = facts.tip.as_ref().map(|tip| &tip.state);
            let stored = head.and_then(|head| head.transcript.chat.as_ref());
            let prompt = PromptPlan::Whole(Input::Chat(history::rewrite(stored, messages)));
            let output = Output { max_tokens: Some(0), truncate: true, ..Output::default() };
            let mut plan = cached(prompt, Base::Search(head.cloned()), output, head, facts);
            let follows = facts.tip.as_ref().map(|tip| tip.turn);
            let end = TurnEnd { follows, may_be_picked: true, ..TurnEnd::default() };
            plan.intent.commit = Commit {
                record: Some(Record::Turn(end)),
                holds_line: true,
                is_required: true,
                ..Commit::default()
            };
            Ok(plan)
        }
    }
}

/// A plan that computes `state`'s own tokens.
fn again<S: Stored>(state: Arc<State>, base: Base<S>, facts: &Facts<'_, S>) -> TurnPlan<S> {
    let (sampling, salt) = (state.sampling, state.salt);
    let mut plan = cached(PromptPlan::Again(state), base, Output::default(), None, facts);
    plan.intent.work = Work::Ingest;
    plan.intent.settings = Settings { sampling, salt, ..plan.intent.settings };
    plan
}

/// A plan that adds `input` to `state`.
fn after<S: Stored>(
    state: &S,
    input: Input,
    output: Output,
    rebuild: Option<bool>,
    facts: &Facts<'_, S>,
) -> Result<TurnPlan<S>> {
    let rebuild = rebuild.unwrap_or(facts.rebuild_by_default);
    let base = match facts.fingerprint.accept(&state.fingerprint) {
        Ok(()) => Base::Named { state: state.clone(), rebuild },
        // Text that was stored without its state is no model's own.
        Err(_) if rebuild || state.lacks_pieces() => Base::Rebuilt,
        Err(incompatible) => return Err(incompatible),
    };
    let prompt = match (input, &state.transcript.chat) {
        (Input::Chat(new), Some(stored)) => {
            PromptPlan::Whole(Input::Chat(history::append(stored, new)))
        }
        (input, _) => PromptPlan::After(state.clone(), input),
    };
    Ok(cached(prompt, base, output, Some(state), facts))
}

/// A plan that only caches its state. Its input is added to the state that it `follows`, if any.
fn cached<S: Stored>(
    prompt: PromptPlan<S>,
    base: Base<S>,
    output: Output,
    follows: Option<&S>,
    facts: &Facts<'_, S>,
) -> TurnPlan<S> {
    let work = match output {
        Output { embedding: true, .. } => Work::Embed,
        Output { max_tokens: Some(0), .. } => Work::Ingest,
        _ => Work::Generate,
    };
    let settings = Settings {
        history: if follows.is_some() { History::Append } else { History::Full },
        sampling: output.sampling.over(facts.default_sampling),
        salt: follows.and_then(|state| state.salt),
        must_reuse: false,
    };
    let dated_by = follows.or(base.state()).cloned();
    TurnPlan {
        prompt,
        base,
        dated_by,
        intent: Intent { work, output, settings, commit: Commit::default() },
    }
}
