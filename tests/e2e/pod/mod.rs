//! Pod snapshots: the memory saver, forward-pass metrics, the agent's protocol, and real CRIU.

mod agent;
pub mod criu;
mod forward_passes;
mod memory_saver;
mod standby;

use std::collections::HashSet;
use std::fs;

use crate::support::{Client, Reply, Value, json, user};

/// Starts a conversation, or with `history: "append"` continues it.
fn say(server: &Client, conversation: &str, history: &str, text: &str) -> Reply {
    let request = json!({
        "conversation_id": conversation, "history": history, "messages": [user(text)],
        "max_tokens": 12, "ignore_eos": true, "temperature": 0, "logprobs": true, "top_logprobs": 3,
    });
    server.post("/v1/chat/completions", request)
}

/// All of a next turn that must not depend on where its state has been.
#[track_caller]
fn next_turn(server: &Client, conversation: &str) -> Value {
    let reply = say(server, conversation, "append", "And then?").ok();
    let reuse = &reply["reuse"];
    assert!(reuse["reused_tokens"].as_u64() > Some(12), "it started cold: {reuse}");
    json!([reply["choices"], reuse["reused_tokens"], reuse["computed_tokens"]])
}

/// The local ports of a process's TCP sockets: all of them, or only those that listen.
fn tcp_ports(pid: i32, only_listening: bool) -> Vec<u16> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let open: HashSet<_> = descriptors.flat_map(|fd| fs::read_link(fd?.path())).collect();
    let tables =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
        .filter(|row| open.contains(std::path::Path::new(&format!("socket:[{}]", row[9]))))
        .filter(|row| !only_listening || row[3] == "0A")
        .map(|row| u16::from_str_radix(row[1].split_once(':').unwrap().1, 16).unwrap())
        .collect()
}

fn children(pid: i32) -> Vec<i32> {
    let output =
        std::process::Command::new("pgrep").args(["-P", &pid.to_string()]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(|pid| pid.parse().unwrap()).collect()
}

fn is_alive(pid: i32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}

/// Changes weights in place, which keeps the file's name, inode and size.
fn tamper_with(model: &std::path::Path) {
    use std::os::unix::fs::FileExt;

    let file = fs::File::options().write(true).open(model).unwrap();
    file.write_all_at(b"tampered", file.metadata().unwrap().len() - 64).unwrap();
}
