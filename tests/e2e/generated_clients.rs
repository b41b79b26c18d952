//! Clients that are generated from the committed spec, with their generators' usual settings.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::support::{Model, Server, client_python, dev_cache};

const SPEC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi/openapi.json");

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().expect("scripts/test installs it");
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn a_python_controller_keeps_its_story_through_crashes() {
    let folder = tempfile::tempdir().unwrap();
    let tools = dev_cache().join("python-clients/bin");
    run(Command::new(tools.join("openapi-python-client"))
        .args(["generate", "--fail-on-warning", "--meta", "none", "--path", SPEC])
        .args(["--output-path", "snapserve_client"])
        // It warns unless it finds its ruff.
        .env("PATH", &tools)
        .current_dir(&folder));

    let mut command = client_python("generated_client.py");
    command.env("PYTHONPATH", folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut controller = command.spawn().unwrap();
    let mut addresses = controller.stdin.take().unwrap();
    let mut server = Server::start(Model::HybridAgent);
    writeln!(addresses, "{}", server.url).unwrap();
    let mut crashes = 0;
    for _ in BufReader::new(controller.stdout.take().unwrap()).lines() {
        server.kill9();
        server.restart();
        writeln!(addresses, "{}", server.url).unwrap();
        crashes += 1;
    }

    assert!(controller.wait().unwrap().success());
    assert_eq!(crashes, 3);
}

#[test]
fn the_typescript_types_fit_a_controllers_code() {
    let folder = tempfile::tempdir().unwrap();
    let tool = |name: &str| {
        let mut command =
            Command::new(format!("{}/node_modules/.bin/{name}", env!("CARGO_MANIFEST_DIR")));
        command.current_dir(&folder);
        command
    };
    fs::write(folder.path().join("usage.ts"), include_str!("../typescript/usage.ts")).unwrap();

    run(tool("openapi-typescript").args([SPEC, "--output", "api.ts"]));
    run(tool("tsc").args(["--strict", "--noEmit", "--lib", "es2022", "usage.ts"]));
}
