//! The harness: the real binary, on a free port, with a store of its own.
//!
//! ```ignore
//! let mut server = Server::start(Model::Llama);
//! let reply = server.chat(json!({"messages": [user("Hello")], "max_tokens": 8}));
//! server.post("/save_snapshot", json!({"rid": reply["id"]})).ok();
//! server.kill9();
//! server.restart();
//! ```

mod client;
mod dialogue;
mod models;
mod python;
mod server;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use client::{Client, Reply};
pub use dialogue::*;
pub use models::Model;
pub use python::{client_python, python, run_client, run_python};
pub use serde_json::{Value, json};
pub use server::{Launch, Server};

/// Generous, because it only bounds a test that has already failed.
pub const DEADLINE: Duration = Duration::from_secs(420);

pub fn user(content: impl Into<String>) -> Value {
    json!({"role": "user", "content": content.into()})
}

/// Polls until `check` gives a value, and fails the test if it never does.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Where `scripts/test` installs what the tests need.
pub fn dev_cache() -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    cache.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cache")).join("snapserve-dev")
}

/// Every file below `folder`. One that goes while it is listed is left out.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}
