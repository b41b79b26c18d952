//! The official `openai` package, unchanged, keeps its conversation's state across restarts.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::support::{Launch, Model, Server, Value, json, python, run_client};

/// The previous reply's last token, which was sampled but never evaluated, its end of turn, and
/// the line break after that.
const CLOSING_TOKENS: u64 = 3;

fn ten_turns_with_a_restart_before_each(model: Model, style: &str) {
    let mut command = python("openai_chat.py");
    command.arg(style).env("NO_PROXY", "127.0.0.1").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut client = command.spawn().unwrap();
    let mut addresses = client.stdin.take().unwrap();
    let mut reports = BufReader::new(client.stdout.take().unwrap()).lines();

    let mut server = Server::start(model);
    let mut history = 0;
    for turn in 0..10 {
        server.restart();
        writeln!(addresses, "{}", server.url).unwrap();
        let line = reports.next().expect("the client failed").unwrap();
        let report: Value = serde_json::from_str(&line).unwrap();
        let count = |key: &str| report[key].as_u64().unwrap();

        if turn == 0 {
            assert_eq!(count("cached"), 0);
        } else {
            let alone = json!({"messages": [report["added"]]});
            let new = server.post("/tokenize_chat", alone).ok()["token_count"].as_u64().unwrap();
            let computed = count("prompt") - count("cached");
            assert!(count("prompt") > history, "{model:?} lost its history: {line}");
            assert!(computed <= new + CLOSING_TOKENS, "{model:?}, {new} new: {line}");
        }
        history = count("total");
    }
    assert!(client.wait().unwrap().success());
}

#[test]
fn a_chat_computes_only_its_new_message() {
    let sentence_piece = Model::Generated("llama2");
    for model in Model::KINDS.into_iter().chain([sentence_piece]) {
        ten_turns_with_a_restart_before_each(model, "plain");
    }
}

#[test]
fn a_streamed_chat_computes_only_its_new_message() {
    ten_turns_with_a_restart_before_each(Model::Hybrid, "streaming");
}

#[test]
fn a_tool_call_loop_computes_only_its_new_message() {
    for model in [Model::Qwen3, Model::HybridAgent] {
        ten_turns_with_a_restart_before_each(model, "tools");
    }
}

#[test]
fn a_chain_of_responses_computes_only_its_new_input() {
    for model in [Model::Llama, Model::Hybrid] {
        ten_turns_with_a_restart_before_each(model, "responses");
    }
}

#[test]
fn each_state_route_works_under_strict_validation() {
    let server = Launch::new(Model::Qwen3).set("--context-length", "1024").start();
    let checked = run_client("openai_state.py", &json!({"url": server.url, "context": 1024}));
    assert_eq!(checked.as_array().unwrap().len(), 10, "{checked}");
}
