//! What a generation gives back. A `Recording` is stored by the names of its fields, so these may
//! only gain fields that have a default.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::request::History;
use crate::domain::{
    ConversationId, DraftCounts, Error, ErrorKind, FinishReason, Message, RequestId, Result,
    StateId, Tier, Timestamp, Token, TokenLogprob,
};
use crate::prompt::Fragment;

/// A request in progress. Dropping it stops the work, unless the request has a key.
pub struct Generation {
    pub rid: RequestId,
    pub created: Timestamp,
    pub prompt: PromptSize,
    pub(super) events: Events,
}

pub(super) enum Events {
    /// It has no slot yet, and may still be refused.
    Waiting(oneshot::Receiver<Result<Generation>>),
    Running(mpsc::UnboundedReceiver<Result<Event>>),
}

/// A prompt's tokens, and how many of them are reused. Both are final by the first event.
#[derive(Clone, Default)]
pub struct PromptSize(Arc<Mutex<(u32, u32)>>);

impl PromptSize {
    pub fn get(&self) -> (u32, u32) {
        *self.0.lock()
    }

    pub(super) fn set(&self, tokens: u32, reused: u32) {
        *self.0.lock() = (tokens, reused);
    }
}

impl Generation {
    /// Nothing follows `Done` or an error. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            match &mut self.events {
                Events::Waiting(started) => {
                    *self = started.await.map_err(|_| Error::internal())??
                }
                Events::Running(events) => {
                    return events.recv().await.ok_or_else(Error::internal)?;
                }
            }
        }
    }

    pub async fn completion(mut self) -> Result<Completion> {
        loop {
            if let Event::Done(completion) = self.next().await? {
                return Ok(*completion);
            }
        }
    }
}

/// A finished generation, which can be played again.
#[derive(Serialize, Deserialize)]
pub(super) struct Recording {
    pub deltas: Vec<Delta>,
    pub completion: Completion,
}

impl Recording {
    pub fn encode(&self) -> Vec<u8> {
        rmp_serde::to_vec_named(self).expect("a reply is plain data")
    }

    /// As a stored response's document, after the settings that it repeats.
    pub fn encode_with(&self, echo: &str) -> Vec<u8> {
        rmp_serde::to_vec_named(&(echo, self)).expect("a reply is plain data")
    }

    pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
        rmp_serde::from_slice(bytes)
            .map_err(|_| ErrorKind::Corrupt.because("the stored reply cannot be read"))
    }

    pub fn play(self) -> Generation {
        let Completion { ref rid, created, prompt_tokens, reuse, .. } = self.completion;
        let prompt = PromptSize::default();
        prompt.set(prompt_tokens, reuse.reused_tokens);
        let (rid, (sender, events)) = (rid.clone(), mpsc::unbounded_channel());
        let all =
            self.deltas.into_iter().map(Event::Delta).chain([Event::Done(self.completion.into())]);
        all.for_each(|event| drop(sender.send(Ok(event))));
        Generation { rid, created, prompt, events: Events::Running(events) }
    }
}

pub enum Event {
    Delta(Delta),
    /// The state can be saved from this instant.
    Done(Box<Completion>),
}

/// One step of a reply. Text that may yet become a stop string or a character comes later.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delta {
    pub choice: u32,
    pub token: Option<Token>,
    pub logprob: Option<TokenLogprob>,
    /// Only `Content`, unless the input was a chat.
    pub fragments: Vec<Fragment>,
}

/// The whole reply, whether or not its deltas were read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Completion {
    pub rid: RequestId,
    pub created: Timestamp,
    pub prompt_tokens: u32,
    /// Every sampled token, a stop token included.
    pub output_ids: Vec<Token>,
    pub logprobs: Vec<TokenLogprob>,
    /// The reply as the model wrote it.
    pub text: String,
    /// The same, with a chat's reasoning and tool calls set apart.
    pub message: Message,
    pub embedding: Option<Vec<f32>>,
    pub finish: FinishReason,
    pub reuse: ReuseReport,
    /// Absent in a reply that was stored without them.
    #[serde(default)]
    pub timings: Option<Timings>,
    /// Present when the request became a conversation's turn.
    pub turn: Option<TurnReport>,
    /// How many messages the prompt left out, if it was allowed to.
    pub truncated: Option<u32>,
    /// The choices after this one.
    pub others: Vec<Completion>,
}

impl Completion {
    pub fn choices(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.others)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TurnReport {
    pub conversation: ConversationId,
    pub state_id: StateId,
    pub turn_number: u32,
}

/// Where a request's time went, from its arrival to its last token.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timings {
    /// Until its state was in a slot: queueing, tokenising and restoring.
    pub wait: Duration,
    /// From then until the first token.
    pub prefill: Duration,
    pub decode: Duration,
    /// What its reused tokens would have taken to compute, if the server's speed is known.
    pub estimated_saved: Option<Duration>,
    #[serde(default)]
    pub drafts: DraftCounts,
    /// The pictures that went through the encoder.
    #[serde(default)]
    pub encoded_pictures: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReuseReport {
    /// Absent for a cold start.
    pub source: Option<Tier>,
    pub reused_tokens: u32,
    pub computed_tokens: u32,
    /// The first prompt token that differs from the closest stored state.
    pub diverged_at: Option<u32>,
    /// Why not more. Absent when a whole state was reused.
    pub miss_reason: Option<MissReason>,
    pub history: History,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
pub enum MissReason {
    /// Nothing stored starts as this prompt does.
    NoState,
    /// The prompt departs from the closest state, at `diverged_at`.
    Diverged,
    /// More tokens match, but this model cannot rewind and no checkpoint is nearer.
    NoCheckpoint,
    /// The conversation's state made way for others, or expired.
    Evicted,
    /// The conversation's state is another model's.
    Incompatible,
    /// The closest state failed its checksum.
    Damaged,
    /// The closest state is in a bucket that did not answer.
    Unreachable,
    /// The request has `store: false`, so those before it have left nothing.
    NotStored,
    /// `reuse: "off"`.
    Disabled,
    /// `rebuild: true` recomputed an incompatible or damaged state.
    Rebuilt,
}
