//! Random calls against the reference tree in `bench/soak`, with kills, eviction and a full store.

use std::process::Command;

use crate::support::*;

/// `run` is the seed, the calls, the share of them that is killed, and any flags. Gives the tally.
pub fn tally_of(model: Model, run: &[&str]) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(python("").get_program())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-B", "-m", "bench.soak.explore", env!("CARGO_BIN_EXE_snapserve"), &model.path()])
        .arg(folder.path())
        .args(run)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn explore(model: Model, seed: u32) {
    let tally = tally_of(model, &[&seed.to_string(), "500", "0.04"]);
    for (event, least) in
        [("kills", 10), ("markers seen to be gone", 300), ("refused with 409", 10)]
    {
        assert!(tally[event].as_u64() > Some(least), "{tally}");
    }
}

#[test]
fn a_hybrid_models_conversations_agree_with_the_reference_tree() {
    explore(Model::Hybrid, 1);
}

#[test]
fn an_attention_models_conversations_agree_with_the_reference_tree() {
    explore(Model::Llama, 2);
}
