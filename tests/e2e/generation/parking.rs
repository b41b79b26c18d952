//! A long reply gives its slot to a tenant that has fewer, and later goes on as if it had not.

use std::thread::scope;

use super::EVERY_KIND;
use super::concurrency::endless;
use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn metric(server: &Server, name: &str) -> u64 {
    let text = server.get("/metrics").text();
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("snapserve_{name} ")));
    value.unwrap().parse().unwrap()
}

fn wait_for_metric(server: &Server, name: &str, least: u64) {
    wait_for(name, || (metric(server, name) >= least).then_some(()));
}

/// Each token of a stream with its log-probabilities, and the state that it left.
fn told(client: &Client, request: &Value, chunks: impl Iterator<Item = Value>) -> Vec<Value> {
    let mut told = Vec::from_iter(chunks.map(|mut chunk| chunk["choices"].take()));
    told.extend(request["conversation_id"].as_str().map(|id| computed_state(client, id).into()));
    told
}

/// Tenant `a` streams `request` in the only slot. Once it has begun, `b` takes that slot for a turn.
/// Gives nothing if the reply was over too soon for that.
fn interrupted(server: &Server, request: &Value) -> Option<Vec<Value>> {
    let [a, b] = server.tenants();
    let parked_before = metric(server, "parked_requests_total");
    let was_parked = || metric(server, "parked_requests_total") > parked_before;
    let is_one_waiting = || metric(server, "queued_requests") > 0;
    let mut stream = a.stream(CHAT, request.clone());
    let opening = Vec::from_iter(stream.by_ref().take(3));
    scope(|threads| {
        let other = threads
            .spawn(|| b.post(CHAT, json!({"messages": [user(filler(7, 700))], "max_tokens": 2})));
        wait_for("the other tenant", || (is_one_waiting() || other.is_finished()).then_some(()));
        // However fast the model is, the reply cannot end during a pause.
        server.admin().post("/pause_generation", json!({"mode": "in_place"})).ok();
        wait_for("the slot", || (was_parked() || !is_one_waiting()).then_some(()));
        server.admin().post("/continue_generation", json!({})).ok();
    });
    let chunks = told(&a, request, opening.into_iter().chain(stream));
    was_parked().then_some(chunks)
}

#[track_caller]
fn parking_changes_nothing(launch: Launch, extra: Value) {
    let server = launch.with_tenants().set("--max-running-requests", "1").start();
    let request = json!({
        "messages": [user(filler(1, 600))], "max_tokens": 1500, "ignore_eos": true, "reuse": "off",
        "seed": 5, "temperature": 1, "frequency_penalty": 0.1, "logprobs": true, "top_logprobs": 2,
    });
    let request = with(request, extra);
    let [a, _] = server.tenants();
    let unbroken = told(&a, &request, a.stream(CHAT, request.clone()));
    assert!(unbroken.len() > 1000, "only {} chunks", unbroken.len());
    let parked = wait_for("a reply to be parked", || interrupted(&server, &request));
    assert!(parked == unbroken, "{:?}", server.launch.command());
}

#[test]
fn a_parked_reply_and_its_state_have_the_bits_of_one_that_kept_its_slot() {
    // A stop string makes a model that cannot rewind keep one more checkpoint.
    let turn = json!({"conversation_id": "c", "stop": "never said"});
    for model in EVERY_KIND {
        parking_changes_nothing(Launch::new(model), turn.clone());
    }
    for model in [Model::Hybrid, Model::SlidingWindow] {
        parking_changes_nothing(Launch::new(model).simulating_gpu(true), turn.clone());
    }
}

#[test]
fn a_parked_reply_keeps_to_its_schema_and_needs_no_store() {
    let numbers = json!({"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 900});
    let format = json!({"type": "json_schema", "json_schema": {"schema": numbers}});
    parking_changes_nothing(
        Launch::new(Model::Hybrid),
        json!({"response_format": format, "store": false}),
    );
    let storeless = Launch::new(Model::SlidingWindow).args(["--no-enable-snapshot-persistence"]);
    parking_changes_nothing(storeless, json!({}));
}

#[test]
fn a_parked_reply_can_be_saved_and_aborted_while_every_slot_stays_busy() {
    let launch = Launch::new(Model::Generated("long")).set("--max-running-requests", "2");
    let server = launch.with_tenants().start();
    let [a, b] = server.tenants();
    let long = |rid: &str| endless(json!({"rid": rid, "max_tokens": 40_000}));
    let streams = ["first", "second"].map(|rid| a.stream(CHAT, long(rid)));
    let _other = b.stream(CHAT, long("other"));
    wait_for_metric(&server, "parked_requests_total", 1);

    // One of the two is parked, and trades places with the other each time that it is needed.
    for rid in ["first", "second", "first"] {
        a.post("/save_snapshot", json!({"rid": rid})).ok();
    }
    wait_for_metric(&server, "parked_requests_total", 3);
    for (rid, stream) in ["first", "second"].into_iter().zip(streams).rev() {
        a.post("/abort_request", json!({"rid": rid})).ok();
        assert_eq!(stream.last().unwrap()["choices"][0]["finish_reason"], "abort");
    }
    assert_eq!(metric(&server, "running_requests"), 1);
}
