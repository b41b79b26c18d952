use super::*;

#[test]
fn a_full_store_refuses_what_only_it_would_hold_and_lets_no_append_skip_a_turn() {
    let mut server = Launch::new(Model::Llama).set("--max-disk-gb", "0.001").start();
    let head = server.chat(turn("c", "One", "full"))["state_id"].clone();
    let is_recorded =
        |n: &usize| server.chat(turn(&n.to_string(), "Hi", "full"))["state_id"].is_string();
    let recorded = (0..1000).take_while(is_recorded).count();
    assert!((20..1000).contains(&recorded), "{recorded}");

    let generated = || {
        server
            .get("/metrics")
            .text()
            .lines()
            .find(|it| it.starts_with("snapserve_generated"))
            .unwrap()
            .to_owned()
    };
    let before = generated();
    server.post(CHAT, turn("c", "Two", "append")).error(507, "storage_full");
    server
        .post("/v1/responses", json!({"input": "Hi", "max_output_tokens": 2}))
        .error(507, "storage_full");
    assert_eq!((generated(), &info(&server, "c")["state_id"]), (before, &head));
    assert!(server.get("/metrics").text().contains(r#"operation="turn",code="storage_full"} 3"#));
    assert!(server.log().contains("the store refuses a turn"));

    assert_eq!(server.chat(turn("c", &filler(0, 3000), "full"))["state_id"], Value::Null);
    server.kill9();
    server.launch = server.launch.clone().set("--max-disk-gb", "1");
    server.restart();
    assert!(
        server
            .post(CHAT, turn("c", "Three", "append"))
            .error(409, "conflict")
            .contains("whole history")
    );
    server.chat(turn("c", "All of it", "full"));
    for conversation in (0..recorded).map(|n| n.to_string()).chain(["c".into()]) {
        assert_eq!(
            server.chat(turn(&conversation, "More", "append"))["turn_number"]
                .as_u64()
                .map(|n| n > 1),
            Some(true)
        );
    }
}

#[test]
fn idle_conversations_make_way_for_active_anonymous_clients() {
    let launch =
        Launch::new(Model::Hybrid).set("--max-disk-gb", "0.02").set("--max-warm-memory-gb", "0");
    let server = launch.set("--max-running-requests", "1").start();
    let size = |n: usize| {
        server.chat(turn(&n.to_string(), &filler(n, 60), "full"));
        info(&server, &n.to_string())["size_bytes"].as_u64().unwrap()
    };
    let idle = (20 << 20) / size(0) as usize;
    (1..2 * idle).for_each(|n| assert!(size(n) > 0));

    let mut clients = vec![Dialogue::default(); (idle / 8).min(12)];
    assert!(clients.len() > 2, "{idle}");
    for round in 0..6 {
        for (n, chat) in clients.iter_mut().enumerate() {
            let turn = chat.say(&server, filler(1000 + 10 * n + round, 20));
            (round > 0).then(|| turn.reused());
        }
    }
}

#[test]
fn retention_deletes_idle_conversations_that_hold_no_save() {
    let server = Launch::new(Model::Llama).set("--conversation-retention", "3").start();
    server.chat(turn("saved", "One", "full"));
    server.post("/save_snapshot", json!({"conversation_id": "saved"})).ok();
    server.chat(turn("idle", "One", "full"));
    wait_for("the idle one to go", || listed(&server, "idle").is_empty().then_some(()));
    server.post(CHAT, turn("idle", "Two", "append")).error(404, "not_found");
    server.chat(turn("saved", "Two", "append"));
}

#[test]
fn a_probe_with_a_large_message_is_stored_like_any_state_and_not_held_in_memory() {
    let server = Server::start(Model::Llama);
    let message = with(user("Hi"), json!({"name": "the long name ".repeat(1000)}));
    server.chat(json!({"messages": [message], "max_tokens": 1}));
    server.post("/flush_cache", json!({})).ok();
    assert!(crate::snapshots::holds(&server.launch.store(), "the long name"));
}
