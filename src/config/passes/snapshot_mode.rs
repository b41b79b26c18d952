//! What a process that will be captured must and must not run with, whatever was asked.

use crate::config::settings::{
    DYN_FORWARDPASS_METRIC_PORT, ENABLE_FORWARD_PASS_METRICS, ENABLE_MEMORY_SAVER, FPM_TRACE,
    HF_TOKEN_PATH, SNAPSHOT_CONTROL_DIR,
};
use crate::config::value::{Source, Value};
use crate::config::view::View;

/// Without it, the caches and compute buffers would go into the image.
pub fn force_memory_saver(view: &mut View) {
    if view.is_set(SNAPSHOT_CONTROL_DIR) {
        view.declare(ENABLE_MEMORY_SAVER, Some(Value::Switch(true)), Source::SnapshotMode);
    }
}

/// A captured process has no worker id yet, and records without one freeze Dynamo's autoscaler.
pub fn suppress_forward_pass_metrics(view: &mut View) {
    if view.is_set(SNAPSHOT_CONTROL_DIR) {
        view.declare(ENABLE_FORWARD_PASS_METRICS, Some(Value::Switch(false)), Source::SnapshotMode);
        view.declare(FPM_TRACE, Some(Value::Switch(false)), Source::SnapshotMode);
        view.declare(DYN_FORWARDPASS_METRIC_PORT, None, Source::SnapshotMode);
    }
}

/// The download comes before the capture, and would leave copies of the token in freed memory.
pub fn leave_hub_token_unread(view: &mut View) {
    if view.is_set(SNAPSHOT_CONTROL_DIR) {
        view.declare(HF_TOKEN_PATH, None, Source::SnapshotMode);
    }
}
