//! SGLang's arguments and environment, derived from the resolved configuration alone.

use std::env;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use secrecy::{ExposeSecret, SecretString};
use tempfile::TempDir;

use super::output::Ending;
use super::plugin;
use crate::config::{Config, SglangConfig};

/// Our own variables, and those that would make a Dynamo-aware child publish metrics or answer the agent itself.
const WITHHELD: [&str; 6] = [
    "SNAPSERVE_",
    "DYN_FORWARDPASS_METRIC",
    "DYN_FPM_",
    "SNAPSHOT_CONTROL_DIR",
    "DYN_SNAPSHOT_",
    "SNAPSHOT_RESTORE_",
];

/// What a checkpoint cannot hold: NCCL's shared mappings, sockets and watchdog, and hub connections.
const FOR_CAPTURE: [(&str, &str); 6] = [
    ("NCCL_CUMEM_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_RAS_ENABLE", "0"),
    ("TORCH_NCCL_ENABLE_MONITORING", "0"),
    ("HF_HUB_OFFLINE", "1"),
];

const CONFIG_FILE: &str = "config.yaml";

pub struct Launch {
    pub asked: SglangConfig,
    model_path: String,
    for_capture: bool,
    pub memory_saver: bool,
    pub forward_pass_metrics: bool,
}

/// How to start one server.
pub struct CommandLine {
    pub words: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// Closed to other users.
    pub folder: TempDir,
    pub for_capture: bool,
}

impl CommandLine {
    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join(CONFIG_FILE)
    }
}

impl Launch {
    pub fn new(config: &Config, asked: &SglangConfig) -> Self {
        Self {
            asked: asked.clone(),
            model_path: config.model.path.clone(),
            for_capture: config.control_dir.is_some(),
            memory_saver: config.engine.memory_saver,
            forward_pass_metrics: config.engine.forward_pass_metrics,
        }
    }

    pub fn command_line(&self, address: SocketAddr, key: &SecretString) -> io::Result<CommandLine> {
        let folder = tempfile::Builder::new()
            .prefix("snapserve-sglang-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        // Any user can read a process's arguments, so the key goes by file. JSON is YAML.
        let mut options = self.asked.file.clone();
        options.insert("api-key".into(), key.expose_secret().into());
        // It pauses and releases only for an admin.
        options.insert("admin-api-key".into(), key.expose_secret().into());
        // Our own log has a line for each request already.
        options.entry("log-level-http").or_insert("warning".into());
        let file = folder.path().join(CONFIG_FILE);
        fs::write(&file, serde_json::to_vec(&options)?)?;

        let mut words: Vec<OsString> = self.asked.command.iter().map(Into::into).collect();
        for (flag, value) in [
            ("--config", file.into_os_string()),
            ("--model-path", self.model_path.clone().into()),
            ("--host", address.ip().to_string().into()),
            ("--port", address.port().to_string().into()),
        ] {
            words.extend([flag.into(), value]);
        }
        let switches = [
            ("--enable-memory-saver", self.memory_saver),
            // Without it, weights that were released come back as noise.
            ("--enable-weights-cpu-backup", self.memory_saver && !self.asked.gms),
            ("--enable-forward-pass-metrics", self.forward_pass_metrics),
        ];
        words.extend(switches.into_iter().filter(|&(_, on)| on).map(|(flag, _)| flag.into()));
        words.extend(self.asked.arguments.iter().map(Into::into));
        let mut environment = self.environment(&folder);
        if self.asked.has_store {
            environment.extend(plugin::install(folder.path())?);
        }
        Ok(CommandLine { words, environment, folder, for_capture: self.for_capture })
    }

    /// A later entry replaces an earlier one.
    fn environment(&self, folder: &TempDir) -> Vec<(OsString, OsString)> {
        let inherited = env::vars_os().filter(|(name, _)| {
            !WITHHELD.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        });
        let rendezvous = format!("file://{}", folder.path().join("rendezvous").display());
        let unproxied = env::var("no_proxy").or_else(|_| env::var("NO_PROXY")).unwrap_or_default();
        let unproxied = format!("{unproxied},127.0.0.1");
        let always = [
            // Its ranks would otherwise meet at a listener on every interface.
            ("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", rendezvous.as_str()),
            ("SGLANG_HOST_IP", "127.0.0.1"),
            ("GLOO_SOCKET_IFNAME", "lo"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            // It warms up by calling itself, with its key.
            ("no_proxy", unproxied.trim_start_matches(',')),
            // Its /health would otherwise generate, and take a second.
            ("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "0"),
            ("PYTHONUNBUFFERED", "1"),
        ];
        let ours = always.into_iter().chain(FOR_CAPTURE.into_iter().filter(|_| self.for_capture));
        inherited.chain(ours.map(|(name, value)| (name.into(), value.into()))).collect()
    }

    /// Why a start failed, with the way out where the cause is one that we know.
    pub fn explain(&self, ending: &Ending) -> String {
        let said = ending.last_words.as_str();
        let says = |signs: &[&str]| signs.iter().any(|sign| said.contains(sign));
        let way_out = if self.memory_saver && says(&["memory_saver", "memory-saver", "libcuda"]) {
            "; its memory saver cannot start here: that needs the torch-memory-saver package and a \
             GPU driver, and snapshot mode cannot do without it"
        } else if says(&["No module named 'sglang'"]) {
            "; install SGLang, or name a Python that has it in --worker-command"
        } else if says(&["unrecognized arguments: --admin-api-key"]) {
            "; upgrade it to 0.5.8 or later"
        } else if self.for_capture && says(&["offline", "OFFLINE", "cached files"]) {
            "; in snapshot mode it runs offline, so download the model beforehand"
        } else {
            ""
        };
        format!("SGLang ended while starting ({}): {said}{way_out}", ending.status)
    }
}
