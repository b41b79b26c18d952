//! One life of a real SGLang on the CPU, since each start takes half a minute.

use rustix::process::{Signal, kill_process};

use super::stand_in::wait_for_successor;
use super::{LISTENING, LOOPBACK, descendants, fronting, living, tcp_sockets};
use crate::support::{Model, Value, json, user};

const ON_THE_CPU: &str = "-- --device cpu --model-impl transformers \
    --attention-backend torch_native --disable-overlap-schedule --max-total-tokens 4096";

const CHAT: &str = "/v1/chat/completions";

fn text(chunk: &Value) -> &str {
    chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default()
}

#[test]
fn sglang_chats_streams_pauses_comes_back_and_leaves_nothing_behind() {
    let launch = fronting(&Model::SmolLm2.path(), &["-m", "sglang.launch_server"]);
    // More threads would only contend with the other tests.
    let mut server = launch.env("OMP_NUM_THREADS", "1").args(ON_THE_CPU.split(' ')).start();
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
    server.post("/save_snapshot", json!({"rid": "r"})).error(501, "unsupported");
    let tree = descendants(server.pid());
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

    let killed = server.worker_pid();
    kill_process(killed, Signal::KILL).unwrap();
    wait_for_successor(&server, killed);
    assert_eq!(living(&tree), []);
    assert_eq!(answer(server.chat(question)), first);

    let tree = descendants(server.pid());
    assert!(tree.len() >= 4, "a keeper, a server, a scheduler and a detokenizer: {tree:?}");
    assert!(server.terminate().success());
    assert_eq!(living(&tree), []);
}
