//! What a server says of itself once it is ready: what it runs, what it found, and where to go next.

use std::net::{Ipv4Addr, SocketAddr};
use std::{env, fs};

use indicatif::{HumanBytes, HumanCount};

use crate::config::Resolved;
use crate::config::settings::DEFAULT_URL;
use crate::domain::Usage;
use crate::service::{Keeps, WorkerFacts};

/// `usage` is absent when there is no store of ours.
pub fn rows(
    resolved: &Resolved,
    worker: &WorkerFacts,
    usage: Option<Usage>,
    mut address: SocketAddr,
) -> Vec<(&'static str, String)> {
    let (config, store) = (resolved.config(), resolved.site().store.as_ref().zip(usage));
    let is_builtin = config.sglang.is_none();
    let mut context = format!("{} tokens", HumanCount(worker.context_length.into()));
    if is_builtin {
        context += &format!(", {} at a time", count(config.engine.slots.into(), "request"));
    }
    let mut rows = vec![("model", worker.served_name.clone()), ("context", context)];
    let exactness = match worker.batch_variance {
        None => "the same tokens always give the same bits",
        Some(_) => "restores are exact, but other traffic can change a reply's last bits",
    };
    rows.extend(worker.device.iter().map(|device| ("device", format!("{device}; {exactness}"))));

    let in_use = worker.pid.filter(|_| is_builtin).and_then(resident_bytes);
    let memory = [
        in_use.map(|bytes| format!("{} in the worker now", HumanBytes(bytes))),
        store.map(|(_, usage)| format!("up to {} for cached states", HumanBytes(usage.ram_budget))),
    ];
    let memory = Vec::from_iter(memory.into_iter().flatten()).join(", and ");
    rows.extend((!memory.is_empty()).then_some(("memory", memory)));
    match store {
        Some((store, usage)) => {
            let place = format!("{}, up to {}", store.dir.display(), HumanBytes(usage.disk_budget));
            let bucket = store.remote.iter().map(|url| format!(", as a cache of {url}"));
            rows.extend([("store", place + &bucket.collect::<String>()), ("found", found(usage))]);
        }
        None if is_builtin => rows.push(("store", "none, so a restart keeps nothing".to_owned())),
        None => rows.push(("store", "SGLang keeps its own".to_owned())),
    }
    if !is_builtin && resolved.site().store.is_some() {
        let plugin = match &worker.keeps {
            Keeps::State => "saves keep their computed state".to_owned(),
            Keeps::Messages(obstacle) => format!("saves keep only their messages: {obstacle}"),
            Keeps::Nothing(obstacle) => format!("not in use: {obstacle}"),
        };
        rows.push(("plug-in", plugin));
    }

    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let url = format!("http://{address}");
    rows.extend((is_builtin || store.is_some()).then(|| ("console", format!("{url}/"))));
    rows.push(("api", format!("{url}/v1, described at {url}/docs")));
    // As it was called, since `scripts/serve` runs a binary that is not on the PATH.
    let program = env::args_os().next().unwrap_or_default();
    let program = program.display();
    let flag = if url == DEFAULT_URL { String::new() } else { format!(" --url {url}") };
    rows.extend(store.map(|_| ("chat", format!("{program} chat{flag}"))));
    rows.push(("agents", format!("{program} launch{flag} codex|claude|opencode")));
    rows
}

fn found(Usage { conversations, snapshots, disk_bytes, .. }: Usage) -> String {
    let (conversations, snapshots) =
        (count(conversations, "conversation"), count(snapshots, "snapshot"));
    format!("{conversations} and {snapshots}; {} in use", HumanBytes(disk_bytes))
}

fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

fn resident_bytes(pid: u32) -> Option<u64> {
    let sizes = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let pages: u64 = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
