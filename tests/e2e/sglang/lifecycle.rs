//! Pause, release, death and shutdown.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{Signal, kill_process};

use super::living;
use super::stand_in::{self, assert_generates, endless, generation, noted, wait_for_successor};
use crate::support::{Server, Value, json, wait_for};

const PAUSE: &str = "/pause_generation";
const CONTINUE: &str = "/continue_generation";
const RELEASE: &str = "/release_memory_occupation";
const RESUME: &str = "/resume_memory_occupation";

fn with_memory_saver() -> Server {
    stand_in::launch().args(["--enable-memory-saver", "--drain-seconds", "0.05"]).start()
}

#[track_caller]
fn assert_unharmed(server: &Server) {
    server.post(RESUME, json!({})).ok();
    server.post(CONTINUE, json!({})).ok();
    assert_eq!(noted(&server.launch, "crash"), [] as [Value; 0]);
    assert_eq!(noted(&server.launch, "arguments").len(), 1);
    assert_generates(server);
}

#[test]
fn a_release_just_after_a_client_left_waits_for_sglang_to_notice() {
    let server = with_memory_saver();
    server.stream("/generate", endless()).next().unwrap();

    server.post(RELEASE, json!({})).ok();

    server.post("/generate", generation(1)).error(503, "unavailable");
    server.get("/health_generate").error(503, "unavailable");
    assert_eq!(server.get("/get_model_info").ok()["model_path"], "org/model");
    assert_unharmed(&server);
}

#[test]
fn a_frozen_stream_goes_on_where_it_was() {
    let server = stand_in::launch().start();
    let mut events = server.stream("/generate", generation(200));
    events.next().unwrap();

    server.post(PAUSE, json!({"mode": "in_place"})).ok();
    server.post("/generate", generation(1)).error(503, "unavailable");
    server.post(CONTINUE, json!({})).ok();

    assert_eq!(events.by_ref().count(), 199);
    assert!(events.done);
    server.post(RELEASE, json!({})).error(409, "memory_saver_disabled");
}

#[test]
fn no_order_of_calls_kills_or_hangs_sglang() {
    let server = with_memory_saver();
    let calls = [
        (PAUSE, json!({"mode": "abort"})),
        (PAUSE, json!({"mode": "in_place"})),
        (PAUSE, json!({"mode": "retract"})),
        (CONTINUE, json!({})),
        (RELEASE, json!({})),
        (RELEASE, json!({"tags": ["kv_cache"]})),
        (RELEASE, json!({"tags": ["weights", "cuda_graph"]})),
        (RESUME, json!({})),
        (RESUME, json!({"tags": ["weights"]})),
    ];
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[8; 32]);

    for first in &calls {
        for _ in 0..3 {
            let mut busy = server.stream("/generate", endless());
            busy.next().unwrap();
            let then = [(); 4].map(|()| &calls[random.next_u32() as usize % calls.len()]);
            for (path, body) in [first].into_iter().chain(then) {
                server.post(path, body.clone()).ok();
                assert!(matches!(server.post("/generate", generation(1)).status, 200 | 503));
                assert!(matches!(server.get("/flush_cache").status, 200 | 409));
            }
            assert_unharmed(&server);
        }
    }
}

#[test]
fn a_killed_worker_fails_its_stream_and_comes_back_without_its_orphans() {
    let server = stand_in::launch().start();
    let tree = stand_in::pids(&server.launch);
    let mut events = server.stream("/generate", endless());
    events.next().unwrap();

    kill_process(server.worker_pid(), Signal::KILL).unwrap();

    assert_eq!(events.by_ref().last().unwrap()["error"]["code"], "unavailable");
    assert!(events.done);
    wait_for_successor(&server, tree[0]);
    assert_eq!(living(&tree), []);
    assert_generates(&server);
    assert!(server.get("/metrics").text().contains("snapserve_worker_restarts_total 1"));
}

#[test]
fn a_worker_that_dies_while_released_comes_back_released() {
    let server = with_memory_saver();
    server.post(RELEASE, json!({"tags": ["kv_cache"]})).ok();
    let killed = server.worker_pid();

    kill_process(killed, Signal::KILL).unwrap();
    wait_for_successor(&server, killed);

    assert_eq!(server.get("/server_info").ok()["phase"], "released");
    server.post(RESUME, json!({})).ok();
    assert_generates(&server);
}

#[test]
fn a_shutdown_finishes_the_running_stream_and_then_ends_every_process() {
    let mut server = stand_in::launch().start();
    let mut events = server.stream("/generate", generation(100));
    events.next().unwrap();

    assert!(server.terminate().success());

    assert_eq!(events.last().unwrap()["output_ids"], json!([100]));
    assert_eq!(living(&stand_in::pids(&server.launch)), []);
}

#[test]
fn a_server_killed_with_sigkill_leaves_no_process_and_no_file() {
    let mut server = stand_in::launch().start();
    let tree = stand_in::pids(&server.launch);
    let arguments = &stand_in::started(&server.launch)["arguments"];
    let folder = std::path::Path::new(arguments[1].as_str().unwrap()).parent().unwrap();
    assert!(living(&tree) == tree && folder.exists());

    server.kill9();

    wait_for("the tree to end", || living(&tree).is_empty().then_some(()));
    assert!(!folder.exists());
}
