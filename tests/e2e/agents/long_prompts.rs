use reqwest::Method;
use rustix::process::{Signal, kill_process};

use super::*;

#[test]
fn an_overflow_has_its_true_status_and_the_words_that_clients_look_for() {
    let server = Launch::new(Model::Llama).set("--context-length", "256").start();
    for length in [400, 400_000] {
        let long = json!({"messages": [user(filler(0, length))], "input": filler(0, length), "stream": true});
        for path in [CHAT, "/v1/responses", "/v1/messages"] {
            let message = server.post(path, long.clone()).error(400, "context_length_exceeded");
            let counts = message
                .strip_prefix("prompt is too long: ")
                .unwrap()
                .split_once(" maximum")
                .unwrap()
                .0;
            let (tokens, most) = counts.split_once(" tokens > ").unwrap();
            assert!(tokens.parse::<u32>().unwrap() > most.parse().unwrap(), "{message}");
        }
        let codex =
            server.request(Method::POST, "/v1/responses").header("session-id", "s").json(&long);
        let events = Reply::of(codex).text();
        assert!(
            events.contains("event: response.failed")
                && events.contains(r#""code":"context_length_exceeded""#)
        );
    }
}

#[test]
fn a_stream_that_waits_for_a_slot_says_so_and_then_answers() {
    let server = Launch::new(Model::Llama).set("--max-running-requests", "1").start();
    let mut ahead =
        server.stream(CHAT, ask([user("Long")], json!({"max_tokens": 8000, "rid": "r"})));
    ahead.nth(2).unwrap();
    let worker = server.worker_pid();
    kill_process(worker, Signal::STOP).unwrap();

    let request =
        json!({"messages": [user("Hi")], "input": "Hi", "max_tokens": 2, "ignore_eos": true});
    let [mut response, mut message] =
        ["/v1/responses", "/v1/messages"].map(|path| server.stream(path, request.clone()));
    assert_eq!(response.nth(2).unwrap()["type"], "response.in_progress");
    assert_eq!(message.nth(1).unwrap()["type"], "ping");

    server.post("/abort_request", json!({"rid": "r"})).ok();
    kill_process(worker, Signal::CONT).unwrap();
    assert_eq!(response.last().unwrap()["response"]["usage"]["output_tokens"], 2);
    let usage = &message.find(|it| it["type"] == "message_delta").unwrap()["usage"];
    assert!(usage["input_tokens"].as_u64() > Some(0) && usage["output_tokens"] == 2);
}

#[test]
fn the_default_context_is_the_trained_length_as_far_as_memory_holds_it() {
    let context = |launch: Launch| {
        let server = launch.start();
        (server.get("/v1/models").ok()["data"][0]["max_model_len"].as_u64().unwrap(), server.log())
    };
    let (length, log) = context(Launch::new(Model::Generated("long")));
    assert!(
        length == 40_960 && log.contains("40960 tokens: the length that the model was trained for"),
        "{log}"
    );
    // The RAM tier claims all the memory that there is, and gets three quarters.
    let launch = Launch::new(Model::Generated("long")).set("--max-warm-memory-gb", "100000");
    let (length, log) = context(launch.set("--max-memory-gb", "0.625"));
    assert!(length <= 8192 && log.contains("the RAM tier leaves 160 MiB"), "{log}");
}
