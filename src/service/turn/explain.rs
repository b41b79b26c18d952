//! Finds the stored state that a prompt which missed was meant to continue, and what changed since.

use super::run::Run;
use crate::domain::State;
use crate::service::recent::{Blame, Change, Part, SentPrompt};
use crate::service::{MissReason, ReuseReport};

/// How many of the latest requests' states are compared when the search found none that is alike.
const EARLIER_STATES: usize = 8;
/// Tokens past a change that an unrelated state may share by chance.
const CHANCE_TOKENS: u32 = 16;

/// This blocks.
pub fn find_blame(run: &Run, reuse: ReuseReport) -> Option<Blame> {
    use MissReason::{Diverged, NoCheckpoint, NoState, NotStored};
    reuse.miss_reason.filter(|it| matches!(it, NoState | Diverged | NoCheckpoint | NotStored))?;
    // Texts that are embedded are meant to differ.
    if run.intent.output.embedding {
        return None;
    }
    let prompt = &run.prompt;
    let sent = SentPrompt {
        tokens: &prompt.tokens,
        respell: prompt.respell,
        chat: prompt.chat.as_deref(),
        reused: reuse.reused_tokens,
    };
    let is_truncated = prompt.truncated.is_some_and(|left_out| left_out > 0);
    match find_change(run, sent, reuse) {
        // A truncated chat keeps all its messages, so a new cut looks like another rendering.
        None | Some(Change { part: Part::Template, .. }) if is_truncated => {
            Blame::truncation(sent, &run.ticket.service.model().vocabulary)
        }
        change => change.map(Blame::Change),
    }
}

fn find_change(run: &Run, sent: SentPrompt, reuse: ReuseReport) -> Option<Change> {
    let ticket = &run.ticket;
    let model = ticket.service.model();
    let compare = |state: &State| Change::between(state, sent, &model.vocabulary);
    let explains_most = |change: &Change| change.recomputed_tokens > reuse.computed_tokens / 2;
    let closest = run.resumption.candidates.first().and_then(|state| compare(state));
    if closest.as_ref().is_some_and(explains_most) {
        return closest;
    }
    // A change did not end the reuse if another state fitted well past it.
    let fitted = reuse.diverged_at.unwrap_or(reuse.reused_tokens);
    let ended_reuse = |change: &Change| closest.is_none() && change.at + CHANCE_TOKENS >= fitted;
    // The search goes by a prompt's start, so it misses a state that differs in its first words.
    let earlier = || {
        let store = ticket.store().ok()?;
        let length = sent.tokens.len() as u32;
        // The cost of reading them stays in proportion to what this request has computed.
        let lengths = 0..=length.min(4 * reuse.computed_tokens) * 4;
        let ids = ticket.service.recent.latest_states(&ticket.tenant, lengths, EARLIER_STATES);
        (ids.into_iter().filter_map(|id| store.peek(id)))
            .filter(|it| it.fingerprint == model.fingerprint && it.salt == run.intent.settings.salt)
            .filter_map(|state| compare(&state))
            .find(|change| explains_most(change) || ended_reuse(change))
    };
    earlier().or(closest)
}
