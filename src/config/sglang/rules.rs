//! What each of our settings means when SGLang is the worker: passed on, refused, or without effect.

use super::RESERVED;
use crate::config::SglangConfig;
use crate::config::settings::*;
use crate::config::validate::Findings;
use crate::config::value::Value;
use crate::config::view::{Entry, View};

/// With the Engram flags, these are SGLang's too, under the same names.
const PASSED_ON: [&Setting; 5] =
    [SERVED_MODEL_NAME, CHAT_TEMPLATE, CONTEXT_LENGTH, MAX_RUNNING_REQUESTS, WATCHDOG_TIMEOUT];

/// Promises that only the built-in worker can keep.
const REFUSED: [(&Setting, &str); 3] = [
    (TENANT_KEYS, "it shares its cache and snapshots among all callers"),
    (SNAPSHOT_REMOTE, "nothing would reach the bucket"),
    (ENCRYPTION_KEY_FILE, "nothing would be encrypted"),
];

/// With the store's settings.
const WITHOUT_EFFECT: [&Setting; 8] = [
    MODEL_CACHE_DIR,
    SINGLE_USER,
    THREADS,
    GPU_LAYERS,
    KV_CACHE_DTYPE,
    FPM_TRACE,
    DYN_FORWARDPASS_METRIC_PORT,
    DYN_FPM_OUTPUT_PATH,
];

fn asked(view: &View) -> impl Iterator<Item = &Entry> {
    view.entries().iter().filter(|entry| entry.source.is_asked())
}

fn command(view: &View) -> Option<Vec<String>> {
    shlex::split(&view.get::<String>(WORKER_COMMAND)?).filter(|words| !words.is_empty())
}

pub fn validate(view: &View, found: &mut Findings) {
    let spelling = |setting| view.entry(setting).spelling();
    let problems = &mut found.problems;
    if !view.runs_sglang() {
        if view.is_set(WORKER_COMMAND) {
            problems.push(format!("{} needs --worker sglang", spelling(WORKER_COMMAND)));
        }
        if view.is_set(WORKER_ARGS) {
            problems.push("the arguments after -- (--worker-args) need --worker sglang".into());
        }
        return;
    }
    if command(view).is_none() {
        let setting = spelling(WORKER_COMMAND);
        problems.push(format!("{setting}: expected a command, quoted as for a shell"));
    }
    for &(flag, way_out) in RESERVED {
        for used in view.sglang.uses(flag) {
            problems.push(format!("{} cannot be passed to SGLang: {way_out}", used.spelling));
        }
    }
    for (setting, reason) in REFUSED.into_iter().filter(|(setting, _)| view.is_set(setting)) {
        problems.push(format!("{} cannot be used with SGLang: {reason}", spelling(setting)));
    }
    if let Some(format) = view.sglang.gms_load_format().filter(|_| view.uses_gms()) {
        problems.push(format!("DYN_GMS_USE_V1=true cannot be used with {format}: choose one"));
    }

    let of_the_store = [SNAPSHOT_DIR.group, ENABLE_MEMORY_TIERS.group];
    let idle = asked(view).filter(|entry| {
        of_the_store.contains(&entry.setting.group) || WITHOUT_EFFECT.contains(&entry.setting)
    });
    let idle: Vec<_> = idle.map(Entry::spelling).collect();
    if !idle.is_empty() {
        found.warnings.push(format!(
            "not passed to SGLang, whose own flags go after --: {}",
            idle.join(", ")
        ));
    }
}

pub fn config(view: &View) -> SglangConfig {
    let shared = asked(view)
        .filter(|entry| entry.setting.group == IGNORED || PASSED_ON.contains(&entry.setting));
    let shared = shared.filter_map(|entry| {
        let flag = format!("--{}", entry.setting.long());
        match entry.value.as_ref()? {
            Value::Switch(on) => on.then_some(flag),
            Value::Text(text) => Some(format!("{flag}={text}")),
            number => Some(format!("{flag}={}", number.to_json())),
        }
    });
    SglangConfig {
        command: command(view).expect("validation requires a command"),
        arguments: shared.chain(view.sglang.arguments()).collect(),
        file: view.sglang.file.clone(),
        gms: view.uses_gms() || view.sglang.gms_load_format().is_some(),
    }
}
