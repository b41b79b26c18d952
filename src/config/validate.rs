//! The stage between resolution and launch. It changes nothing, and reports everything that it finds.

use std::collections::BTreeMap;
use std::net::IpAddr;

use reqwest::Url;

use super::resolved::CacheType;
use super::settings::{
    CONFIG_VARIABLE, IGNORED, PREFIX, SIMULATED_GPU_VARIABLE, Setting, Settings, Source, TABLE,
    URL_VARIABLE,
};
use super::value::closest;
use super::{Raw, sglang};

#[derive(Default)]
pub struct Findings {
    /// Any of these stops the launch.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn validate(s: &Settings, options: &sglang::Options, raw: &Raw) -> Findings {
    let mut found = Findings::default();
    required(s, raw, &mut found);
    exclusive(s, &mut found);
    addresses(s, &mut found);
    store(s, &mut found);
    inline_secrets(s, raw, &mut found);
    sglang::validate(s, options, &mut found);
    overruled(s, &mut found);
    without_effect(s, &mut found);
    mistyped_variables(raw, &mut found);
    open_to_the_network(s, &mut found);
    found
}

fn required(s: &Settings, raw: &Raw, found: &mut Findings) {
    // A file that could not be read may well name the model.
    if raw.asked(&s.model_path).is_none() && raw.problems.is_empty() {
        found.problems.push(
            "--model-path is required: give a hub id, a folder of safetensors or a GGUF file"
                .into(),
        );
    }
    for (folder, needed) in [(&s.model_cache_dir, true), (&s.snapshot_dir, s.has_store())] {
        if needed && !folder.is_set() {
            let flag = folder.long();
            found.problems.push(format!("--{flag} is required: this user has no home folder"));
        }
    }
}

fn exclusive(s: &Settings, found: &mut Findings) {
    let mut refuse = |one: &Setting, other: &Setting, reason: &str| {
        if one.is_set() && other.is_set() {
            let (one, other) = (one.spelling(), other.spelling());
            found.problems.push(format!("{one} cannot be used with {other}: {reason}"));
        }
    };
    refuse(&s.api_key, &s.api_key_file, "give the key once");
    refuse(&s.admin_api_key, &s.admin_api_key_file, "give the key once");
    if s.no_mmproj.value {
        refuse(&s.mmproj, &s.no_mmproj, "give one of them");
    }
    if s.single_user.value {
        let shared = "it would let one user continue another's conversation";
        refuse(&s.single_user, &s.tenant_keys, shared);
        refuse(&s.single_user, &s.snapshot_remote, shared);
    }
    if !s.enable_snapshot_persistence.value {
        refuse(
            &s.enable_snapshot_persistence,
            &s.snapshot_remote,
            "nothing would reach the bucket",
        );
    }
}

fn addresses(s: &Settings, found: &mut Findings) {
    let mut refuse = |setting: &Setting, problem: String| {
        found.problems.push(format!("{}: {problem}", setting.spelling()));
    };
    let host = &s.host.value;
    if !is_host_name(host) && host.parse::<IpAddr>().is_err() {
        refuse(&s.host, format!("expected a host name or an IP address alone, got {host:?}"));
    }
    for name in s.allowed_host.value.iter().flatten() {
        if name != "*" && !is_host_name(name) {
            let problem = "expected * or a host name without a scheme or a port";
            refuse(&s.allowed_host, format!("{problem}, got {name:?}"));
        }
    }
    let (port, publisher) = (s.port.value, &s.dyn_forwardpass_metric_port);
    if s.enable_forward_pass_metrics.value && port != 0 && publisher.value == Some(port) {
        refuse(publisher, format!("{port} is the HTTP port; choose another"));
    }
    for origin in s.cors_origin.value.clone().unwrap_or_default() {
        let sent = Url::parse(&origin).ok().filter(Url::has_host).map(|url| url.origin());
        match sent.map(|sent| sent.is_tuple().then(|| sent.ascii_serialization())) {
            Some(Some(sent)) if sent != origin => {
                refuse(&s.cors_origin, format!("browsers send {origin:?} as {sent:?}; write that"));
            }
            None if origin != "*" => refuse(
                &s.cors_origin,
                format!("expected * or an origin such as https://app.example.com, got {origin:?}"),
            ),
            _ => {}
        }
    }
    // These two never quote the URL, which may hold a password.
    if s.snapshot_remote.value.as_ref().is_some_and(|url| !is_plain_url(url, &["s3"])) {
        refuse(&s.snapshot_remote, "expected s3://bucket or s3://bucket/prefix".into());
    }
    if !is_plain_url(&s.hf_endpoint.value, &["http", "https"]) {
        refuse(
            &s.hf_endpoint,
            "expected an http or https URL without a password or a query".into(),
        );
    }
}

fn is_host_name(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

fn is_plain_url(text: &str, schemes: &[&str]) -> bool {
    Url::parse(text).is_ok_and(|url| {
        schemes.contains(&url.scheme())
            && url.has_host()
            && !url.authority().contains('@')
            && url.query().is_none()
    })
}

fn store(s: &Settings, found: &mut Findings) {
    let positive: [(&Setting, _); _] = [
        (&s.max_disk_gb, "to keep nothing, use --no-enable-snapshot-persistence"),
        (&s.snapshot_ttl_seconds, "leave it out to keep saves for ever"),
        (&s.tier_cleanup_interval, "the sweep would never rest"),
    ];
    for (setting, hint) in positive.into_iter().filter(|(setting, _)| setting.json() == 0) {
        found.problems.push(format!("{} must be above 0: {hint}", setting.spelling()));
    }
}

/// A process's arguments and environment go into its pod image, so neither may hold a secret.
fn inline_secrets(s: &Settings, raw: &Raw, found: &mut Findings) {
    if !s.snapshot_control_dir.is_set() {
        return;
    }
    let ours = [
        (&s.api_key, "use --api-key-file, which is read after restore"),
        (&s.admin_api_key, "use --admin-api-key-file, which is read after restore"),
        (&s.hf_token, "unset it, and download a gated model beforehand"),
    ];
    let ours = ours.into_iter().filter(|(setting, _)| setting.is_set());
    let ours = ours.map(|(setting, way_out)| (setting.spelling(), way_out));
    let aws = raw
        .variable_names()
        .filter(|name| ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].contains(name))
        .map(|name| (name.to_owned(), "unset it, and use an AWS credentials or token file"));
    for (secret, way_out) in ours.chain(aws) {
        found.problems.push(format!("{secret} would be captured in the pod image: {way_out}"));
    }
}

/// One warning for each rule that overruled something.
fn overruled(s: &Settings, found: &mut Findings) {
    let mut by_rule = BTreeMap::<String, Vec<&str>>::new();
    for setting in s.all() {
        if let Some((request, _)) = setting.overruled.as_ref().filter(|it| it.1 != setting.json()) {
            let cause = s.all().find(|cause| setting.source == Source::Follows(cause.key));
            let rule = cause.map_or_else(|| setting.source.to_string(), Setting::spelling);
            by_rule.entry(rule).or_default().push(request);
        }
    }
    for (rule, requests) in by_rule {
        found.warnings.push(format!("{rule} overrules {}", requests.join(", ")));
    }
}

fn without_effect(s: &Settings, found: &mut Findings) {
    if s.runs_sglang() {
        return;
    }
    let ignored = s.all().filter(|setting| setting.group == IGNORED && setting.is_asked());
    let ignored: Vec<_> = ignored.map(Setting::spelling).collect();
    if !ignored.is_empty() {
        found.warnings.push(format!("no effect on the built-in worker: {}", ignored.join(", ")));
    }
    if s.kv_cache_dtype.value == CacheType::F32 {
        let flag = s.kv_cache_dtype.spelling();
        found.warnings.push(format!(
            "{flag} f32 takes twice the memory of f16, and attention rounds it to f16"
        ));
    }
}

/// Warns of unknown variables, since a mistyped one could have been meant to set the API key.
fn mistyped_variables(raw: &Raw, found: &mut Findings) {
    let settings = TABLE.all().flat_map(Setting::variables);
    let known: Vec<_> = settings
        .chain([CONFIG_VARIABLE, URL_VARIABLE, SIMULATED_GPU_VARIABLE].map(str::to_owned))
        .collect();
    for name in raw.variable_names().filter(|name| !known.iter().any(|known| known == name)) {
        let upper = name.to_uppercase();
        let Some(word) = upper.strip_prefix(PREFIX).filter(|_| !is_service_link(name)) else {
            continue;
        };
        // Without the prefix, which would make any two names look alike.
        let words = known.iter().filter_map(|known| Some(known.strip_prefix(PREFIX)?.to_owned()));
        let hint = closest(word, words).map(|meant| format!("; did you mean {PREFIX}{meant}?"));
        found.warnings.push(format!("{name} is not a setting{}", hint.unwrap_or_default()));
    }
}

/// Kubernetes injects these for each Service whose name starts as ours does.
fn is_service_link(name: &str) -> bool {
    name.contains("_SERVICE_") || name.contains("_PORT_") || name.ends_with("_PORT")
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn open_to_the_network(s: &Settings, found: &mut Findings) {
    let host = &s.host.value;
    let any = |keys: &[&Setting]| keys.iter().any(|key| key.is_set());
    if is_loopback(host) || any(&[&s.api_key, &s.api_key_file, &s.tenant_keys]) {
        return;
    }
    let open = match any(&[&s.admin_api_key, &s.admin_api_key_file]) {
        true => "run the model",
        false => "run the model, and read and delete every conversation",
    };
    found.warnings.push(format!(
        "NO API KEY: whoever can reach {host} can {open}; set --api-key-file or listen on 127.0.0.1"
    ));
}
