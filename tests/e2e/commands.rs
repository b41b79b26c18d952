//! `snapserve probe` and `snapserve snapshots` against a running server.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use axum::body::Bytes;
use axum::http::{StatusCode, Uri};
use reqwest::Method;

use crate::support::{Client, Launch, Model, Reply, Server, Value, json, user};

fn snapserve(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_snapserve"));
    command.env_clear().args(arguments).args(["--url", url]);
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// All that it printed.
#[track_caller]
fn fails(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(1), "{printed}");
    printed
}

fn conversations(server: &Client) -> Value {
    server.post("/list_conversations", json!({})).ok()["conversations"].take()
}

fn chat(server: &Client, conversation: &str, history: &str, text: &str) {
    server.chat(json!({
        "conversation_id": conversation, "history": history, "messages": [user(text)], "max_tokens": 4,
    }));
}

/// A front for `server` that alters one route's replies. It lasts as long as the runtime.
fn faulty(
    server: &Client,
    route: &'static str,
    fault: fn(&mut Reply),
) -> (String, tokio::runtime::Runtime) {
    let server = server.clone();
    let forward = async move |uri: Uri, body: Bytes| {
        let relay = move || {
            let mut reply = Reply::of(server.request(Method::POST, uri.path()).body(body));
            if uri.path() == route {
                fault(&mut reply);
            }
            (StatusCode::from_u16(reply.status).unwrap(), reply.json.to_string())
        };
        tokio::task::spawn_blocking(relay).await.unwrap()
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, axum::Router::new().fallback(forward)).into_future());
    (url, runtime)
}

#[test]
fn the_probe_passes_on_every_kind_of_model_and_leaves_nothing() {
    for (model, policy) in Model::KINDS.into_iter().zip(["every_turn", "manual_only", "every_turn"])
    {
        let server = Launch::new(model).set("--snapshot-trigger-policy", policy).start();
        let report = succeeds(&mut snapserve(&server.url, &["probe"]));
        assert!(report.contains("ok  restore") && report.ends_with("\npassed\n"), "{report}");
        assert_eq!(conversations(&server), json!([]));
    }
}

#[test]
fn the_probe_passes_on_a_busy_server() {
    let server = Server::start(Model::Hybrid);
    let endless = json!({"messages": [user("Go")], "ignore_eos": true, "max_tokens": 8000});
    for others in 1..4 {
        let start = |_| server.stream("/v1/chat/completions", endless.clone());
        let mut streams: Vec<_> = (0..others).map(start).collect();
        assert!(streams.iter_mut().all(|stream| stream.next().is_some()));
        succeeds(&mut snapserve(&server.url, &["probe"]));
    }
}

#[test]
fn the_probe_catches_a_bad_restore_and_still_cleans_up() {
    let server = Server::start(Model::Llama);
    type Fault = fn(&mut Reply);
    let faults: [(_, Fault, _); 4] = [
        (
            "/restore_snapshot",
            |r| r.json["output_ids"][7] = json!(-1),
            "the snapshot continues with",
        ),
        (
            "/restore_snapshot",
            |r| r.json["reuse"]["reused_tokens"] = json!(0),
            "only 0 of the snapshot's",
        ),
        (
            "/save_snapshot",
            |r| r.json = json!({"success": false, "message": "no\u{1b}"}),
            r"no\u001b",
        ),
        ("/generate", |r| r.json["output_ids"] = json!([]), "failed to generate"),
    ];
    for (route, fault, complaint) in faults {
        let (url, _front) = faulty(&server, route, fault);
        let report = fails(&mut snapserve(&url, &["probe"]));
        assert!(report.contains(complaint), "{report}");
        assert_eq!(conversations(&server), json!([]));
    }
}

#[test]
fn the_probe_uses_each_routes_own_key() {
    let launch =
        Launch::new(Model::Llama).args(["--api-key", "ordinary", "--admin-api-key", "admin"]);
    let mut server = launch.start();
    let key_file = launch.path("key");
    fs::write(&key_file, "\u{feff}admin\r\n").unwrap();
    let url = format!("{}/v1/", server.url);

    succeeds(
        snapserve(&url, &["probe", "--api-key", "ordinary"])
            .env("SNAPSERVE_ADMIN_API_KEY_FILE", key_file),
    );

    let report = fails(&mut snapserve(&url, &["probe", "--admin-api-key", "admin"]));
    assert!(report.contains("failed to generate") && report.contains("--api-key-file"), "{report}");
    let report = fails(snapserve(&url, &["probe"]).env("SNAPSERVE_API_KEY", "ordinary"));
    assert!(report.contains("failed to save") && report.contains("may be left behind"), "{report}");
    server.terminate();
    assert!(fails(&mut snapserve(&url, &["probe"])).contains("no answer from"));
}

#[test]
fn without_snapshots_the_probe_checks_generation_and_says_so() {
    let server = Launch::new(Model::Llama).args(["--no-enable-snapshot-persistence"]).start();
    let report = succeeds(&mut snapserve(&server.url, &["probe"]));
    assert!(report.contains("generation only"), "{report}");
}

#[test]
fn an_operator_inspects_forks_and_deletes_snapshots() {
    let server = Server::start(Model::Llama);
    let command = |line: &str| {
        snapserve(
            &server.url,
            &["snapshots"].into_iter().chain(line.split(' ')).collect::<Vec<_>>(),
        )
    };
    let run = |line: &str| succeeds(&mut command(line));
    let names = |text: String| -> Vec<String> {
        text.lines().map(|line| line.split("  ").next().unwrap().to_owned()).collect()
    };
    chat(&server, "trip", "full", "Plan a trip.");
    chat(&server, "trip", "append", "By train.");
    server.post("/restore_snapshot", json!({"conversation_id": "trip", "turn_number": 1})).ok();
    chat(&server, "trip", "append", "By boat.");

    assert_eq!(run("fork trip --turn 2 --to-branch rail"), "forked to branch rail of trip\n");
    assert_eq!(names(run("list trip")), ["SNAPSHOT", "turn 1", "turn 2", "turn 3", "branch rail"]);
    assert_eq!(names(run("tree trip")), ["* turn 1", "├─* turn 2", "* turn 3"]);
    let shown: Value = serde_json::from_str(&run("show trip --branch rail --json")).unwrap();
    assert!(run("show trip --turn 2").contains(shown["state_id"].as_str().unwrap()));

    run("fork trip --to \u{202e}copy");
    let all = run("list");
    assert!(
        all.contains(r"\u202ecopy") && !all.contains(['\u{202e}']) && !all.contains(" - "),
        "{all}"
    );
    assert_eq!(run("delete trip --turn 2"), "deleted turn 2 of trip\n");
    assert!(fails(&mut command("show trip --turn 2")).contains("HTTP 404"));
    assert_eq!(command("delete trip").output().unwrap().status.code(), Some(2));
    assert_eq!(run("delete trip --all"), "deleted trip; its forks remain: \\u202ecopy\n");
    assert!(fails(&mut command("delete trip --all")).contains("no conversation \"trip\""));
    assert_eq!(run("list trip"), "no snapshots\n");
    assert_eq!(run("verify"), "1 checked, 0 damaged\n");

    let (url, _front) = faulty(&server, "/verify_snapshots", |reply| {
        reply.json["damaged"] =
            json!([{"conversation_id": "c", "turn_number": 4, "problem": "rot"}]);
    });
    assert!(
        fails(&mut snapserve(&url, &["snapshots", "verify"])).starts_with("turn 4 of c: rot\n")
    );
}

#[test]
fn names_and_labels_cannot_steer_the_terminal_and_json_keeps_their_meaning() {
    let server = Server::start(Model::Llama);
    let (name, label) = ("\u{202e}<b>\"", "é\u{1b}[2J\u{9b}\u{202e}\nturn 9");
    chat(&server, name, "full", "Hello.");
    server.post("/save_snapshot", json!({"conversation_id": name, "snapshot_id": label})).ok();
    let command = |words: &[&str]| snapserve(&server.url, &[&["snapshots"], words].concat());
    succeeds(&mut command(&["fork", name, "--to", "copy", "--to-branch", name]));

    let listed = succeeds(&mut command(&["list", name]));
    assert!(listed.ends_with("é\\u001b[2J\\u009b\\u202e\\u000aturn 9\n"), "{listed}");
    let json = succeeds(&mut command(&["show", name, "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["snapshot_id"], label);
    for printed in [
        json,
        succeeds(&mut command(&["show", name])),
        succeeds(&mut command(&["tree", "copy"])),
        fails(&mut command(&["import", label])),
    ] {
        assert!(printed.contains("\\u202e"), "{printed}");
        assert!(!printed.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{printed:?}");
    }
}

#[test]
fn a_conversation_moves_between_servers_by_file_or_pipe() {
    let (from, to) = (Server::start(Model::Hybrid), Server::start(Model::Hybrid));
    chat(&from, "trip", "full", "Plan a trip.");
    chat(&from, "trip", "append", "By train.");
    let export = |more: &[&str]| {
        let mut command = snapserve(&from.url, &[&["snapshots", "export"], more].concat());
        command.current_dir(from.launch.path(""));
        command
    };
    let file = from.launch.path("trip.bin");
    let import = |more: &[&str]| snapserve(&to.url, &[&["snapshots", "import"], more].concat());

    assert!(
        fails(&mut export(&["unknown", "-o", "trip.bin"])).contains("HTTP 404") && !file.exists()
    );
    succeeds(&mut export(&["trip", "-o", "trip.bin"]));
    assert!(fails(&mut export(&["trip", "-o", "trip.bin"])).contains("--force"));
    let imported = succeeds(&mut import(&[file.to_str().unwrap()]));
    assert_eq!(imported, "imported turn 1 of trip\nimported turn 2 of trip\n");

    let mut sender = export(&["trip", "--turn", "2"]).stdout(Stdio::piped()).spawn().unwrap();
    let imported = succeeds(import(&["-", "--to", "a&b=c"]).stdin(sender.stdout.take().unwrap()));
    assert!(sender.wait().unwrap().success());
    assert_eq!(imported, "imported turn 2 of a&b=c\n");
    chat(&to, "a&b=c", "append", "And back.");

    File::options().write(true).open(&file).unwrap().set_len(1000).unwrap();
    assert!(fails(&mut import(&[file.to_str().unwrap(), "--to", "cut"])).contains("HTTP"));
}

#[test]
fn a_live_store_is_backed_up_and_comes_back_even_under_another_model() {
    let from = Server::start(Model::Hybrid);
    for name in ["trip", "../b", "gone"] {
        chat(&from, name, "full", "Plan a trip.");
        chat(&from, name, "append", "By train.");
    }
    let opened = from.post("/v1/conversations", json!({"metadata": {"a": "b"}})).ok();
    let folder = from.launch.path("backup");
    let folder = folder.to_str().unwrap();
    let export = |more: &[&str]| {
        snapserve(&from.url, &[&["snapshots", "export", "--all", "-o", folder], more].concat())
    };
    let first = export(&[]).output().unwrap();
    assert!(String::from_utf8(first.stderr).unwrap().contains("[4/4]"));
    from.post("/delete_conversation", json!({"conversation_id": "gone"})).ok();
    assert!(fails(&mut export(&[])).contains("--force"));

    let turns = |server: &Server, name: &str| {
        let mut turns =
            server.post("/list_turns", json!({"conversation_id": name})).ok()["turns"].take();
        let place =
            |turn: &mut Value| ["state_id", "parent", "head"].map(|field| turn[field].take());
        Vec::from_iter(turns.as_array_mut().unwrap().iter_mut().map(place))
    };
    for (model, exported, imported) in [
        (Model::Hybrid, &[][..], &[][..]),
        (Model::Llama, &[], &["--rebuild"]),
        (Model::Llama, &["--text-only"], &[]),
    ] {
        assert!(export(&[&["--force"], exported].concat()).status().unwrap().success());
        let to = Server::start(model);
        let mut import = snapserve(&to.url, &[&["snapshots", "import", folder], imported].concat());
        assert_eq!(import.output().unwrap().stdout, b"imported 3 conversations\n");
        assert_eq!((turns(&to, "../b"), turns(&to, "gone")), (turns(&from, "../b"), vec![]));
        assert_eq!(
            to.get(&format!("/v1/conversations/{}", opened["id"].as_str().unwrap())).ok(),
            opened
        );
        let next = json!({"conversation_id": "trip", "history": "append", "messages": [user("And back.")], "max_tokens": 1});
        assert_eq!(to.chat(next)["reuse"]["miss_reason"].is_null(), model == Model::Hybrid);
    }
}

#[test]
fn show_and_tree_have_the_text_the_head_the_saves_and_the_forks() {
    let server = Server::start(Model::Llama);
    chat(&server, "c", "full", "The first words");
    server.post("/save_snapshot", json!({"conversation_id": "c"})).ok();
    server
        .post("/fork_snapshot", json!({"conversation_id": "c", "to_conversation_id": "copy"}))
        .ok();
    chat(&server, "c", "append", "The second\nuser: words");
    let run = |arguments: &[&str]| {
        succeeds(&mut snapserve(&server.url, &[&["snapshots"], arguments].concat()))
    };

    let tree = run(&["tree", "c"]);
    let lines: Vec<_> = tree.lines().collect();
    assert!(lines[0].contains("saved") && lines[0].contains("The first words"), "{tree}");
    assert_eq!(lines[1], "├─* fork copy", "{tree}");
    assert!(lines[2].starts_with("* turn 2") && lines[2].contains("head"), "{tree}");
    assert!(run(&["show", "c", "--head"]).contains("user:\n  The second\n  user: words\n"));
    assert!(!run(&["show", "c", "--id", "c-t1"]).contains("second"));
    assert_eq!(run(&["delete", "c", "--head"]), "deleted turn 2\n");
}
