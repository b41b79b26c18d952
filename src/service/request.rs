//! What a caller may ask the service to generate. Values are in range by the time they are here.

use std::sync::Arc;

use super::reply_memory::ReplyMemory;
use crate::domain::{
    Chat, Choice, ConversationId, Digest, Error, ErrorKind, KeyId, RequestId, Sampling, Selector,
    SessionId, StateId, Tenant, Token,
};
use crate::prompt::{OutputFormat, ToolChoice};

#[derive(Clone, Debug)]
pub struct GenerateRequest {
    pub tenant: Tenant,
    /// Minted if absent.
    pub rid: Option<RequestId>,
    pub input: Input,
    pub output: Output,
    pub turn: TurnOptions,
    pub caching: Caching,
    pub key: Option<IdempotencyKey>,
}

#[derive(Clone, Copy, Debug)]
pub struct IdempotencyKey {
    pub key: KeyId,
    /// The hash of the request that it came with.
    pub request: Digest,
}

#[derive(Clone, Debug)]
pub enum Input {
    Chat(Chat),
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Clone, Debug, Default)]
pub struct Output {
    /// Give the prompt's embedding instead of generating.
    pub embedding: bool,
    /// Absent: until the model stops or the context is full.
    pub max_tokens: Option<u32>,
    pub sampling: SamplingOverrides,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(Token, f32)>,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<Token>,
    pub ignore_eos: bool,
    /// Report log-probabilities, with this many alternatives a token.
    pub logprobs: Option<u32>,
    pub format: OutputFormat,
    pub tool_choice: ToolChoice,
    /// The reply has no second tool call.
    pub one_call: bool,
    /// Further replies to the same prompt, which are no part of any conversation.
    pub other_choices: u32,
    /// Leave out a chat's oldest turns if it does not fit the context.
    pub truncate: bool,
    /// If the chat ends with an assistant's message that has no calls, go on from its text.
    pub continues_reply: bool,
    /// A text that the reply is expected to resemble.
    pub prediction: Option<Arc<str>>,
    /// Where the reply's memory is counted, with that of the call's other replies.
    pub memory: ReplyMemory,
}

/// Absent settings are the snapshot's on a restore, and the defaults otherwise.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingOverrides {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl SamplingOverrides {
    pub fn over(self, base: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_p: self.top_p.unwrap_or(base.top_p),
            top_k: self.top_k.unwrap_or(base.top_k),
            min_p: self.min_p.unwrap_or(base.min_p),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(base.repetition_penalty),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct TurnOptions {
    pub conversation: Option<ConversationId>,
    /// Where the turn is listed as a snapshot.
    pub selector: Option<Selector>,
    /// The state that an append follows, if not the head or the branch of `selector`. A whole
    /// history tries it first for reuse.
    pub follows: Choice,
    /// Absent: `Full`, unless a staged restore or `--single-user` calls for a guess.
    pub history: Option<History>,
    pub if_state: Option<StateId>,
    /// The caller's key may read stored conversations by name, which an unstaged append does.
    pub may_read_stored: bool,
    pub rebuild: Option<bool>,
    /// Set by the Responses API, whose id is then always minted here.
    pub response: Option<ResponseOptions>,
}

#[derive(Clone, Debug, Default)]
pub struct ResponseOptions {
    /// The input follows this stored response.
    pub previous: Option<RequestId>,
    /// This response's system prompt. It does not carry over to the next.
    pub instructions: Option<String>,
    /// The conversation was named by OpenAI's field, so it may be one that has no turn yet.
    pub opens_conversation: bool,
    /// The settings to store with it, as JSON.
    pub echo: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, serde::Serialize, serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
pub enum History {
    Full,
    Append,
}

#[derive(Clone, Debug, Default)]
pub struct Caching {
    pub salt: Option<String>,
    pub reuse: ReusePolicy,
    /// `store: false`.
    pub store_nothing: bool,
    pub session: Option<SessionId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReusePolicy {
    #[default]
    Auto,
    Off,
    Require,
}

/// The refusal of any request that needs the store, when there is none.
pub fn no_store() -> Error {
    ErrorKind::Unsupported.because("nothing is stored; launch with --enable-snapshot-persistence")
}
