//! The texts that a reply may resemble, from which the worker drafts: its caller's prediction, and
//! what was answered to the same or a similar prompt. A stored reply comes only from a state that the
//! request could start from, so never from another tenant or another salt.

use std::sync::Arc;

use super::plan::Intent;
use super::run::Run;
use crate::domain::{Result, State, Token, Transcript};
use crate::service::builtin::Worker;
use crate::service::reuse::{Base, Search, shared_length};
use crate::service::{ModelInfo, blocking};
use crate::store::PinnedState;

/// A text comes with this many tokens before it, by which the drafter sees how well it fits.
const LEAD_IN: usize = 16;
const MOST_REPLIES: usize = 4;

/// The tokens of the caller's prediction, as far as a reply could reach.
pub async fn predicted(model: &ModelInfo, worker: &Worker, intent: &Intent) -> Result<Vec<Token>> {
    let Some(text) = &intent.output.prediction else { return Ok(Vec::new()) };
    let mut tokens = model.tokenize(worker, text.to_string(), false).await?;
    tokens.truncate(model.context_length as usize);
    Ok(tokens)
}

/// The likeliest comes last.
pub async fn guesses(
    run: &Run,
    base: Base<PinnedState>,
    predicted: Vec<Token>,
) -> Result<Vec<Vec<Token>>> {
    let prompt = &run.prompt.tokens;
    let states = match base {
        Base::Named { state, .. } => beyond(run, state).await?,
        _ => run.resumption.candidates.clone(),
    };
    let mut guesses = Vec::new();
    for reply in states.iter().flat_map(|state| other_replies(&state.transcript, prompt)) {
        if guesses.len() < MOST_REPLIES && !guesses.contains(&reply) {
            guesses.push(reply);
        }
    }
    let mut guesses = Vec::from_iter(guesses.into_iter().rev().map(<[Token]>::to_vec));
    if !predicted.is_empty() {
        guesses.push([&prompt[prompt.len().saturating_sub(LEAD_IN)..], &predicted].concat());
    }
    Ok(guesses)
}

/// A request that names the turn that it follows has not searched for that turn's other children.
async fn beyond(run: &Run, named: PinnedState) -> Result<Vec<Arc<State>>> {
    let model = run.ticket.service.model().clone();
    let store = run.ticket.store().ok();
    let tokens = run.prompt.tokens.clone();
    let salt = run.intent.settings.salt;
    blocking(move || {
        let search = Search { model: &model, tokens: &tokens, respell: false, room: 0, salt };
        let found = search.automatic(Some(named), store.as_ref(), Vec::new());
        Ok(found.candidates.into_iter().map(|candidate| candidate.state).collect())
    })
    .await
}

/// Of the stored replies that the prompt does not begin with, the first and the last. The first
/// answered the same turn if the prompt ends there, and the last did if an older message was edited.
fn other_replies<'a>(
    stored: &'a Transcript,
    prompt: &[Token],
) -> impl Iterator<Item = &'a [Token]> {
    let common = shared_length(&stored.tokens, prompt) as u32;
    let others = &stored.replies[stored.replies.partition_point(|reply| reply.end <= common)..];
    others.first().into_iter().chain(others.last()).filter_map(|reply| {
        stored.tokens.get((reply.start as usize).saturating_sub(LEAD_IN)..reply.end as usize)
    })
}
