//! What is listed after each call, under each policy, and what a delete leaves.

use super::holds;
use crate::support::*;

#[test]
fn the_table_of_turns_holds_warm_and_with_a_restart_between_steps() {
    for restarts in [false, true] {
        let mut server = Server::start(Model::Hybrid);
        let expect = |server: &mut Server, listing| {
            if restarts {
                server.restart();
            }
            assert_eq!(listed(server, "c"), listing);
        };
        let save = |server: &Server, extra| {
            server.post("/save_snapshot", with(json!({"conversation_id": "c"}), extra)).ok()
        };

        Dialogue::default().say_with(&server, "Hello", json!({"rid": "c"}));
        expect(&mut server, "");
        let mut chat = Dialogue::named("c");
        chat.say(&server, "Hello");
        expect(&mut server, "1");
        for _ in 0..2 {
            assert_eq!(save(&server, json!({}))["saved"], true);
            expect(&mut server, "1");
        }
        chat.say(&server, "Again");
        expect(&mut server, "1 2");
        chat.messages.pop();
        chat.send(&server, json!({}));
        expect(&mut server, "1 2 3");
        save(&server, json!({"branch_name": "b"}));
        expect(&mut server, "1 2 3 b");
        save(&server, json!({"turn_number": 7}));
        expect(&mut server, "1 2 7 b");
        for _ in 0..2 {
            assert_eq!(
                restore(&server, json!({"conversation_id": "c", "text": "x"})).0["token_count"],
                chat.tokens
            );
            expect(&mut server, "1 2 7 b");
        }
        assert_eq!(save(&server, json!({}))["token_count"], chat.tokens + 1 + 8);
        expect(&mut server, "1 2 7 9 b");
    }
}

#[test]
fn policy_decides_which_turns_are_listed_and_never_drops_a_save() {
    let cases: [(&[&str], &str); 5] = [
        (&["--snapshot-retention-count", "2"], "1 5 6"),
        (&["--snapshot-trigger-policy", "every_n_turns", "--snapshot-every-n-turns", "3"], "1 3 6"),
        (&["--snapshot-trigger-policy", "on_tool_call"], "1"),
        (&["--snapshot-trigger-policy", "manual_only"], "1"),
        (&["--snapshot-min-interval-seconds", "3600"], "1"),
    ];
    for (flags, listing) in cases {
        let server = Launch::new(Model::Llama).args(flags).start();
        let mut chat = Dialogue::named("c");
        chat.say(&server, "Hello");
        chat.save(&server);
        (0..5).for_each(|_| drop(chat.say(&server, "More").reused()));
        assert_eq!(listed(&server, "c"), listing, "{flags:?}");
    }
}

#[test]
fn time_removes_what_may_expire_and_keeps_the_conversations_messages() {
    let flags = ["--conversation-cold-retention", "1", "--tier-cleanup-interval", "1"];
    let server = Launch::new(Model::Llama).args(flags).start();
    let (mut kept, mut idle) = (Dialogue::named("kept"), Dialogue::named("idle"));
    kept.say(&server, filler(1, 100));
    kept.save(&server);
    server
        .post(
            "/save_snapshot",
            json!({"conversation_id": "kept", "branch_name": "brief", "ttl_seconds": 1}),
        )
        .ok();
    idle.say(&server, filler(2, 100));
    wait_for("expiry", || (listed(&server, "kept") == "1").then_some(()));

    let append = json!({"conversation_id": "idle", "history": "append", "messages": [user("More")], "max_tokens": 1, "store": false});
    let next = wait_for("the idle state to go", || {
        server.post("/flush_cache", json!({})).ok();
        std::thread::sleep(std::time::Duration::from_millis(2200));
        Some(server.chat(append.clone())).filter(|next| next["reuse"]["source"] == "none")
    });
    assert_eq!(next["reuse"]["miss_reason"], "evicted");
    assert!(next["usage"]["prompt_tokens"].as_u64().unwrap() > idle.tokens);
    assert_eq!(listed(&server, "idle"), "1");
    restore(&server, json!({"conversation_id": "kept"}));
}

#[test]
fn a_save_names_the_right_request_or_says_why_not() {
    let server = Server::start(Model::Llama);
    let save = |request| server.post("/save_snapshot", request);
    assert!(save(json!({"rid": "nobody"})).error(404, "not_found").contains("nobody"));
    save(json!({"conversation_id": "nobody"})).error(404, "not_found");

    Dialogue::named("a").say_with(&server, "Hello", json!({"rid": "r"}));
    save(json!({"rid": "r", "conversation_id": "b"})).error(409, "conflict");
    let labelled = save(json!({"rid": "a", "turn_number": 0, "snapshot_id": "mine"})).ok();
    assert_eq!((&labelled["turn_number"], &labelled["snapshot_id"]), (&json!(0), &json!("mine")));

    // A client that uses one rid for a whole conversation gets its latest request each time.
    let mut chat = Dialogue::default();
    for turn in 1..=2 {
        chat.say_with(&server, "Hello there", json!({"rid": "same"}));
        let saved = save(json!({"rid": "same"})).ok();
        assert_eq!(
            (&saved["turn_number"], &saved["token_count"]),
            (&json!(turn), &json!(chat.tokens))
        );
    }
}

#[test]
fn no_name_escapes_the_store_or_collides_with_another() {
    let mut server = Server::start(Model::Llama);
    let long = "é".repeat(127);
    let names = [
        "..",
        ".",
        "../../escape",
        "/tmp/escape",
        "a/b",
        "a%2Fb",
        "Name",
        "name",
        "name ",
        "CON",
        &long,
    ];
    for (topic, name) in names.into_iter().enumerate() {
        Dialogue::named(name).say_with(
            &server,
            filler(topic, 10 + 9 * topic),
            json!({"rid": name}),
        );
        server
            .post("/save_snapshot", json!({"rid": name, "branch_name": name, "snapshot_id": name}))
            .ok();
        let fork = json!({"conversation_id": name, "to_branch_name": format!("{name}.")});
        server.post("/fork_snapshot", fork).ok();
    }
    server.restart();
    let mut states = std::collections::HashSet::new();
    for name in names {
        let named = json!({"conversation_id": name, "branch_name": name});
        assert_eq!(listed(&server, name), format!("1 {name} {name}."));
        assert!(
            states.insert(
                server.post("/get_snapshot_info", named.clone()).ok()["state_id"].to_string()
            )
        );
        restore(&server, named.clone());
        assert_eq!(server.post("/export_snapshot", named.clone()).status, 200);
        server.post("/delete_snapshot", named).ok();
    }
    let root = server.launch.path("");
    for file in
        files(&root).iter().filter(|file| file.parent() != Some(root.components().as_path()))
    {
        let path =
            file.strip_prefix(server.launch.store()).unwrap().to_str().unwrap().to_lowercase();
        assert!(!path.contains("escape") && !path.contains("name"), "{path}");
    }
    assert!(!root.join("escape").exists() && !root.join("../escape").exists());
}

#[test]
fn a_branch_never_alters_its_parent_or_its_sibling() {
    for model in Model::KINDS {
        let mut server = Server::start(model);
        let mut parent = Dialogue::named("parent");
        parent.say(&server, filler(1, 400));
        let peek = |server: &Server, name| {
            restore(server, json!({"conversation_id": name, "text": "?"})).1
        };
        let expected = peek(&server, "parent");
        for fork in ["left", "right"] {
            server
                .post(
                    "/fork_snapshot",
                    json!({"conversation_id": "parent", "to_conversation_id": fork}),
                )
                .ok();
        }
        Dialogue { id: Some("left".into()), ..parent.clone() }.say(&server, "Leftwards").reused();
        server.post("/delete_conversation", json!({"conversation_id": "left"})).ok();
        assert_eq!(
            [peek(&server, "right"), peek(&server, "parent")],
            [expected.clone(), expected.clone()]
        );

        let deleted =
            server.post("/delete_conversation", json!({"conversation_id": "parent"})).ok();
        assert_eq!(deleted["forks"], json!(["right"]));
        server.restart();
        assert_eq!(peek(&server, "right"), expected);
    }
}

#[test]
fn deleted_data_stays_gone_from_every_tier() {
    for (route, request) in
        [("/delete_conversation", json!({})), ("/delete_snapshot", json!({"turn_number": 1}))]
    {
        for (model, max_tokens) in [(Model::Llama, 1), (Model::Hybrid, 20)] {
            let mut server = Server::start(model);
            let secret = json!({"rid": "r", "messages": [user("The word is xylophone")], "max_tokens": max_tokens});
            server.chat(secret.clone());
            let save = json!({"rid": "r", "conversation_id": "private-name"});
            server.post("/save_snapshot", save.clone()).ok();
            assert!(holds(&server.launch.store(), "xylophone"));

            server
                .post(route, with(json!({"conversation_id": "private-name"}), request.clone()))
                .ok();
            for _ in 0..2 {
                assert!(!holds(&server.launch.store(), "xylophone"), "{route}");
                assert!(
                    route == "/delete_snapshot" || !holds(&server.launch.store(), "private-name")
                );
                server
                    .post("/restore_snapshot", json!({"conversation_id": "private-name"}))
                    .error(404, "not_found");
                server.post("/save_snapshot", save.clone()).error(404, "not_found");
                assert_eq!(server.post("/snapshot_stats", json!({})).ok()["ram"]["used_bytes"], 0);
                assert_eq!(
                    server.chat(with(secret.clone(), json!({"rid": "s", "store": false})))["reuse"]
                        ["source"],
                    "none"
                );
                server.restart();
            }
        }
    }
}

#[test]
fn a_delete_stops_a_running_turn_from_bringing_the_conversation_back() {
    let mut server = Server::start(Model::Llama);
    let mut chat = Dialogue::named("c");
    chat.say(&server, "The word is xylophone");
    chat.messages.push(user("Go on"));
    let stream = server.stream(
        "/v1/chat/completions",
        chat.request(json!({"ignore_eos": true, "max_tokens": 2000})),
    );
    server.post("/pause_generation", json!({"mode": "in_place"})).ok();
    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    server.post("/continue_generation", json!({})).ok();
    assert!(stream.into_iter().any(|chunk| chunk["choices"][0]["finish_reason"] == "length"));
    server.restart();
    assert_eq!(listed(&server, "c"), "");
    assert!(!holds(&server.launch.store(), "xylophone"));
}

#[test]
fn every_mutating_call_may_be_repeated() {
    let server = Server::start(Model::Llama);
    let first = Dialogue::named("c").say(&server, "Hello").reply;
    let append = json!({"history": "append", "messages": [user("More")], "max_tokens": 2, "if_state": first["state_id"]});
    let calls = [
        ("/v1/chat/completions", append, 409, "1 2"),
        ("/save_snapshot", json!({}), 200, "1 2"),
        ("/save_snapshot", json!({"turn_number": 5}), 200, "1 2 5"),
        ("/save_snapshot", json!({"branch_name": "b"}), 200, "1 2 5 b"),
        ("/fork_snapshot", json!({"turn_number": 1, "to_branch_name": "f"}), 200, "1 2 5 b f"),
        ("/restore_snapshot", json!({"turn_number": 1}), 200, "1 2 5 b f"),
        ("/delete_snapshot", json!({"turn_number": 2}), 404, "1 5 b f"),
        ("/delete_conversation", json!({}), 404, ""),
    ];
    for (route, request, repeated, listing) in calls {
        let call = || server.post(route, with(json!({"conversation_id": "c"}), request.clone()));
        call().ok();
        let again = call();
        // A repeated delete may also say that there was nothing left to do.
        assert!(
            again.status == repeated || again.json["deleted"] == false,
            "{route}: {}",
            again.text()
        );
        assert_eq!(listed(&server, "c"), listing, "{route}");
    }
}

#[test]
fn listings_come_in_pages() {
    let server = Server::start(Model::Llama);
    Dialogue::named("c0").say(&server, "Hello");
    for n in 1..7 {
        server
            .post(
                "/fork_snapshot",
                json!({"conversation_id": "c0", "to_conversation_id": format!("c{n}")}),
            )
            .ok();
        server
            .post(
                "/fork_snapshot",
                json!({"conversation_id": "c0", "to_branch_name": format!("b{n}")}),
            )
            .ok();
    }
    for (route, field) in
        [("/list_snapshots", "snapshots"), ("/list_conversations", "conversations")]
    {
        let page = |limit, cursor: &Value| {
            server
                .post(route, json!({"conversation_id": "c0", "limit": limit, "cursor": cursor}))
                .ok()
        };
        let pages = std::iter::successors(Some(page(3, &Value::Null)), |last| {
            last["next_cursor"].is_string().then(|| page(3, &last["next_cursor"]))
        });
        let items: Vec<Value> =
            pages.flat_map(|page| page[field].as_array().unwrap().clone()).collect();
        assert_eq!((items.len(), json!(items)), (7, page(100, &Value::Null)[field].clone()));
    }
}

#[test]
fn a_delete_spares_a_strangers_request_with_the_same_prompt() {
    let server = Server::start(Model::Llama);
    let hot = |rid, seed| json!({"rid": rid, "temperature": 2, "seed": seed, "ignore_eos": true});
    Dialogue::default().say_with(&server, filler(1, 200), hot("stranger", 1));
    Dialogue::named("c").say_with(&server, filler(1, 200), hot("mine", 2));
    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    server.post("/save_snapshot", json!({"rid": "stranger"})).ok();
}
