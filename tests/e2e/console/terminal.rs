//! The first minute in a terminal: the start's summary, `--help`, `chat` and `why`.

use std::io::{Seek, Write};
use std::process::Command;

use super::dated;
use crate::families::parrot;
use crate::support::*;

/// Whether it succeeded, its standard output, and its standard error.
fn run(server: &Server, arguments: &[&str], input: &str) -> (bool, String, String) {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_snapserve"));
    command.env_clear().env("SNAPSERVE_URL", &server.url).args(arguments).stdin(stdin);
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

#[test]
fn chat_goes_on_after_a_restart_and_the_start_says_what_it_found() {
    let launch = parrot(json!({"reply": "Hello\u{1b}[2J\nthere<|im_end|>"}));
    let mut server = launch.set("--api-key", "api").set("--admin-api-key", "admin").start();
    let console = format!("console: {}/\n", server.url);
    for row in [
        "model: ",
        "context: 8,192 tokens",
        "memory: ",
        "store: ",
        "found: 0 conversations",
        &console,
    ] {
        assert!(server.log().contains(row), "{row}");
    }
    let chat = ["chat", "trip", "--api-key", "api", "--admin-api-key", "admin"];
    let with_system = [&chat[..], &["--system", "Be brief."]].concat();

    let (_, replies, notes) = run(&server, &with_system, "One\n\nTwo\n");
    assert_eq!(replies, "Hello\\u001b[2J\nthere\n".repeat(2), "{notes}");
    server.restart();
    assert!(server.log().contains("found: 1 conversation and 2 snapshots"));

    let (succeeded, _, notes) = run(&server, &chat, "Three\n");
    assert!(succeeded && notes.contains("Going on with \"trip\""), "{notes}");
    assert!(notes.contains("[turn 3: ") && notes.contains("tokens reused"), "{notes}");
    let said = server.with_key("admin").get("/get_messages?conversation_id=trip").ok();
    let contents = [0, 1, 3, 5].map(|index| said["messages"][index]["content"].as_str().unwrap());
    assert_eq!(contents, ["Be brief.", "One", "Two", "Three"]);

    for (arguments, complaint) in [(&with_system[..], "--system"), (&chat[..2], "--admin-api-key")]
    {
        let (succeeded, _, notes) = run(&server, arguments, "Four\n");
        assert!(!succeeded && notes.contains(complaint), "{notes}");
    }
}

#[test]
fn why_ranks_the_causes_and_lets_no_text_steer_the_terminal() {
    let server = Server::start(Model::Llama);
    assert!(run(&server, &["--help"], "").1.starts_with("Examples:"));
    assert!(run(&server, &["why"], "").1.contains("No request has finished"));
    for day in ["Sunday", "Monday", "\u{1b}[2JFriday"] {
        server.chat(dated(day, json!({"prompt_cache_key": "run"})));
    }

    let (_, text, _) = run(&server, &["why"], "");
    assert!(text.contains("1. system prompt: `Monday` became `\\u001b[2JFriday`"), "{text}");
    assert!(
        text.contains("tokens computed again, 2 times") && text.contains("an estimated"),
        "{text}"
    );
    assert!(run(&server, &["why", "--session", "other"], "").1.contains("Nothing broke"));
    let report: Value = serde_json::from_str(&run(&server, &["why", "--json"], "").1).unwrap();
    assert_eq!(report["causes"][0]["requests"], 2);
}
