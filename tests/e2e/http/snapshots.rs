//! The snapshot routes' fields, as Engram's clients read them.

use reqwest::Method;

use super::{hello, list, with};
use crate::support::{Model, Reply, Server, Value, json, user};

fn places(listing: &Value) -> Value {
    list(&listing["snapshots"])
        .iter()
        .map(|record| json!([record["turn_number"], record["branch_name"]]))
        .collect()
}

#[test]
fn a_saved_turn_is_described_the_same_everywhere() {
    let server = Server::start(Model::Llama);
    let turn = server.chat(hello(json!({"conversation_id": "c", "rid": "r"})));

    let saved = server
        .post("/save_snapshot", json!({"rid": "r", "snapshot_id": "first", "ttl_seconds": 3600}))
        .ok();

    let record = server.get("/list_snapshots?conversation_id=c").ok()["snapshots"][0].take();
    let info = server.post("/get_snapshot_info", json!({"rid": "c"})).ok();
    let expected = json!({
        "snapshot_id": "first", "conversation_id": "c", "turn_number": 1, "branch_name": null, "saved": true,
        "state_id": turn["state_id"], "token_count": turn["usage"]["total_tokens"], "parent_snapshot": null,
    });
    for (field, value) in expected.as_object().unwrap() {
        for described in [&saved, &record, &info, &info["metadata"]] {
            assert_eq!(described.get(field), Some(value), "{field} in {described}");
        }
    }
    assert_eq!(list(&info["metadata"]["fill_ids"]).len(), record["token_count"]);
    let time = |field: &str| {
        record[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second()
    };
    assert_eq!(time("created_at"), record["timestamp"].as_f64().unwrap() as i64);
    assert!((3600..3800).contains(&(time("expires_at") - time("created_at"))));
    assert!(
        saved["success"] == true
            && saved["size_bytes"].as_u64().unwrap() > 0
            && saved["written_bytes"].is_u64()
    );
}

#[test]
fn a_restore_generates_only_when_asked_and_reports_logprobs_in_either_style() {
    let server = Server::start(Model::Llama);
    let turn = server.chat(hello(json!({"conversation_id": "c"})));
    let target = json!({"conversation_id": "c", "turn_number": 1});
    let restore = |fields: Value| server.post("/restore_snapshot", with(&target, fields));

    let alone = restore(json!({"create_new_request": false})).ok();
    assert_eq!(alone["token_count"], turn["usage"]["total_tokens"]);
    assert!(
        ["output_ids", "output_text", "mamba_pool_idx"]
            .iter()
            .all(|field| alone.get(field) == Some(&Value::Null))
    );
    assert!(alone["restore_time_ms"].is_f64());
    assert!(
        restore(json!({"continuation_ids": [7]}))
            .error(400, "invalid_request")
            .contains("create_new_request")
    );

    let generate = json!({"create_new_request": true, "max_new_tokens": 5, "sampling_params": {"ignore_eos": true}});
    let ids = server.post("/tokenize", json!({"prompt": " red"})).ok()["tokens"].take();
    let chat_style = restore(with(&generate, json!({"text": " red", "logprobs": true}))).ok();
    let sglang_style =
        restore(with(&generate, json!({"continuation_ids": ids, "return_logprob": true}))).ok();
    assert_eq!(chat_style["output_ids"], sglang_style["output_ids"]);
    assert_eq!(
        (list(&chat_style["output_ids"]).len(), &chat_style["finish_reason"]),
        (5, &json!("length"))
    );
    let logprobs = [
        &chat_style["logprobs"]["content"][4]["logprob"],
        &sglang_style["output_token_logprobs"][4][0],
    ];
    let [a, b] = logprobs.map(|logprob| logprob.as_f64().unwrap());
    assert_eq!(a, b);

    let both = restore(with(&generate, json!({"text": "a", "messages": [user("b")]})));
    assert!(both.error(400, "invalid_request").contains("not both"));
}

#[test]
fn snapshots_fork_page_travel_and_go() {
    let server = Server::start(Model::Llama);
    let name = "a/b c&d=é";
    let call = |path: &str, fields: Value| {
        server.post(path, with(&json!({"conversation_id": name}), fields))
    };
    server.chat(hello(json!({"conversation_id": name})));
    server.chat(hello(json!({"conversation_id": name, "history": "append"})));

    let branch = call("/fork_snapshot", json!({"turn_number": 1, "to_branch_name": "b"})).ok();
    assert_eq!(
        (&branch["metadata"]["conversation_id"], &branch["metadata"]["branch_name"]),
        (&json!(name), &json!("b"))
    );
    call("/fork_snapshot", json!({"to_conversation_id": "fork"})).ok();
    assert!(
        call("/fork_snapshot", json!({})).error(400, "invalid_request").contains("to_branch_name")
    );

    let first = call("/list_snapshots", json!({"limit": 2})).ok();
    let rest = call("/list_snapshots", json!({"limit": 2, "cursor": first["next_cursor"]})).ok();
    assert_eq!(
        (places(&first), places(&rest)),
        (json!([[1, null], [2, null]]), json!([[null, "b"]]))
    );
    assert!(rest["next_cursor"].is_null());

    let file = Reply::of(
        server.request(Method::GET, "/export_snapshot").query(&[("conversation_id", name)]),
    );
    assert_eq!(file.headers["content-type"], "application/octet-stream");
    let import = |bytes: &[u8]| {
        Reply::of(
            server
                .request(Method::POST, "/import_snapshot?conversation_id=copy")
                .body(bytes.to_vec()),
        )
    };
    assert_eq!(import(&file.bytes[..file.bytes.len() / 2]).json["success"], false);
    assert_eq!(places(&import(&file.bytes).ok()), json!([[1, null], [2, null], [null, "b"]]));
    let verified = server.post("/verify_snapshots", json!({"conversation_id": "copy"})).ok();
    assert_eq!((&verified["checked"], &verified["damaged"]), (&json!(3), &json!([])));

    assert!(
        call("/delete_snapshot", json!({})).error(400, "invalid_request").contains("turn_number")
    );
    call("/delete_snapshot", json!({"turn_number": 1, "if_state": "0".repeat(32)}))
        .error(409, "conflict");
    assert_eq!(
        call("/delete_snapshot", json!({"turn_number": 1, "branch_name": "b"})).ok()["deleted"],
        true
    );
    assert_eq!(places(&call("/list_snapshots", json!({})).ok()), json!([[1, null], [2, null]]));

    let deleted = call("/delete_conversation", json!({})).ok();
    assert_eq!((&deleted["deleted_snapshots"], &deleted["forks"]), (&json!(2), &json!(["fork"])));
    let left = server.get("/list_conversations").ok();
    let mut names: Vec<_> = list(&left["conversations"])
        .iter()
        .map(|entry| entry["conversation_id"].as_str().unwrap())
        .collect();
    names.sort();
    assert_eq!(names, ["copy", "fork"]);
    let stats = server.get("/snapshot_stats").ok();
    assert!(
        stats["snapshots"] == 4
            && stats["disk"]["used_bytes"].as_u64() < stats["disk"]["budget_bytes"].as_u64()
    );
}
