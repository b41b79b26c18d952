//! Finds the stored states that a prompt could start from, best first.

use std::cmp::Reverse;
use std::sync::Arc;

use super::keys::Prefixes;
use super::matching::{Fit, fit};
use super::prepare::Prompt;
use super::{MissReason, ModelInfo};
use crate::domain::{Digest, Result, State, StateId};
use crate::store::{PinnedState, TenantStore};

/// Of the states under one key, the newest few are compared with the prompt.
const STATES_A_KEY: usize = 4;
const MOST_CANDIDATES: usize = 16;

pub struct Candidate {
    pub state: Arc<State>,
    /// Absent when the store has no bytes for it, so that only a slot can supply them.
    pub held: Option<PinnedState>,
    pub fit: Fit,
}

impl Candidate {
    /// The state that a request which starts here continues: this one, or for another try at its
    /// last turn the one before. A shared beginning alone makes no ancestor.
    pub fn ancestor(&self) -> Option<StateId> {
        if self.fit.common >= self.state.evaluated {
            return Some(self.state.id);
        }
        let turn_before = self.state.transcript.replies.iter().nth_back(1)?;
        self.state.parent.filter(|_| self.fit.common >= turn_before.end)
    }

    fn to_compute(&self) -> usize {
        self.fit.tokens.len() - self.fit.at as usize
    }
}

pub struct Search<'a> {
    pub model: &'a ModelInfo,
    pub prompt: &'a Prompt,
    /// Tokens that must fit after the prompt.
    pub room: u32,
    pub salt: Option<Digest>,
}

/// The order depends on what is stored, never on its tier, so a restart changes no result.
#[derive(Default)]
pub struct Found {
    pub candidates: Vec<Candidate>,
    /// Why the state that the request expected is not among them.
    pub passed_over: Option<MissReason>,
}

impl Search<'_> {
    /// Only this state, whatever its salt: the caller named it.
    pub fn exactly(&self, held: PinnedState) -> Result<Found> {
        self.model.fingerprint.accept(&held.fingerprint)?;
        let candidate = self.candidate(held.state(), Some(held));
        self.model.check_prompt_length(candidate.fit.tokens.len(), self.room)?;
        Ok(Found { candidates: vec![candidate], passed_over: None })
    }

    /// The conversation's head, and whatever the shelf has that reaches further. `others` stand in
    /// for a shelf when there is none.
    pub fn automatic(
        &self,
        head: Option<PinnedState>,
        shelf: Option<&TenantStore>,
        others: Vec<Arc<State>>,
    ) -> Found {
        let mut found = Found::default();
        if let Some(head) = head {
            if head.fingerprint != self.model.fingerprint {
                found.passed_over = Some(MissReason::Incompatible);
            }
            self.consider(&mut found, head.state(), Some(head));
        }
        for state in others {
            self.consider(&mut found, state, None);
        }
        if let Some(shelf) = shelf
            && let Err(error) = self.probe(shelf, &mut found)
        {
            tracing::warn!(%error, "the search for reusable state failed");
        }
        found
    }

    /// Tries each length of the prompt's text, longest first, down to what is matched already. So
    /// its cost follows the tokens that must be computed anyway.
    fn probe(&self, shelf: &TenantStore, found: &mut Found) -> Result<()> {
        let vocabulary = &self.model.vocabulary;
        let prefixes = Prefixes::new(
            vocabulary.spell(&self.prompt.tokens),
            &self.model.fingerprint,
            self.salt,
        );
        let matched = |found: &Found| {
            found.candidates.iter().find(|candidate| candidate.held.is_some()).map_or(0, |best| {
                prefixes.len().saturating_sub(
                    vocabulary.spell(&best.fit.tokens[best.fit.at as usize..]).len(),
                )
            })
        };
        let (mut length, mut floor) = (prefixes.len(), matched(found));
        while length > floor && found.candidates.len() < MOST_CANDIDATES {
            for id in shelf.find(prefixes.key(length), STATES_A_KEY)? {
                // One that cannot be held was evicted or deleted since the look-up.
                if found.candidates.iter().all(|known| known.state.id != id)
                    && let Ok(held) = shelf.pin(id)
                {
                    self.consider(found, held.state(), Some(held));
                    floor = matched(found);
                }
            }
            length -= 1;
        }
        Ok(())
    }

    fn consider(&self, found: &mut Found, state: Arc<State>, held: Option<PinnedState>) {
        if state.fingerprint != self.model.fingerprint || state.salt != self.salt {
            return;
        }
        let candidate = self.candidate(state, held);
        if self.model.check_prompt_length(candidate.fit.tokens.len(), self.room).is_ok() {
            found.candidates.push(candidate);
            found
                .candidates
                .sort_by_key(|candidate| (candidate.to_compute(), Reverse(candidate.fit.common)));
        }
    }

    fn candidate(&self, state: Arc<State>, held: Option<PinnedState>) -> Candidate {
        let fit = fit(&state, &self.prompt.tokens, self.prompt.respell, &self.model.vocabulary);
        Candidate { state, held: held.filter(|held| !held.is_text_only()), fit }
    }
}
