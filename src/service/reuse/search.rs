//! Finds the stored states that a prompt could start from, best first.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::keys::{Prefixes, spell};
use super::matching::{Fit, fit_with};
use crate::domain::{Checkpoint, Digest, Result, State, StateId, Token};
use crate::service::{MissReason, ModelInfo};
use crate::store::{PinnedState, TenantStore};

/// Of the states under one key, the newest few are compared with the prompt.
const STATES_A_KEY: usize = 4;
const MOST_CANDIDATES: usize = 16;

pub struct Candidate {
    pub state: Arc<State>,
    /// Absent when the store has no bytes for it, so that only a slot can supply them.
    pub pinned: Option<PinnedState>,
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
    pub tokens: &'a [Token],
    /// Where `tokens` are known to have been sampled, and may hold some that no text shows.
    pub replies: &'a [Range<u32>],
    /// The tokens were made from text, so a stored reply may replace those that spell it.
    pub respell: bool,
    /// Tokens that must fit after the prompt.
    pub room: u32,
    pub salt: Option<Digest>,
}

/// The candidates' order never depends on their tiers, so a restart changes no result.
#[derive(Default)]
pub struct Found {
    pub candidates: Vec<Candidate>,
    /// Why the state that the request expected is not among them.
    pub passed_over: Option<MissReason>,
}

impl Search<'_> {
    /// Only this state, whatever its salt: the caller named it.
    pub fn exactly(&self, pinned: PinnedState) -> Result<Found> {
        let candidate = self.candidate(pinned.state(), Some(pinned));
        self.model.check_prompt_length(candidate.fit.tokens.len(), self.room)?;
        Ok(Found { candidates: vec![candidate], passed_over: None })
    }

    /// The conversation's head, and whatever the store has that reaches further. `others` are
    /// states that only a slot may hold.
    pub fn automatic(
        &self,
        head: Option<PinnedState>,
        store: Option<&TenantStore>,
        others: Vec<Arc<State>>,
    ) -> Found {
        let mut found = Found::default();
        if let Some(head) = head {
            if head.fingerprint != self.model.fingerprint {
                found.passed_over = Some(MissReason::Incompatible);
            } else if head.lacks_pieces() {
                found.passed_over = Some(MissReason::Evicted);
            }
            // No prefix finds the earlier turns of an imported conversation.
            let parent = head.parent.filter(|_| head.is_text_only()).zip(store);
            let parent = parent.and_then(|(parent, store)| store.pin(parent).ok());
            for state in [head].into_iter().chain(parent) {
                self.consider(&mut found, state.state(), Some(state));
            }
        }

        if let Some(store) = store
            && let Err(error) = self.by_prefix(store, &mut found)
        {
            tracing::warn!(%error, "the search for reusable state failed");
        }
        for state in others {
            // Beside a store, such a state is of use only to a prompt that will get its slot.
            if store.is_none() || self.candidate(state.clone(), None).fit.at >= state.evaluated / 2
            {
                self.consider(&mut found, state, None);
            }
        }
        found
    }

    /// Tries each length of the prompt's text, longest first, down to what is matched already. So
    /// its cost follows the tokens that must be computed anyway.
    fn by_prefix(&self, store: &TenantStore, found: &mut Found) -> Result<()> {
        let vocabulary = &self.model.vocabulary;
        let (text, _) = spell(self.tokens, self.replies, vocabulary);
        let prefixes = Prefixes::new(text, &self.model.fingerprint, self.salt);
        let matched = |found: &Found| {
            let best = found.candidates.iter().find(|candidate| candidate.pinned.is_some());
            let rest = best.map(|best| vocabulary.spell(&best.fit.tokens[best.fit.at as usize..]));
            rest.map_or(0, |rest| prefixes.len().saturating_sub(rest.len()))
        };
        let (mut length, mut shortest) = (prefixes.len(), matched(found));
        while length > shortest && found.candidates.len() < MOST_CANDIDATES {
            for id in store.find(prefixes.key(length), STATES_A_KEY)? {
                // A state that cannot be pinned was evicted or deleted since the look-up.
                if found.candidates.iter().all(|known| known.state.id != id)
                    && let Ok(pinned) = store.pin(id)
                {
                    self.consider(found, pinned.state(), Some(pinned));
                    shortest = matched(found);
                }
            }
            length -= 1;
        }
        Ok(())
    }

    fn consider(&self, found: &mut Found, state: Arc<State>, pinned: Option<PinnedState>) {
        if state.fingerprint != self.model.fingerprint || state.salt != self.salt {
            return;
        }
        let candidate = self.candidate(state, pinned);
        if self.model.check_prompt_length(candidate.fit.tokens.len(), self.room).is_ok() {
            found.candidates.push(candidate);
            found.candidates.sort_by_key(|it| (it.to_compute(), Reverse(it.fit.common)));
        }
    }

    fn candidate(&self, state: Arc<State>, pinned: Option<PinnedState>) -> Candidate {
        let pinned = pinned.filter(|pinned| !pinned.is_text_only());
        let has = |checkpoint: &Checkpoint| pinned.as_ref().is_none_or(|it| it.has(checkpoint));
        let fit = fit_with(&state, has, self.tokens, self.respell, &self.model.vocabulary);
        Candidate { state, pinned, fit }
    }
}
