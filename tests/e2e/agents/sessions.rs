use std::process::Command;

use reqwest::Method;

use super::*;
use crate::fleet::Seaweed;
use crate::snapshots::holds;

const SECRET: &str = "the launch code is swordfish";

/// Two turns of a session, and whether the second reused the first.
fn talk(client: &Client, extra: Value) -> (Dialogue, Value) {
    let mut chat = Dialogue::default();
    chat.say_with(client, format!("{SECRET} {}", filler(0, 300)), extra.clone());
    let reply = chat.say_with(client, "Go on", extra).reply;
    (chat, reply)
}

fn unstored(session: &str) -> Value {
    json!({"store": false, "prompt_cache_key": session})
}

fn sessions(client: &Client) -> Vec<(String, u64)> {
    let all = client.get("/list_sessions").ok();
    let row = |it: &Value| {
        (it["session_id"].as_str().unwrap().into(), it["token_count"].as_u64().unwrap())
    };
    all["sessions"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn an_unstored_request_is_cached_only_with_a_session_and_only_where_the_flag_says() {
    for (flag, extra, is_reused, is_on_disk) in [
        ("ram", json!({"store": false}), false, false),
        ("disk", json!({"store": false}), false, false),
        ("none", unstored("s"), false, false),
        ("ram", unstored("s"), true, false),
        ("disk", unstored("s"), true, true),
    ] {
        let launch = Launch::new(Model::Hybrid).set("--max-running-requests", "1");
        let mut server = launch.set("--unstored-state", flag).start();
        let (mut chat, reply) = talk(&server, extra.clone());
        assert_eq!(reply["reuse"]["miss_reason"].as_str(), (!is_reused).then_some("not_stored"));
        server.chat(ask([user("Somebody else takes the slot")], json!({})));
        assert_eq!(
            chat.say_with(&server, "More", extra.clone()).count("reused_tokens") > 300,
            is_reused
        );
        server.restart();
        assert_eq!(holds(&server.launch.store(), SECRET), is_on_disk, "{flag}");
        assert_eq!(sessions(&server).len(), usize::from(is_on_disk));
        assert_eq!(chat.say_with(&server, "Last", extra).count("reused_tokens") > 300, is_on_disk);
    }
}

#[test]
fn a_session_is_listed_saved_and_erased_wherever_its_states_are() {
    for store in [false, true] {
        let mut server = Server::start(Model::Hybrid);
        let extra = json!({"store": store, "prompt_cache_key": "main"});
        let (chat, _) = talk(&server, extra.clone());
        server.chat(ask([user("A title, please")], extra));
        let other = server.request(Method::POST, CHAT).header("x-session-id", "other");
        Reply::of(other.json(&ask([user("Hi")], with(unstored("loses"), json!({"reuse": "off"})))))
            .ok();
        let all = sessions(&server);
        assert_eq!((all[0].0.as_str(), &all[1..]), ("other", &[("main".into(), chat.tokens)][..]));

        let saved = server.post("/save_snapshot", json!({"session_id": "main"})).ok();
        assert_eq!(
            (&saved["conversation_id"], &saved["token_count"]),
            (&json!("main"), &json!(chat.tokens))
        );
        for deleted in [true, false] {
            assert_eq!(
                server.post("/delete_session", json!({"session_id": "main"})).ok()["deleted"],
                deleted
            );
        }
        assert_eq!(sessions(&server), all[..1]);
        server.post("/save_snapshot", json!({"session_id": "main"})).error(404, "not_found");
        assert!(!holds(&server.launch.store(), "A title"));

        server.kill9();
        server.restart();
        restore(&server, json!({"conversation_id": "main"}));
        server.post("/delete_conversation", json!({"conversation_id": "main"})).ok();
        assert!(!holds(&server.launch.store(), SECRET));
    }
}

#[test]
fn a_delete_takes_a_sessions_responses_and_its_running_request_and_spares_other_sessions() {
    let server = Server::start(Model::Llama);
    let respond = |session| {
        let request =
            json!({"input": filler(1, 100), "max_output_tokens": 1, "prompt_cache_key": session});
        server.post("/v1/responses", request).ok()["id"].as_str().unwrap().to_owned()
    };
    let [kept, gone] = ["kept", "gone"].map(respond);
    let mut running = server.stream(
        CHAT,
        ask([user(SECRET)], json!({"max_tokens": 7000, "prompt_cache_key": "gone", "rid": "r"})),
    );
    running.nth(2).unwrap();
    server.post("/delete_session", json!({"session_id": "gone"})).ok();
    server.post("/abort_request", json!({"rid": "r"})).ok();
    running.count();

    assert_eq!(
        [kept, gone].map(|id| server.get(&format!("/v1/responses/{id}")).status),
        [200, 404]
    );
    assert_eq!(sessions(&server).len(), 1);
    assert!(count(&server.chat(ask([user(SECRET)], json!({"store": false}))), "reused_tokens") < 8);
    assert!(!holds(&server.launch.store(), SECRET));
}

#[test]
fn side_requests_neither_wait_for_a_sessions_turn_nor_push_it_out_of_ram() {
    let server = Launch::new(Model::Llama)
        .set("--max-running-requests", "2")
        .set("--max-warm-memory-gb", "0.002")
        .start();
    let (mut chat, _) = talk(&server, unstored("s"));
    let mut running = server.stream(
        CHAT,
        ask([user("Long")], with(unstored("s"), json!({"max_tokens": 8000, "rid": "r"}))),
    );
    running.nth(2).unwrap();
    server.chat(ask([user("Side")], unstored("s")));
    server.post("/abort_request", json!({"rid": "r"})).ok();
    running.count();
    server.post("/delete_conversation", json!({"rid": "r"})).ok();

    let side = |at| server.chat(ask([user(filler(at, 300))], unstored("s")));
    (1..=40).for_each(|at| drop(side(at)));
    assert!(count(&side(1), "reused_tokens") < 100, "RAM never ran short");
    chat.say_with(&server, "More", unstored("s")).reused();
}

#[test]
fn a_state_too_large_for_the_ram_tier_is_reused_from_its_slot() {
    let server = Launch::new(Model::Hybrid).args(["--no-enable-memory-tiers"]).start();
    assert_eq!(talk(&server, unstored("s")).1["reuse"]["source"], "resident");
    assert!(!holds(&server.launch.store(), SECRET));
}

#[test]
fn sessions_stay_out_of_the_bucket_and_a_delete_reaches_every_replica() {
    let bucket = Seaweed::start();
    let [a, b] = [(); 2].map(|()| bucket.replica(Model::Llama, "sessions").start());
    talk(&a, unstored("s"));
    assert_eq!((sessions(&a).len(), sessions(&b).len()), (1, 0));
    b.post("/delete_session", json!({"session_id": "s"})).ok();
    wait_for("the delete to arrive", || sessions(&a).is_empty().then_some(()));
}

#[test]
fn sessions_are_a_tenants_own_and_the_command_manages_them() {
    let launch = Launch::new(Model::Llama);
    let file = launch.path("tenants.toml");
    std::fs::write(&file, "[tenants.a]\nkey = 'key-of-a'\n[tenants.b]\nkey = 'key-of-b'").unwrap();
    let server = launch.set("--tenant-keys", file).start();
    let (chat, _) = talk(&server.with_key("key-of-a"), unstored("work"));
    // No name, since it has a control character.
    talk(&server.with_key("key-of-b"), unstored("\u{1b}[2J"));
    let run = |key, words: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_snapserve"));
        let output = command
            .env_clear()
            .arg("sessions")
            .args(words)
            .args(["--url", &server.url, "--api-key", key])
            .output()
            .unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    };
    assert!(!run("key-of-b", &["list"]).unwrap().contains(['w', '\u{1b}']));
    assert_eq!(run("key-of-b", &["delete", "work"]), None);
    assert!(run("key-of-a", &["list"]).unwrap().ends_with(" work\n"));
    let saved = format!("saved {} tokens as turn 1 of kept\n", chat.tokens);
    assert_eq!(run("key-of-a", &["save", "work", "--to", "kept"]), Some(saved));
    assert_eq!(run("key-of-a", &["delete", "work"]).unwrap(), "deleted work\n");
    assert_eq!(run("key-of-a", &["list"]).unwrap(), "no sessions\n");
}

#[test]
fn a_session_and_a_conversation_are_deleted_apart() {
    let server = Server::start(Model::Llama);
    let (mut chat, _) = talk(&server, json!({"prompt_cache_key": "s"}));
    let before = sessions(&server);
    chat.say_with(&server, "Mine", json!({"conversation_id": "c"}));
    let append = json!({"conversation_id": "c", "history": "append", "prompt_cache_key": "t", "store": false});
    server.chat(ask([user("Unstored")], append));
    for _ in 0..2 {
        server.post("/save_snapshot", json!({"session_id": "s", "conversation_id": "c"})).ok();
    }
    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    assert_eq!(sessions(&server), before);

    // A request as short as a probe leaves no text from which a save could compute it again.
    server.chat(ask([user("Hi")], json!({"prompt_cache_key": "s", "rid": "r", "max_tokens": 1})));
    server.post("/delete_session", json!({"session_id": "s"})).ok();
    server.post("/save_snapshot", json!({"rid": "r"})).error(404, "not_found");
    assert!(!holds(&server.launch.store(), SECRET));
}

#[test]
fn an_unstored_state_too_large_for_ram_pushes_no_other_out() {
    let server = Launch::new(Model::Llama).set("--max-warm-memory-gb", "0.002").start();
    talk(&server, unstored("s"));
    let before = sessions(&server);
    server.chat(ask([user(filler(1, 6000))], unstored("large")));
    assert_eq!(sessions(&server), before);
    assert_eq!(server.chat(ask([user("Other")], json!({})))["reuse"]["miss_reason"], "no_state");
}

#[test]
fn unstored_states_that_began_from_stored_ones_do_not_keep_a_save_off_the_disk() {
    let server = Launch::new(Model::Llama).set("--max-disk-gb", "0.008").start();
    for at in 0..3 {
        let mut chat = Dialogue::default();
        chat.say(&server, filler(at, 1000));
        let pending = || server.get("/snapshot_stats").ok()["pending_bytes"].as_u64().unwrap();
        wait_for("the write", || (pending() < 500_000).then_some(()));
        chat.say_with(&server, "More", unstored(&at.to_string())).reused();
    }
    server.chat(ask([user(filler(9, 2000))], json!({"rid": "r"})));
    server.post("/save_snapshot", json!({"rid": "r"})).ok();
}

#[test]
fn a_session_too_large_for_ram_keeps_its_slot_while_other_requests_come_and_go() {
    for model in [Model::Llama, Model::Hybrid, Model::SlidingWindow] {
        let server = Launch::new(model).args(["--no-enable-memory-tiers"]).start();
        let (mut chat, _) = talk(&server, unstored("s"));
        for topic in 0..8 {
            server.chat(ask([user(filler(10 + topic, 100))], json!({})));
        }
        chat.say_with(&server, "More", unstored("s")).reused().from("resident");

        // A stored request that goes on from it has all its pieces.
        chat.say(&server, "Keep this").reused();
        assert_eq!(server.post("/flush_cache", json!({})).status, 200);
        chat.say(&server, "Last").reused().from("disk");
    }
}

#[test]
fn sessions_whose_windows_are_cut_side_by_side_stay_within_the_ram_tier() {
    let server = Launch::new(Model::SlidingWindow).set("--max-warm-memory-gb", "0.0003").start();
    std::thread::scope(|threads| {
        let requests = [0, 1, 2, 3].map(|topic| {
            let request = ask([user(filler(topic, 3000))], unstored(&format!("s{topic}")));
            threads.spawn(|| server.chat(request))
        });
        while !requests.iter().all(|request| request.is_finished()) {
            let ram = server.get("/snapshot_stats").ok()["ram"].clone();
            // Each may have one batch on its way.
            assert!(ram["used_bytes"].as_u64() <= ram["budget_bytes"].as_u64().map(|it| 2 * it));
        }
    });
}
