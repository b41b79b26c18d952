//! Passes derive what the table cannot state. Each is a function of the view so far and the host.

mod memory;
mod metrics;
mod model;
mod paths;
mod sglang;
mod snapshot_mode;

use std::path::PathBuf;

use super::view::View;

/// Facts about the machine and the build, gathered by the caller.
#[derive(Clone, Debug)]
pub struct Host {
    /// Physical cores within the process's affinity and CPU quota.
    pub cores: u32,
    /// Within the process's memory limit.
    pub memory_bytes: Option<u64>,
    pub gpu_build: bool,
    pub home: Option<PathBuf>,
    /// The user's folders for data and for caches.
    pub data_home: Option<PathBuf>,
    pub cache_home: Option<PathBuf>,
}

pub(super) fn run(view: &mut View, host: &Host) {
    model::served_name(view);
    model::compute(view, host);
    paths::expand_home(view, host);
    paths::own_folders(view, host);
    paths::hub_folders(view, host);
    sglang::defaults(view);
    sglang::lift_switches(view);
    memory::ram_budget(view, host);
    memory::saver_for_gms(view);
    metrics::implied_publisher(view);
    // Last, so that no other pass can undo them.
    snapshot_mode::force_memory_saver(view);
    snapshot_mode::suppress_forward_pass_metrics(view);
    snapshot_mode::leave_hub_token_unread(view);
}
