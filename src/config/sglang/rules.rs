//! What each of our settings means when SGLang is the worker: passed on, refused, or without effect.

use super::{Options, RESERVED};
use crate::config::SglangConfig;
use crate::config::settings::{IGNORED, Setting, Settings};
use crate::config::validate::Findings;
use crate::config::value::Json;

/// The settings that somebody chose, among those in `groups` and those with `keys`.
fn asked<'a>(s: &'a Settings, groups: &[&str], keys: &[&str]) -> Vec<&'a Setting> {
    let among = |setting: &Setting| groups.contains(&setting.group) || keys.contains(&setting.key);
    s.all().filter(|setting| setting.is_asked() && among(setting)).collect()
}

fn command(s: &Settings) -> Option<Vec<String>> {
    shlex::split(s.worker_command.value.as_ref()?).filter(|words| !words.is_empty())
}

pub fn validate(s: &Settings, options: &Options, found: &mut Findings) {
    let problems = &mut found.problems;
    if !s.runs_sglang() {
        if s.worker_command.is_set() {
            problems.push(format!("{} needs --worker sglang", s.worker_command.spelling()));
        }
        if s.worker_args.is_set() {
            problems.push("the arguments after -- (--worker-args) need --worker sglang".into());
        }
        return;
    }
    if command(s).is_none() {
        let setting = s.worker_command.spelling();
        problems.push(format!("{setting}: expected a command, quoted as for a shell"));
    }
    for &(flag, way_out) in RESERVED {
        for used in options.uses(flag) {
            problems.push(format!("{} cannot be passed to SGLang: {way_out}", used.spelling));
        }
    }
    if !s.has_store() {
        problems.extend(problems_without_store(s));
    }
    if let Some(format) = options.gms_load_format().filter(|_| s.uses_gms()) {
        problems.push(format!("DYN_GMS_USE_V1=true cannot be used with {format}: choose one"));
    }
}

fn problems_without_store(s: &Settings) -> Vec<String> {
    let needs_store: [(&Setting, _); _] = [
        (&s.tenant_keys, "it shares its cache and snapshots among all callers"),
        (&s.snapshot_remote, "nothing would reach the bucket"),
        (&s.encryption_key_file, "nothing would be encrypted"),
    ];
    let asked = needs_store.into_iter().filter(|(setting, _)| setting.is_set());
    let problem = |(setting, reason): (&Setting, _)| {
        format!("{} cannot be used with SGLang: {reason}", setting.spelling())
    };
    asked.map(problem).collect()
}

/// Absent for the built-in worker, which has no command.
pub fn config(s: &Settings, options: &Options) -> Option<SglangConfig> {
    // SGLang has these settings too, and the Engram flags, under the same names.
    let shared = [
        s.served_model_name.key,
        s.chat_template.key,
        s.sampling_defaults.key,
        s.context_length.key,
        s.max_running_requests.key,
        s.watchdog_timeout.key,
    ];
    let shared = asked(s, &[IGNORED], &shared).into_iter().filter_map(|setting| {
        let flag = format!("--{}", setting.long());
        match setting.json() {
            Json::Bool(on) => on.then_some(flag),
            Json::String(text) => Some(format!("{flag}={text}")),
            number => Some(format!("{flag}={number}")),
        }
    });
    let store = [s.snapshot_dir.group, s.enable_memory_tiers.group];
    let engine = [s.model_cache_dir.key, s.threads.key, s.gpu_layers.key, s.kv_cache_dtype.key];
    let metrics = [s.fpm_trace.key, s.dyn_forwardpass_metric_port.key, s.dyn_fpm_output_path.key];
    let unused =
        [&engine[..], &metrics, &[s.max_memory_gb.key, s.mmproj.key, s.no_mmproj.key]].concat();
    let spelled = |settings: Vec<&Setting>| settings.into_iter().map(Setting::spelling).collect();
    Some(SglangConfig {
        has_store: s.has_store(),
        has_tenants: s.tenant_keys.is_set(),
        store_settings: spelled(asked(s, &store, &[s.single_user.key])),
        unused_settings: spelled(asked(s, &[], &unused)),
        problems_without_store: problems_without_store(s),
        command: command(s)?,
        arguments: shared.chain(options.arguments()).collect(),
        file: options.file.clone(),
        gms: s.uses_gms() || options.gms_load_format().is_some(),
    })
}
