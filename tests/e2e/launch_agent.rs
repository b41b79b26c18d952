//! `snapserve launch`, with stand-ins for the agents that print what they were started with.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::*;

const KEY: &str = "a-key-for-this-test";
/// Needs quoting in TOML and in JSON.
const NAME: &str = r#"team/"tiny" 1.5"#;
const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/agent.sh");

fn server() -> Server {
    let launch = Launch::new(Model::Llama).set("--served-model-name", NAME).set("--api-key", KEY);
    let programs = launch.path("bin");
    fs::create_dir(&programs).unwrap();
    fs::create_dir(launch.path("home")).unwrap();
    for agent in ["codex", "claude", "opencode"] {
        symlink(STAND_IN, programs.join(agent)).unwrap();
    }
    launch.set("--context-length", "4096").start()
}

fn launch(server: &Server, agent: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_snapserve"));
    let home = server.launch.path("home");
    command.env_clear().env("PATH", server.launch.path("bin")).env("HOME", &home).current_dir(home);
    command.args(["launch", agent]).env("SNAPSERVE_URL", &server.url);
    command
}

struct Started {
    arguments: Vec<String>,
    environment: HashMap<String, String>,
}

#[track_caller]
fn start(command: &mut Command) -> Started {
    let output = command.output().unwrap();
    let [arguments, environment] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(7), "not the agent's exit code: {environment}");
    assert!(!arguments.contains(KEY), "{arguments}");
    assert_eq!(fs::read_dir(command.get_current_dir().unwrap()).unwrap().count(), 0);
    let variables = environment.lines().filter_map(|line| line.split_once('='));
    Started {
        arguments: arguments.lines().map(Into::into).collect(),
        environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
    }
}

#[track_caller]
fn fails(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    message
}

#[test]
fn codex_gets_a_provider_and_then_the_users_arguments() {
    let server = server();
    let own = ["exec", "--url", "two words"];
    let started = start(launch(&server, "codex").args(["--api-key", KEY]).args(own));

    let (overrides, rest) = started.arguments.split_at(started.arguments.len() - own.len());
    assert_eq!(rest, own);
    assert!(overrides.iter().step_by(2).all(|flag| flag == "-c"), "{overrides:?}");
    let lines = Vec::from_iter(overrides.iter().skip(1).step_by(2).cloned());
    let settings: Value = toml::from_str(&lines.join("\n")).unwrap();
    let provider = &settings["model_providers"][settings["model_provider"].as_str().unwrap()];
    assert_eq!(settings["model"], NAME);
    assert_eq!(settings["model_context_window"], 4096);
    assert_eq!(provider["base_url"], format!("{}/v1", server.url));
    assert_eq!(provider["wire_api"], "responses");
    assert_eq!(started.environment[provider["env_key"].as_str().unwrap()], KEY);
}

#[test]
fn claude_code_gets_our_address_and_key_in_place_of_the_users() {
    let server = server();
    let mut command = launch(&server, "claude");
    command.args(["--url", &format!("{}/v1", server.url), "--api-key", KEY, "-p", "Hello"]);
    command.envs([("ANTHROPIC_API_KEY", "theirs"), ("CLAUDE_CODE_USE_BEDROCK", "1")]);
    let Started { arguments, environment } = start(command.env("EDITOR", "ed"));

    assert_eq!(arguments, ["-p", "Hello"]);
    for (name, value) in [
        ("ANTHROPIC_BASE_URL", Some(&*server.url)),
        ("ANTHROPIC_AUTH_TOKEN", Some(KEY)),
        ("ANTHROPIC_MODEL", Some(NAME)),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", Some(NAME)),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", Some("4096")),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", Some("512")),
        ("ANTHROPIC_API_KEY", None),
        ("CLAUDE_CODE_USE_BEDROCK", None),
        ("EDITOR", Some("ed")),
    ] {
        assert_eq!(environment.get(name).map(String::as_str), value, "{name}");
    }
}

#[test]
fn opencode_gets_a_provider_beside_the_users_own() {
    let server = server();
    let own = json!({"model": "other/large", "provider": {"other": {"name": "Other"}}});
    let mut command = launch(&server, "opencode");
    command.env("SNAPSERVE_API_KEY", KEY).env("OPENCODE_CONFIG_CONTENT", own.to_string());
    let Started { arguments, environment } = start(command.args(["--", "--help"]));

    assert_eq!(arguments, ["--help"]);
    let settings: Value = serde_json::from_str(&environment["OPENCODE_CONFIG_CONTENT"]).unwrap();
    let provider = &settings["provider"]["snapserve"];
    assert_eq!(settings["model"], format!("snapserve/{NAME}"));
    assert_eq!(settings["provider"]["other"], own["provider"]["other"]);
    assert_eq!(provider["options"]["baseURL"], format!("{}/v1", server.url));
    assert_eq!(provider["models"][NAME]["limit"], json!({"context": 4096, "output": 512}));
    assert_eq!(environment[provider["env"][0].as_str().unwrap()], KEY);

    let message = fails(command.env("OPENCODE_CONFIG_CONTENT", "[]"));
    assert!(message.contains("$OPENCODE_CONFIG_CONTENT is not a JSON object"), "{message}");
}

#[test]
fn opencode_is_told_that_a_model_sees() {
    let mut server = server();
    let modalities = |server: &Server| {
        let started = start(launch(server, "opencode").env("SNAPSERVE_API_KEY", KEY));
        let settings = &started.environment["OPENCODE_CONFIG_CONTENT"];
        let settings: Value = serde_json::from_str(settings).unwrap();
        settings["provider"]["snapserve"]["models"][NAME]["modalities"]["input"].clone()
    };
    assert_eq!(modalities(&server), Value::Null);
    server.launch = server.launch.clone().set("--model-path", Model::Seeing("qwen").path());
    server.restart();
    assert_eq!(modalities(&server), json!(["text", "image"]));
}

#[test]
fn a_missing_key_agent_or_server_is_named() {
    let mut server = server();
    let mut command = launch(&server, "claude");

    let message = fails(&mut command);
    assert!(message.contains("give the key with --api-key-file"), "{message}");

    fs::remove_file(server.launch.path("bin/claude")).unwrap();
    let message = fails(command.args(["--api-key", KEY]));
    assert!(message.contains("`claude` is not on the PATH"), "{message}");
    assert!(message.contains("npm install -g @anthropic-ai/claude-code"), "{message}");

    server.terminate();
    let message = fails(&mut command);
    assert!(message.contains(&format!("no answer from {}", server.url)), "{message}");
}
