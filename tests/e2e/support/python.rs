//! The scripts in `tests/python`, run in the environments that `scripts/test` installs.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Value, dev_cache};

pub fn script_path(script: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python").join(script)
}

pub fn python(script: &str) -> Command {
    python_of("python", script)
}

/// With a current `openai`, which SGLang's environment cannot have.
pub fn client_python(script: &str) -> Command {
    python_of("python-clients", script)
}

fn python_of(environment: &str, script: &str) -> Command {
    let interpreter = dev_cache().join(environment).join("bin/python");
    assert!(interpreter.exists(), "{interpreter:?} is missing; scripts/test installs it");
    let mut command = Command::new(interpreter);
    command.arg(script_path(script)).env("OMP_NUM_THREADS", "1").env("PYTHONUTF8", "1");
    command
}

/// Gives the script JSON on its standard input, and returns the JSON that it prints.
#[track_caller]
pub fn run_python(script: &str, input: &Value) -> Value {
    run(python(script), input)
}

/// `run_python` in the environment of `client_python`.
#[track_caller]
pub fn run_client(script: &str, input: &Value) -> Value {
    run(client_python(script), input)
}

#[track_caller]
fn run(mut script: Command, input: &Value) -> Value {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.to_string().as_bytes()).unwrap();
    stdin.rewind().unwrap();
    let output = script.stdin(stdin).output().unwrap();
    assert!(output.status.success(), "{script:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
