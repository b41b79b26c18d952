use reqwest::Method;

use super::*;

#[test]
fn messages_come_back_as_they_can_be_sent_also_under_another_model() {
    let mut server = Server::start(Model::Qwen3);
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let mut messages = vec![
        json!({"role": "system", "content": "Be brief."}),
        with(user("Hi"), json!({"name": "ada"})),
        json!({"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [call]}),
        json!({"role": "tool", "content": "4", "tool_call_id": "1"}),
    ];
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let reply = server.chat(about(json!({"messages": messages, "tools": tools, "max_tokens": 3})));
    messages.push(reply["choices"][0]["message"].clone());
    let raw = json!({"conversation_id": "raw", "prompt": "Once upon", "max_tokens": 0});
    server.post("/v1/completions", raw.clone()).ok();
    let read = server.post("/get_messages", raw.clone()).ok();
    assert_eq!((&read["text"], &read["messages"]), (&json!("Once upon"), &Value::Null));

    server.launch = server.launch.clone().set("--model-path", Model::Generated("llama2").path());
    server.restart();
    let read = server.get("/get_messages?conversation_id=c").ok();
    assert_eq!((&read["messages"], &read["tools"]), (&json!(messages), &tools));
    server.post("/get_messages", raw).error(409, "incompatible");
}

#[test]
fn each_id_that_was_handed_out_selects_and_any_other_is_404() {
    let server = Server::start(Model::Llama);
    let [one, two, _] = begin(&server, ["one", "two", "three"]);
    server.post("/save_snapshot", about(json!({"state_id": two, "snapshot_id": "kept"}))).ok();
    for (choice, expected) in [
        (json!({"state_id": one}), "one"),
        (json!({"snapshot_id": "c-t1"}), "one"),
        (json!({"snapshot_id": "kept"}), "one two"),
        (json!({"head": true, "turn_number": 3}), "one two three"),
    ] {
        assert_eq!(asked(&server, choice), expected);
    }
    let other = server.chat(turn("other", json!({"conversation_id": "d", "history": "full"})));
    for choice in [
        json!({"snapshot_id": "none"}),
        json!({"state_id": other["state_id"]}),
        json!({"head": true, "turn_number": 1}),
    ] {
        for route in [
            "get_snapshot_info",
            "get_messages",
            "restore_snapshot",
            "fork_snapshot",
            "export_snapshot",
            "delete_snapshot",
        ] {
            let request = with(about(choice.clone()), json!({"to_branch_name": "b"}));
            server.post(&format!("/{route}"), request).error(404, "not_found");
        }
    }
    assert_eq!(head(&server), "one two three");

    server
        .post("/restore_snapshot", about(json!({"state_id": one, "if_state": two})))
        .error(409, "conflict");
    assert_eq!(
        server.post("/restore_snapshot", about(json!({"state_id": one}))).ok()["turn_number"],
        1
    );
    assert_eq!(head(&server), "one");
    server.chat(turn("again", json!({"snapshot_id": "kept"})));
    assert_eq!(head(&server), "one two again");
}

#[test]
fn turns_that_policy_does_not_list_can_be_selected_too() {
    let server = Launch::new(Model::Llama).set("--snapshot-trigger-policy", "manual_only").start();
    let [one, _] = begin(&server, ["one", "two"]);
    assert_eq!(
        (listed(&server, "c").as_str(), asked(&server, json!({})).as_str()),
        ("", "one two")
    );
    server.post("/fork_snapshot", about(json!({"head": true, "to_branch_name": "b"}))).ok();
    server.post("/restore_snapshot", about(json!({"state_id": one}))).ok();
    assert_eq!([head(&server), asked(&server, json!({"branch_name": "b"}))], ["one", "one two"]);
}

#[test]
fn a_saves_metadata_outlives_a_kill_and_an_export() {
    let (mut server, metadata) = (Server::start(Model::Llama), json!({"step": 7, "tags": ["é"]}));
    begin(&server, ["one"]);
    let large = json!({"metadata": {"text": "x".repeat(4096)}});
    server.post("/save_snapshot", about(large)).error(400, "invalid_request");
    assert_eq!(
        server.post("/save_snapshot", about(json!({"metadata": metadata}))).ok()["metadata"],
        metadata
    );
    server.kill9();
    server.restart();
    assert_eq!(
        server.post("/get_snapshot_info", about(json!({}))).ok()["metadata"]["metadata"],
        metadata
    );

    let file = server.post("/export_snapshot", about(json!({}))).bytes;
    assert!(file.starts_with(b"SNAPSERV\x03"));
    let import = server.request(Method::POST, "/import_snapshot?conversation_id=d").body(file);
    assert_eq!(Reply::of(import).ok()["snapshots"][0]["metadata"], metadata);
}

#[test]
fn a_prefix_narrows_a_listing_page_by_page_also_where_names_are_hidden() {
    let launch = Launch::new(Model::Llama);
    std::fs::write(launch.path("key"), "1".repeat(64)).unwrap();
    let server = launch.clone().set("--encryption-key-file", launch.path("key")).start();
    for name in ["a/1", "b/1", "a/2", "ab", "a/3"] {
        server.chat(turn("Hi", json!({"conversation_id": name, "history": "full"})));
    }
    let page = |cursor: &Value| {
        server
            .post("/list_conversations", json!({"prefix": "a/", "limit": 2, "cursor": cursor}))
            .ok()
    };
    let first = page(&Value::Null);
    let pages = [page(&first["next_cursor"]), first];
    let all = pages.iter().flat_map(|it| it["conversations"].as_array().unwrap());
    let mut names: Vec<_> = all.map(|it| it["conversation_id"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert_eq!((names, &pages[0]["next_cursor"]), (vec!["a/1", "a/2", "a/3"], &Value::Null));
}
