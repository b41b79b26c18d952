//! The stage between resolution and launch. It changes nothing, and reports everything that it finds.

use std::collections::BTreeMap;
use std::net::IpAddr;

use reqwest::Url;

use super::settings::*;
use super::value::{Source, closest};
use super::view::View;
use super::{Host, Raw, sglang};

#[derive(Default)]
pub struct Findings {
    /// Any of these stops the launch.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn validate(view: &View, raw: &Raw, host: &Host) -> Findings {
    let mut found = Findings::default();
    required(view, raw, &mut found);
    exclusive(view, &mut found);
    addresses(view, &mut found);
    store(view, &mut found);
    inline_secrets(view, raw, &mut found);
    sglang::validate(view, &mut found);
    overruled(view, &mut found);
    without_effect(view, host, &mut found);
    mistyped_variables(raw, &mut found);
    open_to_the_network(view, &mut found);
    found
}

fn required(view: &View, raw: &Raw, found: &mut Findings) {
    // A file that could not be read may well name the model.
    if raw.asked(MODEL_PATH).is_none() && raw.problems.is_empty() {
        found.problems.push(
            "--model-path is required: give a hub id, a folder of safetensors or a GGUF file"
                .into(),
        );
    }
    let folders = [(MODEL_CACHE_DIR, true), (SNAPSHOT_DIR, view.has_store())];
    for (folder, needed) in folders {
        if needed && !view.is_set(folder) {
            let flag = folder.long();
            found.problems.push(format!("--{flag} is required: this user has no home folder"));
        }
    }
}

fn exclusive(view: &View, found: &mut Findings) {
    let shared = "it would let one user continue another's conversation";
    let single_user = view.is_on(SINGLE_USER);
    let no_store = !view.is_on(ENABLE_SNAPSHOT_PERSISTENCE);
    let pairs = [
        (API_KEY, view.is_set(API_KEY), API_KEY_FILE, "give the key once"),
        (ADMIN_API_KEY, view.is_set(ADMIN_API_KEY), ADMIN_API_KEY_FILE, "give the key once"),
        (SINGLE_USER, single_user, TENANT_KEYS, shared),
        (SINGLE_USER, single_user, SNAPSHOT_REMOTE, shared),
        (ENABLE_SNAPSHOT_PERSISTENCE, no_store, SNAPSHOT_REMOTE, "nothing would reach the bucket"),
    ];
    for (one, holds, other, reason) in pairs {
        if holds && view.is_set(other) {
            let (one, other) = (view.entry(one).spelling(), view.entry(other).spelling());
            found.problems.push(format!("{one} cannot be used with {other}: {reason}"));
        }
    }
}

fn addresses(view: &View, found: &mut Findings) {
    let mut refuse = |setting, problem: String| {
        found.problems.push(format!("{}: {problem}", view.entry(setting).spelling()));
    };
    let host: String = view.must(HOST);
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if !is_name && host.parse::<IpAddr>().is_err() {
        refuse(HOST, format!("expected a host name or an IP address alone, got {host:?}"));
    }
    let port: u16 = view.must(PORT);
    if view.is_on(ENABLE_FORWARD_PASS_METRICS)
        && port != 0
        && view.get(DYN_FORWARDPASS_METRIC_PORT) == Some(port)
    {
        refuse(DYN_FORWARDPASS_METRIC_PORT, format!("{port} is the HTTP port; choose another"));
    }
    for origin in view.get::<Vec<String>>(CORS_ORIGIN).unwrap_or_default() {
        let sent = Url::parse(&origin).ok().filter(Url::has_host).map(|url| url.origin());
        match sent.map(|sent| sent.is_tuple().then(|| sent.ascii_serialization())) {
            Some(Some(sent)) if sent != origin => {
                refuse(CORS_ORIGIN, format!("browsers send {origin:?} as {sent:?}; write that"));
            }
            None if origin != "*" => refuse(
                CORS_ORIGIN,
                format!("expected * or an origin such as https://app.example.com, got {origin:?}"),
            ),
            _ => {}
        }
    }
    // These two never quote the URL, which may hold a password.
    if view.get::<String>(SNAPSHOT_REMOTE).is_some_and(|url| !is_plain_url(&url, &["s3"])) {
        refuse(SNAPSHOT_REMOTE, "expected s3://bucket or s3://bucket/prefix".into());
    }
    if !is_plain_url(&view.must::<String>(HF_ENDPOINT), &["http", "https"]) {
        refuse(HF_ENDPOINT, "expected an http or https URL without a password or a query".into());
    }
}

fn is_plain_url(text: &str, schemes: &[&str]) -> bool {
    Url::parse(text).is_ok_and(|url| {
        schemes.contains(&url.scheme())
            && url.has_host()
            && !url.authority().contains('@')
            && url.query().is_none()
    })
}

fn store(view: &View, found: &mut Findings) {
    let positive = [
        (MAX_DISK_GB, "to keep nothing, use --no-enable-snapshot-persistence"),
        (SNAPSHOT_TTL_SECONDS, "leave it out to keep saves for ever"),
        (TIER_CLEANUP_INTERVAL, "the sweep would never rest"),
    ];
    for (setting, hint) in positive {
        if view.get(setting) == Some(0.0) {
            let setting = view.entry(setting).spelling();
            found.problems.push(format!("{setting} must be above 0: {hint}"));
        }
    }
}

/// A process's arguments and environment are part of its image.
fn inline_secrets(view: &View, raw: &Raw, found: &mut Findings) {
    if !view.is_set(SNAPSHOT_CONTROL_DIR) {
        return;
    }
    let ours = [
        (API_KEY, "use --api-key-file, which is read after restore"),
        (ADMIN_API_KEY, "use --admin-api-key-file, which is read after restore"),
        (HF_TOKEN, "unset it, and download a gated model beforehand"),
    ];
    let ours = ours
        .into_iter()
        .filter(|(setting, _)| view.is_set(setting))
        .map(|(setting, way_out)| (view.entry(setting).spelling(), way_out));
    let aws = raw
        .variable_names()
        .filter(|name| ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].contains(name))
        .map(|name| (name.to_owned(), "unset it, and use an AWS credentials or token file"));
    for (secret, way_out) in ours.chain(aws) {
        found.problems.push(format!("{secret} would be captured in the pod image: {way_out}"));
    }
}

/// One warning for each rule that overruled something.
fn overruled(view: &View, found: &mut Findings) {
    let mut by_rule = BTreeMap::<String, Vec<&str>>::new();
    for entry in view.entries() {
        if let Some(request) = entry.overruled.as_ref().filter(|asked| asked.value != entry.json())
        {
            let rule = match &entry.source {
                Source::Follows(cause) => view.entry(cause).spelling(),
                other => other.to_string(),
            };
            by_rule.entry(rule).or_default().push(&request.spelling);
        }
    }
    for (rule, requests) in by_rule {
        found.warnings.push(format!("{rule} overrules {}", requests.join(", ")));
    }
}

fn without_effect(view: &View, host: &Host, found: &mut Findings) {
    if view.runs_sglang() {
        return;
    }
    let ignored: Vec<_> = view
        .entries()
        .iter()
        .filter(|entry| entry.setting.group == IGNORED && entry.source.is_asked())
        .map(|entry| entry.spelling())
        .collect();
    if !ignored.is_empty() {
        found.warnings.push(format!("no effect on the built-in worker: {}", ignored.join(", ")));
    }
    if !host.gpu_build && view.get(GPU_LAYERS) != Some(0) {
        found.warnings.push(format!(
            "{} has no effect in a CPU build; rebuild with --features cuda, metal or vulkan",
            view.entry(GPU_LAYERS).spelling()
        ));
    }
}

/// A variable that is ignored in silence could be the one that was to set the key.
fn mistyped_variables(raw: &Raw, found: &mut Findings) {
    let settings = ALL.iter().flat_map(|setting| setting.variables());
    let known: Vec<_> =
        settings.chain([CONFIG_VARIABLE, URL_VARIABLE].map(str::to_owned)).collect();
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

fn open_to_the_network(view: &View, found: &mut Findings) {
    let host: String = view.must(HOST);
    let any = |keys: &[&Setting]| keys.iter().any(|key| view.is_set(key));
    if is_loopback(&host) || any(&[API_KEY, API_KEY_FILE, TENANT_KEYS]) {
        return;
    }
    let open = match any(&[ADMIN_API_KEY, ADMIN_API_KEY_FILE]) {
        true => "run the model",
        false => "run the model, and read and delete every conversation",
    };
    found.warnings.push(format!(
        "NO API KEY: whoever can reach {host} can {open}; set --api-key-file or listen on 127.0.0.1"
    ));
}
