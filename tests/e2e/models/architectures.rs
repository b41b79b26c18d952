//! Restores and exactness on the architectures that people run. The table in `docs/models.md` says
//! what each test finds.

use std::path::Path;

use proptest::test_runner::{RngAlgorithm, TestRng};

use super::invariance::every_way_agrees;
use crate::support::*;

/// Longer than any window of theirs, but for Llama 4's chunks.
const PROMPT_BYTES: usize = 560;

fn launch(name: &'static str) -> Launch {
    Launch::new(Model::Architecture(name)).set("--context-length", "1024")
}

/// The cells of an architecture's row in the manual, after its name and its description.
fn documented(name: &str) -> Vec<String> {
    let rows = table();
    let row = rows.into_iter().find(|cells| cells[0] == format!("`{name}`"));
    row.unwrap_or_else(|| panic!("docs/models.md has no row for {name}")).split_off(2)
}

fn table() -> Vec<Vec<String>> {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/models.md");
    let page = std::fs::read_to_string(page).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with("Architectures")).unwrap();
    let cells = |row: &str| row.trim_matches('|').split('|').map(|it| it.trim().into()).collect();
    section.lines().filter(|line| line.starts_with("| `")).map(cells).collect()
}

fn check(name: &'static str) {
    let mut server = launch(name).start();
    let is_invariant = server.get("/server_info").ok()["batch_invariant"] == true;
    let is_whole = server.log().contains("every turn stores all of it");
    let runs_alone = server.log().contains("so they take turns");
    let words = |holds, yes, no| if holds { yes } else { no };
    let found = [
        words(is_whole, "whole", "in pieces"),
        words(is_invariant, "yes", "no"),
        words(runs_alone, "no", "yes"),
    ];
    assert_eq!(documented(name), found, "{name}");

    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, PROMPT_BYTES));
    chat.save(&server);
    let next =
        |server: &Server| chat.clone().say_with(server, "Go on.", json!({"store": false})).reused();
    let warm = next(&server).output();
    server.post("/v1/embeddings", json!({"input": "Hello"})).ok();
    server.kill9();
    server.launch = server.launch.clone().set("--context-length", "2048");
    server.restart();
    assert_eq!(next(&server).output(), warm, "{name}");

    if is_invariant {
        let mut random =
            TestRng::from_seed(RngAlgorithm::ChaCha, blake3::hash(name.as_bytes()).as_bytes());
        every_way_agrees(|| launch(name).set("--context-length", "8192"), 1, &mut random, name);
    }
}

macro_rules! architectures {
    ($($test:ident: $name:literal,)+) => {
        const TESTED: &[&str] = &[$($name),+];
        $(#[test] fn $test() { check($name) })+
    };
}

architectures! {
    deepseek2_comes_back_exactly: "deepseek2",
    deepseek32_comes_back_exactly: "deepseek32",
    gemma3n_comes_back_exactly: "gemma3n",
    gemma4_comes_back_exactly: "gemma4",
    gpt_oss_comes_back_exactly: "gpt-oss",
    gpt_oss_in_f16_comes_back_exactly: "gpt-oss-f16",
    kimi_linear_comes_back_exactly: "kimi-linear",
    lfm2_comes_back_exactly: "lfm2",
    lfm2_with_a_window_comes_back_exactly: "lfm2-window",
    llama4_comes_back_exactly: "llama4",
    minimax_01_comes_back_exactly: "minimax-01",
    nemotron_h_comes_back_exactly: "nemotron-h",
    phi3_comes_back_exactly: "phi3",
    plamo2_comes_back_exactly: "plamo2",
    qwen35_comes_back_exactly: "qwen35",
    qwen35moe_comes_back_exactly: "qwen35moe",
}

#[test]
fn the_manual_lists_no_architecture_that_is_not_tested() {
    let listed = Vec::from_iter(table().into_iter().map(|cells| cells[0].replace('`', "")));
    assert_eq!(listed, TESTED);
}

#[test]
fn a_state_is_not_restored_under_the_other_set_of_rope_factors() {
    let mut server = launch("phi3").set("--context-length", "4096").start();
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 100));
    // The second is longer than the context in which a state's layout is learnt.
    for context_length in ["4097", "9000"] {
        server.launch = server.launch.clone().set("--context-length", context_length);
        server.restart();
        let refusal = server.post("/restore_snapshot", json!({"conversation_id": "c"}));
        let refusal = refusal.error(409, "incompatible");
        assert!(refusal.contains("rope_factors_short") && refusal.contains("rope_factors_long"));
        let turn = chat.clone().say_with(&server, "Go on.", json!({"store": false}));
        assert_eq!(turn.reply["reuse"]["miss_reason"], "incompatible");
    }
}

#[test]
fn a_model_that_batches_wrongly_answers_beside_others_as_it_does_alone() {
    let server = launch("plamo2").start();
    let answer = |topic| {
        let extra = json!({"max_tokens": 200, "ignore_eos": true, "reuse": "off"});
        Dialogue::default().say_with(&server, filler(topic, 50), extra).output()
    };
    // These leave the first slots idle, with states in them.
    let alone = [1, 2].map(answer);
    let together = std::thread::scope(|threads| {
        [1, 2].map(|topic| threads.spawn(move || answer(topic))).map(|it| it.join().unwrap())
    });
    assert!(together == alone);
}

#[test]
fn what_was_measured_is_remembered_until_a_setting_changes() {
    let launch = launch("minimax-01");
    let launch = launch.clone().set("--model-cache-dir", launch.path("model-cache"));
    let measures = |launch: &Launch| {
        let server = launch.start();
        assert_eq!(server.get("/server_info").ok()["batch_invariant"], false);
        server.log().contains("measuring whether results depend on the batch")
    };
    let quantised = launch.clone().set("--kv-cache-dtype", "q8_0");
    assert_eq!([&launch, &launch, &quantised].map(measures), [true, false, true]);
}

#[test]
fn an_embedding_that_the_engine_cannot_give_is_refused_and_stops_nobody() {
    let server = launch("wide-output").start();
    let worker = server.worker_pid();
    server.post("/v1/embeddings", json!({"input": "Hello"})).error(501, "unsupported");
    Dialogue::default().say(&server, "Hello");
    assert_eq!(server.worker_pid(), worker);
}
