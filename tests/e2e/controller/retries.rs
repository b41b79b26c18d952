use std::thread::scope;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;

use super::*;
use crate::fleet::Seaweed;
use crate::snapshots::holds;

fn keyed(client: &Client, key: &str, path: &str, body: &Value) -> RequestBuilder {
    client.request(Method::POST, path).header("idempotency-key", key).json(body)
}

/// One call of each kind that changes a conversation. Each would differ, or fail, a second time.
fn changes() -> Vec<(&'static str, Value)> {
    let random = json!({"temperature": 5, "logprobs": true});
    let respond = json!({"input": "Hi", "max_output_tokens": 3, "stream": true});
    vec![
        (CHAT, turn("two", with(random.clone(), json!({"rid": "r"})))),
        ("/save_snapshot", json!({"rid": "r", "branch_name": "b"})),
        (CHAT, turn("three", with(random, json!({"stream": true, "n": 2})))),
        ("/v1/responses", respond.clone()),
        ("/v1/responses", about(with(respond, json!({"history": "append"})))),
        ("/fork_snapshot", about(json!({"head": true, "to_conversation_id": "f"}))),
        ("/restore_snapshot", about(json!({"turn_number": 1}))),
        (
            "/restore_snapshot",
            about(
                json!({"turn_number": 2, "create_new_request": true, "messages": [user("on")], "max_new_tokens": 2}),
            ),
        ),
        ("/delete_snapshot", about(json!({"turn_number": 1}))),
        ("/v1/conversations", json!({"items": [user("Hi")]})),
        ("/delete_conversation", json!({"conversation_id": "gone"})),
    ]
}

fn send_all(client: &Client) -> Vec<String> {
    let send = |(at, (path, body)): (usize, (&str, Value))| {
        let reply = Reply::of(keyed(client, &format!("key {at}"), path, &body));
        assert_eq!(reply.status, 200, "{path}: {}", reply.text());
        reply.text()
    };
    changes().into_iter().enumerate().map(send).collect()
}

fn assert_repeats(first: &mut Server, other: impl FnOnce(&mut Server) -> Client) {
    begin(first, ["one"]);
    let gone = turn("Hi", json!({"conversation_id": "gone", "history": "full"}));
    first.chat(gone.clone());
    let replies = send_all(first);
    first.chat(gone);
    first.chat(turn("last", json!({})));
    let other = other(first);

    assert_eq!(send_all(&other), replies);
    assert_eq!(
        [head(&other), listed(&other, "c"), listed(&other, "gone")],
        ["one two on last", "2 3 4 6 b", "1"]
    );
    for (path, body) in [
        (CHAT, turn("other", json!({"conversation_id": "f"}))),
        ("/save_snapshot", about(json!({}))),
    ] {
        Reply::of(keyed(&other, "key 0", path, &body)).error(409, "conflict");
    }
}

#[test]
fn a_repeat_gets_the_first_reply_and_changes_nothing_across_a_kill() {
    assert_repeats(&mut Server::start(Model::Llama), |server| {
        server.kill9();
        server.restart();
        Client::clone(server)
    });
}

#[test]
fn a_repeat_gets_the_first_reply_on_another_replica() {
    let bucket = Seaweed::start();
    let [mut a, b] = [(); 2].map(|()| bucket.replica(Model::Llama, "keys").start());
    assert_repeats(&mut a, |_| Client::clone(&b));

    let long = turn("long", json!({"max_tokens": 1500, "temperature": 5}));
    let [one, other] = scope(|threads| {
        let long = &long;
        [&a, &b]
            .map(|it| threads.spawn(move || Reply::of(keyed(it, "race", CHAT, long)).ok()))
            .map(|it| it.join().unwrap())
    });
    assert_eq!((one, head(&a).as_str()), (other, "one two on last long"));

    // Keys go with their conversation, wherever it is deleted.
    b.post("/delete_conversation", about(json!({}))).ok();
    Reply::of(keyed(&a, "race", CHAT, &long)).error(404, "not_found");
}

#[test]
fn a_keyed_turn_outlasts_its_client_and_a_repeat_waits_for_it_or_runs_after_its_abort() {
    let server = Server::start(Model::Llama);
    begin(&server, ["one"]);
    for aborts in [false, true] {
        let (key, before) = (aborts.to_string(), head(&server));
        let long = turn("more", json!({"max_tokens": 800, "stream": true, "rid": "r"}));
        let first = keyed(&server, &key, CHAT, &long).send().unwrap();
        server.post("/pause_generation", json!({"mode": "in_place"})).ok();
        if aborts {
            server.post("/abort_request", json!({"rid": "r"})).ok();
            assert!(first.text().unwrap().contains(r#""finish_reason":"abort""#));
            assert_eq!(head(&server), before);
        } else {
            drop(first);
        }
        server.post("/continue_generation", json!({})).ok();
        assert!(Reply::of(keyed(&server, &key, CHAT, &long)).text().contains("state_id"));
        assert_eq!(head(&server), format!("{before} more"));
    }
    assert_eq!(server.log().matches("reason=\"abort\"").count(), 1);
    server.post("/abort_request", json!({"rid": "r"})).error(404, "not_found");
}

#[test]
fn keys_are_a_tenants_own_and_their_replies_go_with_what_they_repeat() {
    let launch = Launch::new(Model::Llama);
    let file = launch.path("tenants.toml");
    std::fs::write(&file, "[tenants.a]\nkey = 'key-of-a'\n[tenants.b]\nkey = 'key-of-b'").unwrap();
    let server = launch.set("--tenant-keys", file).start();
    let request = |rid| turn("Hi", json!({"history": "full", "rid": rid}));
    for (key, route, rid) in [
        ("key-of-a", "/delete_snapshot", "the rid of a"),
        ("key-of-b", "/delete_conversation", "the rid of b"),
    ] {
        let client = server.with_key(key);
        Reply::of(keyed(&client, "same", CHAT, &request(rid))).ok();
        assert!(holds(&server.launch.store(), rid));
        Reply::of(keyed(&client, &"k".repeat(256), CHAT, &request(rid)))
            .error(400, "invalid_request");
        client.post(route, about(json!({"turn_number": 1}))).ok();
        assert!(!holds(&server.launch.store(), rid));
    }
}

#[test]
fn a_repeated_import_is_told_from_another_file() {
    let server = Server::start(Model::Llama);
    begin(&server, ["one", "two"]);
    let import = |turn: u32| {
        let file = server.post("/export_snapshot", about(json!({"turn_number": turn}))).bytes;
        Reply::of(
            server
                .request(Method::POST, "/import_snapshot?conversation_id=d")
                .header("idempotency-key", "k")
                .body(file),
        )
    };
    assert_eq!(import(1).ok(), import(1).ok());
    import(2).error(409, "conflict");
}

#[test]
fn a_repeated_restore_stages_again_after_a_kill() {
    let mut server = Server::start(Model::Llama);
    begin(&server, ["one", "two"]);
    let restore = |server: &Server| {
        Reply::of(keyed(server, "k", "/restore_snapshot", &about(json!({"turn_number": 1})))).ok()
    };
    restore(&server);
    server.kill9();
    server.restart();
    restore(&server);
    server.chat(turn("three", json!({"history": null})));
    assert_eq!(head(&server), "one three");
}

#[test]
fn a_key_does_not_hand_the_admins_reply_to_the_api_key() {
    let server = Launch::new(Model::Llama)
        .set("--api-key", "api-key")
        .set("--admin-api-key", "admin-key")
        .start();
    begin(&server.with_key("api-key"), ["one"]);
    let append = |key| Reply::of(keyed(&server.with_key(key), "k", CHAT, &turn("two", json!({}))));
    append("admin-key").ok();
    append("api-key").error(401, "unauthorized");
}

#[test]
fn a_keyed_saves_metadata_goes_with_the_save() {
    let server = Server::start(Model::Llama);
    begin(&server, ["one", "two"]);
    let save = about(json!({"metadata": {"note": "a private note"}}));
    Reply::of(keyed(&server, "save", "/save_snapshot", &save)).ok();
    Reply::of(keyed(&server, "delete", "/delete_snapshot", &about(json!({"turn_number": 2})))).ok();
    assert!(!holds(&server.launch.store(), "a private note"));
    Reply::of(keyed(&server, "save", "/save_snapshot", &save)).error(409, "conflict");
}
