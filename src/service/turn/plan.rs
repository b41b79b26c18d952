//! Decides, once, what kind of request this is. Pure: the steps after it only follow the plan.
//!
//! `S` is a stored state. The server passes pinned states, and the tests plain ones.

use std::ops::Deref;
use std::sync::Arc;

use super::history;
use crate::config::UnstoredState;
use crate::domain::{
    ConversationId, Digest, Error, ErrorKind, Fingerprint, Message, Result, Sampling, Selector,
    State, StateId,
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
    /// A turn that generates nothing, and has these messages in place of the head's.
    Rewrite(ConversationId, Vec<Message>),
}

/// What the server knows as a request is planned. An error here counts only if the plan needs it.
pub struct Facts<'a, S> {
    pub fingerprint: &'a Fingerprint,
    pub default_sampling: Sampling,
    pub single_user: bool,
    pub unstored_state: UnstoredState,
    pub rebuild_by_default: bool,
    pub has_store: bool,
    pub head: Option<S>,
    /// Why `head` may not be the true one.
    pub head_confirmed: Result<()>,
    /// Fails if a later turn than `head` was answered without being recorded.
    pub head_is_latest: Result<()>,
    /// The conversation was made through OpenAI's route, so holding its id is enough.
    pub is_open: bool,
    /// Where the branch that the request names is.
    pub branch: Result<Option<S>>,
    /// The state that the request chose to follow.
    pub chosen: Result<Option<S>>,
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
    /// It is held for the request's other choices, and no longer.
    Choices,
    /// It is cached in RAM alone.
    Volatile,
    Cache,
    /// A choice after the first. It is deleted with its conversation, if it has one.
    Aside(ConversationId),
    /// It becomes the head, and is not listed as a snapshot.
    Head(ConversationId),
    /// It takes over the names of this state, which lost its pieces.
    Replace(ConversationId, StateId),
    Turn(NextTurn),
    /// It is stored under the response's id with these settings, and may be a conversation's turn as well.
    Response(Option<NextTurn>, String),
}

pub struct NextTurn {
    pub conversation: ConversationId,
    /// Where the turn is listed, if the caller chose.
    pub selector: Option<Selector>,
    /// The turn fails if the head has moved meanwhile.
    pub builds_on_head: bool,
    /// It continues the branch of `selector` instead, which was at this state.
    pub advances_from: Option<StateId>,
}

impl Commit {
    /// The server may have the only copy, or the caller set a condition. So the request fails if
    /// it cannot be recorded, where a turn with its whole history is answered all the same.
    pub fn must_be_recorded(&self) -> bool {
        match self {
            Self::Nothing
            | Self::Choices
            | Self::Volatile
            | Self::Cache
            | Self::Aside(_)
            | Self::Head(_) => false,
            Self::Turn(turn) => turn.builds_on_head,
            Self::Replace(..) | Self::Response(..) => true,
        }
    }

    pub fn keeps_nothing(&self) -> bool {
        matches!(self, Self::Nothing | Self::Choices)
    }

    /// The conversation whose head moves.
    pub fn conversation(&self) -> Option<&ConversationId> {
        match self {
            Self::Head(conversation) | Self::Replace(conversation, _) => Some(conversation),
            Self::Turn(turn) | Self::Response(Some(turn), _) => Some(&turn.conversation),
            Self::Nothing
            | Self::Choices
            | Self::Volatile
            | Self::Cache
            | Self::Aside(_)
            | Self::Response(None, _) => None,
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
        Request::Rewrite(conversation, messages) => {
            let stored = facts.head.as_ref().and_then(|head| head.transcript.chat.as_ref());
            let prompt = PromptPlan::Whole(Input::Chat(history::rewrite(stored, messages)));
            let output = Output { max_tokens: Some(0), truncate: true, ..Output::default() };
            let next = NextTurn {
                conversation,
                selector: None,
                builds_on_head: true,
                advances_from: None,
            };
            let plan = anonymous(
                prompt,
                Base::Search(facts.head.clone()),
                output,
                facts.head.as_deref(),
                &facts,
            );
            Ok(TurnPlan { commit: Commit::Turn(next), ..plan })
        }
        Request::Recompute(id, state) => {
            let (prompt, off) = (PromptPlan::Again(state.clone()), MissReason::Disabled);
            let mut plan = anonymous(prompt, Base::Cold(off), Output::default(), None, &facts);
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
    GenerateRequest { input, output, mut turn, caching, .. }: GenerateRequest,
    facts: Facts<'_, S>,
) -> Result<TurnPlan<S>> {
    let head = facts.head.clone();
    let closest = || facts.chosen.clone().map(|chosen| chosen.or(head.clone()));
    // The response before is then what the input is added to.
    turn.history.take_if(|_| turn.response.as_ref().is_some_and(|it| it.previous.is_some()));
    let appends = turn.history == Some(History::Append);
    let branch = if appends { may_append(&turn, &facts).and(facts.branch.clone())? } else { None };
    if let Some(expected) = turn.if_state {
        facts.head_confirmed.clone()?;
        let (what, actual) =
            branch.as_ref().map_or(("head", head.as_ref()), |it| ("branch", Some(it)));
        if actual.is_none_or(|it| it.id != expected) {
            let actual =
                actual.map_or("there is no head".into(), |it| format!("the {what} is {}", it.id));
            let message = format!("`if_state` is {expected}, but {actual}");
            return Err(ErrorKind::Conflict.because(message));
        }
    }
    let history = if facts.needs_guess(&turn) { Some(facts.guess.clone()?) } else { turn.history };
    let follows = match history {
        Some(History::Append) => state_to_follow(&turn, branch.clone(), &facts)?,
        _ => None,
    };
    let mut plan = match (&turn.response, input, &follows) {
        (Some(response), Input::Chat(new), Some(state)) => {
            let no_chat = ErrorKind::Conflict
                .because("the conversation holds raw text, which a response cannot follow");
            let earlier = state.transcript.chat.as_ref().ok_or(no_chat)?;
            let chat = history::respond(Some(earlier), response.instructions.clone(), new);
            let plan = after(state, Input::Tokens(Vec::new()), output, turn.rebuild, &facts)?;
            TurnPlan { prompt: PromptPlan::Whole(Input::Chat(chat)), ..plan }
        }
        (Some(response), Input::Chat(new), None) => {
            let previous = facts.previous.clone()?;
            let earlier = previous.as_ref().and_then(|previous| previous.transcript.chat.as_ref());
            let chat = history::respond(earlier, response.instructions.clone(), new);
            let base = Base::Search(previous.clone().or(closest()?));
            anonymous(
                PromptPlan::Whole(Input::Chat(chat)),
                base,
                output,
                previous.as_deref(),
                &facts,
            )
        }
        (_, input, Some(state)) => after(state, input, output, turn.rebuild, &facts)?,
        (_, input, None) => {
            anonymous(PromptPlan::Whole(input), Base::Search(closest()?), output, None, &facts)
        }
    };

    let builds_on_head = turn.if_state.is_some() || history == Some(History::Append);
    let advances_from = branch.map(|it| it.id);
    let next = |conversation| NextTurn {
        conversation,
        selector: turn.selector,
        builds_on_head,
        advances_from,
    };
    // Stored text must not outlive its delete as a session's.
    let is_own = turn.conversation.is_none() && plan.settings.history == History::Full;
    let unstored =
        caching.session.map(|_| facts.unstored_state).filter(|_| caching.store_nothing && is_own);
    plan.commit = match (turn.conversation.map(next), turn.response) {
        _ if unstored == Some(UnstoredState::Ram) => Commit::Volatile,
        _ if unstored == Some(UnstoredState::Disk) => Commit::Cache,
        _ if caching.store_nothing && plan.output.other_choices > 0 => Commit::Choices,
        _ if caching.store_nothing => Commit::Nothing,
        (next, Some(response)) => Commit::Response(next, response.echo),
        (next, None) => next.map_or(Commit::Cache, Commit::Turn),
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

fn is_open<S>(turn: &TurnOptions, facts: &Facts<'_, S>) -> bool {
    facts.is_open && turn.response.as_ref().is_some_and(|it| it.opens_conversation)
}

fn may_append<'a, S>(turn: &'a TurnOptions, facts: &Facts<'_, S>) -> Result<&'a ConversationId> {
    let unnamed =
        ErrorKind::InvalidRequest.because("`history: \"append\"` needs a `conversation_id`");
    if !(turn.may_read_stored || facts.staged || is_open(turn, facts)) {
        // To OpenAI's clients, a 401 for a deleted conversation would mean a bad key.
        if turn.response.as_ref().is_some_and(|it| it.opens_conversation) {
            return Err(ErrorKind::NotFound
                .because("no such conversation; make one with POST /v1/conversations"));
        }
        return Err(ErrorKind::Unauthorized
            .because("`history: \"append\"` reads a stored conversation, so it takes the snapshot routes' key"));
    }
    let conversation = turn.conversation.as_ref().ok_or(unnamed)?;
    facts.has_store.then_some(()).ok_or_else(no_store)?;
    facts.head_confirmed.clone().map(|()| conversation)
}

/// Nothing, for an open conversation that has had no turn yet.
fn state_to_follow<S: Clone>(
    turn: &TurnOptions,
    branch: Option<S>,
    facts: &Facts<'_, S>,
) -> Result<Option<S>> {
    let conversation = may_append(turn, facts)?;
    if let Some(chosen) = facts.chosen.clone()? {
        return Ok(Some(chosen));
    }
    facts.head_is_latest.clone()?;
    match branch.or(facts.head.clone()) {
        None if !is_open(turn, facts) => Err(no_head(conversation)),
        state => Ok(state),
    }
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
    let prompt = match (input, &state.transcript.chat) {
        (Input::Chat(new), Some(stored)) => {
            PromptPlan::Whole(Input::Chat(history::append(stored, new)))
        }
        (input, _) => PromptPlan::After(state.clone(), input),
    };
    Ok(anonymous(prompt, base, output, Some(state), facts))
}

/// A plan outside any conversation. Its input is added to the state that it `follows`, if any.
fn anonymous<S>(
    prompt: PromptPlan<S>,
    base: Base<S>,
    output: Output,
    follows: Option<&State>,
    facts: &Facts<'_, S>,
) -> TurnPlan<S> {
    let work = match output {
        Output { embedding: true, .. } => Work::Embed,
        Output { max_tokens: Some(0), .. } => Work::Ingest,
        _ => Work::Generate,
    };
    let (history, salt) = follows.map_or((History::Full, None), |it| (History::Append, it.salt));
    let sampling = output.sampling.over(facts.default_sampling);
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
