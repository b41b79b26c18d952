//! Every setting, defined once. Flags, help, variables, file keys and the report derive from here.

use std::path::PathBuf;
use std::sync::LazyLock;

use secrecy::SecretString;
use strum::{EnumString, IntoStaticStr, VariantNames};

pub use super::setting::{Setting, Source};
use super::value::{Gigabytes, Seconds, Value};
use super::{CacheType, HealthFailurePolicy, Host, SamplingDefaults, Trigger, UnstoredState};

pub const IGNORED: &str = "For Engram launch lines: passed to SGLang, else without effect";
/// These have neither a flag nor a file key.
pub const ENVIRONMENT: &str = "Environment only";

pub const PREFIX: &str = "SNAPSERVE_";
/// Two variables that are no settings: the file of settings, and the client commands' server.
pub const CONFIG_VARIABLE: &str = "SNAPSERVE_CONFIG";
pub const URL_VARIABLE: &str = "SNAPSERVE_URL";
/// For tests: the CPU computes, but its cache is laid out, saved and loaded as a GPU's is.
pub const SIMULATED_GPU_VARIABLE: &str = "SNAPSERVE_SIMULATED_GPU";
pub const DEFAULT_URL: &str = "http://127.0.0.1:30000";

const UNBOUNDED: i64 = u32::MAX as i64;

/// The settings before anything is asked for, for code that needs only their names and their help.
pub static TABLE: LazyLock<Settings> = LazyLock::new(|| Settings::defaults(&Host::default()));

pub fn with_flags() -> impl Iterator<Item = &'static Setting> {
    TABLE.all().filter(|setting| setting.has_flag())
}

#[derive(Clone, Copy, PartialEq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Worker {
    Builtin,
    Sglang,
}

#[derive(Clone, Copy, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum LogFormat {
    Text,
    Json,
}

impl Settings {
    pub(super) fn runs_sglang(&self) -> bool {
        self.worker.value == Worker::Sglang
    }

    /// Whether Dynamo's GPU memory service is on. Dynamo compares the variable's text exactly.
    pub(super) fn uses_gms(&self) -> bool {
        self.dyn_gms_use_v1.value.as_deref() == Some("true")
    }

    pub(super) fn has_store(&self) -> bool {
        self.enable_snapshot_persistence.value
    }
}

/// A row is `key: Type = default`, and then any field of `Setting` that differs from the usual.
macro_rules! settings {
    ($host:ident; $($group:expr => {$(
        $(#[doc = $doc:literal])* $key:ident: $type:ty = $default:expr $(, $field:ident: $is:expr)*;
    )*})*) => {
        #[derive(Clone)]
        pub struct Settings {
            $($($(#[doc = $doc])* pub $key: Setting<$type>,)*)*
        }

        impl Settings {
            pub(super) fn defaults($host: &Host) -> Self {
                Self {$($($key: Setting { $($field: $is,)* ..Setting {
                    key: stringify!($key),
                    help: concat!($($doc),*).trim(),
                    group: $group,
                    kind: <$type>::KIND.0,
                    value_name: <$type>::KIND.1,
                    bounds: (0, UNBOUNDED),
                    alias: None,
                    short: None,
                    foreign: &[],
                    per_pod: false,
                    source: Source::Default,
                    overruled: None,
                    value: $default,
                }},)*)*}
            }

            /// Every setting, in the table's order.
            pub fn all(&self) -> impl Iterator<Item = &Setting> {
                [$($(&self.$key as &Setting,)*)*].into_iter()
            }

            pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut Setting> {
                [$($(&mut self.$key as &mut Setting,)*)*].into_iter()
            }
        }
    };
}

settings! {
    host;
    "Model" => {
        /// A hub id, a folder of safetensors or a GGUF file (required)
        model_path: Option<PathBuf> = None, value_name: "MODEL",
            alias: Some("model"), short: Some('m');
        /// The model's name in replies [default: the model path]
        served_model_name: Option<String> = None, value_name: "NAME";
        /// A Jinja template to use instead of the model's own
        chat_template: Option<PathBuf> = None;
        /// The projector with which the model sees pictures [default: the one that comes with it]
        mmproj: Option<PathBuf> = None;
        /// Serve the model without its projector
        no_mmproj: bool = false;
        /// Read control tokens that a chat's messages spell as tokens, not as text
        trust_special_tokens: bool = false;
        /// Whose sampling a request gets where it names none
        sampling_defaults: SamplingDefaults = SamplingDefaults::Model;
        /// Where converted models are kept [default: ~/.cache/snapserve]
        model_cache_dir: Option<PathBuf> = None, value_name: "DIR";
    }
    "Server" => {
        /// The address to listen on
        host: String = "127.0.0.1".into(), value_name: "ADDRESS", per_pod: true;
        /// The port to listen on; 0 picks a free one
        port: u16 = 30000, bounds: (0, 65535), per_pod: true;
        /// Requests that may wait for a slot before the next gets 429
        max_queued_requests: usize = 64, bounds: (0, 1_000_000);
        /// How long running requests may take to finish after SIGTERM
        drain_seconds: Seconds = Seconds(30.0);
        /// Seconds without progress after which a worker that has work is restarted
        watchdog_timeout: u64 = 300, bounds: (1, UNBOUNDED);
        /// Let a save without a known request take the latest anonymous one, and a lone new
        /// message continue its conversation
        single_user: bool = false;
    }
    "Engine" => {
        /// Tokens a conversation [default: the model's trained length, as far as memory holds it]
        context_length: Option<u32> = None, bounds: (16, 1 << 24), short: Some('c');
        /// The memory to keep within, the RAM tier's included [default: the machine's, or the cgroup's limit]
        max_memory_gb: Option<Gigabytes> = None;
        /// Resident slots: the requests that run at once
        max_running_requests: u32 = 4, bounds: (1, 256);
        /// Compute threads [default: the physical cores that this process may use]
        threads: u32 = host.cores, bounds: (1, 512), source: Source::Host;
        /// Layers to put on a GPU; 0 is none, and -1 all that fit [default: all that fit a discrete GPU]
        gpu_layers: Option<i32> = None, bounds: (-1, 65535);
        /// The attention cache's number format, which is part of a state's fingerprint
        kv_cache_dtype: CacheType = CacheType::F16;
        /// Guess replies ahead where the server is batch-invariant, which changes only their speed
        speculation: bool = true;
    }
    "Access" => {
        /// The key for ordinary routes, and for admin routes if they have none
        api_key: Option<SecretString> = None;
        /// Read the API key from a file
        api_key_file: Option<PathBuf> = None;
        /// The key for the snapshot, cache, pause and memory routes
        admin_api_key: Option<SecretString> = None;
        /// Read the admin key from a file
        admin_api_key_file: Option<PathBuf> = None;
        /// A TOML file with a key, and perhaps a disk quota, for each tenant
        tenant_keys: Option<PathBuf> = None;
        /// A name, besides localhost and addresses, under which calls without a key are answered;
        /// repeat it, or use commas
        allowed_host: Option<Vec<String>> = None, value_name: "NAME";
        /// A web origin whose pages may call the server; repeat it, or use commas
        cors_origin: Option<Vec<String>> = None, value_name: "ORIGIN";
    }
    "Conversation snapshots" => {
        /// Keep conversations' state after their requests end
        enable_snapshot_persistence: bool = true;
        /// The store's folder [default: ~/.local/share/snapserve/snapshots]
        snapshot_dir: Option<PathBuf> = None, value_name: "DIR", per_pod: true;
        /// The store's disk budget
        max_disk_gb: Gigabytes = Gigabytes(20.0);
        /// An s3://bucket/prefix shared by replicas, set up by the usual AWS_* variables
        snapshot_remote: Option<String> = None, value_name: "URL", per_pod: true;
        /// Encrypt what is stored with the key in this file
        encryption_key_file: Option<PathBuf> = None;
        /// Which turns are listed without a save
        snapshot_trigger_policy: Trigger = Trigger::EveryTurn;
        /// The N of every_n_turns
        snapshot_every_n_turns: u32 = 5, bounds: (1, UNBOUNDED);
        /// The least time between a conversation's automatic snapshots
        snapshot_min_interval_seconds: Seconds = Seconds(0.0);
        /// Automatic snapshots listed for each conversation
        snapshot_retention_count: usize = 10, bounds: (1, UNBOUNDED);
        /// Idle time after which computed state that is not saved goes
        conversation_cold_retention: Seconds = Seconds(604800.0);
        /// Idle time after which a stored response, or a conversation with no save, is deleted [default: for ever]
        conversation_retention: Option<Seconds> = None;
        /// How long a save lives unless it gives ttl_seconds [default: for ever]
        snapshot_ttl_seconds: Option<Seconds> = None;
        /// Where the state of a `store: false` request is cached, if it names a session
        unstored_state: UnstoredState = UnstoredState::Ram;
        /// The computing time that a crash may cost a conversation on a recurrent or hybrid model
        max_replay_seconds: Seconds = Seconds(2.0);
        /// Recompute an incompatible or damaged state unless a request says not to
        rebuild_stale_state: bool = false;
        /// Check every Nth state for pieces that are all zeros; 0 checks none
        snapshot_health_check_interval: u64 = 0;
        /// What happens to a state that fails that check
        snapshot_health_failure_policy: HealthFailurePolicy = HealthFailurePolicy::LogAndContinue;
    }
    "RAM tier" => {
        /// Keep recently used state in RAM
        enable_memory_tiers: bool = true;
        /// The tier's budget [default: a quarter of this process's memory, up to 10]
        max_warm_memory_gb: Gigabytes = host.ram_budget(), source: Source::Host;
        /// Conversations kept in RAM
        max_warm_conversations: usize = 100;
        /// Idle time after which a conversation leaves RAM
        conversation_warm_timeout: Seconds = Seconds(1800.0);
        /// The time between sweeps for idle and expired state
        tier_cleanup_interval: Seconds = Seconds(60.0);
        /// Load the latest conversations into RAM at start
        snapshot_auto_restore: bool = true;
    }
    "Pod snapshots and forward-pass metrics" => {
        /// Lay memory out so that /release_memory_occupation can give it back
        enable_memory_saver: bool = false;
        /// Publish a record of every forward pass over ZeroMQ
        enable_forward_pass_metrics: bool = false;
        /// Publish those records, and write them as JSON lines too
        fpm_trace: bool = false, foreign: &["DYN_FPM_TRACE"];
    }
    "Worker" => {
        /// What runs the model
        worker: Worker = Worker::Builtin;
        /// What starts SGLang or Engram [default: python3 -m sglang.launch_server]
        worker_command: Option<String> = None, value_name: "COMMAND";
        /// SGLang's own arguments, quoted as for a shell; or write them last, after --
        worker_args: Option<String> = None, value_name: "ARGUMENTS";
    }
    IGNORED => {
        trust_remote_code: Option<bool> = None;
        mem_fraction_static: Option<String> = None;
        mamba_scheduler_strategy: Option<String> = None;
        disable_radix_cache: Option<bool> = None;
        disable_cuda_graph: Option<bool> = None;
        disable_piecewise_cuda_graph: Option<bool> = None;
        conversation_active_timeout: Option<String> = None;
        snapshot_keep_named_branches: Option<bool> = None;
        enable_cross_session_refs: Option<bool> = None;
        enable_tier_background_cleanup: Option<bool> = None;
        enable_agent_tools: Option<bool> = None;
        agent_tool_timeout: Option<String> = None;
        agent_max_iterations: Option<String> = None;
        agent_max_tool_calls_per_iteration: Option<String> = None;
    }
    ENVIRONMENT => {
        /// The snapshot agent's control directory, which turns snapshot mode on
        snapshot_control_dir: Option<PathBuf> = None,
            value_name: "DIR", foreign: &["SNAPSHOT_CONTROL_DIR", "DYN_SNAPSHOT_CONTROL_DIR"];
        /// The exact text "true" turns the memory saver on
        dyn_gms_use_v1: Option<String> = None, value_name: "TEXT";
        /// The forward-pass publisher's port; setting it turns the publisher on
        dyn_forwardpass_metric_port: Option<u16> = Some(20380), bounds: (0, 65535);
        /// The folder for forward-pass traces
        dyn_fpm_output_path: PathBuf = "/tmp/dynamo-fpm".into(), value_name: "DIR";
        /// The model hub
        hf_endpoint: String = "https://huggingface.co".into(), value_name: "URL";
        /// The hub clients' folder [default: ~/.cache/huggingface]
        hf_home: Option<PathBuf> = None, value_name: "DIR";
        /// Where downloads go [default: $HF_HOME/hub]
        hf_hub_cache: Option<PathBuf> = None,
            value_name: "DIR", foreign: &["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"];
        /// Use only what is downloaded already
        hf_hub_offline: bool = false, foreign: &["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
        /// A token for gated and private models
        hf_token: Option<SecretString> = None, foreign: &["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];
        /// A file that holds that token [default: $HF_HOME/token]
        hf_token_path: Option<PathBuf> = None;
        /// The format of the log on stderr; RUST_LOG filters it
        log_format: LogFormat = LogFormat::Text, foreign: &["SNAPSERVE_LOG_FORMAT"];
        /// Shown in /server_info
        pod_name: Option<String> = None, value_name: "NAME", per_pod: true;
        /// Shown in /server_info
        pod_namespace: Option<String> = None, value_name: "NAME", per_pod: true;
        /// Shown in /server_info
        pod_uid: Option<String> = None, value_name: "ID", per_pod: true;
        /// Shown in /server_info
        container_name: Option<String> = None, value_name: "NAME", per_pod: true;
    }
}
