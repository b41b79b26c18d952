//! The resolved configuration: the only form of configuration that the rest of the program can read.

use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantNames};

/// Fixed for the life of the process, and shared by every clone of a pod.
#[derive(Clone, Debug)]
pub struct Config {
    pub model: ModelConfig,
    pub engine: EngineConfig,
    /// Absent: all that fit, if there is a discrete GPU.
    pub gpu_layers: Option<i32>,
    /// Absent when the built-in worker runs the model.
    pub sglang: Option<SglangConfig>,
    pub service: ServiceConfig,
    pub http: HttpConfig,
    /// The agent's control directory. Its presence is snapshot mode.
    pub control_dir: Option<PathBuf>,
    pub forward_pass_metrics: Option<ForwardPassConfig>,
    pub drain: Duration,
    pub watchdog: Duration,
}

/// What may differ between clones of a pod, and so is bound after a restore.
#[derive(Clone, Debug)]
pub struct Site {
    pub host: String,
    /// Zero asks the system for a free port.
    pub port: u16,
    /// Absent when snapshot persistence is off.
    pub store: Option<StoreConfig>,
    pub keys: KeySources,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProjectorChoice {
    /// The one that comes with the model, if any does.
    Find,
    File(PathBuf),
    Without,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// A hub id, a folder of safetensors or a GGUF file.
    pub path: String,
    pub served_name: String,
    /// A Jinja file to use instead of the model's own template.
    pub chat_template: Option<PathBuf>,
    pub projector: ProjectorChoice,
    pub trust_special_tokens: bool,
    pub sampling_defaults: SamplingDefaults,
    /// Holds converted models and remembered digests.
    pub cache_dir: PathBuf,
    pub hub: HubConfig,
}

/// Whose sampling a request gets where it names none.
#[derive(Clone, Copy, Debug, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum SamplingDefaults {
    Model,
    Openai,
}

#[derive(Clone, Debug)]
pub struct HubConfig {
    pub endpoint: String,
    pub token: Option<SecretString>,
    /// Where `read_token` looks when there is no `token`. It need not exist.
    pub token_file: Option<PathBuf>,
    /// The hub clients' shared cache: the folder that holds `models--*`.
    pub cache_dir: PathBuf,
    pub offline: bool,
}

/// All that the worker is told about how to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EngineConfig {
    /// Tokens a conversation. Absent: the model's trained length, as far as `memory_bytes` hold it.
    pub context_length: Option<u32>,
    /// The memory that the RAM tier leaves, if that is known.
    pub memory_bytes: Option<u64>,
    pub slots: u32,
    pub threads: u32,
    /// Absent on the CPU, and until the server has looked for a GPU.
    pub offload: Option<Offload>,
    pub cache_type: CacheType,
    pub memory_saver: bool,
    pub forward_pass_metrics: bool,
    /// Guess replies ahead, if that changes no bit.
    pub speculation: bool,
}

impl EngineConfig {
    pub fn uses_gpu(&self) -> bool {
        self.offload.as_ref().is_some_and(|offload| !offload.gpus.is_empty())
    }
}

/// How a model is shared out between GPUs and the CPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offload {
    pub gpus: Vec<Gpu>,
    /// The last ones, the output included, or -1 for all.
    pub layers: i32,
    /// Patterns of weights that do not lie with their layer, each with its GPU or else on the CPU.
    pub moved: Vec<(String, Option<usize>)>,
    /// What the devices' memory holds for each slot.
    pub longest_context: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// The engine's, such as `Vulkan0`.
    pub name: String,
    pub description: String,
    /// Of the layers. If all shares are zero, the engine goes by free memory.
    pub share: f32,
}

/// What is asked of SGLang, beside the model and the two switches of `EngineConfig`.
#[derive(Clone, Debug)]
pub struct SglangConfig {
    pub command: Vec<String>,
    pub arguments: Vec<String>,
    /// The options of its config file.
    pub file: serde_json::Map<String, serde_json::Value>,
    /// Dynamo's GPU memory service holds the weights.
    pub gms: bool,
    pub has_store: bool,
    pub has_tenants: bool,
    /// The settings of our store that somebody chose, as they were spelled.
    pub store_settings: Vec<String>,
    /// The same for those that have no effect with any SGLang.
    pub unused_settings: Vec<String>,
    /// What stops the launch if the worker turns out to hold no conversations of ours.
    pub problems_without_store: Vec<String>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub enum CacheType {
    F16,
    F32,
    Q8_0,
}

impl CacheType {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug)]
pub struct ServiceConfig {
    /// Requests that may wait for a slot before the next gets 429.
    pub max_queued: usize,
    pub single_user: bool,
    pub default_ttl: Option<Duration>,
    /// What computing a conversation again may take after a crash.
    pub max_replay: Duration,
    pub rebuild_stale_state: bool,
    /// Check every Nth captured state. Zero checks none.
    pub health_check_interval: u64,
    pub health_failure: HealthFailurePolicy,
    pub unstored_state: UnstoredState,
}

/// Where the state of a request is cached that has both `store: false` and a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum UnstoredState {
    Ram,
    Disk,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum HealthFailurePolicy {
    LogAndContinue,
    SkipSnapshot,
}

#[derive(Clone, Debug)]
pub struct HttpConfig {
    pub allowed_hosts: Vec<String>,
    pub cors_origins: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct StoreConfig {
    pub dir: PathBuf,
    pub max_disk_bytes: u64,
    /// Zero when the RAM tier is off.
    pub max_ram_bytes: u64,
    pub max_warm_conversations: usize,
    /// Idle time after which state leaves RAM.
    pub warm_timeout: Duration,
    /// Idle time after which automatic and cached states go.
    pub cold_retention: Duration,
    pub conversation_retention: Option<Duration>,
    pub cleanup_interval: Duration,
    /// Load the latest conversations into RAM at start.
    pub warm_at_start: bool,
    pub trigger: Trigger,
    pub min_interval: Duration,
    /// Automatic turns kept for each conversation.
    pub retention_count: usize,
    /// `s3://bucket/prefix`.
    pub remote: Option<String>,
    pub encryption_key_file: Option<PathBuf>,
}

/// Which finished turns are listed without a save.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Trigger {
    EveryTurn,
    EveryNTurns(u32),
    OnToolCall,
    ManualOnly,
}

/// Where the keys are. Files are read when the site is bound, so no pod image holds them.
#[derive(Clone, Debug, Default)]
pub struct KeySources {
    pub api: Option<KeySource>,
    pub admin: Option<KeySource>,
    pub tenants_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub enum KeySource {
    Inline(SecretString),
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub struct ForwardPassConfig {
    /// The HTTP server's, so that the publisher is no more exposed than it is.
    pub host: String,
    pub port: u16,
    /// The folder where the records also go, as JSON lines.
    pub trace_path: Option<PathBuf>,
}
