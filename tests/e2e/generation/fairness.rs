//! No caller holds up the rest.

use std::io::Write;
use std::net::TcpStream;
use std::thread::scope;

use rustix::process::{Pid, Signal, kill_process};

use super::concurrency::endless;
use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn with_tenants(slots: &str, queue: &str) -> (Server, [Client; 2]) {
    let launch = Launch::new(Model::Llama)
        .set("--max-running-requests", slots)
        .set("--max-queued-requests", queue);
    let server = launch.with_tenants().start();
    let clients = server.tenants();
    (server, clients)
}

fn wait_for_queue(server: &Server, length: usize) {
    let line = format!("queued_requests {length}\n");
    wait_for("a queue", || server.get("/metrics").text().contains(&line).then_some(()));
}

fn brief(extra: Value) -> Value {
    with(json!({"prompt": [5, 6], "max_tokens": 1}), extra)
}

#[test]
fn a_tenant_that_fills_the_queue_neither_shuts_out_another_nor_goes_before_it() {
    let (server, [a, b]) = with_tenants("1", "4");
    let info = server.with_key("admin-key").get("/get_server_info").ok();
    let worker = Pid::from_raw(info["worker_pid"].as_i64().unwrap() as i32).unwrap();
    let running = a.stream(CHAT, endless(json!({})));
    let long = brief(json!({"max_tokens": 1000, "ignore_eos": true}));

    kill_process(worker, Signal::STOP).unwrap();
    scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| a.post("/v1/completions", long.clone()).ok());
        }
        wait_for_queue(&server, 4);
        a.post("/v1/completions", brief(json!({}))).error(429, "overloaded");
        threads.spawn(|| b.post("/v1/completions", brief(json!({"rid": "of-b"}))).ok());
        wait_for_queue(&server, 5);
        drop(running);
        kill_process(worker, Signal::CONT).unwrap();
    });
    let log = server.log();
    let mut served = log.lines().filter(|it| it.contains("finished") && !it.contains(CHAT));
    // The gauge counts a request that is still on its way to the line, so one other may go first.
    assert!(matches!(served.position(|it| it.contains("of-b")), Some(0 | 1)), "{log}");
}

#[test]
fn turns_that_wait_for_their_conversation_take_no_other_room() {
    let (server, [a, _]) = with_tenants("2", "1");
    let turn = json!({"conversation_id": "c"});
    let running = a.stream(CHAT, endless(turn.clone()));
    scope(|threads| {
        for _ in 0..2 {
            threads.spawn(|| a.post("/v1/completions", brief(turn.clone())).ok());
        }
        wait_for_queue(&server, 2);
        let refusal = a.post("/v1/completions", brief(turn.clone())).error(429, "overloaded");
        assert!(refusal.contains("this conversation"), "{refusal}");
        a.post("/v1/completions", brief(json!({}))).ok();
        drop(running);
    });
}

#[test]
fn imports_that_stall_are_bounded_and_stop_neither_generation_nor_another_tenants_export() {
    let (server, [a, b]) = with_tenants("1", "1");
    let stall = |_| {
        let mut stream = TcpStream::connect(&server.url["http://".len()..]).unwrap();
        let head = "POST /import_snapshot HTTP/1.1\r\nhost: x\r\nauthorization: Bearer key-of-a";
        write!(stream, "{head}\r\ncontent-length: 99\r\n\r\nS").unwrap();
        stream
    };
    let _stalled: Vec<_> = (0..520).map(stall).collect();
    let export = json!({"conversation_id": "c"});
    wait_for("the bound", || {
        (a.post("/export_snapshot", export.clone()).status == 429).then_some(())
    });
    b.post("/v1/completions", brief(export.clone())).ok();
    b.post("/export_snapshot", export).ok();
}
