//! What a generation gives back.

use tokio::sync::mpsc;

use super::request::History;
use crate::domain::{
    ConversationId, Error, FinishReason, Message, RequestId, Result, StateId, Tier, Token,
    TokenLogprob,
};
use crate::prompt::Fragment;

/// A request that has a slot. Dropping it stops the work.
pub struct Generation {
    pub rid: RequestId,
    pub prompt_tokens: u32,
    pub(super) events: mpsc::UnboundedReceiver<Result<Event>>,
}

impl Generation {
    /// Nothing follows `Done` or an error.
    pub async fn next(&mut self) -> Result<Event> {
        self.events.recv().await.ok_or_else(Error::internal)?
    }

    pub async fn completion(mut self) -> Result<Completion> {
        loop {
            if let Event::Done(completion) = self.next().await? {
                return Ok(*completion);
            }
        }
    }
}

pub enum Event {
    Delta(Delta),
    /// The state can be saved from this instant.
    Done(Box<Completion>),
}

/// One step of a reply. Text that may yet become a stop string or a character comes later.
#[derive(Debug)]
pub struct Delta {
    pub token: Option<Token>,
    pub logprob: Option<TokenLogprob>,
    /// Only `Content`, unless the input was a chat.
    pub fragments: Vec<Fragment>,
}

/// The whole reply, whether or not its deltas were read.
#[derive(Clone, Debug)]
pub struct Completion {
    pub rid: RequestId,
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
    /// Present when the request became a conversation's turn.
    pub turn: Option<TurnReport>,
}

#[derive(Clone, Debug)]
pub struct TurnReport {
    pub conversation: ConversationId,
    pub state_id: StateId,
    pub turn_number: u32,
}

#[derive(Clone, Copy, Debug)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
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
    /// `reuse: "off"`.
    Disabled,
    /// `rebuild: true` recomputed an incompatible or damaged state.
    Rebuilt,
}
