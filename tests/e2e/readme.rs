//! The manual's curl examples, run as they are written, on the model that `scripts/serve` serves.

use std::path::Path;
use std::process::Command;

use crate::support::{Client, Model, Server, Value};

const ADDRESS: &str = "localhost:30000";

/// The shell blocks of a page that call the server.
fn examples(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.filter(|block| block.contains(ADDRESS)).map(Into::into).collect()
}

/// The reply to each call of an example, all of which must succeed.
#[track_caller]
fn run(example: &str, client: &Client) -> Vec<Value> {
    let strict = r#"curl() { command curl -sS --fail-with-body --noproxy '*' "$@"; }"#;
    let script = format!("{strict}\n{}", example.replace(ADDRESS, &client.url));
    let output = Command::new("bash").args(["-ec", &script]).output().unwrap();
    assert!(output.status.success(), "{example}\n{output:?}");
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[track_caller]
fn assert_continues(saved: &Value, reply: &Value) {
    let all_but_the_last = saved["token_count"].as_u64().unwrap() - 1;
    assert_eq!(reply["reuse"]["reused_tokens"], all_but_the_last, "{saved}\n{reply}");
}

#[test]
fn the_readme_gets_to_a_restored_conversation() {
    let [before, after] = &examples("README.md")[..] else { panic!("not two examples") };
    let mut server = Server::start(Model::SmolLm2);
    let [_, saved] = &run(before, &server)[..] else { panic!("not a chat and a save") };
    server.kill9();
    server.restart();
    assert_continues(saved, &run(after, &server)[0]);
}

#[test]
fn the_manuals_examples_work() {
    let server = Server::start(Model::Llama);
    let [_, saved, restored] = &run(&examples("docs/api.md")[0], &server)[..] else {
        panic!("not a chat, a save and a restore")
    };
    assert_continues(saved, restored);

    let story = run(&examples("docs/controllers.md").concat(), &server);
    assert_eq!(story[5]["reuse"]["history"], "append");

    let [ingested, saved] = &run(&examples("docs/moving.md")[0], &server)[..] else {
        panic!("not a chat and a save")
    };
    assert_eq!(saved["token_count"], ingested["usage"]["prompt_tokens"]);
}
