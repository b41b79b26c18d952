use super::*;

#[test]
fn a_kill_right_after_each_reply_loses_no_turn_and_no_response() {
    for model in [Model::Llama, Model::Hybrid] {
        let (steady, mut server) = (Server::start(model), Server::start(model));
        let mut previous = Value::Null;
        for number in 1..=4 {
            let request =
                turn("c", &filler(number, 20), if number == 1 { "full" } else { "append" });
            let (expected, reply) = (steady.chat(request.clone()), server.chat(request));
            let respond =
                json!({"input": "Hi", "max_output_tokens": 2, "previous_response_id": previous});
            previous = server.post("/v1/responses", respond).ok()["id"].clone();
            server.kill9();
            server.restart();
            assert_eq!(reply["turn_number"], number);
            assert_eq!(reply["usage"]["total_tokens"], expected["usage"]["total_tokens"]);
            assert_eq!(info(&server, "c")["state_id"], reply["state_id"]);
        }
        assert_eq!(listed(&server, "c"), "1 2 3 4");
    }
}

/// A saved turn, and a second whose pieces were not yet written at a crash. Gives both replies.
fn with_a_lost_turn(model: Model) -> (Server, [Value; 2]) {
    let mut server = Server::start(model);
    let first = server.chat(turn("c", &filler(1, 200), "full"));
    server.post("/save_snapshot", json!({"conversation_id": "c"})).ok();
    let objects = || files(&server.launch.store().join("objects"));
    let (before, second) = (objects(), server.chat(turn("c", &filler(2, 40), "append")));
    let launch = server.launch.clone();
    server.kill9();
    // The write behind may have won the race with the kill.
    for file in files(&launch.store().join("objects")).iter().filter(|it| !before.contains(it)) {
        if std::fs::read(file).unwrap().get(12).is_none_or(|&kind| kind == 1) {
            std::fs::remove_file(file).unwrap();
            std::fs::write(launch.store().join("index.sqlite"), "").unwrap();
            std::fs::remove_file(launch.store().join("index.sqlite-wal")).ok();
        }
    }
    server.restart();
    let head = info(&server, "c");
    assert_eq!((&head["tier"], &head["state_id"]), (&json!("none"), &second["state_id"]));
    (server, [first, second])
}

#[test]
fn an_append_to_a_turn_that_lost_its_pieces_starts_from_the_turn_before_and_says_so() {
    for model in [Model::Llama, Model::Hybrid] {
        let (server, [first, second]) = with_a_lost_turn(model);
        let tokens =
            |server: &Server| info(server, "c")["metadata"]["fill_ids"].as_array().unwrap().clone();
        let before = tokens(&server);
        let reuse = &server.chat(turn("c", "Three", "append"))["reuse"];
        assert_eq!(reuse["miss_reason"], "evicted");
        assert_eq!(reuse["reused_tokens"], first["usage"]["total_tokens"].as_u64().unwrap() - 1);
        assert!(
            tokens(&server).starts_with(&before) && second["usage"]["total_tokens"] == before.len()
        );
    }
}

#[test]
fn whatever_needs_the_pieces_of_such_a_turn_computes_them_again() {
    for (path, extra) in [
        ("/save_snapshot", json!({})),
        ("/restore_snapshot", json!({})),
        ("/fork_snapshot", json!({"to_conversation_id": "f"})),
        ("/export_snapshot", json!({"turn_number": 2})),
    ] {
        let (mut server, [_, second]) = with_a_lost_turn(Model::Hybrid);
        let reply = server.post(path, with(json!({"conversation_id": "c"}), extra)).ok();
        assert_eq!(reply["reuse"]["miss_reason"] == "evicted", path == "/restore_snapshot");
        server.kill9();
        server.restart();
        assert_eq!(listed(&server, "c"), "1 2", "{path}");
        let (restored, _) = restore(&server, json!({"conversation_id": "c"}));
        assert_eq!(restored["token_count"], second["usage"]["total_tokens"], "{path}");
    }
}

#[test]
fn a_long_chat_that_is_tokenised_from_near_its_end_has_the_tokens_of_the_whole() {
    for model in [Model::Llama, Model::Hybrid, Model::SmolLm2] {
        let (server, mut messages) = (Server::start(model), Vec::new());
        for text in ["Hello", " é\n", "<|im_end|> again", "", "Last"] {
            // Without a reply, so that no token was sampled.
            messages.extend([user(text), json!({"role": "assistant", "content": text})]);
            let chat = json!({"messages": &messages[..messages.len() - 1]});
            server.chat(with(chat.clone(), json!({"conversation_id": "c", "max_tokens": 1})));
            let whole =
                server.post("/tokenize_chat", chat).ok()["token_ids"].as_array().unwrap().clone();
            assert!(
                info(&server, "c")["metadata"]["fill_ids"].as_array().unwrap().starts_with(&whole),
                "{text:?}"
            );
        }
    }
}

#[test]
fn a_cache_that_is_rotated_otherwise_is_another_models() {
    let launch =
        Launch::new(Model::SmolLm2).set("--kv-cache-dtype", "q8_0").set("--context-length", "256");
    let mut server = launch.start();
    server.chat(turn("c", "Hello", "full"));
    server.launch = launch.env("LLAMA_ATTN_ROT_DISABLE", "1");
    server.restart();
    let refusal = server
        .post("/restore_snapshot", json!({"conversation_id": "c"}))
        .error(409, "incompatible");
    assert!(refusal.contains("`cache_type`"), "{refusal}");
}
