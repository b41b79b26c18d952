//! Finds the stored state that a prompt which missed was meant to continue, and what changed since.

use super::acquire::Acquired;
use crate::domain::State;
use crate::service::recent::{Change, SentPrompt};
use crate::service::{MissReason, ReuseReport};

/// How many of the latest requests' states are compared when the search found none that is alike.
const EARLIER_STATES: usize = 4;

/// This blocks.
pub fn find_change(run: &Acquired, reuse: ReuseReport) -> Option<Change> {
    use MissReason::{Diverged, NoCheckpoint, NoState, NotStored};
    reuse.miss_reason.filter(|it| matches!(it, NoState | Diverged | NoCheckpoint | NotStored))?;
    let (Acquired { prompt, ticket, .. }, model) = (run, run.ticket.service.model());
    let sent = SentPrompt {
        tokens: &prompt.tokens,
        respell: prompt.respell,
        chat: prompt.chat.as_deref(),
        reused: reuse.reused_tokens,
    };
    let compare = |state: &State| Change::between(state, sent, &model.vocabulary);
    let explains_most = |change: &Change| change.recomputed_tokens > reuse.computed_tokens / 2;
    let closest = run.resumption.closest.as_deref().and_then(compare);
    if closest.as_ref().is_some_and(explains_most) {
        return closest;
    }
    // The search goes by a prompt's start, so it misses a state that differs in its first words.
    let earlier = || {
        let store = ticket.store().ok()?;
        let length = prompt.tokens.len() as u32;
        // The cost of reading them stays in proportion to what this request has computed.
        let lengths = reuse.computed_tokens / 2..=length.min(4 * reuse.computed_tokens) * 2;
        let ids = ticket.service.recent.latest_states(&ticket.tenant, lengths, EARLIER_STATES);
        (ids.into_iter().filter_map(|id| store.peek(id)))
            .filter(|it| it.fingerprint == model.fingerprint && it.salt == run.intent.settings.salt)
            .filter_map(|state| compare(&state))
            .find(explains_most)
    };
    earlier().or(closest)
}
