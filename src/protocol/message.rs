//! The server sends `Command`s, of which the first is a `Launch` call, and the worker `Event`s.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Layout;
use crate::config::EngineConfig;
use crate::domain::{Constraint, FinishReason, Result, Sampling, Token, TokenLogprob, Vocabulary};

/// Checkpoints that one job may ask for within its prompt.
pub const MAX_MARKS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub model: PathBuf,
    pub engine: EngineConfig,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ready {
    /// What the worker really runs with.
    pub engine: EngineConfig,
    pub context_length: u32,
    pub lane_bytes: usize,
    pub layout: Layout,
    pub vocabulary: Vocabulary,
    pub chat_template: Option<String>,
    pub bos: String,
    pub eos: String,
    pub cpu_features: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64);

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Call(CallId, Call),
    /// Finish a job where it stands, through the usual path.
    Abort(CallId),
    /// Put a running job's state in its lane, and hold the job until `Proceed`.
    Capture(CallId),
    Proceed(CallId),
    /// Stop or restart all evaluation. Jobs keep their place.
    Freeze(bool),
    /// Gives `Alive`, unless the worker is stuck.
    Ping,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Gives `Ready`.
    Launch(Box<Launch>),
    /// Gives `Tokens`.
    Tokenize { text: String, add_special: bool },
    /// Gives `Text`.
    Detokenize { tokens: Vec<Token>, skip_special: bool },
    /// Gives `Done`.
    Load(Start),
    /// Gives `Started`, any number of `Step` and `Captured`, then `Finished`.
    Run(Box<Job>),
    /// Gives `Done`. No job may be running.
    Keep(Memory),
}

/// What the worker holds in memory. Each level includes the one before.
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
    /// The slot holds their attention cache, and the lane starts with a checkpoint of this length.
    Checkpoint(usize),
    /// The lane starts with a whole blob of this length.
    Lane(usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub start: Start,
    /// The whole prompt, of which `start.at` tokens are evaluated already. At least one is not.
    pub tokens: Vec<Token>,
    /// Ascending positions, inside the unevaluated part, at which to take a checkpoint.
    pub marks: Vec<u32>,
    pub goal: Goal,
    /// Whether the final state is wanted.
    pub capture: bool,
}

impl Job {
    /// What its reply must keep to, if it has a reply.
    pub fn constraint(&self) -> Option<&Constraint> {
        match &self.goal {
            Goal::Generate(Decoding { max_tokens: 1.., constraint, .. }) => constraint.as_ref(),
            Goal::Generate(_) | Goal::Embed => None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Goal {
    Generate(Decoding),
    Embed,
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
    pub constraint: Option<Constraint>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// An error is its call's last reply.
    Reply(CallId, Result<Reply>),
    /// Sent only with forward-pass metrics on.
    Pass(Pass),
    Alive,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Ready(Box<Ready>),
    Tokens(Vec<Token>),
    Text(String),
    Done,
    Started,
    Step(Step),
    Captured(Progress),
    Finished(Box<Finish>),
}

impl Reply {
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Started | Self::Step(_) | Self::Captured(_))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub token: Token,
    pub logprob: Option<TokenLogprob>,
    /// The text that this token made final.
    pub text: String,
}

/// How far a job has come, and where its state lies in the lane.
#[derive(Debug, Serialize, Deserialize)]
pub struct Progress {
    /// The prompt and the reply as history has them: a stop string is cut out.
    pub tokens: Vec<Token>,
    pub evaluated: u32,
    /// The length of the whole blob at the start of the lane, if one was taken.
    pub blob: Option<usize>,
    pub marks: Vec<(u32, Range<usize>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finish {
    pub reason: FinishReason,
    /// Text that was held back to the end.
    pub text: String,
    pub embedding: Option<Vec<f32>>,
    /// Prompt tokens that the slot held at the start.
    pub reused: u32,
    /// Prompt tokens that went through the engine.
    pub computed: u32,
    pub progress: Progress,
}

/// One forward pass: the jobs in it, and those that had a slot but waited.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pass {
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
