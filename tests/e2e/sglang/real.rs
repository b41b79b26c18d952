//! One life of a real SGLang on the CPU, under real CRIU, since each start takes half a minute.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::stand_in::wait_for_successor;
use super::{LISTENING, LOOPBACK, descendants, living, state_and_parent, stock, tcp_sockets};
use crate::fleet::Seaweed;
use crate::pod::criu::{Replica, capture, restore, succeeds};
use crate::support::{Dialogue, Model, Server, Value, filler, json, user, wait_for};

const NO_GPU: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/no_gpu");

const CHAT: &str = "/v1/chat/completions";

fn text(chunk: &Value) -> &str {
    chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default()
}

#[test]
fn a_clone_of_sglang_chats_streams_pauses_comes_back_and_leaves_nothing_behind() {
    // SGLang runs offline in snapshot mode, so the built-in worker fetches the model.
    drop(Server::start(Model::SmolLm2));
    let bucket = Seaweed::start();
    let replica = || bucket.join(stock(Model::SmolLm2, ""), "clones");
    // Another replica has saved a conversation, and gone on with a fork of it.
    let mut chat = Dialogue::named("c");
    let expected = {
        let other = replica().start();
        chat.say(&other, format!("Remember these numbers: {}", filler(1, 400)));
        chat.save(&other);
        Dialogue { id: Some("other".into()), ..chat.clone() }
            .say(&other, "Which came first?")
            .output()
    };

    let launch = replica().args(["--enable-forward-pass-metrics"]);
    let metrics_on = [("DYN_FORWARDPASS_METRIC_PORT", "20380"), ("DYN_FPM_TRACE", "1")];
    let own = launch.command();
    let own = own.get_envs().filter_map(|(name, value)| Some((name, value?)));
    succeeds(capture(&launch).envs(own).envs(metrics_on).env("PYTHONPATH", NO_GPU));
    let clone = Replica::start(restore(&launch, "clone").envs(metrics_on));
    let (server, pid) = (&clone.client, Pid::from_raw(clone.pid).unwrap());
    let assert_settings = || {
        let info = server.get("/server_info").ok();
        let reported = ["restored", "worker_memory_saver", "worker_forward_pass_metrics"];
        assert_eq!(json!(reported.map(|name| &info[name])), json!([true, true, false]));
    };
    assert_settings();
    assert_eq!(chat.say(server, "Which came first?").reused().from("remote").output(), expected);

    let twin = restore(&launch, "twin").output().unwrap();
    let pid_of_twin = fs::read_to_string(launch.path("twin/pid")).unwrap_or_default();
    if let Some(twin) = pid_of_twin.trim().parse().ok().and_then(Pid::from_raw) {
        kill_process(twin, Signal::KILL).unwrap();
    }
    let said = String::from_utf8_lossy(&twin.stderr);
    // Where the kernel keeps the port from it, CRIU fails first.
    let refusals = ["a network namespace of its own", "Address already in use"];
    assert!(!twin.status.success() && refusals.iter().any(|why| said.contains(why)), "{said}");

    let question = json!({
        "model": "default", "messages": [user("What is the capital of France?")],
        "temperature": 0, "max_tokens": 12,
    });
    let answer =
        |reply: Value| reply["choices"][0]["message"]["content"].as_str().unwrap().to_owned();

    let first = answer(server.chat(question.clone()));
    assert!(first.contains("Paris"), "{first}");
    let mut events = server.stream(CHAT, question.clone());
    let chunks: Vec<_> = events.by_ref().collect();
    assert!(events.done && chunks.len() > 3, "{chunks:?}");
    assert!(chunks.iter().map(text).collect::<String>().contains("Paris"), "{chunks:?}");

    server.get("/health_generate").ok();
    assert_eq!(server.get("/get_model_info").ok()["model_type"], "llama");
    let too_long = json!({"messages": [user("word ".repeat(9000))]});
    server.post(CHAT, too_long).error(400, "context_length_exceeded");
    server.post("/save_snapshot", json!({"rid": "r"})).error(404, "not_found");
    let tree = descendants(pid);
    let mut listeners = tcp_sockets(&tree);
    listeners.retain(|(_, state)| state == LISTENING);
    assert!(!listeners.is_empty());
    assert!(listeners.iter().all(|(address, _)| address == LOOPBACK), "{listeners:?}");

    // Sent straight to SGLang, an abort of a frozen request would never return.
    let story =
        json!({"messages": [user("Tell a story.")], "max_tokens": 2000, "ignore_eos": true});
    let mut events = server.stream(CHAT, story);
    events.next().unwrap();
    server.post("/pause_generation", json!({"mode": "in_place"})).ok();
    server.post(CHAT, question.clone()).error(503, "unavailable");
    server.post("/pause_generation", json!({"mode": "abort"})).ok();
    assert_eq!(events.last().unwrap()["error"]["code"], "unavailable");
    server.post("/continue_generation", json!({})).ok();
    assert!(answer(server.chat(question.clone())).contains("Paris"));

    server.post("/release_memory_occupation", json!({})).ok();
    server.post(CHAT, question.clone()).error(503, "unavailable");
    server.post("/resume_memory_occupation", json!({})).ok();
    assert_eq!(answer(server.chat(question.clone())), first);
    chat.say(server, "And after a release?").reused();
    let log = fs::read_to_string(clone.folder.join("log")).unwrap();
    let calls = ["pause kv_cache", "resume kv_cache", "pause weights", "resume weights"];
    assert_eq!(calls.map(|call| log.matches(&format!("saver: {call}")).count()), [2, 2, 1, 1]);

    // The clone has process ids of its own, so the one that it reports means nothing out here.
    let reported = server.get("/server_info").ok()["worker_pid"].as_i64().unwrap();
    let parent = |pid: Pid| state_and_parent(pid)?.1;
    let worker = tree.iter().find(|&&member| parent(member).and_then(parent) == Some(pid));
    kill_process(*worker.unwrap(), Signal::KILL).unwrap();
    wait_for_successor(server, Pid::from_raw(reported as i32).unwrap());
    assert_eq!(living(&tree), []);
    assert_eq!(answer(server.chat(question)), first);
    chat.say(server, "And after a restart?").reused();
    assert_settings();

    let tree = descendants(pid);
    assert!(tree.len() >= 4, "a keeper, a server, a scheduler and a detokenizer: {tree:?}");
    clone.signal(Signal::TERM);
    wait_for("the clone to stop", || living(&[pid]).is_empty().then_some(()));
    assert_eq!(living(&tree), []);
}
