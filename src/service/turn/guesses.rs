//! The texts that a reply may resemble, from which the worker drafts: its caller's prediction, and
//! what was answered to the same or a similar prompt. A stored reply comes only from a state that the
//! request could start from, so never from another tenant or another salt.

use std::sync::Arc;

use super::plan::Intent;
use super::prompt::Prompt;
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::{Result, State, Token, Transcript};
use crate::service::blocking;
use crate::service::builtin::Worker;
use crate::service::reuse::{Base, Search, shared_length};
use crate::store::PinnedState;

/// A text comes with this many tokens before it, by which the drafter sees how well it fits.
const LEAD_IN: usize = 16;
const MOST_REPLIES: usize = 4;

/// What is gathered before the request takes a slot.
pub struct Guesses {
    predicted: Vec<Token>,
    /// Present if the request names the turn that it follows, and so will not search for others.
    similar: Option<Vec<Arc<State>>>,
}

impl Guesses {
    pub async fn gather(
        ticket: &Ticket,
        worker: &Worker,
        prompt: &Prompt,
        base: &Base<PinnedState>,
        intent: &Intent,
    ) -> Result<Self> {
        let model = ticket.service.model().clone();
        let mut guesses = Self { predicted: Vec::new(), similar: None };
        if let Some(text) = &intent.output.prediction {
            guesses.predicted = model.tokenize(worker, text.to_string(), false).await?;
            guesses.predicted.truncate(model.context_length as usize);
        }
        if let Base::Named { state, .. } = base.clone() {
            let store = ticket.store().ok();
            let tokens = prompt.tokens.clone();
            let replies = prompt.replies.clone();
            let respell = prompt.respell;
            let salt = intent.settings.salt;
            let search = blocking(move || {
                let search = Search {
                    model: &model,
                    tokens: &tokens,
                    replies: &replies,
                    respell,
                    room: 0,
                    salt,
                };
                let found = search.automatic(Some(state), store.as_ref(), Vec::new());
                Ok(found.candidates.into_iter().map(|candidate| candidate.state).collect())
            });
            guesses.similar = Some(search.await?);
        }
        Ok(guesses)
    }

    /// The likeliest comes last.
    pub fn texts(self, run: &Run) -> Vec<Vec<Token>> {
        let prompt = &run.prompt.tokens;
        let states = self.similar.as_ref().unwrap_or(&run.resumption.candidates);
        let mut replies = Vec::new();
        for reply in states.iter().flat_map(|state| other_replies(&state.transcript, prompt)) {
            if replies.len() < MOST_REPLIES && !replies.contains(&reply) {
                replies.push(reply);
            }
        }
        let mut texts = Vec::from_iter(replies.into_iter().rev().map(<[Token]>::to_vec));
        if !self.predicted.is_empty() {
            texts.push([&prompt[prompt.len().saturating_sub(LEAD_IN)..], &self.predicted].concat());
        }
        texts
    }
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
