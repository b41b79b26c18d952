//! What the server needs of a worker. The built-in worker and SGLang implement it.

use async_trait::async_trait;

use super::admission::Admission;
use super::phase::{MemoryTag, PauseMode, Tags};
use crate::domain::{Error, Result, Token};
use crate::telemetry::{Gauges, Metrics};

pub const SAMPLE_PROMPT: &str = "Once upon a time";
pub const SAMPLE_TOKENS: u32 = 8;

#[async_trait]
pub trait Backend: Send + Sync + 'static {
    fn facts(&self) -> WorkerFacts;
    /// Resolves when the present process is gone.
    async fn died(&self) -> Error;
    /// Starts a new process, with nothing paused or released.
    async fn restart(&self) -> anyhow::Result<()>;
    async fn set_paused(&self, mode: Option<PauseMode>) -> Result<()>;
    /// Called only while no request runs.
    async fn set_released(&self, from: &Tags, to: &Tags) -> Result<()>;
    /// Drops the states that the worker holds.
    async fn flush_cache(&self) -> Result<()>;
    /// Generates a few tokens from a fixed prompt, and stores nothing.
    async fn sample(&self, greedy: bool) -> Result<Vec<Token>>;
    /// Succeeds once a token has been generated just now. It never waits in the queue.
    async fn health_generate(&self, admission: &Admission) -> Result<()>;
    /// `gauges` counts every request in flight as running.
    async fn metrics_text(&self, metrics: &Metrics, gauges: Gauges) -> String;
    async fn stop(&self);
}

/// How much of a conversation can be kept with a worker, and what stops SGLang's plug-in from more.
#[derive(Clone, Debug)]
pub enum Keeps {
    State,
    Messages(String),
    Nothing(String),
}

#[derive(Clone, Debug)]
pub struct WorkerFacts {
    pub pid: Option<u32>,
    pub served_name: String,
    pub context_length: u32,
    pub cpu_features: Vec<String>,
    pub keeps: Keeps,
    pub batch_variance: Option<String>,
    pub speculates: bool,
    /// Where the built-in worker runs the model, in words.
    pub device: Option<String>,
    /// Chats may have pictures.
    pub sees: bool,
    pub memory_saver: bool,
    pub forward_pass_metrics: bool,
    /// What to release before a pod's capture.
    pub capture_tags: &'static [MemoryTag],
}
