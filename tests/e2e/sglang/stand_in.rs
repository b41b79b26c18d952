//! The stand-in for SGLang, and its journal.

use std::fs;

use rustix::process::Pid;

use crate::support::{Client, Launch, Server, Value, json, wait_for};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/sglang_stand_in.py");

pub fn launch() -> Launch {
    launch_with(&[])
}

/// `words` are part of `--worker-command`.
pub fn launch_with(words: &[&str]) -> Launch {
    let launch = super::fronting("org/model", &[&[SCRIPT], words].concat());
    let (journal, quirks) = (launch.path("journal"), launch.path("quirks"));
    fs::write(&journal, "").unwrap();
    fs::write(&quirks, "").unwrap();
    launch.env("STAND_IN_JOURNAL", journal).env("STAND_IN_QUIRKS", quirks)
}

/// Takes effect at once, in a running stand-in too.
pub fn set_quirk(launch: &Launch, quirk: &str) {
    fs::write(launch.path("quirks"), quirk).unwrap();
}

/// The journal's entries that have this field.
pub fn noted(launch: &Launch, field: &str) -> Vec<Value> {
    let journal = fs::read_to_string(launch.path("journal")).unwrap();
    let entries = journal.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    entries.filter(|entry| entry.get(field).is_some()).collect()
}

/// How the latest stand-in was started: its `arguments`, `config` and `environment`.
pub fn started(launch: &Launch) -> Value {
    noted(launch, "arguments").pop().unwrap()
}

/// The latest stand-in, its keeper, and its two helpers.
pub fn pids(launch: &Launch) -> Vec<Pid> {
    let pids: Vec<i32> = serde_json::from_value(started(launch)["pids"].take()).unwrap();
    pids.into_iter().flat_map(Pid::from_raw).collect()
}

pub fn generation(tokens: i32) -> Value {
    json!({"text": "Hello", "sampling_params": {"max_new_tokens": tokens}})
}

/// Outlasts any test.
pub fn endless() -> Value {
    generation(1_000_000)
}

#[track_caller]
pub fn assert_generates(server: &Server) {
    assert_eq!(server.post("/generate", generation(3)).ok()["output_ids"], json!([1, 2, 3]));
}

pub fn wait_for_successor(server: &Client, dead: Pid) {
    wait_for("a new worker", || {
        let pid = server.get("/server_info").ok()["worker_pid"].as_i64();
        pid.filter(|&pid| pid != i64::from(dead.as_raw_pid()))
    });
}
