//! SGLang as the worker. Its two switches become requests for ours, so one set of rules decides.

use crate::config::settings::{
    ENABLE_FORWARD_PASS_METRICS, ENABLE_MEMORY_SAVER, MAX_RUNNING_REQUESTS, WORKER, WORKER_COMMAND,
};
use crate::config::sglang::{FORWARD_PASS_METRICS, MEMORY_SAVER};
use crate::config::value::{Source, Value};
use crate::config::view::View;

const COMMAND: &str = "python3 -m sglang.launch_server";
/// The built-in worker's few slots would leave a GPU idle.
const RUNNING_REQUESTS: i64 = 256;

pub fn defaults(view: &mut View) {
    if !view.runs_sglang() {
        return;
    }
    view.fill(WORKER_COMMAND, Value::Text(COMMAND.into()), Source::Follows(WORKER));
    if !view.entry(MAX_RUNNING_REQUESTS).source.is_asked() {
        let many = Value::Integer(RUNNING_REQUESTS);
        view.declare(MAX_RUNNING_REQUESTS, Some(many), Source::Follows(WORKER));
    }
}

pub fn lift_switches(view: &mut View) {
    let saver = view.sglang.take_switch(MEMORY_SAVER).or_else(|| view.sglang.gms_load_format());
    let metrics = view.sglang.take_switch(FORWARD_PASS_METRICS);
    for (setting, asked) in [(ENABLE_MEMORY_SAVER, saver), (ENABLE_FORWARD_PASS_METRICS, metrics)] {
        if let Some(spelling) = asked.filter(|_| !view.is_on(setting)) {
            view.declare(setting, Some(Value::Switch(true)), Source::Sglang(spelling));
        }
    }
}
