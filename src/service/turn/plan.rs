//! Decides, once, what kind of request this is. Pure: the steps after it only follow the plan.
//!
//! `S` is a stored state. The server passes pinned states, and the tests plain ones.

use std::ops::Deref;
use std::sync::Arc;

use super::history;
use crate::domain::{
    ConversationId, Digest, Error, ErrorKind, Fingerprint, Result, Sampling, Selector, State,
    StateId,
};
use crate::service::reuse::Base;
use crate::service::{
    GenerateRequest, History, Input, MissReason, Output, ReusePolicy, TurnOptions, no_store,
};

pub enum Request<S> {
    Generate(Box<GenerateRequest>),
    /// A restore that generates from a snapshot's state.
    Continue {
        id: ConversationId,
        state: S,
        input: Input,
        output: Box<Output>,
        rebuild: Option<bool>,
    },
    /// A restore that makes a snapshot's state the head.
    Load(ConversationId, S),
    /// Computes a state again: a stale snapshot's, to be the head, or a probe's, for a save.
    Recompute(Option<ConversationId>, Arc<State>),
    /// Computes a state that is text only again, to take over its names.
    Repair(ConversationId, S),
}

/// What the server knows as a request is planned. An error here counts only if the plan needs it.
pub struct Facts<'a, S> {
    pub fingerprint: &'a Fingerprint,
    pub single_user: bool,
    pub rebuild_by_default: bool,
    pub has_store: bool,
    pub head: Option<S>,
    /// Why `head` may not be the true one.
    pub head_confirmed: Result<()>,
    /// Fails if a later turn than `head` was answered without being recorded.
    pub head_is_latest: Result<()>,
    /// A restore of the conversation has just been staged for its next request.
    pub staged: bool,
    /// The stored response that `previous_response_id` names.
    pub previous: Result<Option<S>>,
    /// What the input looks like beside the head. Worked out only if `needs_guess`.
    pub guess: Result<History>,
}

pub struct TurnPlan<S> {
    pub prompt: PromptPlan<S>,
    pub base: Base<S>,
    pub work: Work,
    pub commit: Commit,
    pub output: Output,
    pub settings: Settings,
}

/// What is left of the request's options once defaults and inherited values are filled in.
#[derive(Clone, Copy)]
pub struct Settings {
    pub history: History,
    pub sampling: Sampling,
    pub salt: Option<Digest>,
    /// A cold start is refused.
    pub must_reuse: bool,
}

#[derive(strum::IntoStaticStr)]
pub enum PromptPlan<S> {
    Whole(Input),
    /// The input follows this state's tokens.
    After(S, Input),
    /// This state's own tokens.
    Again(Arc<State>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Generate,
    /// Compute the prompt's state, and sample nothing.
    Ingest,
    Embed,
    /// Put a stored state in a slot, and compute nothing.
    Load,
}

/// What becomes of the state. Each kind after `Cache` caches it too.
#[derive(strum::IntoStaticStr)]
pub enum Commit {
    Nothing,
    Cache,
    /// It becomes the head, and is not listed as a snapshot.
    Head(ConversationId),
    /// It takes over the names of this state, which lost its pieces.
    Replace(ConversationId, StateId),
    Turn(NextTurn),
    /// It is stored under the response's id, and may be a conversation's turn as well.
    Response(Option<NextTurn>),
}

pub struct NextTurn {
    pub conversation: ConversationId,
    /// Where the turn is listed, if the caller chose.
    pub selector: Option<Selector>,
    /// The turn fails if the head has moved meanwhile.
    pub builds_on_head: bool,
}

impl Commit {
    /// The server may have the only copy, or the caller set a condition. So the request fails if
    /// it cannot be recorded, where a turn with its whole history is answered all the same.
    pub fn must_be_recorded(&self) -> bool {
        match self {
            Self::Nothing | Self::Cache | Self::Head(_) => false,
            Self::Turn(turn) => turn.builds_on_head,
            Self::Replace(..) | Self::Response(_) => true,
        }
    }

    /// The conversation whose head moves.
    pub fn conversation(&self) -> Option<&ConversationId> {
        match self {
            Self::Head(conversation) | Self::Replace(conversation, _) => Some(conversation),
            Self::Turn(turn) | Self::Response(Some(turn)) => Some(&turn.conversation),
            Self::Nothing | Self::Cache | Self::Response(None) => None,
        }
    }
}

impl<S> Facts<'_, S> {
    /// Engram's clients do not say whether they send the whole history.
    pub fn needs_guess(&self, turn: &TurnOptions) -> bool {
        let unsaid = turn.history.is_none() && turn.response.is_none() && self.head.is_some();
        unsaid && (self.staged || (self.single_user && turn.may_read_stored))
    }
}

pub fn plan<S: Clone + Deref<Target = State>>(
    request: Request<S>,
    facts: Facts<'_, S>,
) -> Result<TurnPlan<S>> {
    match request {
        Request::Generate(request) => plan_generation(*request, facts),
        Request::Continue { id, state, input, output, rebuild } => {
            let mut plan = after(&state, input, *output, rebuild, &facts)?;
            plan.settings.sampling = plan.output.sampling.over(state.sampling);
            Ok(TurnPlan { commit: Commit::Head(id), ..plan })
        }
        Request::Load(id, state) => {
            let nothing = Input::Tokens(Vec::new());
            let mut plan = after(&state, nothing, Output::default(), Some(false), &facts)?;
            (plan.base, plan.settings.history) = (Base::Exactly(state), History::Full);
            Ok(TurnPlan { work: Work::Load, commit: Commit::Head(id), ..plan })
        }
        Request::Repair(id, state) => {
            let (nothing, old) = (Input::Tokens(Vec::new()), state.id);
            let mut plan = after(&state, nothing, Output::default(), Some(false), &facts)?;
            (plan.prompt, plan.settings.sampling) =
                (PromptPlan::Again(Arc::new((*state).clone())), state.sampling);
            Ok(TurnPlan { work: Work::Ingest, commit: Commit::Replace(id, old), ..plan })
        }
        Request::Recompute(id, state) => {
            let (prompt, off) = (PromptPlan::Again(state.clone()), MissReason::Disabled);
            let mut plan = anonymous(prompt, Base::Cold(off), Output::default(), None);
            (plan.settings.sampling, plan.settings.salt) = (state.sampling, state.salt);
            Ok(TurnPlan {
                work: Work::Ingest,
                commit: id.map_or(Commit::Cache, Commit::Head),
                ..plan
            })
        }
    }
}

fn plan_generation<S: Clone + Deref<Target = State>>(
    GenerateRequest { input, output, turn, caching, .. }: GenerateRequest,
    facts: Facts<'_, S>,
) -> Result<TurnPlan<S>> {
    let head = facts.head.clone();
    if let Some(expected) = turn.if_state {
        facts.head_confirmed.clone()?;
        let actual = head.as_ref().map(|head| head.id);
        if actual != Some(expected) {
            let actual = actual.map_or("there is no head".into(), |id| format!("the head is {id}"));
            let message = format!("`if_state` is {expected}, but {actual}");
            return Err(ErrorKind::Conflict.because(message));
        }
    }
    let history = if facts.needs_guess(&turn) { Some(facts.guess.clone()?) } else { turn.history };
    let mut plan = match (&turn.response, input, history) {
        (Some(response), Input::Chat(new), _) => {
            let previous = facts.previous?;
            let earlier = previous.as_ref().and_then(|previous| previous.transcript.chat.as_ref());
            let chat = history::respond(earlier, response.instructions.clone(), new);
            let base = Base::Search(previous.clone().or(head));
            anonymous(PromptPlan::Whole(Input::Chat(chat)), base, output, previous.as_deref())
        }
        (_, input, Some(History::Append)) => {
            after(head_to_append_to(&turn, &facts)?, input, output, turn.rebuild, &facts)?
        }
        (_, input, _) => anonymous(PromptPlan::Whole(input), Base::Search(head), output, None),
    };
    let builds_on_head = turn.if_state.is_some() || matches!(plan.prompt, PromptPlan::After(..));
    let next = |conversation| NextTurn { conversation, selector: turn.selector, builds_on_head };
    plan.commit = match turn.conversation.map(next) {
        _ if caching.store_nothing => Commit::Nothing,
        next if turn.response.is_some() => Commit::Response(next),
        next => next.map_or(Commit::Cache, Commit::Turn),
    };
    match caching.reuse {
        ReusePolicy::Auto => {}
        ReusePolicy::Off => plan.base = Base::Cold(MissReason::Disabled),
        ReusePolicy::Require => plan.settings.must_reuse = true,
    }
    if let Some(salt) = caching.salt {
        plan.settings.salt = Some(blake3::hash(salt.as_bytes()).into());
    }
    Ok(plan)
}

fn head_to_append_to<'a, S>(turn: &TurnOptions, facts: &'a Facts<'_, S>) -> Result<&'a S> {
    if !(turn.may_read_stored || facts.staged) {
        return Err(ErrorKind::Unauthorized
            .because("`history: \"append\"` reads a stored conversation, so it takes the snapshot routes' key"));
    }
    let unnamed =
        ErrorKind::InvalidRequest.because("`history: \"append\"` needs a `conversation_id`");
    let conversation = turn.conversation.as_ref().ok_or(unnamed)?;
    facts.has_store.then_some(()).ok_or_else(no_store)?;
    facts.head_confirmed.clone().and(facts.head_is_latest.clone())?;
    facts.head.as_ref().ok_or_else(|| no_head(conversation))
}

fn after<S: Clone + Deref<Target = State>>(
    state: &S,
    input: Input,
    output: Output,
    rebuild: Option<bool>,
    facts: &Facts<'_, S>,
) -> Result<TurnPlan<S>> {
    let rebuild = rebuild.unwrap_or(facts.rebuild_by_default);
    let base = match facts.fingerprint.accept(&state.fingerprint) {
        Ok(()) => Base::Named { state: state.clone(), rebuild },
        Err(_) if rebuild => Base::Cold(MissReason::Rebuilt),
        Err(incompatible) => return Err(incompatible),
    };
    Ok(anonymous(PromptPlan::After(state.clone(), input), base, output, Some(state)))
}

/// A plan outside any conversation. Its input is added to the state that it `follows`, if any.
fn anonymous<S>(
    prompt: PromptPlan<S>,
    base: Base<S>,
    output: Output,
    follows: Option<&State>,
) -> TurnPlan<S> {
    let work = match output {
        Output { embedding: true, .. } => Work::Embed,
        Output { max_tokens: Some(0), .. } => Work::Ingest,
        _ => Work::Generate,
    };
    let (history, salt) = follows.map_or((History::Full, None), |it| (History::Append, it.salt));
    let sampling = output.sampling.over(Sampling::default());
    let settings = Settings { history, sampling, salt, must_reuse: false };
    TurnPlan { prompt, base, work, commit: Commit::Cache, output, settings }
}

pub fn no_head(conversation: &ConversationId) -> Error {
    let name = conversation.as_str();
    ErrorKind::NotFound.because(format!(
        "conversation {name:?} has no finished turn; send one with its whole history"
    ))
}

#[cfg(test)]
mod tests;
