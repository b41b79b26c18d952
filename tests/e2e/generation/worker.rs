//! The worker may die and the server may be told to stop. Neither loses a conversation.

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

fn is_running(pid: Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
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

#[test]
fn no_worker_outlives_its_server_even_a_stopped_one() {
    for signal in [Signal::KILL, Signal::TERM, Signal::INT] {
        let mut server = Server::start(Model::Llama);
        let worker = server.worker_pid();
        assert!(is_running(worker));
        kill_process(worker, Signal::STOP).unwrap();
        server.signal(signal);
        assert_eq!(server.wait().success(), signal != Signal::KILL);
        wait_for("the worker to go", || (!is_running(worker)).then_some(()));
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
        server.stream("/v1/chat/completions", long_reply(json!({"rid": "r", "max_tokens": 1500})));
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
        assert!(refusal.error(400, "invalid_request").contains("above its maximum"));
    }
}
