//! Calls that must go on from the right history, beyond those that the reference tree makes.

use reqwest::Method;

use super::*;

fn turns(client: &Client, conversation: &str) -> Vec<Value> {
    let page = client.post("/list_turns", json!({"conversation_id": conversation})).ok();
    page["turns"].as_array().unwrap().clone()
}

#[test]
fn every_turn_stays_and_is_listed_in_pages() {
    let server = Server::start(Model::Llama);
    let ids = begin(&server, ["one"; 15]);
    assert_eq!(listed(&server, "c").split(' ').count(), 10);
    let page = |cursor: &Value| {
        server.post("/list_turns", about(json!({"limit": 9, "cursor": cursor}))).ok()
    };
    let second = page(&page(&Value::Null)["next_cursor"]);
    assert_eq!((&second["turns"][0]["parent"], &second["next_cursor"]), (&ids[8], &Value::Null));

    server.post("/restore_snapshot", about(json!({"turn_number": 2}))).ok();
    assert_eq!(head(&server), "one one");
    assert_eq!(server.post("/get_snapshot_info", about(json!({}))).ok()["state_id"], ids[1]);
}

#[test]
fn after_a_restore_one_message_is_an_append_even_after_a_restart() {
    let mut server = Launch::new(Model::Llama).set("--admin-api-key", "admin-key").start();
    begin(&server.admin(), ["one", "two"]);
    let mut restore_and_restart = || {
        server.admin().post("/restore_snapshot", about(json!({"turn_number": 1}))).ok();
        server.restart();
        (server.admin(), server.with_key("anybody"))
    };
    for names in [json!({}), json!({"conversation_id": null, "rid": "c"})] {
        let (admin, anybody) = restore_and_restart();
        let unsaid = turn("again", with(json!({"history": null}), names));
        anybody.post(CHAT, unsaid.clone()).error(401, "unauthorized");
        admin.chat(unsaid);
        assert_eq!(head(&admin), "one again");
    }
}

#[test]
fn a_save_that_takes_a_number_says_where_the_other_turn_went() {
    let server = Server::start(Model::Llama);
    let [_, two, three] = begin(&server, ["one", "two", "three"]);
    let save =
        |fields| server.post("/save_snapshot", about(with(json!({"turn_number": 2}), fields)));
    save(json!({"state_id": two})).ok();
    save(json!({})).error(409, "conflict");
    assert_eq!(
        save(json!({"if_state": three})).ok()["displaced"],
        json!({"state_id": two, "turn_number": 4})
    );
    assert_eq!(asked(&server, json!({"turn_number": 4})), "one two");
}

#[test]
fn an_embedding_leaves_a_chat_alone_and_is_saved_by_its_rid() {
    let server = Server::start(Model::Llama);
    begin(&server, ["one"]);
    server.post("/v1/embeddings", about(json!({"input": "a query", "rid": "e"}))).ok();
    server.chat(turn("two", json!({})));
    let saved = server.post("/save_snapshot", json!({"rid": "e"})).ok();
    assert_eq!((&saved["conversation_id"], head(&server).as_str()), (&json!("c"), "one two"));
}

#[test]
fn a_fork_and_a_sessions_save_can_demand_a_new_name() {
    let server = Server::start(Model::Llama);
    let [one, _] = begin(&server, ["one", "two"]);
    server.chat(json!({"messages": [user("Hi")], "max_tokens": 1, "prompt_cache_key": "s"}));
    let fork = |fields| {
        server.post(
            "/fork_snapshot",
            about(with(json!({"to_conversation_id": "f", "if_new": true}), fields)),
        )
    };
    fork(json!({"if_state": one})).error(409, "conflict");
    fork(json!({})).ok();
    fork(json!({"turn_number": 1, "to_branch_name": "b"})).error(409, "conflict");
    let save = |to| {
        server.post(
            "/save_snapshot",
            json!({"session_id": "s", "conversation_id": to, "if_new": true}),
        )
    };
    save("f").error(409, "conflict");
    save("g").ok();
    assert_eq!([turns(&server, "f").len(), turns(&server, "g").len()], [1, 1]);
}

#[test]
fn a_conversation_that_comes_back_from_another_server_goes_on_from_there() {
    let [a, b] = [(); 2].map(|()| Server::start(Model::Hybrid));
    let send = |from: &Server, to: &Server| {
        let file = from.post("/export_snapshot", about(json!({}))).bytes;
        Reply::of(to.request(Method::POST, "/import_snapshot").body(file)).ok()
    };
    begin(&a, ["one", "two"]);
    send(&a, &b);
    b.chat(turn("three", json!({})));
    assert_eq!(send(&b, &a)["added_turns"], 1);
    assert_eq!(a.chat(turn("four", json!({})))["reuse"]["miss_reason"], Value::Null);
    assert_eq!(head(&a), "one two three four");

    b.chat(turn("elsewhere", json!({})));
    let branch = send(&b, &a)["branch_name"].take();
    assert_eq!(
        [head(&a), asked(&a, json!({"branch_name": branch}))],
        ["one two three four", "one two three elsewhere"]
    );
}

#[test]
fn a_rebuild_computes_a_shared_prompt_once_and_keeps_each_turns_id() {
    for model in [Model::Llama, Model::Hybrid] {
        let launch = Launch::new(model);
        let mut server = launch.clone().set("--kv-cache-dtype", "f32").start();
        let system = json!({"role": "system", "content": filler(0, 600)});
        let ids = ["a", "b", "c"].map(|name| {
            let first = json!({"conversation_id": name, "history": "full", "messages": [system, user(name)]});
            server.chat(turn("", first))["state_id"].clone()
        });
        server.launch = launch;
        server.restart();

        let restore = |name| {
            server.post("/restore_snapshot", json!({"conversation_id": name, "rebuild": true})).ok()
        };
        let replies =
            [restore("a"), restore("b"), server.chat(turn("more", json!({"rebuild": true})))];
        let reused =
            replies.each_ref().map(|it| it["reuse"]["reused_tokens"].as_u64().unwrap() > 400);
        assert_eq!(reused, [false, true, true], "{model:?}");
        assert!(replies.iter().all(|reply| reply["reuse"]["miss_reason"] == "rebuilt"));
        assert_eq!(replies[1]["state_id"], ids[1]);
        super::restore(&server, json!({"conversation_id": "b", "state_id": ids[1]}));
    }
}

#[test]
fn reuse_off_keeps_the_date_that_the_conversation_began_with() {
    let launch = Launch::new(Model::Llama);
    let template = launch.path("template.jinja");
    let each =
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";
    std::fs::write(
        &template,
        format!("{{{{ strftime_now('%d %b') }}}}{each}<|im_start|>assistant\n"),
    )
    .unwrap();
    // These two zones never have the same date.
    let mut server = launch.set("--chat-template", template).env("TZ", "AAA-14").start();
    begin(&server, ["one"]);
    let ids = |server: &Server| {
        server.post("/get_snapshot_info", about(json!({}))).ok()["metadata"]["fill_ids"]
            .as_array()
            .unwrap()[..6]
            .to_vec()
    };
    let before = ids(&server);
    server.launch = server.launch.clone().env("TZ", "BBB+12");
    server.restart();
    server.chat(turn("two", json!({"history": "full", "reuse": "off"})));
    assert_eq!(ids(&server), before);
    server.post("/delete_conversation", about(json!({}))).ok();
    begin(&server, ["one"]);
    assert_ne!(ids(&server), before);
}

#[test]
fn neither_a_save_nor_an_embedding_takes_a_branch_off_its_turns() {
    let server = Server::start(Model::Llama);
    let [one] = begin(&server, ["one"]);
    let branch = json!({"branch_name": "b"});
    server.chat(turn("aside", branch.clone()));
    server.post("/save_snapshot", about(branch.clone())).error(409, "conflict");
    let embedding = about(with(branch.clone(), json!({"input": "a query"})));
    server.post("/v1/embeddings", embedding).error(400, "invalid_request");
    assert_eq!(asked(&server, branch.clone()), "one aside");

    server.post("/save_snapshot", about(with(branch.clone(), json!({"state_id": one})))).ok();
    assert_eq!(asked(&server, branch), "one");
}

#[test]
fn a_restored_head_that_is_deleted_still_takes_an_append() {
    let server = Server::start(Model::Llama);
    begin(&server, ["one", "two"]);
    server.post("/restore_snapshot", about(json!({"turn_number": 2}))).ok();
    server.post("/delete_snapshot", about(json!({"turn_number": 2}))).ok();
    server.chat(turn("again", json!({"history": null})));
    assert_eq!(head(&server), "one again");
}

#[test]
fn a_delete_of_all_cached_states_takes_no_name() {
    let server = Server::start(Model::Llama);
    server.post("/delete_cached_states", about(json!({}))).error(400, "invalid_request");
}

#[test]
fn a_refused_import_gives_its_reason_to_a_client_that_is_still_sending() {
    let server = Server::start(Model::Llama);
    for _ in 0..5 {
        let import = server.request(Method::POST, "/import_snapshot").body(vec![0; 32 << 20]);
        Reply::of(import).error(400, "invalid_request");
    }
}
