//! Every setting, defined once. Flags, help, variables, file keys and the report derive from here.

use super::value::Kind::{self, *};

/// One row of the table.
#[derive(Debug)]
pub struct Setting {
    name: &'static str,
    doc: &'static str,
    pub group: &'static str,
    pub kind: Kind,
    /// Absent when there is none, or when a pass derives it.
    pub default: Option<&'static str>,
    /// Another spelling of the flag.
    pub alias: Option<&'static str>,
    /// Other programs' variables that set it, the strongest first.
    foreign: &'static [&'static str],
    /// It may differ between the clones of a pod.
    pub per_pod: bool,
}

pub const IGNORED: &str = "For Engram launch lines: passed to SGLang, else without effect";
/// These have neither a flag nor a file key.
pub const ENVIRONMENT: &str = "Environment only";

pub const PREFIX: &str = "SNAPSERVE_";
/// Two variables that are no settings: the file of settings, and the client commands' server.
pub const CONFIG_VARIABLE: &str = "SNAPSERVE_CONFIG";
pub const URL_VARIABLE: &str = "SNAPSERVE_URL";

const UNBOUNDED: i64 = u32::MAX as i64;

impl Setting {
    /// Its name in a file and in the report.
    pub fn key(&self) -> String {
        self.name.to_lowercase()
    }

    /// Its flag, without the leading dashes.
    pub fn long(&self) -> String {
        self.key().replace('_', "-")
    }

    pub fn has_flag(&self) -> bool {
        self.group != ENVIRONMENT
    }

    /// The variables that set it, the strongest first.
    pub fn variables(&self) -> Vec<String> {
        let own = match self.foreign {
            _ if self.has_flag() => Some(format!("{PREFIX}{}", self.name)),
            [] => Some(self.name.to_owned()),
            _ => None,
        };
        own.into_iter().chain(self.foreign.iter().map(|&name| name.to_owned())).collect()
    }

    pub fn help(&self) -> &'static str {
        self.doc.trim()
    }

    const fn alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    const fn from(self, foreign: &'static [&'static str]) -> Self {
        Self { foreign, ..self }
    }

    const fn per_pod(self) -> Self {
        Self { per_pod: true, ..self }
    }

    const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }
}

pub fn with_flags() -> impl Iterator<Item = &'static Setting> {
    ALL.iter().copied().filter(|setting| setting.has_flag())
}

impl PartialEq for Setting {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

macro_rules! settings {
    ($($group:expr => {
        $($(#[doc = $doc:literal])* $name:ident: $kind:expr $(, $with:ident($($arg:expr)?))*;)*
    })*) => {
        $($(
            $(#[doc = $doc])*
            pub const $name: &Setting = &Setting {
                name: stringify!($name),
                doc: concat!($($doc),*),
                group: $group,
                kind: $kind,
                default: None,
                alias: None,
                foreign: &[],
                per_pod: false,
            }$(.$with($($arg)?))*;
        )*)*

        pub const ALL: &[&Setting] = &[$($($name,)*)*];
    };
}

settings! {
    "Model" => {
        /// A hub id, a folder of safetensors or a GGUF file (required)
        MODEL_PATH: Path("MODEL"), alias("model");
        /// The model's name in replies [default: the model path]
        SERVED_MODEL_NAME: Text("NAME");
        /// A Jinja template to use instead of the model's own
        CHAT_TEMPLATE: Path("FILE");
        /// Where converted models are kept [default: ~/.cache/snapserve]
        MODEL_CACHE_DIR: Path("DIR");
    }
    "Server" => {
        /// The address to listen on
        HOST: Text("ADDRESS"), or("127.0.0.1"), per_pod();
        /// The port to listen on; 0 picks a free one
        PORT: Integer(0, 65535), or("30000"), per_pod();
        /// Requests that may wait for a slot before the next gets 429
        MAX_QUEUED_REQUESTS: Integer(0, 1_000_000), or("64");
        /// How long running requests may take to finish after SIGTERM
        DRAIN_SECONDS: Seconds, or("30");
        /// Seconds without progress after which a worker that has work is restarted
        WATCHDOG_TIMEOUT: Integer(1, UNBOUNDED), or("300");
        /// Let a save without a known request take the latest anonymous one, and a lone new
        /// message continue its conversation
        SINGLE_USER: Switch, or("false");
    }
    "Engine" => {
        /// Tokens a conversation [default: the model's trained length, up to 8192]
        CONTEXT_LENGTH: Integer(16, 1 << 24);
        /// Resident slots: the requests that run at once
        MAX_RUNNING_REQUESTS: Integer(1, 256), or("4");
        /// Compute threads [default: the physical cores that this process may use]
        THREADS: Integer(1, 512);
        /// Layers to put on a GPU; -1 is all [default: all in a GPU build, else 0]
        GPU_LAYERS: Integer(-1, 65535);
        /// The attention cache's number format, which is part of a state's fingerprint
        KV_CACHE_DTYPE: Choice(&["f16", "f32", "q8_0"]), or("f16");
    }
    "Access" => {
        /// The key for ordinary routes, and for admin routes if they have none
        API_KEY: Secret;
        /// Read the API key from a file
        API_KEY_FILE: Path("FILE");
        /// The key for the snapshot, cache, pause and memory routes
        ADMIN_API_KEY: Secret;
        /// Read the admin key from a file
        ADMIN_API_KEY_FILE: Path("FILE");
        /// A TOML file with a key, and perhaps a disk quota, for each tenant
        TENANT_KEYS: Path("FILE");
        /// A web origin whose pages may call the server; repeat it, or use commas
        CORS_ORIGIN: List("ORIGIN");
    }
    "Conversation snapshots" => {
        /// Keep conversations' state after their requests end
        ENABLE_SNAPSHOT_PERSISTENCE: Switch, or("true");
        /// The store's folder [default: ~/.local/share/snapserve/snapshots]
        SNAPSHOT_DIR: Path("DIR"), per_pod();
        /// The store's disk budget
        MAX_DISK_GB: Gigabytes, or("20");
        /// An s3://bucket/prefix shared by replicas, set up by the usual AWS_* variables
        SNAPSHOT_REMOTE: Text("URL"), per_pod();
        /// Encrypt what is stored with the key in this file
        ENCRYPTION_KEY_FILE: Path("FILE");
        /// Which turns are listed without a save
        SNAPSHOT_TRIGGER_POLICY:
            Choice(&["every_turn", "every_n_turns", "on_tool_call", "manual_only"]),
            or("every_turn");
        /// The N of every_n_turns
        SNAPSHOT_EVERY_N_TURNS: Integer(1, UNBOUNDED), or("5");
        /// The least time between a conversation's automatic snapshots
        SNAPSHOT_MIN_INTERVAL_SECONDS: Seconds, or("0");
        /// Automatic turns kept for each conversation
        SNAPSHOT_RETENTION_COUNT: Integer(1, UNBOUNDED), or("10");
        /// Idle time after which automatic and cached states go
        CONVERSATION_COLD_RETENTION: Seconds, or("604800");
        /// How long a save lives unless it gives ttl_seconds [default: for ever]
        SNAPSHOT_TTL_SECONDS: Seconds;
        /// Recompute an incompatible or damaged state unless a request says not to
        REBUILD_STALE_STATE: Switch, or("false");
        /// Check every Nth state for NaN, infinity and all zeros; 0 checks none
        SNAPSHOT_HEALTH_CHECK_INTERVAL: Integer(0, UNBOUNDED), or("0");
        /// What happens to a state that fails that check
        SNAPSHOT_HEALTH_FAILURE_POLICY:
            Choice(&["log_and_continue", "skip_snapshot"]), or("log_and_continue");
    }
    "RAM tier" => {
        /// Keep recently used state in RAM
        ENABLE_MEMORY_TIERS: Switch, or("true");
        /// The tier's budget [default: a quarter of this process's memory, up to 10]
        MAX_WARM_MEMORY_GB: Gigabytes;
        /// Conversations kept in RAM
        MAX_WARM_CONVERSATIONS: Integer(0, UNBOUNDED), or("100");
        /// Idle time after which a conversation leaves RAM
        CONVERSATION_WARM_TIMEOUT: Seconds, or("1800");
        /// The time between sweeps for idle and expired state
        TIER_CLEANUP_INTERVAL: Seconds, or("60");
        /// Load the latest conversations into RAM at start
        SNAPSHOT_AUTO_RESTORE: Switch, or("true");
    }
    "Pod snapshots and forward-pass metrics" => {
        /// Lay memory out so that /release_memory_occupation can give it back
        ENABLE_MEMORY_SAVER: Switch, or("false");
        /// Publish a record of every forward pass over ZeroMQ
        ENABLE_FORWARD_PASS_METRICS: Switch, or("false");
        /// Publish those records, and write them as JSON lines too
        FPM_TRACE: Switch, or("false"), from(&["DYN_FPM_TRACE"]);
    }
    "Worker" => {
        /// What runs the model
        WORKER: Choice(&["builtin", "sglang"]), or("builtin");
        /// What starts SGLang or Engram [default: python3 -m sglang.launch_server]
        WORKER_COMMAND: Text("COMMAND");
        /// SGLang's own arguments, quoted as for a shell; or write them last, after --
        WORKER_ARGS: Text("ARGUMENTS");
    }
    IGNORED => {
        TRUST_REMOTE_CODE: Switch;
        MEM_FRACTION_STATIC: Text("VALUE");
        MAMBA_SCHEDULER_STRATEGY: Text("VALUE");
        DISABLE_RADIX_CACHE: Switch;
        DISABLE_CUDA_GRAPH: Switch;
        DISABLE_PIECEWISE_CUDA_GRAPH: Switch;
        CONVERSATION_ACTIVE_TIMEOUT: Text("VALUE");
        SNAPSHOT_KEEP_NAMED_BRANCHES: Switch;
        ENABLE_CROSS_SESSION_REFS: Switch;
        ENABLE_TIER_BACKGROUND_CLEANUP: Switch;
        ENABLE_AGENT_TOOLS: Switch;
        AGENT_TOOL_TIMEOUT: Text("VALUE");
        AGENT_MAX_ITERATIONS: Text("VALUE");
        AGENT_MAX_TOOL_CALLS_PER_ITERATION: Text("VALUE");
    }
    ENVIRONMENT => {
        /// The snapshot agent's control directory, which turns snapshot mode on
        SNAPSHOT_CONTROL_DIR:
            Path("DIR"), from(&["SNAPSHOT_CONTROL_DIR", "DYN_SNAPSHOT_CONTROL_DIR"]);
        /// The exact text "true" turns the memory saver on
        DYN_GMS_USE_V1: Text("TEXT");
        /// The forward-pass publisher's port; setting it turns the publisher on
        DYN_FORWARDPASS_METRIC_PORT: Integer(0, 65535), or("20380");
        /// The folder for forward-pass traces
        DYN_FPM_OUTPUT_PATH: Path("DIR"), or("/tmp/dynamo-fpm");
        /// The model hub
        HF_ENDPOINT: Text("URL"), or("https://huggingface.co");
        /// The hub clients' folder [default: ~/.cache/huggingface]
        HF_HOME: Path("DIR");
        /// Where downloads go [default: $HF_HOME/hub]
        HF_HUB_CACHE: Path("DIR");
        /// Use only what is downloaded already
        HF_HUB_OFFLINE: Switch, or("false");
        /// A token for gated and private models
        HF_TOKEN: Secret;
        /// A file that holds that token [default: $HF_HOME/token]
        HF_TOKEN_PATH: Path("FILE");
        /// The format of the log on stderr; RUST_LOG filters it
        LOG_FORMAT: Choice(&["text", "json"]), or("text"), from(&["SNAPSERVE_LOG_FORMAT"]);
        /// Shown in /server_info
        POD_NAME: Text("NAME"), per_pod();
        /// Shown in /server_info
        POD_NAMESPACE: Text("NAME"), per_pod();
        /// Shown in /server_info
        POD_UID: Text("ID"), per_pod();
        /// Shown in /server_info
        CONTAINER_NAME: Text("NAME"), per_pod();
    }
}
