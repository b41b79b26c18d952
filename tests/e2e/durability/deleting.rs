use reqwest::Method;

use super::*;
use crate::snapshots::holds;

#[test]
fn a_deleted_conversations_responses_cannot_be_continued() {
    let server = Server::start(Model::Llama);
    let respond = |extra| {
        server.post(
            "/v1/responses",
            with(json!({"input": "the secret", "max_output_tokens": 2}), extra),
        )
    };
    let response = respond(json!({"conversation_id": "c"})).ok();
    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    respond(json!({"previous_response_id": response["id"]})).error(404, "not_found");
    assert!(!holds(&server.launch.store(), "the secret"));
}

#[test]
fn an_anonymous_chat_is_deleted_by_its_rid_with_the_turns_before_it() {
    let (server, mut chat) = (Server::start(Model::Hybrid), Dialogue::default());
    chat.say(&server, "the secret");
    let rid = chat.say(&server, "More").reply["id"].clone();
    wait_for("the write behind", || holds(&server.launch.store(), "More").then_some(()));

    let delete =
        || server.post("/delete_conversation", json!({"rid": rid})).ok()["deleted"].clone();
    assert_eq!([delete(), delete()], [true, false]);
    assert!(!holds(&server.launch.store(), "the secret"));
    assert_eq!(server.post("/snapshot_stats", json!({})).ok()["resident"]["used_slots"], 0);
    server.post("/save_snapshot", json!({"rid": rid})).error(404, "not_found");
    chat.say(&server, "Again").from("none");
}

fn delete(server: &Server, path: &str) -> Reply {
    Reply::of(server.request(Method::DELETE, path))
}

#[track_caller]
fn assert_gone(server: &Server) {
    server.post("/flush_cache", json!({})).ok();
    assert!(!holds(&server.launch.store(), "the secret"));
}

#[test]
fn a_reply_that_is_kept_for_a_key_goes_with_its_session_response_or_request() {
    let server = Server::start(Model::Llama);
    let send = |key: &str, path, body: &Value| {
        Reply::of(server.request(Method::POST, path).header("idempotency-key", key).json(body)).ok()
    };
    let chat = json!({"messages": [user("the secret")], "max_tokens": 2, "temperature": 5});
    let response =
        json!({"input": "the secret", "instructions": "the secret", "max_output_tokens": 2});
    for (key, path, body) in [
        ("session", CHAT, with(chat.clone(), json!({"rid": "r", "prompt_cache_key": "s"}))),
        ("request", CHAT, with(chat, json!({"rid": "r"}))),
        ("response", "/v1/responses", response),
    ] {
        let first = send(key, path, &body);
        assert_eq!(send(key, path, &body), first);
        let erase = |reply: &Value| match key {
            "session" => server.post("/delete_session", json!({"session_id": "s"})).ok(),
            "request" => server.post("/delete_conversation", json!({"rid": "r"})).ok(),
            _ => delete(&server, &format!("{path}/{}", reply["id"].as_str().unwrap())).ok(),
        };
        erase(&first);
        assert_gone(&server);
        let again = send(key, path, &body);
        assert_ne!(again["timings"], first["timings"], "{key}");
        erase(&again);
    }
}

#[test]
fn a_running_request_and_an_abandoned_response_leave_no_state_after_their_delete() {
    let server = Server::start(Model::Llama);
    let endless = json!({"ignore_eos": true, "max_tokens": 8000});
    let mut stream =
        server.stream(CHAT, with(endless, json!({"rid": "r", "messages": [user("the secret")]})));
    stream.nth(2).unwrap();
    server.post("/delete_conversation", json!({"rid": "r"})).ok();
    server.post("/abort_request", json!({"rid": "r"})).ok();
    stream.count();
    assert_gone(&server);

    let endless = json!({"input": "the secret", "ignore_eos": true, "max_output_tokens": 8000});
    let id = server.stream("/v1/responses", endless).next().unwrap()["response"]["id"].take();
    wait_for("the write behind", || holds(&server.launch.store(), "the secret").then_some(()));
    delete(&server, &format!("/v1/responses/{}", id.as_str().unwrap())).ok();
    assert_gone(&server);
}

#[test]
fn cached_states_are_counted_by_owner_and_erased_after_a_restart() {
    let mut server = Launch::new(Model::Llama).with_tenants().start();
    let [a, b] = server.tenants();
    let chat = |text: &str, extra| {
        with(json!({"messages": [user(text)], "max_tokens": 4, "ignore_eos": true}), extra)
    };
    a.chat(chat("the secret", json!({})));
    a.chat(chat("the secret", json!({"prompt_cache_key": "s"})));
    a.chat(turn("c", "kept", "full"));
    let response = a.post("/v1/responses", json!({"input": "stored", "max_output_tokens": 1})).ok();
    b.chat(chat("of another tenant", json!({})));
    server.restart();

    let [a, b] = server.tenants();
    let counts = |client: &Client| {
        let owners = client.post("/snapshot_stats", json!({})).ok()["owners"].take();
        ["conversations", "sessions", "responses", "anonymous_requests"]
            .map(|kind| owners[kind]["states"].as_u64().unwrap())
    };
    assert_eq!(counts(&a), [1, 1, 1, 1]);
    assert_eq!(a.post("/delete_cached_states", json!({})).ok()["deleted_states"], 2);
    assert_eq!((counts(&a), counts(&b)), ([1, 0, 1, 0], [0, 0, 0, 1]));
    assert!(!holds(&server.launch.store(), "the secret"));
    a.get(&format!("/v1/responses/{}", response["id"].as_str().unwrap())).ok();
}

#[test]
fn an_item_is_erased_from_every_turn_save_and_response() {
    let server = Server::start(Model::Hybrid);
    let id = server.post("/v1/conversations", json!({})).ok()["id"].take();
    let respond = |input| {
        server.post("/v1/responses", json!({"conversation": id, "input": input, "max_output_tokens": 2, "ignore_eos": true})).ok()
    };
    let [_, holder, _] = ["first", "the secret", "third"].map(respond);
    server.post("/save_snapshot", json!({"conversation_id": id})).ok();
    let items = format!("/v1/conversations/{}/items", id.as_str().unwrap());
    let item = server.get(&format!("{items}?order=asc")).ok()["data"][2]["id"].take();
    delete(&server, &format!("{items}/{}", item.as_str().unwrap())).ok();
    assert_gone(&server);

    let input =
        server.get(&format!("/v1/responses/{}/input_items", holder["id"].as_str().unwrap())).ok();
    assert_eq!(input["data"].as_array().unwrap().len(), 2);
    server.post("/restore_snapshot", json!({"conversation_id": id})).ok();
    respond("fourth");
    assert_eq!(server.get(&items).ok()["data"].as_array().unwrap().len(), 7);
}

#[test]
fn conversation_retention_ends_stored_responses_too() {
    let flags = ["--conversation-retention", "1", "--tier-cleanup-interval", "1"];
    let server = Launch::new(Model::Llama).args(flags).start();
    server.post("/v1/responses", json!({"input": "the secret", "max_output_tokens": 1})).ok();
    assert!(holds(&server.launch.store(), "the secret"));
    wait_for("its end", || (!holds(&server.launch.store(), "the secret")).then_some(()));
}
