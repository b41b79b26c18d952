//! Runs `tests/browser`, which drives the console in Chromium.

use std::process::Command;

use crate::families::parrot;
use crate::support::json;

const REPLY: &str = "<i>Hello</i><img src=y onload=f()>";

#[test]
fn the_console_works_in_chromium() {
    let launch = parrot(json!({"reply": format!("{REPLY}<|im_end|>")}));
    let output = Command::new("scripts/offline")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .arg(concat!("BINARY=", env!("CARGO_BIN_EXE_snapserve")))
        .arg(format!("MODEL={}", launch.path("parrot.gguf").display()))
        .arg(format!("REPLY={REPLY}"))
        .args(["node", "--test", "--test-reporter=spec", "tests/browser/console.test.js"])
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}
