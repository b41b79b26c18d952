//! Snapshot mode, with the test as the agent.

use std::fs;

use super::stand_in::{self, assert_generates, noted, set_quirk, started};
use super::{LISTENING, LOOPBACK, living, tcp_sockets};
use crate::support::{Launch, Server, json, wait_for};

const READY: &str = "control/ready-for-snapshot";

fn in_snapshot_mode() -> Launch {
    let launch = stand_in::launch();
    let control = launch.path("control");
    launch.env("SNAPSHOT_CONTROL_DIR", control)
}

fn captured(launch: &Launch) -> Server {
    let server = launch.spawn();
    wait_for(READY, || launch.path(READY).exists().then_some(()));
    server
}

fn restore(launch: &Launch) {
    fs::write(launch.path("control/restore-complete"), "").unwrap();
}

/// The calls that read or change SGLang's state, each with its mode or tags.
fn steps(launch: &Launch) -> Vec<String> {
    let steps = noted(launch, "call").into_iter().map(|entry| {
        let detail = entry["body"].get("mode").or(entry["body"].get("tags"));
        let detail = detail.map(|detail| format!(" {detail}")).unwrap_or_default();
        format!("{}{detail}", entry["call"].as_str().unwrap()).replace('"', "")
    });
    steps
        .filter(|step| !["/health", "/v1/models", "/flush_cache"].contains(&step.as_str()))
        .collect()
}

#[test]
fn a_pod_is_warmed_quiesced_and_released_then_resumed_checked_and_served() {
    let launch = in_snapshot_mode().args(["--", "--enable-fo"]);
    let mut server = captured(&launch);

    let before = [
        "/server_info",
        "/generate",
        "/generate",
        "/pause_generation abort",
        "/release_memory_occupation [kv_cache]",
    ];
    assert_eq!(steps(&launch), before);
    assert!(server.log().contains("snapshot mode overrules SGLang's --enable-fo"));
    let environment = &started(&launch)["environment"];
    assert_eq!([&environment["NCCL_CUMEM_ENABLE"], &environment["HF_HUB_OFFLINE"]], ["0", "1"]);
    let everyone = [stand_in::pids(&launch), vec![server.pid()]].concat();
    let only_its_listener = [(LOOPBACK.into(), LISTENING.into())];
    wait_for("connections to close", || {
        (tcp_sockets(&everyone) == only_its_listener).then_some(())
    });

    restore(&launch);
    server.wait_until_ready();

    let after = [
        "/resume_memory_occupation [kv_cache]",
        "/server_info",
        "/continue_generation",
        "/generate",
    ];
    assert_eq!(steps(&launch)[before.len()..], after);
    assert_generates(&server);
    let info = server.get("/server_info").ok();
    let reported = ["restored", "worker_memory_saver", "worker_forward_pass_metrics"];
    assert_eq!(json!(reported.map(|name| &info[name])), json!([true, true, false]));
}

#[test]
fn with_dynamos_memory_service_the_weights_stay_out_of_the_image_too() {
    let by_variable = in_snapshot_mode().env("DYN_GMS_USE_V1", "true");
    for launch in [by_variable, in_snapshot_mode().args(["--", "--load-format=gms"])] {
        set_quirk(&launch, "gms");
        let mut server = captured(&launch);
        let everything = "/release_memory_occupation [kv_cache,weights,cuda_graph]";
        assert_eq!(steps(&launch).last().unwrap(), everything);

        fs::write(launch.path("control/snapshot-complete"), "").unwrap();
        assert!(server.wait().success());
        assert_eq!(living(&stand_in::pids(&launch)), []);
    }
}

#[test]
fn a_restored_worker_whose_metrics_came_on_never_serves() {
    let launch = in_snapshot_mode();
    let mut server = captured(&launch);

    set_quirk(&launch, "metrics-came-on");
    restore(&launch);

    assert_eq!(server.wait().code(), Some(1));
    let log = server.log();
    assert!(log.contains("enable_forward_pass_metrics = true") && !log.contains("listening on"));
}

#[test]
fn without_a_working_memory_saver_the_pod_fails_with_the_cause_and_is_never_ready() {
    let launch = in_snapshot_mode();
    set_quirk(&launch, "no-memory-saver");

    let log = launch.fails();

    let error = log.lines().last().unwrap();
    assert!(error.contains("No module named 'torch_memory_saver'"), "{log}");
    assert!(error.contains("its memory saver cannot start here"), "{log}");
    // An exit takes the sentinel back, so the log is what shows that there never was one.
    assert!(!launch.path(READY).exists() && !log.contains("ready for a snapshot"));
    assert_eq!(living(&stand_in::pids(&launch)), []);
}
