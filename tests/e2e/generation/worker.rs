//! The worker may die or hang, and the server may be told to stop. Neither loses a conversation.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// The letter that `ps` shows.
fn state(pid: Pid) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn is_running(pid: Pid) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

fn long_reply(extra: Value) -> Value {
    with(json!({"messages": [user("Go")], "ignore_eos": true, "max_tokens": 8000}), extra)
}

#[test]
fn requests_in_flight_get_503_when_the_worker_dies_and_conversations_go_on() {
    let server = Server::start(Model::Hybrid);
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 300));
    let expected = chat.clone().say_with(&server, "More", json!({"store": false})).output();

    let worker = server.worker_pid();
    let stream = server.stream("/v1/chat/completions", long_reply(json!({})));
    kill_process(worker, Signal::STOP).unwrap();
    std::thread::scope(|threads| {
        let plain = threads.spawn(|| server.post("/v1/completions", json!({"prompt": [5, 6]})));
        wait_for("both to run", || {
            server.get("/metrics").text().contains("running_requests 2").then_some(())
        });
        kill_process(worker, Signal::KILL).unwrap();
        assert!(plain.join().unwrap().error(503, "unavailable").contains("worker process died"));
    });
    assert_eq!(stream.last().unwrap()["error"]["code"], "unavailable");

    chat.save(&server);
    wait_for("a new worker", || (server.get("/health_generate").status == 200).then_some(()));
    assert_ne!(server.worker_pid(), worker);
    assert_eq!(chat.say(&server, "More").reused().from("ram").output(), expected);
}

fn with_watchdog() -> Server {
    Launch::new(Model::Llama).set("--watchdog-timeout", "2").args(["--enable-memory-saver"]).start()
}

#[test]
fn a_worker_that_hangs_is_replaced_and_whatever_waited_for_it_is_told() {
    let server = with_watchdog();
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 300));
    for (route, request) in
        [("/v1/completions", json!({"prompt": [5, 6]})), ("/release_memory_occupation", json!({}))]
    {
        let worker = server.worker_pid();
        kill_process(worker, Signal::STOP).unwrap();
        let message = server.post(route, request).error(503, "unavailable");
        assert!(message.contains("--watchdog-timeout"), "{message}");
        assert!(!is_running(worker));
        wait_for("a new worker", || (server.get("/health_generate").status == 200).then_some(()));
        chat.say(&server, "More").reused();
    }
}

#[test]
fn neither_a_pause_nor_a_frozen_pod_is_taken_for_a_hang() {
    let mut server = with_watchdog();
    let (worker, twice_the_timeout) = (server.worker_pid(), Duration::from_secs(4));
    let stream = server.stream("/v1/chat/completions", long_reply(json!({})));
    server.post("/pause_generation", json!({"mode": "in_place"})).ok();
    std::thread::sleep(twice_the_timeout);
    server.post("/continue_generation", json!({})).ok();

    kill_process(worker, Signal::STOP).unwrap();
    server.signal(Signal::STOP);
    std::thread::sleep(twice_the_timeout);
    server.signal(Signal::CONT);
    server.get("/health").ok();
    kill_process(worker, Signal::CONT).unwrap();
    assert!(stream.into_iter().any(|chunk| chunk["choices"][0]["finish_reason"] == "length"));
    assert_eq!(server.worker_pid(), worker);
}

#[test]
fn a_pass_may_outlast_the_watchdog() {
    let launch = Launch::new(Model::SmolLm2).set("--context-length", "2048");
    let server = launch.set("--watchdog-timeout", "1").start();
    let prompt: Vec<u32> = (100..1636).collect();
    server.post("/v1/completions", json!({"prompt": prompt, "max_tokens": 1})).ok();
}

#[test]
fn no_worker_outlives_its_server_even_a_stopped_one() {
    for signal in [Signal::KILL, Signal::TERM, Signal::INT] {
        let mut server = Server::start(Model::Llama);
        let worker = server.worker_pid();
        // The kernel itself ends a stopped group that is orphaned, which under an init it may not be.
        let mut companion = Command::new("cat");
        companion.stdin(Stdio::piped()).process_group(worker.as_raw_pid());
        let mut companion = companion.spawn().unwrap();
        kill_process(worker, Signal::STOP).unwrap();
        wait_for("the worker to stop", || (state(worker) == Some('T')).then_some(()));
        server.signal(signal);
        assert_eq!(server.wait().success(), signal != Signal::KILL);
        wait_for("the worker to go", || (!is_running(worker)).then_some(()));
        companion.wait().unwrap();
    }
}

#[test]
fn sigterm_fails_readiness_finishes_requests_takes_saves_and_flushes() {
    let mut server =
        Launch::new(Model::Llama).set("--snapshot-trigger-policy", "manual_only").start();
    let mut unsaved = Dialogue::named("unsaved");
    unsaved.say(&server, filler(1, 300));

    let worker = server.worker_pid();
    let stream =
        server.stream("/v1/chat/completions", long_reply(json!({"rid": "r", "max_tokens": 4000})));
    kill_process(worker, Signal::STOP).unwrap();
    server.signal(Signal::TERM);
    wait_for("readiness to fail", || (server.get("/health").status == 503).then_some(()));
    server.post("/v1/completions", json!({"prompt": "Late"})).error(503, "unavailable");
    kill_process(worker, Signal::CONT).unwrap();
    assert!(stream.into_iter().any(|chunk| chunk["choices"][0]["finish_reason"] == "length"));
    server.post("/save_snapshot", json!({"rid": "r"})).ok();
    assert!(server.wait().success());

    server.restart();
    assert_eq!(listed(&server, "r"), "1");
    let next = server.chat(json!({"conversation_id": "unsaved", "history": "append", "messages": [user("More")], "max_tokens": 1}));
    assert_eq!(next["reuse"]["reused_tokens"], unsaved.tokens - 1);
}

#[test]
fn a_request_that_outlasts_the_drain_is_aborted() {
    let mut server = Launch::new(Model::Llama).set("--drain-seconds", "0").start();
    let mut stream = server.stream("/v1/chat/completions", long_reply(json!({})));
    server.signal(Signal::TERM);
    assert!(stream.any(|chunk| chunk["choices"][0]["finish_reason"] == "abort"));
    assert!(server.wait().success());
}

#[test]
fn a_schema_that_nothing_can_meet_does_not_hang_the_worker() {
    let server = Server::start(Model::Llama);
    for schema in [
        json!({"type": "string", "minLength": 5, "maxLength": 2}),
        json!({"type": "array", "items": {"type": "null"}, "minItems": 5, "maxItems": 2}),
        json!({"type": "string", "pattern": "^a{3,1}$"}),
    ] {
        let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema}});
        let refusal = server.post(
            "/v1/chat/completions",
            json!({"messages": [user("Go")], "response_format": format}),
        );
        assert!(refusal.error(400, "invalid_request").contains("schema cannot be enforced"));
    }
}

#[test]
fn a_restarted_worker_outlives_the_runtimes_threads() {
    let server = Server::start(Model::Llama);
    kill_process(server.worker_pid(), Signal::KILL).unwrap();
    let restarts =
        |count| server.get("/metrics").text().contains(&format!("worker_restarts_total {count}"));
    wait_for("a new worker", || restarts(1).then_some(()));

    // A large body retires the thread that parses it, which ends after ten idle seconds.
    let large = || {
        server.post(
            "/v1/completions",
            json!({"prompt": [5], "max_tokens": 1, "user": "x".repeat(70_000)}),
        )
    };
    std::thread::scope(|threads| {
        (0..4).for_each(|_| drop(threads.spawn(|| (0..5).for_each(|_| drop(large())))))
    });
    std::thread::sleep(std::time::Duration::from_secs(13));
    assert!(restarts(1));
    large().ok();
}
