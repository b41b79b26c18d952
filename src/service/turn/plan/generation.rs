//! The plan of a request on a generation route: what it follows, and what becomes of it.

use super::{Commit, Facts, Keep, PromptPlan, Record, Stored, TurnPlan, after, cached};
use crate::config::UnstoredState;
use crate::domain::{ConversationId, Error, ErrorKind, Line, Result, StateId};
use crate::service::reuse::Base;
use crate::service::turn::history;
use crate::service::{
    Caching, GenerateRequest, History, Input, MissReason, Output, ReusePolicy, TurnOptions,
    no_store,
};
use crate::store::{Tip, TurnEnd};

impl<S: Stored> Facts<'_, S> {
    /// Engram's clients do not say whether they send the whole history.
    pub fn needs_guess(&self, GenerateRequest { turn, output, .. }: &GenerateRequest) -> bool {
        let is_unsaid = turn.history.is_none() && turn.response.is_none() && self.tip.is_some();
        let may_be_append = self.is_restored || self.single_user && turn.may_read_stored;
        is_unsaid && may_be_append && !self.is_aside(output)
    }

    /// An embedding never moves a line that holds messages.
    fn is_aside(&self, output: &Output) -> bool {
        let holds_messages = |tip: &Tip<S>| tip.state.transcript.chat.is_some();
        output.embedding && self.tip.as_ref().is_some_and(holds_messages)
    }
}

pub fn plan<S: Stored>(request: GenerateRequest, facts: &Facts<'_, S>) -> Result<TurnPlan<S>> {
    let GenerateRequest { input, output, mut turn, caching, .. } = request;
    // The response before is then what the input is added to.
    if turn.response.as_ref().is_some_and(|response| response.previous.is_some()) {
        turn.history = None;
    }
    let appends = facts.guess.clone().transpose()?.or(turn.history) == Some(History::Append);
    let conversation = appends.then(|| may_append(&turn, facts)).transpose()?;
    check_guard(&turn, facts)?;
    let follows = conversation.map(|id| turn_to_follow(id, &turn, facts)).transpose()?.flatten();

    let is_aside = facts.is_aside(&output);
    if is_aside && turn.selector.is_some() {
        return Err(ErrorKind::InvalidRequest.because(
            "an embedding is no turn of a chat, so it takes no `turn_number` or `branch_name`; \
             save it by its `rid`",
        ));
    }
    let mut plan =
        plan_prompt(input, output, &turn, follows.as_ref().map(|tip| &tip.state), facts)?;
    plan.intent.commit = match caching.store_nothing {
        true => Commit { keep: keep_unstored(&plan, &turn, &caching, facts), ..Commit::default() },
        false if is_aside => Commit::default(),
        false => commit(turn, appends, follows.map(|tip| tip.turn)),
    };
    match caching.reuse {
        ReusePolicy::Auto => {}
        ReusePolicy::Off => plan.base = Base::Cold(MissReason::Disabled),
        ReusePolicy::Require => plan.intent.settings.must_reuse = true,
    }
    if let Some(salt) = caching.salt {
        plan.intent.settings.salt = Some(blake3::hash(salt.as_bytes()).into());
    }
    Ok(plan)
}

fn plan_prompt<S: Stored>(
    input: Input,
    output: Output,
    turn: &TurnOptions,
    follows: Option<&S>,
    facts: &Facts<'_, S>,
) -> Result<TurnPlan<S>> {
    let closest =
        || Ok::<_, Error>(facts.chosen.clone()?.or(facts.tip.clone()).map(|tip| tip.state));
    match (&turn.response, input, follows) {
        (Some(response), Input::Chat(new), Some(state)) => {
            let no_chat = ErrorKind::Conflict
                .because("the conversation holds raw text, which a response cannot follow");
            let earlier = state.transcript.chat.as_ref().ok_or(no_chat)?;
            let chat = history::respond(Some(earlier), response.instructions.clone(), new);
            let plan = after(state, Input::Tokens(Vec::new()), output, turn.rebuild, facts)?;
            Ok(TurnPlan { prompt: PromptPlan::Whole(Input::Chat(chat)), ..plan })
        }
        (Some(response), Input::Chat(new), None) => {
            let previous = facts.previous.clone()?;
            let earlier = previous.as_ref().and_then(|previous| previous.transcript.chat.as_ref());
            let chat = history::respond(earlier, response.instructions.clone(), new);
            let base = Base::Search(previous.clone().or(closest()?));
            Ok(cached(PromptPlan::Whole(Input::Chat(chat)), base, output, previous.as_ref(), facts))
        }
        (_, input, Some(state)) => after(state, input, output, turn.rebuild, facts),
        (_, input, None) => {
            Ok(cached(PromptPlan::Whole(input), Base::Search(closest()?), output, None, facts))
        }
    }
}

fn commit(turn: TurnOptions, appends: bool, follows: Option<StateId>) -> Commit {
    let TurnOptions { conversation, selector, if_state, response, .. } = turn;
    let holds_line = conversation.is_some() && (appends || if_state.is_some());
    // Only the head can note that it lacks a turn.
    let is_on_branch = conversation.is_some() && Line::of(selector.as_ref()) != Line::Head;
    let end = TurnEnd { selector, follows, may_be_picked: true, has_tool_call: false };
    Commit {
        keep: Keep::Cached,
        record: conversation.map(|_| Record::Turn(end)),
        is_required: holds_line || is_on_branch || response.is_some(),
        response: response.map(|response| response.echo),
        holds_line,
    }
}

/// What is kept of a request with `store: false`.
fn keep_unstored<S>(
    plan: &TurnPlan<S>,
    turn: &TurnOptions,
    caching: &Caching,
    facts: &Facts<'_, S>,
) -> Keep {
    // Stored text must not outlive its delete as a session's.
    let is_own = turn.conversation.is_none() && plan.intent.settings.history == History::Full;
    match Some(facts.unstored_state).filter(|_| is_own && caching.session.is_some()) {
        Some(UnstoredState::Ram) => Keep::InRam,
        Some(UnstoredState::Disk) => Keep::Cached,
        _ if plan.intent.output.other_choices > 0 => Keep::ForChoices,
        _ => Keep::Nothing,
    }
}

fn check_guard<S>(turn: &TurnOptions, facts: &Facts<'_, S>) -> Result<()> {
    if turn.if_state.is_some() {
        facts.tip_confirmed.clone()?;
    }
    let actual = facts.tip.as_ref().map(|tip| tip.turn);
    Line::of(turn.selector.as_ref()).guard(turn.if_state, actual)
}

fn opens_conversation(turn: &TurnOptions) -> bool {
    turn.response.as_ref().is_some_and(|response| response.opens_conversation)
}

fn may_append<'a, S>(turn: &'a TurnOptions, facts: &Facts<'_, S>) -> Result<&'a ConversationId> {
    let is_open = facts.is_open && opens_conversation(turn);
    if !(turn.may_read_stored || facts.is_staged || is_open) {
        // To OpenAI's clients, a 401 for a deleted conversation would mean a bad key.
        return Err(match opens_conversation(turn) {
            true => ErrorKind::NotFound
                .because("no such conversation; make one with POST /v1/conversations"),
            false => ErrorKind::Unauthorized.because(
                "`history: \"append\"` reads a stored conversation, so it takes the snapshot routes' key",
            ),
        });
    }
    let unnamed =
        ErrorKind::InvalidRequest.because("`history: \"append\"` needs a `conversation_id`");
    let conversation = turn.conversation.as_ref().ok_or(unnamed)?;
    facts.has_store.then_some(()).ok_or_else(no_store)?;
    facts.tip_confirmed.clone().map(|()| conversation)
}

/// Nothing, for an open conversation that has had no turn yet.
fn turn_to_follow<S: Clone>(
    conversation: &ConversationId,
    turn: &TurnOptions,
    facts: &Facts<'_, S>,
) -> Result<Option<Tip<S>>> {
    if let Some(chosen) = facts.chosen.clone()? {
        return Ok(Some(chosen));
    }
    facts.tip_is_latest.clone()?;
    match facts.tip.clone() {
        None if !(facts.is_open && opens_conversation(turn)) => Err(no_head(conversation)),
        tip => Ok(tip),
    }
}

pub fn no_head(conversation: &ConversationId) -> Error {
    let name = conversation.as_str();
    ErrorKind::NotFound.because(format!(
        "conversation {name:?} has no finished turn at its head; send one with its whole history"
    ))
}
