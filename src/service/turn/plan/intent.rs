//! What a plan says, for the steps after it to follow.

use std::sync::Arc;

use crate::domain::{Digest, Sampling, State, StateId};
use crate::service::reuse::Base;
use crate::service::{History, Input, Output};
use crate::store::{Tip, TurnEnd};

pub struct TurnPlan<S> {
    pub prompt: PromptPlan<S>,
    pub base: Base<S>,
    /// The stored chat whose date a template prints, whether or not its state is reused.
    pub dated_by: Option<S>,
    pub intent: Intent,
}

#[derive(strum::IntoStaticStr)]
pub enum PromptPlan<S> {
    Whole(Input),
    /// The input follows this state's tokens.
    After(S, Input),
    /// This state's own tokens.
    Again(Arc<State>),
}

#[derive(Clone)]
pub struct Intent {
    pub work: Work,
    pub output: Output,
    pub settings: Settings,
    pub commit: Commit,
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

/// What is left of the request's options once defaults and inherited values are filled in.
#[derive(Clone, Copy)]
pub struct Settings {
    pub history: History,
    pub sampling: Sampling,
    pub salt: Option<Digest>,
    /// A cold start is refused.
    pub must_reuse: bool,
}

/// What becomes of the state.
#[derive(Clone, Default)]
pub struct Commit {
    pub keep: Keep,
    /// What it changes in its conversation.
    pub record: Option<Record>,
    /// It is stored under the response's id, with these settings.
    pub response: Option<String>,
    /// The request fails if its line moves while it runs.
    pub holds_line: bool,
    /// The request fails if it cannot be stored. Otherwise it is answered without a `state_id`,
    /// since its caller has all that it was made from.
    pub is_required: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// It is held for the request's other choices, and no longer.
    ForChoices,
    InRam,
    #[default]
    Cached,
}

#[derive(Clone, strum::IntoStaticStr)]
pub enum Record {
    Turn(TurnEnd),
    /// The head goes to this turn.
    Restore(StateId),
    /// It takes the place of this turn's state.
    Replace(Tip<StateId>),
}

impl Intent {
    /// Tokens that must fit after the prompt.
    pub fn room(&self) -> u32 {
        u32::from(self.work == Work::Generate)
    }
}

impl Keep {
    pub fn outlives_request(self) -> bool {
        matches!(self, Self::InRam | Self::Cached)
    }
}

impl Commit {
    /// Whether a ledger will name the state.
    pub fn names_state(&self) -> bool {
        self.record.is_some() || self.response.is_some()
    }
}
