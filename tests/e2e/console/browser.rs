//! Runs `tests/browser`, which drives the console in Chromium.

use std::process::Command;

use crate::families::parrot;
use crate::support::{Model, dev_cache, json};

const REPLY: &str = "<i>Hello</i><img src=y onload=f()>";

fn run(stories: &str) {
    let model = parrot(json!({"reply": format!("{REPLY}<|im_end|>")}));
    let other_model = parrot(json!({"reply": "Other<|im_end|>"}));
    let output = Command::new("scripts/offline")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .arg(concat!("BINARY=", env!("CARGO_BIN_EXE_snapserve")))
        .arg(format!("MODEL={}", model.path("parrot.gguf").display()))
        .arg(format!("OTHER_MODEL={}", other_model.path("parrot.gguf").display()))
        .arg(format!("SEEING_MODEL={}", Model::Seeing("qwen").path()))
        .arg(format!("REPLY={REPLY}"))
        .arg(format!("WEED={}", dev_cache().join("seaweedfs/bin/weed").display()))
        .args(["node", "--test", "--test-reporter=spec"])
        .arg(format!("tests/browser/{stories}.test.js"))
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn the_chat_loses_nothing_in_chromium() {
    run("chat");
}

#[test]
fn pictures_are_attached_and_shown_in_chromium() {
    run("pictures");
}

#[test]
fn the_tree_is_true_in_chromium() {
    run("tree");
}

#[test]
fn the_lists_work_on_every_store_in_chromium() {
    run("lists");
}

#[test]
fn the_other_screens_work_in_chromium() {
    run("screens");
}
