//! Requests on their way through to SGLang.

use reqwest::Method;

use super::stand_in::{self, assert_generates, endless, generation, noted, set_quirk};
use crate::support::{Reply, json, wait_for};

#[test]
fn a_stream_arrives_as_it_is_made_and_a_client_that_leaves_frees_its_place() {
    let limit = ["--max-running-requests", "1", "--max-queued-requests", "0"];
    let server = stand_in::launch().args(limit).start();

    let mut events = server.stream("/generate", endless());
    assert_eq!(events.next().unwrap()["output_ids"], json!([1]));
    server.post("/generate", generation(1)).error(429, "overloaded");
    drop(events);

    wait_for("SGLang to see the disconnect", || noted(&server.launch, "disconnected").pop());
    wait_for("a free place", || {
        (server.post("/generate", generation(1)).status == 200).then_some(())
    });
}

#[test]
fn a_client_that_stops_waiting_for_a_whole_reply_is_passed_on_too() {
    let server = stand_in::launch().start();
    let request = server.request(Method::POST, "/generate").json(&endless());

    assert!(request.timeout(std::time::Duration::from_secs(2)).send().unwrap_err().is_timeout());

    wait_for("SGLang to see the disconnect", || noted(&server.launch, "disconnected").pop());
}

#[test]
fn our_keys_and_routes_stand_in_front() {
    let server = stand_in::launch().args(["--api-key", "api", "--admin-api-key", "admin"]).start();
    let (user, admin) = (server.with_key("api"), server.with_key("admin"));
    let calls = noted(&server.launch, "call").len();

    server.post("/generate", generation(1)).error(401, "unauthorized");
    admin.post("/generate", generation(1)).error(401, "unauthorized");
    user.post("/save_snapshot", json!({})).error(401, "unauthorized");
    // The admin key may append, which SGLang would take for a whole history.
    let append = admin.post("/generate", json!({"text": "Hello", "history": "append"}));
    assert!(append.error(400, "invalid_request").contains("`history`: not supported"));
    admin.post("/update_weights_from_disk", json!({})).error(404, "not_found");
    assert_eq!(user.get("/v1/models/org/model").ok()["id"], "org/model");
    assert_eq!(user.get("/server_info").ok()["max_model_len"], 4096);
    server.get("/health").ok();

    assert_eq!(noted(&server.launch, "call").len(), calls);
}

#[test]
fn bodies_follow_our_rules_and_failures_take_our_shape() {
    let server = stand_in::launch().start();
    let raw = |body: &'static str| Reply::of(server.request(Method::POST, "/generate").body(body));

    raw("\u{feff}{\"text\": \"Hi\", \"stream\": null, \"lora_path\": \"a\"}").ok();
    let seen = noted(&server.launch, "call").pop().unwrap();
    assert_eq!(seen["body"], json!({"text": "Hi", "lora_path": "a"}));
    assert_eq!(seen["headers"]["content-type"], "application/json");

    raw("{").error(400, "invalid_request");
    let refusal = server.post("/generate", generation(-1)).error(400, "invalid_request");
    assert_eq!(refusal, "max_new_tokens must be at least 0");
}

#[test]
fn stock_sglang_says_which_worker_has_snapshots() {
    let server = stand_in::launch().start();

    let save = server.post("/save_snapshot", json!({"rid": "r"})).error(501, "unsupported");
    assert!(save.contains("--worker builtin or an Engram server"), "{save}");
    let fork = server.post("/fork_snapshot", json!({})).error(501, "unsupported");
    assert!(fork.ends_with("--worker builtin"), "{fork}");
}

#[test]
fn engrams_snapshot_routes_are_passed_on_with_true_statuses() {
    let launch = stand_in::launch();
    set_quirk(&launch, "engram");
    let server = launch.start();
    let of = |conversation| json!({"conversation_id": conversation});

    assert_eq!(server.post("/save_snapshot", of("known")).ok()["success"], true);
    let listed = server.get("/list_snapshots?conversation_id=known").ok();
    assert_eq!(listed["snapshots"], json!([{"turn_number": 1}]));
    assert_eq!(
        server.post("/save_snapshot", of("other")).error(404, "not_found"),
        "Request not found"
    );
    server.post("/restore_snapshot", of("other")).error(404, "not_found");
    server.post("/restore_snapshot", of("foreign")).error(409, "incompatible");
}

#[test]
fn one_scrape_has_our_metrics_and_sglangs() {
    let server = stand_in::launch().args(["--", "--enable-metrics"]).start();
    assert_generates(&server);

    let page = server.get("/metrics").text();

    assert!(page.contains(r#"snapserve_http_responses_total{route="/generate",status="200"} 1"#));
    assert!(page.ends_with("sglang:num_running_reqs 0\n# EOF\n"), "{page}");
}
