//! The control directory, with the test as the snapshot agent. A process cannot tell a real restore
//! from a `restore-complete` that simply appears, so these need no CRIU.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{children, is_alive, say, tamper_with, tcp_ports};
use crate::support::{Client, Launch, Model, Server, json, wait_for};

fn snapshot_mode(launch: Launch) -> Launch {
    fs::create_dir(launch.path("control")).unwrap();
    launch.clone().env("SNAPSHOT_CONTROL_DIR", launch.path("control"))
}

fn write(launch: &Launch, name: &str, content: &str) {
    fs::write(launch.path("control").join(name), content).unwrap();
}

fn has(launch: &Launch, name: &str) -> bool {
    launch.path("control").join(name).exists()
}

/// A server that has announced that it may be captured.
fn waiting(launch: &Launch) -> Server {
    let server = launch.spawn();
    wait_for("the server to wait for capture", || {
        assert!(is_alive(server.pid().as_raw_pid()), "it stopped");
        server.log().contains("ready for a snapshot").then_some(())
    });
    assert!(has(launch, "ready-for-snapshot"));
    server
}

/// The log of a waiting server that must give up after this sentinel, leaving nothing behind.
#[track_caller]
fn last_words(mut server: Server, sentinel: &str) -> String {
    let workers = children(server.pid().as_raw_pid());
    write(&server.launch, sentinel, "");
    assert_eq!(server.wait().code(), Some(1));
    assert!(!has(&server.launch, "snapserve-restore-ready") && !server.launch.store().exists());
    assert!(!workers.into_iter().any(is_alive));
    server.log()
}

#[test]
fn stale_sentinels_are_removed_and_the_server_waits_with_nothing_open() {
    let launch = snapshot_mode(Launch::new(Model::Hybrid));
    let stale =
        ["restore-complete", "restore-failed", "snapshot-complete", "snapserve-restore-ready"];
    stale.iter().for_each(|name| write(&launch, name, ""));

    let mut server = waiting(&launch);
    assert!(!stale.iter().any(|name| has(&launch, name)));
    assert_eq!(tcp_ports(server.pid().as_raw_pid(), false), [0; 0]);
    assert!(!launch.store().exists());

    write(&launch, "snapshot-complete", "");
    assert_eq!(server.wait().code(), Some(0));
}

#[test]
fn a_restored_server_takes_allowed_names_and_skips_the_rest() {
    let launch =
        snapshot_mode(Launch::new(Model::Mamba2)).env("POD_UID", "old").env("POD_NAMESPACE", "ns");
    let mut server = waiting(&launch);
    let env = json!({
        "SNAPSERVE_SNAPSHOT_DIR": launch.path("other"), "POD_NAME": "new", "POD_UID": null,
        "SNAPSERVE_THREADS": "2", "DYN_FORWARDPASS_METRIC_PORT": "0",
    });
    write(&launch, "restore-context.json", &json!({"env": env}).to_string());
    write(&launch, "restore-complete", "");
    server.wait_until_ready();
    wait_for("the announcement", || has(&launch, "snapserve-restore-ready").then_some(()));

    say(&server, "c", "full", "Hello").ok();
    let info = server.get("/server_info").ok();
    let seen =
        ["restored", "pod_name", "pod_uid", "pod_namespace", "threads"].map(|key| &info[key]);
    assert_eq!(json!(seen), json!([true, "new", null, "ns", 1]));
    assert!(launch.path("other").exists() && !launch.store().exists());
    assert!(server.log().contains(r#"["DYN_FORWARDPASS_METRIC_PORT", "SNAPSERVE_THREADS"]"#));
    assert_eq!(tcp_ports(server.pid().as_raw_pid(), true).len(), 1);

    assert!(server.terminate().success());
    assert!(has(&launch, "restore-complete") && !has(&launch, "snapserve-restore-ready"));
}

#[test]
fn under_the_agents_proxy_the_environment_comes_from_process_one() {
    let launch = snapshot_mode(Launch::new(Model::Llama));
    let proxy = launch.path("control/snapshot-restore-proxy");
    assert!(Command::new("cp").arg("/bin/sh").arg(&proxy).status().unwrap().success());
    let log = launch.path("log");
    let serve = launch.command();
    let mut pod = Command::new("unshare")
        .args(["--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"])
        .arg(proxy)
        .args(["-c", r#"POD_NAME=captured timeout 300 "$@"; exit"#, "proxy"])
        .arg(serve.get_program())
        .args(serve.get_args())
        .env("SNAPSHOT_CONTROL_DIR", launch.path("control"))
        .env("POD_NAME", "from-the-proxy")
        .stderr(fs::File::create(&log).unwrap())
        .spawn()
        .unwrap();
    let mut await_file = |name| {
        wait_for(name, || {
            assert!(pod.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            has(&launch, name).then_some(())
        })
    };

    await_file("ready-for-snapshot");
    write(&launch, "restore-context.json", "malformed, and never read");
    write(&launch, "restore-complete", "");
    await_file("snapserve-restore-ready");

    let log = fs::read_to_string(&log).unwrap();
    let url = log.split_once("listening on ").unwrap().1.split_whitespace().next().unwrap();
    let info = Client::new(url).get("/server_info").ok();
    pod.kill().unwrap();
    pod.wait().unwrap();
    assert_eq!(info["pod_name"], "from-the-proxy");
}

#[test]
fn standby_loads_nothing_and_hands_over_only_the_allowed_names() {
    let launch = snapshot_mode(Launch::model_path("/no/such/model"))
        .env("DYN_SNAPSHOT_RESTORE_STANDBY", "1")
        .env("SNAPSERVE_PORT", "8080")
        .env("SNAPSERVE_API_KEY", "hunter2")
        .env("DYN_FPM_TRACE", "1");
    let mut server = launch.spawn();
    let path = launch.path("control/restore-context.json");
    let text = wait_for("the context file", || fs::read_to_string(&path).ok());

    let env = &serde_json::from_str::<serde_json::Value>(&text).unwrap()["env"];
    let mut names: Vec<_> = env.as_object().unwrap().keys().map(String::as_str).collect();
    names.sort_unstable();
    assert_eq!(
        names.join(" "),
        "CONTAINER_NAME POD_NAME POD_NAMESPACE POD_UID SNAPSERVE_HOST SNAPSERVE_PORT \
         SNAPSERVE_SNAPSHOT_DIR SNAPSERVE_SNAPSHOT_REMOTE"
    );
    assert_eq!([&env["SNAPSERVE_PORT"], &env["SNAPSERVE_HOST"]], [&json!("8080"), &json!(null)]);
    assert!(children(server.pid().as_raw_pid()).is_empty());
    assert!(server.terminate().success());
}

#[test]
fn a_failed_restore_or_a_malformed_context_file_is_fatal() {
    let launch = snapshot_mode(Launch::new(Model::Llama));
    let log = last_words(waiting(&launch), "restore-failed");
    assert!(log.contains("the snapshot agent wrote restore-failed"), "{log}");

    for (context, complaint) in [
        (r#"{"env": {"SNAPSERVE_PORT": 80"#, "restore-context.json is malformed"),
        (r#"{"env": {"SNAPSERVE_PORT": "http"}}"#, "SNAPSERVE_PORT: expected a whole number"),
    ] {
        let server = waiting(&launch);
        write(&launch, "restore-context.json", context);
        let log = last_words(server, "restore-complete");
        assert!(log.contains(complaint), "{log}");
    }
}

#[test]
fn a_model_changed_since_capture_is_never_served() {
    let launch = snapshot_mode(Launch::model_path(""));
    let model = launch.path("model.gguf");
    fs::copy(Model::SlidingWindow.path(), &model).unwrap();
    let server = waiting(&launch.set("--model-path", &model));

    tamper_with(&model);

    let log = last_words(server, "restore-complete");
    assert!(log.contains("model.gguf") && log.contains("changed"), "{log}");
}

#[test]
fn an_unwritable_control_directory_stops_the_launch_before_the_model_loads() {
    // Permissions do not bind root, but nobody can make a file in /proc.
    let log = Launch::model_path("/no/such/model").env("SNAPSHOT_CONTROL_DIR", "/proc").fails();
    assert!(log.contains("the control directory /proc is not writable"), "{log}");
}

#[test]
fn sigterm_while_waiting_withdraws_the_offer_and_leaves_no_worker() {
    let launch = snapshot_mode(Launch::new(Model::Llama));
    let mut server = waiting(&launch);
    let [worker] = children(server.pid().as_raw_pid())[..] else { panic!("not one worker") };

    assert_eq!(server.terminate().code(), Some(0));

    assert!(!has(&launch, "ready-for-snapshot") && !is_alive(worker));
}

#[test]
fn a_worker_that_dies_while_waiting_ends_the_offer() {
    let launch = snapshot_mode(Launch::new(Model::Llama));
    let mut server = waiting(&launch);
    let worker = children(server.pid().as_raw_pid())[0];

    rustix::process::kill_process(rustix::process::Pid::from_raw(worker).unwrap(), Signal::KILL)
        .unwrap();

    assert_eq!(server.wait().code(), Some(1));
    assert!(!has(&launch, "ready-for-snapshot"));
}

#[test]
fn a_server_whose_log_pipe_breaks_goes_on() {
    let launch = snapshot_mode(Launch::new(Model::Llama));
    let mut child = launch.command().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = child.id() as i32;
    let await_file = |name| {
        wait_for(name, || {
            assert!(is_alive(pid), "it stopped");
            has(&launch, name).then_some(())
        })
    };
    await_file("ready-for-snapshot");

    drop((child.stdout.take(), child.stderr.take()));
    write(&launch, "restore-complete", "");
    await_file("snapserve-restore-ready");

    let server = Client::new(format!("http://127.0.0.1:{}", tcp_ports(pid, true)[0]));
    let status = say(&server, "c", "full", "Hello").status;
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(status, 200);
}
