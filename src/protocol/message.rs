//! The server sends `Command`s, of which the first is a `Launch` call, and the worker `Event`s.

use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::config::EngineConfig;
use crate::domain::{
    ChatTraits, Constraint, DraftCounts, FinishReason, Infill, Pooling, Result, Sampling, Stretch,
    Token, TokenLogprob, Vocabulary,
};
use crate::layout::{Footprint, Layout, Rows};
use crate::prompt::{Fragment, Reading};

/// The bounds of `Sizes::most_checkpoints`.
pub const CHECKPOINTS: RangeInclusive<usize> = 5..=32;
/// Beside those that it asks for, a job may take one at its end, and one to go back to.
pub const UNPLANNED_CHECKPOINTS: usize = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub model: PathBuf,
    pub projector: Option<PathBuf>,
    pub engine: EngineConfig,
    /// Takes the place of the model's own.
    pub chat_template: Option<String>,
    /// What an earlier worker measured, so that this one need not.
    pub batching: Option<Batching>,
}

impl Launch {
    pub fn projector_bytes(&self) -> std::io::Result<u64> {
        let file = self.projector.as_ref().map(std::fs::metadata).transpose()?;
        Ok(file.map_or(0, |file| file.len()))
    }
}

/// The one question to the process that looks for a GPU. It answers with an `Offload`, or with none.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fit {
    pub launch: Launch,
    pub layers: Option<i32>,
}

/// How a model's results depend on what else is in a pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batching {
    /// What lets the batch change a token's bits, if anything does.
    pub variance: Option<String>,
    /// Requests that share a pass get wrong results, so each has passes of its own.
    pub runs_alone: bool,
    /// Drafted tokens can be evaluated and taken back without changing a bit.
    pub takes_drafts: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ready {
    /// What the worker really runs with.
    pub engine: EngineConfig,
    pub sizes: Sizes,
    pub slots: Vec<SlotPlaces>,
    /// The room for each checkpoint in a lane.
    pub checkpoint_stride: usize,
    pub footprint: Footprint,
    pub layout: Layout,
    pub vocabulary: Vocabulary,
    pub chat_template: Option<String>,
    pub chat_traits: ChatTraits,
    pub infill: Option<Infill>,
    /// Where the model runs, in words.
    pub device: String,
    pub cpu_features: Vec<String>,
    pub batching: Batching,
    /// Whether replies are guessed ahead.
    pub speculates: bool,
    /// Which of LongRoPE's two sets of factors this context's length has chosen.
    pub rope_factors: Option<String>,
    /// If the launch has a projector: the bytes of a row that it encodes, or why it cannot be used.
    pub encoded_row_bytes: Option<Result<usize>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sizes {
    pub context_length: u32,
    /// How many one job may ask for. The larger they are, the fewer.
    pub most_checkpoints: usize,
    /// Within a long prompt they are at least this many tokens apart. The dearer, the further.
    pub checkpoint_step: u32,
    /// The bytes that all slots may take together.
    pub budget: u64,
    /// The bytes that all replies may take together, until their clients have them.
    pub reply_budget: u64,
}

/// Where a slot lies in the shared memory.
#[derive(Debug, Serialize, Deserialize)]
pub struct SlotPlaces {
    pub attention: Vec<Rows>,
    pub window: Vec<Rows>,
    pub lane: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64);

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Call(CallId, AnyCall),
    Signal(Signal),
    /// Gives `Alive`, unless the worker is stuck.
    Ping,
}

/// A command with no reply of its own.
#[derive(Debug, Serialize, Deserialize)]
pub enum Signal {
    /// Finish a job where it stands, through the usual path.
    Abort(CallId),
    /// Once a job has evaluated this many tokens, report its state and pause it until `Proceed`.
    Capture(CallId, u32),
    Proceed(CallId),
    /// Raise a job's `allowed`.
    Allow(CallId, u32),
    /// Take a job out of its slot, unless it is finishing or paused.
    Park(CallId),
    /// Go on with a parked job in this slot, to which its rows and its lane have been moved.
    Unpark(CallId, u32),
    /// Stop or restart all evaluation. Jobs stay in their slots.
    Freeze(bool),
    /// Empty an idle slot.
    Clear(u32),
    /// Drop what a `Guide` call built, unless a job has taken it.
    Forget(CallId),
    /// Answers `AtPicture` with the encoding of that picture's rows from there on.
    Show(CallId, ByteBuf),
    /// Stop an `Encode` call, which then fails, unless it is over.
    Abandon(CallId),
}

pub trait Call: Into<AnyCall> + 'static {
    type Reply: Send;
    fn pack(reply: Self::Reply) -> AnyReply;
    fn unpack(reply: AnyReply) -> Option<Self::Reply>;
}

macro_rules! calls {
    ($($call:ident -> $reply:ty,)+) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum AnyCall { $($call(Box<$call>)),+ }

        #[derive(Debug, Serialize, Deserialize)]
        pub enum AnyReply { $($call(Box<$reply>)),+ }

        $(impl From<$call> for AnyCall {
            fn from(call: $call) -> Self { Self::$call(call.into()) }
        }
        impl Call for $call {
            type Reply = $reply;
            fn pack(reply: $reply) -> AnyReply { AnyReply::$call(reply.into()) }
            fn unpack(reply: AnyReply) -> Option<$reply> {
                if let AnyReply::$call(reply) = reply { Some(*reply) } else { None }
            }
        })+
    };
}

// Every call, and its reply. A job has many replies, and the others have one.
calls! {
    Launch -> Ready,
    Tokenize -> Vec<Token>,
    Detokenize -> String,
    Arrange -> Vec<Stretch>,
    Encode -> ByteBuf,
    Guide -> (),
    Job -> JobEvent,
    Memory -> (),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tokenize {
    pub text: String,
    pub add_special: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Detokenize {
    pub tokens: Vec<Token>,
    pub skip_special: bool,
}

/// Asks what the projector makes of a picture of this size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrange {
    pub width: u32,
    pub height: u32,
}

/// Asks for a picture's encoding. The server sends one at a time.
#[derive(Debug, Serialize, Deserialize)]
pub struct Encode {
    pub file: ByteBuf,
}

/// Builds what a reply is held to and parsed with, for the job that names this call.
#[derive(Debug, Serialize, Deserialize)]
pub struct Guide {
    pub constraint: Option<Constraint>,
    /// A JSON list, if the engine's parser reads the reply.
    pub parsed_tools: Option<String>,
}

/// What the worker is to hold, sent while no job runs. Each level includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Memory {
    Nothing,
    Weights,
    Everything,
}

/// Brings a slot to the state after `at` tokens.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Start {
    pub slot: u32,
    pub at: u32,
    pub from: Origin,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Origin {
    /// The slot holds at least those tokens.
    Slot,
    /// The slot holds their attention cache. Their window has been written, and the lane starts with
    /// a checkpoint of this length.
    Checkpoint(usize),
    /// Their attention rows have been written too.
    Whole(usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub start: Start,
    /// The whole prompt, of which `start.at` tokens are evaluated already. At least one is not.
    pub tokens: Vec<Token>,
    /// Ascending positions, inside the unevaluated part, at which to take a checkpoint.
    pub checkpoints: Vec<u32>,
    pub goal: Goal,
    /// The tokens that the slot has memory for. The job waits there.
    pub allowed: u32,
    /// Whether the final state is wanted.
    pub capture: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Goal {
    /// Sample at least one token.
    Generate(Box<Decoding>),
    Ingest,
    /// Unless it is of the last token, the job starts from the first.
    Embed(Pooling),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Decoding {
    pub max_tokens: u32,
    pub sampling: Sampling,
    pub seed: u64,
    pub logit_bias: Vec<(Token, f32)>,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<Token>,
    pub ignore_eos: bool,
    pub logprobs: Option<u32>,
    pub reading: Reading,
    /// A `Guide` call that has been answered.
    pub guide: Option<CallId>,
    /// Texts that the reply may resemble, the likeliest last. They change only its speed.
    pub guesses: Vec<Vec<Token>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// An error is its call's last reply.
    Reply(CallId, Result<AnyReply>),
    /// Sent only with forward-pass metrics on.
    ForwardPass(ForwardPass),
    Alive,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobEvent {
    Started,
    Sampled(Sampled),
    Captured(Progress),
    /// The windows of the checkpoints at these positions are about to be given back. The job is
    /// paused until `Proceed`.
    Sliding(Vec<u32>),
    /// The job has come to the picture token at this position, and waits for `Show`.
    AtPicture(u32),
    Parked(Parked),
    Finished(Box<Finish>),
}

/// What a job has left in its slot, and needs in the next.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parked {
    /// The rows of each attention plane.
    pub evaluated: u32,
    /// The rows of each plane of the window.
    pub window: Vec<Range<u32>>,
    /// The places of its checkpoints.
    pub lane: Vec<Range<usize>>,
}

impl AnyReply {
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Job(event) if !matches!(**event, JobEvent::Finished(_)))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sampled {
    pub token: Token,
    pub logprob: Option<TokenLogprob>,
    /// What this token made certain.
    pub fragments: Vec<Fragment>,
}

/// How far a job has come, and where its checkpoints lie in the lane.
#[derive(Debug, Serialize, Deserialize)]
pub struct Progress {
    /// The prompt and the reply as history has them: a stop string is cut out.
    pub tokens: Vec<Token>,
    pub evaluated: u32,
    /// The last is at `evaluated`, unless the model can rewind.
    pub checkpoints: Vec<(u32, Range<usize>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finish {
    pub reason: FinishReason,
    /// The whole reply as the model wrote it.
    pub text: String,
    /// What was held back to the end.
    pub fragments: Vec<Fragment>,
    pub embedding: Option<Vec<f32>>,
    /// Prompt tokens that the slot held at the start.
    pub reused: u32,
    /// Prompt tokens that went through the engine.
    pub computed: u32,
    /// From the start to the first token, and from there on.
    pub prefill: Duration,
    pub decode: Duration,
    pub drafts: DraftCounts,
    pub progress: Progress,
}

/// One forward pass: the jobs in it, and those that had a slot but waited.
#[derive(Debug, Serialize, Deserialize)]
pub struct ForwardPass {
    pub wall_time: Duration,
    pub jobs: Vec<Share>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Share {
    pub prompt_tokens: u32,
    /// Tokens evaluated before the pass.
    pub cached: u32,
    /// Tokens evaluated in it.
    pub computed: u32,
}
