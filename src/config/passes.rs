//! Passes derive what the table cannot state. Each is a function of the settings so far and the host.

use std::path::{Path, PathBuf};

use super::setting::Source;
use super::settings::Settings;
use super::sglang::{self, FORWARD_PASS_METRICS, MEMORY_SAVER};
use super::value::{GIB, Gigabytes, Kind};

/// Facts about the machine and the build, gathered by the caller.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// Physical cores within the process's affinity and CPU quota.
    pub cores: u32,
    /// Within the process's memory limit.
    pub memory_bytes: Option<u64>,
    pub home: Option<PathBuf>,
    /// The user's folders for data and for caches.
    pub data_home: Option<PathBuf>,
    pub cache_home: Option<PathBuf>,
}

impl Host {
    /// The bytes that a launch keeps within.
    pub(super) fn memory_for(&self, s: &Settings) -> Option<u64> {
        s.max_memory_gb.value.map(Gigabytes::bytes).or(self.memory_bytes)
    }

    /// The RAM tier's default: a quarter of the memory, up to 10 GiB, or 2 GiB if that is unknown.
    pub(super) fn ram_budget(&self) -> Gigabytes {
        self.memory_bytes.map_or(Gigabytes(2.0), ram_budget)
    }
}

fn ram_budget(memory_bytes: u64) -> Gigabytes {
    Gigabytes(((memory_bytes as f64 / GIB / 4.0).min(10.0) * 100.0).round() / 100.0)
}

pub fn run(s: &mut Settings, options: &mut sglang::Options, host: &Host) {
    // The name is the path as it was written, so it is taken before `~` is expanded.
    if let Some(path) = &s.model_path.value {
        s.served_model_name.fill(path.display().to_string(), Source::Follows(s.model_path.key));
    }
    expand_home(s, host);
    folders(s, host);
    sglang_defaults(s);
    sglang_switches(s, options);
    memory(s, host);
    forward_pass_publisher(s);
    // Last, so that no other pass can undo it.
    snapshot_mode(s);
}

/// No shell expands the `~` in a file, a manifest or `--flag=~/path`.
fn expand_home(s: &mut Settings, host: &Host) {
    let Some(home) = &host.home else { return };
    for setting in s.all_mut().filter(|setting| setting.kind == Kind::Path) {
        if let Some(path) = setting.json().as_str()
            && let Ok(rest) = Path::new(path).strip_prefix("~")
        {
            _ = setting.value.assign(&home.join(rest).to_string_lossy(), setting.bounds);
        }
    }
}

/// The hub's folders are laid out as by its own clients, so that one download serves them and us.
fn folders(s: &mut Settings, host: &Host) {
    let inside = |folder: &Option<PathBuf>, name| folder.as_ref().map(|folder| folder.join(name));
    s.snapshot_dir.fill(inside(&host.data_home, "snapserve/snapshots"), Source::Default);
    s.model_cache_dir.fill(inside(&host.cache_home, "snapserve"), Source::Default);
    let caches = host.cache_home.clone().or_else(|| s.model_cache_dir.value.clone());
    s.hf_home.fill(inside(&caches, "huggingface"), Source::Default);
    s.hf_hub_cache.fill(inside(&s.hf_home.value, "hub"), Source::Follows(s.hf_home.key));
    s.hf_token_path.fill(inside(&s.hf_home.value, "token"), Source::Follows(s.hf_home.key));
}

fn sglang_defaults(s: &mut Settings) {
    if s.runs_sglang() {
        let source = Source::Follows(s.worker.key);
        s.worker_command.fill("python3 -m sglang.launch_server".to_owned(), source.clone());
        // The built-in worker's few slots would leave a GPU idle.
        s.max_running_requests.fill(256u32, source);
    }
}

/// Two of SGLang's switches become requests for ours, so that one set of rules decides them.
fn sglang_switches(s: &mut Settings, options: &mut sglang::Options) {
    let saver = options.take_switch(MEMORY_SAVER).or_else(|| options.gms_load_format());
    let metrics = options.take_switch(FORWARD_PASS_METRICS);
    let ours = [&mut s.enable_memory_saver, &mut s.enable_forward_pass_metrics];
    for (setting, asked) in ours.into_iter().zip([saver, metrics]) {
        if let Some(spelling) = asked.filter(|_| !setting.value) {
            setting.declare(true, Source::Sglang(spelling));
        }
    }
}

fn memory(s: &mut Settings, host: &Host) {
    let follows = Source::Follows(s.max_memory_gb.key);
    if let Some(memory) = s.max_memory_gb.value {
        s.max_warm_memory_gb.fill(ram_budget(memory.bytes()), follows.clone());
    }
    if !s.enable_memory_tiers.value {
        s.max_warm_memory_gb.declare(Gigabytes(0.0), Source::Follows(s.enable_memory_tiers.key));
    }
    if let Some(most) = host.memory_for(s).map(|bytes| bytes as f64 / GIB * 0.75)
        && s.max_warm_memory_gb.value.0 > most
    {
        s.max_warm_memory_gb.declare(Gigabytes(most), follows);
    }
    if s.uses_gms() {
        s.enable_memory_saver.declare(true, Source::Follows(s.dyn_gms_use_v1.key));
    }
}

/// Naming the publisher's port, or asking for a trace, turns the publisher on.
fn forward_pass_publisher(s: &mut Settings) {
    let (port, trace) = (&s.dyn_forwardpass_metric_port, &s.fpm_trace);
    let cause = port.is_asked().then_some(port.key).or(trace.value.then_some(trace.key));
    if let Some(cause) = cause.filter(|_| !s.enable_forward_pass_metrics.value) {
        s.enable_forward_pass_metrics.declare(true, Source::Follows(cause));
    }
}

/// What a process that will be captured must and must not run with, whatever was asked.
fn snapshot_mode(s: &mut Settings) {
    if s.snapshot_control_dir.is_set() {
        // Without the saver, the caches and compute buffers would go into the image.
        s.enable_memory_saver.declare(true, Source::SnapshotMode);
        // A captured process has no worker id yet, and records without one freeze Dynamo's autoscaler.
        s.enable_forward_pass_metrics.declare(false, Source::SnapshotMode);
        s.fpm_trace.declare(false, Source::SnapshotMode);
        s.dyn_forwardpass_metric_port.declare(None, Source::SnapshotMode);
        // The download comes before the capture, and would leave copies of the token in freed memory.
        s.hf_token_path.declare(None, Source::SnapshotMode);
    }
}
